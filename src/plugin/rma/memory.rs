//! The registration calls. Their flags ask for orderings that every window has.

use std::ffi::{c_int, c_void};
use std::ptr;

use nccl_plugin_abi::NcclResult;

use super::keys::Attempt;
use super::registry;
use crate::plugin::comm::{dma_buf, memory_spec};
use crate::plugin::{guard, output};
use crate::protocol::rma::Rights;

pub unsafe extern "C" fn reg_mr_sym(
    coll_comm: *mut c_void,
    data: *mut c_void,
    size: usize,
    kind: c_int,
    flags: u64,
    window: *mut *mut c_void,
) -> NcclResult {
    // SAFETY: the slot's contract.
    unsafe { reg_mr_sym_dma_buf(coll_comm, data, size, kind, 0, -1, flags, window) }
}

pub unsafe extern "C" fn reg_mr_sym_dma_buf(
    coll_comm: *mut c_void,
    data: *mut c_void,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    _flags: u64,
    window: *mut *mut c_void,
) -> NcclResult {
    guard(|| {
        // SAFETY: the slot's contract.
        let window = unsafe { output(window, ptr::null_mut()) }?;
        let group = registry::group(coll_comm)?;
        let attempt = Attempt {
            address: data.addr(),
            size,
            has_dma_buf: fd >= 0,
        };
        let id = group.register(attempt, || {
            let offer = memory_spec(data, size, kind, dma_buf(fd, offset))?;
            // SAFETY: the host lends the memory until `deregMrSym`, and the descriptor for the call.
            unsafe { group.domain().register(&offer, Rights::ALL) }
        })?;
        *window = ptr::without_provenance_mut(id);
        Ok(())
    })
}

/// An error would cut the host's clean-up short, and what is not open needs none.
pub extern "C" fn dereg_mr_sym(coll_comm: *mut c_void, window: *mut c_void) -> NcclResult {
    guard(|| {
        if let Ok(group) = registry::group(coll_comm) {
            group.deregister(window.addr());
        }
        Ok(())
    })
}
