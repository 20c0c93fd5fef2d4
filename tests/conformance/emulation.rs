//! Running the suite of another architecture under qemu-user.

use std::env;
use std::ffi::OsString;

const OWN_PAGES: &str = "counts its own pages with the plugin's";

/// Part of a run's name, and what qemu-user does that keeps it from being judged.
const OBSTACLES: [(&str, &str); 4] = [
    ("::a_long_rest", OWN_PAGES),
    ("::idle_connections_hold_little_memory", OWN_PAGES),
    ("::silence::", "cuts TCP_INFO down to its first four bytes"),
    (
        "::a_buffer_that_the_kernel_will_not_read",
        "lacks process_vm_readv, and the stand-in reads protected pages too",
    ),
];

/// The program that starts each rank, since the kernel need not know the architecture.
pub fn emulator() -> Option<OsString> {
    env::var_os("CONFORMANCE_QEMU")
}

pub fn obstacle(run: &str) -> Option<String> {
    emulator()?;
    let (_, reason) = OBSTACLES.iter().find(|(part, _)| run.contains(part))?;
    Some(format!("qemu-user {reason}"))
}
