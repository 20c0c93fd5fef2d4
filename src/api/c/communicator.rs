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

/// How many NICs a communicator can be made on. They are numbered from 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_device_count(count: *mut u32) -> braid_result_t {
    // SAFETY: the header's contract.
    unsafe { produce(count, "count", || Ok(devices()?.len() as u32)) }
}

/// Such as "mlx5_0" or "eth0". The text lasts for ever.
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
    // SAFETY: the header's contract.
    unsafe { produce(name, "name", look_up) }
}

/// All ranks call it. Data takes that device while it works; the others stand by. It connects to
/// nobody yet, and does not need the bootstrap afterwards.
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
    // SAFETY: the header's contract.
    unsafe { produce(comm, "comm", create) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_comm_rank(comm: braid_comm_t, rank: *mut u32) -> braid_result_t {
    // SAFETY: the header's contract.
    unsafe { produce(rank, "rank", || Ok(comm.get()?.rank())) }
}

/// The number of ranks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_comm_size(comm: braid_comm_t, size: *mut u32) -> braid_result_t {
    // SAFETY: the header's contract.
    unsafe { produce(size, "size", || Ok(comm.get()?.size())) }
}

/// It stays open until everything that was made from it is destroyed too. The last of those calls
/// waits up to 3 s for operations that are under way.
#[unsafe(no_mangle)]
pub extern "C" fn braid_comm_destroy(comm: braid_comm_t) -> braid_result_t {
    guard(|| comm.remove().map(drop))
}
