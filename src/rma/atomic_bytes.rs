//! Loads and stores of host memory that other threads, peers and atomic adds use at the same time.
//!
//! Atomic accesses that race must have the same size. So each byte is always reached in the same
//! way: through its aligned word, or singly if that word reaches outside the memory.

use std::ops::Range;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU8, AtomicU64, fence};

const WORD: usize = 8;

pub struct AtomicBytes<'a> {
    head: &'a [AtomicU8],
    words: &'a [AtomicU64],
    tail: &'a [AtomicU8],
}

impl AtomicBytes<'_> {
    /// # Safety
    /// The range is host memory that stays allocated while the result lives, and no Rust code
    /// makes a non-atomic access to it meanwhile.
    pub unsafe fn new(range: &Range<u64>) -> Self {
        let bytes: &[AtomicU8] = match (range.end - range.start) as usize {
            0 => &[],
            // SAFETY: the memory is allocated, and atomics allow others to change it.
            len => unsafe { slice::from_raw_parts(range.start as *const AtomicU8, len) },
        };
        // SAFETY: any eight bytes are a valid word, and the three parts do not overlap.
        let (head, words, tail) = unsafe { bytes.align_to() };
        Self { head, words, tail }
    }

    /// A thread that loads one of these bytes also sees what this thread had stored before.
    pub fn store(&self, mut offset: usize, mut bytes: &[u8]) {
        fence(Release);
        while !bytes.is_empty() {
            let count = match self.locate(offset, bytes.len()) {
                Unit::Byte(byte) => {
                    byte.store(bytes[0], Relaxed);
                    1
                }
                Unit::PartOfWord(word, part) => {
                    // The other bytes of the word may be changing too.
                    let _ = word.fetch_update(Relaxed, Relaxed, |old| {
                        let mut new = old.to_ne_bytes();
                        new[part.clone()].copy_from_slice(&bytes[..part.len()]);
                        Some(u64::from_ne_bytes(new))
                    });
                    part.len()
                }
                Unit::Words(words) => {
                    for (word, value) in words.iter().zip(bytes.as_chunks().0) {
                        word.store(u64::from_ne_bytes(*value), Relaxed);
                    }
                    words.len() * WORD
                }
            };
            offset += count;
            bytes = &bytes[count..];
        }
    }

    pub fn load(&self, mut offset: usize, mut bytes: &mut [u8]) {
        while !bytes.is_empty() {
            let count = match self.locate(offset, bytes.len()) {
                Unit::Byte(byte) => {
                    bytes[0] = byte.load(Relaxed);
                    1
                }
                Unit::PartOfWord(word, part) => {
                    let value = word.load(Relaxed).to_ne_bytes();
                    bytes[..part.len()].copy_from_slice(&value[part.clone()]);
                    part.len()
                }
                Unit::Words(words) => {
                    for (word, value) in words.iter().zip(bytes.as_chunks_mut().0) {
                        *value = word.load(Relaxed).to_ne_bytes();
                    }
                    words.len() * WORD
                }
            };
            offset += count;
            bytes = &mut bytes[count..];
        }
        fence(Acquire);
    }

    /// Returns the first unit of the `len` bytes at `offset`.
    fn locate(&self, offset: usize, len: usize) -> Unit<'_> {
        let Some(offset) = offset.checked_sub(self.head.len()) else {
            return Unit::Byte(&self.head[offset]);
        };
        let (index, start) = (offset / WORD, offset % WORD);
        if index >= self.words.len() {
            Unit::Byte(&self.tail[offset - self.words.len() * WORD])
        } else if start > 0 || len < WORD {
            Unit::PartOfWord(&self.words[index], start..WORD.min(start + len))
        } else {
            Unit::Words(&self.words[index..self.words.len().min(index + len / WORD)])
        }
    }
}

enum Unit<'a> {
    Byte(&'a AtomicU8),
    PartOfWord(&'a AtomicU64, Range<usize>),
    Words(&'a [AtomicU64]),
}
