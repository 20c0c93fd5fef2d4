//! Moves and checks the messages of one pass, making the calls that NCCL's progress thread makes.
//!
//! A message is a stamp, which holds its number, and then a pattern. While the clock runs, only
//! lengths and stamps are written and checked. The patterns are written before it starts, and those
//! left in the receiver's slots are checked after it stops. An access to GPU memory takes as long
//! as a small message does, so there the stamps are handled like the patterns.

use std::iter::zip;
use std::ops::Range;
use std::thread::yield_now;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nccl_plugin_host::{self as host, Buffer, Comm, RecvComm, Region, Request, SendComm};

use super::protocol::{LARGEST_MESSAGE, Memory, Pass, Pattern};

/// As many requests as NCCL keeps in flight on a connection.
const IN_FLIGHT: usize = 8;
const SLOT_ALIGNMENT: usize = 4096;
/// Slots of one direction take no more memory than this.
const MEMORY_LIMIT: usize = LARGEST_MESSAGE;

/// How many requests a pass keeps in flight, each with a slot of its own.
pub fn depth(pattern: Pattern, size: usize) -> usize {
    let wanted = match pattern {
        // With two, a message never waits for its receive to be posted.
        Pattern::PingPong => 2,
        Pattern::Stream => IN_FLIGHT,
    };
    wanted.min(MEMORY_LIMIT / size.next_multiple_of(SLOT_ALIGNMENT))
}

/// A connection each way to the other rank.
pub struct Link {
    sender: SendComm,
    receiver: RecvComm,
    source: Slots,
    target: Slots,
    largest: usize,
}

struct Slots {
    buffer: Buffer,
    region: Region,
}

impl Link {
    pub fn new(
        sender: SendComm,
        receiver: RecvComm,
        largest: usize,
        memory: Memory,
    ) -> Result<Self> {
        ensure!(
            (1..=LARGEST_MESSAGE).contains(&largest),
            "{largest} is not a message size"
        );
        let len = MEMORY_LIMIT.min(IN_FLIGHT * largest.next_multiple_of(SLOT_ALIGNMENT));
        let memory = match memory {
            Memory::Host => host::Memory::Host,
            Memory::Gpu => host::Memory::GpuVmm,
            Memory::GpuLegacy => host::Memory::GpuLegacy,
        };
        let register = |comm: &Comm| -> Result<Slots> {
            let buffer = Buffer::allocate(memory, len)
                .with_context(|| format!("cannot allocate {len} bytes"))?;
            let region = comm.register(&buffer)?;
            Ok(Slots { buffer, region })
        };
        let (source, target) = (register(&sender)?, register(&receiver)?);
        Ok(Self {
            sender,
            receiver,
            source,
            target,
            largest,
        })
    }

    /// Returns the time from the first send until everything is known to have arrived.
    pub fn lead(&self, pass: Pass) -> Result<Duration> {
        let (mut sends, mut receives) = self.queues(pass)?;
        sends.prefill();
        self.await_signal()?;
        let start = Instant::now();
        match pass.pattern {
            Pattern::PingPong => {
                for number in 1..=pass.count {
                    sends.send_up_to(number)?;
                    receives.receive_up_to(number)?;
                }
            }
            Pattern::Stream => {
                sends.send_up_to(pass.count)?;
                // A finished send need not have been delivered.
                self.await_signal()?;
            }
        }
        let elapsed = start.elapsed();
        receives.check_last_messages()?;
        Ok(elapsed)
    }

    pub fn follow(&self, pass: Pass) -> Result<Duration> {
        let (mut sends, mut receives) = self.queues(pass)?;
        if pass.pattern == Pattern::PingPong {
            sends.prefill();
        }
        self.signal()?;
        let start = Instant::now();
        match pass.pattern {
            Pattern::PingPong => {
                for number in 1..=pass.count {
                    receives.receive_up_to(number)?;
                    sends.send_up_to(number)?;
                }
            }
            Pattern::Stream => {
                receives.receive_up_to(pass.count)?;
                self.signal()?;
            }
        }
        let elapsed = start.elapsed();
        receives.check_last_messages()?;
        Ok(elapsed)
    }

    pub fn close(self) -> Result<()> {
        self.sender.dereg_mr(self.source.region)?;
        self.receiver.dereg_mr(self.target.region)?;
        self.sender.close()?;
        Ok(self.receiver.close()?)
    }

    fn queues(&self, pass: Pass) -> Result<(SendQueue<'_>, RecvQueue<'_>)> {
        ensure!(
            (1..=self.largest).contains(&pass.size),
            "there is no room for {} bytes",
            pass.size
        );
        let sends = SendQueue {
            comm: &self.sender,
            ring: Ring::new(&self.source, pass),
            written: 0,
        };
        let receives = RecvQueue {
            comm: &self.receiver,
            ring: Ring::new(&self.target, pass),
        };
        Ok((sends, receives))
    }

    fn signal(&self) -> Result<()> {
        let mut request = spin(|| self.sender.isend(self.source.region.slice(0..0)))?;
        spin(|| self.sender.test(&mut request)).map(drop)
    }

    fn await_signal(&self) -> Result<()> {
        let mut request = spin(|| self.receiver.irecv(&[self.target.region.slice(0..0)]))?;
        spin(|| self.receiver.test(&mut request)).map(drop)
    }
}

fn spin<T>(mut attempt: impl FnMut() -> nccl_plugin_host::Result<Option<T>>) -> Result<T> {
    loop {
        match attempt()? {
            Some(value) => return Ok(value),
            None => yield_now(),
        }
    }
}

/// The slots of one direction, and the requests on them. Messages are numbered from 0.
struct Ring<'a> {
    memory: &'a Slots,
    pass: Pass,
    depth: usize,
    requests: [Option<Request>; IN_FLIGHT],
    posted: usize,
    done: usize,
}

impl<'a> Ring<'a> {
    fn new(memory: &'a Slots, pass: Pass) -> Self {
        let depth = depth(pass.pattern, pass.size);
        Self {
            memory,
            pass,
            depth,
            requests: Default::default(),
            posted: 0,
            done: 0,
        }
    }

    fn may_post(&self, limit: usize) -> bool {
        self.posted < limit.min(self.done + self.depth)
    }

    /// Returns whether the plugin took the post.
    fn push(&mut self, request: Option<Request>) -> bool {
        let taken = request.is_some();
        self.requests[self.posted % self.depth] = request;
        self.posted += usize::from(taken);
        taken
    }

    /// Tests only the oldest request, and returns its message's length if it is done.
    fn pop(&mut self, comm: &Comm) -> Result<Option<usize>> {
        let oldest = &mut self.requests[self.done % self.depth];
        let Some(request) = oldest else {
            return Ok(None);
        };
        let Some(sizes) = comm.test(request)? else {
            return Ok(None);
        };
        *oldest = None;
        self.done += 1;
        Ok(Some(sizes[0]))
    }

    fn slot(&self, number: usize) -> Range<usize> {
        let start = number % self.depth * self.pass.size.next_multiple_of(SLOT_ALIGNMENT);
        start..start + self.pass.size
    }

    /// Whether each message gets a stamp of its own, and not just each slot.
    fn stamps_each(&self) -> bool {
        self.pass.thorough || !self.memory.buffer.is_on_gpu()
    }

    fn stamp(&self, number: usize) -> [u8; 8] {
        let number = if self.stamps_each() {
            number
        } else {
            number % self.depth
        };
        // The low byte changes with the pass too, for messages shorter than a stamp.
        let base = self.pass.seed.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        base.wrapping_add(number as u64).to_le_bytes()
    }

    fn stamp_len(&self) -> usize {
        self.pass.size.min(8)
    }

    /// Where the message's pattern lies, and its seed.
    fn pattern(&self, number: usize) -> (Range<usize>, u64) {
        let slot = self.slot(number);
        let variant = if self.pass.thorough {
            number
        } else {
            number % self.depth
        };
        let range = slot.start + self.stamp_len()..slot.end;
        (range, self.pass.seed << 32 | variant as u64)
    }
}

struct SendQueue<'a> {
    comm: &'a SendComm,
    ring: Ring<'a>,
    /// How many messages have been put in their slots.
    written: usize,
}

impl SendQueue<'_> {
    fn prefill(&self) {
        if !self.ring.pass.thorough {
            for number in 0..self.ring.depth {
                self.write_stamp(number);
                self.write_pattern(number);
            }
        }
    }

    fn send_up_to(&mut self, count: usize) -> Result<()> {
        while self.ring.done < count {
            // As NCCL does, this tests a send only when it can post no other.
            let posted = self.ring.may_post(count) && self.post()?;
            if !posted && self.ring.pop(self.comm)?.is_none() {
                yield_now();
            }
        }
        Ok(())
    }

    fn post(&mut self) -> Result<bool> {
        let (number, region) = (self.ring.posted, &self.ring.memory.region);
        let slot = self.ring.slot(number);
        if self.written == number && self.ring.stamps_each() {
            self.write_stamp(number);
            if self.ring.pass.thorough {
                self.write_pattern(number);
            }
            self.written += 1;
        }
        Ok(self.ring.push(self.comm.isend(region.slice(slot))?))
    }

    fn write_stamp(&self, number: usize) {
        let ring = &self.ring;
        let stamp = &ring.stamp(number)[..ring.stamp_len()];
        ring.memory.buffer.write(ring.slot(number).start, stamp);
    }

    fn write_pattern(&self, number: usize) {
        let (range, seed) = self.ring.pattern(number);
        self.ring.memory.buffer.fill_pattern(range, seed);
    }
}

struct RecvQueue<'a> {
    comm: &'a RecvComm,
    ring: Ring<'a>,
}

impl RecvQueue<'_> {
    /// Also posts the receives of later messages, as far as there are slots.
    fn receive_up_to(&mut self, count: usize) -> Result<()> {
        while self.ring.done < count {
            let posted = self.ring.may_post(self.ring.pass.count) && self.post()?;
            match self.ring.pop(self.comm)? {
                Some(len) => self.check(self.ring.done - 1, len)?,
                None if posted => {}
                None => yield_now(),
            }
        }
        Ok(())
    }

    fn post(&mut self) -> Result<bool> {
        let ring = &self.ring;
        let slot = ring.memory.region.slice(ring.slot(ring.posted));
        Ok(self.ring.push(self.comm.irecv(&[slot])?))
    }

    fn check(&self, number: usize, len: usize) -> Result<()> {
        let ring = &self.ring;
        let size = ring.pass.size;
        ensure!(
            len == size,
            "wrong data: message {number} has {len} bytes instead of {size}"
        );
        if ring.stamps_each() {
            self.check_stamp(number)?;
        }
        if ring.pass.thorough {
            self.check_pattern(number)?;
        }
        Ok(())
    }

    fn check_stamp(&self, number: usize) -> Result<()> {
        let ring = &self.ring;
        let found = &mut [0; 8][..ring.stamp_len()];
        ring.memory.buffer.read(ring.slot(number).start, found);
        if let Some(offset) = zip(found, ring.stamp(number)).position(|(a, b)| *a != b) {
            bail!("wrong data: byte {offset} of message {number}");
        }
        Ok(())
    }

    /// Checks the last message of each slot.
    fn check_last_messages(&self) -> Result<()> {
        let Ring { done, depth, .. } = self.ring;
        (done.saturating_sub(depth)..done).try_for_each(|number| {
            self.check_stamp(number)?;
            self.check_pattern(number)
        })
    }

    fn check_pattern(&self, number: usize) -> Result<()> {
        let (range, seed) = self.ring.pattern(number);
        if let Some(offset) = self.ring.memory.buffer.pattern_mismatch(range, seed) {
            let offset = self.ring.stamp_len() + offset;
            bail!("wrong data: byte {offset} of message {number}");
        }
        Ok(())
    }
}
