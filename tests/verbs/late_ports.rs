//! Ports and adapters that were not there at `init`, and links that start without their own.

use nccl_plugin_host::Options;
use testkit::mock::{Device, Fabric, GidType, Port};
use testkit::rig::{RECEIVER, Rig, SENDER, infiniband, roce, traced};
use testkit::{Case, Log, cases, eventually, logged, warned};

use crate::flow::Flow;
use crate::route::{self, HOME};

const LATE: &str = "mlx5_2";
const BYPASS: &str = "which NCCL chose";

pub fn cases() -> Vec<Case> {
    cases![
        a_port_that_was_down_becomes_a_standby =>
            assert_becomes_a_standby(Fabric::take_down, Fabric::bring_up),
        an_adapter_that_was_absent_becomes_a_standby =>
            assert_becomes_a_standby(Fabric::remove, Fabric::restore),
        an_adapter_that_the_filter_leaves_out_is_not_opened,
        a_port_without_its_gid_is_warned_of_once,
        a_silent_port_is_warned_of_and_returned_to,
    ]
}

fn assert_becomes_a_standby(take_away: fn(&Fabric, &str), give_back: fn(&Fabric, &str)) {
    let mut host = infiniband();
    host.devices.push(Device::infiniband(LATE, 3));
    let mut rig = Rig::prepare(&host, &[]).with_migrations();
    take_away(&rig.fabric, LATE);
    rig.init(Options::default()).unwrap();
    let link = rig.link();
    let mut flow = Flow::of_host_memory(&link);
    flow.carry_over(HOME);
    // An adapter that is present is opened again, so that the event of its port is heard.
    let lists = rig.fabric.calls("get_device_list").len();
    eventually("a look for new adapters", || {
        rig.fabric.calls("get_device_list").len() > lists
    });
    give_back(&rig.fabric, LATE);
    eventually("the standby", || logged(&[LATE, "is a standby"]));
    assert_eq!(rig.names(), [SENDER, RECEIVER]);
    rig.fabric.take_down(SENDER);
    rig.fabric.take_down(RECEIVER);
    flow.carry_over(&format!("{LATE}>{LATE}"));
    rig.fabric.bring_up(SENDER);
    rig.fabric.bring_up(RECEIVER);
    flow.carry_over(HOME);
}

/// The adapters are looked at in the order of their names, so the excluded one has had its turn.
fn an_adapter_that_the_filter_leaves_out_is_not_opened() {
    let names = [SENDER, RECEIVER, LATE];
    let devices = (1..).zip(names);
    let host = traced(devices.map(|(number, name)| Device::infiniband(name, number)));
    let mut rig = Rig::prepare(&host, &[("NCCL_IB_HCA", "^mlx5_1")]);
    names[1..].iter().for_each(|name| rig.fabric.remove(name));
    rig.init(Options::default()).unwrap();
    names[1..].iter().for_each(|name| rig.fabric.restore(name));
    eventually("the standby", || logged(&[LATE, "is a standby"]));
    let opened = rig.fabric.calls("open_device");
    assert!(opened.iter().all(|call| call.text("device") != RECEIVER));
}

fn a_port_without_its_gid_is_warned_of_once() {
    let mut host = roce();
    let gids = [(5, GidType::RoceV2, "::ffff:192.0.2.2")];
    host.devices[1].ports[0] = Port::roce(2).with_gids(&gids);
    let rig = Rig::start(&host, &[("NCCL_IB_GID_INDEX", "3")]);
    rig.link_between(0, 0).exercise();
    assert!(!logged(&[BYPASS]));
    for _ in 0..3 {
        rig.link().exercise();
    }
    assert!(warned(&[
        BYPASS,
        "mlx5_1:1 has no GID at NCCL_IB_GID_INDEX=3"
    ]));
    assert_eq!(Log::of_this_process().containing(BYPASS).len(), 1);
}

fn a_silent_port_is_warned_of_and_returned_to() {
    let rig = Rig::start(&roce(), &[]).with_migrations();
    rig.fabric.cut(RECEIVER);
    let link = rig.link();
    assert_eq!(route::current(), route::without(RECEIVER));
    assert!(warned(&["without mlx5_1:1", BYPASS, "NCCL_IB_HCA"]));
    rig.fabric.mend(RECEIVER);
    Flow::of_host_memory(&link).carry_over(HOME);
}
