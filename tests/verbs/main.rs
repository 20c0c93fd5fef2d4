//! The verbs transport and GPU memory, through the built plugin and the mock libibverbs.

use testkit::suite;

mod addressing;
mod cache;
mod congestion;
mod crowds;
mod data_direct;
mod discovery;
mod doctor;
mod events;
mod exclusive_mode;
mod fabrics;
mod failover;
mod faults;
mod firmware;
mod flow;
mod fusion;
mod gpu_failover;
mod gpu_flush;
mod gpu_memory;
mod groups;
mod hung_adapters;
mod late_ports;
mod measurements;
mod misuse;
mod nccl_ib;
mod operator;
mod options;
mod peer;
mod pods;
mod profiler;
mod queues;
mod rccl;
mod registering;
mod relay;
mod reordering;
mod route;
mod shortage;
mod slow_flows;
mod spines;
mod staged;
mod standbys;
mod trace;
mod transports;
mod tuner;

testkit::count_allocations!();

fn main() {
    // The flag: whether the module's processes can find the mock libcuda.
    let modules = [
        ("addressing", addressing::cases(), false),
        ("cache", cache::cases(), true),
        ("congestion", congestion::cases(), false),
        ("crowds", crowds::cases(), false),
        ("data_direct", data_direct::cases(), true),
        ("discovery", discovery::cases(), false),
        ("doctor", doctor::cases(), false),
        ("events", events::cases(), false),
        ("exclusive_mode", exclusive_mode::cases(), true),
        ("fabrics", fabrics::cases(), false),
        ("failover", failover::cases(), false),
        ("faults", faults::cases(), false),
        ("firmware", firmware::cases(), false),
        ("fusion", fusion::cases(), true),
        ("gpu_failover", gpu_failover::cases(), true),
        ("gpu_flush", gpu_flush::cases(), true),
        ("gpu_memory", gpu_memory::cases(), true),
        ("groups", groups::cases(), false),
        ("hung_adapters", hung_adapters::cases(), false),
        ("late_ports", late_ports::cases(), false),
        ("measurements", measurements::cases(), true),
        ("misuse", misuse::cases(), false),
        ("nccl_ib", nccl_ib::cases(), false),
        ("operator", operator::cases(), false),
        ("options", options::cases(), false),
        ("pods", pods::cases(), true),
        ("profiler", profiler::cases(), false),
        ("queues", queues::cases(), false),
        ("rccl", rccl::cases(), false),
        ("registering", registering::cases(), true),
        ("relay", relay::cases(), true),
        ("reordering", reordering::cases(), false),
        ("shortage", shortage::cases(), false),
        ("slow_flows", slow_flows::cases(), false),
        ("spines", spines::cases(), false),
        ("staged", staged::cases(), true),
        ("standbys", standbys::cases(), true),
        ("trace", trace::cases(), false),
        ("transports", transports::cases(), true),
        ("tuner", tuner::cases(), false),
    ];
    // The cases mostly wait, so the number of cores is no limit.
    suite::run(modules, Some(4));
}
