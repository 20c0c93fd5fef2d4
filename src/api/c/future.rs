//! Results that are yet to come.

use std::any::Any;

use parking_lot::Mutex;

use super::arguments::{produce, timeout};
use super::connection::braid_connection_t;
use super::descriptor::braid_descriptor_t;
use super::handles::{Handle, handle, report_destruction};
use super::result::{
    BRAID_ERROR_INVALID_HANDLE, BRAID_ERROR_INVALID_USAGE, Failure, Outcome, braid_result_t, guard,
};
use super::semaphore::braid_semaphore_t;
use crate::api::{ErrorKind, Pending, RemoteMemory, Result};
use crate::rma::Timeout;

/// A result that arrives in the background, so that a rank can ask for many results before it waits
/// for any. The call that makes a future names the function to wait with. Only one thread may wait
/// for a future at a time.
///
/// Only a wait that returns BRAID_OK destroys the future. After a timeout, wait again or call
/// braid_future_destroy. A future that has failed repeats its error.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_future_t {
    id: u64,
}
handle!(braid_future_t, AnyFuture);

/// A [`State`] of any type.
pub(super) struct AnyFuture(Box<dyn Any + Send + Sync>);

type State<T> = Mutex<Result<Pending<T>>>;

/// Waits for a future from braid_comm_connect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_future_wait_connection(
    future: braid_future_t,
    timeout_ms: i64,
    connection: *mut braid_connection_t,
) -> braid_result_t {
    let finish = || wait(future, timeout_ms).map(Handle::insert);
    // SAFETY: `connection` is NULL or writable.
    unsafe { produce(connection, "connection", finish) }
}

/// Waits for a future from braid_comm_recv_memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_future_wait_descriptor(
    future: braid_future_t,
    timeout_ms: i64,
    descriptor: *mut braid_descriptor_t,
) -> braid_result_t {
    let finish = || wait::<RemoteMemory>(future, timeout_ms).map(Into::into);
    // SAFETY: `descriptor` is NULL or writable.
    unsafe { produce(descriptor, "descriptor", finish) }
}

/// Waits for a future from braid_semaphore_create.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_future_wait_semaphore(
    future: braid_future_t,
    timeout_ms: i64,
    semaphore: *mut braid_semaphore_t,
) -> braid_result_t {
    let finish = || wait(future, timeout_ms).map(Handle::insert);
    // SAFETY: `semaphore` is NULL or writable.
    unsafe { produce(semaphore, "semaphore", finish) }
}

/// Cancels a future that no wait has finished.
#[unsafe(no_mangle)]
pub extern "C" fn braid_future_destroy(future: braid_future_t) -> braid_result_t {
    guard(|| future.remove().map(drop))
}

pub(super) fn start<T: 'static>(pending: Pending<T>) -> braid_future_t {
    Handle::insert(AnyFuture(Box::new(State::new(Ok(pending)))))
}

pub(super) fn wait<T: 'static>(handle: braid_future_t, timeout_ms: i64) -> Outcome<T> {
    let (future, timeout) = (handle.get()?, timeout(timeout_ms)?);
    let state = future.0.downcast_ref::<State<T>>().ok_or_else(|| {
        let message = "the braid_future_t yields something else; wait with the function that the \
                       call which made it names";
        Failure::new(BRAID_ERROR_INVALID_HANDLE, message)
    })?;
    let mut state = state.try_lock().ok_or_else(|| {
        let message = "another thread is waiting for the future; let one wait at a time";
        Failure::new(BRAID_ERROR_INVALID_USAGE, message)
    })?;
    let pending = state.as_mut().map_err(|error| error.clone())?;
    let is_destroyed = || handle.check().is_err();
    let outcome = pending.wait_within(&mut Timeout::cancellable(timeout, &is_destroyed));
    match &outcome {
        // The result is valid even if another thread has destroyed the handle meanwhile.
        Ok(_) => _ = handle.remove(),
        Err(error) if error.kind() == ErrorKind::Timeout => {}
        Err(error) => *state = Err(error.clone()),
    }
    report_destruction(outcome, || handle.check())
}
