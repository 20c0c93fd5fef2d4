//! Descriptors of remote memory, and their exchange.

use super::arguments::{input, produce};
use super::communicator::braid_comm_t;
use super::future::{self, braid_future_t};
use super::handles::Handle;
use super::memory::{
    braid_location_t, braid_memory_t, braid_permissions_t, location_code, permission_flags,
};
use super::result::{Outcome, braid_result_t, guard};
use crate::api::{RemoteMemory, check_rank};

/// The size of a descriptor.
pub const BRAID_DESCRIPTOR_BYTES: usize = 32;

/// What a peer needs to reach registered memory. A descriptor is a plain value that holds its own
/// version, so copy it or send its bytes by any means. It is valid within its communicator, until
/// the owner destroys the memory.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_descriptor_t {
    bytes: [u8; BRAID_DESCRIPTOR_BYTES],
}

/// Gives the descriptor with which peers reach the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_memory_descriptor(
    memory: braid_memory_t,
    descriptor: *mut braid_descriptor_t,
) -> braid_result_t {
    let describe = || Ok(memory.get()?.descriptor().into());
    // SAFETY: `descriptor` is NULL or writable.
    unsafe { produce(descriptor, "descriptor", describe) }
}

/// Sends the memory's descriptor to `peer`, and does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn braid_comm_send_memory(
    comm: braid_comm_t,
    memory: braid_memory_t,
    peer: u32,
    tag: u32,
) -> braid_result_t {
    guard(|| Ok(comm.get()?.send_memory(&*memory.get()?, peer, tag)?))
}

/// Receives a descriptor; see braid_future_wait_descriptor. The nth call for a peer and a tag gets
/// the nth descriptor that the peer sent with that tag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_comm_recv_memory(
    comm: braid_comm_t,
    peer: u32,
    tag: u32,
    future: *mut braid_future_t,
) -> braid_result_t {
    let ask = || {
        let comm = comm.get()?;
        check_rank(peer, comm.size() as usize)?;
        Ok(future::start(comm.recv_memory(peer, tag)))
    };
    // SAFETY: `future` is NULL or writable.
    unsafe { produce(future, "future", ask) }
}

/// Gives the rank that owns the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_descriptor_rank(
    descriptor: *const braid_descriptor_t,
    rank: *mut u32,
) -> braid_result_t {
    // SAFETY: `descriptor` is NULL or readable, and `rank` is NULL or writable.
    unsafe { produce(rank, "rank", || Ok(parse(descriptor, "descriptor")?.rank())) }
}

/// Gives the size of the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_descriptor_size(
    descriptor: *const braid_descriptor_t,
    size: *mut usize,
) -> braid_result_t {
    // SAFETY: `descriptor` is NULL or readable, and `size` is NULL or writable.
    unsafe { produce(size, "size", || Ok(parse(descriptor, "descriptor")?.size())) }
}

/// Gives what the owner lets peers do with the memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_descriptor_permissions(
    descriptor: *const braid_descriptor_t,
    permissions: *mut braid_permissions_t,
) -> braid_result_t {
    // SAFETY: `descriptor` is NULL or readable, and `permissions` is NULL or writable.
    unsafe {
        produce(permissions, "permissions", || {
            let memory = parse(descriptor, "descriptor")?;
            Ok(permission_flags(memory.permissions()))
        })
    }
}

/// Gives whether the memory is on the host or on a GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_descriptor_location(
    descriptor: *const braid_descriptor_t,
    location: *mut braid_location_t,
) -> braid_result_t {
    // SAFETY: `descriptor` is NULL or readable, and `location` is NULL or writable.
    unsafe {
        produce(location, "location", || {
            Ok(location_code(parse(descriptor, "descriptor")?.location()))
        })
    }
}

pub(super) unsafe fn parse(
    pointer: *const braid_descriptor_t,
    name: &str,
) -> Outcome<RemoteMemory> {
    // SAFETY: `pointer` is NULL or readable.
    let descriptor = unsafe { input(pointer, name) }?;
    Ok(RemoteMemory::from_bytes(&descriptor.bytes)?)
}

impl From<RemoteMemory> for braid_descriptor_t {
    fn from(memory: RemoteMemory) -> Self {
        let bytes = memory.to_bytes();
        Self { bytes }
    }
}
