//! How much memory adapters may pin for this process.

use std::fs;
use std::os::unix::fs::MetadataExt;

pub const ADVICE: &str = "raise the limit on locked memory (ulimit -l unlimited, Docker's \
                          --ulimit memlock=-1, or systemd's LimitMEMLOCK=infinity)";

/// The limit in bytes, or `None` if there is no limit.
pub fn limit() -> Option<u64> {
    let limit = super::limits::limits_of(libc::RLIMIT_MEMLOCK).rlim_cur;
    (limit != libc::RLIM_INFINITY).then_some(limit)
}

/// `CAP_IPC_LOCK` lifts the limit, but only in the machine's first user namespace.
pub fn is_exempt() -> bool {
    const CAP_IPC_LOCK: u32 = 14;
    const FIRST_USER_NAMESPACE: u64 = 0xEFFF_FFFD;
    let status = fs::read("/proc/self/status").unwrap_or_default();
    let capabilities = String::from_utf8_lossy(&status).lines().find_map(|line| {
        let mask = line.strip_prefix("CapEff:")?;
        u64::from_str_radix(mask.trim(), 16).ok()
    });
    let namespace = fs::metadata("/proc/self/ns/user").ok();
    capabilities.is_some_and(|mask| mask >> CAP_IPC_LOCK & 1 == 1)
        && namespace.is_none_or(|namespace| namespace.ino() == FIRST_USER_NAMESPACE)
}
