//! A queue through which kernels start operations on a connection.

mod proxy;
mod ring;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use self::proxy::Proxy;
use self::ring::Ring;
use super::progress_cell::ProgressCell;
use super::{Connection, Error, Memory, RemoteMemory, Result, Semaphore};
use crate::rma::Timeout;

const MAX_CAPACITY: usize = 1 << 20;
/// How long a drop waits for the operations that kernels have started.
const LINGER: Duration = Duration::from_secs(3);

/// The objects that a queue's entries can name by index. The queue keeps all of them alive.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueTables<'a> {
    /// The sources of writes.
    pub local: &'a [Memory],
    /// The destinations of writes and atomic adds.
    pub remote: &'a [RemoteMemory],
    /// The semaphores to signal, which must belong to the queue's connection.
    pub semaphores: &'a [Semaphore],
}

/// Lets the kernels of one GPU start writes, atomic adds and signals through `braid_device.h`. A
/// host thread polls the queue for as long as the queue lives.
///
/// The first fault ends the queue: no later entry is started, and waiting kernels are released. Any
/// operation on the connection that the owner refuses counts as such a fault. Dropping the queue
/// waits up to 3 s for the operations that have been started, and no kernel may use the queue then.
pub struct DeviceQueue {
    proxy: ProgressCell<Proxy>,
    device_address: u64,
}

impl DeviceQueue {
    /// Makes a queue with `capacity` entries, which must be a power of two. The GPU's CUDA context
    /// must be current.
    pub fn new(connection: &Connection, tables: QueueTables, capacity: usize) -> Result<Self> {
        if !capacity.is_power_of_two() || capacity > MAX_CAPACITY {
            return Err(Error::argument(format!(
                "a queue's capacity is a power of two up to {MAX_CAPACITY}, not {capacity}"
            )));
        }
        for (index, memory) in tables.local.iter().enumerate() {
            let checked = memory.check_domain(&connection.domain);
            checked.map_err(|error| error.context(format_args!("local memory {index}")))?;
        }
        let is_foreign =
            |it: &Semaphore| !Arc::ptr_eq(&it.connection().session, &connection.session);
        if let Some(index) = tables.semaphores.iter().position(is_foreign) {
            return Err(Error::argument(format!(
                "semaphore {index} is another connection's, so its signals would not follow the \
                 queue's writes; make it on the queue's connection"
            )));
        }
        let ring = Ring::new(connection, capacity)?;
        let device_address = ring.device_address();
        Ok(Self {
            proxy: ProgressCell::start(&connection.domain, Proxy::new(connection, tables, ring)?),
            device_address,
        })
    }

    /// Returns the `braid_device_queue_t *` of `braid_device.h` that kernels use.
    pub fn device_handle(&self) -> *mut c_void {
        self.device_address as *mut c_void
    }

    /// Waits until every operation that kernels have started so far has taken effect.
    pub fn flush(&self, timeout: Duration) -> Result<()> {
        self.flush_within(&mut Timeout::new(timeout))
    }

    pub(super) fn flush_within(&self, timeout: &mut Timeout) -> Result<()> {
        let started = self.proxy.read(Proxy::started)?;
        let outcome = self.proxy.wait(timeout, |proxy| proxy.outcome(started))?;
        outcome.unwrap_or_else(|| Err(Error::timeout("a queue's operations", timeout)))
    }

    /// Returns the fault that has ended the queue. The call does not wait, so the latest entries
    /// may not have been checked yet.
    pub fn check(&self) -> Result<()> {
        self.proxy.read(Proxy::check)?
    }
}

impl Drop for DeviceQueue {
    fn drop(&mut self) {
        // An application that needs the outcome has flushed the queue itself.
        let _ = self.flush(LINGER);
    }
}

impl fmt::Debug for DeviceQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let handle = self.device_handle();
        f.debug_tuple("DeviceQueue").field(&handle).finish()
    }
}
