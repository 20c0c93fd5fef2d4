//! Which transport, and which threads, carry the data.

use std::time::Duration;

use testkit::procfs::threads_named;
use testkit::{KIB, MIB};

use super::data::Stream;
use crate::case::Case;
use crate::process::set_variable;
use crate::rank::{Rank, logged};
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let braid_verbs = |target: Target| target.is_braid() && target.is_verbs();
    vec![
        Case::pair(the_log_counts_the_bytes_on_the_transport)
            .every_version()
            .only_on(Target::is_braid),
        Case::pair(large_messages_go_through_every_worker)
            .on([Target::TcpWorkers, Target::ShmApart]),
        Case::pair(|rank| link_mixed_hosts(rank, !rank.receives))
            .named("a_sender_without_rdma_is_served_over_tcp")
            .only_on(braid_verbs),
        Case::pair(|rank| link_mixed_hosts(rank, rank.receives))
            .named("a_receiver_without_rdma_is_served_over_tcp")
            .only_on(braid_verbs),
    ]
}

fn the_log_counts_the_bytes_on_the_transport(rank: &Rank) {
    let sizes = [0, 9, 5 * KIB, MIB];
    rank.link(
        MIB,
        |sender| sizes.iter().for_each(|&len| sender.send(len, len)),
        |receiver| sizes.iter().for_each(|&len| receiver.receive(len, len)),
    );
    let total: usize = sizes.iter().sum();
    let count = match rank.target.is_cuda_ipc() {
        true => format!(": 0 bytes over shm, {total} bytes over cuda-ipc"),
        false => format!(": {total} bytes over {}", rank.transport()),
    };
    let lines = logged("closed the link ");
    assert!(lines.len() == 1 && lines[0].text.contains(&count));
}

fn large_messages_go_through_every_worker(rank: &Rank) {
    let stream = Stream {
        count: 200,
        largest: 4 * MIB,
    };
    stream.carry(rank);
    let workers = threads_named("braid-tcp-");
    assert_eq!(workers.len(), 2);
    for worker in workers {
        // Copying a share of 200 MiB takes far longer than this, and starting up far less.
        let used = worker.cpu_time().unwrap();
        assert!(used > Duration::from_millis(1), "{}: {used:?}", worker.name);
    }
}

fn link_mixed_hosts(rank: &Rank, lacks_rdma: bool) {
    if lacks_rdma {
        set_variable("NCCL_IB_DISABLE", Some("1"));
    }
    rank.expect_transport("tcp");
    the_log_counts_the_bytes_on_the_transport(rank);
}
