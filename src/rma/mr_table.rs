//! The memory regions (MRs) of one link: the windows that have been registered with its adapters.
//!
//! A window is registered at its first use on the link. The driver may take seconds over that, or
//! never answer, so the call runs on a blocking thread while the progress thread polls for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use futures_lite::future::{Boxed, FutureExt};
use parking_lot::Mutex;

use super::domain::DomainContext;
use super::window::{LocalSlice, Window};
use crate::error::{Error, Result};
use crate::link::{RecvLink, SendLink};
use crate::memory::{Region, Registrar};
use crate::protocol::Buffer;
use crate::runtime::{Countdown, catch_panic};

/// Dropping the table closes its link and deregisters its regions, and both may block.
pub struct MrTable {
    link: Arc<SharedLink>,
    /// The outcomes of registrations by window id. An error stays until one operation has taken it.
    regions: HashMap<u64, Result<Arc<Mr>>>,
    /// Only one registration runs at a time, so a driver that hangs holds one thread for each link.
    job: Option<Job>,
    context: Arc<DomainContext>,
}

pub enum Link {
    Send(Arc<SendLink>),
    Recv(Arc<RecvLink>),
}

struct SharedLink {
    link: Link,
    /// The lock is held during the close, so that a deregistration cannot overtake it.
    is_closed: Mutex<bool>,
}

/// One window's registration with one link. Dropping it deregisters the window, which may block.
pub struct Mr {
    region: Arc<Region>,
    link: Arc<SharedLink>,
}

/// A registration that runs on a blocking thread.
struct Job {
    window_id: u64,
    /// The outer error stands for a panic.
    outcome: Boxed<Result<Result<Arc<Mr>>>>,
    deadline: Countdown,
    is_overdue: bool,
}

impl MrTable {
    pub fn new(link: Link, context: Arc<DomainContext>) -> Self {
        let is_closed = Mutex::new(false);
        Self {
            link: Arc::new(SharedLink { link, is_closed }),
            regions: HashMap::new(),
            job: None,
            context,
        }
    }

    /// Collects a finished registration. An error means that the job panicked, which ends the link.
    pub fn poll_job(&mut self) -> Result<()> {
        let Some(job) = &mut self.job else {
            return Ok(());
        };
        match job.outcome.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Pending => job.is_overdue = job.deadline.has_expired(Instant::now()),
            Poll::Ready(outcome) => {
                let window_id = job.window_id;
                self.job = None;
                self.regions.insert(window_id, outcome?);
            }
        }
        Ok(())
    }

    /// Starts to register the window unless it is registered. While a job is overdue, every window
    /// that is not registered fails at once, so that queued operations do not each wait in turn.
    pub fn poll_register(&mut self, window: &Arc<Window>) -> Poll<Result<()>> {
        match (self.regions.get(&window.id), &self.job) {
            (Some(Ok(_)), _) => Poll::Ready(Ok(())),
            (Some(Err(error)), _) => {
                let error = error.clone();
                self.regions.remove(&window.id);
                Poll::Ready(Err(error))
            }
            (None, Some(job)) if job.is_overdue => Poll::Ready(Err(self.overdue())),
            (None, Some(_)) => Poll::Pending,
            (None, None) => {
                self.job = Some(self.start_job(window.clone()));
                Poll::Pending
            }
        }
    }

    /// Returns the link's buffer for at most one segment, or `None` until its window is registered.
    pub fn locate(&mut self, slice: &LocalSlice) -> Result<Option<Buffer>> {
        if let Some(Ok(mr)) = self.regions.get(&slice.window.id) {
            let (address, len) = (slice.address(), slice.size() as usize);
            let registrar = self.link.registrar();
            return registrar.locate(address, len, Some(&mr.region)).map(Some);
        }
        let _ = self.poll_register(&slice.window)?;
        Ok(None)
    }

    /// Takes out the window's region and job. The caller drops the result with no lock held.
    pub fn remove(&mut self, window: &Window) -> impl Sized + use<> {
        let job = self.job.take_if(|job| job.window_id == window.id);
        (self.regions.remove(&window.id), job)
    }

    /// Returns a call that closes the link, and tells the peer the cause if there is one. The call
    /// may block.
    pub fn closing(&self, cause: Option<Error>) -> impl FnOnce() + Send + use<> {
        let shared = self.link.clone();
        move || {
            let mut is_closed = shared.is_closed.lock();
            match (&shared.link, cause) {
                (Link::Send(link), Some(cause)) => link.abort(cause),
                (Link::Recv(link), Some(cause)) => link.abort(cause),
                (Link::Send(link), None) => link.close(),
                (Link::Recv(link), None) => link.close(),
            }
            *is_closed = true;
        }
    }

    fn start_job(&self, window: Arc<Window>) -> Job {
        let (window_id, link) = (window.id, self.link.clone());
        let register = move || catch_panic("registering memory", || Mr::register(link, &window));
        let (runtime, endpoint) = (&self.context.runtime, &self.context.endpoint);
        let outcome = runtime.offload_on(&endpoint.device().name, register);
        Job {
            window_id,
            outcome: async { outcome.await? }.boxed(),
            deadline: Countdown::new(endpoint.peer_timeout()),
            is_overdue: false,
        }
    }

    #[cold]
    fn overdue(&self) -> Error {
        let endpoint = &self.context.endpoint;
        Error::local(format!(
            "cannot register memory with {}: its driver has not answered within \
             BRAID_PEER_TIMEOUT ({:?}); look for its errors in dmesg",
            endpoint.device().name,
            endpoint.peer_timeout()
        ))
    }
}

impl Drop for MrTable {
    fn drop(&mut self) {
        // A job that hangs holds the link too, so dropping our reference would not close it.
        self.closing(None)();
    }
}

impl SharedLink {
    fn registrar(&self) -> &Registrar {
        match &self.link {
            Link::Send(link) => link.registrar(),
            Link::Recv(link) => link.registrar(),
        }
    }
}

impl Mr {
    /// Blocks in the drivers of the link's adapters and of the GPU.
    fn register(link: Arc<SharedLink>, window: &Window) -> Result<Arc<Self>> {
        let _memory = window.hold_memory()?;
        // SAFETY: the window keeps its descriptor open. Its memory stays valid while it is held, and
        // after `add_mr` the window deregisters this region before its owner frees the memory.
        let region = unsafe { link.registrar().register(window.spec()) }?;
        let mr = Arc::new(Self { region, link });
        let open_handle = match &mr.link.link {
            Link::Send(link) => {
                link.prepare(&mr.region);
                link.open_handle(&mr.region)
            }
            Link::Recv(link) => {
                link.prepare(&mr.region);
                None
            }
        };
        window.add_mr(&mr, open_handle);
        Ok(mr)
    }

    /// Once this returns, neither the link nor an adapter touches the window through this region.
    pub fn release(&self) {
        // The link has logged a fence that failed, and a drop can report nothing more.
        let _ = match (&self.link.link, &*self.link.is_closed.lock()) {
            (_, true) => Ok(()),
            (Link::Send(link), false) => link.release(&self.region),
            (Link::Recv(link), false) => link.release(&self.region),
        };
        self.region.deregister();
    }
}

impl Drop for Mr {
    fn drop(&mut self) {
        self.release();
    }
}
