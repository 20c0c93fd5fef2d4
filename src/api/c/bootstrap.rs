//! Small blocking messages among the ranks, by Braid's bootstrap or the application's.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;

use super::arguments::{Output, array, array_mut, check_array, produce, timeout};
use super::handles::{Handle, handle, report_destruction};
use super::result::{
    BRAID_ERROR_INVALID_USAGE, BRAID_ERROR_OUT_OF_BOUNDS, Failure, Outcome, braid_result_t, guard,
};
use super::unique_id::{self, braid_unique_id_t};
use crate::api::{Bootstrap, RESERVED_TAGS, Rendezvous, Result, check_rank};

/// A bootstrap's tags from this one upwards are reserved for Braid.
pub const BRAID_FIRST_RESERVED_TAG: u32 = 0xffff_ff00;
const _: () = assert!(BRAID_FIRST_RESERVED_TAG <= RESERVED_TAGS.start);

/// Carries small blocking messages among the ranks of a job. All ranks make a bootstrap's
/// collective calls, which include braid_comm_create, in the same order and from one thread at a
/// time.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_bootstrap_t {
    id: u64,
}
handle!(braid_bootstrap_t, BootstrapState);

pub(super) struct BootstrapState {
    bootstrap: Box<dyn Bootstrap + Send + Sync>,
    /// Ends the waits of Braid's own bootstrap. An application's callbacks cannot be interrupted.
    cancellation_flag: Option<Arc<AtomicBool>>,
    /// The messages that did not fit their receiver's buffer, each with its peer and tag.
    oversized: Mutex<Vec<(u32, u32, Vec<u8>)>>,
}

/// Joins Braid's own bootstrap, and returns once all `size` ranks have joined. `timeout_ms` bounds
/// the join and each later wait for a message, though a send gets at least 30 s. An id serves one
/// join, so after a timeout here, start again with a new id.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_bootstrap_join(
    id: *const braid_unique_id_t,
    rank: u32,
    size: u32,
    timeout_ms: i64,
    bootstrap: *mut braid_bootstrap_t,
) -> braid_result_t {
    // SAFETY: `id` is NULL or readable, and `bootstrap` is NULL or writable.
    unsafe {
        produce(bootstrap, "bootstrap", || {
            let (id, timeout) = (unique_id::parse(id)?, timeout(timeout_ms)?);
            let rendezvous = Rendezvous::join(&id, rank, size, timeout)?;
            let cancellation_flag = rendezvous.is_cancelled.clone();
            Ok(BootstrapState::open(rendezvous, Some(cancellation_flag)))
        })
    }
}

/// Gives this process's rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_bootstrap_rank(
    bootstrap: braid_bootstrap_t,
    rank: *mut u32,
) -> braid_result_t {
    // SAFETY: `rank` is NULL or writable.
    unsafe { produce(rank, "rank", || Ok(bootstrap.get()?.bootstrap.rank())) }
}

/// Gives the number of ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_bootstrap_size(
    bootstrap: braid_bootstrap_t,
    size: *mut u32,
) -> braid_result_t {
    // SAFETY: `size` is NULL or writable.
    unsafe { produce(size, "size", || Ok(bootstrap.get()?.bootstrap.size())) }
}

/// Sends a message, and does not wait for the peer to receive it. Messages of one tag arrive in
/// order. With Braid's own bootstrap, a message whose send has returned arrives even if this
/// process exits at once, and so do the messages of a barrier or an all-gather.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_bootstrap_send(
    bootstrap: braid_bootstrap_t,
    peer: u32,
    tag: u32,
    data: *const c_void,
    size: usize,
) -> braid_result_t {
    guard(|| {
        let state = bootstrap.get()?;
        state.check_address(peer, tag)?;
        // SAFETY: `data` is NULL or readable for `size` bytes.
        let data = unsafe { array(data.cast(), size, "data") }?;
        bootstrap.call(|it| it.send(peer, tag, data))
    })
}

/// Waits for the next message of that peer and tag, and stores its length in `size`. If the length
/// is more than `capacity`, the result is BRAID_ERROR_OUT_OF_BOUNDS, `size` is still set, and the
/// message is kept for the next call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_bootstrap_recv(
    bootstrap: braid_bootstrap_t,
    peer: u32,
    tag: u32,
    buffer: *mut c_void,
    capacity: usize,
    size: *mut usize,
) -> braid_result_t {
    guard(|| {
        let state = bootstrap.get()?;
        state.check_address(peer, tag)?;
        // SAFETY: `size` is NULL or writable.
        let size = unsafe { Output::new(size, "size") }?;
        // SAFETY: `buffer` is NULL or writable for `capacity` bytes.
        let buffer = unsafe { array_mut(buffer.cast(), capacity, "buffer") }?;
        let message = report_destruction(state.next(peer, tag), || bootstrap.check())?;
        let len = message.len();
        if len > capacity {
            state.oversized.lock().push((peer, tag, message));
            size.set(len);
            let advice = format!(
                "a message of {len} bytes does not fit {capacity}; receive it into a larger buffer"
            );
            return Err(Failure::new(BRAID_ERROR_OUT_OF_BOUNDS, advice));
        }
        buffer[..len].copy_from_slice(&message);
        size.set(len);
        Ok(())
    })
}

/// Every rank gives `size` bytes, and gets the bytes of all ranks in `all`, in the order of the
/// ranks. `data` may lie within `all`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_bootstrap_all_gather(
    bootstrap: braid_bootstrap_t,
    data: *const c_void,
    size: usize,
    all: *mut c_void,
) -> braid_result_t {
    guard(|| {
        let ranks = bootstrap.get()?.bootstrap.size() as usize;
        // SAFETY: `data` is readable for `size` bytes, and `all` is writable for that many for each
        // rank.
        unsafe { gather(bootstrap, data, &vec![size; ranks], all) }
    })
}

/// Like braid_bootstrap_all_gather, but rank r gives `sizes[r]` bytes. The parts follow each other
/// in `all` with no gaps. All ranks pass the same `sizes`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_bootstrap_all_gather_varying(
    bootstrap: braid_bootstrap_t,
    data: *const c_void,
    sizes: *const usize,
    all: *mut c_void,
) -> braid_result_t {
    guard(|| {
        let ranks = bootstrap.get()?.bootstrap.size() as usize;
        // SAFETY: `sizes` has an entry for each rank, and `data` and `all` are as long as `sizes`
        // says.
        unsafe {
            let sizes = array(sizes, ranks, "sizes")?.to_vec();
            gather(bootstrap, data, &sizes, all)
        }
    })
}

/// Returns once all ranks have called it.
#[unsafe(no_mangle)]
pub extern "C" fn braid_bootstrap_barrier(bootstrap: braid_bootstrap_t) -> braid_result_t {
    guard(|| bootstrap.call(|it| it.barrier()))
}

/// Returns once the `count` listed ranks have called it. Each of them lists the same ranks, in any
/// order, and ranks that share several barriers enter those in the same order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_bootstrap_barrier_among(
    bootstrap: braid_bootstrap_t,
    ranks: *const u32,
    count: usize,
) -> braid_result_t {
    guard(|| {
        // SAFETY: `ranks` is NULL or readable for `count` items.
        let ranks = unsafe { array(ranks, count, "ranks") }?;
        bootstrap.call(|it| it.barrier_among(ranks))
    })
}

/// Destroys the bootstrap. Communicators that were made with it go on working.
#[unsafe(no_mangle)]
pub extern "C" fn braid_bootstrap_destroy(bootstrap: braid_bootstrap_t) -> braid_result_t {
    guard(|| {
        if let Some(flag) = &bootstrap.remove()?.cancellation_flag {
            flag.store(true, Ordering::Relaxed);
        }
        Ok(())
    })
}

unsafe fn gather(
    bootstrap: braid_bootstrap_t,
    data: *const c_void,
    sizes: &[usize],
    all: *mut c_void,
) -> Outcome<()> {
    let total = sizes.iter().copied().fold(0, usize::saturating_add);
    check_array(all.cast::<u8>(), total, "all")?;
    let own_size = sizes[bootstrap.get()?.bootstrap.rank() as usize];
    // SAFETY: `data` is NULL or readable for this rank's size.
    let data = unsafe { array(data.cast(), own_size, "data") }?;
    let parts = bootstrap.call(|it| it.all_gather(data))?;
    if let Some(rank) = (0..sizes.len()).find(|&rank| parts[rank].len() != sizes[rank]) {
        let (given, expected) = (parts[rank].len(), sizes[rank]);
        let message = format!(
            "rank {rank} gave {given} bytes to an all-gather that expects {expected}; pass the \
             same sizes on all ranks"
        );
        return Err(Failure::new(BRAID_ERROR_INVALID_USAGE, message));
    }
    // SAFETY: `all` is writable for `total` bytes, and `data`, which may overlap it, is no longer
    // used.
    let all = unsafe { array_mut(all.cast(), total, "all") }?;
    let mut offset = 0;
    for part in parts {
        all[offset..][..part.len()].copy_from_slice(&part);
        offset += part.len();
    }
    Ok(())
}

impl braid_bootstrap_t {
    /// Makes a call that may block, and that ends early if the handle is destroyed.
    pub(super) fn call<T>(self, call: impl FnOnce(&dyn Bootstrap) -> Result<T>) -> Outcome<T> {
        report_destruction(call(&*self.get()?.bootstrap), || self.check())
    }
}

impl BootstrapState {
    pub fn open(
        bootstrap: impl Bootstrap + Send + Sync + 'static,
        cancellation_flag: Option<Arc<AtomicBool>>,
    ) -> braid_bootstrap_t {
        braid_bootstrap_t::insert(Self {
            bootstrap: Box::new(bootstrap),
            cancellation_flag,
            oversized: Mutex::default(),
        })
    }

    fn check_address(&self, peer: u32, tag: u32) -> Outcome<()> {
        check_rank(peer, self.bootstrap.size() as usize)?;
        match tag {
            ..BRAID_FIRST_RESERVED_TAG => Ok(()),
            _ => Err(Failure::argument(format!(
                "tag {tag} is reserved; use one below BRAID_FIRST_RESERVED_TAG"
            ))),
        }
    }

    fn next(&self, peer: u32, tag: u32) -> Result<Vec<u8>> {
        let mut oversized = self.oversized.lock();
        let index = oversized.iter().rposition(|it| (it.0, it.1) == (peer, tag));
        let message = index.map(|index| oversized.remove(index).2);
        drop(oversized);
        message.map_or_else(|| self.bootstrap.recv(peer, tag), Ok)
    }
}
