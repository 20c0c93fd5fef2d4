//! The limits on this process's descriptors, and on the ports of its outgoing connections.

use std::fs;

/// The soft limit on descriptors, which the kernel enforces.
pub fn descriptors() -> u64 {
    descriptor_limits().rlim_cur
}

/// Whether the process uses at least `count` descriptors. The kernel hands out the lowest free
/// number, so testing that one descriptor is enough.
pub fn has_reached(count: u64) -> bool {
    let number = count.try_into().unwrap_or(libc::c_int::MAX);
    // SAFETY: the call only reads the flags of a descriptor, and fails if there is none.
    unsafe { libc::fcntl(number, libc::F_GETFD) >= 0 }
}

/// Whether a quarter of the hard limit on descriptors is in use. Beyond that, a link that takes two
/// sockets might use up what a later one needs.
pub fn are_descriptors_scarce() -> bool {
    has_reached(descriptor_limits().rlim_max / 4)
}

/// Raises the soft limit on descriptors once a quarter of it is in use. Braid needs more of them
/// than NCCL's own transports, and the job must not find that it has fewer left.
pub fn keep_descriptors_plentiful() {
    let limits = descriptor_limits();
    if limits.rlim_cur < limits.rlim_max && has_reached(limits.rlim_cur / 4) {
        raise_descriptors();
    }
}

/// Quadruples the soft limit on descriptors, up to the hard one. The hard limit is 2^30 in some
/// containers, and a child that closes every possible descriptor in a loop would inherit that.
pub fn raise_descriptors() {
    let mut limits = descriptor_limits();
    if limits.rlim_cur < limits.rlim_max {
        limits.rlim_cur = limits.rlim_max.min(limits.rlim_cur.saturating_mul(4));
        // SAFETY: the kernel reads one `rlimit`, which outlives the call.
        unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limits) };
    }
}

/// How many connections this host can have from one address to one listener.
pub fn ephemeral_ports() -> Option<u64> {
    let range = fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut ends = range.split_whitespace().map(|end| end.parse::<u64>().ok());
    let (first, last) = (ends.next()??, ends.next()??);
    (last + 1).checked_sub(first)
}

fn descriptor_limits() -> libc::rlimit {
    limits_of(libc::RLIMIT_NOFILE)
}

pub(super) fn limits_of(resource: libc::__rlimit_resource_t) -> libc::rlimit {
    let mut limits = libc::rlimit {
        rlim_cur: libc::RLIM_INFINITY,
        rlim_max: libc::RLIM_INFINITY,
    };
    // SAFETY: the kernel writes one `rlimit`, which outlives the call.
    unsafe { libc::getrlimit(resource, &mut limits) };
    limits
}
