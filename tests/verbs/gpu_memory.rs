//! GPU memory: when it is offered, how it is registered, and flushes.

use std::os::fd::AsRawFd;

use nccl_plugin_host::abi::{PTR_CUDA, PTR_DMABUF, PTR_HOST, SYSTEM_ERROR};
use nccl_plugin_host::{Buffer, Comm, Region, Result};
use testkit::mock::{Call, Gpu, Host, Memory, PeerMemory};
use testkit::rig::{
    Link, ON_DEMAND, READ, RECEIVER, Rig, SENDER, code, finish, infiniband, with_dmabuf, with_each,
    with_module, with_peer_memory,
};
use testkit::{Case, Settings, case, cases, pattern, procfs, warned};

pub const SIZE: usize = 1 << 20;
/// An offset into an allocation: past its first page, and not at the start of another.
pub const OFFSET: usize = 70_000;

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        each_device_makes_its_own_offer,
        peer_memory_carries_device_memory =>
            assert_carried_as(&Rig::start(&with_peer_memory(), &[]), &Gpu::cuda(), 1000, "peer"),
        amd_peer_memory_carries_hip_memory,
        the_hosts_dma_buf_carries_device_memory,
        a_dma_buf_may_be_registered_at_an_offset => drop(carry_at_an_offset(&Gpu::cuda())),
        a_bad_dma_buf_is_an_error,
        without_peer_memory_the_plugin_exports,
        when_peer_memory_fails_the_plugin_exports,
        memory_that_cannot_be_registered_is_an_error,
        managed_memory_is_paged_on_demand => assert_paged_on_demand(with_dmabuf(), &Gpu::cuda()),
        managed_hip_memory_is_paged_on_demand => assert_paged_on_demand(amd(), &Gpu::hip()),
        managed_memory_without_paging_is_an_error,
        host_and_device_memory_mix,
        a_flush_reads_back_through_the_adapter,
        every_receive_may_have_a_flush_pending,
        a_flush_finds_the_device_memory_in_a_mixed_group,
        an_empty_flush_needs_no_request,
        flushes_can_be_turned_off,
    ];

    let old = Host {
        old_library: true,
        ..with_dmabuf()
    };
    const OFF: Settings = &[("BRAID_GPU_DIRECT", "off")];
    const ON: Settings = &[("BRAID_GPU_DIRECT", "on")];
    let both = with_each(with_peer_memory(), |device| device.dmabuf = true);
    let offers: [(&str, Host, Settings, i32); 10] = [
        ("nothing", infiniband(), &[], 0),
        ("nvidia_peermem", with_peer_memory(), &[], PTR_CUDA),
        ("nv_mem", with_module(PeerMemory::NvMem), &[], PTR_CUDA),
        ("nv_mem_nc", with_module(PeerMemory::NvMemNc), &[], PTR_CUDA),
        ("dma_buf", with_dmabuf(), &[], PTR_DMABUF),
        ("both", both.clone(), &[], PTR_CUDA | PTR_DMABUF),
        ("an_old_library", old, &[], 0),
        ("gpu_direct_off", both.clone(), OFF, 0),
        ("gpu_direct_on", infiniband(), ON, PTR_CUDA),
        ("rdma_off", both, &[("NCCL_IB_DISABLE", "1")], 0),
    ];
    for (name, host, settings, offer) in offers {
        all.push(case(format!("offer_with_{name}"), move || {
            let devices = Rig::start(&host, settings).devices();
            assert_eq!(devices[0].ptr_support, PTR_HOST | offer);
        }));
    }
    all
}

pub fn register(comm: &Comm, address: *mut u8, len: usize) -> Result<Region> {
    // SAFETY: the mock GPU's addresses stay reserved for the life of the process.
    unsafe { comm.reg_mr(address, len, PTR_CUDA) }
}

/// As NCCL does it: the descriptor is closed at once.
pub fn register_dma_buf(gpu: &Gpu, comm: &Comm, address: *mut u8, len: usize) -> Region {
    let fd = gpu.export(address, len);
    // SAFETY: as in `register`.
    unsafe { comm.reg_mr_dma_buf(address, len, PTR_CUDA, 0, fd.as_raw_fd()) }.unwrap()
}

/// Moves messages between two new allocations, each registered from `skip` bytes in, and returns
/// how the adapters saw them. An inline send of device memory would be a violation.
pub fn carry_between(
    rig: &Rig,
    gpu: &Gpu,
    (kind, skip): (Memory, usize),
    register: impl Fn(&Comm, *mut u8) -> Region,
) -> Vec<Call> {
    let link = rig.link();
    let [source, target] = [(); 2].map(|()| gpu.alloc(kind, 2 * SIZE).wrapping_add(skip));
    let from = register(link.sender(), source);
    let to = register(link.receiver(), target);
    for size in [8, 64, 5000, SIZE] {
        let bytes = pattern(size, size);
        gpu.write(source, &bytes);
        assert_eq!(link.carry(from.slice(0..size), to.all()), Ok(size));
        assert!(gpu.read(target, size) == bytes, "{size} bytes differ");
    }
    let inline = |post: &Call| post.flag("inline");
    assert!(!rig.posts_from(source, SIZE).iter().any(inline));
    link.deregister(from, to);
    let registrations = [source, target].map(|address| rig.registrations(address));
    assert_eq!(registrations.each_ref().map(Vec::len), [1, 1]);
    registrations.concat()
}

pub fn by_address(comm: &Comm, address: *mut u8) -> Region {
    register(comm, address, SIZE).unwrap()
}

pub fn assert_carried_as(rig: &Rig, gpu: &Gpu, skip: usize, memory: &str) {
    for registration in carry_between(rig, gpu, (Memory::Device, skip), by_address) {
        assert_eq!(registration.text("memory"), memory);
    }
}

/// Counts the mock driver's descriptors, one for each allocation, and the open dma-bufs.
pub fn gpu_descriptors() -> usize {
    let open = procfs::descriptors("self").into_iter();
    open.filter(|it| it.contains("mock-gpu-device")).count()
}

fn each_device_makes_its_own_offer() {
    let mut host = infiniband();
    host.devices[1].dmabuf = true;
    let devices = Rig::start(&host, &[]).devices();
    assert_eq!(devices[0].ptr_support, PTR_HOST);
    assert_ne!(devices[1].ptr_support & PTR_DMABUF, 0);
}

pub fn amd() -> Host {
    with_module(PeerMemory::Amd)
}

/// A rig whose adapters take dma-bufs, the mock libcuda, and a link that may migrate.
pub fn migrating_rig(settings: Settings) -> (Rig, Gpu, Link) {
    let (rig, gpu) = (Rig::start(&with_dmabuf(), settings), Gpu::cuda());
    let link = rig.link();
    (rig.with_migrations(), gpu, link)
}

fn amd_peer_memory_carries_hip_memory() {
    let gpu = Gpu::hip();
    let rig = Rig::start(&amd(), &[]);
    assert_eq!(rig.devices()[0].ptr_support, PTR_HOST | PTR_CUDA);
    assert_carried_as(&rig, &gpu, 0, "peer");
}

fn the_hosts_dma_buf_carries_device_memory() {
    let (rig, gpu) = (Rig::start(&with_dmabuf(), &[]), Gpu::cuda());
    let register = |comm: &Comm, address| register_dma_buf(&gpu, comm, address, SIZE);
    for registration in carry_between(&rig, &gpu, (Memory::Device, 1 << 16), register) {
        assert_eq!(registration.text("memory"), "memfd");
    }
}

/// Registers memory by a dma-buf of its whole allocation, as RCCL does.
pub fn carry_at_an_offset(gpu: &Gpu) -> Vec<Call> {
    let rig = Rig::start(&with_dmabuf(), &[]);
    carry_between(&rig, gpu, (Memory::Device, OFFSET), |comm, address| {
        let fd = gpu.export(address.wrapping_sub(OFFSET), 2 * SIZE);
        let (offset, fd) = (OFFSET as u64, fd.as_raw_fd());
        // SAFETY: as in `register`.
        unsafe { comm.reg_mr_dma_buf(address, SIZE, PTR_CUDA, offset, fd) }.unwrap()
    })
}

fn a_bad_dma_buf_is_an_error() {
    let (rig, gpu) = (Rig::start(&with_dmabuf(), &[]), Gpu::cuda());
    let (link, address) = (rig.link(), gpu.alloc(Memory::Device, SIZE));
    let file = std::fs::File::open("/dev/null").unwrap();
    let comm = link.sender();
    // SAFETY: as in `register`.
    let outcome = unsafe { comm.reg_mr_dma_buf(address, SIZE, PTR_CUDA, 0, file.as_raw_fd()) };
    assert_eq!(code(outcome), SYSTEM_ERROR);
    link.exercise();
}

fn without_peer_memory_the_plugin_exports() {
    let (rig, gpu) = (Rig::start(&with_dmabuf(), &[]), Gpu::cuda());
    assert_carried_as(&rig, &gpu, 1000, "memfd");

    let (link, address) = (rig.link(), gpu.alloc(Memory::Device, SIZE));
    let before = gpu_descriptors();
    let region = by_address(link.sender(), address);
    link.sender().dereg_mr(region).unwrap();
    assert_eq!(gpu_descriptors(), before, "the dma-buf is still open");
}

fn when_peer_memory_fails_the_plugin_exports() {
    let host = with_each(with_peer_memory(), |device| device.dmabuf = true);
    let (rig, gpu) = (Rig::start(&host, &[]), Gpu::cuda());
    let registrations = carry_between(&rig, &gpu, (Memory::Device, 0), |comm, address| {
        rig.fabric.fail("reg_mr", 0, 1, libc::EFAULT);
        by_address(comm, address)
    });
    assert!(registrations.iter().all(|mr| mr.text("memory") == "memfd"));
}

fn memory_that_cannot_be_registered_is_an_error() {
    let (rig, gpu) = (Rig::start(&with_dmabuf(), &[]), Gpu::cuda());
    let link = rig.link();
    gpu.allow_export(false);
    let outcome = register(link.receiver(), gpu.alloc(Memory::Device, SIZE), SIZE);
    assert_eq!(code(outcome), SYSTEM_ERROR);
    assert!(warned(&["dma-buf"]));
    // NCCL falls back to its own buffers, so the rank has not failed.
    assert!(!warned(&["summary"]));
    link.exercise();
}

fn assert_paged_on_demand(host: Host, gpu: &Gpu) {
    let rig = Rig::start(&with_each(host, |device| device.odp = true), &[]);
    let on_demand = |kind| {
        let registrations = carry_between(&rig, gpu, (kind, 0), by_address);
        let flags = registrations.iter().map(|mr| mr.number("access"));
        flags.filter(|access| access & ON_DEMAND != 0).count()
    };
    assert_eq!(on_demand(Memory::Managed), 2);
    assert_eq!(on_demand(Memory::Device), 0);
}

fn managed_memory_without_paging_is_an_error() {
    let (rig, gpu) = (Rig::start(&with_peer_memory(), &[]), Gpu::cuda());
    let link = rig.link();
    assert!(register(link.sender(), gpu.alloc(Memory::Managed, SIZE), SIZE).is_err());
    assert!(warned(&["managed"]));
}

fn host_and_device_memory_mix() {
    let (rig, gpu) = (Rig::start(&with_peer_memory(), &[]), Gpu::cuda());
    let (link, host) = (rig.link(), Buffer::new(SIZE));
    let device = gpu.alloc(Memory::Device, SIZE);
    let (sender, receiver) = (link.sender(), link.receiver());
    let from = [sender.register(&host).unwrap(), by_address(sender, device)];
    let to = [
        by_address(receiver, device),
        receiver.register(&host).unwrap(),
    ];
    for size in [8, SIZE] {
        host.fill_pattern(0..size, size as u64);
        assert_eq!(link.carry(from[0].slice(0..size), to[0].all()), Ok(size));
        host.fill(0..size, 0);
        assert_eq!(link.carry(from[1].slice(0..size), to[1].all()), Ok(size));
        assert_eq!(host.pattern_mismatch(0..size, size as u64), None);
    }
    for (from, to) in from.into_iter().zip(to) {
        link.deregister(from, to);
    }
}

/// Runs `check` on a link whose receiver has just had a message in device memory.
fn after_a_receive(settings: Settings, check: impl FnOnce(&Rig, &Link, &Region, *mut u8)) {
    let (rig, gpu) = (Rig::start(&with_dmabuf(), settings), Gpu::cuda());
    let (link, target) = (rig.link(), gpu.alloc(Memory::Device, SIZE));
    let from = link.sender().register(&Buffer::new(SIZE)).unwrap();
    let to = register_dma_buf(&gpu, link.receiver(), target, SIZE);
    assert_eq!(link.carry(from.all(), to.all()), Ok(SIZE));
    check(&rig, &link, &to, target);
    link.deregister(from, to);
}

fn a_flush_reads_back_through_the_adapter() {
    after_a_receive(&[], |rig, link, to, target| {
        let (receiver, sent) = (link.receiver(), rig.posts(SENDER).len());
        rig.fabric.hold(true);
        let group = [to.slice(0..0), to.slice(4096..8192), to.slice(9000..9000)];
        let mut flush = receiver.iflush(&group).unwrap().expect("a request");
        for _ in 0..1000 {
            assert_eq!(receiver.test(&mut flush), Ok(None), "done before the read");
        }
        rig.fabric.hold(false);
        finish(receiver, &mut flush).unwrap();

        let read = rig.posts(RECEIVER).pop().unwrap();
        assert_eq!(read.number("opcode"), READ);
        assert!(read.flag("length"), "an empty read touches no memory");
        assert!((4096..8192).contains(&(read.number("remote") - target as u64)));
        assert_eq!(rig.posts(SENDER).len(), sent);
    });
}

fn every_receive_may_have_a_flush_pending() {
    after_a_receive(&[], |rig, link, to, _| {
        let receiver = link.receiver();
        for _ in 0..10 {
            rig.fabric.hold(true);
            let flush = |_| receiver.iflush(&[to.all()]).unwrap().expect("a request");
            let flushes: Vec<_> = (0..32).map(flush).collect();
            rig.fabric.hold(false);
            for mut flush in flushes.into_iter().rev() {
                finish(receiver, &mut flush).unwrap();
            }
        }
    });
}

fn a_flush_finds_the_device_memory_in_a_mixed_group() {
    after_a_receive(&[], |_, link, to, _| {
        let receiver = link.receiver();
        let host = receiver.register(&Buffer::new(64)).unwrap();
        for group in [[to.all(), host.all()], [host.all(), to.all()]] {
            let mut flush = receiver.iflush(&group).unwrap().expect("a request");
            finish(receiver, &mut flush).unwrap();
        }
        receiver.dereg_mr(host).unwrap();
    });
}

fn an_empty_flush_needs_no_request() {
    after_a_receive(&[], |_, link, to, _| {
        assert!(link.receiver().iflush(&[to.slice(0..0)]).unwrap().is_none());
    });
}

fn flushes_can_be_turned_off() {
    after_a_receive(&[("NCCL_GDR_FLUSH_DISABLE", "1")], |_, link, to, _| {
        assert!(link.receiver().iflush(&[to.all()]).unwrap().is_none());
    });
}
