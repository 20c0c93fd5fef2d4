//! NCCL's one-sided interface, over [`crate::rma`].
//!
//! A collective comm is a [`Group`](group::Group). Its contexts are that same group: one order to
//! each peer is stronger than any context asks for, and takes one connection.

mod data;
mod devices;
mod group;
mod keys;
mod memory;
mod peer;
mod registry;
mod setup;
mod tables;
