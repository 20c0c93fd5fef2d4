//! A kernel that spins until a message has arrived, as NCCL's does.

use std::ffi::CString;
use std::ptr::null_mut;
use std::time::Duration;

use cudarc::driver::sys as cu;
use testkit::eventually;

use crate::memory::pinned_memory;

pub const LINE_BYTES: usize = 128;
const THREADS: usize = 256;
/// The kernel gives up after this long, so a deadlock ends by itself.
const LIMIT: Duration = Duration::from_secs(3);

/// The kernel sets a field to 1.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Report {
    started: u32,
    pub gave_up: u32,
    pub flag_before_data: u32,
}

pub struct Watcher {
    function: cu::CUfunction,
    stream: cu::CUstream,
    report: *mut Report,
}

/// The bytes that a watcher of this `round` waits for. No two rounds share a word.
pub fn message(len: usize, round: u64) -> Vec<u8> {
    let words = (first_word(round)..).flat_map(u64::to_le_bytes);
    words.take(len).collect()
}

fn first_word(round: u64) -> u64 {
    (round + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 1
}

impl Watcher {
    pub fn load() -> Self {
        let source = CString::new(include_str!("watcher.ptx")).unwrap();
        let (mut module, mut function, mut stream) = (null_mut(), null_mut(), null_mut());
        let flags = cu::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        cuda!(cuModuleLoadData(&mut module, source.as_ptr().cast()));
        cuda!(cuModuleGetFunction(
            &mut function,
            module,
            c"watch".as_ptr()
        ));
        cuda!(cuStreamCreate(&mut stream, flags));
        Self {
            function,
            stream,
            report: pinned_memory(size_of::<Report>()).cast(),
        }
    }

    /// Runs `deliver` while the kernel waits for the `message` of that `len` and `round`.
    pub fn watch(&self, buffer: *mut u8, len: usize, round: u64, deliver: impl FnOnce()) -> Report {
        // SAFETY: the report is pinned memory of ours, and no kernel runs.
        unsafe { self.report.write_volatile(Report::default()) };
        // Copies in the application's context would queue behind the second.
        for _ in 0..2 {
            self.launch(buffer, len / LINE_BYTES, round);
        }
        eventually("the kernel's start", || self.report().started != 0);
        deliver();
        cuda!(cuStreamSynchronize(self.stream));
        self.report()
    }

    fn launch(&self, buffer: *mut u8, lines: usize, round: u64) {
        let (first, limit) = (first_word(round), LIMIT.as_nanos() as u64);
        let mut values = [
            buffer as u64,
            lines as u64,
            first,
            limit,
            self.report as u64,
        ];
        let mut parameters = values.each_mut().map(|value| (&raw mut *value).cast());
        let (blocks, threads) = (lines.div_ceil(THREADS) as u32, THREADS as u32);
        let (function, stream, list) = (self.function, self.stream, parameters.as_mut_ptr());
        cuda!(cuLaunchKernel(
            function,
            blocks,
            1,
            1,
            threads,
            1,
            1,
            0,
            stream,
            list,
            null_mut()
        ));
    }

    fn report(&self) -> Report {
        // SAFETY: the report is pinned memory of ours, and any bits are valid in it.
        unsafe { self.report.read_volatile() }
    }
}
