//! Streams between two processes on one machine: a ring each way, in memory that the sender passes
//! over a Unix socket. That socket then only wakes a sleeping end, and shows when the peer is gone.

mod pull;
mod ring;
#[cfg(test)]
mod tests;

use std::io;
use std::iter::zip;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

pub use pull::Source;

use self::pull::RevocationWord;
use self::ring::{Cursor, End};
use crate::error::{Error, Result};
use crate::protocol::{InlineLimits, Striping};
use crate::sys::fork::CloseOnFork;
use crate::sys::resident;
use crate::sys::shared::SharedMemory;
use crate::sys::socket::{Received, Socket};

/// More streams would share the same memory bandwidth, and each takes a ring.
pub const MAX_BULK_STREAMS: usize = 4;

/// Above this size, a worker's one copy is quicker than the caller's two through the ring.
const INLINE_BYTES: u32 = 32 << 10;

const HEADER_BYTES: usize = 4096;
const DATA_RING_BYTES: usize = 512 << 10;
/// The protocol bounds the replies that can be unread to less than this.
const REPLY_RING_BYTES: usize = 64 << 10;
const IDLE_RING_BYTES: usize = 4096;
/// How long a worker polls before it sleeps. A wake-up costs more, and the next slice usually
/// comes sooner.
const SPIN: Duration = Duration::from_micros(30);

#[repr(C)]
struct Header {
    forward: [Cursor; 2],
    back: [Cursor; 2],
    /// The address and the value of the sender's [`RevocationWord`].
    revocation_word: [AtomicU64; 2],
    /// Set by the receiver before it accepts the stream.
    can_pull: AtomicU64,
    /// Set by the sender when it revokes its buffers.
    is_revoked: AtomicU64,
}

const _: () = assert!(size_of::<Header>() <= HEADER_BYTES);

pub struct Channel {
    outgoing: End,
    incoming: End,
    /// The socket has been seen to end.
    has_ended: AtomicBool,
    /// Only the sender has one.
    revocation_word: Option<RevocationWord>,
    /// Only a receiver that can read the sender's memory has a source.
    pub source: Option<Source>,
    /// Where the ring that this end writes lies in the memory.
    outgoing_ring: Range<usize>,
    // The memory is dropped last, so that it outlives the ends that point into it.
    memory: SharedMemory,
}

pub fn striping() -> Striping {
    Striping {
        inline: Some(InlineLimits {
            message: INLINE_BYTES,
            run: INLINE_BYTES,
        }),
        min_chunk: 128 << 10,
        max_chunk: 1 << 20,
        chunks_per_path: 1,
        window: 8 << 20,
        maps: false,
    }
}

impl Channel {
    /// Makes the sender's side. Also returns the descriptor that the receiver needs.
    pub fn create(is_control: bool) -> Result<(Self, CloseOnFork<OwnedFd>)> {
        let created = SharedMemory::create(Self::bytes(is_control));
        let (memory, fd) = created.map_err(|cause| Error::os("create shared memory", cause))?;
        let mut this = Self::new(memory, is_control, true);
        let (header, revocation_word) = (this.header(), RevocationWord::new()?);
        for (word, value) in zip(&header.revocation_word, revocation_word.describe()) {
            word.store(value, Relaxed);
        }
        this.revocation_word = Some(revocation_word);
        Ok((this, fd))
    }

    /// Makes the receiver's side.
    pub fn open(fd: &OwnedFd, is_control: bool, socket: &Socket) -> Result<Self> {
        let mapped = SharedMemory::map(fd, Self::bytes(is_control));
        let memory = mapped.map_err(|cause| Error::os("map the peer's shared memory", cause))?;
        let mut this = Self::new(memory, is_control, false);
        let described = this.header().revocation_word.each_ref();
        let word = described.map(|it| it.load(Relaxed));
        let sender = socket.peer_process();
        this.source = sender.and_then(|process| Source::open(process, word));
        let can_pull = this.source.is_some();
        this.header().can_pull.store(can_pull.into(), Release);
        Ok(this)
    }

    /// Whether the receiver can read the sender's buffers itself.
    pub fn can_pull(&self) -> bool {
        self.header().can_pull.load(Acquire) != 0
    }

    pub fn refuse_pulls(&self) {
        self.header().can_pull.store(0, Release);
    }

    /// While this returns false, everything read from the sender's buffers so far is valid.
    pub fn is_revoked(&self) -> bool {
        self.header().is_revoked.load(SeqCst) != 0
    }

    /// # Safety
    /// The caller may read every part.
    pub unsafe fn send(&self, parts: &[libc::iovec], socket: &Socket) -> io::Result<usize> {
        if self.has_ended.load(Relaxed) {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        // SAFETY: the outgoing end only reads the parts, which the caller may read.
        unsafe { self.outgoing.transfer(parts, || wake(socket)) }
    }

    /// # Safety
    /// The caller may write every part.
    pub unsafe fn receive(&self, parts: &[libc::iovec], socket: &Socket) -> io::Result<Received> {
        let has_ended = self.has_ended.load(Acquire);
        // SAFETY: the incoming end only writes the parts, which the caller may write.
        let count = unsafe { self.incoming.transfer(parts, || wake(socket)) }?;
        Ok(match count {
            0 if has_ended => Received::End,
            0 => Received::Nothing,
            count => Received::Bytes(count),
        })
    }

    /// Returns true if the socket will become readable once the ring is ready, and false if the
    /// ring is ready now.
    pub fn request_wakeup(&self, to_send: bool, spins: bool, socket: &Socket) -> bool {
        let end = if to_send {
            &self.outgoing
        } else {
            &self.incoming
        };
        let deadline = spins.then(|| Instant::now() + SPIN);
        while !end.is_ready() {
            if deadline.is_none_or(|deadline| Instant::now() >= deadline) {
                return self.drain_wakeups(socket) && end.request_wakeup();
            }
            std::hint::spin_loop();
        }
        false
    }

    /// Gives back the pages of the outgoing ring, if the peer has read all. A peer that lies about
    /// that loses only its own bytes.
    pub fn trim(&mut self) {
        let (header, ring) = (self.header(), &self.outgoing_ring);
        let cursors = match self.revocation_word {
            Some(_) => &header.forward,
            None => &header.back,
        };
        let [written, read] = cursors.each_ref().map(|it| it.position.0.load(Acquire));
        if written == read {
            // SAFETY: the ring lies in the memory, and only this end writes it.
            unsafe { resident::release_shared(self.memory.start().add(ring.start), ring.len()) };
        }
    }

    /// Reads the wake-up bytes from the socket. Returns false once the peer is gone.
    fn drain_wakeups(&self, socket: &Socket) -> bool {
        let mut scratch = [0; 64];
        // A peer that never stops sending wake-ups must not keep this thread here.
        for _ in 0..4 {
            match socket.receive(&mut scratch) {
                Ok(Received::Bytes(_)) => continue,
                Ok(Received::Nothing) => {}
                Ok(Received::End) | Err(_) => self.has_ended.store(true, Release),
            }
            break;
        }
        !self.has_ended.load(Relaxed)
    }

    /// The rings' capacities, the sender's first.
    fn rings(is_control: bool) -> [usize; 2] {
        if is_control {
            [IDLE_RING_BYTES, REPLY_RING_BYTES]
        } else {
            [DATA_RING_BYTES, IDLE_RING_BYTES]
        }
    }

    fn bytes(is_control: bool) -> usize {
        HEADER_BYTES + Self::rings(is_control).iter().sum::<usize>()
    }

    fn new(memory: SharedMemory, is_control: bool, is_sender: bool) -> Self {
        let [forward_bytes, back_bytes] = Self::rings(is_control);
        // SAFETY: the header is mapped and aligned, and consists of atomics.
        let header = unsafe { &*memory.start().cast::<Header>() };
        let middle = HEADER_BYTES + forward_bytes;
        let forward = (&header.forward, HEADER_BYTES..middle);
        let back = (&header.back, middle..middle + back_bytes);
        let (outgoing, incoming) = if is_sender {
            (forward, back)
        } else {
            (back, forward)
        };
        // SAFETY: the memory has `Self::bytes`, and the channel keeps it as long as the ends.
        let end = |(cursors, ring): (&[Cursor; 2], Range<usize>), writes| unsafe {
            End::new(cursors, memory.start().add(ring.start), ring.len(), writes)
        };
        Self {
            outgoing_ring: outgoing.1.clone(),
            outgoing: end(outgoing, true),
            incoming: end(incoming, false),
            has_ended: AtomicBool::new(false),
            revocation_word: None,
            source: None,
            memory,
        }
    }

    fn header(&self) -> &Header {
        // SAFETY: the header is mapped and aligned, and consists of atomics.
        unsafe { &*self.memory.start().cast() }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        if self.revocation_word.is_some() {
            self.header().is_revoked.store(1, SeqCst);
        }
    }
}

/// If the send fails, the peer is gone or has been woken already.
fn wake(socket: &Socket) {
    let _ = socket.send(&[0]);
}
