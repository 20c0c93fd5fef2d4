//! The C API. `include/braid.h` is generated from this directory, in the order of the modules
//! below. The names are C's, and the doc comments of `pub` items are the C reference.
//!
//! Every `unsafe fn` here is exported, or is called directly by an export. The header states their
//! contract: a pointer is either NULL, or valid during the call for as many items as the call
//! names.
//!
//! A signature, a number or a struct layout never changes once it has been released.

#![allow(non_camel_case_types)]

mod version;

mod result;

mod unique_id;

mod bootstrap;

mod callbacks;

mod communicator;

mod memory;

mod descriptor;

mod connection;

mod semaphore;

mod future;

mod kernels;

mod channel;

mod arguments;

mod handles;
