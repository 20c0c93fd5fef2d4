//! The single copy: the receiver reads the sender's buffer itself, where the kernel lets it.
//!
//! The sender cannot stop a read that is under way. So each read ends with a word of the sender's
//! that it clears when it takes its buffers back, and counts only if that word still stands. That
//! also shows up a process that has come by the sender's id.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::Result;
use crate::sys::process;
use crate::sys::shared::read_process;
use crate::sys::socket::part;

/// The sender's word. Dropping it takes back every buffer that was offered.
pub struct RevocationWord(Box<AtomicU64>);

/// The sender, as the receiver reads it.
pub struct Source {
    process: i32,
    word_address: u64,
    revocation_word: u64,
}

impl RevocationWord {
    pub fn new() -> Result<Self> {
        Ok(Self(Box::new(
            (u64::from_ne_bytes(process::random()?) | 1).into(),
        )))
    }

    /// Its address and its value.
    pub fn describe(&self) -> [u64; 2] {
        [self.0.as_ptr() as u64, self.0.load(Ordering::Relaxed)]
    }
}

impl Drop for RevocationWord {
    fn drop(&mut self) {
        // SAFETY: the word is ours. A plain store to memory about to be freed might be left out.
        unsafe { self.0.as_ptr().write_volatile(0) };
        std::sync::atomic::fence(Ordering::SeqCst);
    }
}

impl Source {
    /// `None` if the kernel does not let us read that process.
    pub fn open(process: i32, [word_address, revocation_word]: [u64; 2]) -> Option<Self> {
        let this = Self {
            process,
            word_address,
            revocation_word,
        };
        // SAFETY: it writes nothing.
        unsafe { this.read(0, 0, 0) }.is_ok().then_some(this)
    }

    /// # Safety
    /// The caller may write `len` bytes at `to`. After an error they hold anything.
    pub unsafe fn read(&self, from: u64, to: u64, len: usize) -> io::Result<()> {
        let mut seen = 0u64;
        let here = [part(to, len), part((&raw mut seen) as u64, 8)];
        let there = [part(from, len), part(self.word_address, 8)];
        // SAFETY: the caller's promise, and `seen` is ours.
        unsafe { read_process(self.process, here, there) }?;
        match seen == self.revocation_word {
            true => Ok(()),
            false => Err(io::Error::other("the sender has taken its buffers back")),
        }
    }
}
