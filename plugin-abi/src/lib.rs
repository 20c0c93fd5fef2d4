//! The `repr(C)` tables and constants of NCCL's plugin interfaces: net v6 to v12, GIN v11,
//! RMA v14 to v17, and tuner v2 to v7.
//!
//! Where a version left a struct as it was, the newer name is an alias.
#![no_std]
#![allow(
    missing_docs,
    reason = "the items mirror NCCL's C headers, which document them"
)]

mod constants;
pub mod gin;
pub mod profiler;
mod properties;
pub mod rma;
mod tables;
pub mod tuner;

pub use constants::*;
pub use properties::*;
pub use tables::*;
