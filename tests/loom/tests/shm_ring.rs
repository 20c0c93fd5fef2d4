//! The ring of bytes in shared memory.

#[path = "../../../src/transport/shm/ring.rs"]
#[allow(dead_code)]
mod ring;

mod sys {
    pub mod shared {
        pub use std::ptr::copy_nonoverlapping as copy_non_temporal;
        pub use std::ptr::copy_nonoverlapping as copy_shared;
    }
}

use std::model::{self, Doorbell};
use std::sync::Arc;
use std::{models, thread};

use ring::{End, Signpost};

const CAPACITY: usize = 2;

fn main() {
    model::check(
        models![bytes_go_round_the_ring_and_no_sleeper_is_forgotten],
        &[],
    );
}

fn bytes_go_round_the_ring_and_no_sleeper_is_forgotten() {
    // SAFETY: a new memory file is all zeros too.
    let posts: Box<[Signpost; 2]> = Box::new(unsafe { std::mem::zeroed() });
    let mut bytes = [0; CAPACITY];
    let bytes = bytes.as_mut_ptr();
    model::watch(bytes, CAPACITY);
    // SAFETY: both outlive the ends.
    let [writer, reader] =
        [true, false].map(|it| unsafe { End::new(&*posts, bytes, CAPACITY, it) });
    let bells = Arc::<[Doorbell; 2]>::default();
    let its_bells = bells.clone();

    let writing =
        thread::spawn(move || transfer(&writer, &mut [1, 2, 3], &its_bells[0], &its_bells[1]));
    let mut read = [0; 3];
    transfer(&reader, &mut read, &bells[1], &bells[0]);
    assert_eq!(read, [1, 2, 3]);
    writing.join().unwrap();
}

/// As a worker does: it sleeps whenever it can do nothing.
fn transfer(end: &End, mut bytes: &mut [u8], ours: &Doorbell, theirs: &Doorbell) {
    while !bytes.is_empty() {
        let part = libc::iovec {
            iov_base: bytes.as_mut_ptr().cast(),
            iov_len: bytes.len(),
        };
        // SAFETY: the part is that slice.
        match unsafe { end.transfer(&[part], || theirs.ring()) }.unwrap() {
            0 if end.fall_asleep() => ours.wait(),
            count => bytes = &mut bytes[count..],
        }
    }
}
