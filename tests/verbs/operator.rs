//! `braid check` and `braid drain` on what only real adapters have: link speeds and IPoIB.

use std::path::Path;
use std::process::{self, Command};
use std::{env, fs};

use nccl_plugin_host::Options;
use serde_json::Value;
use testkit::doctor::{braid_under, text};
use testkit::mock::{Device, Fabric, Host};
use testkit::process::Run;
use testkit::rig::{RECEIVER, Rig, SENDER, infiniband};
use testkit::{Case, cases};

use crate::flow::Flow;
use crate::route::{self, HOME};

pub fn cases() -> Vec<Case> {
    cases![
        a_port_that_has_negotiated_fewer_lanes_is_the_culprit,
        an_ipoib_interface_is_drained_with_its_port,
    ]
}

fn braid(arguments: &[&str]) -> Command {
    let mut command = braid_under(&[]);
    command.args(arguments);
    command
}

fn a_port_that_has_negotiated_fewer_lanes_is_the_culprit() {
    let fabric = Fabric::new();
    let start = |rank: u8, options: &[&str]| {
        let mut device = Device::infiniband(&format!("ib{rank}"), rank + 1);
        if rank == 1 {
            device.ports[0].width = 1;
        }
        let mut command = braid(&["check", "--hosts=3", "--sample-ms=50"]);
        command.arg(format!("--rank={rank}")).args(options);
        Run::start(command.envs(fabric.environment(&Host::new([device]))))
    };
    let mut root = start(0, &["--root=127.0.0.1:0", "--json"]);
    let address = format!("--root={}", root.address());
    let others = [1, 2].map(|rank| start(rank, &[&address]));
    let (code, stdout, stderr) = root.end();
    let report: Value = serde_json::from_str(&stdout).expect(&stderr);
    // The mock's speeds follow the machine's load, so the traffic may show other culprits.
    let culprits = report["culprits"].as_array().unwrap();
    let mut own = culprits.iter().filter(|it| it["kind"] == "nic");
    let own = own.find(|it| it["ends"][0]["nic"] == "ib1:1");
    let message = text(&own.expect(&stdout)["message"]);
    assert!(message.contains("negotiated 50.0 Gbit/s"), "{message}");
    assert_eq!(code, Some(1));
    others.into_iter().for_each(|it| it.fails_with("culprit"));
}

fn an_ipoib_interface_is_drained_with_its_port() {
    let mut rig = Rig::prepare(&infiniband(), &[]).with_migrations();
    rig.init(Options::default()).unwrap();
    let interface = Path::new(&env::var("SYSFS_PATH").unwrap()).join("class/net/ib0");
    fs::create_dir_all(interface.join("device/infiniband").join(SENDER)).unwrap();
    fs::write(interface.join("type"), "32\n").unwrap();
    fs::write(interface.join("dev_port"), "0\n").unwrap();
    let link = rig.link();
    let mut flow = Flow::of_host_memory(&link);
    flow.carry_over(HOME);
    let pid = format!("--pid={}", process::id());
    let said = Run::start(&mut braid(&["drain", "ib0", &pid])).succeeds();
    assert!(said.contains(SENDER) && !said.contains(RECEIVER), "{said}");
    flow.carry_over(&route::without(SENDER));
    Run::start(&mut braid(&["undrain", "ib0", &pid])).succeeds();
    flow.carry_over(HOME);
}
