//! When shared memory is chosen, how it copies, and what it leaves behind.

use std::os::unix::net::UnixListener;
use std::path::Path;
use std::{env, fs};

use testkit::{KIB, MIB};

use crate::case::Case;
use crate::endpoint::Loopback;
use crate::process::set_variable;
use crate::rank::{Rank, logged};
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let plain = |target| target == Target::Shm;
    let with_rdma = |target| target == Target::VerbsMock;
    vec![
        Case::pair(nccls_switch_turns_it_off).only_on(plain),
        Case::pair(naming_it_overrides_nccls_switch).only_on(plain),
        Case::pair(one_end_can_rule_it_out).only_on(plain),
        Case::alone(a_dead_processs_socket_is_swept_and_ours_removed).only_on(plain),
        Case::alone(an_unusable_directory_is_named).only_on(plain),
        Case::pair(one_copy_is_made_where_the_kernel_permits)
            .on([Target::ShmWorkers, Target::ShmApart]),
        Case::pair(a_buffer_that_the_kernel_will_not_read_takes_the_ring)
            .with("BRAID_TRANSPORTS", "shm")
            .on([Target::Shm, Target::ShmWorkers]),
        Case::pair(it_goes_before_rdma_for_host_memory).only_on(with_rdma),
        Case::pair(it_does_not_displace_gpu_direct).only_on(with_rdma),
    ]
}

fn carry_over(rank: &Rank, transport: &'static str) {
    rank.expect_transport(transport);
    rank.carry(MIB);
}

fn nccls_switch_turns_it_off(rank: &Rank) {
    set_variable("NCCL_SHM_DISABLE", Some("1"));
    carry_over(rank, "tcp");
}

fn naming_it_overrides_nccls_switch(rank: &Rank) {
    set_variable("NCCL_SHM_DISABLE", Some("1"));
    set_variable("BRAID_TRANSPORTS", Some("shm"));
    carry_over(rank, "shm");
}

fn one_end_can_rule_it_out(rank: &Rank) {
    set_variable("BRAID_TRANSPORTS", Some("tcp").filter(|_| rank.receives));
    carry_over(rank, "tcp");
    assert_eq!(logged("shared memory"), []);
}

fn a_dead_processs_socket_is_swept_and_ours_removed(rank: &Rank) {
    let dir = tempfile::tempdir_in("/tmp").unwrap();
    let (dead, foreign) = ("braid-0123456789abcdef", "another-programs");
    for name in [dead, foreign] {
        drop(UnixListener::bind(dir.path().join(name)).unwrap());
    }
    set_variable("BRAID_LOCAL_DIR", dir.path().to_str());
    let net = rank.load().init().unwrap();
    net.listen(0).unwrap().0.close().unwrap();
    let names = names_in(dir.path());
    assert!(
        names.len() == 2 && names[0] == foreign && names[1] != dead,
        "{names:?}"
    );
    net.finalize().unwrap();
    assert_eq!(names_in(dir.path()), [foreign]);
}

fn an_unusable_directory_is_named(rank: &Rank) {
    let missing = env::temp_dir().join("braid-has-no-such-directory");
    set_variable("BRAID_LOCAL_DIR", missing.to_str());
    Loopback::new(rank.net(), KIB).finish(KIB, 1);
    assert_eq!(logged("cannot listen in BRAID_LOCAL_DIR").len(), 1);
}

fn one_copy_is_made_where_the_kernel_permits(rank: &Rank) {
    carry_over(rank, "shm");
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    let siblings_may_read = scope.is_err() || scope.is_ok_and(|scope| scope.trim() == "0");
    let is_single = !logged("single copy").is_empty();
    match rank.target {
        Target::ShmApart => assert!(!is_single),
        _ => assert!(is_single || rank.receives || !siblings_may_read),
    }
}

/// The processor reads a write-only page, but `process_vm_readv` refuses it as it does a device's.
fn a_buffer_that_the_kernel_will_not_read_takes_the_ring(rank: &Rank) {
    const MESSAGES: usize = 50;
    rank.link(
        MIB,
        |sender| {
            // SAFETY: the buffer is a mapping of its own.
            let code =
                unsafe { libc::mprotect(sender.buffer.as_ptr().cast(), MIB, libc::PROT_WRITE) };
            assert_eq!(code, 0);
            (0..MESSAGES).for_each(|seed| sender.send(MIB, seed));
        },
        |receiver| (0..MESSAGES).for_each(|seed| receiver.receive(MIB, seed)),
    );
    assert_eq!(logged("cannot be read").len(), logged("single copy").len());
}

fn it_goes_before_rdma_for_host_memory(rank: &Rank) {
    set_variable("NCCL_SHM_DISABLE", None);
    set_variable("BRAID_GPU_DIRECT", Some("off"));
    carry_over(rank, "shm");
}

fn it_does_not_displace_gpu_direct(rank: &Rank) {
    set_variable("NCCL_SHM_DISABLE", None);
    let choice = if rank.receives { "on" } else { "off" };
    set_variable("BRAID_GPU_DIRECT", Some(choice));
    carry_over(rank, "verbs");
}

fn names_in(dir: &Path) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap();
    let mut names: Vec<_> = entries
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}
