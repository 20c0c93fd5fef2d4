//! What NCCL learns of the devices, and when the plugin leaves one-sided calls to others.

use nccl_plugin_host::Properties;
use nccl_plugin_host::abi::{DEVICE_GIN_PROXY, INVALID_ARGUMENT, INVALID_USAGE};
use testkit::{Case, Log, Settings, case, cases, logged};

use crate::job::{Adapters, Job};
use crate::rank::{Rank, assert_refused};

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        fused_devices_are_not_counted,
        it_declines_beside_another_network,
        it_declines_on_hip
    ];
    let with = |settings: Settings<'static>| Job {
        settings,
        ..Job::ALONE
    };
    for (name, job) in [
        ("tcp", Job::ALONE),
        ("gpu_direct_on", with(&[("BRAID_GPU_DIRECT", "on")])),
        ("peer_memory", Job::ALONE.on(Adapters::PeerMemory)),
        ("dma_bufs", Job::ALONE.on(Adapters::DmaBuf)),
    ] {
        all.push(case(
            format!("they_are_the_networks_with_{name}"),
            move || job.run(they_are_the_networks),
        ));
    }
    for (name, job, reason) in [
        (
            "gpu_direct_off",
            with(&[("BRAID_GPU_DIRECT", "off")]),
            "lo cannot reach GPU memory",
        ),
        (
            "adapters_for_host_memory",
            Job::ALONE.on(Adapters::HostOnly),
            "mlx5_0 cannot reach GPU memory",
        ),
        (
            "no_plugin_wanted",
            with(&[("NCCL_RMA_PLUGIN", "None")]),
            "NCCL_RMA_PLUGIN is none",
        ),
    ] {
        all.push(case(format!("it_declines_with_{name}"), move || {
            job.run(|rank| it_declines(rank, reason))
        }));
    }
    all
}

/// NCCL merges the two, and lets the one-sided properties decide what the network is handed.
fn they_are_the_networks(rank: &Rank) {
    let (net, rma) = (rank.plugin.init().unwrap(), rank.table.init().unwrap());
    let count = rma.devices().unwrap();
    assert_eq!(Ok(count), net.devices());
    for device in 0..count {
        let wanted = Properties {
            net_device_type: Some(DEVICE_GIN_PROXY),
            ..net.properties(device).unwrap()
        };
        assert_eq!(rma.properties(device), Ok(wanted));
    }
    assert_refused(
        rma.properties(count),
        INVALID_ARGUMENT,
        "there is no device",
    );
    assert_refused(rma.listen(-1), INVALID_ARGUMENT, "there is no device");
    net.finalize().unwrap();
    rma.finalize().unwrap();
}

fn fused_devices_are_not_counted() {
    Job::ALONE.on(Adapters::DmaBuf).run(|rank| {
        let (net, rma) = (rank.plugin.init().unwrap(), rank.table.init().unwrap());
        net.make_v_device(&[0, 1]).unwrap();
        assert_eq!((net.devices(), rma.devices()), (Ok(3), Ok(2)));
        net.finalize().unwrap();
        rma.finalize().unwrap();
    });
}

fn it_declines_beside_another_network() {
    Job::ALONE.run(|rank| assert_declines(rank, "Braid is not the network"));
}

fn it_declines_on_hip() {
    Job::ALONE.on(Adapters::PeerMemory).run(|rank| {
        testkit::mock::Gpu::hip();
        it_declines(rank, "take CUDA");
    });
}

fn it_declines(rank: &Rank, reason: &str) {
    let net = rank.plugin.init().unwrap();
    assert_declines(rank, reason);
    net.finalize().unwrap();
}

/// NCCL does not finalize what has failed, and a job with no one-sided calls wants no warning.
fn assert_declines(rank: &Rank, reason: &str) {
    let before = Log::of_this_process().warnings();
    assert_eq!(
        rank.table.init().err().and_then(|it| it.code()),
        Some(INVALID_USAGE)
    );
    assert!(logged(&[reason]));
    assert_eq!(Log::of_this_process().warnings(), before);
}
