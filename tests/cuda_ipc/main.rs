//! The cuda-ipc transport, through the built plugin and the mock libcuda.
//!
//! Each rank is a process. Every case also checks that the driver saw no misuse, and that each
//! rank ends with the descriptors, mappings and driver objects that it began with.

use testkit::suite;

mod aborts;
mod copies;
mod driver;
mod fallback;
mod link;
mod machine;
mod mappings;
mod settings;

fn main() {
    let modules = [
        ("aborts", aborts::cases()),
        ("copies", copies::cases()),
        ("driver", driver::cases()),
        ("fallback", fallback::cases()),
        ("mappings", mappings::cases()),
        ("settings", settings::cases()),
    ];
    // The cases mostly wait, so the number of cores is no limit.
    suite::run(modules.map(|(name, cases)| (name, cases, true)), Some(6));
}
