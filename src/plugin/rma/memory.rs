//! The registration calls. Their flags are not read, because every window has the orderings that
//! the flags can ask for.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use nccl_plugin_abi::NcclResult;

use super::registry;
use crate::error::Result;
use crate::plugin::comm::{dma_buf, memory_spec};
use crate::plugin::{guard, output};
use crate::protocol::rma::Rights;
use crate::rma::{Domain, Registration};

const DMA_BUF_ATTEMPTS: usize = 2;

pub unsafe extern "C" fn reg_mr_sym(
    coll_comm: *mut c_void,
    data: *mut c_void,
    size: usize,
    kind: c_int,
    flags: u64,
    window: *mut *mut c_void,
) -> NcclResult {
    // SAFETY: the host gives the same guarantees as for `regMrSymDmaBuf`, and -1 means no dma-buf.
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
        // SAFETY: the host passes NULL or a writable `window`.
        let window = unsafe { output(window, ptr::null_mut()) }?;
        let group = registry::group(coll_comm)?;
        let attempt = Attempt {
            address: data.addr(),
            size,
            has_dma_buf: fd >= 0,
        };
        let id = group.register(attempt, || {
            let spec = memory_spec(data, size, kind, dma_buf(fd, offset))?;
            // SAFETY: the host lends the memory until `deregMrSym`, and the descriptor for the call.
            unsafe { group.domain.register(&spec, Rights::ALL) }
        })?;
        *window = ptr::without_provenance_mut(id);
        Ok(())
    })
}

/// Never fails, because an error would cut the host's clean-up short.
pub extern "C" fn dereg_mr_sym(coll_comm: *mut c_void, window: *mut c_void) -> NcclResult {
    guard(|| {
        if let Ok(group) = registry::group(coll_comm) {
            group.deregister(window.addr());
        }
        Ok(())
    })
}

/// One call that tries to register a window.
#[derive(Clone, Copy)]
pub struct Attempt {
    pub address: usize,
    pub size: usize,
    pub has_dma_buf: bool,
}

/// Keeps this rank's keys in step with its peers' when a registration fails, by remembering the
/// failed attempts at the next key.
///
/// A key is the number of a collective registration. The host may make up to three calls for one
/// registration, twice with a dma-buf and then without. However those calls end, they use one key.
#[derive(Default)]
pub struct Keys(Vec<Attempt>);

impl Keys {
    pub fn attempt(
        &mut self,
        domain: &Arc<Domain>,
        attempt: Attempt,
        register: impl FnOnce() -> Result<Registration>,
    ) -> Result<Registration> {
        if !self.may_be_retried_by(attempt) {
            self.skip_key(domain)?;
        }
        let outcome = register();
        match outcome {
            Ok(_) => self.0.clear(),
            Err(_) => self.0.push(attempt),
        }
        if outcome.is_err() && !attempt.has_dma_buf {
            self.skip_key(domain)?;
        }
        outcome
    }

    fn may_be_retried_by(&self, next: Attempt) -> bool {
        let is_repeated =
            |it: &Attempt| it.has_dma_buf && (it.address, it.size) == (next.address, next.size);
        self.0.iter().all(is_repeated) && (!next.has_dma_buf || self.0.len() < DMA_BUF_ATTEMPTS)
    }

    /// Uses up the next key. A peer that names that key gets a NAK.
    fn skip_key(&mut self, domain: &Arc<Domain>) -> Result<()> {
        // SAFETY: an empty range names no memory.
        drop(unsafe { domain.register_range(0..0, false, Rights::default()) }?);
        self.0.clear();
        Ok(())
    }
}
