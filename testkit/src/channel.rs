//! Lines of JSON between two test processes. The plugin has no part in them.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Channel {
    socket: UnixStream,
    reader: Mutex<BufReader<UnixStream>>,
}

impl Channel {
    pub(crate) fn new(socket: UnixStream) -> Self {
        let reader = BufReader::new(socket.try_clone().unwrap()).into();
        Self { socket, reader }
    }

    /// Makes the other end the standard input of `command`. Drop `command` once it has started, or
    /// the exit of its process will not show.
    pub fn to_child(command: &mut Command) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        command.stdin(OwnedFd::from(theirs));
        Self::new(ours)
    }

    pub fn from_stdin() -> Self {
        Self::new(io::stdin().as_fd().try_clone_to_owned().unwrap().into())
    }

    /// A peer that has exited is no error here: the next [`Channel::recv`] shows it.
    pub fn send(&self, message: &impl Serialize) {
        let line = serde_json::to_string(message).unwrap() + "\n";
        let _ = (&self.socket).write_all(line.as_bytes());
    }

    /// Returns `None` once the peer has exited, even if that was in mid-line.
    pub fn recv<T: DeserializeOwned>(&self) -> Option<T> {
        let mut line = String::new();
        if let Err(error) = self.reader.lock().unwrap().read_line(&mut line) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        Some(serde_json::from_str(line.strip_suffix('\n')?).unwrap())
    }

    /// Waits for at most `limit`, and says whether the peer has sent something or exited.
    pub fn is_readable(&self, limit: Duration) -> bool {
        if !self.reader.lock().unwrap().buffer().is_empty() {
            return true;
        }
        let mut entry = libc::pollfd {
            fd: self.socket.as_raw_fd(),
            events: libc::POLLIN,
            revents: 0,
        };
        let limit = libc::timespec {
            tv_sec: limit.as_secs() as _,
            tv_nsec: limit.subsec_nanos().into(),
        };
        loop {
            // SAFETY: `entry` is an array of one, and both structs outlive the call.
            match unsafe { libc::ppoll(&mut entry, 1, &limit, std::ptr::null()) } {
                -1 => assert_eq!(io::Error::last_os_error().kind(), ErrorKind::Interrupted),
                count => return count > 0,
            }
        }
    }
}
