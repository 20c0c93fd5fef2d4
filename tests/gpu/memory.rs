//! The application's side: its context, and each kind of memory.

use std::ffi::c_int;
use std::ptr::null_mut;

use cudarc::driver::sys as cu;
use nccl_plugin_host::{Comm, Region, Result};
use testkit::Settings;
use testkit::mock::Host;
use testkit::rig::Rig;

/// A multiple of every GPU's allocation granularity.
pub const SIZE: usize = 4 << 20;

/// The environment is set first, since CUDA starts threads.
pub fn start(host: &Host, settings: Settings) -> Rig {
    let mut rig = Rig::prepare(host, settings);
    let (mut device, mut context) = (0, null_mut());
    cuda!(cuInit(0));
    cuda!(cuDeviceGet(&mut device, 0));
    cuda!(cuDevicePrimaryCtxRetain(&mut context, device));
    cuda!(cuCtxSetCurrent(context));
    rig.init(Default::default()).unwrap();
    rig
}

pub fn device_memory(size: usize) -> *mut u8 {
    let mut address = 0;
    cuda!(cuMemAlloc_v2(&mut address, size));
    address as *mut u8
}

/// As NCCL allocates its own buffers.
pub fn virtual_memory() -> *mut u8 {
    let mut address = 0;
    cuda!(cuMemAddressReserve(&mut address, SIZE, 0, 0, 0));
    map_new_pages(address as *mut u8);
    address as *mut u8
}

pub fn map_new_pages(address: *mut u8) {
    let location = cu::CUmemLocation {
        type_: cu::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
        id: 0,
    };
    let mut rdma_capable = 0;
    let attribute =
        cu::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED;
    cuda!(cuDeviceGetAttribute(&mut rdma_capable, attribute, 0));
    let properties = cu::CUmemAllocationProp {
        type_: cu::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes:
            cu::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
        location,
        win32HandleMetaData: null_mut(),
        allocFlags: cu::CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: rdma_capable as u8,
            usage: 0,
            reserved: [0; 4],
        },
    };
    let access = cu::CUmemAccessDesc {
        location,
        flags: cu::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
    };
    let mut handle = 0;
    cuda!(cuMemCreate(&mut handle, SIZE, &properties, 0));
    cuda!(cuMemMap(address as u64, SIZE, 0, handle, 0));
    cuda!(cuMemSetAccess(address as u64, SIZE, &access, 1));
    // The mapping keeps the pages.
    cuda!(cuMemRelease(handle));
}

pub fn pinned_memory(size: usize) -> *mut u8 {
    let (mut address, flags) = (null_mut(), cu::CU_MEMHOSTALLOC_DEVICEMAP);
    cuda!(cuMemHostAlloc(&mut address, size, flags));
    address.cast()
}

pub fn managed_memory() -> *mut u8 {
    let (mut address, flags) = (0, cu::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32);
    cuda!(cuMemAllocManaged(&mut address, SIZE, flags));
    address as *mut u8
}

pub fn write(address: *mut u8, bytes: &[u8]) {
    cuda!(cuMemcpy(address as u64, bytes.as_ptr() as u64, bytes.len()));
    // The copy may return before its last bytes have landed.
    cuda!(cuCtxSynchronize());
}

pub fn read(address: *mut u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    cuda!(cuMemcpy(bytes.as_mut_ptr() as u64, address as u64, len));
    bytes
}

pub fn register(comm: &Comm, address: *mut u8, len: usize, kind: c_int) -> Result<Region> {
    // SAFETY: no case has a request in flight on memory that it frees.
    unsafe { comm.reg_mr(address, len, kind) }
}
