//! Memory of our own that an adapter reads or writes.

use crate::device::Port;
use crate::error::{Error, Result};
use crate::protocol::message::Window;
use crate::sync::AtomicU64;
use crate::sys::memlock;
use crate::sys::pages::Pages;
use crate::sys::verbs::bindings::ibv_sge;
use crate::sys::verbs::{MemoryRegion, Source};

pub struct Registered {
    /// The registration ends before the pages are freed.
    region: MemoryRegion,
    pages: Pages,
}

impl Registered {
    pub fn new(port: &Port, len: usize, access: u32) -> Result<Self> {
        let failed = |cause| {
            Error::local(format!(
                "cannot register a connection's own memory with {}: {cause}; {}",
                port.label(),
                memlock::ADVICE
            ))
        };
        let pages = Pages::zeroed(len).map_err(failed)?;
        let range = pages.address()..pages.address() + len as u64;
        // SAFETY: the pages are ours, and we touch them only through atomics.
        let region =
            unsafe { MemoryRegion::new(&port.adapter.context, range, Source::Address, access) };
        let region = region.map_err(failed)?;
        Ok(Self { region, pages })
    }

    pub fn words(&self) -> &[AtomicU64] {
        self.pages.words()
    }

    pub fn window(&self) -> Window {
        Window {
            address: self.pages.address(),
            key: self.region.remote_key,
        }
    }

    pub fn entry(&self, offset: usize, len: usize) -> ibv_sge {
        ibv_sge {
            addr: self.pages.address() + offset as u64,
            length: len as u32,
            lkey: self.region.local_key,
        }
    }
}

/// A checksum against torn reads: an adapter may write words in any order. Each step is
/// one-to-one, so one stale word always shows, and several nearly always. Zeros ahead of the
/// other words make no difference.
#[inline(always)]
pub fn checksum(words: impl IntoIterator<Item = u64>) -> u64 {
    words.into_iter().fold(0, |sum: u64, word| {
        (sum.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    })
}
