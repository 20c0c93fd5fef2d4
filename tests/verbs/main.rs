//! The verbs transport and GPU memory, through the built plugin and the mock libibverbs.

#[path = "../conformance/allocations.rs"]
mod allocations;
#[path = "../mock/mod.rs"]
mod mock;
#[path = "../mock/suite.rs"]
mod suite;
#[path = "../doctor/visit.rs"]
mod visit;

mod addressing;
mod cache;
mod crowds;
mod discovery;
mod doctor;
mod events;
mod fabrics;
mod failover;
mod faults;
mod flow;
mod fusion;
mod gpu_failover;
mod gpu_flush;
mod gpu_memory;
mod groups;
mod hung_adapters;
mod late_ports;
mod layout;
mod misuse;
mod options;
mod peer;
mod queues;
mod rccl;
mod registering;
mod rig;
mod route;
mod shortage;
mod staged;
mod trace;
mod transports;

use mock::isolate;
use suite::{Case, case};

fn main() {
    // The flag: whether the module's processes can find the mock libcuda.
    let modules = [
        ("addressing", addressing::cases(), false),
        ("cache", cache::cases(), true),
        ("crowds", crowds::cases(), false),
        ("discovery", discovery::cases(), false),
        ("doctor", doctor::cases(), false),
        ("events", events::cases(), false),
        ("fabrics", fabrics::cases(), false),
        ("failover", failover::cases(), false),
        ("faults", faults::cases(), false),
        ("fusion", fusion::cases(), true),
        ("gpu_failover", gpu_failover::cases(), true),
        ("gpu_flush", gpu_flush::cases(), true),
        ("gpu_memory", gpu_memory::cases(), true),
        ("groups", groups::cases(), false),
        ("hung_adapters", hung_adapters::cases(), false),
        ("late_ports", late_ports::cases(), false),
        ("layout", layout::cases(), false),
        ("misuse", misuse::cases(), false),
        ("options", options::cases(), false),
        ("queues", queues::cases(), false),
        ("rccl", rccl::cases(), false),
        ("registering", registering::cases(), true),
        ("shortage", shortage::cases(), false),
        ("staged", staged::cases(), true),
        ("trace", trace::cases(), false),
        ("transports", transports::cases(), true),
    ];
    if isolate::requested_case().as_deref() == Some(peer::CASE) {
        return peer::serve();
    }
    suite::run(modules, None);
}
