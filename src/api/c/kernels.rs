//! What CUDA kernels use through `braid_device.h`: semaphores and queues.

use super::arguments::{array, input, produce, timeout};
use super::connection::braid_connection_t;
use super::descriptor::{self, braid_descriptor_t};
use super::handles::{Handle, handle, until_destroyed};
use super::memory::braid_memory_t;
use super::result::{Outcome, braid_result_t, guard};
use super::semaphore::braid_semaphore_t;
use crate::api::{DeviceQueue, QueueTables};

/// A semaphore as kernels see it. braid_device.h defines the struct.
pub struct braid_device_semaphore_t {
    _private: (),
}

/// A queue as kernels see it. braid_device.h defines the struct.
pub struct braid_device_queue_t {
    _private: (),
}

/// Lets the kernels of one GPU start writes, atomic adds and signals on a connection. A host thread
/// polls the queue for as long as the queue lives. The first fault ends the queue: no later entry
/// is started, and waiting kernels are released. Any operation on the connection that the owner
/// refuses counts as such a fault.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_queue_t {
    id: u64,
}
handle!(braid_queue_t, DeviceQueue);

/// The objects that a queue's entries can name by index. The local memory cannot be destroyed
/// before the queue is.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_queue_tables_t {
    local: *const braid_memory_t,
    local_count: usize,
    remote: *const braid_descriptor_t,
    remote_count: usize,
    /// The semaphores must belong to the queue's connection.
    semaphores: *const braid_semaphore_t,
    semaphore_count: usize,
}

/// Gives a pointer on which the kernels of one GPU can wait, until the semaphore is destroyed. The
/// first call needs that GPU's CUDA context to be current.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_semaphore_device_handle(
    semaphore: braid_semaphore_t,
    handle: *mut *mut braid_device_semaphore_t,
) -> braid_result_t {
    let pin = || Ok(semaphore.get()?.device_handle()?.cast());
    // SAFETY: `handle` is NULL or writable.
    unsafe { produce(handle, "handle", pin) }
}

/// Makes a queue with `capacity` entries, which must be a power of two. The GPU's CUDA context must
/// be current.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_queue_create(
    connection: braid_connection_t,
    tables: *const braid_queue_tables_t,
    capacity: usize,
    queue: *mut braid_queue_t,
) -> braid_result_t {
    // SAFETY: `queue` is NULL or writable, `tables` is NULL or readable, and each of its arrays is
    // NULL or readable for its count.
    unsafe {
        produce(queue, "queue", || {
            let (connection, given) = (connection.get()?, input(tables, "tables")?);
            let remote = array(given.remote, given.remote_count, "remote")?.iter();
            let remote = remote.map(|it| descriptor::parse(it, "remote"));
            let semaphores = array(given.semaphores, given.semaphore_count, "semaphores")?;
            let tables = QueueTables {
                local: &objects(array(given.local, given.local_count, "local")?)?,
                remote: &remote.collect::<Outcome<Vec<_>>>()?,
                semaphores: &objects(semaphores)?,
            };
            let made = DeviceQueue::new(&connection, tables, capacity)?;
            Ok(Handle::insert(made))
        })
    }
}

/// Gives the pointer that kernels use, which is valid until the queue is destroyed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_queue_device_handle(
    queue: braid_queue_t,
    handle: *mut *mut braid_device_queue_t,
) -> braid_result_t {
    // SAFETY: `handle` is NULL or writable.
    unsafe { produce(handle, "handle", || Ok(queue.get()?.device_handle().cast())) }
}

/// Waits until every operation that kernels have started so far has taken effect.
#[unsafe(no_mangle)]
pub extern "C" fn braid_queue_flush(queue: braid_queue_t, timeout_ms: i64) -> braid_result_t {
    guard(|| {
        let (object, limit) = (queue.get()?, timeout(timeout_ms)?);
        until_destroyed(|| queue.check(), limit, |it| object.flush_within(it))
    })
}

/// Returns the fault that has ended the queue. The call does not wait, so the latest entries may
/// not have been checked yet.
#[unsafe(no_mangle)]
pub extern "C" fn braid_queue_check(queue: braid_queue_t) -> braid_result_t {
    guard(|| Ok(queue.get()?.check()?))
}

/// Destroys the queue, after waiting up to 3 s for the operations that have been started. No kernel
/// may still be using the queue.
#[unsafe(no_mangle)]
pub extern "C" fn braid_queue_destroy(queue: braid_queue_t) -> braid_result_t {
    guard(|| queue.remove().map(drop))
}

fn objects<H: Handle<Object: Clone>>(handles: &[H]) -> Outcome<Vec<H::Object>> {
    let object = |handle: &H| Ok(H::Object::clone(&*handle.get()?));
    handles.iter().map(object).collect()
}
