//! The variables that turn cuda-ipc and shm on and off.

use testkit::memory::Kind::{self, Host, Managed, Vmm};
use testkit::{Case, MIB, Settings, case, cases, eventually};

use crate::link::{Message, over};
use crate::machine::{Layout, Machine};

const NO_P2P: (&str, &str) = ("NCCL_P2P_DISABLE", "1");
const NO_SHM: (&str, &str) = ("NCCL_SHM_DISABLE", "1");
const TCP_AND_IPC: (&str, &str) = ("BRAID_TRANSPORTS", "tcp,cuda-ipc");

pub fn cases() -> Vec<Case> {
    let both: [(&str, Settings, &str); 6] = [
        ("p2p_disable", &[NO_P2P], "shm"),
        (
            "p2p_disable_with_cuda_ipc_named",
            &[NO_P2P, ("BRAID_TRANSPORTS", "shm,cuda-ipc")],
            "cuda-ipc",
        ),
        ("shm_disable", &[NO_SHM], "cuda-ipc"),
        ("both_disabled", &[NO_P2P, NO_SHM], "tcp"),
        ("shm_left_out", &[TCP_AND_IPC], "cuda-ipc"),
        (
            "cuda_ipc_left_out",
            &[("BRAID_TRANSPORTS", "tcp,shm")],
            "shm",
        ),
    ];
    let mut all = cases![
        either_end_can_turn_cuda_ipc_off,
        with_nothing_else_allowed_it_is_an_error
    ];
    for (name, settings, transport) in both {
        let name = format!("{name}_gives_{}", transport.replace('-', "_"));
        let run = move || assert_carried(&Machine::new(Layout::Apart, settings), transport);
        all.push(case(name, run));
    }
    for (how, setting) in [("disabled", NO_SHM), ("left_out", TCP_AND_IPC)] {
        let name = |what| format!("with_shm_{how}_{what}");
        let managed = move || assert_migrates_to_tcp(&[setting], &[], Managed, "managed");
        all.push(case(name("unexportable_memory_migrates_to_tcp"), managed));
        let other_gpu = &[("MOCK_CUDA_DEVICES", "1")];
        let unseen = move || assert_migrates_to_tcp(&[setting], other_gpu, Vmm, "cannot see");
        all.push(case(name("an_unseen_gpu_migrates_to_tcp"), unseen));
        all.push(case(
            name("and_no_gpu_pointers_links_are_on_tcp"),
            move || {
                let settings = [setting, ("BRAID_GPU_DIRECT", "off")];
                let (_machine, link) = Machine::linked_with(Layout::Apart, &settings);
                let [source, target] = link.buffers([Host, Host]);
                Message::of(MIB).carry(&source, &target);
                assert_eq!(link.close(), over("tcp", MIB));
            },
        ));
    }
    all
}

fn assert_carried(machine: &Machine, transport: &str) {
    let link = machine.link();
    let [source, target] = link.buffers([Vmm, Vmm]);
    let sum = [MIB, 8].map(|len| Message::of(len).carry(&source, &target));
    assert_eq!(link.close(), over(transport, sum.iter().sum()));
    assert_eq!(
        machine.calls("cuda_export").is_empty(),
        transport != "cuda-ipc"
    );
    machine.assert_no_warnings();
}

fn either_end_can_turn_cuda_ipc_off() {
    assert_carried(&Machine::of_two(&[NO_P2P], &[]), "shm");
    assert_carried(&Machine::of_two(&[], &[NO_P2P]), "shm");
}

fn assert_migrates_to_tcp(both: Settings, receiver: Settings, kind: Kind, cause: &str) {
    let machine = Machine::of_two(both, &[both, receiver].concat());
    let link = machine.link();
    let [source, target] = link.buffers([kind, Vmm]);
    let mut sum = Message::of(MIB).carry(&source, &target);
    eventually("TCP", || !machine.sender_logged("now over tcp").is_empty());
    sum += Message::of(2 * MIB).carry(&source, &target);
    // The first message may have been staged while the link was moving.
    for counts in link.close_after_migration() {
        assert!(
            counts["tcp"] >= 2 * MIB && !counts.contains_key("cuda-ipc"),
            "{counts:?}"
        );
        assert_eq!(counts.values().sum::<usize>(), sum);
    }
    let warnings = machine.sender_warnings();
    let explains = |line: &String| line.contains("cuda-ipc cannot be used") && line.contains(cause);
    assert!(warnings.iter().any(explains), "{warnings:#?}");
}

fn with_nothing_else_allowed_it_is_an_error() {
    let (machine, link) = Machine::linked_with(Layout::Apart, &[("BRAID_TRANSPORTS", "cuda-ipc")]);
    let [source, target] = link.buffers([Managed, Vmm]);
    let requests = [target.post(0..MIB, false), source.post(0..MIB, false)];
    assert!(requests.iter().all(|request| request.wait().is_err()));
    let warnings = machine.sender_warnings().concat();
    assert!(
        warnings.contains("BRAID_TRANSPORTS") && warnings.contains("managed"),
        "{warnings}"
    );
}
