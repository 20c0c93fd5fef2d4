//! The posted buffers of one link, as one path set reaches them.

use std::sync::Arc;

use super::{stream, verbs};
use crate::error::Result;
use crate::memory;
use crate::protocol::migration::EagerMessage;
use crate::protocol::{Buffer, RecvMemory, Sealed, Target};

#[derive(Clone)]
pub struct HostMemory {
    /// `None` if adapters write every buffer at its own address.
    indirection: Option<Indirection>,
    /// The slot of each rail's adapter, on verbs.
    adapter_slots: Vec<usize>,
}

#[derive(Clone)]
pub enum Indirection {
    /// Where the threads that read streams look up a chunk's place.
    Streams(Arc<stream::Targets>),
    Bounces(Arc<verbs::Bounces>),
}

impl HostMemory {
    /// # Safety
    /// Each buffer posted to the receiver that holds this came from the link's registrar, and may
    /// be written until it is filled. Otherwise the paths are dropped and the receiver left alone.
    pub unsafe fn new(indirection: Option<Indirection>, adapter_slots: Vec<usize>) -> Self {
        Self {
            indirection,
            adapter_slots,
        }
    }
}

impl RecvMemory for HostMemory {
    fn copy(&mut self, buffer: &Buffer, bytes: &[u8]) {
        assert!(bytes.len() <= buffer.len as usize && !buffer.on_gpu);
        // SAFETY: a posted buffer may be written until it is filled, and the bytes fit.
        unsafe { memory::copy_in(buffer.address, bytes, buffer.polled) };
    }

    fn recycle(&mut self, message: Box<EagerMessage>) {
        if let Some(Indirection::Streams(targets)) = &self.indirection {
            targets.spares.put(message);
        }
    }

    fn free_recycled(&mut self) {
        if let Some(Indirection::Streams(targets)) = &self.indirection {
            targets.spares.clear();
        }
    }

    fn target(&self, slot: u64, buffer: &Buffer) -> Target {
        let indirect = match &self.indirection {
            Some(Indirection::Streams(_)) => Some(Target {
                staged: buffer.on_gpu,
                ..Target::default()
            }),
            Some(Indirection::Bounces(bounces)) => bounces.target(slot, buffer),
            None => None,
        };
        // SAFETY: a posted buffer came from the link's registrar.
        indirect.unwrap_or_else(|| unsafe { verbs::target_of(buffer, &self.adapter_slots) })
    }

    #[inline(always)]
    fn is_direct(&self) -> bool {
        self.indirection.is_none()
    }

    #[inline]
    fn can_expose(&mut self, buffer: &Buffer) -> bool {
        match &self.indirection {
            Some(Indirection::Bounces(bounces)) => bounces.can_expose(buffer),
            _ => true,
        }
    }

    #[inline(always)]
    fn expose(&mut self, slot: u64, buffer: &Buffer) {
        // SAFETY: the buffer may be written until it is filled, and the receiver seals it first.
        unsafe {
            match &self.indirection {
                None => {}
                Some(Indirection::Streams(targets)) => targets.expose(slot, buffer),
                Some(Indirection::Bounces(bounces)) => bounces.expose(slot, buffer),
            }
        }
    }

    #[inline(always)]
    fn seal(&mut self, slot: u64, len: u32) -> Result<Sealed> {
        match &self.indirection {
            None => Ok(Sealed::InPlace),
            Some(Indirection::Streams(targets)) => targets.seal(slot).map(|()| Sealed::InPlace),
            Some(Indirection::Bounces(bounces)) => Ok(bounces.seal(slot, len)),
        }
    }
}
