//! Sends large chunks over TCP without a copy, for as long as the kernel really avoids one.
//!
//! A chunk is done when the receiver acknowledges it. The kernel may still hold its pages then, but
//! the receiver discards whatever is sent from them again.

use std::io;
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::sys::socket::{Released, Socket};

/// Below this size, pinning the pages and reading the notice cost about as much as the copy.
const MIN_BYTES: u32 = 128 << 10;
/// A packet waits 3 s at most for its neighbour's address, and far less in any other queue.
const RELEASE_TIME: Duration = Duration::from_secs(5);
const POLL_PAUSE: Duration = Duration::from_micros(200);

/// One socket's use of `MSG_ZEROCOPY`.
#[derive(Default)]
pub struct ZeroCopy {
    state: State,
    /// The sends whose pages the kernel still holds.
    unreleased: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum State {
    #[default]
    Off,
    /// One send at a time is tried, since a copy that the kernel makes later is the dearer kind.
    Trying,
    On,
}

/// A link's fenced sockets, whose last packets may still wait in this host with the caller's pages.
#[derive(Clone, Default)]
pub struct LentPages(Arc<Mutex<Vec<Borrower>>>);

struct Borrower {
    socket: Arc<Socket>,
    zero_copy: ZeroCopy,
    deadline: Instant,
}

impl ZeroCopy {
    pub fn new(socket: &Socket) -> Self {
        let is_possible = !socket.is_local() && socket.allow_zero_copy();
        Self {
            state: if is_possible {
                State::Trying
            } else {
                State::Off
            },
            unreleased: 0,
        }
    }

    /// Whether a chunk of this length should go to [`ZeroCopy::send`].
    pub fn takes(&self, len: u32) -> bool {
        let has_turn = self.state == State::On || self.unreleased == 0;
        self.state != State::Off && has_turn && len >= MIN_BYTES
    }

    pub fn send(&mut self, socket: &Socket, part: libc::iovec) -> io::Result<usize> {
        if let Some(sent) = socket.send_zero_copy(part)? {
            self.unreleased += u32::from(sent > 0);
            return Ok(sent);
        }
        // With nothing pinned, no limit on pinned memory can be the reason for the refusal.
        if self.unreleased == 0 {
            self.stop();
        }
        socket.send_parts(&[part])
    }

    pub fn stop(&mut self) {
        self.state = State::Off;
    }

    /// Reads the kernel's notices. Unread ones would keep the socket ready for ever.
    pub fn poll(&mut self, socket: &Socket) {
        while self.unreleased > 0
            && let Some(released) = socket.take_released()
        {
            self.on_released(released);
        }
    }

    fn on_released(&mut self, released: Released) {
        self.unreleased = self.unreleased.saturating_sub(released.sends);
        self.state = match self.state {
            State::Trying | State::On if !released.was_copied => State::On,
            _ => State::Off,
        };
        if self.state == State::On {
            static NOTICE: Once = Once::new();
            NOTICE.call_once(|| log::info!("the kernel sends large chunks without a copy"));
        }
    }

    /// Keeps the kernel from sending the caller's pages again, as a plain close would let it.
    pub fn fence(mut self, socket: &Arc<Socket>, lent: &LentPages) {
        self.poll(socket);
        if self.unreleased > 0 {
            socket.disconnect();
            lent.0.lock().push(Borrower {
                socket: socket.clone(),
                zero_copy: self,
                deadline: Instant::now() + RELEASE_TIME,
            });
            lent.are_back();
        }
    }
}

impl LentPages {
    /// Blocks until no packet can carry what the caller writes to its buffers next. A migration
    /// need not wait for this, since the receiver closes the old streams before any send completes.
    pub fn wait(&self) {
        while !self.are_back() {
            std::thread::sleep(POLL_PAUSE);
        }
    }

    fn are_back(&self) -> bool {
        let mut borrowers = self.0.lock();
        borrowers.retain_mut(|it| {
            it.zero_copy.poll(&it.socket);
            it.zero_copy.unreleased > 0 && Instant::now() < it.deadline
        });
        borrowers.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;
    use std::net::{Ipv4Addr, TcpListener, TcpStream};

    use testkit::until;

    use super::*;
    use crate::sys::socket::{ConnectTarget, part};

    fn connection() -> (Arc<Socket>, TcpStream) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let target = ConnectTarget::Tcp {
            to: listener.local_addr().unwrap(),
            from: None,
            device: None,
            small_packets: false,
        };
        let socket = Socket::connect(&target).unwrap();
        (Arc::new(socket), listener.accept().unwrap().0)
    }

    #[test]
    fn a_kernel_that_copies_anyway_gets_one_try() {
        let ((socket, mut peer), bytes) = (connection(), vec![7; MIN_BYTES as usize]);
        let mut zero_copy = ZeroCopy::new(&socket);
        assert!(zero_copy.takes(MIN_BYTES) && !zero_copy.takes(MIN_BYTES - 1));
        let whole = part(bytes.as_ptr() as u64, bytes.len());
        let mut received = vec![0; zero_copy.send(&socket, whole).unwrap()];
        assert!(!received.is_empty() && !zero_copy.takes(MIN_BYTES));
        peer.read_exact(&mut received).unwrap();
        assert_eq!(received, bytes[..received.len()]);
        until("the kernel's notice", || {
            zero_copy.poll(&socket);
            (zero_copy.unreleased == 0).then_some(())
        });
        assert_eq!(zero_copy.state, State::Off);
    }

    #[test]
    fn it_stays_on_until_the_first_copy() {
        let mut zero_copy = ZeroCopy {
            state: State::Trying,
            unreleased: 9,
        };
        for (was_copied, takes) in [(false, true), (false, true), (true, false), (false, false)] {
            let sends = 1;
            zero_copy.on_released(Released { sends, was_copied });
            assert_eq!(zero_copy.takes(MIN_BYTES), takes);
        }
    }

    #[test]
    fn nothing_written_after_the_fence_is_delivered() {
        let ((socket, mut peer), mut bytes) = (connection(), vec![7_u8; 1 << 20]);
        let (mut zero_copy, lent) = (ZeroCopy::new(&socket), LentPages::default());
        let whole = part(bytes.as_ptr() as u64, bytes.len());
        // The peer does not read, so the last of these sends stays in the socket.
        while zero_copy.send(&socket, whole).unwrap() > 0 {}
        zero_copy.poll(&socket);
        assert!(zero_copy.unreleased > 0);
        zero_copy.fence(&socket, &lent);
        lent.wait();
        bytes.fill(0);
        drop(socket);
        let mut received = Vec::new();
        let end = peer.read_to_end(&mut received).unwrap_err();
        assert_eq!(end.kind(), io::ErrorKind::ConnectionReset);
        assert!(received.iter().all(|&byte| byte == 7));
    }
}
