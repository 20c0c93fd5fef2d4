//! Paths: each moves chunks to their place, in order, and reports what has arrived.
//!
//! No call blocks, except ending a path. That is the fence: afterwards the path touches none of
//! the caller's buffers. Dropping a path fences it on the spot, and [`Fence`] lets other threads do so.

pub mod cuda_ipc;
mod host_memory;
mod poller;
pub mod shm;
pub mod stream;
pub mod verbs;

use std::io;

pub use host_memory::{HostMemory, Indirection};

use crate::error::{Error, Result, Scope};
pub use crate::protocol::link::AckProgress;
use crate::protocol::meter::FlowSample;
use crate::protocol::{self, PathId, Sender, Transmit};

pub type Receiver = protocol::Receiver<HostMemory>;
/// How far a stream's bytes are acknowledged, and on TCP what the kernel counts for its flow.
pub type StreamSample = (AckProgress, Option<FlowSample>);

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

    fn sample(&mut self) -> Result<StreamSample>;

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
