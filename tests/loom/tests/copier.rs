//! The thread that copies between GPUs, fed through the real ring. A chunk is one byte there.

extern crate braid_loom as parking_lot;
extern crate braid_loom as rtrb;

#[path = "../../../src/transport/cuda_ipc/copier.rs"]
mod copier;
#[path = "copier/neighbours.rs"]
mod neighbours;
#[path = "../../../src/transport/shm/ring.rs"]
#[allow(dead_code)]
mod ring;

use std::model::{self, Doorbell, Plain};
use std::sync::Arc;
use std::{models, thread};

use braid_loom::{epoll, error};
use copier::{Copier, MappedRecv};
use neighbours::{inflow, protocol, runtime, sys, transport};
use ring::{End, Signpost};
use transport::stream::Pipe;
use transport::{Receiver, RecvPath};

/// The host's receive buffer, and what is rung after each delivery.
#[derive(Default)]
pub struct Imports {
    buffer: Plain,
    delivered: Doorbell,
}

fn main() {
    let models = models![
        a_chunk_wakes_the_copier,
        a_dropped_path_writes_no_more,
        what_arrived_before_a_failure_is_reported_before_it,
    ];
    // The ring's own model needs these.
    model::check(models, &["load(Acquire)", "store(position"]);
}

struct Rig {
    path: Option<MappedRecv>,
    _copier: Copier,
    sender: End,
    host: Arc<Imports>,
    _shared: Box<([Signpost; 2], [u8; 2])>,
}

impl Rig {
    fn new() -> Self {
        // SAFETY: a new memory file is all zeros too.
        let mut shared: Box<([Signpost; 2], [u8; 2])> = Box::new(unsafe { std::mem::zeroed() });
        let (posts, bytes) = (&raw const shared.0, shared.1.as_mut_ptr());
        // SAFETY: the rig drops the memory last.
        let [sender, end] = [true, false].map(|it| unsafe { End::new(posts, bytes, 2, it) });
        let (copier, host) = (Copier::default(), Arc::<Imports>::default());
        copier.start(&runtime::Handle).unwrap();
        let path = copier.path(&runtime::Handle, Pipe(end), Arc::default(), host.clone());
        Self {
            path: path.ok(),
            _copier: copier,
            sender,
            host,
            _shared: shared,
        }
    }

    fn send(&self, mut frame: u8) {
        let part = libc::iovec {
            iov_base: (&raw mut frame).cast(),
            iov_len: 1,
        };
        // SAFETY: the part is that byte.
        let sent = unsafe { self.sender.transfer(&[part], || epoll::set_readable(true)) };
        assert_eq!(sent.unwrap(), 1);
    }

    fn poll(&mut self, receiver: &mut Receiver) -> error::Result<()> {
        self.path.as_mut().unwrap().poll(0, receiver)
    }
}

fn a_chunk_wakes_the_copier() {
    let (mut rig, mut receiver) = (Rig::new(), Receiver::default());
    rig.send(inflow::CHUNK);
    rig.host.delivered.wait();
    rig.poll(&mut receiver).unwrap();
    assert_eq!((receiver.chunks, rig.host.buffer.read()), (1, 1));
}

fn a_dropped_path_writes_no_more() {
    let mut rig = Rig::new();
    rig.send(inflow::CHUNK);
    rig.path = None;
    rig.host.buffer.write(2);
}

fn what_arrived_before_a_failure_is_reported_before_it() {
    let (mut rig, mut receiver) = (Rig::new(), Receiver::default());
    rig.send(inflow::CHUNK);
    rig.send(inflow::GARBAGE);
    while rig.poll(&mut receiver).is_ok() {
        thread::yield_now();
    }
    assert_eq!(receiver.chunks, 1, "a chunk was lost");
}
