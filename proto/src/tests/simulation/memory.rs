//! The two hosts' buffers, which judge every read and write.
//!
//! Each receive is due one known message, so a chunk needs no bytes: it says which part of which
//! message it is. Eager messages pass through the protocol's own memory, and so are real bytes.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::LazyLock;

use super::path_set::PathSet;
use super::plan::LONGEST;
use crate::error::Result;
use crate::tests::random::Random;
use crate::{Buffer, RecvMemory, SLOTS, Sealed, Target};

const SPACING: u64 = 1 << 32;
pub const BOUNCED: u64 = 1 << 63;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| Random::new(0).bytes(LONGEST + 3 * SLOTS));

pub struct Memory {
    pub sources: Pool,
    pub sinks: Pool,
    lens: Vec<u32>,
    landed: Vec<Vec<Range<u32>>>,
    /// The length of each message that went eagerly and has not reached its buffer.
    pub ahead: BTreeMap<usize, usize>,
    /// The eager messages that a stream has written to their buffers.
    placed: BTreeSet<usize>,
    pub has_landed_twice: bool,
}

/// Buffers, each lent to one message at a time and reused at once.
#[derive(Default)]
pub struct Pool {
    holders: Vec<Option<usize>>,
    free: Vec<usize>,
}

/// A part of a message.
#[derive(Clone, Copy, Debug)]
pub struct Bytes {
    pub message: usize,
    pub offset: u32,
    pub len: u32,
}

/// The buffers that TCP streams may write, by slot, and how many are writing each.
pub type Targets = Rc<RefCell<BTreeMap<u64, (Buffer, u32)>>>;

/// The receiver's memory as one path set reaches it.
#[derive(Clone)]
pub struct PathMemory {
    memory: Rc<RefCell<Memory>>,
    epoch: u64,
    /// `None` on verbs.
    targets: Option<Targets>,
    bounces: Option<Rc<RefCell<Bounces>>>,
}

/// The bounce buffers of rails on a standby, which GPU receives land in. Their addresses have
/// [`BOUNCED`] set.
#[derive(Default)]
pub struct Bounces {
    /// How many more receives can be granted. The driver adds more when one has been refused.
    pub spare: usize,
    pub is_short: bool,
    /// The parts that have landed, by the address of the receive's own buffer.
    pub parts: BTreeMap<u64, Vec<(u64, Bytes)>>,
    exposed: BTreeMap<u64, u64>,
    /// The slot and address of each whole message that is still to be copied.
    pub sealed: Vec<(u64, u64)>,
}

impl Bounces {
    /// Whether all of a message has landed here. Chunks of one path set do not overlap.
    pub fn holds(&self, message: usize, len: u32) -> bool {
        let parts = self.parts.values().flatten().map(|(_, bytes)| bytes);
        parts
            .filter(|it| it.message == message)
            .map(|it| it.len)
            .sum::<u32>()
            == len
    }

    pub fn write(&mut self, address: u64, bytes: Bytes) {
        let address = address & !BOUNCED;
        let parts = self.parts.entry(address / SPACING * SPACING).or_default();
        parts.push((address, bytes));
    }
}

impl Pool {
    pub fn lend(&mut self, message: usize) -> u64 {
        let index = self.free.pop().unwrap_or_else(|| {
            self.holders.push(None);
            self.holders.len() - 1
        });
        self.holders[index] = Some(message);
        index as u64 * SPACING
    }

    pub fn take_back(&mut self, address: u64) {
        let index = (address / SPACING) as usize;
        self.holders[index] = None;
        self.free.push(index);
    }

    pub fn take_all_back(&mut self) {
        self.holders.fill(None);
    }

    pub fn holder(&self, address: u64) -> Option<usize> {
        self.holders[(address / SPACING) as usize]
    }
}

impl Memory {
    pub fn new(lens: Vec<u32>) -> Self {
        Self {
            sources: Pool::default(),
            sinks: Pool::default(),
            landed: vec![Vec::new(); lens.len()],
            lens,
            ahead: BTreeMap::new(),
            placed: BTreeSet::new(),
            has_landed_twice: false,
        }
    }

    /// Reads for a path that was given a chunk of that message.
    pub fn read(&self, message: usize, address: u64, len: u32) -> Bytes {
        assert!(
            self.sources.holder(address) == Some(message),
            "message {message} was read after its send completed"
        );
        let offset = (address % SPACING) as u32;
        assert!(
            offset + len <= self.lens[message],
            "a read beyond message {message}"
        );
        Bytes {
            message,
            offset,
            len,
        }
    }

    pub fn write(&mut self, address: u64, bytes: Bytes) {
        if bytes.len == 0 {
            return;
        }
        let holder = self.sinks.holder(address);
        assert!(
            holder == Some(bytes.message),
            "{bytes:?} landed after its receive completed, or in the buffer of {holder:?}"
        );
        assert!(
            address % SPACING == bytes.offset.into(),
            "{bytes:?} landed at {address:#x}"
        );
        let landed = &mut self.landed[bytes.message];
        self.has_landed_twice |= landed.iter().any(|range| range.contains(&bytes.offset));
        landed.push(bytes.offset..bytes.offset + bytes.len);
    }

    /// A stream puts a whole eager message in place. A commit may still bring it again.
    pub fn write_eager(&mut self, address: u64, bytes: Bytes) {
        self.ahead.remove(&bytes.message);
        self.placed.insert(bytes.message);
        self.write(address, bytes);
    }

    pub fn is_whole(&mut self, message: usize) -> bool {
        let landed = &mut self.landed[message];
        landed.sort_unstable_by_key(|range| range.start);
        let mut end = 0;
        for range in landed {
            if range.start <= end {
                end = end.max(range.end);
            }
        }
        end == self.lens[message]
    }

    /// The bytes of a message that may go eagerly.
    pub fn content(&self, message: usize) -> &'static [u8] {
        &NOISE[message..][..self.lens[message] as usize]
    }
}

/// Each path set has keys of its own, so that a stale target shows.
pub fn key(epoch: u64, rail: usize) -> u32 {
    (epoch as u32) << 8 | rail as u32
}

impl PathMemory {
    pub fn new(memory: &Rc<RefCell<Memory>>, path_set: Option<&PathSet>) -> Self {
        Self {
            memory: memory.clone(),
            epoch: path_set.map_or(0, |it| it.epoch),
            targets: path_set.and_then(|it| it.targets.clone()),
            bounces: path_set.and_then(|it| it.bounces.clone()),
        }
    }
}

impl RecvMemory for PathMemory {
    fn copy(&mut self, buffer: &Buffer, bytes: &[u8]) {
        let mut memory = self.memory.borrow_mut();
        let message = memory.sinks.holder(buffer.address);
        let message = message.expect("a copy into a buffer after its receive completed");
        assert!(!buffer.on_gpu, "the CPU copied message {message} to a GPU");
        let is_due = memory.ahead.remove(&message).is_some() || memory.placed.remove(&message);
        assert!(
            is_due && bytes == memory.content(message),
            "the buffer of message {message} got another, or got it twice"
        );
        let whole = Bytes {
            message,
            offset: 0,
            len: bytes.len() as u32,
        };
        memory.write(buffer.address, whole);
    }

    fn target(&self, _: u64, buffer: &Buffer) -> Target {
        let is_bounced = self.bounces.is_some() && buffer.on_gpu;
        match self.targets {
            Some(_) => Target {
                staged: buffer.on_gpu,
                ..Target::default()
            },
            None => Target {
                address: buffer.address + u64::from(is_bounced) * BOUNCED,
                keys: std::array::from_fn(|rail| key(self.epoch, rail)),
                staged: false,
            },
        }
    }

    fn is_direct(&self) -> bool {
        self.targets.is_none() && self.bounces.is_none()
    }

    fn can_expose(&mut self, buffer: &Buffer) -> bool {
        let Some(bounces) = self.bounces.as_ref().filter(|_| buffer.on_gpu) else {
            return true;
        };
        let mut bounces = bounces.borrow_mut();
        bounces.is_short = bounces.spare == 0;
        !bounces.is_short
    }

    fn expose(&mut self, slot: u64, buffer: &Buffer) {
        if let Some(bounces) = self.bounces.as_ref().filter(|_| buffer.on_gpu) {
            let mut bounces = bounces.borrow_mut();
            bounces.spare = bounces.spare.saturating_sub(1);
            bounces.exposed.insert(slot, buffer.address);
        }
        if let Some(targets) = &self.targets {
            targets.borrow_mut().insert(slot, (*buffer, 0));
        }
    }

    fn seal(&mut self, slot: u64, _: u32) -> Result<Sealed> {
        if let Some(mut bounces) = self.bounces.as_ref().map(|it| it.borrow_mut())
            && let Some(address) = bounces.exposed.remove(&slot)
        {
            bounces.sealed.push((slot, address));
            return Ok(Sealed::Bounced);
        }
        if let Some(targets) = &self.targets {
            let writers = targets.borrow_mut().remove(&slot).map(|target| target.1);
            assert_eq!(
                writers,
                Some(0),
                "the writers of slot {slot} as it is sealed"
            );
        }
        Ok(Sealed::InPlace)
    }
}
