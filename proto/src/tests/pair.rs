//! A sender and a receiver joined by queues that a test drains in any order.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use crate::error::Result;
use crate::frame::Frame;
use crate::migration::EagerMessage;
use crate::*;

pub const INLINE: InlineLimits = InlineLimits {
    message: 32 << 10,
    run: 48 << 10,
};
pub const TCP: Striping = Striping {
    inline: Some(INLINE),
    min_chunk: 32 << 10,
    max_chunk: 48 << 10,
    chunks_per_path: 1,
    window: 100 << 10,
    maps: false,
};
pub const VERBS: Striping = Striping {
    inline: None,
    min_chunk: 0,
    ..TCP
};
/// A buffer's address is its index times this.
const SPACING: u64 = 1 << 32;

#[derive(Default)]
pub struct Memory {
    pub buffers: Vec<Vec<u8>>,
    pub exposed: HashMap<u64, usize>,
}

impl RecvMemory for Rc<RefCell<Memory>> {
    fn copy(&mut self, buffer: &Buffer, bytes: &[u8]) {
        self.borrow_mut().buffers[(buffer.address / SPACING) as usize][..bytes.len()]
            .copy_from_slice(bytes);
    }

    fn target(&self, _: u64, _: &Buffer) -> Target {
        Target::default()
    }

    fn is_direct(&self) -> bool {
        true
    }

    fn can_expose(&mut self, _: &Buffer) -> bool {
        true
    }

    fn expose(&mut self, slot: u64, buffer: &Buffer) {
        let index = (buffer.address / SPACING) as usize;
        self.borrow_mut().exposed.insert(slot, index);
    }

    fn seal(&mut self, slot: u64, _: u32) -> Result<Sealed> {
        let index = self.borrow_mut().exposed.remove(&slot);
        assert!(index.is_some(), "only a granted buffer is sealed");
        Ok(Sealed::InPlace)
    }
}

/// A buffer in host memory.
pub fn buffer(address: u64, len: usize) -> Buffer {
    Buffer {
        address,
        len: len as u32,
        ..Buffer::default()
    }
}

pub struct Pair {
    pub sender: Sender,
    pub receiver: Receiver<Rc<RefCell<Memory>>>,
    pub memory: Rc<RefCell<Memory>>,
    sent: Vec<Vec<u8>>,
    pub paths: Vec<VecDeque<(Frame, Vec<u8>)>>,
    pub replies: VecDeque<Frame>,
    grant_requests: VecDeque<Frame>,
    chunks_read: Vec<u64>,
}

impl Pair {
    pub fn new(striping: Striping, paths: usize) -> Self {
        let memory = Rc::<RefCell<Memory>>::default();
        let mut pair = Self {
            sender: Sender::default(),
            receiver: Receiver::new(memory.clone()),
            memory,
            sent: Vec::new(),
            paths: vec![VecDeque::new(); paths],
            replies: VecDeque::new(),
            grant_requests: VecDeque::new(),
            chunks_read: vec![0; paths],
        };
        let commit = pair.sender.commit(pair.receiver.watermark(), true);
        let resume = pair
            .receiver
            .on_commit(commit, true, || pair.memory.clone());
        pair.sender
            .on_resume(&resume.unwrap(), striping, true)
            .unwrap();
        for _ in 0..paths {
            pair.sender.add_path(0);
            pair.receiver.add_path();
        }
        pair
    }

    pub fn set_window(&mut self, blocks: u32) {
        self.receiver.resize_window(blocks);
        self.sender.eager.resize_window(blocks);
    }

    pub fn send(&mut self, tag: i32, bytes: &[u8]) -> Option<RequestId> {
        let source = buffer(self.sent.len() as u64 * SPACING, bytes.len());
        let request = self.sender.send(tag, source).unwrap();
        self.sender
            .save_eager(|_, copy| copy.copy_from_slice(bytes));
        self.sent.extend(request.map(|_| bytes.to_vec()));
        self.grant_requests.extend(self.sender.grant_request());
        self.pump();
        request
    }

    /// Returns the request, and the index of its first buffer.
    pub fn post(&mut self, group: &[(i32, usize)]) -> Option<(RequestId, usize)> {
        let first = self.memory.borrow().buffers.len();
        let mut buffers = Vec::new();
        for (index, &(tag, len)) in (first as u64..).zip(group) {
            self.memory.borrow_mut().buffers.push(vec![0; len]);
            buffers.push((tag, buffer(index * SPACING, len)));
        }
        let request = self.receiver.post(&buffers).unwrap();
        self.pump();
        Some((request?, first))
    }

    fn pump(&mut self) {
        while let Some((path, transmit)) = self.sender.poll_transmit() {
            let Buffer { address, len, .. } = transmit.source;
            let message = &self.sent[(address / SPACING) as usize];
            let bytes = message[(address % SPACING) as usize..][..len as usize].to_vec();
            match transmit.header {
                Frame::Eager(header) if path == 0 => self.sender.on_eager_written(header.number),
                _ => {
                    self.chunks_read[path] += 1;
                    self.sender.on_read(path, self.chunks_read[path]);
                }
            }
            self.paths[path].push_back((Frame::decode(transmit.header.encode()).unwrap(), bytes));
        }
        self.replies
            .extend(std::iter::from_fn(|| self.receiver.next_grant()).map(Frame::Grant));
        self.replies
            .extend(std::iter::from_fn(|| self.receiver.next_reply()));
    }

    /// Delivers the oldest frame of a queue. The paths come first, then the replies, then the grant
    /// requests.
    pub fn deliver(&mut self, queue: usize) -> Result<bool> {
        if queue == self.paths.len() {
            let Some(frame) = self.replies.pop_front() else {
                return Ok(false);
            };
            self.sender.on_frame(Frame::decode(frame.encode())?)?;
        } else if queue > self.paths.len() {
            let Some(frame) = self.grant_requests.pop_front() else {
                return Ok(false);
            };
            self.receiver.on_frame(frame)?;
        } else {
            match self.paths[queue].pop_front() {
                Some((Frame::Eager(header), bytes)) if header.is_bulk => {
                    let bytes = bytes[..].into();
                    let message = Box::new(EagerMessage { header, bytes });
                    self.receiver.on_bulk_eager(queue, message)?;
                }
                Some((Frame::Eager(header), bytes)) => self.receiver.on_eager(header, &bytes)?,
                Some((Frame::Chunk(chunk), bytes)) => {
                    assert!(chunk.offset.is_multiple_of(CHUNK_ALIGNMENT));
                    let index = self.memory.borrow().exposed[&chunk.slot];
                    self.memory.borrow_mut().buffers[index][chunk.offset as usize..][..bytes.len()]
                        .copy_from_slice(&bytes);
                    self.receiver
                        .on_chunk(queue, chunk.slot, chunk.len, chunk.total())?;
                }
                _ => return Ok(false),
            }
        }
        self.pump();
        Ok(true)
    }

    pub fn drain(&mut self) {
        while (0..self.paths.len() + 2).any(|queue| self.deliver(queue).unwrap()) {}
    }
}
