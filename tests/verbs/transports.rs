//! Which transport a connection gets, and when the plugin declines altogether.

use nccl_plugin_host::Options;
use nccl_plugin_host::abi::INVALID_USAGE;
use testkit::mock::{Device, Gpu, Host, Memory};
use testkit::rig::{Rig, SENDER, code, infiniband, roce, with_each};
use testkit::{Case, Settings, case, cases, logged, warned};

use crate::gpu_memory::{SIZE, amd, register};
use crate::peer::Peer;

const TRANSPORTS: &str = "BRAID_TRANSPORTS";

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        one_communicator_mixes_verbs_and_tcp,
        a_host_without_rdma_talks_to_one_with,
        infiniband_and_roce_meet_over_tcp,
        verbs_alone_refuses_a_peer_without_rdma,
        verbs_alone_needs_a_device,
        a_gpu_buffer_that_was_not_invited_is_a_clear_error_on_tcp,
        a_hip_buffer_is_a_clear_error_on_tcp => assert_refused_on_tcp(&amd(), &Gpu::hip()),
        efa_is_declined => assert_declined(efa()),
        efa_is_declined_by_its_driver_alone => assert_declined(Device { transport: 0, ..efa() }),
        iwarp_is_declined =>
            assert_declined(Device { transport: 1, driver: "cxgb4", ..Device::roce("cxgb4_0", 1) }),
        efa_is_passed_over_on_request =>
            assert_only_tcp(&Rig::start(&Host::new([efa()]), &[(TRANSPORTS, "verbs,tcp")])),
        efa_beside_infiniband_is_ignored,
        a_kernel_without_rdma_leaves_tcp,
        a_missing_library_is_named,
    ];
    let down = with_each(infiniband(), |device| device.ports[0].state = 1);
    let without: [(&str, Host, Settings); 5] = [
        ("no_device", Host::default(), &[]),
        ("no_active_port", down, &[]),
        ("no_match", infiniband(), &[("NCCL_IB_HCA", "other")]),
        ("rdma_disabled", infiniband(), &[("NCCL_IB_DISABLE", "1")]),
        ("tcp_alone", infiniband(), &[(TRANSPORTS, "tcp")]),
    ];
    for (name, host, settings) in without {
        let run = move || assert_only_tcp(&Rig::start(&host, settings));
        all.push(case(format!("{name}_leaves_tcp"), run));
    }
    all
}

fn both_ways_over(transport: &str) -> bool {
    let over = format!(" over {transport} ");
    logged(&["sending to", &over]) && logged(&["receiving from", &over])
}

fn assert_only_tcp(rig: &Rig) {
    assert_eq!(rig.names(), ["lo"]);
    rig.link().exercise();
    assert!(both_ways_over("tcp"));
    assert!(rig.fabric.calls("create_qp").is_empty());
}

fn one_communicator_mixes_verbs_and_tcp() {
    let rig = Rig::start(&infiniband(), &[]);
    let standing = rig.link();
    Peer::spawn(&rig, &Host::default(), &[]).exchange(&rig);
    assert!(both_ways_over("tcp"));
    assert!(rig.posts(SENDER).is_empty());

    let other = Host::new([Device::infiniband("mlx5_7", 7)]);
    Peer::spawn(&rig, &other, &[]).exchange(&rig);
    rig.assert_queue_pairs("mlx5_7", &[("dlid", 1)]);
    let written = rig
        .posts(SENDER)
        .into_iter()
        .map(|post| post.number("length"));
    assert!(written.sum::<u64>() > 3_000_000);
    standing.exercise();
}

fn a_host_without_rdma_talks_to_one_with() {
    let rig = Rig::start(&Host::default(), &[]);
    Peer::spawn(&rig, &infiniband(), &[]).exchange(&rig);
    assert!(both_ways_over("tcp"));
}

fn infiniband_and_roce_meet_over_tcp() {
    let rig = Rig::start(&infiniband(), &[]).with_migrations();
    Peer::spawn(&rig, &roce(), &[]).exchange(&rig);
    assert!(both_ways_over("tcp"));
}

fn verbs_alone_refuses_a_peer_without_rdma() {
    let rig = Rig::start(&infiniband(), &[(TRANSPORTS, "verbs")]);
    let mut peer = Peer::spawn(&rig, &Host::default(), &[]);
    assert_eq!(code(peer.connect_to(&rig)), INVALID_USAGE);
    assert!(warned(&[TRANSPORTS]));
}

fn verbs_alone_needs_a_device() {
    let mut rig = Rig::prepare(&Host::default(), &[(TRANSPORTS, "verbs")]);
    assert!(rig.init(Options::default()).is_err());
    assert!(warned(&[TRANSPORTS]));
}

fn a_gpu_buffer_that_was_not_invited_is_a_clear_error_on_tcp() {
    assert_refused_on_tcp(&infiniband(), &Gpu::cuda());
    assert!(warned(&["BRAID_GPU_DIRECT"]));
}

fn assert_refused_on_tcp(host: &Host, gpu: &Gpu) {
    let rig = Rig::start(host, &[]);
    let mut peer = Peer::spawn(&rig, &Host::default(), &[]);
    let sender = peer.connect_to(&rig).unwrap();
    let receiver = peer.accept_from(&rig).unwrap();
    let address = gpu.alloc(Memory::Device, SIZE);
    assert_eq!(code(register(&sender, address, SIZE)), INVALID_USAGE);
    assert_eq!(code(register(&receiver, address, SIZE)), INVALID_USAGE);
    assert!(warned(&["GPU", "TCP"]));
    sender.close().unwrap();
    receiver.close().unwrap();
}

fn assert_declined(device: Device) {
    let name = device.name.clone();
    let mut rig = Rig::prepare(&Host::new([device]), &[]);
    assert!(rig.init(Options::default()).is_err());
    assert!(warned(&[&name, TRANSPORTS]));
}

fn efa() -> Device {
    Device::efa("rdmap16s27", 16)
}

fn efa_beside_infiniband_is_ignored() {
    let rig = Rig::start(&Host::new([efa(), Device::infiniband(SENDER, 1)]), &[]);
    assert_eq!(rig.names(), [SENDER]);
    rig.link().exercise();
    assert!(both_ways_over("verbs"));
}

fn a_kernel_without_rdma_leaves_tcp() {
    let mut rig = Rig::prepare(&Host::default(), &[]);
    rig.fabric.fail("get_device_list", 0, 1, libc::ENOSYS);
    rig.init(Options::default()).unwrap();
    assert_only_tcp(&rig);
}

fn a_missing_library_is_named() {
    let settings = [("NCCL_IBVERBS_LIB", "/nonexistent/libibverbs.so")];
    let mut rig = Rig::prepare(&infiniband(), &settings);
    rig.init(Options::default()).unwrap();
    assert!(warned(&[settings[0].0, settings[0].1, "tried instead"]));
}
