//! The way in which the mock libibverbs reaches a real GPU's memory, tried on the mock CUDA driver.

use std::process::Command;

use nccl_plugin_host::abi::{PTR_CUDA, PTR_HOST};
use nccl_plugin_host::{Comm, Region};
use testkit::mock::{Call, Fabric, Gpu, Host, Memory};
use testkit::rig::{self, Link, NO_PATH_TIMEOUT, Rig, SENDER, VERBS_ALONE, finish};
use testkit::{Case, assert_same, case, cases, eventually, logged, paths, pattern};

const SIZE: usize = 2 << 20;
const LINE: u64 = 128;
const KINDS: [Memory; 3] = [Memory::Pinned, Memory::Mapped, Memory::Device];

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        every_pairing_arrives_by_dma_buf => assert_every_pairing_arrives(rig::with_dmabuf()),
        every_pairing_arrives_by_peer_memory =>
            assert_every_pairing_arrives(rig::with_peer_memory()),
        data_is_written_a_step_before_its_flags,
        a_flush_reads_the_gpu,
        a_standby_takes_over_in_mid_message,
        a_failed_copy_names_its_call,
    ];
    for memory in ["gpu", "gpu-legacy"] {
        let name = format!("{memory}_memory_crosses_between_processes");
        all.push(case(name, move || assert_bench_passes(memory)));
    }
    all
}

fn through_cuda(host: Host) -> Host {
    Host {
        through_cuda: true,
        ..host
    }
}

fn start(host: Host) -> (Rig, Gpu) {
    let rig = Rig::start(&through_cuda(host), &[VERBS_ALONE, NO_PATH_TIMEOUT]);
    (rig, Gpu::cuda())
}

struct End<'a> {
    comm: &'a Comm,
    base: *mut u8,
    region: Option<Region>,
}

impl<'a> End<'a> {
    fn pair(gpu: &Gpu, link: &'a Link, [from, to]: [Memory; 2]) -> [Self; 2] {
        [(&**link.sender(), from), (&**link.receiver(), to)].map(|(comm, memory)| {
            let base = gpu.alloc(memory, SIZE);
            let is_pinned = matches!(memory, Memory::Pinned);
            let kind = if is_pinned { PTR_HOST } else { PTR_CUDA };
            // SAFETY: the memory is never freed.
            let region = Some(unsafe { comm.reg_mr(base, SIZE, kind) }.unwrap());
            Self { comm, base, region }
        })
    }

    fn region(&self) -> &Region {
        self.region.as_ref().unwrap()
    }
}

impl Drop for End<'_> {
    fn drop(&mut self) {
        self.comm.dereg_mr(self.region.take().unwrap()).unwrap();
    }
}

/// Moves `len` bytes between these offsets, and checks the whole target.
fn carry(gpu: &Gpu, link: &Link, [source, target]: &[End; 2], [from, to, len]: [usize; 3]) {
    let bytes = pattern(0, len);
    let mut expected = vec![0; SIZE];
    gpu.write(target.base, &expected);
    gpu.write(source.base.wrapping_add(from), &bytes);
    expected[to..][..len].copy_from_slice(&bytes);
    let from = source.region().slice(from..from + len);
    assert_eq!(link.carry(from, target.region().slice(to..SIZE)), Ok(len));
    assert_same(&gpu.read(target.base, SIZE), &expected);
}

fn relayed(fabric: &Fabric, memory: &str, write: bool) -> u64 {
    let mut copies = fabric.calls("relay");
    copies.retain(|copy| copy.text("memory") == memory && copy.flag("write") == write);
    copies.iter().map(|copy| copy.number("length")).sum()
}

fn assert_every_pairing_arrives(host: Host) {
    let messages = [
        [0, 0, 1],
        [0, 0, 128],
        [5, 3, 4099],
        [8, 120, 300_000],
        [0, 0, SIZE],
    ];
    let (rig, gpu) = start(host);
    let link = rig.link();
    for kinds in KINDS.map(|from| KINDS.map(|to| [from, to])).concat() {
        let ends = End::pair(&gpu, &link, kinds);
        for message in messages {
            carry(&gpu, &link, &ends, message);
        }
    }
    let each: u64 = messages.iter().map(|[.., len]| *len as u64).sum();
    assert_eq!(relayed(&rig.fabric, "pinned", true), 3 * each);
    assert_eq!(relayed(&rig.fabric, "gpu", true), 6 * each);
    assert_eq!(relayed(&rig.fabric, "gpu", false), 6 * each);
    assert!(gpu.thread_is_undisturbed());
}

fn data_is_written_a_step_before_its_flags() {
    let (rig, gpu) = start(rig::with_dmabuf());
    let link = rig.link();
    for memory in [Memory::Mapped, Memory::Device] {
        let ends = End::pair(&gpu, &link, [Memory::Pinned, memory]);
        let before = rig.fabric.calls("cuda_copy").len();
        carry(&gpu, &link, &ends, [0, 0, 40 * LINE as usize]);
        let shape = |step: &Call| ["to", "width", "length"].map(|key| step.number(key));
        let steps: Vec<_> = rig.fabric.calls("cuda_copy")[before..]
            .iter()
            .map(shape)
            .collect();
        let (to, data) = (ends[1].base as u64, LINE - 8);
        assert_eq!(steps, [[to, data, 40 * data], [to, LINE, 40 * LINE]]);
    }
}

fn a_flush_reads_the_gpu() {
    let (rig, gpu) = start(rig::with_dmabuf());
    let link = rig.link();
    let ends = End::pair(&gpu, &link, [Memory::Pinned, Memory::Mapped]);
    carry(&gpu, &link, &ends, [0, 0, 8]);
    let flush = link.receiver().iflush(&[ends[1].region().slice(0..8)]);
    finish(link.receiver(), &mut flush.unwrap().expect("a request")).unwrap();
    assert_eq!(relayed(&rig.fabric, "gpu", false), 1);
}

fn a_standby_takes_over_in_mid_message() {
    let rig = Rig::start(&through_cuda(rig::with_dmabuf()), &[VERBS_ALONE]).with_migrations();
    let (gpu, link) = (Gpu::cuda(), rig.link());
    let ends = End::pair(&gpu, &link, [Memory::Mapped; 2]);
    rig.fabric.cut_after(SENDER, 700_001);
    carry(&gpu, &link, &ends, [0, 0, SIZE]);
    eventually("a failover", || logged(&["failover with"]));
}

fn a_failed_copy_names_its_call() {
    let (rig, gpu) = start(rig::with_dmabuf());
    let link = rig.link();
    let [source, target] = End::pair(&gpu, &link, [Memory::Pinned, Memory::Mapped]);
    gpu.fail(c"cuMemcpyHtoDAsync_v2", 2);
    assert!(
        link.carry(source.region().slice(0..8), target.region().all())
            .is_err()
    );
    let violations = rig.fabric.take_violations();
    let reason = "cuMemcpyHtoDAsync_v2 failed: CUDA_ERROR_OUT_OF_MEMORY";
    assert!(violations[0].contains(reason), "{violations:?}");
}

/// `braid bench` checks the bytes.
fn assert_bench_passes(memory: &str) {
    let fabric = Fabric::new();
    let mut bench = Command::new(paths::command());
    bench.envs(fabric.environment(&through_cuda(rig::with_peer_memory())));
    bench.envs([VERBS_ALONE]).arg("bench");
    bench.arg("--plugin").arg(paths::plugin());
    bench.args(["--memory", memory, "--sizes", "8,1M"]);
    bench.args(["--rounds", "1", "--sample-ms", "1"]);
    assert!(bench.status().unwrap().success());
    assert!(relayed(&fabric, "gpu", true) > 1 << 20);
}
