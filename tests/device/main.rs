//! The library with GPU memory, kernels and streams, on the mock libcuda.
//!
//! A case is one function that two processes run, as ranks 0 and 1. The driver aborts a process that
//! misuses it, and each must end with none of the driver's objects left.

use testkit::suite;

mod c_calls;
mod channel;
mod channel_faults;
mod end;
mod kernel;
mod memory;
mod panics;
mod queue;
mod rank;
mod semaphore;

fn main() {
    let modules = [
        ("c_calls", c_calls::cases(), true),
        ("channel", channel::cases(), true),
        ("channel_faults", channel_faults::cases(), true),
        ("memory", memory::cases(), true),
        ("panics", panics::cases(), true),
        ("queue", queue::cases(), true),
        ("semaphore", semaphore::cases(), true),
    ];
    // The cases of a peer's end mostly wait.
    suite::run(modules, Some(4));
}
