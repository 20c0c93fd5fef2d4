//! What `braid doctor` makes of a broken host or network, and that the plugin gives the same advice.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::process::Command;

use serde_json::json;
use testkit::doctor::{Diagnosis, doctor, doctor_under, text};
use testkit::namespace::{self, run};
use testkit::process::Run;
use testkit::{paths, until};

use crate::case::{Case, VERBS};
use crate::job::{Job, LIGHT, await_line, expect_warning};
use crate::network::{Fault, Loss, Network, Plan, host_name};

pub fn cases() -> Vec<Case> {
    let one_rail = Plan::rails(1).without_ipv6();
    vec![
        Case::plain(interfaces_are_chosen_or_explained).cabled(Plan::rails(3).without_ipv6()),
        Case::plain(files_rank_as_in_nccl).cabled(one_rail),
        Case::plain(odd_names_stay_text).cabled(one_rail),
        Case::plain(separate_rails_are_healthy),
        Case::plain(containers_that_share_no_directory_warn)
            .cabled(one_rail)
            .with("BRAID_TRANSPORTS", "tcp,shm"),
        Case::plain(a_black_hole_under_the_meeting_is_named),
        Case::plain(a_rail_that_refuses_one_way_fails),
        Case::plain(a_nic_with_no_carrier_is_blamed_and_not_its_partner),
        Case::plain(a_lossy_rail_fails),
        Case::plain(the_bench_measures_the_nic_that_it_names),
        Case::plain(a_dead_first_address_warns).cabled(Plan::rails(1).with_decoys()),
        Case::plain(a_firewall_that_stops_set_up_is_named)
            .cabled(one_rail)
            .with("NCCL_SOCKET_RETRY_CNT", "0"),
        Case::new(a_host_that_lacks_what_rdma_needs_fails)
            .cabled(one_rail)
            .on(VERBS),
        Case::new(the_rdma_matrix_shows_rails_and_a_black_hole)
            .cabled(Plan::rails(2).without_ipv6())
            // Leaves out the link-local GIDs, whose dead pairs would only add time.
            .with("NCCL_IB_ADDR_RANGE", "192.0.0.0/4")
            .on(VERBS),
    ]
}

/// As a rank on that host would be started.
fn start(network: &Network, host: &str, command: &mut Command) -> Run {
    start_as(network, host, host_name(host).as_bytes(), command)
}

fn start_as(network: &Network, host: &str, name: &[u8], command: &mut Command) -> Run {
    network.name_host(command, name);
    network.on(host, || Run::start(command))
}

fn examine(network: &Network, command: &mut Command) -> Diagnosis {
    start(network, "a", command.arg("--json")).diagnosis()
}

/// Host a calls host b on the first rail, at the default port.
fn meet(network: &Network) -> [Diagnosis; 2] {
    let mut listener = start(network, "b", doctor().args(["--json", "--listen"]));
    listener.address();
    let caller = examine(
        network,
        doctor().args(["--peer", &network.plan.address("b0")]),
    );
    [caller, listener.diagnosis()]
}

fn interfaces_are_chosen_or_explained(network: &Network) {
    network.inject(Fault::Down("a1"));
    network.inject(Fault::NoAddress("a2"));
    let diagnosis = examine(network, &mut doctor());
    let a0 = json!({"name": "a0", "addresses": ["192.0.2.1/24"], "mtu": 1500, "megabits": null});
    assert_eq!(diagnosis.0["interfaces"], json!([a0]));
    diagnosis.assert_passed_over("lo", "NCCL's default prefers");
    diagnosis.assert_passed_over("a1", "is down");
    diagnosis.assert_passed_over("a2", "has no address");
    diagnosis.assert_counts(0, 0);

    let diagnosis = examine(network, doctor().env("NCCL_SOCKET_IFNAME", "eth"));
    diagnosis.assert_passed_over("a0", "left out by NCCL_SOCKET_IFNAME");
    let advice = diagnosis.failure("interfaces", &["\"eth\"", "among:", "a0 (192.0.2.1)"]);
    let mut bench = Command::new(paths::command());
    bench
        .args(["bench", "--plugin"])
        .arg(network.target.library().unwrap());
    let (_, _, log) = start(network, "a", bench.env("NCCL_SOCKET_IFNAME", "eth")).end();
    assert!(log.contains(&advice), "{log}");

    network.inject(Fault::Down("a0"));
    examine(network, &mut doctor()).warning("interfaces", &["only loopback"]);
}

fn files_rank_as_in_nccl(network: &Network) {
    run("mount -t tmpfs none /etc", "");
    let system = "NCCL_IB_SL=1\nNCCL_IB_TC=1\nNCCL_IB_TIMEOUT=1\nNCCL_IB_PKEY=1\n";
    fs::write("/etc/nccl.conf", system).unwrap();
    fs::write("/etc/.nccl.conf", "NCCL_IB_TC=2\nNCCL_IB_TIMEOUT=2\n").unwrap();
    fs::write("/etc/named", "NCCL_IB_SL=4\n").unwrap();
    let in_effect = |named: &str| {
        let mut command = doctor();
        command.envs([("HOME", "/etc"), ("NCCL_CONF_FILE", named)]);
        command.envs([("NCCL_IB_TIMEOUT", "3"), ("NCCL_IB_PKEY", "")]);
        let diagnosis = examine(network, &mut command);
        json!(["SL", "TC", "TIMEOUT", "PKEY"].map(|name| {
            let setting = diagnosis.entry("settings", &format!("NCCL_IB_{name}"));
            json!([setting["value"], setting["source"], setting["overrides"]])
        }))
    };
    let expected = json!([
        ["1", "/etc/nccl.conf:1", []],
        ["2", "/etc/.nccl.conf:1", ["/etc/nccl.conf:2"]],
        [
            "3",
            "environment",
            ["/etc/.nccl.conf:2", "/etc/nccl.conf:3"]
        ],
        ["", "environment", ["/etc/nccl.conf:4"]],
    ]);
    assert_eq!(in_effect(""), expected);
    let named = in_effect("/etc/named");
    assert_eq!(named[0], json!(["4", "/etc/named:1", ["/etc/nccl.conf:1"]]));
    assert_eq!(named[1], json!(["1", "/etc/nccl.conf:2", []]));
}

fn odd_names_stay_text(network: &Network) {
    const INTERFACE: &[u8] = b"b\"\x1b[2J\xff";
    const HOST: &[u8] = b"h'\x1b[2J\n\xff";
    let rename = "ip link set b0 down && ip link set b0 name \"$0\" up";
    let mut command = namespace::tool("sh");
    command
        .args(["-c", rename])
        .arg(OsStr::from_bytes(INTERFACE));
    assert!(network.on("b", || command.status()).unwrap().success());
    for host in ["a", "b"] {
        until("the interface to run again", || {
            let interfaces = network.on(host, if_addrs::get_if_addrs).unwrap();
            (interfaces.into_iter()).find(|it| !it.is_loopback() && it.is_oper_up())
        });
    }
    let mut b = start_as(network, "b", HOST, doctor().args(["--json", "--listen"]));
    b.address();
    let a = start(network, "a", doctor().args(["--peer", "192.0.2.2"]));
    let (_, report, _) = a.end();
    assert!(report.contains("(rows) and h'?[2J?\u{fffd}\n"), "{report}");
    assert!(report.contains("  b\"?[2J\u{fffd}\n  a0  ok\n"), "{report}");
    let b = b.diagnosis();
    assert_eq!(b.0["host"], "h'\x1b[2J\n\u{fffd}");
    assert_eq!(b.names("interfaces"), [String::from_utf8_lossy(INTERFACE)]);
}

fn separate_rails_are_healthy(network: &Network) {
    for diagnosis in meet(network) {
        diagnosis.assert_states("tcp", &["works", "no_route", "no_route", "works"]);
        diagnosis.warning(
            "interfaces",
            &[
                "NCCL's own sockets would use ",
                "0, which is also a data rail",
            ],
        );
        diagnosis.assert_counts(0, 1);
    }
}

fn containers_that_share_no_directory_warn(network: &Network) {
    for diagnosis in meet(network) {
        diagnosis.assert_states("shm", &["fails"]);
        diagnosis.warning(
            "peer",
            &["shared memory cannot be used: it", "BRAID_LOCAL_DIR"],
        );
        diagnosis.assert_counts(0, 1);
    }
}

fn a_black_hole_under_the_meeting_is_named(network: &Network) {
    network.inject(Fault::Narrow("b0"));
    for diagnosis in meet(network) {
        diagnosis.assert_states("tcp", &["fails", "no_route", "no_route", "works"]);
        assert!(text(&diagnosis.pairs("tcp")[0]["cause"]).ends_with("check the MTU"));
        diagnosis.failure("peer", &["a0 on host-a reaches no NIC of host-b"]);
        diagnosis.failure("peer", &["b0 on host-b reaches no NIC of host-a"]);
    }
}

fn a_rail_that_refuses_one_way_fails(network: &Network) {
    let rule = "table inet t { chain c { type filter hook input priority 0; \
                iifname b1 tcp flags == syn reject with tcp reset; }; }\n";
    network.on("b", || run("nft -f -", rule));
    for diagnosis in meet(network) {
        diagnosis.assert_states("tcp", &["works", "no_route", "no_route", "one_way"]);
        diagnosis.warning("peer", &["one direction", "to 198.51.100.2", "refused"]);
        diagnosis.assert_counts(2, 2);
    }
}

fn a_nic_with_no_carrier_is_blamed_and_not_its_partner(network: &Network) {
    network.inject(Fault::Unplugged("b1"));
    until("the carrier to go", || {
        let interfaces = network.on("b", if_addrs::get_if_addrs).unwrap();
        (interfaces.into_iter()).find(|it| it.name == "b1" && !it.is_oper_up())
    });
    let [sound, unplugged] = meet(network);
    unplugged.warning("interfaces", &["b1 has an address and no carrier"]);
    for diagnosis in [sound, unplugged] {
        diagnosis.failure(
            "peer",
            &["b1 on host-b has no link", "switch port at host-b"],
        );
        diagnosis.assert_counts(1, 1);
    }
}

fn a_lossy_rail_fails(network: &Network) {
    network.turn_segmentation_offload_off("a1");
    // The probes pass first, since a loss among those would be a failure of another kind.
    let (percent, after) = (10, 60);
    network.inject(Fault::LossTo("b1", Loss { percent, after }));
    for diagnosis in meet(network) {
        diagnosis.failure("peer", &["from a1 on host-a to b1 on host-b is lossy"]);
    }
}

fn the_bench_measures_the_nic_that_it_names(network: &Network) {
    let bench = |host, options: &[&str]| {
        let mut command = Command::new(paths::command());
        command
            .args(["bench", "--plugin"])
            .arg(network.target.library().unwrap());
        start(network, host, command.args(options))
    };
    let measure = |devices: [&[&str]; 2]| {
        let mut server = bench("b", &[&["--listen"], devices[1]].concat());
        server.address();
        let quick = [
            "--peer",
            "192.0.2.2",
            "--sizes=64K",
            "--rounds=1",
            "--sample-ms=5",
        ];
        (bench("a", &[&quick, devices[0]].concat()), server)
    };
    let second = [&["--device", "a1"][..], &["--device", "1"]];
    let before = network.meter("b");
    let (client, server) = measure(second);
    assert!(client.succeeds().starts_with("braid over tcp, device a1 "));
    server.succeeds();
    assert!(network.meter("b").since(&before).share("b1") > 0.9);

    network.inject(Fault::Silent("b1"));
    let (client, server) = measure(second);
    client.fails_with("1, which --device names");
    assert_eq!(server.end().0, Some(1));
}

fn a_dead_first_address_warns(network: &Network) {
    network.inject(Fault::NoDecoys);
    for diagnosis in meet(network) {
        diagnosis.assert_states("tcp", &["works"]);
        diagnosis.warning("peer", &["second choice", "198.18.0.1"]);
        diagnosis.assert_counts(0, 1);
    }
}

fn a_firewall_that_stops_set_up_is_named(network: &Network) {
    network.inject(Fault::Firewall(18620, 18620));
    for diagnosis in meet(network) {
        diagnosis.failure("peer", &["host-a cannot connect to host-b", "192.0.2.2"]);
        diagnosis.failure("peer", &["host-b cannot connect to host-a", "192.0.2.1"]);
    }
}

/// Each fault hides those before it, so none needs a repair.
fn a_host_that_lacks_what_rdma_needs_fails(network: &Network) {
    network.gid_index("a0");
    low_memlock_fails(network);
    let expect = |words: &str| {
        let (examination, rank) = (
            start(network, "a", doctor().arg("--json")),
            network.start_rank("a"),
        );
        let advice = examination
            .diagnosis()
            .failure("rdma", &[&network.device("a0"), words]);
        rank.footprint();
        expect_warning(&rank, &[&advice]);
    };
    network.inject(Fault::Down("a0"));
    expect("the port is down");
    run("mount -t tmpfs none /etc/libibverbs.d", "");
    expect("install ibverbs-providers");
    run("mount -t tmpfs none /dev/infiniband", "");
    expect("--device /dev/infiniband");
    run(
        "mount --bind /dev/null /usr/lib/x86_64-linux-gnu/libibverbs.so.1",
        "",
    );
    expect("install libibverbs1");
}

fn low_memlock_fails(network: &Network) {
    const CAP_IPC_LOCK: libc::c_ulong = 14;
    run(
        &format!("prlimit --pid {} --memlock=0:", std::process::id()),
        "",
    );
    let exempt = examine(network, &mut doctor());
    assert_eq!(exempt.0["findings"], json!([]));
    assert_eq!(exempt.0["ports"][0]["gids"][0]["address"], "192.0.2.1");
    // There it has the capability, and the kernel does not honour it.
    examine(network, &mut doctor_under(&["unshare", "-Ur"])).failure("memlock", &["only 0 KiB"]);

    // SAFETY: it takes no pointer.
    let dropped = unsafe { libc::prctl(libc::PR_CAPBSET_DROP, CAP_IPC_LOCK) };
    assert_eq!(dropped, 0);
    let failure = examine(network, &mut doctor()).failure("memlock", &["ulimit -l unlimited"]);
    let (_, advice) = failure.split_once("; ").unwrap();
    let job = Job::start(network);
    let _stream = job.dial(&["a0"], &["b0"], LIGHT);
    await_line(&job.a, advice);
}

fn the_rdma_matrix_shows_rails_and_a_black_hole(network: &Network) {
    for nic in network.plan.nics() {
        network.gid_index(nic);
    }
    network.inject(Fault::Narrow("b1"));
    for diagnosis in meet(network) {
        diagnosis.assert_states("verbs", &["works", "fails", "fails", "fails"]);
        let cause = |pair: usize| text(&diagnosis.pairs("verbs")[pair]["cause"]);
        assert!(cause(1).contains("cannot be connected"), "{}", cause(1));
        assert!(cause(3).contains("MTU"), "{}", cause(3));
        for nic in ["a1", "b1"] {
            diagnosis.failure("peer", &[&network.device(nic), "reaches no NIC"]);
            diagnosis.warning("peer", &[&format!("{nic} on host"), "NCCL_SOCKET_IFNAME"]);
        }
        diagnosis.warning("interfaces", &["NCCL's own sockets", "management network"]);
        diagnosis.assert_counts(2, 3);
    }
}
