//! What the plugin asks of the mock adapter, which here moves no bytes in GPU memory.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use cudarc::driver::sys as cu;
use nccl_plugin_host::abi::{INVALID_USAGE, PTR_CUDA, PTR_DMABUF, PTR_HOST};
use nccl_plugin_host::{Buffer, Comm};
use testkit::mock::{Call, Host};
use testkit::rig::{
    ON_DEMAND, READ, RECEIVER, Rig, code, finish, with_dmabuf, with_each, with_peer_memory,
};
use testkit::{Case, cases, warned};

use crate::memory::{
    SIZE, device_memory, managed_memory, map_new_pages, pinned_memory, register, start,
    virtual_memory,
};

pub fn cases() -> Vec<Case> {
    cases![
        device_memory_is_detected_and_exported,
        pinned_memory_is_detected_and_shared,
        managed_memory_is_detected_and_paged_on_demand,
        plain_memory_is_detected_and_not_shared,
        device_memory_goes_to_peer_memory_where_there_is_some,
        device_memory_is_refused_where_it_was_not_offered,
        unaligned_ranges_are_exported,
        unaligned_ranges_of_virtual_memory_are_exported =>
            assert_exported(&start(&capable(), &[]), &awkward_ranges(virtual_memory())),
        the_hosts_dma_bufs_are_registered_and_flushed,
        a_reallocated_address_is_registered_anew,
        a_remapped_address_is_registered_anew,
    ]
}

fn export(address: *mut u8) -> OwnedFd {
    let mut fd: c_int = -1;
    let (output, start) = ((&raw mut fd).cast::<c_void>(), address as u64);
    let kind = cu::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    cuda!(cuMemGetHandleForAddressRange(output, start, SIZE, kind, 0));
    // SAFETY: the descriptor is new, and ours.
    unsafe { OwnedFd::from_raw_fd(fd) }
}

/// What the adapter is asked for when a receiver registers this memory twice.
fn registered_twice(rig: &Rig, address: *mut u8, kind: c_int) -> Vec<Call> {
    let link = rig.link();
    let regions = [(); 2].map(|()| register(link.receiver(), address, SIZE, kind).unwrap());
    for region in regions {
        link.receiver().dereg_mr(region).unwrap();
    }
    assert!(rig.live_registrations(address).is_empty());
    rig.registrations(address)
}

fn describe(registrations: &[Call]) -> Vec<&str> {
    let kinds = registrations
        .iter()
        .map(|mr| match mr.number("access") & ON_DEMAND {
            0 => mr.text("memory"),
            _ => "on demand",
        });
    kinds.collect()
}

fn capable() -> Host {
    with_each(with_dmabuf(), |device| device.odp = true)
}

fn device_memory_is_detected_and_exported() {
    let rig = start(&capable(), &[]);
    assert_eq!(rig.devices()[0].ptr_support, PTR_HOST | PTR_DMABUF);
    let found = registered_twice(&rig, device_memory(SIZE), PTR_CUDA);
    assert_eq!(describe(&found), ["dmabuf"]);
}

fn pinned_memory_is_detected_and_shared() {
    let rig = start(&capable(), &[]);
    let found = registered_twice(&rig, pinned_memory(SIZE), PTR_HOST);
    assert_eq!(describe(&found), ["host"]);
}

fn managed_memory_is_detected_and_paged_on_demand() {
    let rig = start(&capable(), &[]);
    let found = registered_twice(&rig, managed_memory(), PTR_CUDA);
    let mut kinds = describe(&found);
    kinds.dedup();
    assert_eq!(kinds, ["on demand"]);
}

fn plain_memory_is_detected_and_not_shared() {
    let (rig, buffer) = (start(&capable(), &[]), Buffer::new(SIZE));
    let found = registered_twice(&rig, buffer.as_ptr(), PTR_HOST);
    assert_eq!(describe(&found), ["host", "host"]);
}

fn device_memory_goes_to_peer_memory_where_there_is_some() {
    let rig = start(&with_each(with_peer_memory(), |nic| nic.dmabuf = true), &[]);
    let found = registered_twice(&rig, device_memory(SIZE), PTR_CUDA);
    assert_eq!(describe(&found), ["peer"]);
}

fn device_memory_is_refused_where_it_was_not_offered() {
    let rig = start(&Host::default(), &[]);
    assert_eq!(rig.devices()[0].ptr_support, PTR_HOST);
    let link = rig.link();
    for comm in [&**link.sender(), &**link.receiver()] {
        for address in [device_memory(SIZE), virtual_memory()] {
            // Only the driver can tell that the second claim is false.
            for claim in [PTR_CUDA, PTR_HOST] {
                assert_eq!(code(register(comm, address, SIZE, claim)), INVALID_USAGE);
            }
        }
    }
    assert!(warned(&["GPU", "BRAID_GPU_DIRECT"]));
    link.exercise();
}

/// The driver exports only whole pages. The mock checks each region against its dma-buf's size,
/// and each write against its region.
fn assert_exported(rig: &Rig, ranges: &[(*mut u8, usize)]) {
    let link = rig.link();
    for &(address, len) in ranges {
        let from = register(link.sender(), address, len, PTR_CUDA).unwrap();
        let to = register(link.receiver(), address, len, PTR_CUDA).unwrap();
        for byte in [address, address.wrapping_add(len - 1)] {
            assert_eq!(describe(&rig.live_registrations(byte)), ["dmabuf"; 2]);
        }
        assert_eq!(link.carry(from.all(), to.all()), Ok(len));
        link.deregister(from, to);
    }
}

fn awkward_ranges(base: *mut u8) -> [(*mut u8, usize); 5] {
    let ranges = [
        (0, SIZE),
        (1, 1),
        (4095, 2),
        (70_001, SIZE / 2),
        (SIZE - 8, 8),
    ];
    ranges.map(|(skip, len)| (base.wrapping_add(skip), len))
}

fn unaligned_ranges_are_exported() {
    let rig = start(&capable(), &[]);
    assert_exported(&rig, &awkward_ranges(device_memory(SIZE)));
    // Small allocations begin and end inside a page, which they share.
    assert_exported(&rig, &[1000, 1000, 5000].map(|n| (device_memory(n), n)));
}

fn the_hosts_dma_bufs_are_registered_and_flushed() {
    let rig = start(&capable(), &[]);
    let link = rig.link();
    let (source, target) = (device_memory(SIZE), virtual_memory());
    for skip in [0, 70_001] {
        let register = |comm: &Comm, base: *mut u8| {
            let (fd, address, len) = (export(base), base.wrapping_add(skip), SIZE - skip);
            // SAFETY: the memory is never freed.
            let region =
                unsafe { comm.reg_mr_dma_buf(address, len, PTR_CUDA, skip as u64, fd.as_raw_fd()) };
            let found = rig.live_registrations(address);
            assert_eq!(describe(&found), ["dmabuf"]);
            let offset = found[0].number("address") - base as u64;
            assert_eq!(found[0].number("offset"), offset);
            region.unwrap()
        };
        let from = register(link.sender(), source);
        let to = register(link.receiver(), target);
        assert_eq!(link.carry(from.slice(0..8), to.all()), Ok(8));
        let flush = link.receiver().iflush(&[to.slice(0..8)]).unwrap();
        finish(link.receiver(), &mut flush.expect("a request")).unwrap();
        assert_eq!(rig.posts(RECEIVER).pop().unwrap().number("opcode"), READ);
        link.deregister(from, to);
    }
}

fn assert_registered_anew(rig: &Rig, address: *mut u8, renew: impl FnOnce()) {
    let link = rig.link();
    let register = || register(link.receiver(), address, SIZE, PTR_CUDA).unwrap();
    let stale = [register(), register()];
    assert_eq!(rig.registrations(address).len(), 1);
    renew();
    let fresh = [register(), register()];
    assert_eq!(describe(&rig.registrations(address)), ["dmabuf"; 2]);
    for region in stale.into_iter().chain(fresh) {
        link.receiver().dereg_mr(region).unwrap();
    }
}

fn a_reallocated_address_is_registered_anew() {
    let rig = start(&capable(), &[]);
    let address = device_memory(SIZE);
    assert_registered_anew(&rig, address, || {
        cuda!(cuMemFree_v2(address as u64));
        let reused = (0..64).any(|_| device_memory(SIZE) == address);
        assert!(reused, "the driver never gave the address out again");
    });
}

fn a_remapped_address_is_registered_anew() {
    let rig = start(&capable(), &[]);
    let address = virtual_memory();
    assert_registered_anew(&rig, address, || {
        cuda!(cuMemUnmap(address as u64, SIZE));
        map_new_pages(address);
    });
}
