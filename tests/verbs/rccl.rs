//! HIP memory as RCCL offers it, and RCCL's own variables.

use std::ffi::{c_int, c_void};

use nccl_plugin_host::Buffer;
use nccl_plugin_host::abi::{PTR_CUDA, PTR_HOST, SYSTEM_ERROR};
use testkit::mock::{Call, Gpu, Memory, PeerMemory};
use testkit::rig::{
    READ, RECEIVER, RELAXED_ORDERING, Rig, code, finish, infiniband, with_dmabuf, with_module,
};
use testkit::{Case, Settings, cases, warned};

use crate::gpu_memory::{
    OFFSET, SIZE, amd, assert_carried_as, by_address, carry_at_an_offset, carry_between, register,
};

const FORCED: Settings = &[("RCCL_FORCE_ENABLE_GDRDMA", "1")];

pub fn cases() -> Vec<Case> {
    cases![
        gpu_receives_are_ordered_and_flushed,
        a_site_may_relax_gpu_receives,
        a_dma_buf_is_the_whole_allocation =>
            assert!(!is_relaxed(&carry_at_an_offset(&Gpu::hip())[1])),
        without_peer_memory_the_plugin_exports => assert_exported(&[]),
        // RCCL chooses `regMr` wherever it is offered, and does not try again.
        when_peer_memory_fails_the_plugin_exports => assert_exported(FORCED),
        a_refused_export_is_explained,
        any_peer_memory_client_counts,
        peer_memory_can_be_forced,
        without_hip_neither_counts,
        host_memory_leaves_hips_last_error_as_it_was,
    ]
}

fn is_relaxed(registration: &Call) -> bool {
    registration.number("access") & RELAXED_ORDERING != 0
}

fn gpu_receives_are_ordered_and_flushed() {
    let gpu = Gpu::hip();
    let rig = Rig::start(&amd(), &[("NCCL_IB_PCI_RELAXED_ORDERING", "1")]);
    let ends = carry_between(&rig, &gpu, (Memory::Device, 0), by_address);
    assert!(is_relaxed(&ends[0]), "a send has nothing to order");
    assert!(!is_relaxed(&ends[1]));

    let (link, host) = (rig.link(), Buffer::new(SIZE));
    let receiver = link.receiver();
    let on_host = receiver.register(&host).unwrap();
    assert!(is_relaxed(&rig.live_registrations(host.as_ptr())[0]));
    let on_gpu = by_address(receiver, gpu.alloc(Memory::Device, SIZE));
    let flush = receiver.iflush(&[on_gpu.all()]).unwrap();
    finish(receiver, &mut flush.expect("a request")).unwrap();
    assert_eq!(rig.posts(RECEIVER).pop().unwrap().number("opcode"), READ);
    receiver.dereg_mr(on_host).unwrap();
    receiver.dereg_mr(on_gpu).unwrap();
}

fn a_site_may_relax_gpu_receives() {
    let gpu = Gpu::hip();
    let settings = [("RCCL_GDR_FLUSH_GPU_MEM_NO_RELAXED_ORDERING", "0")];
    let rig = Rig::start(&amd(), &settings);
    let ends = carry_between(&rig, &gpu, (Memory::Device, 0), by_address);
    assert!(ends.iter().all(is_relaxed));
}

fn assert_exported(settings: Settings) {
    let gpu = Gpu::hip();
    assert_carried_as(&Rig::start(&with_dmabuf(), settings), &gpu, OFFSET, "memfd");
}

fn a_refused_export_is_explained() {
    let gpu = Gpu::hip();
    let (_rig, link) = Rig::linked(&with_dmabuf(), &[]);
    gpu.allow_export(false);
    let outcome = register(link.receiver(), gpu.alloc(Memory::Device, SIZE), SIZE);
    assert_eq!(code(outcome), SYSTEM_ERROR);
    assert!(warned(&["ROCm cannot export", "BRAID_GPU_DIRECT=off"]));
}

fn any_peer_memory_client_counts() {
    let gpu = Gpu::hip();
    let rig = Rig::start(&with_module(PeerMemory::Unknown), &[]);
    assert_eq!(rig.devices()[0].ptr_support, PTR_HOST | PTR_CUDA);
    assert_carried_as(&rig, &gpu, 0, "peer");
}

fn peer_memory_can_be_forced() {
    Gpu::hip();
    let rig = Rig::start(&infiniband(), FORCED);
    assert_eq!(rig.devices()[0].ptr_support, PTR_HOST | PTR_CUDA);
}

fn without_hip_neither_counts() {
    let rig = Rig::start(&with_module(PeerMemory::Unknown), FORCED);
    assert_eq!(rig.devices()[0].ptr_support, PTR_HOST);
}

/// The bootstrap registers plain memory on the application's thread.
fn host_memory_leaves_hips_last_error_as_it_was() {
    type Ask = extern "C" fn(*mut c_void, c_int, *mut c_void) -> c_int;
    let gpu = Gpu::hip();
    // SAFETY: the types are those of gpu/hip.c, which writes nothing for an unknown address.
    let (take_error, ask): (extern "C" fn() -> c_int, Ask) = unsafe {
        (
            gpu.function(c"hipGetLastError"),
            gpu.function(c"hipPointerGetAttribute"),
        )
    };
    let (_rig, link) = Rig::linked(&amd(), &[]);
    link.transfer(&[100]);
    assert_eq!(take_error(), 0);

    let the_applications_own = ask(std::ptr::null_mut(), 0, std::ptr::null_mut());
    assert_ne!(the_applications_own, 0);
    link.transfer(&[100]);
    assert_eq!(take_error(), the_applications_own);
}
