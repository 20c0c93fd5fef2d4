//! Whether this machine can build and break a network.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::OnceLock;

use testkit::job::Job;
use testkit::namespace::{self, run};
use testkit::{PATIENCE, suite};

use super::{NAMESPACES, Plan, delay_line};

pub const ROLE: &str = "try-facilities";

/// Says what this machine lacks.
pub fn missing() -> Option<String> {
    static ANSWER: OnceLock<Result<Vec<String>, String>> = OnceLock::new();
    let answer = ANSWER.get_or_init(|| {
        let command = suite::this_program_under(&namespace::unshare(NAMESPACES)?, ROLE);
        Job::alone(command).wait(PATIENCE)
    });
    Some(format!(
        "cannot build a network: {}",
        answer.as_ref().err()?
    ))
}

/// Says what this machine lacks for that plan alone.
pub fn missing_for(plan: Plan) -> Option<String> {
    if plan.distant_segments().next().is_some() {
        return delay_line::missing();
    }
    let has_seed = Path::new("/proc/sys/net/ipv4/fib_multipath_hash_seed").exists();
    let reason = "spines need multipath routes with a hash seed, which came with Linux 6.11";
    (plan.spine_count() > 0 && !has_seed).then(|| reason.into())
}

/// Uses each tool and kernel feature once, and panics at the first that is absent.
pub fn try_all() {
    namespace::mount_privately(c"tmpfs", c"/run");
    let links = "netns add a\nlink set lo up\nlink add s type bridge\nlink add p type veth peer q";
    run("ip -batch -", links);
    run(
        "tc qdisc add dev p root tbf rate 1mbit burst 8k limit 8k",
        "",
    );
    run(
        "nft -f -",
        "table bridge t { chain c { numgen inc mod 2 0 counter drop; }; }\n\
         table inet t { chain c { reject with tcp reset; }; }\n",
    );
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let caller = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    run("ss -tK state established", "");
    let error = caller.take_error().unwrap();
    assert!(error.is_some(), "ss -K left {caller:?} open");
}
