//! The one-sided library, over TCP, shared memory and the in-memory libibverbs. A case's ranks are
//! communicators of one process, joined by real links; `examples` runs ranks as processes.

use testkit::suite;

mod bootstrap;
mod data;
mod examples;
mod failover;
mod gpu_memory;
mod life;
mod panics;
mod races;
mod refusals;
mod rig;
mod slow_drivers;

fn main() {
    // The flag: whether the module's processes can find the mock libcuda.
    let modules = [
        ("bootstrap", bootstrap::cases(), false),
        ("data", data::cases(), false),
        ("examples", examples::cases(), false),
        ("failover", failover::cases(), false),
        ("gpu_memory", gpu_memory::cases(), true),
        ("life", life::cases(), false),
        ("panics", panics::cases(), false),
        ("races", races::cases(), false),
        ("refusals", refusals::cases(), false),
        ("slow_drivers", slow_drivers::cases(), false),
    ];
    suite::run(modules, None);
}
