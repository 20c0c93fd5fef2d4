//! GPU memory over TCP, by way of pinned memory.

use std::time::Duration;

use testkit::mock::{Call, Gpu, Memory};
use testkit::rig::{RECEIVER, Rig, SENDER, traced};
use testkit::{Case, MIB, case};

use crate::flow::{Flow, Kind, SIZES};
use crate::gpu_memory::{gpu_descriptors, migrating_rig};
use crate::route::{self, HOME, TCP};

/// What each end's memory is; `None` is the host's. The driver's engine copies mapped memory, and
/// the plugin's kernel that which a context owns.
type Pairing = [Option<Memory>; 2];

const MAPPED: Option<Memory> = Some(Memory::Mapped);
const PAIRINGS: [(&str, Pairing); 6] = [
    ("host_to_host", [None, None]),
    ("host_to_gpu", [None, MAPPED]),
    ("gpu_to_host", [MAPPED, None]),
    ("gpu_to_gpu", [MAPPED, MAPPED]),
    ("owned_to_owned", [Some(Memory::Device); 2]),
    ("managed_to_managed", [Some(Memory::Managed); 2]),
];

pub fn cases() -> Vec<Case> {
    let mut all = Vec::new();
    for (protocol, polled) in [("simple", false), ("polled", true)] {
        for (name, pairing) in PAIRINGS {
            all.push(case(format!("{name}_{protocol}"), move || {
                assert_staged(pairing, polled)
            }));
        }
        for &(name, pairing) in &PAIRINGS[1..4] {
            let name = format!("{name}_{protocol}_goes_to_tcp_and_back_in_mid_message");
            all.push(case(name, move || assert_there_and_back(pairing, polled)));
        }
    }
    all
}

fn assert_staged(pairing: Pairing, polled: bool) {
    let rig = Rig::start(&traced([]), &[("BRAID_GPU_DIRECT", "on")]);
    let (gpu, link) = (Gpu::cuda(), rig.link());
    let [from, to] = pairing.map(|memory| Kind::of(&gpu, memory));
    let copies = || rig.fabric.calls("cuda_copy");
    let mut flow = Flow::new(&link, from, to);
    flow.polled = polled;
    flow.carry(&[3 * MIB]);
    if polled && pairing[1].is_some() {
        let lines = lines_with_flags_last(&copies(), flow.target.address(), 3 * MIB);
        assert_eq!(lines, 3 * MIB / LINE);
    }
    flow.carry(&SIZES.repeat(2));
    assert!(gpu.thread_is_undisturbed());
    assert_eq!(copies().is_empty(), matches!(pairing, [None, None]));
    drop(flow);
    assert_eq!(gpu_descriptors(), 0);
}

const LINE: usize = 128;
const WORD: usize = 8;

/// Counts the LL128 lines that these copies wrote, and checks that each got its last word in a
/// later step than the rest. Within a step the driver keeps no order.
fn lines_with_flags_last(copies: &[Call], start: *mut u8, len: usize) -> usize {
    let mut first_steps = vec![None; len / WORD];
    for (step, copy) in copies.iter().enumerate() {
        let [to, length, width, pitch] =
            ["to", "length", "width", "pitch"].map(|key| copy.number(key) as usize);
        let offset = to.wrapping_sub(start as usize);
        if offset < len {
            for byte in (0..length).step_by(WORD) {
                first_steps[(offset + byte / width * pitch + byte % width) / WORD]
                    .get_or_insert(step);
            }
        }
    }
    let lines = first_steps.chunks(LINE / WORD).enumerate();
    let flagged = lines.filter_map(|(line, words)| {
        let (flag, data) = words.split_last()?;
        let flag = (*flag)?;
        let is_last = data.iter().all(|word| word.is_some_and(|step| step < flag));
        assert!(is_last, "the flag of line {line} may land before its data");
        Some(())
    });
    flagged.count()
}

fn assert_there_and_back(pairing: Pairing, polled: bool) {
    const SIZE: usize = 16 * MIB;
    let (rig, gpu, link) = migrating_rig(&[]);
    let [from, to] = pairing.map(|memory| Kind::of(&gpu, memory));
    let mut flow = Flow::new(&link, from, to);
    flow.polled = polled;
    let copies = || rig.fabric.calls("cuda_copy");
    let writes = || rig.posts(SENDER).len() + rig.posts(RECEIVER).len();

    flow.stall_in_mid_message(&rig, SIZE);
    // So slow that the message cannot finish over TCP.
    gpu.delay_copies(Duration::from_millis(150));
    rig.fabric.take_down(RECEIVER);
    rig.fabric.take_down(SENDER);
    rig.fabric.mend(SENDER);
    flow.step_until("TCP", |_| route::current() == TCP && copies().len() > 4);
    assert_eq!(flow.unreceived(), 1);

    let before = writes();
    rig.fabric.bring_up(SENDER);
    rig.fabric.bring_up(RECEIVER);
    flow.step_until("RDMA", |_| route::current() != TCP);
    gpu.delay_copies(Duration::ZERO);
    flow.drain().unwrap();
    assert!(writes() > before + 2, "the message ended over TCP");
    if polled && pairing[1].is_some() {
        lines_with_flags_last(&copies(), flow.target.address(), SIZE);
    }
    flow.carry_over(HOME);
}
