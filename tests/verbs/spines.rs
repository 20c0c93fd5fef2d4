//! One of four spines loses the flows that hash to it, while their route works.

use testkit::rig::{Link, Rig, SENDER, roce};
use testkit::{Case, KIB, cases};

use crate::route::{self, HOME};

/// With so many queue pairs, a link nearly always has one on each spine.
const QUEUE_PAIRS: usize = 16;
const SETTINGS: &[(&str, &str)] = &[("NCCL_IB_QPS_PER_CONNECTION", "16")];

pub fn cases() -> Vec<Case> {
    cases![
        a_dead_spine_costs_one_reconnection_and_no_failover,
        a_healthy_set_up_tests_no_flow,
    ]
}

fn use_every_queue_pair(link: &Link) {
    (0..QUEUE_PAIRS).for_each(|_| _ = link.transfer(&[KIB]));
}

/// Each spine dies in turn, so the route's control queue pair is lost too.
fn a_dead_spine_costs_one_reconnection_and_no_failover() {
    let rig = Rig::start(&roce(), SETTINGS).with_migrations();
    let _keeps_the_session = rig.link();
    route::await_standby(&rig);
    for spine in 0..4 {
        let (link, before) = (rig.link(), route::failovers().len());
        rig.fabric.kill_spine(SENDER, Some(spine));
        use_every_queue_pair(&link);
        use_every_queue_pair(&link);
        assert!(route::failovers().len() <= before + 1);
        rig.fabric.kill_spine(SENDER, None);
    }
    let reconnections = route::await_failovers(1);
    assert!(reconnections.iter().all(|it| it.contains("reconnection")));

    // The process now knows that flows get lost, so a new link starts on flows that answer.
    rig.fabric.kill_spine(SENDER, Some(0));
    use_every_queue_pair(&rig.link());
    assert_eq!(route::failovers(), reconnections);
    assert!(route::taken().iter().all(|it| it == HOME));
}

fn a_healthy_set_up_tests_no_flow() {
    let (rig, link) = Rig::linked(&roce(), &[]);
    assert_eq!(rig.posts(SENDER).len(), 0);
    link.exercise();
    assert!(!rig.posts(SENDER).is_empty());
}
