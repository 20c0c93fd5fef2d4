//! The owner's side: exports GPU memory to another process, or within this one.
//!
//! Within one process no mapping keeps the memory alive, so revoking an export waits for any copy
//! that reads it.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock, RwLockReadGuard};
use serde::{Deserialize, Serialize};

use super::calls::{Calls, LegacyHandle, POSIX_DESCRIPTOR, Uuid};
use crate::error::{Error, Result};
use crate::sys::fork::CloseOnFork;
use crate::sys::gpu::{self, Residence};
use crate::sys::staging::Stager;
use crate::sys::staging::context::Entered;
use crate::sys::staging::driver::Location;

pub struct Export {
    pub description: ExportInfo,
    /// `Some` if [`ExportInfo::has_descriptor`].
    pub descriptor: Option<CloseOnFork<OwnedFd>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ExportInfo {
    pub(super) gpu: Uuid,
    /// The whole allocation, in its owner's addresses.
    pub(super) extent: Range<u64>,
    /// The allocation's id, which the owner never gives to another allocation.
    pub(super) identity: Option<u64>,
    pub(super) method: Method,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) enum Method {
    Descriptor,
    Legacy(LegacyHandle),
    Direct(Token),
}

impl ExportInfo {
    pub fn has_descriptor(&self) -> bool {
        matches!(self.method, Method::Descriptor)
    }

    /// Whether freeing the memory is undefined while another process has it open.
    pub fn is_legacy(&self) -> bool {
        matches!(self.method, Method::Legacy(_))
    }

    pub fn method(&self) -> &'static str {
        match self.method {
            Method::Descriptor => "VMM export",
            Method::Legacy(_) => "legacy IPC",
            Method::Direct(_) => "direct pointer",
        }
    }
}

impl Stager {
    /// Exports the allocation that holds `range`. The call may block.
    pub fn export(&self, range: &Range<u64>) -> Result<Export> {
        let cuda = self.context.enter()?;
        let (calls, location) = (Calls::get(&cuda)?, shareable_location(&cuda, range)?);
        // An allocation that belongs to a context can be queried only in that context.
        let cuda = match location.owner {
            Some(owner) => cuda.switch_to(owner)?,
            None => cuda,
        };
        let extent = calls.extent_of(&cuda, range.start)?;
        if range.end > extent.end {
            return Err(Error::usage(
                "a buffer spans several allocations; register each by itself",
            ));
        }
        let (method, descriptor) = match location.owner {
            Some(_) => (Method::Legacy(legacy_handle(&cuda, extent.start)?), None),
            None => (Method::Descriptor, Some(descriptor(&cuda, extent.start)?)),
        };
        let description = ExportInfo {
            gpu: calls.uuid_of(&cuda, location.device)?,
            identity: gpu::allocation_at(range.start).and_then(|it| it.id),
            extent,
            method,
        };
        Ok(Export {
            description,
            descriptor,
        })
    }

    /// Like [`Stager::export`], for a peer in this process. The token must be random.
    pub fn export_locally(
        &self,
        range: &Range<u64>,
        token: Token,
    ) -> Result<(Export, LocalExport)> {
        let cuda = self.context.enter()?;
        let location = shareable_location(&cuda, range)?;
        let memory = Arc::new(LocalMemory {
            range: range.clone(),
            location,
            is_open: RwLock::new(true),
        });
        let exports = self.local_exports.clone();
        exports.0.lock().insert(token, memory);
        let local = LocalExport { exports, token };
        let export = Export {
            description: ExportInfo {
                gpu: Calls::get(&cuda)?.uuid_of(&cuda, location.device)?,
                extent: range.clone(),
                identity: None,
                method: Method::Direct(token),
            },
            descriptor: None,
        };
        Ok((export, local))
    }
}

fn shareable_location(cuda: &Entered, range: &Range<u64>) -> Result<Location> {
    match gpu::allocation_at(range.start).map(|it| it.residence) {
        Some(Residence::Managed) => Err(Error::usage(
            "managed memory cannot be shared; use plain device memory",
        )),
        _ => cuda.location_of(range.start),
    }
}

fn legacy_handle(cuda: &Entered, base: u64) -> Result<LegacyHandle> {
    let mut handle = LegacyHandle::default();
    // SAFETY: the output is a live variable.
    let code = unsafe { (Calls::get(cuda)?.get_legacy)(&raw mut handle, base) };
    cuda.check_with("export a buffer", code, "take it from ncclMemAlloc")
        .map(|()| handle)
}

fn descriptor(cuda: &Entered, base: u64) -> Result<CloseOnFork<OwnedFd>> {
    const FIX: &str = "take it from ncclMemAlloc, or create it with the POSIX handle type";
    let (calls, mut handle, mut fd): (_, u64, c_int) = (Calls::get(cuda)?, 0, -1);
    // SAFETY: the outputs are live variables, and for this type of handle the driver writes one
    // new descriptor.
    unsafe {
        let code = (calls.retain)(&raw mut handle, base);
        cuda.check_with("export a buffer", code, FIX)?;
        let code = (calls.export)((&raw mut fd).cast(), handle, POSIX_DESCRIPTOR, 0);
        (calls.release)(handle);
        cuda.check_with("export a buffer", code, FIX)?;
        libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC);
        Ok(CloseOnFork::adopt(OwnedFd::from_raw_fd(fd)))
    }
}

/// Tokens are random, so that no peer can name memory that was not exported to it.
pub type Token = [u8; 16];

#[derive(Default)]
pub struct LocalExports(Mutex<HashMap<Token, Arc<LocalMemory>>>);

/// Dropping the export revokes it.
pub struct LocalExport {
    exports: Arc<LocalExports>,
    token: Token,
}

pub(super) struct LocalMemory {
    pub range: Range<u64>,
    pub location: Location,
    is_open: RwLock<bool>,
}

impl LocalExports {
    pub(super) fn find(&self, token: &Token) -> Result<Arc<LocalMemory>> {
        let memory = self.0.lock().get(token).cloned();
        memory.ok_or_else(Error::source_revoked)
    }
}

impl LocalMemory {
    /// Keeps the export from being revoked while the guard lives. One batch may hold it many times.
    pub fn hold(&self) -> Result<RwLockReadGuard<'_, bool>> {
        let is_open = self.is_open.read_recursive();
        is_open.then_some(is_open).ok_or_else(Error::source_revoked)
    }
}

impl Drop for LocalExport {
    fn drop(&mut self) {
        let memory = self.exports.0.lock().remove(&self.token);
        if let Some(memory) = memory {
            *memory.is_open.write() = false;
        }
    }
}
