//! Paths: each moves chunks to their place, in order, and reports what has arrived.
//!
//! No call blocks, except ending a path. That is the fence: afterwards the path touches none of
//! the caller's buffers. Dropping a path fences it on the spot, and [`Fence`] lets other threads do so.

pub mod cuda_ipc;
mod poller;
pub mod shm;
pub mod stream;
pub mod verbs;

use std::io;
use std::sync::Arc;

use crate::error::{Error, Result, Scope};
use crate::memory;
pub use crate::protocol::link::AckProgress;
use crate::protocol::{self, Buffer, PathId, Sender, Target, Transmit};

pub type Receiver = protocol::Receiver<HostMemory>;

/// Paths whose fence can run on other threads.
pub trait Fence {
    /// Ends at once what cannot block, and returns the jobs that end the rest. No job waits for
    /// another.
    fn into_jobs(self) -> Vec<FenceJob>;
}

/// The part of a fence that may block.
pub struct FenceJob {
    /// The adapter whose offload threads run the job. It is empty for streams.
    pub device: String,
    /// What the job ends, such as "the queue pairs on mlx5_0:1".
    pub subject: String,
    pub run: Box<dyn FnOnce() -> io::Result<()> + Send>,
}

impl FenceJob {
    /// Dropping a stream waits for the thread that serves it, and cannot fail.
    pub fn dropping_stream(stream: impl Send + 'static) -> Self {
        Self {
            device: String::new(),
            subject: "a stream that a worker thread serves".into(),
            run: Box::new(move || {
                drop(stream);
                Ok(())
            }),
        }
    }
}

/// The sending end of a stream.
pub trait SendPath: Send {
    /// Takes bytes to carry, and may hold them back until [`SendPath::flush`].
    ///
    /// # Safety
    /// The source may be read, and its region lives, until the sender learns of its delivery or the
    /// path is dropped.
    unsafe fn post(&mut self, transmit: Transmit) -> Result<()>;

    /// Starts or continues what was posted.
    fn flush(&mut self, sender: &mut Sender) -> Result<()>;

    /// Tells the sender how many chunks have been read from their buffers.
    fn poll(&mut self, path: PathId, sender: &mut Sender) -> Result<()>;

    fn ack_progress(&mut self) -> Result<AckProgress>;

    /// Whether another thread serves the path, so that dropping it may have to wait.
    fn has_worker(&self) -> bool {
        false
    }

    /// Gives back the pages of the path's buffers, if they are empty.
    fn trim(&mut self) {}

    /// How many packets the kernel has sent again.
    fn retransmitted(&self) -> u32 {
        0
    }
}

/// The receiving end of a stream.
pub trait RecvPath: Send {
    /// Tells the receiver what has arrived.
    fn poll(&mut self, path: PathId, receiver: &mut Receiver) -> Result<()>;

    /// Whether another thread serves the path, so that dropping it may have to wait.
    fn has_worker(&self) -> bool {
        false
    }

    /// Gives back the pages of the path's buffers, if they are empty.
    fn trim(&mut self) {}
}

/// Joins the outcomes of polling two paths. The earlier error is kept, unless only the later one
/// is fatal to the link.
#[inline]
pub fn more_severe(earlier: Result<()>, later: Result<()>) -> Result<()> {
    let is_fatal = |error: &Error| matches!(error.scope(), Scope::Link | Scope::Peer);
    match (earlier, later) {
        (Err(earlier), Err(later)) if is_fatal(&later) && !is_fatal(&earlier) => Err(later),
        (earlier, later) => earlier.and(later),
    }
}

/// The posted buffers of one link, as one path set reaches them.
#[derive(Clone)]
pub struct HostMemory {
    /// Where the threads that read streams look up a chunk's place.
    targets: Option<Arc<stream::Targets>>,
    /// The slot of each rail's adapter, on verbs.
    adapter_slots: Vec<usize>,
}

impl HostMemory {
    /// # Safety
    /// Each buffer posted to the receiver that holds this came from the link's registrar, and may
    /// be written until it is filled. Otherwise the paths are dropped and the receiver left alone.
    pub unsafe fn new(targets: Option<Arc<stream::Targets>>, adapter_slots: Vec<usize>) -> Self {
        Self {
            targets,
            adapter_slots,
        }
    }
}

impl protocol::RecvMemory for HostMemory {
    fn copy(&mut self, buffer: &Buffer, bytes: &[u8]) {
        assert!(bytes.len() <= buffer.len as usize && !buffer.on_gpu);
        // SAFETY: a posted buffer may be written until it is filled, and the bytes fit.
        unsafe { memory::copy_in(buffer.address, bytes, buffer.polled) };
    }

    fn target(&self, buffer: &Buffer) -> Target {
        if self.targets.is_some() {
            return Target {
                staged: buffer.on_gpu,
                ..Target::default()
            };
        }
        // SAFETY: a posted buffer came from the link's registrar.
        unsafe { verbs::target_of(buffer, &self.adapter_slots) }
    }

    #[inline]
    fn expose(&mut self, slot: u64, buffer: &Buffer) {
        if let Some(targets) = &self.targets {
            // SAFETY: the buffer may be written until it is filled, and the receiver seals it first.
            unsafe { targets.expose(slot, buffer) };
        }
    }

    #[inline]
    fn seal(&mut self, slot: u64) -> Result<()> {
        match &self.targets {
            Some(targets) => targets.seal(slot),
            None => Ok(()),
        }
    }
}
