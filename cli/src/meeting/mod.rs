//! How `braid check`, `braid doctor` and `braid bench` find themselves on other hosts. One process
//! listens, the others connect, and both ends make sure that they are the same command and release.

mod address;
mod channel;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::thread;
use std::time::{Duration, Instant};

pub use address::{Address, DEFAULT_PORT};
use anyhow::{Context, Result, anyhow, ensure};
pub use channel::{Channel, read, write};
use socket2::SockRef;

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SMALLEST_SEGMENT: u32 = 536;
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A launcher starts its processes a moment apart, which is worth no word.
const QUIET_WAIT: Duration = Duration::from_secs(2);
const MAX_GREETING_BYTES: usize = 4096;
/// With more connections than this that have yet to greet, the oldest is closed.
const MAX_PENDING: usize = 64;
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

/// The first line in each direction, as in `{"braid_check":"0.1.0"}`. Its form never changes, so
/// that any two releases can detect a mismatch.
type Greeting = BTreeMap<String, String>;

pub struct Listener {
    socket: TcpListener,
    command: &'static str,
    /// Port scanners and health checks may connect too, so all connections are polled together.
    pending: VecDeque<(TcpStream, SocketAddr)>,
    has_warned: bool,
}

enum Caller {
    Peer,
    Stranger,
    Undecided,
}

impl Listener {
    /// Listens, and prints the address, since the kernel may have chosen the port. `option` is the
    /// one that names the address.
    pub fn open(address: &Address, command: &'static str, option: &str) -> Result<Self> {
        // The IPv6 socket accepts IPv4 too. The second address is for a kernel without IPv6.
        let everywhere: [IpAddr; 2] = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
        let everywhere = everywhere.map(|ip| SocketAddr::new(ip, address.port));
        let socket = match &*address.host {
            "" => TcpListener::bind(&everywhere[..]),
            host => TcpListener::bind((host, address.port)),
        };
        let socket = socket.map_err(|cause| {
            anyhow!("cannot listen on {address}: {cause}; give {option} another address or port")
        })?;
        // Both ends then send only packets that pass a link with a wrong MTU.
        let _ = SockRef::from(&socket).set_tcp_mss(SMALLEST_SEGMENT);
        // Every host of a cluster may call at once.
        SockRef::from(&socket).listen(i32::MAX)?;
        socket.set_nonblocking(true)?;
        eprintln!("listening on {}", socket.local_addr()?);
        Ok(Self {
            socket,
            command,
            pending: VecDeque::new(),
            has_warned: false,
        })
    }

    /// Waits for the next caller that greets as this command. `None` if the deadline passes.
    pub fn accept(&mut self, deadline: Option<Instant>) -> Result<Option<Channel>> {
        while deadline.is_none_or(|deadline| Instant::now() < deadline) {
            for _ in 0..self.pending.len() {
                let (stream, address) = self.pending.pop_front().expect("it was counted");
                match identify(&stream, self.command) {
                    Caller::Peer => return greet(stream, self.command, QUIET_WAIT).map(Some),
                    Caller::Undecided => self.pending.push_back((stream, address)),
                    Caller::Stranger if std::mem::replace(&mut self.has_warned, true) => {}
                    Caller::Stranger => eprintln!(
                        "ignoring callers that are not `braid {}`, such as {address}",
                        self.command
                    ),
                }
            }
            if self.pending.len() > MAX_PENDING {
                self.pending.pop_front();
            }
            self.take_call().context("cannot take a call")?;
        }
        Ok(None)
    }

    fn take_call(&mut self) -> io::Result<()> {
        match self.socket.accept() {
            Ok((stream, address)) => {
                stream.set_nonblocking(true)?;
                self.pending.push_back((stream, address));
            }
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => thread::sleep(ACCEPT_PAUSE),
            Err(cause) if cause.kind() == ErrorKind::ConnectionAborted => {}
            // Descriptors may have run out, and closing a pending connection frees one.
            Err(cause) => _ = self.pending.pop_front().ok_or(cause)?,
        }
        Ok(())
    }
}

/// Connects, and keeps trying while the `listener`, a command line, has not started yet.
pub fn join(
    address: &Address,
    command: &'static str,
    listener: &str,
    timeout: Duration,
) -> Result<Channel> {
    let stream = connect(address, listener, timeout).map_err(|cause| {
        anyhow!(
            "cannot reach {address}: {cause}; start `{listener}` there, and check the name and any \
             firewall"
        )
    })?;
    greet(stream, command, timeout)
}

fn connect(address: &Address, listener: &str, timeout: Duration) -> io::Result<TcpStream> {
    let candidates: Vec<_> = (&*address.host, address.port).to_socket_addrs()?.collect();
    // A silent address must not use up the time of the others.
    let per_address = timeout / candidates.len().max(1) as u32;
    let (began, mut announced) = (Instant::now(), false);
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
        let Some(address) = refusing.filter(|_| began.elapsed() < timeout) else {
            return Err(error);
        };
        if began.elapsed() >= QUIET_WAIT && !std::mem::replace(&mut announced, true) {
            eprintln!("waiting for `{listener}` at {address}");
        }
        thread::sleep(RETRY_INTERVAL);
    }
}

/// Leaves the caller's greeting unread.
fn identify(stream: &TcpStream, command: &str) -> Caller {
    let mut bytes = [0; MAX_GREETING_BYTES];
    let len = match stream.peek(&mut bytes) {
        Err(cause) if cause.kind() == ErrorKind::WouldBlock => return Caller::Undecided,
        Ok(0) | Err(_) => return Caller::Stranger,
        Ok(len) => len,
    };
    let is_ours = |greeting: Greeting| greeting.contains_key(&key_of(command));
    match bytes[..len].iter().position(|&byte| byte == b'\n') {
        Some(end) if serde_json::from_slice(&bytes[..end]).is_ok_and(is_ours) => Caller::Peer,
        None if len < MAX_GREETING_BYTES => Caller::Undecided,
        _ => Caller::Stranger,
    }
}

fn greet(stream: TcpStream, command: &'static str, timeout: Duration) -> Result<Channel> {
    let peer = stream.peer_addr()?;
    let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
    stream.set_nonblocking(false)?;
    stream.set_nodelay(true)?;
    let mut channel = Channel::new(stream.into(), command, peer.to_string())?;
    channel.send(&Greeting::from([(key_of(command), VERSION.into())]));
    let version = channel.receive(timeout).and_then(|mut greeting: Greeting| {
        (greeting.remove(&key_of(command))).context("the other end is another command")
    });
    let version = version.map_err(|cause| {
        anyhow!(
            "the meeting with {peer} failed: {cause}; check that `braid {command}` is what runs there"
        )
    })?;
    ensure!(
        version == VERSION,
        "the other end, {peer}, is version {version} and this one {VERSION}; run the same Braid \
         release on all hosts"
    );
    Ok(channel)
}

fn key_of(command: &str) -> String {
    format!("braid_{command}")
}
