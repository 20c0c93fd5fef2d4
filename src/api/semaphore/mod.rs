//! Counters by which two ranks tell each other that their writes have landed.

mod take;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Context, Waker};
use std::time::Duration;

use futures_lite::future::{Boxed, FutureExt};
use once_cell::sync::OnceCell;

use super::memory::AtomicWords;
use super::progress_cell::{ProgressCell, Work};
use super::{Connection, Error, Memory, OobTopic, Pending, Permissions, RemoteMemory, Result};
use crate::rma::{Activity, Timeout, WorkRequest};
use crate::sys::application::{AppContext, Pin};

// These offsets are the layout of `braid_device_semaphore_t` in `braid_device.h`.
const ARRIVED: usize = 0;
const TAKEN_BY_HOST: usize = 8;
const HAS_ENDED: usize = 16;
const TAKEN_BY_DEVICE: usize = 128;
const BYTES: usize = 136;

/// One end of a pair. Each [`signal`](Self::signal) lets one [`wait`](Self::wait) at the other end
/// return, after the writes that were started before it on the same connection have landed.
#[derive(Clone)]
pub struct Semaphore(Arc<Inner>);

struct Inner {
    // This field is dropped first, so that the page is unpinned before it is freed.
    for_kernels: OnceCell<(ProgressCell<EndWatcher>, Pin)>,
    connection: Connection,
    inbound: Memory,
    outbound: RemoteMemory,
}

/// Tells waiting kernels when no more signals can come.
struct EndWatcher {
    ended: Option<Boxed<()>>,
    connection: Connection,
    inbound: Memory,
}

impl Semaphore {
    /// Makes this end of a pair, and both ends must call this. The nth semaphore that is made on a
    /// connection is paired with the peer's nth.
    pub fn new(connection: &Connection) -> Pending<Self> {
        let (connection, topic) = (connection.clone(), OobTopic::Semaphore.into());
        let exchange = || {
            let inbound = connection.allocate(BYTES, Permissions::ATOMIC)?;
            let message =
                (connection.session).exchange_oob(topic, &inbound.descriptor().to_bytes());
            Result::Ok((inbound, message))
        };
        let (exchanged, peer) = (exchange(), connection.remote_rank());
        Pending::new(format!("rank {peer}'s end of a semaphore"), async move {
            let (inbound, message) = exchanged?;
            Ok(Self(Arc::new(Inner {
                outbound: RemoteMemory::from_bytes(&message.read().await?)?,
                connection,
                inbound,
                for_kernels: OnceCell::new(),
            })))
        })
    }

    /// Returns the connection that carries the semaphore's signals.
    pub fn connection(&self) -> &Connection {
        &self.0.connection
    }

    /// Signals the other end. The call waits only for [room on the connection](Connection).
    pub fn signal(&self) -> Result<()> {
        self.connection().atomic_add(&self.0.outbound, ARRIVED, 1)
    }

    /// Blocks until it can take one signal. A wait that times out takes none.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        self.wait_within(&mut Timeout::new(timeout))
    }

    pub(super) fn wait_within(&self, timeout: &mut Timeout) -> Result<()> {
        let session = &self.connection().session;
        let check = || {
            // The failure is read first, so that signals which arrived before the end still count.
            let failure = session.failure();
            if self.try_wait() {
                return Some(Ok(()));
            }
            failure.map(|error| Err(error.into()))
        };
        session.wait(timeout, check).unwrap_or_else(|| {
            let what = format!("a signal from rank {}", self.connection().remote_rank());
            Err(Error::timeout(what, timeout))
        })
    }

    /// Takes one signal if there is one, and returns whether it did.
    pub fn try_wait(&self) -> bool {
        let word = |offset| self.0.inbound.atomic(offset);
        take::take_signal(word(ARRIVED), word(TAKEN_BY_HOST), word(TAKEN_BY_DEVICE))
    }

    /// Returns a `braid_device_semaphore_t *` of `braid_device.h`, on which the kernels of one GPU
    /// can wait. The first call needs that GPU's CUDA context to be current. The pointer is valid
    /// until the last clone of the semaphore is dropped.
    pub fn device_handle(&self) -> Result<*mut c_void> {
        let (connection, inbound) = (&self.0.connection, &self.0.inbound);
        let (_, pin) = self.0.for_kernels.get_or_try_init(|| {
            let pin = Pin::new(AppContext::current()?, inbound.as_ptr() as u64, BYTES)?;
            let session = connection.session.clone();
            let watcher = EndWatcher {
                ended: Some(async move { session.ended().await }.boxed()),
                connection: connection.clone(),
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
    const DOING: &'static str = "watching a semaphore";

    fn poll(&mut self, waker: &Waker) -> Activity {
        if let Some(ended) = &mut self.ended
            && ended.poll(&mut Context::from_waker(waker)).is_ready()
        {
            self.ended = None;
            self.inbound.atomic(HAS_ENDED).store(1, SeqCst);
        }
        Activity::Idle
    }

    /// The connection ends too, because the host asks the connection why a kernel's wait failed.
    fn fail(&mut self, error: Error) {
        self.ended = None;
        let cause = crate::error::Error::local(error.to_string());
        self.connection.session.abort(cause);
        self.inbound.atomic(HAS_ENDED).store(1, SeqCst);
    }
}

impl Drop for EndWatcher {
    /// Releases any kernel that the application has forgotten, because unpinning may wait for it.
    fn drop(&mut self) {
        self.inbound.atomic(HAS_ENDED).store(1, SeqCst);
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Semaphore").field(self.connection()).finish()
    }
}
