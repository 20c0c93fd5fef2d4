//! Lines of JSON between two processes of the command.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::{Domain, Socket, Type};

/// This is enough for the probes between two hosts with 32 ports each.
const MAX_LINE_BYTES: u64 = 16 << 20;
/// A write waits only while the other end reads nothing.
const WRITE_TIMEOUT: Duration = Duration::from_secs(30);

pub struct Channel {
    stream: BufReader<TimedStream>,
    command: &'static str,
    /// The other end's address, for messages.
    pub peer: String,
}

/// A stream whose reads end at one deadline. The socket's own timeout would start anew with each
/// byte that trickles in.
struct TimedStream {
    socket: Socket,
    deadline: Instant,
}

impl Channel {
    pub(super) fn new(socket: Socket, command: &'static str, peer: String) -> io::Result<Self> {
        socket.set_write_timeout(Some(WRITE_TIMEOUT))?;
        let deadline = Instant::now();
        Ok(Self {
            stream: BufReader::new(TimedStream { socket, deadline }),
            command,
            peer,
        })
    }

    /// Both ends of a channel within this process.
    pub fn pair(command: &'static str) -> io::Result<[Self; 2]> {
        let (a, b) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
        let end = |socket| Self::new(socket, command, "this host".into());
        Ok([end(a)?, end(b)?])
    }

    /// A failed write shows at the next read, after whatever reason the other end has given.
    pub fn send<T: Serialize>(&self, message: &T) {
        let _ = write(self.socket(), message);
    }

    pub fn receive<T: DeserializeOwned>(&mut self, limit: Duration) -> Result<T> {
        self.stream.get_mut().deadline = Instant::now() + limit;
        match read(&mut self.stream, self.command) {
            Ok(Some(message)) => Ok(message),
            Ok(None) => bail!("the other end hung up"),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                bail!("the other end was silent for {limit:.0?}")
            }
            Err(cause) => Err(cause.into()),
        }
    }

    /// The socket, for a thread that writes while another reads.
    pub fn socket(&self) -> &Socket {
        &self.stream.get_ref().socket
    }
}

pub fn write(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

/// `None` at the end of the stream.
pub fn read<T: DeserializeOwned>(
    stream: &mut impl BufRead,
    command: &str,
) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    if stream.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
        return Ok(None);
    }
    serde_json::from_slice(&line).map(Some).map_err(|_| {
        let message = format!("the other end is not this version of braid {command}");
        io::Error::new(ErrorKind::InvalidData, message)
    })
}

impl Read for TimedStream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        // A timeout below a microsecond would mean none at all.
        let left = self.deadline.saturating_duration_since(Instant::now());
        if left < Duration::from_millis(1) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.socket.set_read_timeout(Some(left))?;
        self.socket.read(bytes)
    }
}
