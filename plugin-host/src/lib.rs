//! Loads and drives an NCCL network plugin as NCCL does, through any table from v6 to v12.
//!
//! The host is as unforgiving as NCCL: outputs hold garbage on entry, handles are unaligned, and
//! arrays are invalid after the call. Dropping an object calls nothing, so a test can abort as
//! NCCL does.
//!
//! [`rma`] does the same for the one-sided tables, and [`tuner`] for the tuner's.
//!
//! A [`Buffer`] is in host or GPU [`Memory`]. Only the latter needs libcuda, and only at run time.
//!
//! ```no_run
//! use nccl_plugin_host::{Buffer, Plugin};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let net = Plugin::load("libnccl-net-braid.so")?.init()?;
//! let (sender, receiver) = net.connect_to_self(0, 0)?;
//! let (source, target) = (Buffer::new(4096), Buffer::new(4096));
//! let (from, to) = (sender.register(&source)?, receiver.register(&target)?);
//!
//! let (mut send, mut receive) = (None, None);
//! while send.is_none() {
//!     if receive.is_none() {
//!         receive = receiver.irecv(&[to.slice(0..4096).tagged(7)])?;
//!     }
//!     send = sender.isend(from.slice(0..100).tagged(7))?;
//! }
//! if let Some(sizes) = sender.test(send.as_mut().unwrap())? {
//!     assert_eq!(*sizes, [100]);
//! }
//! # Ok(())
//! # }
//! ```

mod buffer;
mod comm;
mod error;
pub mod gpu;
pub mod log;
mod plugin;
mod properties;
mod region;
pub mod rma;
mod setup;
mod slots;
pub mod tuner;

pub use buffer::{Buffer, Memory};
pub use comm::{Comm, MAX_GROUP, RecvComm, Request, SendComm, Sizes};
pub use error::{Error, GpuError, LoadError, Result};
pub use nccl_plugin_abi as abi;
pub use plugin::{Net, Options, Plugin, VERSIONS};
pub use properties::Properties;
pub use region::{Region, Slice};
pub use setup::{Connecting, Handle, Listener};

/// What every byte of an output holds before the plugin writes it.
pub const POISON: u8 = 0xA5;

const POISON_INT: i32 = i32::from_ne_bytes([POISON; 4]);
const POISON_POINTER: *mut std::ffi::c_void =
    std::ptr::without_provenance_mut(usize::from_ne_bytes([POISON; size_of::<usize>()]));
