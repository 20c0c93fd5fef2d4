//! The functions of libcuda that sharing adds. A driver that lacks one can still stage.

use std::ffi::{c_int, c_void};

use cudarc::driver::sys::CUmemAccessDesc;
use once_cell::sync::Lazy;

use crate::error::{Error, Result};
use crate::sys::staging::context::Entered;
use crate::sys::staging::driver::{Code, Handle, functions};

pub const POSIX_DESCRIPTOR: u32 = 1;

pub type Uuid = [u8; 16];

/// A `CUipcMemHandle`, in two halves because serde takes no array of 64.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
#[repr(C)]
pub struct LegacyHandle([[u8; 32]; 2]);

functions! {
    Calls;
    device_count = "cuDeviceGetCount"(*mut c_int);
    device_uuid = "cuDeviceGetUuid_v2"(*mut Uuid, c_int);
    can_access_peer = "cuDeviceCanAccessPeer"(*mut c_int, c_int, c_int);
    enable_peer_access = "cuCtxEnablePeerAccess"(Handle, u32);
    address_range = "cuMemGetAddressRange_v2"(*mut u64, *mut usize, u64);
    retain = "cuMemRetainAllocationHandle"(*mut u64, u64);
    export = "cuMemExportToShareableHandle"(*mut c_void, u64, u32, u64);
    import = "cuMemImportFromShareableHandle"(*mut u64, usize, u32);
    release = "cuMemRelease"(u64);
    reserve = "cuMemAddressReserve"(*mut u64, usize, usize, u64, u64);
    unreserve = "cuMemAddressFree"(u64, usize);
    map = "cuMemMap"(u64, usize, usize, u64, u64);
    unmap = "cuMemUnmap"(u64, usize);
    set_access = "cuMemSetAccess"(u64, usize, *const CUmemAccessDesc, usize);
    get_legacy = "cuIpcGetMemHandle"(*mut LegacyHandle, u64);
    open_legacy = "cuIpcOpenMemHandle_v2"(*mut u64, LegacyHandle, u32);
    close_legacy = "cuIpcCloseMemHandle"(u64);
    allocate = "cuMemAlloc_v2"(*mut u64, usize);
    copy_across = "cuMemcpyDtoDAsync_v2"(u64, u64, usize, Handle);
}

impl Calls {
    /// The argument proves that the library is loaded.
    pub fn get(_: &Entered) -> Result<&'static Self> {
        static CALLS: Lazy<Result<Calls>> = Lazy::new(Calls::load);
        CALLS.as_ref().map_err(Error::clone)
    }

    pub fn uuid_of(&self, cuda: &Entered, ordinal: i32) -> Result<Uuid> {
        let (device, mut uuid) = (cuda.device_at(ordinal)?, Uuid::default());
        // SAFETY: the output is a live variable.
        let code = unsafe { (self.device_uuid)(&raw mut uuid, device) };
        cuda.check("identify a GPU", code).map(|()| uuid)
    }

    /// The allocation that holds `address`.
    pub fn extent_of(&self, cuda: &Entered, address: u64) -> Result<std::ops::Range<u64>> {
        let (mut base, mut len) = (0, 0);
        // SAFETY: the outputs are live variables.
        let code = unsafe { (self.address_range)(&raw mut base, &raw mut len, address) };
        cuda.check("find an allocation", code)?;
        Ok(base..base + len as u64)
    }
}
