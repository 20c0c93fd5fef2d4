//! How the command connects to itself on another host, and the lines of JSON that the two exchange.

use std::collections::VecDeque;
use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use serde::de::DeserializeOwned;
use socket2::SockRef;

const SMALLEST_SEGMENT: u32 = 536;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// This is enough for the probes between two hosts with 32 ports each.
const MAX_LINE_BYTES: u64 = 16 << 20;
const MAX_GREETING_BYTES: usize = 4096;
/// With more connections than this that have yet to greet, the oldest is closed.
const MAX_PENDING: usize = 64;
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

/// A stream whose reads and writes end at one deadline. The socket's own timeout would start anew
/// with each byte that trickles in.
pub struct TimedStream {
    pub stream: TcpStream,
    pub deadline: Instant,
}

enum Client {
    Peer,
    Stranger,
    Undecided,
}

/// Listens, and prints the address, since the kernel may have chosen the port.
pub fn listen(address: impl ToSocketAddrs) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    // Both ends then send only packets that pass a link with a wrong MTU.
    let _ = SockRef::from(&listener).set_tcp_mss(SMALLEST_SEGMENT);
    eprintln!("listening on {}", listener.local_addr()?);
    Ok(listener)
}

/// Waits for the first connection whose first line passes `is_greeting`, and leaves that line
/// unread. Port scanners and health checks may connect too, so all connections are polled together.
/// Returns `None` if the deadline passes.
pub fn accept<T: DeserializeOwned>(
    listener: TcpListener,
    command: &str,
    deadline: Option<Instant>,
    is_greeting: impl Fn(T) -> bool,
) -> io::Result<Option<TcpStream>> {
    listener.set_nonblocking(true)?;
    let mut pending = VecDeque::new();
    let mut has_warned = false;
    while deadline.is_none_or(|deadline| Instant::now() < deadline) {
        match listener.accept() {
            Ok((stream, address)) => {
                stream.set_nonblocking(true)?;
                pending.push_back((stream, address));
            }
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => thread::sleep(ACCEPT_PAUSE),
            Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
            // Descriptors may have run out, and closing a pending connection frees one.
            Err(cause) => _ = pending.pop_front().ok_or(cause)?,
        }
        for (stream, address) in std::mem::take(&mut pending) {
            match identify(&stream, &is_greeting) {
                Client::Peer => return stream.set_nonblocking(false).map(|()| Some(stream)),
                Client::Undecided => pending.push_back((stream, address)),
                Client::Stranger if has_warned => {}
                Client::Stranger => {
                    has_warned = true;
                    eprintln!("ignoring callers that are not `braid {command}`, such as {address}");
                }
            }
        }
        if pending.len() > MAX_PENDING {
            pending.pop_front();
        }
    }
    Ok(None)
}

fn identify<T: DeserializeOwned>(stream: &TcpStream, is_greeting: impl Fn(T) -> bool) -> Client {
    let mut bytes = [0; MAX_GREETING_BYTES];
    let len = match stream.peek(&mut bytes) {
        Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Client::Undecided,
        Ok(0) | Err(_) => return Client::Stranger,
        Ok(len) => len,
    };
    match bytes[..len].iter().position(|&byte| byte == b'\n') {
        Some(end) if serde_json::from_slice(&bytes[..end]).is_ok_and(is_greeting) => Client::Peer,
        None if len < MAX_GREETING_BYTES => Client::Undecided,
        _ => Client::Stranger,
    }
}

/// Connects, and keeps trying while a `braid COMMAND --listen` has not started yet.
pub fn connect(
    address: impl ToSocketAddrs,
    command: &str,
    timeout: Duration,
) -> io::Result<TcpStream> {
    let candidates: Vec<SocketAddr> = address.to_socket_addrs()?.collect();
    let deadline = Instant::now() + timeout;
    // A silent address must not use up the time of the others.
    let per_address = timeout / candidates.len().max(1) as u32;
    let mut announced = false;
    loop {
        let mut error = io::Error::other("the name has no address");
        let mut refusing = None;
        for candidate in &candidates {
            match TcpStream::connect_timeout(candidate, per_address) {
                Ok(stream) => return Ok(stream),
                Err(latest) => error = latest,
            }
            if error.kind() == ErrorKind::ConnectionRefused {
                refusing = Some(candidate);
            }
        }
        let Some(address) = refusing.filter(|_| Instant::now() < deadline) else {
            return Err(error);
        };
        if !std::mem::replace(&mut announced, true) {
            eprintln!("waiting for `braid {command} --listen` at {address}");
        }
        thread::sleep(RETRY_INTERVAL);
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

impl TimedStream {
    pub fn new(stream: TcpStream, limit: Duration) -> Self {
        let deadline = Instant::now() + limit;
        Self { stream, deadline }
    }

    /// Fails as the socket's own timeout does.
    fn time_left(&self) -> io::Result<Duration> {
        match self.deadline.saturating_duration_since(Instant::now()) {
            Duration::ZERO => Err(ErrorKind::WouldBlock.into()),
            left => Ok(left),
        }
    }
}

impl Read for TimedStream {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.time_left()?))?;
        self.stream.read(bytes)
    }
}

impl Write for TimedStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.time_left()?))?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.stream.flush()
    }
}
