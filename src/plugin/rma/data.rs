//! The data calls. They queue work requests for the progress thread, and none waits for a peer.
//!
//! NCCL's two hints are not read, because every signal is strong and the progress thread batches
//! whatever is queued.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use nccl_plugin_abi::NcclResult;
use nccl_plugin_abi::rma::{SIGNAL_ADD, SIGNAL_INCREMENT};

use super::group::{Group, WindowHandles};
use super::peer::ShortWatermark;
use crate::error::{Error, Result};
use crate::plugin::{guard, null, output};
use crate::protocol::rma::{Nak, Rank, RemoteAddr};
use crate::rma::{LocalSlice, WorkRequest};

/// The request of a call that had nothing to do. Every other request has its rank plus one in its
/// high half.
const FINISHED: usize = 1;

/// A window's handle and an offset into that window, at this rank or at the peer.
#[derive(Clone, Copy, PartialEq)]
pub struct WindowOffset(pub *mut c_void, pub u64);

pub struct Transfer {
    pub from: WindowOffset,
    pub to: WindowOffset,
    pub size: usize,
    pub rank: Rank,
}

pub struct Signal {
    pub at: WindowOffset,
    pub value: u64,
    pub op: u32,
}

pub unsafe fn put(
    context: *mut c_void,
    transfer: Transfer,
    signal: Option<Signal>,
    request: *mut *mut c_void,
) -> NcclResult {
    let issue = |group: &Group| {
        let (peer, windows) = (group.peer(transfer.rank)?, group.windows());
        let write = transfer.write(&windows, group.rank)?;
        let add = signal.map(|it| it.add(&windows)).transpose()?;
        if write.is_none() && add.is_none() {
            return Ok(FINISHED);
        }
        let signals = add.is_some().into();
        let short = peer.submit(&group.domain, group.rank, write.into_iter().chain(add))?;
        peer.totals
            .bytes_put
            .fetch_add(transfer.size as u64, Relaxed);
        peer.totals.signals.fetch_add(signals, Relaxed);
        Ok(request_for(transfer.rank, short))
    };
    // SAFETY: the host passes NULL or an open context, and NULL or a writable `request`.
    unsafe { start(context, request, issue) }
}

pub unsafe fn get(
    context: *mut c_void,
    transfer: Transfer,
    request: *mut *mut c_void,
) -> NcclResult {
    let issue = |group: &Group| {
        let (peer, windows) = (group.peer(transfer.rank)?, group.windows());
        if transfer.size == 0 {
            return Ok(FINISHED);
        }
        let read = WorkRequest::Read {
            from: transfer.from.remote(&windows)?,
            to: transfer.to.local(&windows, transfer.size)?,
        };
        let short = peer.submit(&group.domain, group.rank, [read])?;
        peer.totals
            .bytes_got
            .fetch_add(transfer.size as u64, Relaxed);
        Ok(request_for(transfer.rank, short))
    };
    // SAFETY: the host passes NULL or an open context, and NULL or a writable `request`.
    unsafe { start(context, request, issue) }
}

/// A get is visible to the GPU once it is done, so a flush only waits for what is in flight.
pub unsafe extern "C" fn iflush(
    context: *mut c_void,
    _index: c_int,
    _window: *mut c_void,
    rank: Rank,
    request: *mut *mut c_void,
) -> NcclResult {
    let follow = |group: &Group| {
        let newest = group.peer(rank)?.newest();
        Ok(newest.map_or(0, |short| request_for(rank, short)))
    };
    // SAFETY: the host passes NULL or an open context, and NULL or a writable `request`.
    unsafe { start(context, request, follow) }
}

pub unsafe extern "C" fn test(
    coll_comm: *mut c_void,
    request: *mut c_void,
    done: *mut c_int,
) -> NcclResult {
    guard(|| {
        // SAFETY: the host passes NULL or a writable `done`, and NULL or an open collective comm.
        let (done, group) = unsafe { (output(done, 0)?, Group::from_handle(coll_comm)?) };
        let is_done = match request.addr() {
            0 => return Err(null("a request")),
            FINISHED => true,
            request => {
                let peer = group.peer(((request >> 32) as Rank).wrapping_sub(1))?;
                let outcome = peer.is_done(ShortWatermark(request as u32));
                outcome.inspect_err(|_| group.record_failure())?
            }
        };
        *done = is_done.into();
        Ok(())
    })
}

pub unsafe extern "C" fn query_last_error(
    context: *mut c_void,
    has_error: *mut bool,
) -> NcclResult {
    guard(|| {
        // SAFETY: the host passes NULL or a writable `has_error`, and NULL or an open context.
        let (has_error, group) =
            unsafe { (output(has_error, false)?, Group::from_handle(context)?) };
        *has_error = group.has_failed();
        Ok(())
    })
}

unsafe fn start(
    context: *mut c_void,
    request: *mut *mut c_void,
    issue: impl FnOnce(&Group) -> Result<usize>,
) -> NcclResult {
    guard(|| {
        // SAFETY: `request` is NULL or writable.
        let request = unsafe { output(request, ptr::null_mut()) }?;
        // SAFETY: `context` is NULL or an open group.
        let group = unsafe { Group::from_handle(context) }?;
        let issued = issue(group).inspect_err(|_| group.record_failure())?;
        *request = ptr::without_provenance_mut(issued);
        Ok(())
    })
}

fn request_for(rank: Rank, short: ShortWatermark) -> usize {
    (rank as usize + 1) << 32 | short.0 as usize
}

impl Transfer {
    /// NCCL puts a word onto itself in order to flush the puts that preceded a signal. Braid
    /// flushes puts before it applies their signal, so such a put needs no work request and no
    /// connection.
    fn write(&self, windows: &WindowHandles, own_rank: Rank) -> Result<Option<WorkRequest>> {
        if self.size == 0 {
            return Ok(None);
        }
        let from = self.from.local(windows, self.size)?;
        if self.rank == own_rank && self.from == self.to {
            return Ok(None);
        }
        // The peer's window is probably the same kind of memory as ours, and a wrong guess costs
        // only time. NCCL frees its inline values before it deregisters them, so those are copied
        // at once.
        let is_to_gpu = windows.get(self.to.0)?.window().is_on_gpu() && self.size > 8;
        WorkRequest::write(from, self.to.remote(windows)?, is_to_gpu).map(Some)
    }
}

impl Signal {
    fn add(&self, windows: &WindowHandles) -> Result<WorkRequest> {
        let amount = match self.op {
            SIGNAL_INCREMENT => 1,
            SIGNAL_ADD => self.value,
            op => {
                let message = format!("{op} is not a signal operation; increment is 1 and add 2");
                return Err(Error::argument(message));
            }
        };
        // The target would refuse the add too, but only after the data had been written.
        if !self.at.1.is_multiple_of(8) {
            return Err(Error::argument(Nak::Misaligned.to_string()));
        }
        Ok(WorkRequest::add(self.at.remote(windows)?, amount))
    }
}

impl WindowOffset {
    fn local(self, windows: &WindowHandles, size: usize) -> Result<LocalSlice> {
        let slice = windows.get(self.0)?.window().slice(self.1, size as u64);
        slice.map_err(|nak| Error::argument(format!("in this rank's window, {nak}")))
    }

    /// A window's size may differ by rank, so only the target can check the bounds.
    fn remote(self, windows: &WindowHandles) -> Result<RemoteAddr> {
        let (key, offset) = (windows.get(self.0)?.key(), self.1);
        Ok(RemoteAddr { key, offset })
    }
}
