//! When GPU buffers go from device to device, and what becomes of the mappings.

use nccl_plugin_host::{Buffer, Comm, Memory, Region, Request, abi};
use testkit::mock::Gpu;
use testkit::{KIB, MIB, allocations, until};

use crate::case::Case;
use crate::endpoint::{BLANK, allocate, expect_blank, expect_pattern, slot, use_memory};
use crate::gpu::{Driver, Setting, bytes_over};
use crate::rank::{Rank, logged};
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    let switches = [
        Case::pair(nccls_switch_turns_it_off)
            .with("NCCL_P2P_DISABLE", "1")
            .needs_no_cuda_ipc_proof(),
        Case::pair(carries_over_cuda_ipc)
            .named("naming_it_overrides_nccls_switch")
            .with("NCCL_P2P_DISABLE", "1")
            .with("BRAID_TRANSPORTS", "shm,cuda-ipc"),
        Case::pair(carries_over_cuda_ipc)
            .named("the_switch_for_shared_memory_leaves_it_on")
            .with("NCCL_SHM_DISABLE", "1"),
    ];
    let anywhere = [
        Case::pair(all_four_pairings_share_one_group)
            .every_version()
            .needs_no_cuda_ipc_proof(),
        Case::pair(polled_receives_arrive_and_nothing_else_is_written),
        Case::pair(a_region_may_lie_anywhere_in_its_allocation),
        Case::pair(new_memory_is_mapped_anew_and_the_old_let_go),
        Case::pair(data_calls_do_not_allocate),
    ];
    let contained = Case::pair(legacy_memory_arrives_from_another_container)
        .needs_no_cuda_ipc_proof()
        .only_on(|target| target.gpu() == Some(Setting::Apart));
    let switches = switches.map(|case| case.only_on(|target| target.gpu() == Some(Setting::Vmm)));
    let anywhere = anywhere.map(|case| case.only_on(Target::is_cuda_ipc));
    let cases = anywhere.into_iter().chain(switches);
    cases.chain([contained]).collect()
}

fn nccls_switch_turns_it_off(rank: &Rank) {
    rank.carry(MIB);
    assert_eq!(counts(), [MIB, 0]);
    assert_eq!(logged("cuda-ipc"), []);
}

fn carries_over_cuda_ipc(rank: &Rank) {
    rank.carry(MIB);
    assert_eq!(counts(), [0, MIB]);
}

/// Whether a legacy handle opens there is up to the driver. If not, the sender must say so.
fn legacy_memory_arrives_from_another_container(rank: &Rank) {
    use_memory(Memory::GpuLegacy);
    rank.carry(MIB);
    let [staged, mapped] = counts();
    assert_eq!(staged + mapped, MIB);
    let is_explained = !logged("staged through host memory").is_empty();
    assert!(rank.receives || is_explained == (staged > 0));
}

/// The bytes of this rank's one link over shm, and over cuda-ipc.
fn counts() -> [usize; 2] {
    let lines = logged("closed the link ");
    assert_eq!(lines.len(), 1);
    ["shm", "cuda-ipc"].map(|transport| bytes_over(transport, &lines[0].text))
}

/// Message 0 goes from GPU to GPU, 1 from host to GPU, 2 from GPU to host, and 3 stays off both.
fn all_four_pairings_share_one_group(rank: &Rank) {
    const LENS: [usize; 4] = [1, 5 * KIB, 100 * KIB + 3, MIB];
    let range = |index, len| slot(index, MIB, len);
    let host = Buffer::new(4 * MIB);
    rank.link(
        4 * MIB,
        |sender| {
            let region = sender.comm.register(&host).unwrap();
            for len in LENS {
                let post = |index: usize| {
                    let sources = [(&sender.buffer, &sender.region), (&host, &region)];
                    let (buffer, region) = sources[index % 2];
                    buffer.fill_pattern(range(index, len), (len + index) as u64);
                    sender.post(region.slice(range(index, len)).tagged(index as i32))
                };
                for request in [2, 0, 3, 1].map(post) {
                    assert_eq!(sender.wait(request), [len]);
                }
            }
            sender.comm.dereg_mr(region).unwrap();
        },
        |receiver| {
            let region = receiver.comm.register(&host).unwrap();
            let targets = [(&receiver.buffer, &receiver.region), (&host, &region)];
            for len in LENS {
                let target = |index: usize| targets[index / 2].1.slice(range(index, MIB));
                let group = [0, 1, 2, 3].map(|index| target(index).tagged(index as i32));
                assert_eq!(receiver.wait(receiver.post(&group)), [len; 4]);
                for index in 0..4 {
                    expect_pattern(targets[index / 2].0, range(index, len), len + index);
                }
            }
            receiver.comm.dereg_mr(region).unwrap();
        },
    );
    let each: usize = LENS.iter().sum();
    assert_eq!(counts(), [3 * each, each]);
    let announcements = logged("sending GPU buffers").len();
    assert_eq!(announcements, usize::from(!rank.receives));
}

/// They take the ordered copy, which works in lines and words.
fn polled_receives_arrive_and_nothing_else_is_written(rank: &Rank) {
    const ROOM: usize = MIB;
    let whole = [(0, 8), (0, 128), (128, 64 * KIB), (4096, 614_400)];
    let ragged = [(8, 120), (16, 136), (0, 1), (3, 127), (5, 300_001)];
    let messages = || whole.into_iter().chain(ragged).enumerate();
    rank.link(
        ROOM,
        |sender| messages().for_each(|(index, (_, len))| sender.send(len, index)),
        |receiver| {
            for (index, (start, len)) in messages() {
                receiver.buffer.fill(0..ROOM, BLANK);
                let target = receiver.region.slice(start..ROOM);
                let request = until("irecv", || receiver.comm.irecv_optional(target).unwrap());
                assert_eq!(receiver.wait(request), [len]);
                receiver.expect(start..start + len, index);
                expect_blank(&receiver.buffer, 0..start);
                expect_blank(&receiver.buffer, start + len..ROOM);
            }
        },
    );
}

/// A driver exports whole allocations only, and a framework's tensors lie inside large ones.
fn a_region_may_lie_anywhere_in_its_allocation(rank: &Rank) {
    const ROOM: usize = 6 * MIB;
    let parts = [(1, 1), (2 * MIB - 1, 2), (3 * MIB + 5, MIB), (ROOM - 3, 3)];
    let register = |comm: &Comm, buffer: &Buffer, start, len| -> Region {
        // SAFETY: the range is inside the buffer, which outlives the registration.
        unsafe { comm.reg_mr(buffer.as_ptr().wrapping_add(start), len, abi::PTR_CUDA) }.unwrap()
    };
    rank.link(
        KIB,
        |sender| {
            let source = allocate(ROOM);
            for (start, len) in parts {
                source.fill_pattern(start..start + len, start as u64);
                let region = register(&sender.comm, &source, start, len);
                assert_eq!(sender.wait(sender.post(region.all())), [len]);
                sender.comm.dereg_mr(region).unwrap();
            }
        },
        |receiver| {
            let target = allocate(ROOM);
            for (seed, len) in parts {
                let start = ROOM - seed - len;
                let region = register(&receiver.comm, &target, start, len);
                assert_eq!(receiver.wait(receiver.post(&[region.all()])), [len]);
                expect_pattern(&target, start..start + len, seed);
                receiver.comm.dereg_mr(region).unwrap();
            }
        },
    );
}

/// A driver tends to hand out the same address again, where a stale mapping has the old bytes.
fn new_memory_is_mapped_anew_and_the_old_let_go(rank: &Rank) {
    const ROUNDS: usize = 6;
    rank.link(
        MIB,
        |sender| {
            for round in 0..ROUNDS {
                let buffer = allocate(MIB);
                let region = sender.comm.register(&buffer).unwrap();
                buffer.fill_pattern(0..MIB, round as u64);
                assert_eq!(sender.wait(sender.post(region.all())), [MIB]);
                sender.comm.dereg_mr(region).unwrap();
            }
            sender.send(MIB, ROUNDS);
        },
        |receiver| {
            (0..=ROUNDS).for_each(|round| receiver.receive(MIB, round));
            // Only the mock can count them. The one that stays is of the sender's first buffer.
            if let Target::CudaIpc(Driver::Mock, _) = rank.target {
                let gpu = Gpu::cuda();
                let is_last = || (gpu.census().imports == 1).then_some(());
                until("the old mappings to go", is_last);
            }
        },
    );
}

/// Filling and checking GPU memory allocate, so the calls are counted without them.
fn data_calls_do_not_allocate(rank: &Rank) {
    let lens = || (0..100).map(|index| MIB >> (index % 21));
    let after_warming_up = |comm: &Comm, post: &dyn Fn(usize) -> Request| {
        let carry = |len| {
            let mut request = post(len);
            let sizes = until("a message", || comm.test(&mut request).unwrap());
            assert_eq!(*sizes, [len]);
        };
        lens().for_each(carry);
        assert_eq!(allocations::during(|| lens().for_each(carry)), 0);
    };
    rank.link(
        MIB,
        |to| after_warming_up(&to.comm, &|len| to.post(to.region.slice(0..len))),
        |from| after_warming_up(&from.comm, &|_| from.post(&[from.region.all()])),
    );
}
