//! NCCL's tuner, which chooses the protocol and the channels of each collective by its size.
//!
//! Every rank must get the same answer, and NCCL tells a tuner nothing about other hosts. So the
//! answers depend only on NCCL's arguments and on the settings that set-up compares between ranks,
//! and never on this host's devices.

mod calls;
mod policy;
mod tables;
