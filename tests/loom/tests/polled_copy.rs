//! The copy into a host buffer that a GPU polls for LL128 flags.

#[path = "../../../src/memory/copy.rs"]
#[allow(dead_code)]
mod copy;

mod protocol {
    pub struct Buffer {
        pub address: u64,
        pub len: u32,
        pub on_gpu: bool,
        pub polled: bool,
    }
}

/// No GPU memory takes part.
mod sys {
    pub mod shared {
        pub use std::ptr::copy_nonoverlapping as copy_shared;
    }

    pub mod staging {
        use crate::error::Result;

        pub const BOUNCE_BYTES: usize = 0;

        pub enum Stager {}

        impl Stager {
            pub unsafe fn scatter(&self, _: impl Sized, _: &[u8]) -> Result<usize> {
                match *self {}
            }

            pub unsafe fn copy_in(&self, _: u64, _: &[u8], _: bool) -> Result<()> {
                match *self {}
            }

            pub unsafe fn copy_out(&self, _: u64, _: &mut [u8]) -> Result<()> {
                match *self {}
            }
        }
    }
}

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::{model, models, thread};

use braid_loom::error;

enum Region {}

impl Region {
    unsafe fn of(_: &protocol::Buffer) -> Option<&Self> {
        None
    }

    fn stager(&self) -> Option<&Arc<sys::staging::Stager>> {
        None
    }
}

#[derive(Default)]
#[repr(align(64))]
struct Line([AtomicU64; 8]);

fn main() {
    model::check(models![a_flag_is_never_seen_before_its_line], &[]);
}

fn a_flag_is_never_seen_before_its_line() {
    let line = Arc::<Line>::default();
    let address = line.0.as_ptr() as u64;
    // SAFETY: the line outlives the thread.
    let worker = thread::spawn(move || unsafe { copy::copy_in(address, &[1; 64], true) });
    let [data @ .., flag] = &line.0;
    if flag.load(Acquire) != 0 {
        assert!(
            data.iter().all(|word| word.load(Relaxed) != 0),
            "a flag came early"
        );
    }
    worker.join().unwrap();
}
