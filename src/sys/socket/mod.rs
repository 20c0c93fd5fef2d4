//! Non-blocking sockets that raise no SIGPIPE and stay out of forked children.

mod local;
mod zero_copy;

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::time::Duration;
use std::{fmt, io};

use socket2::{Domain, TcpKeepalive, Type};

pub use self::zero_copy::Released;
use super::check;
use super::fork::CloseOnFork;
use super::routing::source_for;
use crate::protocol::meter::{FlowSample, TcpSample};

#[derive(Debug)]
pub struct Socket {
    inner: CloseOnFork<socket2::Socket>,
    /// Whether this is a Unix socket, which loses nothing and has none of TCP's options.
    is_local: bool,
    /// The kernel reports a reset or a timeout to one call only, and later calls then look as if
    /// the peer had closed the connection. This keeps that first error for them.
    first_error: AtomicI32,
}

/// The outcome of a read that did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Received {
    Bytes(usize),
    Nothing,
    End,
}

/// How a connection reaches its listener.
#[derive(Clone, Debug)]
pub enum ConnectTarget {
    Tcp {
        to: SocketAddr,
        /// The source address, in place of the kernel's choice.
        from: Option<SocketAddr>,
        /// The only interface through which packets leave and arrive.
        device: Option<String>,
        /// Whether to use the minimum segment size, which passes any MTU.
        small_packets: bool,
    },
    /// The first of these Unix sockets that accepts.
    Local(Vec<PathBuf>),
}

/// How far the peer's kernel has acknowledged the bytes that were sent.
#[derive(Clone, Copy, Debug)]
pub struct Delivery {
    pub is_open: bool,
    pub acknowledged: u64,
    pub is_complete: bool,
    /// Whether the peer's window is closed, and the peer still answers window probes.
    pub is_blocked: bool,
    /// `None` within one machine.
    pub flow: Option<FlowSample>,
}

impl Socket {
    /// With a `device`, the socket accepts only connections that arrive there, and replies through
    /// it.
    pub fn listen(address: SocketAddr, device: Option<&str>) -> io::Result<Self> {
        let this = Self::open(Domain::for_address(address))?;
        if let Some(device) = device {
            this.inner.bind_device(Some(device.as_bytes()))?;
        }
        // A job that restarts on a fixed port must not wait for its old connections to expire.
        this.inner.set_reuse_address(address.port() != 0)?;
        this.inner.bind(&address.into())?;
        this.inner.listen(i32::MAX)?;
        Ok(this)
    }

    /// Starts a connection, which is in progress until [`Socket::is_connected`].
    pub fn connect(target: &ConnectTarget) -> io::Result<Self> {
        const SMALLEST_SEGMENT: u32 = 536;
        let (to, from, device, small_packets) = match target {
            ConnectTarget::Tcp {
                to,
                from,
                device,
                small_packets,
            } => (*to, from, device, *small_packets),
            ConnectTarget::Local(paths) => return Self::connect_locally(paths),
        };
        let this = Self::open(Domain::for_address(to))?;
        if let Some(device) = device {
            // Before Linux 5.7 this needs a privilege.
            this.inner.bind_device(Some(device.as_bytes()))?;
        }
        if let Some(address) = from {
            // Otherwise each connection would use up a port for every destination.
            let _ = this.set_flag(libc::IPPROTO_IP, libc::IP_BIND_ADDRESS_NO_PORT);
            this.inner.bind(&(*address).into())?;
        }
        if small_packets {
            let _ = this.inner.set_tcp_mss(SMALLEST_SEGMENT);
        }
        match this.inner.connect(&to.into()) {
            // The kernel has this one error for no source address and for no source port.
            Err(error)
                if error.raw_os_error() == Some(libc::EADDRNOTAVAIL)
                    && (from.is_some() || matches!(source_for(to.ip()), Ok(Some(_)))) =>
            {
                Err(io::Error::from_raw_os_error(libc::EADDRINUSE))
            }
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(this),
        }
    }

    pub fn is_connected(&self) -> io::Result<bool> {
        let error = self.inner.take_error()?;
        error.map_or_else(|| Ok(self.inner.peer_addr().is_ok()), Err)
    }

    pub fn accept(&self) -> io::Result<Self> {
        let flags = libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC;
        let socket = CloseOnFork::open(|| self.inner.accept4(flags).map(|(socket, _)| socket))?;
        Self::new(socket, self.is_local)
    }

    pub fn local_address(&self) -> io::Result<SocketAddr> {
        let address = self.inner.local_addr()?.as_socket();
        address.ok_or(io::ErrorKind::Unsupported.into())
    }

    pub fn set_buffers(&self, send: Option<u32>, receive: Option<u32>) -> io::Result<()> {
        if let Some(bytes @ 1..) = send {
            self.inner.set_send_buffer_size(bytes as usize)?;
        }
        if let Some(bytes @ 1..) = receive {
            self.inner.set_recv_buffer_size(bytes as usize)?;
        }
        Ok(())
    }

    /// Fails the socket once the peer's kernel has not answered for `limit`. A stopped process
    /// still has a kernel that answers.
    pub fn fail_after_silence(&self, limit: Duration) -> io::Result<()> {
        let pause = (limit / 4).clamp(Duration::from_secs(1), Duration::from_secs(30));
        let timeout = limit.min(Duration::from_millis(i32::MAX as u64));
        self.set_keepalive(pause, Some(timeout))
    }

    /// Keeps an idle connection known to firewalls, and fails it some minutes after the peer's host
    /// dies.
    pub fn keep_alive(&self) -> io::Result<()> {
        self.set_keepalive(Duration::from_secs(30), None)
    }

    fn set_keepalive(&self, pause: Duration, timeout: Option<Duration>) -> io::Result<()> {
        if self.is_local {
            return Ok(());
        }
        let keepalive = TcpKeepalive::new().with_time(pause).with_interval(pause);
        self.inner.set_tcp_keepalive(&keepalive)?;
        self.inner.set_tcp_user_timeout(timeout)
    }

    /// Sets whether closing the socket resets the connection and drops unsent bytes.
    pub fn reset_on_close(&self, reset: bool) {
        let _ = self.inner.set_linger(reset.then_some(Duration::ZERO));
    }

    pub fn segment_bytes(&self) -> io::Result<u32> {
        if self.is_local {
            Ok(0)
        } else {
            self.inner.tcp_mss()
        }
    }

    pub fn delivery(&self) -> io::Result<Delivery> {
        const ESTABLISHED: u8 = 1;
        if self.is_local {
            return Ok(Delivery {
                is_open: !self.has_hung_up()?,
                acknowledged: 0,
                is_complete: true,
                is_blocked: false,
                flow: None,
            });
        }
        let info = self.tcp_info()?;
        // A receiver limits its answers to probes of a closed window, so one may go unanswered.
        let is_closed = info.tcpi_unacked == 0 && info.tcpi_snd_wnd < info.tcpi_snd_mss;
        Ok(Delivery {
            is_open: info.tcpi_state == ESTABLISHED,
            acknowledged: info.tcpi_bytes_acked,
            is_complete: info.tcpi_unacked == 0 && info.tcpi_notsent_bytes == 0,
            is_blocked: is_closed && info.tcpi_probes < 2,
            flow: Some(flow_sample(&info)),
        })
    }

    /// How long ago data last arrived, including the time before the socket was accepted.
    pub fn silence(&self) -> Duration {
        let info = self.tcp_info();
        Duration::from_millis(info.map_or(0, |info| info.tcpi_last_data_recv.into()))
    }

    /// The round trip with TCP's allowance for its variance, as the kernel has measured them.
    pub fn round_trip_bound(&self) -> Duration {
        let micros =
            |info: libc::tcp_info| u64::from(info.tcpi_rtt) + 4 * u64::from(info.tcpi_rttvar);
        Duration::from_micros(self.tcp_info().map_or(0, micros))
    }

    /// The shortest round trip that the kernel has measured, if it has measured any.
    pub fn shortest_round_trip(&self) -> Option<Duration> {
        let micros = self.tcp_info().ok()?.tcpi_min_rtt;
        (micros != u32::MAX).then(|| Duration::from_micros(micros.into()))
    }

    /// How many segments have been retransmitted.
    pub fn retransmitted(&self) -> u32 {
        let info = (!self.is_local).then(|| self.tcp_info().ok());
        info.flatten().map_or(0, |info| info.tcpi_total_retrans)
    }

    fn tcp_info(&self) -> io::Result<libc::tcp_info> {
        // SAFETY: `tcp_info` holds only integers.
        unsafe { self.option(libc::IPPROTO_TCP, libc::TCP_INFO) }
    }

    /// Reads an option. The fields that an older kernel lacks stay zero.
    ///
    /// # Safety
    /// Any bytes are a valid `T`.
    unsafe fn option<T>(&self, level: libc::c_int, name: libc::c_int) -> io::Result<T> {
        // SAFETY: any bytes are a valid `T`, and the kernel writes no more than `len` of them.
        unsafe {
            let (mut value, mut len) = (std::mem::zeroed::<T>(), size_of::<T>() as libc::socklen_t);
            let (fd, place) = (self.as_raw_fd(), (&raw mut value).cast());
            check(libc::getsockopt(fd, level, name, place, &mut len)).map(|_| value)
        }
    }

    /// Why the connection ended, unless an earlier call has reported that already.
    pub fn take_error(&self) -> Option<io::Error> {
        let error = self.inner.take_error().ok()??;
        Some(self.failed(error))
    }

    /// Returns how much the kernel took, which may be nothing.
    pub fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        self.sent(self.inner.send_with_flags(bytes, libc::MSG_NOSIGNAL))
    }

    /// Like [`Socket::send`] on TCP, but the kernel keeps the bytes until the next send, the next
    /// [`Socket::push`] or the socket's close. That costs a fraction of sending a packet.
    pub fn queue(&self, bytes: &[u8]) -> io::Result<usize> {
        let flags = libc::MSG_NOSIGNAL | libc::MSG_MORE;
        self.sent(self.inner.send_with_flags(bytes, flags))
    }

    /// Sends what has been queued, as setting `TCP_NODELAY` does even if it is set already.
    pub fn push(&self) -> io::Result<()> {
        self.inner.set_tcp_nodelay(true)
    }

    /// Like [`Socket::send`], with an I/O vector whose addresses the kernel checks.
    pub fn send_parts(&self, parts: &[libc::iovec]) -> io::Result<usize> {
        // SAFETY: the kernel only reads the header and what it points to.
        let sent =
            unsafe { libc::sendmsg(self.as_raw_fd(), &message_of(parts), libc::MSG_NOSIGNAL) };
        self.sent(check(sent).map(|sent| sent as usize))
    }

    /// `buffer` must not be empty.
    pub fn receive(&self, buffer: &mut [u8]) -> io::Result<Received> {
        let (start, len) = (buffer.as_mut_ptr().cast(), buffer.len());
        // SAFETY: the kernel writes at most the buffer's length.
        self.received(unsafe { libc::recv(self.as_raw_fd(), start, len, 0) })
    }

    /// Like [`Socket::receive`], but the bytes stay in the socket, so TCP does not acknowledge them yet.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<Received> {
        let (start, len) = (buffer.as_mut_ptr().cast(), buffer.len());
        // SAFETY: the kernel writes at most the buffer's length.
        self.received(unsafe { libc::recv(self.as_raw_fd(), start, len, libc::MSG_PEEK) })
    }

    /// Takes bytes that [`Socket::peek`] has shown out of a TCP socket.
    pub fn skip(&self, len: usize) -> io::Result<()> {
        let nowhere = std::ptr::null_mut();
        // SAFETY: with this flag, TCP writes nothing.
        let outcome = unsafe { libc::recv(self.as_raw_fd(), nowhere, len, libc::MSG_TRUNC) };
        match self.received(outcome)? {
            Received::Bytes(count) if count == len => Ok(()),
            _ => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }

    /// # Safety
    /// The caller may write every part.
    pub unsafe fn receive_parts(&self, parts: &[libc::iovec]) -> io::Result<Received> {
        // SAFETY: every part is writable, and the kernel writes nowhere else.
        self.received(unsafe { libc::recvmsg(self.as_raw_fd(), &mut message_of(parts), 0) })
    }

    fn set_flag(&self, level: libc::c_int, option: libc::c_int) -> io::Result<()> {
        let on: libc::c_int = 1;
        let (value, len) = ((&raw const on).cast(), size_of_val(&on) as libc::socklen_t);
        // SAFETY: the kernel reads one integer.
        check(unsafe { libc::setsockopt(self.as_raw_fd(), level, option, value, len) }).map(drop)
    }

    fn open(domain: Domain) -> io::Result<Self> {
        let open = || socket2::Socket::new(domain, Type::STREAM.nonblocking(), None);
        Self::new(CloseOnFork::open(open)?, domain == Domain::UNIX)
    }

    fn new(inner: CloseOnFork<socket2::Socket>, is_local: bool) -> io::Result<Self> {
        if !is_local {
            inner.set_tcp_nodelay(true)?;
        }
        Ok(Self {
            inner,
            is_local,
            first_error: AtomicI32::new(0),
        })
    }

    /// Returns the connection's first error in place of a later one.
    #[cold]
    fn failed(&self, error: io::Error) -> io::Error {
        let code = error.raw_os_error().unwrap_or(libc::EIO);
        let first = self.first_error.compare_exchange(0, code, Relaxed, Relaxed);
        first.map_or_else(io::Error::from_raw_os_error, |_| error)
    }

    fn sent(&self, result: io::Result<usize>) -> io::Result<usize> {
        let count = nothing_if_blocked(result).map_err(|error| self.failed(error))?;
        Ok(count.unwrap_or(0))
    }

    fn received(&self, result: isize) -> io::Result<Received> {
        let count = nothing_if_blocked(check(result).map(|count| count as usize));
        match count.map_err(|error| self.failed(error))? {
            None => Ok(Received::Nothing),
            Some(0) => match self.first_error.load(Relaxed) {
                // A first error of EPIPE means that the peer had closed before we wrote.
                0 | libc::EPIPE => Ok(Received::End),
                code => Err(io::Error::from_raw_os_error(code)),
            },
            Some(count) => Ok(Received::Bytes(count)),
        }
    }
}

impl fmt::Display for ConnectTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { to, from, .. } => match from {
                Some(from) => write!(f, "{to} from {}", from.ip()),
                None => to.fmt(f),
            },
            Self::Local(_) => f.write_str("a Unix socket"),
        }
    }
}

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.inner.as_raw_fd()
    }
}

pub fn part(address: u64, len: usize) -> libc::iovec {
    libc::iovec {
        iov_base: address as *mut _,
        iov_len: len,
    }
}

fn message_of(parts: &[libc::iovec]) -> libc::msghdr {
    // SAFETY: all zeros is a valid `msghdr`.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = parts.as_ptr().cast_mut();
    message.msg_iovlen = parts.len() as _;
    message
}

fn nothing_if_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EINTR)) => Ok(None),
        other => other.map(Some),
    }
}

fn flow_sample(info: &libc::tcp_info) -> FlowSample {
    let in_flight = u64::from(info.tcpi_unacked) * u64::from(info.tcpi_snd_mss);
    FlowSample {
        acknowledged: info.tcpi_bytes_acked,
        queued: in_flight + u64::from(info.tcpi_notsent_bytes),
        tcp: Some(TcpSample {
            // Kernels before 5.4 do not tell the window.
            window: if info.tcpi_unacked > 0 && info.tcpi_snd_wnd == 0 {
                u64::MAX
            } else {
                info.tcpi_snd_wnd.into()
            },
            packets: info.tcpi_data_segs_out,
            lost: info.tcpi_total_retrans.wrapping_sub(info.tcpi_dsack_dups),
            round_trip: Duration::from_micros(info.tcpi_min_rtt.into()),
            smoothed_round_trip: Duration::from_micros(info.tcpi_rtt.into()),
        }),
        ..FlowSample::default()
    }
}

#[cfg(test)]
mod tests {
    use std::net::{Ipv4Addr, TcpListener};

    use super::*;

    #[test]
    fn a_reset_that_a_write_has_reported_does_not_read_as_an_orderly_end() {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let address = listener.local_addr().unwrap();
        let ours = Socket::open(Domain::IPV4).unwrap();
        let _in_progress = ours.inner.connect(&address.into());
        let theirs = socket2::Socket::from(listener.accept().unwrap().0);
        theirs.set_linger(Some(Duration::ZERO)).unwrap();
        drop(theirs);
        let failed_write = (0..1000).find_map(|_| {
            std::thread::sleep(Duration::from_millis(1));
            ours.send(b"welcome").err()
        });
        let errors = [
            failed_write,
            ours.receive(&mut [0]).err(),
            ours.send(b"x").err(),
        ];
        let codes = errors.map(|error| error?.raw_os_error());
        assert_eq!(codes, [Some(libc::ECONNRESET); 3]);
    }
}
