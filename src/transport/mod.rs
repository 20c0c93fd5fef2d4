//! Paths: each moves pieces to their place, in order, and reports it.
//!
//! No call blocks, except dropping a path. That is the fence: once it returns, the path touches no
//! memory of the host's.

pub mod cuda_ipc;
pub mod shm;
pub mod stream;
pub mod verbs;

use std::any::Any;
use std::sync::Arc;

use crate::error::Result;
use crate::memory::{self, Region};
use crate::protocol::{self, Buffer, Grant, PathId, Sender, Target, Transmit};

pub type Receiver = protocol::Receiver<HostMemory>;

/// What the peer's kernel or adapter has made of what a path sent. Those answer even while its
/// process is stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AckProgress {
    /// All is acknowledged.
    Idle,
    /// The peer has no room for more.
    Blocked,
    Busy {
        /// Grows, by about the bytes, with each acknowledgement.
        acknowledged: u64,
        /// So many bytes may cross before that.
        stride: u64,
    },
}

pub trait SendPath: Any + Send {
    /// Takes a piece, and may hold it back until [`SendPath::flush`].
    ///
    /// # Safety
    /// The piece's memory may be read, and its region lives, until the sender learns of its
    /// delivery or the path is dropped.
    unsafe fn post(&mut self, piece: Transmit) -> Result<()>;

    /// Starts or continues what was posted.
    fn flush(&mut self, sender: &mut Sender) -> Result<()>;

    /// Reports what it has read, and what it knows to be delivered.
    fn poll(&mut self, path: PathId, sender: &mut Sender) -> Result<()>;

    /// Reports grants, where those come by the path and not by the control stream.
    fn poll_grants(&mut self, _sender: &mut Sender) -> Result<()> {
        Ok(())
    }

    fn ack_progress(&mut self) -> Result<AckProgress>;

    /// Gives back the pages of its buffers, if they are empty.
    fn trim(&mut self) {}

    /// Packets that were sent again, where that can be known. An adapter does not tell.
    fn retransmitted(&self) -> u32 {
        0
    }
}

pub trait RecvPath: Any + Send {
    /// Reports what has arrived.
    fn poll(&mut self, path: PathId, receiver: &mut Receiver) -> Result<()>;

    /// Whether a part of it may still deliver after an error.
    fn outlives_errors(&self) -> bool {
        false
    }

    /// Changes with every packet, where the sender has no such count of its own. It may block.
    fn psn_query(&self) -> Option<u32> {
        None
    }

    /// Gives back the pages of its buffers, if they are empty.
    fn trim(&mut self) {}

    /// `None` where grants go by the control stream.
    fn grant_carrier(&mut self) -> Option<&mut dyn GrantCarrier> {
        None
    }
}

pub trait GrantCarrier {
    fn push(&mut self, grant: Grant);
    fn flush(&mut self) -> Result<()>;
    /// With no buffer unfilled, every grant is known to have arrived.
    fn ack_progress(&mut self, has_unfilled: bool) -> Result<AckProgress>;
}

/// The posted buffers of one link, as one set of paths reaches them.
pub struct HostMemory(Approach);

#[derive(Clone)]
pub enum Approach {
    /// By threads that look up where a chunk belongs.
    Streams(Arc<stream::Targets>),
    /// By the adapters in these slots, one for each rail.
    Verbs(Vec<usize>),
}

impl HostMemory {
    /// # Safety
    /// Each buffer posted to the receiver that holds this came from the link's registrar, and may
    /// be written until it is filled. Otherwise the paths are dropped and the receiver left alone.
    pub unsafe fn new(approach: Approach) -> Self {
        Self(approach)
    }
}

impl protocol::RecvMemory for HostMemory {
    fn copy(&mut self, buffer: &Buffer, bytes: &[u8]) {
        assert!(bytes.len() <= buffer.len as usize && !buffer.on_gpu);
        // SAFETY: the promise made to `new`.
        unsafe { memory::copy_in(buffer.address, bytes, buffer.polled) };
    }

    fn target(&self, buffer: &Buffer) -> Target {
        let mut target = Target::default();
        // SAFETY: the promise made to `new`.
        match (&self.0, unsafe { Region::of(buffer) }) {
            (Approach::Streams(_), _) => target.staged = buffer.on_gpu,
            (Approach::Verbs(slots), Some(region)) => {
                target.address = buffer.address;
                for (key, &slot) in target.keys.iter_mut().zip(slots) {
                    *key = region.key(slot);
                }
            }
            (Approach::Verbs(_), None) => {}
        }
        target
    }

    #[inline]
    fn expose(&mut self, slot: u64, buffer: &Buffer) {
        if let Approach::Streams(targets) = &self.0 {
            // SAFETY: the promise made to `new`; the receiver seals a buffer before it is filled.
            unsafe { targets.expose(slot, buffer) };
        }
    }

    #[inline]
    fn seal(&mut self, slot: u64) -> Result<()> {
        match &self.0 {
            Approach::Streams(targets) => targets.seal(slot),
            Approach::Verbs(_) => Ok(()),
        }
    }
}
