//! A ring of bytes in shared memory, with one writer and one reader and no lock.
//!
//! The peer can write anything anywhere in it. So each end keeps its own position to itself, checks
//! the other's, and copies bytes out before it looks at them.

use std::io;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::sync::{AtomicU64, fence};
use crate::sys::shared::{copy_non_temporal, copy_shared};

/// A position is published after this many bytes, so that both ends copy at once.
const SLICE_BYTES: usize = 32 << 10;
/// Parts this long are written past the cache. Taking each line back from a reader on another die
/// would cost the writer four fifths of its speed.
const UNCACHED_BYTES: usize = 16 << 10;

/// A word on a cache line of its own, with no neighbour that the prefetcher would fetch too.
#[repr(C, align(128))]
pub struct PaddedWord(pub AtomicU64);

/// What one end publishes to the other.
#[repr(C)]
pub struct Cursor {
    /// Bytes written, or read, in all.
    pub position: PaddedWord,
    /// Not zero while the end waits to be woken.
    wants_wakeup: PaddedWord,
}

/// One end of a ring.
pub struct End {
    ours: *const Cursor,
    theirs: *const Cursor,
    bytes: *mut u8,
    capacity: usize,
    /// How far ahead of the other end this one may be: the capacity for the writer, else nothing.
    lead: u64,
    position: AtomicU64,
    /// The position up to which this end may advance, as of its last look at the other's cursor.
    limit: AtomicU64,
}

// SAFETY: the pointers are into memory that is made for sharing.
unsafe impl Send for End {}
// SAFETY: two threads that copy at once would garble the stream, but stay within the ring.
unsafe impl Sync for End {}

impl End {
    /// # Safety
    /// The two cursors, the writer's first, and `capacity` bytes stay mapped for as long as the
    /// result lives.
    pub unsafe fn new(
        cursors: *const [Cursor; 2],
        bytes: *mut u8,
        capacity: usize,
        writes: bool,
    ) -> Self {
        assert!(capacity.is_power_of_two());
        let first = cursors.cast::<Cursor>();
        let cursor = |of_writer: bool| first.wrapping_add(usize::from(!of_writer));
        Self {
            ours: cursor(writes),
            theirs: cursor(!writes),
            bytes,
            capacity,
            lead: if writes { capacity as u64 } else { 0 },
            position: AtomicU64::new(0),
            limit: AtomicU64::new(0),
        }
    }

    /// Copies as many bytes as there is room for, or as have come, and returns their number. Calls
    /// `wake` if the other end has asked to be woken.
    ///
    /// # Safety
    /// The caller may read every part if this end writes, and write every part if it reads.
    pub unsafe fn transfer(&self, parts: &[libc::iovec], wake: impl Fn()) -> io::Result<usize> {
        let start = self.position.load(Relaxed);
        let (mut position, mut published) = (start, start);
        'parts: for part in parts {
            let mut done = 0;
            while done < part.iov_len {
                let offset = position as usize & (self.capacity - 1);
                let wanted = (part.iov_len - done)
                    .min(self.capacity - offset)
                    .min(SLICE_BYTES);
                let count = wanted.min(self.free(position, wanted)?);
                if count == 0 {
                    break 'parts;
                }
                // SAFETY: the caller may access the part, and `offset + count` is within the ring.
                unsafe {
                    let (own, shared) =
                        (part.iov_base.cast::<u8>().add(done), self.bytes.add(offset));
                    match self.lead {
                        0 => copy_shared(shared, own, count),
                        _ if part.iov_len >= UNCACHED_BYTES => {
                            copy_non_temporal(own, shared, count)
                        }
                        _ => copy_shared(own, shared, count),
                    }
                }
                (done, position) = (done + count, position + count as u64);
                if position - published >= SLICE_BYTES as u64 {
                    published = position;
                    self.publish(position, &wake);
                }
            }
        }
        if position != published {
            self.publish(position, &wake);
        }
        Ok((position - start) as usize)
    }

    /// Whether a transfer would copy anything, or fail.
    pub fn is_ready(&self) -> bool {
        !matches!(self.free(self.position.load(Relaxed), 1), Ok(0))
    }

    /// Asks to be woken when the other end moves. Returns false if it has moved already.
    pub fn request_wakeup(&self) -> bool {
        self.cursors().0.wants_wakeup.0.store(1, Relaxed);
        // Either this end sees the other's new position, or the other sees the request.
        fence(SeqCst);
        !self.is_ready()
    }

    /// Returns how many bytes may be copied. The other end's cursor costs a cache miss, so it is
    /// read only when the cached limit does not suffice.
    fn free(&self, position: u64, wanted: usize) -> io::Result<usize> {
        let known = self.limit.load(Relaxed).saturating_sub(position) as usize;
        if known >= wanted {
            return Ok(known);
        }
        let (_, theirs) = self.cursors();
        let limit = theirs.position.0.load(Acquire).wrapping_add(self.lead);
        let free = limit.wrapping_sub(position);
        if free > self.capacity as u64 {
            return Err(io::ErrorKind::InvalidData.into());
        }
        self.limit.store(limit, Relaxed);
        Ok(free as usize)
    }

    fn publish(&self, position: u64, wake: &impl Fn()) {
        let (ours, theirs) = self.cursors();
        self.position.store(position, Relaxed);
        ours.position.0.store(position, Release);
        fence(SeqCst);
        if theirs.wants_wakeup.0.load(Relaxed) != 0 && theirs.wants_wakeup.0.swap(0, Relaxed) != 0 {
            wake();
        }
    }

    fn cursors(&self) -> (&Cursor, &Cursor) {
        // SAFETY: the cursors stay mapped while the end lives, and any bits are valid in atomics.
        unsafe { (&*self.ours, &*self.theirs) }
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use std::sync::Arc;

    use super::*;
    use crate::sync::model::{self, Doorbell, Plain};
    use crate::sys::socket::part;

    const CAPACITY: usize = 2;

    #[derive(Default)]
    struct Peers {
        /// The writer's first.
        doorbells: [Doorbell; 2],
        /// Loom cannot see the ring's own copies, so each byte has one of these in step with it.
        shadows: [Plain; CAPACITY],
    }

    #[test]
    fn bytes_go_round_the_ring_and_no_sleeper_is_forgotten() {
        model::check(&[send_more_than_fits], &[]);
    }

    fn send_more_than_fits() {
        // SAFETY: zero is valid for atomics.
        let cursors: Box<[Cursor; 2]> = Box::new(unsafe { std::mem::zeroed() });
        let mut bytes = [0; CAPACITY];
        let bytes = bytes.as_mut_ptr();
        // SAFETY: the cursors and the bytes outlive both ends.
        let end = |writes| unsafe { End::new(&*cursors, bytes, CAPACITY, writes) };
        let (writer, reader, peers) = (end(true), end(false), Arc::<Peers>::default());
        let shared = peers.clone();
        let writing = model::spawn(move || {
            for (mut byte, shadow) in (1..=3).zip(shared.shadows.iter().cycle()) {
                transfer(&writer, &mut byte, &shared, 0, || shadow.write(0));
            }
        });
        for (expected, shadow) in (1..=3).zip(peers.shadows.iter().cycle()) {
            let mut byte = 0;
            transfer(&reader, &mut byte, &peers, 1, || _ = shadow.read());
            assert_eq!(byte, expected);
        }
        writing.join().unwrap();
    }

    /// Sleeps while it can do nothing, as a worker does.
    fn transfer(end: &End, byte: &mut u8, peers: &Peers, side: usize, touch_shadow: impl Fn()) {
        while !end.is_ready() {
            if end.request_wakeup() {
                peers.doorbells[side].wait();
            }
        }
        touch_shadow();
        let parts = [part(&raw mut *byte as u64, 1)];
        // SAFETY: the part is the borrowed byte.
        let count = unsafe { end.transfer(&parts, || peers.doorbells[1 - side].ring()) };
        assert_eq!(count.unwrap(), 1);
    }
}
