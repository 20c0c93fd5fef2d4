//! The application's streams and pinned pages in the mock libcuda. The types are those of gpu/driver.h.

use std::ffi::{CStr, c_int, c_void};

use super::Gpu;

/// It takes its steps on a thread of its own.
#[derive(Clone, Copy)]
pub struct Stream<'a> {
    gpu: &'a Gpu,
    handle: usize,
}

impl Gpu {
    pub fn create_stream(&self) -> Stream<'_> {
        // SAFETY: the type is right.
        let create =
            unsafe { self.function::<extern "C" fn() -> usize>(c"mock_gpu_create_stream") };
        Stream {
            gpu: self,
            handle: create(),
        }
    }

    /// How many ranges of host memory are registered.
    pub fn registered(&self) -> c_int {
        // SAFETY: it takes no argument.
        unsafe { self.call(c"mock_gpu_registered", &[]) }
    }
}

impl Stream<'_> {
    pub fn handle(&self) -> *mut c_void {
        self.handle as *mut c_void
    }

    pub fn is_idle(&self) -> bool {
        self.call(c"mock_gpu_queued_steps", false) == 0
    }

    /// While it is held it starts no step, as if a long kernel were ahead.
    pub fn hold(&self, held: bool) {
        self.call(c"mock_gpu_hold_stream", held);
    }

    pub fn capture(&self, capturing: bool) {
        self.call(c"mock_gpu_capture_stream", capturing);
    }

    fn call(&self, name: &CStr, flag: bool) -> c_int {
        // SAFETY: each takes the stream, and at most a flag.
        unsafe { self.gpu.call(name, &[self.handle, flag.into()]) }
    }
}
