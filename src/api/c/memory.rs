//! This rank's registered memory.

use std::ffi::c_void;

use super::arguments::{array, array_mut, produce};
use super::communicator::braid_comm_t;
use super::handles::{Handle, handle};
use super::result::{BRAID_ERROR_INVALID_USAGE, Failure, Outcome, braid_result_t, guard};
use crate::api::{Location, Memory, Permissions};

/// What peers may do with memory, as BRAID_PERMISSION_ flags joined by `|`. The owner may always
/// use its memory as the local side of an operation.
pub type braid_permissions_t = u32;

pub const BRAID_PERMISSION_NONE: braid_permissions_t = 0;
pub const BRAID_PERMISSION_READ: braid_permissions_t = 1;
pub const BRAID_PERMISSION_WRITE: braid_permissions_t = 2;
pub const BRAID_PERMISSION_ATOMIC: braid_permissions_t = 4;
/// Allows reads, writes and atomic adds. Flags that later releases add will not be included.
pub const BRAID_PERMISSION_ALL: braid_permissions_t = 7;

const FLAGS: [(braid_permissions_t, Permissions); 3] = [
    (BRAID_PERMISSION_READ, Permissions::READ),
    (BRAID_PERMISSION_WRITE, Permissions::WRITE),
    (BRAID_PERMISSION_ATOMIC, Permissions::ATOMIC),
];

/// A BRAID_LOCATION_ constant.
pub type braid_location_t = i32;

pub const BRAID_LOCATION_HOST: braid_location_t = 0;
pub const BRAID_LOCATION_GPU: braid_location_t = 1;

/// Registered memory of this rank.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_memory_t {
    id: u64,
}
handle!(braid_memory_t, Memory);

/// Allocates and registers zeroed host memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_comm_allocate(
    comm: braid_comm_t,
    size: usize,
    permissions: braid_permissions_t,
    memory: *mut braid_memory_t,
) -> braid_result_t {
    let allocate = || {
        let permissions = parse_permissions(permissions)?;
        Ok(Handle::insert(comm.get()?.allocate(size, permissions)?))
    };
    // SAFETY: `memory` is NULL or writable.
    unsafe { produce(memory, "memory", allocate) }
}

/// Registers the application's own memory, which must stay allocated until braid_memory_destroy has
/// returned. For GPU memory the thread needs a current CUDA context. Under CUDA, what the driver
/// reports for the address overrides `location`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_comm_register(
    comm: braid_comm_t,
    address: *mut c_void,
    size: usize,
    location: braid_location_t,
    permissions: braid_permissions_t,
    memory: *mut braid_memory_t,
) -> braid_result_t {
    let register = || {
        let (location, permissions) = (parse_location(location)?, parse_permissions(permissions)?);
        // SAFETY: the application keeps the memory until it destroys the handle, which deregisters
        // it.
        let memory = unsafe { comm.get()?.register(address, size, location, permissions) }?;
        Ok(Handle::insert(memory))
    };
    // SAFETY: `memory` is NULL or writable.
    unsafe { produce(memory, "memory", register) }
}

/// Gives the address of the memory's first byte.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_memory_pointer(
    memory: braid_memory_t,
    pointer: *mut *mut c_void,
) -> braid_result_t {
    // SAFETY: `pointer` is NULL or writable.
    unsafe { produce(pointer, "pointer", || Ok(memory.get()?.as_ptr())) }
}

/// Gives the memory's size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_memory_size(
    memory: braid_memory_t,
    size: *mut usize,
) -> braid_result_t {
    // SAFETY: `size` is NULL or writable.
    unsafe { produce(size, "size", || Ok(memory.get()?.size())) }
}

/// Gives whether the memory is on the host or on a GPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_memory_location(
    memory: braid_memory_t,
    location: *mut braid_location_t,
) -> braid_result_t {
    let look_up = || Ok(location_code(memory.get()?.location()));
    // SAFETY: `location` is NULL or writable.
    unsafe { produce(location, "location", look_up) }
}

/// Copies from a host buffer into the memory, which may be on a GPU. The two must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_memory_store(
    memory: braid_memory_t,
    offset: usize,
    data: *const c_void,
    size: usize,
) -> braid_result_t {
    guard(|| {
        let memory = memory.get()?;
        // The bounds are checked first, so that no Rust slice is made with an invalid size.
        memory.slice(offset, size)?;
        // SAFETY: `data` is NULL or readable for `size` bytes, and does not overlap the memory.
        Ok(memory.store(offset, unsafe { array(data.cast(), size, "data") }?)?)
    })
}

/// Copies from the memory, which may be on a GPU, into a host buffer. The two must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_memory_load(
    memory: braid_memory_t,
    offset: usize,
    buffer: *mut c_void,
    size: usize,
) -> braid_result_t {
    guard(|| {
        let memory = memory.get()?;
        memory.slice(offset, size)?;
        // SAFETY: `buffer` is NULL or writable for `size` bytes, and does not overlap the memory.
        Ok(memory.load(offset, unsafe { array_mut(buffer.cast(), size, "buffer") }?)?)
    })
}

/// Deregisters the memory, and frees it if Braid allocated it. The call ends other threads' calls
/// on the memory, waits up to 3 s for operations on it, and ends any connection that still has such
/// an operation. Nothing touches the memory afterwards. While the memory is in a queue's table, the
/// result is BRAID_ERROR_INVALID_USAGE.
#[unsafe(no_mangle)]
pub extern "C" fn braid_memory_destroy(memory: braid_memory_t) -> braid_result_t {
    guard(|| {
        // The handle is taken first, so that no other call can be putting the memory into a queue.
        let taken = memory.take()?;
        if taken.has_clones() {
            memory.restore(taken);
            let message = "a queue's kernels can still use the memory; destroy the queue first";
            return Err(Failure::new(BRAID_ERROR_INVALID_USAGE, message));
        }
        Ok(())
    })
}

pub(super) fn permission_flags(permissions: Permissions) -> braid_permissions_t {
    let granted = FLAGS.iter().filter(|(_, it)| permissions.contains(*it));
    granted.fold(BRAID_PERMISSION_NONE, |all, (flag, _)| all | flag)
}

pub(super) fn location_code(location: Location) -> braid_location_t {
    match location {
        Location::Host => BRAID_LOCATION_HOST,
        Location::Gpu => BRAID_LOCATION_GPU,
    }
}

fn parse_permissions(flags: braid_permissions_t) -> Outcome<Permissions> {
    if flags & !BRAID_PERMISSION_ALL != 0 {
        return Err(Failure::argument(format!(
            "the permissions {flags:#x} have unknown bits; join BRAID_PERMISSION_ flags"
        )));
    }
    let granted = FLAGS.iter().filter(|(flag, _)| flags & flag != 0);
    Ok(granted.fold(Permissions::NONE, |all, &(_, it)| all | it))
}

fn parse_location(code: braid_location_t) -> Outcome<Location> {
    match code {
        BRAID_LOCATION_HOST => Ok(Location::Host),
        BRAID_LOCATION_GPU => Ok(Location::Gpu),
        _ => Err(Failure::argument(format!(
            "{code} is no location; pass BRAID_LOCATION_HOST or BRAID_LOCATION_GPU"
        ))),
    }
}
