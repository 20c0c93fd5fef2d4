//! The ring of grants, which the receiver fills and mirrors into the sender's memory.
//!
//! It cannot overflow: entry n + [`SLOTS`] is granted only after the buffer of entry n is filled.

use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use super::registered::{Registered, checksum};
use crate::protocol::{Grant, MAX_GROUP, RAILS, SLOTS, Target};
use crate::sync::AtomicU64;

/// An entry is one cache line.
pub const ENTRY_BYTES: usize = 64;
pub const RING_BYTES: usize = SLOTS * ENTRY_BYTES;
const ENTRY_WORDS: usize = ENTRY_BYTES / 8;
/// An entry's words hold the slot plus one with its followers, the address, the tag with the
/// capacity, and the keys. A checksum follows them.
const FIELDS: usize = 3 + RAILS / 2;
const GROUP: u64 = MAX_GROUP as u64;
const _: () = assert!(FIELDS < ENTRY_WORDS);

pub struct GrantRing<P = Registered> {
    pub pages: P,
    /// Points into `pages`, which saves the data calls a bounds check.
    entries: NonNull<[[AtomicU64; ENTRY_WORDS]; SLOTS]>,
    /// How many entries the receiver has stored, or the sender has taken.
    pub count: u64,
    /// The first field of the last entry taken, which each later one exceeds.
    last: u64,
}

// SAFETY: the pointer stands for a shared borrow of atomics.
unsafe impl<P: Send> Send for GrantRing<P> {}

impl GrantRing {
    pub fn new(pages: Registered) -> Self {
        let entries = pages.words().as_chunks().0.first_chunk();
        Self {
            entries: NonNull::from(entries.expect("the pages hold a ring")),
            pages,
            count: 0,
            last: 0,
        }
    }
}

impl<P> GrantRing<P> {
    #[inline(always)]
    pub fn store(&mut self, grant: Grant) {
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        let keys = grant.target.keys;
        let fields: [u64; FIELDS] = std::array::from_fn(|index| match index {
            0 => (grant.slot + 1) * GROUP + u64::from(grant.followers),
            1 => grant.target.address,
            2 => pair(grant.tag as u32, grant.capacity),
            _ => pair(keys[2 * index - 5], keys[2 * index - 6]),
        });
        let entry = self.entry();
        for (word, value) in entry.iter().zip(fields) {
            word.store(value.to_le(), Ordering::Relaxed);
        }
        entry[FIELDS].store(checksum_of(fields).to_le(), Ordering::Relaxed);
        self.count += 1;
    }

    /// `None` until the next entry has arrived whole. The path set has at most `rails` rails.
    #[inline(always)]
    pub fn take(&mut self, rails: usize) -> Option<Grant> {
        let entry = self.entry();
        let word = |index: usize| u64::from_le(entry[index].load(Ordering::Acquire));
        let first = word(0);
        if first <= self.last {
            return None;
        }
        let mut fields = [0; FIELDS];
        fields[0] = first;
        for (index, field) in fields[..3 + rails.div_ceil(2)]
            .iter_mut()
            .enumerate()
            .skip(1)
        {
            *field = word(index);
        }
        if word(FIELDS) != checksum_of(fields) {
            return None;
        }
        (self.count, self.last) = (self.count + 1, fields[0]);
        Some(Grant {
            slot: (fields[0] / GROUP).wrapping_sub(1),
            followers: (fields[0] % GROUP) as u8,
            tag: (fields[2] >> 32) as i32,
            capacity: fields[2] as u32,
            // No eager message is sent on verbs, and the commit brought all earlier ones.
            eager_seen: u64::MAX,
            target: Target {
                address: fields[1],
                keys: std::array::from_fn(|rail| (fields[3 + rail / 2] >> (rail % 2 * 32)) as u32),
                staged: false,
            },
        })
    }

    #[inline(always)]
    fn entry(&self) -> &[AtomicU64; ENTRY_WORDS] {
        // SAFETY: the pages stay where they are for as long as we have them.
        let entries = unsafe { self.entries.as_ref() };
        &entries[self.count as usize % SLOTS]
    }
}

/// The last field goes first, so that the keys of rails that do not exist cost nothing.
#[inline(always)]
fn checksum_of(fields: [u64; FIELDS]) -> u64 {
    checksum(fields.into_iter().rev())
}

#[cfg(all(test, loom))]
mod loom_tests {
    use std::sync::Arc;

    use super::*;
    use crate::sync::model;

    #[test]
    fn a_grant_is_taken_whole_and_once() {
        // An adapter releases nothing, so the checksum does all the work.
        model::check(&[overwrite_an_entry], &["load(Ordering::Acquire)"]);
    }

    fn grant(number: u32) -> Grant {
        let mut keys = [0; RAILS];
        keys[0] = number;
        Grant {
            slot: number.into(),
            tag: number as i32,
            capacity: number,
            eager_seen: u64::MAX,
            followers: number as u8,
            target: Target {
                address: number.into(),
                keys,
                staged: false,
            },
        }
    }

    /// Both ends share the pages, so the receiver's relaxed stores stand for an adapter's writes.
    fn overwrite_an_entry() {
        let pages = Arc::new(std::array::from_fn(|_| Default::default()));
        let ring = || GrantRing {
            pages: pages.clone(),
            entries: NonNull::from(&*pages),
            count: 0,
            last: 0,
        };
        let (mut receiver, mut sender) = (ring(), ring());
        receiver.store(grant(1));
        assert_eq!(sender.take(1), Some(grant(1)));
        receiver.count = SLOTS as u64;
        sender.count = SLOTS as u64;
        let writing = model::spawn(move || receiver.store(grant(2)));
        let early = sender.take(1);
        writing.join().unwrap();
        let taken = Vec::from_iter(early.into_iter().chain(sender.take(1)));
        assert_eq!(taken, [grant(2)]);
    }
}
