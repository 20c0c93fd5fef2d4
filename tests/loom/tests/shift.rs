//! How a bulk stream's worker falls asleep, is woken, and tells of its progress.

#[path = "../../../src/transport/stream/shift.rs"]
mod shift;

use std::model::{self, Doorbell, Plain};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{models, thread};

use braid_loom::RingBuffer;
use shift::Shift;

fn main() {
    model::check(
        models![every_piece_is_written_and_its_buffer_then_free],
        &[],
    );
}

#[derive(Default)]
struct Stream {
    shift: Shift,
    buffers: [Plain; 3],
    seat: Doorbell,
    is_armed: AtomicBool,
}

impl Stream {
    fn arm(&self) {
        assert!(!self.is_armed.swap(true, Relaxed), "armed twice");
        self.seat.ring();
    }
}

fn every_piece_is_written_and_its_buffer_then_free() {
    let (mut posted, mut pieces) = RingBuffer::<usize>::new(3);
    let stream = Arc::<Stream>::default();
    let its_stream = stream.clone();
    let worker = thread::spawn(move || {
        let (stream, mut written) = (its_stream, 0);
        while written < stream.buffers.len() {
            stream.seat.wait();
            stream.is_armed.swap(false, Relaxed);
            while let Ok(piece) = pieces.pop() {
                stream.buffers[piece].read();
                written += 1;
            }
            stream.shift.set_chunks_written(written as u64);
            if !stream.shift.end(|| pieces.is_empty()) {
                stream.arm();
            }
        }
    });
    for piece in 0..stream.buffers.len() {
        posted.push(piece);
        if stream.shift.begin() {
            stream.arm();
        }
    }
    for buffer in &stream.buffers[..stream.shift.chunks_written() as usize] {
        buffer.write(1);
    }
    worker.join().unwrap();
}
