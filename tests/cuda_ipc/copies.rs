//! Which way the bytes go for each pairing of memory, and how they land.

use std::collections::BTreeSet;

use testkit::memory::Kind::{self, Host, Managed, Owned, Vmm};
use testkit::memory::Span;
use testkit::mock::Call;
use testkit::rank::{Order, TABLE_VERSION};
use testkit::{ByteCounts, Case, MIB, case, cases, eventually};

use crate::link::{Message, ROOM, carry_assorted, fresh_pattern, over};
use crate::machine::{Layout, Machine};

const LINE: usize = 128;
const WORD: usize = 8;

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        queued_messages_share_a_launch,
        more_messages_than_a_launch_takes_all_arrive,
        one_link_carries_every_pairing_at_once,
        gpus_are_matched_by_identity_and_not_by_number,
        part_of_an_allocation_can_be_registered,
        one_link_can_fill_buffers_on_two_gpus,
        within_a_process_and_a_gpu_nothing_needs_exporting,
        an_old_table_has_every_receive_treated_as_polled,
    ];
    for layout in [Layout::Apart, Layout::Together] {
        let name = |kinds: [Kind; 2], what| {
            format!("{:?}_to_{:?}_{layout:?}_{what}", kinds[0], kinds[1]).to_lowercase()
        };
        for kinds in [
            [Vmm, Vmm],
            [Vmm, Owned],
            [Owned, Vmm],
            [Owned, Owned],
            [Vmm, Managed],
        ] {
            for (what, devices) in [("on_one_gpu", [1, 1]), ("between_gpus", [1, 2])] {
                let run = move || assert_direct(layout, kinds, devices);
                all.push(case(name(kinds, what), run));
            }
        }
        for kinds in [[Host, Host], [Host, Vmm], [Vmm, Host], [Owned, Host]] {
            let run = move || assert_over_shm(layout, kinds);
            all.push(case(name(kinds, "goes_over_shm"), run));
        }
    }
    all
}

fn assert_direct(layout: Layout, kinds: [Kind; 2], devices: [i32; 2]) {
    let (machine, link) = Machine::linked_with(layout, &[]);
    let [source, target] = link.buffers_on(kinds, devices);
    let mut sum = Message::of(MIB).carry(&source, &target);

    // Opened by a legacy handle, the sender's memory belongs to the plugin's own context.
    let source_has_owner = kinds[0] == Owned && layout == Layout::Together;
    let by_kernel = devices[0] == devices[1] || source_has_owner || kinds[1] != Vmm;
    let copies = machine.copies_into(target.span);
    let movers: BTreeSet<_> = copies.iter().map(|copy| copy.text("by")).collect();
    assert_eq!(movers, [if by_kernel { "batch" } else { "engine" }].into());
    let steps = machine.calls("cuda_copy");
    let moved: u64 = steps.iter().map(|copy| copy.number("length")).sum();
    assert!(moved < 2 * MIB as u64, "the bytes were copied twice");

    let polled = Message {
        polled: true,
        ..Message::of(MIB + 4 * LINE)
    };
    sum += polled.carry(&source, &target);
    let steps = &machine.copies_into(target.span)[copies.len()..];
    assert_flags_land_last(steps, target.span.part(0..polled.len));

    sum += carry_assorted(&source, &target);
    assert_eq!(link.close(), over("cuda-ipc", sum));
    let method = match (layout, kinds[0]) {
        (Layout::Together, _) => "direct pointer",
        (_, Owned) => "legacy IPC",
        _ => "VMM export",
    };
    let lines = machine.sender_logged("sending GPU buffers to ");
    let ending = format!(" over cuda-ipc ({method})");
    assert!(
        matches!(&*lines, [line] if line.ends_with(&ending)),
        "{lines:?}"
    );
    machine.assert_no_warnings();
}

/// Within a step the driver keeps no order, so a line's last word needs a later one than the rest.
fn assert_flags_land_last(steps: &[Call], span: Span) {
    let mut step_of_word = vec![None; span.len / WORD];
    for (index, step) in steps.iter().enumerate() {
        let [to, length, width, pitch] =
            ["to", "length", "width", "pitch"].map(|key| step.number(key) as usize);
        assert_eq!((to | length | width) % WORD, 0, "{step:?} tears a word");
        for done in (0..length).step_by(WORD) {
            let at = to - span.address + done / width * pitch + done % width;
            assert_eq!(step_of_word[at / WORD].replace(index), None);
        }
    }
    assert!(!step_of_word.contains(&None));
    for [data @ .., flag] in step_of_word.as_chunks::<{ LINE / WORD }>().0 {
        assert!(data.iter().all(|word| word < flag), "a flag may come first");
    }
}

fn assert_over_shm(layout: Layout, kinds: [Kind; 2]) {
    let (machine, link) = Machine::linked_with(layout, &[]);
    let [source, target] = link.buffers(kinds);
    let sum = carry_assorted(&source, &target);
    assert_eq!(link.close(), over("shm", sum));
    machine.assert_no_warnings();

    let contexts = machine.calls("cuda_create_context");
    let ranks = [machine.sender(), machine.receiver()];
    let with_gpu_memory = ranks.iter().zip(kinds).filter(|(_, kind)| *kind != Host);
    assert_eq!(
        Vec::from_iter(contexts.iter().map(|call| call.pid)),
        Vec::from_iter(with_gpu_memory.map(|(rank, _)| rank.pid())),
        "the processes that were given a context"
    );
}

/// Queues messages behind a copy that is held. Returns the most that one launch then took.
fn carry_queued(machine: &Machine, count: usize, polled: bool) -> u64 {
    const STRIDE: usize = 8192;
    let link = machine.link();
    let [source, target] = link.buffers([Vmm, Vmm]);
    let mut sum = Message::of(8).carry(&source, &target);
    let messages = (0..count).map(|i| (i * STRIDE..i * STRIDE + 100 + 37 * i, fresh_pattern()));
    let messages: Vec<_> = messages.collect();

    machine.receiver().tell(Order::HoldCopies);
    let mut requests = Vec::new();
    for (range, pattern) in messages.iter().cloned() {
        source.write(range.clone(), pattern);
        requests.push([
            target.post(range.clone(), polled),
            source.post(range, false),
        ]);
    }
    eventually("a copy", || machine.receiver().ask(Order::IsCopying));
    machine.receiver().tell(Order::ReleaseCopies(20));
    for ((range, pattern), requests) in messages.into_iter().zip(requests) {
        assert_eq!(requests.map(|it| it.wait()), [Ok(range.len()); 2]);
        sum += range.len();
        target.assert_holds(range, pattern);
    }
    assert_eq!(link.close(), over("cuda-ipc", sum));
    let launches = machine.calls("cuda_batch").into_iter();
    launches.map(|it| it.number("entries")).max().unwrap()
}

fn queued_messages_share_a_launch() {
    for polled in [false, true] {
        let machine = Machine::new(Layout::Apart, &[]);
        // How many have come when the worker looks is up to the scheduler.
        eventually("a full launch", || carry_queued(&machine, 16, polled) >= 8);
    }
}

fn more_messages_than_a_launch_takes_all_arrive() {
    for polled in [false, true] {
        carry_queued(&Machine::new(Layout::Apart, &[]), 150, polled);
    }
}

fn one_link_carries_every_pairing_at_once() {
    const LEN: usize = 300_000;
    let (_machine, link) = Machine::linked();
    let kinds = [Host, Vmm, Owned];
    let targets = kinds.map(|kind| link.receiver.buffer(kind, 0, 3 * LEN));
    let sources = kinds.map(|kind| link.sender.buffer(kind, 0, 3 * LEN));
    let mut pending = Vec::new();
    for (i, j) in (0..3).flat_map(|i| (0..3).map(move |j| (i, j))) {
        let [from, to] = [j, i].map(|slot| slot * LEN..(slot + 1) * LEN);
        let pattern = fresh_pattern();
        sources[i].write(from.clone(), pattern);
        let receive = targets[j].post(to.clone(), (i + j) % 2 == 1);
        pending.push(([receive, sources[i].post(from, false)], j, to, pattern));
    }
    for (requests, j, to, pattern) in pending {
        assert_eq!(requests.map(|it| it.wait()), [Ok(LEN); 2]);
        targets[j].assert_holds(to, pattern);
    }
    let expected = [("cuda-ipc".into(), 4 * LEN), ("shm".into(), 5 * LEN)];
    assert_eq!(link.close(), ByteCounts::from(expected));
}

fn gpus_are_matched_by_identity_and_not_by_number() {
    for (device, mover) in [(0, "engine"), (1, "batch")] {
        let visible = "MOCK_CUDA_DEVICES";
        let machine = Machine::of_two(&[(visible, "3")], &[(visible, "2,3")]);
        let link = machine.link();
        let [source, target] = link.buffers_on([Vmm, Vmm], [0, device]);
        Message::of(4096).carry(&source, &target);
        assert_eq!(machine.copies_into(target.span)[0].text("by"), mover);
        assert_eq!(link.close(), over("cuda-ipc", 4096));
    }
}

fn part_of_an_allocation_can_be_registered() {
    for layout in [Layout::Apart, Layout::Together] {
        let machine = Machine::new(layout, &[]);
        let (link, mut sum) = (machine.link(), 0);
        let target = link.receiver.buffer(Vmm, 0, MIB);
        // The last lies in the second of two allocations, and ends with it.
        for kind in [Vmm, Owned, Kind::Joined] {
            let whole = machine.sender().allocate(kind, 0, 4 * MIB);
            let source = link.sender.register(whole.part(4 * MIB - 70_003..4 * MIB));
            sum += Message {
                from: 3,
                ..Message::of(70_000)
            }
            .carry(&source, &target);
        }
        assert_eq!(link.close(), over("cuda-ipc", sum));
    }
}

fn an_old_table_has_every_receive_treated_as_polled() {
    let (machine, link) = Machine::linked_with(Layout::Apart, &[(TABLE_VERSION, "8")]);
    let [source, target] = link.buffers([Vmm, Vmm]);
    let len = Message::of(MIB).carry(&source, &target);
    assert_flags_land_last(&machine.copies_into(target.span), target.span.part(0..len));
    assert_eq!(link.close(), over("cuda-ipc", len));
    // This table has no `finalize`, so the plugin rightly keeps its threads and sockets.
    machine.sender().kill();
    machine.receiver().kill();
}

fn one_link_can_fill_buffers_on_two_gpus() {
    let (_machine, link) = Machine::linked();
    let [source, first] = link.buffers([Vmm, Vmm]);
    let second = link.receiver.buffer(Owned, 1, ROOM);
    let sum = carry_assorted(&source, &second) + carry_assorted(&source, &first);
    assert_eq!(link.close().values().sum::<usize>(), sum);
}

fn within_a_process_and_a_gpu_nothing_needs_exporting() {
    for kind in [Kind::Joined, Kind::Unexportable] {
        let (_machine, link) = Machine::linked_with(Layout::Together, &[]);
        let [source, target] = link.buffers([kind, kind]);
        let sum = carry_assorted(&source, &target);
        assert_eq!(link.close(), over("cuda-ipc", sum));
    }
}
