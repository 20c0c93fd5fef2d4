//! One end of a connection with its registered memory, and calls that wait.

use std::ops::{Deref, Range};
use std::sync::Mutex;

use nccl_plugin_host::{
    Buffer, Comm, Connecting, Listener, Memory, Net, RecvComm, Region, Request, SendComm, Slice,
};
use testkit::rig::{carry, finish};
use testkit::{eventually, until};

/// What memory holds where no message belongs.
pub const BLANK: u8 = 0xEE;

static MEMORY: Mutex<Memory> = Mutex::new(Memory::Host);

pub struct Endpoint<C> {
    pub comm: C,
    pub buffer: Buffer,
    pub region: Region,
}

pub type Sender = Endpoint<SendComm>;
pub type Receiver = Endpoint<RecvComm>;

/// Both ends in one process.
pub struct Loopback {
    pub sender: Sender,
    pub receiver: Receiver,
}

impl<C: Deref<Target = Comm>> Endpoint<C> {
    pub fn new(comm: C, bytes: usize) -> Self {
        let buffer = allocate(bytes);
        let region = comm.register(&buffer).unwrap();
        Self {
            comm,
            buffer,
            region,
        }
    }

    #[track_caller]
    pub fn wait(&self, mut request: Request) -> Vec<usize> {
        finish(&self.comm, &mut request).unwrap()
    }

    /// Deregisters and unmaps the memory, as NCCL does before it closes.
    pub fn release(self) -> C {
        self.comm.dereg_mr(self.region).unwrap();
        self.comm
    }
}

impl Sender {
    #[track_caller]
    pub fn post(&self, message: Slice<'_>) -> Request {
        until("isend", || self.comm.isend(message).unwrap())
    }

    /// The part `range` of the memory, filled with the pattern of `seed`.
    pub fn message(&self, range: Range<usize>, seed: usize) -> Slice<'_> {
        self.buffer.fill_pattern(range.clone(), seed as u64);
        self.region.slice(range)
    }

    #[track_caller]
    pub fn send(&self, len: usize, seed: usize) {
        assert_eq!(self.wait(self.post(self.message(0..len, seed))), [len]);
    }

    pub fn close(self) {
        self.release().close().unwrap();
    }
}

impl Receiver {
    #[track_caller]
    pub fn post(&self, group: &[Slice<'_>]) -> Request {
        until("irecv", || self.comm.irecv(group).unwrap())
    }

    #[track_caller]
    pub fn receive(&self, len: usize, seed: usize) {
        assert_eq!(self.wait(self.post(&[self.region.all()])), [len]);
        self.expect(0..len, seed);
    }

    #[track_caller]
    pub fn expect(&self, range: Range<usize>, seed: usize) {
        expect_pattern(&self.buffer, range, seed);
    }

    pub fn close(self) {
        self.release().close().unwrap();
    }
}

impl Loopback {
    pub fn new(net: &Net, bytes: usize) -> Self {
        Self::of(net.connect_to_self(0, 0).unwrap(), bytes)
    }

    /// Drives both halves of a set-up in turn, and closes the listener.
    #[track_caller]
    pub fn join(connecting: &mut Connecting, mut listener: Listener, bytes: usize) -> Self {
        let (mut sender, mut receiver) = (None, None);
        eventually("connect and accept", || {
            sender = sender.take().or_else(|| connecting.poll().unwrap());
            receiver = receiver.take().or_else(|| listener.accept().unwrap());
            sender.is_some() && receiver.is_some()
        });
        let link = Self::of(sender.zip(receiver).unwrap(), bytes);
        listener.close().unwrap();
        link
    }

    pub fn of((sender, receiver): (SendComm, RecvComm), bytes: usize) -> Self {
        Self {
            sender: Sender::new(sender, bytes),
            receiver: Receiver::new(receiver, bytes),
        }
    }

    #[track_caller]
    pub fn carry(&self, len: usize, seed: usize) {
        let message = self.sender.message(0..len, seed);
        assert_eq!(self.transfer(message, self.receiver.region.all()), len);
        self.receiver.expect(0..len, seed);
    }

    /// Drives both ends in turn, and gives the length that the receiver reports.
    #[track_caller]
    pub fn transfer(&self, message: Slice<'_>, target: Slice<'_>) -> usize {
        let (sender, receiver) = (&self.sender.comm, &self.receiver.comm);
        carry(sender, receiver, message, target, false).unwrap()
    }

    /// Carries one checked message, and closes.
    #[track_caller]
    pub fn finish(self, len: usize, seed: usize) {
        self.carry(len, seed);
        self.close();
    }

    pub fn close(self) {
        self.sender.close();
        self.receiver.close();
    }
}

/// Where this process's later buffers lie.
pub fn use_memory(memory: Memory) {
    *MEMORY.lock().unwrap() = memory;
}

/// A buffer in the target's kind of memory.
pub fn allocate(bytes: usize) -> Buffer {
    let memory = *MEMORY.lock().unwrap();
    Buffer::allocate(memory, bytes).unwrap()
}

/// The `len` bytes at the start of slot `index`, where slots are `size` apart.
pub fn slot(index: usize, size: usize, len: usize) -> Range<usize> {
    index * size..index * size + len
}

#[track_caller]
pub fn expect_pattern(buffer: &Buffer, range: Range<usize>, seed: usize) {
    if let Some(offset) = buffer.pattern_mismatch(range.clone(), seed as u64) {
        panic!("message {seed} in {range:?} is wrong at byte {offset}");
    }
}

#[track_caller]
pub fn expect_blank(buffer: &Buffer, range: Range<usize>) {
    let blank = buffer.to_vec(range.clone()) == vec![BLANK; range.len()];
    assert!(blank, "something wrote to {range:?}");
}
