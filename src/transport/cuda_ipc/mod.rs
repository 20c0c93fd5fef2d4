//! GPU buffers within one machine, copied from device to device.
//!
//! The sender exports each registration and the receiver maps it. One stream in shared memory then
//! carries only addresses, and a thread of the receiver's makes the copies, because the receiver's
//! `deregMr` could not stop another process's copy.

mod copier;
mod imports;
mod reader;

pub use copier::Copier;
pub use imports::{Import, Imports};
