//! A socket that tasks can wait on.

use std::io::{self, ErrorKind::UnexpectedEof};
use std::os::fd::{AsRawFd, OwnedFd};

use super::{Edges, Handle, Watch};
use crate::sys::epoll::{HUNG_UP, READABLE, WRITABLE};
use crate::sys::fork::CloseOnFork;
use crate::sys::socket::{ConnectTarget, Received, Socket};

pub struct Stream {
    // The watch comes first, so that it is dropped before the socket is closed.
    _watch: Watch,
    edges: Edges,
    socket: Socket,
}

impl Stream {
    pub fn new(runtime: &Handle, socket: Socket) -> io::Result<Self> {
        let (_watch, edges) = runtime.watch(socket.as_raw_fd(), READABLE | WRITABLE | HUNG_UP)?;
        Ok(Self {
            _watch,
            edges,
            socket,
        })
    }

    pub async fn connect(runtime: &Handle, target: &ConnectTarget) -> io::Result<Self> {
        let mut this = Self::new(runtime, Socket::connect(target)?)?;
        while !this.socket.is_connected()? {
            this.edges.next().await;
        }
        Ok(this)
    }

    pub async fn accept(&mut self) -> io::Result<Socket> {
        loop {
            match self.socket.accept() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => self.edges.next().await,
                other => return other,
            };
        }
    }

    /// Returns once anything may have happened since the last wait.
    pub async fn edge(&mut self) {
        self.edges.next().await;
    }

    pub async fn read_exact(&mut self, mut buffer: &mut [u8]) -> io::Result<()> {
        while !buffer.is_empty() {
            match self.socket.receive(buffer)? {
                Received::Bytes(count) => buffer = &mut buffer[count..],
                Received::Nothing => _ = self.edges.next().await,
                Received::End => return Err(io::Error::new(UnexpectedEof, "the peer hung up")),
            }
        }
        Ok(())
    }

    pub async fn write_all(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            match self.socket.send(bytes)? {
                0 => _ = self.edges.next().await,
                count => bytes = &bytes[count..],
            }
        }
        Ok(())
    }

    pub async fn receive_descriptor(&mut self) -> io::Result<CloseOnFork<OwnedFd>> {
        loop {
            match self.socket.receive_descriptor()? {
                Some(fd) => return Ok(fd),
                None => self.edges.next().await,
            };
        }
    }

    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    pub fn into_socket(self) -> Socket {
        self.socket
    }
}
