//! Semaphores between two hosts.

use super::arguments::{produce, timeout};
use super::connection::{braid_connection_t, start};
use super::future::{self, braid_future_t};
use super::handles::{Handle, handle, until_destroyed};
use super::result::{braid_result_t, guard};
use crate::api::Semaphore;

/// One end of a pair. Each signal lets one wait at the other end return, after the writes that were
/// started before it on the same connection have landed.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_semaphore_t {
    id: u64,
}
handle!(braid_semaphore_t, Semaphore);

/// Makes this end of a pair, and both ends must call this; see braid_future_wait_semaphore. The nth
/// semaphore that is made on a connection is paired with the peer's nth.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_semaphore_create(
    connection: braid_connection_t,
    future: *mut braid_future_t,
) -> braid_result_t {
    let ask = || Ok(future::start(Semaphore::new(&*connection.get()?)));
    // SAFETY: `future` is NULL or writable.
    unsafe { produce(future, "future", ask) }
}

/// Makes a new handle of the semaphore's connection. The caller must destroy that handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_semaphore_connection(
    semaphore: braid_semaphore_t,
    connection: *mut braid_connection_t,
) -> braid_result_t {
    let share = || Ok(Handle::insert(semaphore.get()?.connection().clone()));
    // SAFETY: `connection` is NULL or writable.
    unsafe { produce(connection, "connection", share) }
}

/// Signals the other end. The call waits only for room on the connection. Destroying the semaphore
/// ends that wait, and so does braid_connection_abandon.
#[unsafe(no_mangle)]
pub extern "C" fn braid_semaphore_signal(semaphore: braid_semaphore_t) -> braid_result_t {
    guard(|| {
        let object = semaphore.get()?;
        let signal = object.signal_request()?;
        start(object.connection(), [signal], || semaphore.check())
    })
}

/// Blocks until it can take one signal. A wait that times out takes none.
#[unsafe(no_mangle)]
pub extern "C" fn braid_semaphore_wait(
    semaphore: braid_semaphore_t,
    timeout_ms: i64,
) -> braid_result_t {
    guard(|| {
        let (object, limit) = (semaphore.get()?, timeout(timeout_ms)?);
        until_destroyed(|| semaphore.check(), limit, |it| object.wait_within(it))
    })
}

/// Takes one signal if there is one, and says whether it did.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_semaphore_try_wait(
    semaphore: braid_semaphore_t,
    taken: *mut bool,
) -> braid_result_t {
    // SAFETY: `taken` is NULL or writable.
    unsafe { produce(taken, "taken", || Ok(semaphore.get()?.try_wait())) }
}

/// Destroys this end. If the peer signals afterwards, its next flush returns
/// BRAID_ERROR_STALE_DESCRIPTOR.
#[unsafe(no_mangle)]
pub extern "C" fn braid_semaphore_destroy(semaphore: braid_semaphore_t) -> braid_result_t {
    guard(|| semaphore.remove().map(drop))
}
