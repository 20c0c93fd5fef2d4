//! Devices, and communicators on them.

use std::collections::HashSet;
use std::ffi::{CString, c_char};
use std::sync::{Mutex, PoisonError};

use super::arguments::produce;
use super::bootstrap::braid_bootstrap_t;
use super::handles::{Handle, handle};
use super::result::{Failure, braid_result_t, guard};
use crate::api::{Communicator, devices};
use crate::sys::fork::PerProcess;

/// The device names that C has been given. None is ever freed.
static NAMES: PerProcess<Mutex<HashSet<CString>>> = PerProcess::new();

/// One rank's end of a group of ranks that may reach each other's memory.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_comm_t {
    id: u64,
}
handle!(braid_comm_t, Communicator);

/// Gives the number of NICs that a communicator can be made on. The NICs are numbered from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_device_count(count: *mut u32) -> braid_result_t {
    // SAFETY: `count` is NULL or writable.
    unsafe { produce(count, "count", || Ok(devices()?.len() as u32)) }
}

/// Gives a NIC's name, such as "mlx5_0" or "eth0". The text is never freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_device_name(
    device: u32,
    name: *mut *const c_char,
) -> braid_result_t {
    let look_up = || {
        let devices = devices()?;
        let name = devices.get(device as usize).ok_or_else(|| {
            Failure::argument(format!(
                "there is no device {device} among {}; they are numbered from 0",
                devices.len()
            ))
        })?;
        let name = CString::new(name.as_str()).expect("the kernel's names hold no NUL");
        let mut names = NAMES.get().lock().unwrap_or_else(PoisonError::into_inner);
        names.insert(name.clone());
        Ok(names.get(&name).expect("it is listed").as_ptr())
    };
    // SAFETY: `name` is NULL or writable.
    unsafe { produce(name, "name", look_up) }
}

/// Makes a communicator, and all ranks must call this. Data takes `device` while it works, and the
/// other NICs are standbys. The call connects to no peer yet, and the bootstrap is not needed
/// afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_comm_create(
    bootstrap: braid_bootstrap_t,
    device: u32,
    comm: *mut braid_comm_t,
) -> braid_result_t {
    let create = || {
        let comm = bootstrap.call(|it| Communicator::on_device(it, device as usize))?;
        Ok(Handle::insert(comm))
    };
    // SAFETY: `comm` is NULL or writable.
    unsafe { produce(comm, "comm", create) }
}

/// Gives this process's rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_comm_rank(comm: braid_comm_t, rank: *mut u32) -> braid_result_t {
    // SAFETY: `rank` is NULL or writable.
    unsafe { produce(rank, "rank", || Ok(comm.get()?.rank())) }
}

/// Gives the number of ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_comm_size(comm: braid_comm_t, size: *mut u32) -> braid_result_t {
    // SAFETY: `size` is NULL or writable.
    unsafe { produce(size, "size", || Ok(comm.get()?.size())) }
}

/// Destroys the handle. The communicator stays open until everything that was made from it is
/// destroyed too. The last of those calls waits up to 3 s for operations that are in flight.
#[unsafe(no_mangle)]
pub extern "C" fn braid_comm_destroy(comm: braid_comm_t) -> braid_result_t {
    guard(|| comm.remove().map(drop))
}
