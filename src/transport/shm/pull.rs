//! The single copy: the receiver reads the sender's buffer itself, where the kernel lets it.
//!
//! The sender cannot stop a read that is under way. So each read ends with the sender's revocation
//! word, which the sender clears when it revokes its buffers, and counts only if that word is
//! unchanged. The check also catches another process that has been given the sender's pid.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::Result;
use crate::sys::process;
use crate::sys::shared::read_process;
use crate::sys::socket::part;

/// A random word in the sender's memory. Dropping it revokes every buffer that was offered.
pub struct RevocationWord(Box<AtomicU64>);

/// The sender, as the receiver reads it.
pub struct Source {
    process: i32,
    word_address: u64,
    revocation_word: u64,
}

impl RevocationWord {
    pub fn new() -> Result<Self> {
        let value = u64::from_ne_bytes(process::random()?) | 1;
        Ok(Self(Box::new(value.into())))
    }

    /// Returns the word's address and its value.
    pub fn describe(&self) -> [u64; 2] {
        [self.0.as_ptr() as u64, self.0.load(Ordering::Relaxed)]
    }
}

impl Drop for RevocationWord {
    fn drop(&mut self) {
        // SAFETY: the box owns the word. A plain store just before a free might be left out.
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
        // SAFETY: a read of zero bytes writes nothing.
        unsafe { this.read(0, 0, 0) }.is_ok().then_some(this)
    }

    /// # Safety
    /// The caller may write `len` bytes at `to`. After an error they hold anything.
    pub unsafe fn read(&self, from: u64, to: u64, len: usize) -> io::Result<()> {
        let mut seen = 0u64;
        let here = [part(to, len), part((&raw mut seen) as u64, 8)];
        let there = [part(from, len), part(self.word_address, 8)];
        // SAFETY: the caller may write `len` bytes at `to`, and `seen` is a local word.
        unsafe { read_process(self.process, here, there) }?;
        if seen != self.revocation_word {
            return Err(io::Error::other("the sender has taken its buffers back"));
        }
        Ok(())
    }
}
