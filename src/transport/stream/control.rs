//! The stream that carries the receiver's replies, and the sender's grant requests.

use std::os::fd::{AsRawFd, RawFd};

use super::{Pipe, broken, ended};
use crate::error::Result;
use crate::protocol::SLOTS;
use crate::protocol::frame::{FRAME_BYTES, Frame};
use crate::sys::resident;
use crate::sys::socket::Received;
use crate::transport::AckProgress;

const INBOX_BYTES: usize = 32 * FRAME_BYTES;

pub struct Control {
    pipe: Pipe,
    inbox: [u8; INBOX_BYTES],
    buffered: usize,
    outbox: Vec<u8>,
    /// The kernel holds frames that it has been told not to send yet.
    has_queued: bool,
    has_ended: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Flush {
    Now,
    /// For TCP only. The kernel keeps the frames until the next flush or the process's exit.
    Deferred,
}

impl Control {
    /// A sender has one grant request out at a time. Its socket resets when it is closed, since
    /// that request need not be delivered then.
    pub fn of_sender(pipe: Pipe) -> Self {
        pipe.socket.reset_on_close(true);
        Self::new(pipe, 2)
    }

    /// The socket closes in an orderly way, so that the kernel delivers the last acknowledgements
    /// even after this process has exited.
    pub fn of_receiver(pipe: Pipe) -> Self {
        Self::new(pipe, 2 * SLOTS)
    }

    fn new(pipe: Pipe, frames: usize) -> Self {
        Self {
            pipe,
            inbox: [0; INBOX_BYTES],
            buffered: 0,
            outbox: Vec::with_capacity(frames * FRAME_BYTES),
            has_queued: false,
            has_ended: false,
        }
    }

    pub fn push(&mut self, frame: Frame) {
        self.outbox.extend_from_slice(&frame.encode());
    }

    pub fn has_unsent(&self) -> bool {
        !self.outbox.is_empty() || self.has_queued
    }

    /// The protocol bounds what can be unread to less than a socket holds, so one call sends all.
    pub fn flush(&mut self, when: Flush) -> Result<()> {
        if !self.outbox.is_empty() {
            let taken = match when {
                Flush::Now => self.pipe.send(&self.outbox),
                Flush::Deferred => self.pipe.socket.queue(&self.outbox),
            };
            self.outbox.drain(..taken.map_err(broken)?);
            self.has_queued = when == Flush::Deferred;
        } else if when == Flush::Now && std::mem::take(&mut self.has_queued) {
            self.pipe.socket.push().map_err(broken)?;
        }
        Ok(())
    }

    /// Passes every frame that has arrived to `on_frame`.
    pub fn read(&mut self, mut on_frame: impl FnMut(Frame) -> Result<()>) -> Result<()> {
        while self.read_once(&mut on_frame)? > INBOX_BYTES - FRAME_BYTES {}
        Ok(())
    }

    /// Like [`Control::read`], but goes on until the socket itself says that it is empty. A short
    /// read does not show the end of the stream, and epoll reports each edge only once.
    pub fn read_all(&mut self, mut on_frame: impl FnMut(Frame) -> Result<()>) -> Result<()> {
        while self.read_once(&mut on_frame)? > 0 || !self.pipe.request_wakeup() {}
        Ok(())
    }

    /// Whether the peer's kernel may still deliver frames, even if its process has exited.
    pub fn may_deliver_more(&self) -> bool {
        !self.has_ended && !self.pipe.socket.is_local()
    }

    pub fn ack_progress(&self) -> Result<AckProgress> {
        Ok(self.pipe.sample()?.0)
    }

    pub fn trim(&mut self) {
        resident::release_spare(&mut self.outbox);
        self.pipe.trim();
    }

    /// Returns the number of bytes read.
    fn read_once(&mut self, on_frame: &mut impl FnMut(Frame) -> Result<()>) -> Result<usize> {
        let received = self.pipe.receive(&mut self.inbox[self.buffered..]);
        self.has_ended |= matches!(received, Err(_) | Ok(Received::End));
        let count = match received.map_err(broken)? {
            Received::Bytes(count) => count,
            Received::Nothing => return Ok(0),
            Received::End => return Err(ended()),
        };
        let end = self.buffered + count;
        self.buffered = end % FRAME_BYTES;
        for frame in &self.inbox.as_chunks().0[..end / FRAME_BYTES] {
            on_frame(Frame::decode(*frame)?)?;
        }
        self.inbox.copy_within(end - self.buffered..end, 0);
        Ok(count)
    }
}

impl AsRawFd for Control {
    fn as_raw_fd(&self) -> RawFd {
        self.pipe.as_raw_fd()
    }
}
