//! The table through which workers find the host's receive buffers.

#[path = "../../../src/transport/stream/targets.rs"]
#[allow(dead_code, clippy::modulo_one)]
mod targets;

mod protocol {
    pub const SLOTS: usize = 1;
    pub const CHUNK_ALIGNMENT: u32 = 1;

    #[derive(Default)]
    pub struct Buffer {
        pub address: u64,
        pub len: u32,
        pub region: usize,
        pub on_gpu: bool,
        pub polled: bool,
        pub _others: (),
    }

    #[derive(Clone, Copy)]
    pub struct Chunk {
        pub slot: u64,
        pub offset: u32,
        pub len: u32,
    }
}

use std::model::{self, Plain};
use std::sync::Arc;
use std::{models, thread};

use braid_loom::error;
use protocol::{Buffer, Chunk};
use targets::Targets;

fn main() {
    model::check(
        models![a_buffer_is_written_only_between_its_grant_and_its_seal],
        &[],
    );
}

/// The chunks come at any time, as from a peer that lies. Both slots have one entry.
fn a_buffer_is_written_only_between_its_grant_and_its_seal() {
    let shared = Arc::<(Targets, [Plain; 2])>::default();
    let its_share = shared.clone();
    let worker = thread::spawn(move || {
        let (targets, buffers) = &*its_share;
        for slot in 0..2 {
            if let Ok(claim) = targets.claim(Chunk {
                slot,
                offset: 0,
                len: 1,
            }) {
                assert_eq!(claim.place.address, 100 + slot, "another slot's buffer");
                buffers[slot as usize].write(2);
                targets.release(claim);
            }
        }
    });
    let (targets, buffers) = &*shared;
    for (slot, buffer) in (0..).zip(buffers) {
        buffer.write(1);
        let granted = Buffer {
            address: 100 + slot,
            len: 1,
            ..Buffer::default()
        };
        // SAFETY: nothing uses the address.
        unsafe { targets.expose(slot, &granted) };
        if targets.seal(slot).is_err() {
            break;
        }
        buffer.write(3);
    }
    worker.join().unwrap();
}
