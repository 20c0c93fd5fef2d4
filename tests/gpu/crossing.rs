//! GPU memory over TCP on loopback and over the in-memory libibverbs, with every byte checked.

use nccl_plugin_host::Region;
use nccl_plugin_host::abi::{PTR_CUDA, PTR_HOST};
use testkit::mock::Host;
use testkit::rig::{Link, NO_PATH_TIMEOUT, Rig, VERBS_ALONE, with_dmabuf};
use testkit::{Case, cases};

use crate::memory::{
    SIZE, device_memory, managed_memory, pinned_memory, read, register, start, virtual_memory,
    write,
};
use crate::watcher::{LINE_BYTES, Watcher, message};

pub fn cases() -> Vec<Case> {
    cases![
        device_memory_crosses_tcp => assert_crosses(start_on_tcp(), || device_memory(SIZE)),
        virtual_memory_crosses_tcp => assert_crosses(start_on_tcp(), virtual_memory),
        managed_memory_crosses_tcp => assert_crosses(start_on_tcp(), managed_memory),
        device_memory_crosses_tcp_while_a_kernel_waits =>
            assert_crosses_while_watched(start_on_tcp(), || device_memory(SIZE), false),
        virtual_memory_crosses_tcp_while_a_kernel_waits =>
            assert_crosses_while_watched(start_on_tcp(), virtual_memory, false),
        no_flag_is_seen_before_its_line_in_device_memory =>
            assert_crosses_while_watched(start_on_tcp(), || device_memory(SIZE), true),
        no_flag_is_seen_before_its_line_in_virtual_memory =>
            assert_crosses_while_watched(start_on_tcp(), virtual_memory, true),
        device_memory_crosses_verbs => assert_crosses(start_on_verbs(), || device_memory(SIZE)),
        virtual_memory_crosses_verbs => assert_crosses(start_on_verbs(), virtual_memory),
        the_mock_adapter_writes_device_memory_in_order_while_a_kernel_waits =>
            assert_crosses_while_watched(start_on_verbs(), || device_memory(SIZE), true),
        the_mock_adapter_writes_virtual_memory_in_order_while_a_kernel_waits =>
            assert_crosses_while_watched(start_on_verbs(), virtual_memory, true),
    ]
}

/// All of a context's streams then share one queue.
const ONE_QUEUE: (&str, &str) = ("CUDA_DEVICE_MAX_CONNECTIONS", "1");

type Allocate = fn() -> *mut u8;

struct End {
    base: *mut u8,
    region: Region,
}

fn start_on_tcp() -> Rig {
    let rig = start(&Host::default(), &[("BRAID_GPU_DIRECT", "on"), ONE_QUEUE]);
    assert_eq!(rig.devices()[0].ptr_support & PTR_CUDA, PTR_CUDA);
    rig
}

fn start_on_verbs() -> Rig {
    let host = Host {
        through_cuda: true,
        ..with_dmabuf()
    };
    start(&host, &[VERBS_ALONE, NO_PATH_TIMEOUT, ONE_QUEUE])
}

/// Calls `check` with a link, a source and a target, for all four pairings of host and GPU.
fn in_each_pairing(rig: &Rig, on_gpu: Allocate, mut check: impl FnMut(&Link, &End, &End)) {
    let sides: [(Allocate, _); 2] = [(|| pinned_memory(SIZE), PTR_HOST), (on_gpu, PTR_CUDA)];
    for (from, to) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
        let names = ["host", "GPU"];
        println!("from {} to {}", names[from], names[to]);
        let link = rig.link();
        let ends = [(&**link.sender(), from), (&**link.receiver(), to)];
        let [source, target] = ends.map(|(comm, side)| {
            let (allocate, kind) = sides[side];
            let base = allocate();
            write(base, &vec![0; SIZE]);
            let region = register(comm, base, SIZE, kind).unwrap();
            End { base, region }
        });
        check(&link, &source, &target);
        link.deregister(source.region, target.region);
    }
}

fn assert_crosses(rig: Rig, on_gpu: Allocate) {
    // Each is an offset in the source, one in the target, and a length.
    let messages = [
        (0, 0, 0),
        (0, 0, 1),
        (0, 0, 8),
        (5, 3, 4099),
        (0, 128, 64 << 10),
        (8, 0, (128 << 10) + 8),
        (1, 2, 1_000_001),
        (0, 0, SIZE),
    ];
    in_each_pairing(&rig, on_gpu, |link, source, target| {
        for (round, (from, to, len)) in (0..).zip(messages) {
            let mut expected = vec![0; SIZE];
            write(target.base, &expected);
            write(source.base.wrapping_add(from), &message(len.max(1), round));
            expected[to..][..len].copy_from_slice(&message(len, round));
            let (from, to) = (
                source.region.slice(from..from + len),
                target.region.slice(to..SIZE),
            );
            assert_eq!(link.carry(from, to), Ok(len));
            assert!(read(target.base, SIZE) == expected, "{len} bytes differ");
        }
    });
}

/// With `polled`, the receive is posted as NCCL posts one for LL128, and the order is checked too.
fn assert_crosses_while_watched(rig: Rig, on_gpu: Allocate, polled: bool) {
    let watcher = Watcher::load();
    let lengths = [LINE_BYTES, 8 << 10, 128 << 10, 600 << 10];
    let rounds = lengths.len() * if polled { 4 } else { 1 };
    in_each_pairing(&rig, on_gpu, |link, source, target| {
        for (round, len) in (0..).zip(lengths.into_iter().cycle().take(rounds)) {
            let bytes = message(len, round);
            write(source.base, &bytes);
            let (from, to) = (source.region.slice(0..len), target.region.all());
            let report = watcher.watch(target.base, len, round, || match polled {
                true => {
                    _ = testkit::rig::carry(link.sender(), link.receiver(), from, to, true).unwrap()
                }
                false => assert_eq!(link.carry(from, to), Ok(len)),
            });
            assert_eq!(report.gave_up, 0, "{len} bytes waited for the kernel");
            assert!(
                !polled || report.flag_before_data == 0,
                "a flag came early in {len} bytes"
            );
            assert!(read(target.base, len) == bytes, "{len} bytes differ");
        }
    });
}
