//! What Braid's test suites and benchmarks share. CONTRIBUTING.md says which suite tests what.
//!
//! Each [`Case`] runs in a process of its own, because the plugin reads its settings only once.
//! A case that needs more processes has two ways to get them:
//!
//! - In a [`job`], every rank runs the same function, and the ranks keep in step over sockets.
//! - A [`rank::Rank`] runs no code of the case. The case directs it with [`rank::Order`]s.
//!
//! A [`rig::Rig`] has both ends of a link in the case's own process, on the [`mock`] libibverbs.
#![allow(
    missing_docs,
    reason = "only the suites of this workspace use the crate"
)]

pub mod allocations;
pub mod c;
pub mod doctor;
pub mod job;
pub mod memory;
pub mod mock;
pub mod namespace;
pub mod paths;
pub mod process;
pub mod procfs;
pub mod rank;
pub mod rig;
pub mod suite;

mod channel;
mod data;
mod log;
mod wait;

pub use self::log::*;
pub use channel::Channel;
pub use data::*;
pub use suite::{Case, case};
pub use wait::*;

/// Environment variables and their values.
pub type Settings<'a> = &'a [(&'a str, &'a str)];
