//! An adapter that has no queue pair left, and a process that may lock no more memory.

use libc::ENOMEM;
use nccl_plugin_host::log;
use testkit::rig::{Rig, VERBS_ALONE, infiniband};
use testkit::{Case, case, cases, eventually, try_until, warned};

use crate::route;

pub fn cases() -> Vec<Case> {
    let shortages = [
        ("queue_pairs", "create_qp", "limit on queue pairs"),
        ("lockable_memory", "reg_mr", "ulimit -l"),
    ];
    let mut all = cases![a_lack_with_several_queue_pairs_names_the_setting];
    for (what, verb, advice) in shortages {
        let name = |outcome| format!("lack_of_{what}_{outcome}");
        let fails = move || fails_only_new_links(verb, advice);
        all.push(case(name("fails_only_new_links"), fails));
        let explains = move || explains_tcp(verb, advice);
        all.push(case(name("explains_tcp"), explains));
    }
    all
}

fn a_lack_with_several_queue_pairs_names_the_setting() {
    let settings = [VERBS_ALONE, ("NCCL_IB_QPS_PER_CONNECTION", "2")];
    let rig = Rig::start(&infiniband(), &settings);
    rig.fabric.fail("create_qp", 0, u32::MAX, ENOMEM);
    assert!(rig.try_link().is_err());
    assert!(warned(&["mlx5_", "lower NCCL_IB_QPS_PER_CONNECTION"]));
}

/// Makes every later call of `verb` fail, for links and probes alike.
fn exhaust(rig: &Rig, verb: &str) {
    for verb in [verb, &format!("probe_{verb}")] {
        rig.fabric.fail(verb, 0, u32::MAX, ENOMEM);
    }
}

fn fails_only_new_links(verb: &str, advice: &str) {
    let rig = Rig::start(&infiniband(), &[VERBS_ALONE]);
    let old = rig.link();
    route::await_standby(&rig);
    let held = rig.fabric.leaks().len();
    exhaust(&rig, verb);
    for _ in 0..5 {
        log::take();
        assert!(rig.try_link().is_err());
        assert!(warned(&["mlx5_", advice]));
        assert!(!warned(&["within BRAID_PEER_TIMEOUT"]));
    }
    eventually("the failed attempts to give all back", || {
        rig.fabric.leaks().len() <= held
    });
    rig.fabric.cease_failing();
    old.exercise();
    let new = try_until("a new link", || Ok(rig.try_link().ok()));
    new.unwrap().exercise();
}

fn explains_tcp(verb: &str, advice: &str) {
    let rig = Rig::start(&infiniband(), &[]).with_migrations();
    exhaust(&rig, verb);
    let link = rig.link();
    assert_eq!(route::current(), route::TCP);
    assert!(warned(&["using TCP with", advice]));
    rig.fabric.cease_failing();
    eventually("the way back to RDMA", || {
        link.exercise();
        route::current() == route::HOME
    });
}
