//! The mock libcuda's virtual memory calls, for memory that [`Gpu::alloc`] does not make.

use std::ffi::{CStr, c_int};

use super::Gpu;

pub const GRANULE: usize = 2 << 20;

const PINNED: c_int = 1;
const ON_DEVICE: c_int = 1;
const READ_WRITE: c_int = 3;

impl Gpu {
    /// Calls a function of the driver, and returns its code.
    ///
    /// # Safety
    /// It takes just these arguments, each an integer or a pointer, and they are valid.
    pub unsafe fn call(&self, name: &CStr, arguments: &[usize]) -> c_int {
        type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize) -> c_int;
        let mut all = [0; 5];
        all[..arguments.len()].copy_from_slice(arguments);
        // SAFETY: the caller's promise. Surplus arguments sit in registers that nothing reads.
        unsafe { self.function::<Function>(name)(all[0], all[1], all[2], all[3], all[4]) }
    }

    /// Returns the handle of one granule.
    pub fn create(&self, device: c_int, exportable: bool) -> usize {
        let (mut handle, mut properties) = (0, [0; 8]);
        properties[..4].copy_from_slice(&[PINNED, exportable.into(), ON_DEVICE, device]);
        let arguments = [&raw mut handle as _, GRANULE, properties.as_ptr() as _, 0];
        // SAFETY: the arguments are those of cuda.h.
        assert_eq!(unsafe { self.call(c"cuMemCreate", &arguments) }, 0);
        handle
    }

    /// Maps the granules side by side, with no access, and releases their handles.
    pub fn map(&self, handles: &[usize]) -> usize {
        let (mut base, len) = (0, handles.len() * GRANULE);
        // SAFETY: the arguments are those of cuda.h, and the driver checks the handles.
        unsafe {
            let arguments = [&raw mut base as _, len, 0, 0, 0];
            assert_eq!(self.call(c"cuMemAddressReserve", &arguments), 0);
            for (index, &handle) in handles.iter().enumerate() {
                let arguments = [base + index * GRANULE, GRANULE, 0, handle, 0];
                assert_eq!(self.call(c"cuMemMap", &arguments), 0);
                assert_eq!(self.call(c"cuMemRelease", &[handle]), 0);
            }
        }
        base
    }

    /// Gives `device` access, and returns the driver's code.
    pub fn grant(&self, base: usize, len: usize, device: c_int) -> c_int {
        let access = [ON_DEVICE, device, READ_WRITE];
        // SAFETY: the arguments are those of cuda.h.
        unsafe { self.call(c"cuMemSetAccess", &[base, len, access.as_ptr() as _, 1]) }
    }

    /// Undoes [`Gpu::map`].
    pub fn unmap(&self, base: usize, len: usize) {
        for name in [c"cuMemUnmap", c"cuMemAddressFree"] {
            // SAFETY: the driver checks the range.
            assert_eq!(unsafe { self.call(name, &[base, len]) }, 0);
        }
    }
}
