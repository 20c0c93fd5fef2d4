//! Stand-ins for what the modelled files import: other crates, and parts of Braid that call the
//! system. A model names this crate after each crate that it replaces.

pub mod epoll;
pub mod error;
pub mod fork;
mod locks;
mod queues;

pub use locks::{Condvar, Mutex, MutexGuard};
pub use queues::{Consumer, Producer, RingBuffer};

pub mod process {
    use std::thread::{self, JoinHandle};

    use crate::error::Result;

    pub fn spawn(_name: String, body: impl FnOnce() + Send + 'static) -> Result<JoinHandle<()>> {
        Ok(thread::spawn(body))
    }
}
