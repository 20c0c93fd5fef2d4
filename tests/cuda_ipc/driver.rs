//! The mock driver notices the misuse that the other cases count on it to notice.

use std::ffi::{CStr, c_int};

use testkit::mock::{Census, Fabric, GRANULE, Gpu, Host, Memory};
use testkit::process::set_env;
use testkit::{Case, cases};

const POSIX_FD: usize = 1;
const INVALID_VALUE: c_int = 1;
const INVALID_DEVICE: c_int = 101;

type LegacyHandle = [u64; 8];

/// In a context of its own on GPU 0, as the plugin would be.
struct Driver {
    gpu: Gpu,
    fabric: Fabric,
    stream: usize,
}

pub fn cases() -> Vec<Case> {
    cases![
        a_copy_needs_access_and_stays_within_its_mapping,
        a_copy_from_memory_that_has_gone_is_noticed,
        an_import_outlives_its_export_and_is_counted,
        only_memory_with_the_handle_type_is_exported,
        access_needs_a_peer,
        a_legacy_handle_needs_its_owner_and_another_process,
        a_batch_needs_enough_blocks_and_a_reachable_gpu,
    ]
}

impl Driver {
    fn start(settings: &[(&str, &str)]) -> Self {
        let fabric = Fabric::enter(&Host::default());
        set_env(settings.iter().copied());
        let mut this = Self {
            gpu: Gpu::cuda(),
            fabric,
            stream: 0,
        };
        let (mut relaxed, mut context, mut stream) = (2, 0usize, 0);
        this.must(
            c"cuThreadExchangeStreamCaptureMode",
            &[&raw mut relaxed as _],
        );
        this.must(c"cuCtxCreate_v2", &[&raw mut context as _, 0, 0]);
        this.must(c"cuStreamCreate", &[&raw mut stream as _, 1]);
        this.stream = stream;
        this
    }

    fn call(&self, name: &CStr, arguments: &[usize]) -> c_int {
        // SAFETY: each caller in this file follows cuda.h, and the mock checks device addresses.
        unsafe { self.gpu.call(name, arguments) }
    }

    #[track_caller]
    fn must(&self, name: &CStr, arguments: &[usize]) {
        assert_eq!(self.call(name, arguments), 0, "{name:?}");
    }

    fn copy(&self, to: usize, from: usize, len: usize) -> c_int {
        self.call(c"cuMemcpyDtoDAsync_v2", &[to, from, len, self.stream])
    }

    fn wait(&self) -> c_int {
        self.call(c"cuStreamSynchronize", &[self.stream])
    }

    fn usable(&self, handle: usize) -> usize {
        let base = self.gpu.map(&[handle]);
        assert_eq!(self.gpu.grant(base, GRANULE, 0), 0);
        base
    }

    #[track_caller]
    fn assert_violation(&self, code: c_int, words: &str) {
        let found = self.fabric.take_violations();
        assert!(
            code != 0 && found.concat().contains(words),
            "{code}: {found:?}"
        );
    }
}

fn a_copy_needs_access_and_stays_within_its_mapping() {
    let it = Driver::start(&[]);
    let to = it.usable(it.gpu.create(0, true));
    let from = it.gpu.map(&[it.gpu.create(0, true)]);
    it.assert_violation(it.copy(to, from, 8), "no access");
    it.gpu.grant(from, GRANULE, 1);
    it.assert_violation(it.copy(to, from, 8), "no access");
    it.gpu.grant(from, GRANULE, 0);
    it.assert_violation(it.copy(to, from + 1, GRANULE), "leave their allocation");
    it.assert_violation(
        it.call(c"cuMemAddressFree", &[from, GRANULE]),
        "still mapped",
    );
    assert_eq!([it.copy(to, from, GRANULE), it.wait()], [0, 0]);
}

fn a_copy_from_memory_that_has_gone_is_noticed() {
    let it = Driver::start(&[]);
    let [to, from] = [(); 2].map(|()| it.usable(it.gpu.create(0, true)));
    assert_eq!(it.copy(to, from, 8), 0);
    it.gpu.unmap(from, GRANULE);
    it.assert_violation(it.wait(), "freed during a copy");
    it.assert_violation(it.copy(to, from, 8), "nor GPU memory");
}

fn an_import_outlives_its_export_and_is_counted() {
    let it = Driver::start(&[]);
    let (handle, mut fd, mut imported) = (it.gpu.create(0, true), 0, 0);
    it.must(
        c"cuMemExportToShareableHandle",
        &[&raw mut fd as _, handle, POSIX_FD, 0],
    );
    let original = it.usable(handle);
    it.gpu.write(original as _, b"kept");
    it.gpu.unmap(original, GRANULE);
    it.assert_violation(it.call(c"cuMemRelease", &[handle]), "not held");

    let census = |handles, imports| Census {
        contexts: 1,
        handles,
        reservations: imports,
        imports,
        owned: 0,
    };
    it.must(
        c"cuMemImportFromShareableHandle",
        &[&raw mut imported as _, fd, POSIX_FD],
    );
    assert_eq!(it.gpu.census(), census(1, 0));
    let base = it.usable(imported);
    assert_eq!(it.gpu.census(), census(0, 1));
    assert_eq!(it.gpu.read(base as _, 4), b"kept");
    it.gpu.unmap(base, GRANULE);
    assert_eq!(it.gpu.census(), census(0, 0));
}

fn only_memory_with_the_handle_type_is_exported() {
    let (it, mut fd) = (Driver::start(&[]), 0);
    let handle = it.gpu.create(0, false);
    let arguments = [&raw mut fd as _, handle, POSIX_FD, 0];
    assert_eq!(
        it.call(c"cuMemExportToShareableHandle", &arguments),
        INVALID_VALUE
    );
    it.must(c"cuMemRelease", &[handle]);
}

fn access_needs_a_peer() {
    let it = Driver::start(&[("MOCK_CUDA_PEER_ACCESS", "0")]);
    let base = it.gpu.map(&[it.gpu.create(1, true)]);
    assert_eq!(
        [0, 1].map(|device| it.gpu.grant(base, GRANULE, device)),
        [INVALID_DEVICE, 0]
    );
}

fn a_legacy_handle_needs_its_owner_and_another_process() {
    #[repr(C)]
    struct ByValue(LegacyHandle);
    type Open = extern "C" fn(&mut usize, ByValue, u32) -> c_int;

    let it = Driver::start(&[]);
    let base = it.gpu.alloc(Memory::Device, 4096) as usize;
    let (mut handle, mut context) = (LegacyHandle::default(), 0);
    let arguments = [&raw mut handle as _, base];
    it.assert_violation(it.call(c"cuIpcGetMemHandle", &arguments), "owner's context");
    it.must(c"cuDevicePrimaryCtxRetain", &[&raw mut context as _, 0]);
    it.must(c"cuCtxPushCurrent_v2", &[context]);
    it.must(c"cuIpcGetMemHandle", &arguments);
    it.must(c"cuCtxPopCurrent_v2", &[&raw mut context as _]);
    // SAFETY: the type is that of cuda.h.
    let open: Open = unsafe { it.gpu.function(c"cuIpcOpenMemHandle_v2") };
    it.assert_violation(open(&mut 0, ByValue(handle), 1), "this process made");
    it.assert_violation(it.call(c"cuIpcCloseMemHandle", &[base]), "nothing open");
    it.must(c"cuCtxPopCurrent_v2", &[&raw mut context as _]);
    it.assert_violation(
        it.call(c"cuMemGetAddressRange_v2", &[0, 0, base]),
        "no context",
    );
}

fn a_batch_needs_enough_blocks_and_a_reachable_gpu() {
    type List = [[usize; 3]; 64];
    type Launch =
        extern "C" fn(usize, u32, u32, u32, u32, u32, u32, u32, usize, &&List, usize) -> c_int;

    let it = Driver::start(&[]);
    let (mut module, mut function, mut peer) = (0, 0, 0);
    let (source, name) = (c".entry copy_batch(".as_ptr(), c"copy_batch".as_ptr());
    it.must(c"cuModuleLoadData", &[&raw mut module as _, source as _]);
    it.must(
        c"cuModuleGetFunction",
        &[&raw mut function as _, module, name as _],
    );
    let [to, from] = [0, 1].map(|device| {
        it.gpu.select(device);
        it.gpu.alloc(Memory::Device, GRANULE) as usize
    });
    // SAFETY: the type is that of cuda.h, for a kernel with one parameter.
    let launch: Launch = unsafe { it.gpu.function(c"cuLaunchKernel") };
    let list = [[to, from, 16_385]; 64];
    let launch = |x, y| launch(function, x, y, 1, 256, 1, 1, 0, it.stream, &&list, 0);
    it.assert_violation(launch(2, 1), "another GPU's");
    it.must(c"cuDevicePrimaryCtxRetain", &[&raw mut peer as _, 1]);
    it.must(c"cuCtxEnablePeerAccess", &[peer, 0]);
    it.assert_violation(launch(1, 1), "too few blocks");
    it.assert_violation(launch(2, 65), "too many");
    assert_eq!([launch(2, 64), it.wait()], [0, 0]);
}
