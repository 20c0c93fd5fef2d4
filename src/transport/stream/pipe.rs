//! The carrier of a stream's bytes: a socket, or shared memory with a socket for wake-ups.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

use super::{Permit, broken, ended};
use crate::error::Result;
use crate::sys::epoll::{READABLE, WRITABLE};
use crate::sys::socket::{Received, Socket, part};
use crate::transport::shm::{Channel, Source};
use crate::transport::{AckProgress, StreamSample};

/// No call on a pipe blocks.
pub struct Pipe {
    // This is dropped first, so that the buffers are revoked before the peer sees the socket close.
    channel: Option<Channel>,
    pub socket: Arc<Socket>,
    /// An optional stream's share of the [`Quota`](super::Quota).
    pub permit: Option<Permit>,
}

impl Pipe {
    pub fn new(socket: Socket, channel: Option<Channel>) -> Self {
        Self {
            channel,
            socket: Arc::new(socket),
            permit: None,
        }
    }

    /// A second pipe on the same TCP socket, for the bytes that go the other way.
    pub fn other_direction(&self) -> Self {
        Self {
            channel: None,
            socket: self.socket.clone(),
            permit: None,
        }
    }

    /// Whether the receiver can read the sender's buffers itself.
    pub fn can_pull(&self) -> bool {
        self.channel.as_ref().is_some_and(Channel::can_pull)
    }

    /// The receiver must call this before it accepts the stream.
    pub fn refuse_pulls(&self) {
        self.channel.iter().for_each(Channel::refuse_pulls);
    }

    /// Whether the sender has revoked its buffers.
    pub fn is_revoked(&self) -> bool {
        self.channel.as_ref().is_none_or(Channel::is_revoked)
    }

    /// Gives back the pages of the outgoing ring, if the peer has read everything.
    pub(super) fn trim(&mut self) {
        self.channel.iter_mut().for_each(Channel::trim);
    }

    pub(super) fn source(&self) -> Option<&Source> {
        self.channel.as_ref()?.source.as_ref()
    }

    /// Returns the number of bytes taken, which may be zero.
    pub(super) fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        match &self.channel {
            None => self.socket.send(bytes),
            // SAFETY: the part is the borrowed slice, which may be read.
            Some(channel) => unsafe {
                channel.send(&[part(bytes.as_ptr() as u64, bytes.len())], &self.socket)
            },
        }
    }

    /// # Safety
    /// The caller may read every part.
    pub(super) unsafe fn send_parts(&self, parts: &[libc::iovec]) -> io::Result<usize> {
        match &self.channel {
            None => self.socket.send_parts(parts),
            // SAFETY: the caller may read every part.
            Some(channel) => unsafe { channel.send(parts, &self.socket) },
        }
    }

    /// `buffer` must not be empty.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<Received> {
        match &self.channel {
            None => self.socket.receive(buffer),
            // SAFETY: the part is the borrowed slice, which may be written.
            Some(channel) => unsafe {
                let parts = [part(buffer.as_mut_ptr() as u64, buffer.len())];
                channel.receive(&parts, &self.socket)
            },
        }
    }

    /// # Safety
    /// The caller may write every part.
    pub(super) unsafe fn receive_parts(&self, parts: &[libc::iovec]) -> io::Result<Received> {
        // SAFETY: the caller may write every part.
        unsafe {
            match &self.channel {
                None => self.socket.receive_parts(parts),
                Some(channel) => channel.receive(parts, &self.socket),
            }
        }
    }

    /// The socket event that a worker must wait for, to find the pipe [`READABLE`] or [`WRITABLE`].
    pub(super) fn interest(&self, wanted: u32) -> u32 {
        match &self.channel {
            None => wanted,
            Some(channel) if channel.request_wakeup(wanted == WRITABLE, true, &self.socket) => {
                READABLE
            }
            // The ring is ready now. The socket is always writable, so the wait ends at once.
            Some(_) => WRITABLE,
        }
    }

    /// Called after a read that found nothing. Returns true if the next bytes will make the socket
    /// readable, and false if the caller must read again now.
    pub fn request_wakeup(&self) -> bool {
        self.channel
            .as_ref()
            .is_none_or(|channel| channel.request_wakeup(false, false, &self.socket))
    }

    pub(super) fn sample(&self) -> Result<StreamSample> {
        let delivery = self.socket.delivery().map_err(broken)?;
        let progress = if !delivery.is_open {
            return Err(self.socket.take_error().map_or_else(ended, broken));
        } else if delivery.is_complete {
            AckProgress::Idle
        } else if delivery.is_blocked {
            AckProgress::Blocked
        } else {
            AckProgress::Busy {
                acknowledged: delivery.acknowledged,
                stride: 0,
            }
        };
        Ok((progress, delivery.flow))
    }
}

impl AsRawFd for Pipe {
    fn as_raw_fd(&self) -> RawFd {
        self.socket.as_raw_fd()
    }
}
