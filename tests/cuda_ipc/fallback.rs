//! Memory that cannot be exported or mapped is staged, and the log says why, once.

use testkit::memory::Kind::{self, Joined, Managed, Owned, Unexportable, Vmm};
use testkit::rank::{Order, Rank};
use testkit::{ByteCounts, Case, MIB, case, cases, eventually};

use crate::link::{Link, Message, carry_assorted, over};
use crate::machine::{Layout, Machine};

const OUT_OF_MEMORY: i32 = 2;

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        managed_memory,
        a_range_over_several_allocations =>
            assert_staged(&Machine::new(Layout::Apart, &[]), Joined, [0, 0], "several allocations"),
        memory_with_no_handle_type,
        a_gpu_that_the_receiver_cannot_see,
        gpus_with_no_peer_access,
        one_staged_buffer_leaves_the_others_direct,
        each_peer_gets_its_own_warning,
        a_mapping_that_is_overdue,
    ];
    let at_sender = [
        (Vmm, "cuMemRetainAllocationHandle"),
        (Vmm, "cuMemExportToShareableHandle"),
        (Owned, "cuMemGetAddressRange_v2"),
        (Owned, "cuIpcGetMemHandle"),
    ];
    let at_receiver = [
        (Vmm, "cuMemAlloc_v2"),
        (Vmm, "cuModuleLoadData"),
        (Vmm, "cuMemAddressReserve"),
        (Vmm, "cuMemImportFromShareableHandle"),
        (Vmm, "cuMemMap"),
        (Vmm, "cuMemSetAccess"),
        (Owned, "cuIpcOpenMemHandle_v2"),
    ];
    type Side = fn(&Machine) -> &std::rc::Rc<Rank>;
    let sides: [(Side, &[_]); 2] = [
        (Machine::sender, &at_sender),
        (Machine::receiver, &at_receiver),
    ];
    for (side, calls) in sides {
        for &(kind, call) in calls {
            all.push(case(format!("a_failure_of_{call}"), move || {
                let machine = Machine::new(Layout::Apart, &[]);
                side(&machine).tell(Order::Fail(call.into(), OUT_OF_MEMORY));
                assert_staged(&machine, kind, [0, 0], "OUT_OF_MEMORY");
            }));
        }
    }
    all
}

/// On two links, so that a warning for each link or buffer would show.
fn assert_staged(machine: &Machine, kind: Kind, devices: [i32; 2], cause: &str) {
    for is_first in [true, false] {
        let link = machine.link();
        let [source, target] = link.buffers_on([kind, Vmm], devices);
        let sum = match is_first {
            true => carry_assorted(&source, &target),
            false => Message::of(MIB).carry(&source, &target),
        };
        assert_eq!(link.close(), over("shm", sum));
    }
    assert_warned(machine, 1, cause);
    assert_eq!(machine.sender_logged("over cuda-ipc ("), [""; 0]);
    eventually("no mapping", || machine.receiver().census().imports == 0);
}

#[track_caller]
fn assert_warned(machine: &Machine, times: usize, cause: &str) {
    let warnings = machine.sender_warnings();
    // The advice is not NCCL's own switch, which would turn off NVLink too.
    let parts = ["cuda-ipc cannot be used", cause, "tcp,shm silences this"];
    let explains = |line: &String| parts.iter().all(|part| line.contains(part));
    assert!(
        warnings.len() == times && warnings.iter().all(explains),
        "{warnings:#?}"
    );
}

fn managed_memory() {
    for layout in [Layout::Apart, Layout::Together] {
        assert_staged(&Machine::new(layout, &[]), Managed, [0, 0], "managed");
    }
}

fn memory_with_no_handle_type() {
    let (machine, link) = Machine::linked();
    let target = link.receiver.buffer(Vmm, 0, 2 * MIB);
    for _ in 0..2 {
        Message::of(MIB).carry(&link.sender.buffer(Unexportable, 0, 2 * MIB), &target);
    }
    assert_eq!(link.close(), over("shm", 2 * MIB));
    assert_warned(&machine, 1, "handle type");
}

fn a_gpu_that_the_receiver_cannot_see() {
    for kind in [Vmm, Owned] {
        let visible = "MOCK_CUDA_DEVICES";
        let machine = Machine::of_two(&[(visible, "0")], &[(visible, "1")]);
        assert_staged(&machine, kind, [0, 0], "cannot see");
    }
}

fn gpus_with_no_peer_access() {
    for (layout, kind) in [(Layout::Apart, Vmm), (Layout::Together, Owned)] {
        let machine = Machine::new(layout, &[("MOCK_CUDA_PEER_ACCESS", "0")]);
        assert_staged(&machine, kind, [0, 1], "peer access");
    }
}

fn one_staged_buffer_leaves_the_others_direct() {
    let (_machine, link) = Machine::linked();
    let [managed, target] = link.buffers([Managed, Vmm]);
    let mapped = link.sender.buffer(Vmm, 0, MIB);
    for source in [&managed, &mapped, &managed, &mapped, &mapped] {
        Message::of(MIB).carry(source, &target);
    }
    let expected = [("cuda-ipc".into(), 3 * MIB), ("shm".into(), 2 * MIB)];
    assert_eq!(link.close(), ByteCounts::from(expected));
}

fn a_mapping_that_is_overdue() {
    let (machine, link) = Machine::linked();
    let [source, target] = link.buffers([Vmm, Vmm]);
    Message::of(MIB).carry(&source, &target);
    let receive = target.post(0..MIB, false).posted();
    machine.receiver().stop();
    let send = link.sender.buffer(Vmm, 0, MIB).post(0..MIB, false);
    let is_explained = |line: &String| line.contains("has not mapped them");
    eventually("a warning", || {
        machine.sender_warnings().iter().any(is_explained)
    });
    machine.receiver().signal(libc::SIGCONT);
    assert_eq!([send.wait(), receive.wait()], [Ok(MIB); 2]);
}

fn each_peer_gets_its_own_warning() {
    let machine = Machine::new(Layout::Apart, &[]);
    let third = machine.add_rank();
    for link in [machine.link(), Link::new(machine.sender(), &third)] {
        let [source, target] = link.buffers([Managed, Vmm]);
        Message::of(MIB).carry(&source, &target);
    }
    eventually("two warnings", || machine.sender_warnings().len() > 1);
    assert_warned(&machine, 2, "managed");
}
