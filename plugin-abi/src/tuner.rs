//! The tuner's tables, exported as `ncclTunerPlugin_vN`. A slot that is `None` is NULL.

use core::ffi::{c_int, c_void};

use crate::{Logger, Name, NcclResult};

/// The values of `ncclFunc_t` that a tuner is asked about.
pub const BROADCAST: c_int = 0;
pub const REDUCE: c_int = 1;
pub const ALL_GATHER: c_int = 2;
pub const REDUCE_SCATTER: c_int = 3;
pub const ALL_REDUCE: c_int = 4;

/// The rows of the cost table.
pub const TREE: usize = 0;
pub const RING: usize = 1;
pub const ALGORITHMS: usize = 7;

/// The columns of the cost table.
pub const LL: usize = 0;
pub const LL128: usize = 1;
pub const SIMPLE: usize = 2;
pub const PROTOCOLS: usize = 3;

/// The cost of an algorithm and protocol that the communicator cannot use.
pub const IGNORED: f32 = -1.0;

/// The network's position in [`Latencies::hardware`], after NVLink and PCI.
pub const NET: usize = 2;

/// The start of `ncclTunerConstants_vN_t`, in microseconds. The arrays that follow it differ in
/// size between versions.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Latencies {
    pub base: [[f64; PROTOCOLS]; ALGORITHMS],
    pub hardware: [[[f64; PROTOCOLS]; ALGORITHMS]; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct V2 {
    pub name: Name,
    pub init: Option<InitV2>,
    pub get_coll_info: Option<GetCollInfoV2>,
    pub destroy: Option<Finalize>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct V3 {
    pub name: Name,
    pub init: Option<InitV2>,
    pub get_coll_info: Option<GetCollInfoV3>,
    pub destroy: Option<Finalize>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct V4 {
    pub name: Name,
    pub init: Option<InitV2>,
    pub get_coll_info: Option<GetCollInfoV4>,
    pub destroy: Option<Finalize>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct V5 {
    pub name: Name,
    pub init: Option<InitV5>,
    pub get_coll_info: Option<GetCollInfoV4>,
    pub finalize: Option<Finalize>,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct V6 {
    pub name: Name,
    pub init: Option<InitV5>,
    pub get_coll_info: Option<GetCollInfoV4>,
    pub finalize: Option<Finalize>,
    pub get_chunk_size: Option<GetChunkSize>,
}

pub type V7 = V6;

pub type InitV2 = unsafe extern "C" fn(
    ranks: usize,
    nodes: usize,
    logger: Option<Logger>,
    context: *mut *mut c_void,
) -> NcclResult;

pub type InitV5 = unsafe extern "C" fn(
    context: *mut *mut c_void,
    comm_id: u64,
    ranks: usize,
    nodes: usize,
    logger: Option<Logger>,
    nvlink_domains: *mut c_void,
    constants: *mut Latencies,
) -> NcclResult;

pub type GetCollInfoV2 = unsafe extern "C" fn(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    has_collnet: c_int,
    has_nvls: c_int,
    pipelined: c_int,
    algorithm: *mut c_int,
    protocol: *mut c_int,
    channels: *mut c_int,
) -> NcclResult;

/// NCCL declares `costs` as `float**`, but passes a flat array with a row for each algorithm.
pub type GetCollInfoV3 = unsafe extern "C" fn(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    pipelined: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    channels: *mut c_int,
) -> NcclResult;

pub type GetCollInfoV4 = unsafe extern "C" fn(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    pipelined: c_int,
    costs: *mut f32,
    algorithms: c_int,
    protocols: c_int,
    is_registered: c_int,
    channels: *mut c_int,
) -> NcclResult;

pub type GetChunkSize = unsafe extern "C" fn(
    context: *mut c_void,
    collective: c_int,
    bytes: usize,
    algorithm: c_int,
    protocol: c_int,
    channels: c_int,
    chunk_bytes: *mut usize,
) -> NcclResult;

pub type Finalize = unsafe extern "C" fn(context: *mut c_void) -> NcclResult;
