//! The host's side of the kernels' queue, and of a channel's gates. The GPU's side imitates
//! `braid_device.h`, with the weakest orderings that its fences give.

#[path = "../../../src/api/channel/counters.rs"]
#[allow(dead_code)]
mod gates;
#[path = "../../../src/api/queue/ring.rs"]
#[allow(dead_code)]
mod ring;

mod api {
    use std::sync::Arc;
    use std::sync::atomic::AtomicU64;

    pub use braid_loom::error::Result;

    /// It has the one block that it allocates.
    pub struct Connection(pub Memory);

    #[derive(Clone)]
    pub struct Memory(pub Arc<[AtomicU64]>);

    pub struct Permissions;

    impl Permissions {
        pub const NONE: Self = Self;
    }

    impl Memory {
        pub fn as_ptr(&self) -> *const AtomicU64 {
            self.0.as_ptr()
        }
    }

    pub mod words {
        use super::*;

        pub fn allocate(connection: &Connection, _: usize, _: Permissions) -> Result<Memory> {
            Ok(connection.0.clone())
        }

        pub fn word(memory: &Memory, offset: usize) -> &AtomicU64 {
            &memory.0[offset / 8]
        }
    }
}

mod sys {
    pub mod application {
        use crate::api::Result;

        pub struct AppContext;
        pub struct Pin(u64);

        impl AppContext {
            pub fn current() -> Result<Self> {
                Ok(Self)
            }
        }

        impl Pin {
            pub fn new(_: AppContext, address: u64, _: usize) -> Result<Self> {
                Ok(Self(address))
            }

            pub fn device_address(&self) -> u64 {
                self.0
            }
        }
    }
}

use std::model::{self, Plain};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::{models, thread};

use api::{Connection, Memory};
use gates::{Gate, Gates};
use ring::Ring;

// The words of `braid_device_queue_t`, and of its one entry.
const TAKEN: usize = 1;
const DONE: usize = 2;
const HAS_FAILED: usize = 3;
const RESERVED: usize = 16;
const NUMBER: usize = 32;
const AMOUNT: usize = NUMBER + 6;

fn main() {
    let models = models![
        entries_arrive_whole_through_one_place,
        a_flush_frees_the_source_and_sees_what_was_done_before_a_fault,
        a_gate_hands_a_buffer_over,
    ];
    // A kernel's launch comes after the queue's making.
    model::check(models, &["store(capacity"]);
}

fn connection() -> Connection {
    Connection(Memory((0..128).map(|_| AtomicU64::new(0)).collect()))
}

/// `braid_post_`, which gives up where that would wait for room.
fn post(queue: &[AtomicU64], amount: u64) -> bool {
    let place = queue[RESERVED].fetch_add(1, AcqRel);
    let has_room = place == queue[TAKEN].load(Acquire);
    if has_room {
        queue[AMOUNT].store(amount, Relaxed);
        queue[NUMBER].store(place + 1, Release);
    }
    has_room
}

/// Loom never lets a load see a later store. So the `Plain` stands for the host's loads of the first
/// entry, which must precede the stores of the second.
fn entries_arrive_whole_through_one_place() {
    let (connection, first) = (connection(), Arc::<Plain>::default());
    let mut ring = Ring::new(&connection, 1).unwrap();
    let (queue, its_first) = (connection.0.0, first.clone());
    let kernel = thread::spawn(move || {
        post(&queue, 11);
        if post(&queue, 22) {
            its_first.write(1);
        }
    });
    first.read();
    for amount in [11, 22] {
        let Some(entry) = ring.take() else { break };
        assert_eq!(entry.amount, amount, "a torn entry");
    }
    kernel.join().unwrap();
}

fn a_flush_frees_the_source_and_sees_what_was_done_before_a_fault() {
    let (connection, source) = (connection(), Arc::<Plain>::default());
    let mut ring = Ring::new(&connection, 1).unwrap();
    let (queue, its_source) = (connection.0.0, source.clone());
    let kernel = thread::spawn(move || {
        its_source.write(1);
        post(&queue, 11);
        // One round of `braid_device_flush_for`.
        let has_failed = queue[HAS_FAILED].load(Acquire) != 0;
        let is_done = queue[DONE].load(Acquire) == 1;
        if is_done {
            its_source.write(2);
        }
        assert!(
            is_done || !has_failed,
            "a finished write is reported as failed"
        );
    });
    if ring.take().is_some() {
        assert_eq!(source.read(), 1);
        ring.set_done(1);
        ring.set_failed();
    }
    kernel.join().unwrap();
}

fn a_gate_hands_a_buffer_over() {
    let shared = Arc::new((Gates::new(&connection()).unwrap(), Plain::default()));
    let its_share = shared.clone();
    let lane = thread::spawn(move || {
        its_share.1.write(1);
        its_share.0.set(Gate::Filled, 1);
    });
    if shared.0.get(Gate::Filled) == 1 {
        assert_eq!(shared.1.read(), 1);
    }
    lane.join().unwrap();
}
