//! A collective comm, and the memory that is registered with it.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr::null_mut;

use nccl_plugin_abi::rma::{ConfigV14, ConfigV17, Properties, STRICT_ORDERING};

use super::{Context, Opaque, Request, Table, make};
use crate::error::{check, require};
use crate::{POISON, POISON_INT, Result};

/// A collective comm, which connects all ranks.
pub struct Group {
    pub(super) table: Table,
    pub(super) raw: Opaque,
    pub(super) ranks: c_int,
}

/// The plugin's handle of memory that every rank has registered.
#[derive(Clone, Copy, Debug)]
pub struct Window(pub(super) Opaque);

impl Window {
    /// The handle that NCCL passes for a signal with no data.
    pub const NULL: Self = Self(Opaque(null_mut()));
}

impl Group {
    /// Calls `createContext`, for calls to every rank.
    pub fn create_context(&self, n_contexts: c_int, traffic_class: c_int) -> Result<Context> {
        let (table, mut peers) = (self.table, Vec::from_iter(0..self.ranks));
        let raw = if let Table::V17(_) = table {
            let create = slot!(table, create_context, V17);
            let mut config = ConfigV17 {
                n_contexts,
                traffic_class,
                peer_array: peers.as_mut_ptr(),
                peer_array_count: self.ranks,
            };
            // SAFETY: the arguments outlive the call.
            make("createContext", |out| unsafe {
                create(self.raw.0, &mut config, out)
            })?
        } else {
            let create = slot!(table, create_context, V14 V15 V16);
            let mut config = ConfigV14 {
                n_contexts,
                traffic_class,
                rank_stride: 1,
            };
            // SAFETY: the arguments outlive the call.
            make("createContext", |out| unsafe {
                create(self.raw.0, &mut config, out)
            })?
        };
        Ok(Context {
            table,
            raw,
            index: n_contexts - 1,
        })
    }

    /// Calls `getRmaProperties`, which exists from v16 on.
    pub fn flushes_all_puts_on_any_signal(&self) -> Result<bool> {
        let (query, mut byte) = (slot!(self.table, get_rma_properties, V16 V17), POISON);
        // SAFETY: the struct is one byte, which outlives the call.
        check("getRmaProperties", unsafe {
            query(self.raw.0, (&raw mut byte).cast::<Properties>())
        })?;
        require(byte <= 1, "getRmaProperties", "stored nothing").map(|()| byte == 1)
    }

    /// `regMrSym`, or with a descriptor `regMrSymDmaBuf`.
    ///
    /// # Safety
    /// The plugin may read and write the memory until it is deregistered, or the group is closed.
    pub unsafe fn register(
        &self,
        data: *mut u8,
        size: usize,
        kind: c_int,
        dma_buf: Option<RawFd>,
    ) -> Result<Window> {
        let (group, data, flags) = (self.raw.0, data.cast(), STRICT_ORDERING);
        let raw = if let Some(fd) = dma_buf {
            let register = slot!(self.table, reg_mr_sym_dma_buf);
            // SAFETY: the group is open, and the memory stays valid until it is deregistered.
            make("regMrSymDmaBuf", |out| unsafe {
                register(group, data, size, kind, 0, fd, flags, out)
            })
        } else {
            let register = slot!(self.table, reg_mr_sym);
            // SAFETY: the group is open, and the memory stays valid until it is deregistered.
            make("regMrSym", |out| unsafe {
                register(group, data, size, kind, flags, out)
            })
        };
        raw.map(Window)
    }

    /// Calls `deregMrSym`. During an abort, NCCL's threads may still pass the window afterwards.
    pub fn deregister(&self, window: Window) -> Result<()> {
        let deregister = slot!(self.table, dereg_mr_sym);
        // SAFETY: the group is open.
        check("deregMrSym", unsafe { deregister(self.raw.0, window.0.0) })
    }

    /// Calls `test`. A request that is done must not be tested again.
    pub fn test(&self, request: &Request) -> Result<bool> {
        let (test, mut done) = (slot!(self.table, test), POISON_INT);
        // SAFETY: the output outlives the call.
        check("test", unsafe { test(self.raw.0, request.0.0, &mut done) })?;
        require(done != POISON_INT, "test", "stored nothing").map(|()| done != 0)
    }

    /// Calls `closeColl`. The group's contexts are invalid afterwards.
    pub fn close(self) -> Result<()> {
        let close = slot!(self.table, close_coll);
        // SAFETY: the comm comes from `connect`, and is given up here.
        check("closeColl", unsafe { close(self.raw.0) })
    }
}
