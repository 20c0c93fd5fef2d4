//! Counters by which two ranks tell each other that their writes have landed.

mod take;

use std::ffi::c_void;
use std::fmt;
use std::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Waker};
use std::time::Duration;

use once_cell::sync::OnceCell;

use super::progress_cell::{ProgressCell, Work};
use super::words::{self, word};
use super::{Connection, Error, Memory, OobTopic, Pending, Permissions, RemoteMemory, Result};
use crate::rma::{Activity, Timeout, WorkRequest};
use crate::sys::application::{AppContext, Pin};

// The layout of `braid_device_semaphore_t` in `braid_device.h`.
const ARRIVED: usize = 0;
const TAKEN_BY_HOST: usize = 8;
const HAS_ENDED: usize = 16;
const TAKEN_BY_DEVICE: usize = 128;
const BYTES: usize = 136;

/// One end of a pair. Each [`signal`](Self::signal) lets one [`wait`](Self::wait) at the other end
/// return, after the writes that were started before it on the same connection have landed.
#[derive(Clone)]
pub struct Semaphore(Arc<Ends>);

struct Ends {
    // First: the page is unpinned before it goes.
    for_kernels: OnceCell<(ProgressCell<EndWatcher>, Pin)>,
    connection: Connection,
    inbound: Memory,
    outbound: RemoteMemory,
}

/// Tells waiting kernels when no more signals can come.
struct EndWatcher {
    end: Option<pin::Pin<Box<dyn Future<Output = ()> + Send>>>,
    inbound: Memory,
}

impl Semaphore {
    /// Both ends call it. The nth that is made on a connection is paired with the peer's nth.
    pub fn new(connection: &Connection) -> Pending<Self> {
        let (connection, topic) = (connection.clone(), OobTopic::Semaphore.into());
        let offer = || {
            let inbound = words::allocate(&connection, BYTES, Permissions::ATOMIC)?;
            let note = (connection.session).exchange_oob(topic, &inbound.descriptor().to_bytes());
            Result::Ok((inbound, note))
        };
        let (offered, peer) = (offer(), connection.remote_rank());
        Pending::new(format!("rank {peer}'s end of a semaphore"), async move {
            let (inbound, note) = offered?;
            Ok(Self(Arc::new(Ends {
                outbound: RemoteMemory::from_bytes(&note.read().await?)?,
                connection,
                inbound,
                for_kernels: OnceCell::new(),
            })))
        })
    }

    pub fn connection(&self) -> &Connection {
        &self.0.connection
    }

    /// Waits only for [room on the connection](Connection).
    pub fn signal(&self) -> Result<()> {
        self.connection().atomic_add(&self.0.outbound, ARRIVED, 1)
    }

    /// Takes one signal. A wait that times out takes none.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.wait_within(&mut Timeout::new(timeout))
    }

    pub(super) fn wait_within(&self, timeout: &mut Timeout) -> Result<()> {
        let session = &self.connection().session;
        let look = || {
            // A peer's last signals come before its end.
            let failure = session.failure();
            match self.try_wait() {
                true => Some(Ok(())),
                false => failure.map(|error| Err(error.into())),
            }
        };
        session.wait(timeout, look).unwrap_or_else(|| {
            let what = format!("a signal from rank {}", self.connection().remote_rank());
            Err(Error::timeout(what, timeout))
        })
    }

    /// Takes one signal, if there is one.
    pub fn try_wait(&self) -> bool {
        let word = |offset| word(&self.0.inbound, offset);
        take::take_signal(word(ARRIVED), word(TAKEN_BY_HOST), word(TAKEN_BY_DEVICE))
    }

    /// A `braid_device_semaphore_t *` of `braid_device.h`, on which the kernels of one GPU can wait.
    /// The first call needs that GPU's CUDA context to be current. The pointer is good until the
    /// last clone is dropped.
    pub fn device_handle(&self) -> Result<*mut c_void> {
        let Ends {
            connection,
            inbound,
            ..
        } = &*self.0;
        let (_, pin) = self.0.for_kernels.get_or_try_init(|| {
            let pin = Pin::new(AppContext::current()?, inbound.as_ptr() as u64, BYTES)?;
            let session = connection.session.clone();
            let watcher = EndWatcher {
                end: Some(Box::pin(async move { session.ended().await })),
                inbound: inbound.clone(),
            };
            Result::Ok((ProgressCell::start(&connection.domain, watcher), pin))
        })?;
        Ok(pin.device_address() as *mut c_void)
    }

    pub(super) fn signal_request(&self) -> Result<WorkRequest> {
        self.connection().add_request(&self.0.outbound, ARRIVED, 1)
    }
}

impl Work for EndWatcher {
    fn poll(&mut self, waker: &Waker) -> Activity {
        let mut context = Context::from_waker(waker);
        let ended = (self.end).take_if(|end| end.as_mut().poll(&mut context).is_ready());
        if ended.is_some() {
            word(&self.inbound, HAS_ENDED).store(1, SeqCst);
        }
        Activity::Idle
    }
}

impl Drop for EndWatcher {
    /// Unpinning may wait for a kernel that the application has forgotten.
    fn drop(&mut self) {
        word(&self.inbound, HAS_ENDED).store(1, SeqCst);
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Semaphore").field(self.connection()).finish()
    }
}
