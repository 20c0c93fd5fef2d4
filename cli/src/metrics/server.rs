//! A single-threaded server that blocks on no client. Connections are limited in number and in age,
//! and a new one displaces the oldest, so idle clients cannot keep a scrape out.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use super::http::{MAX_REQUEST_BYTES, Request, Response};

const MAX_CONNECTIONS: usize = 64;
/// A survey makes every rank work, so no rate of requests may cause more than a few a second.
const PAGE_MAX_AGE: Duration = Duration::from_millis(250);
const PAUSE_WITHOUT_DESCRIPTORS: Duration = Duration::from_millis(100);

struct Connection {
    stream: TcpStream,
    deadline: Instant,
    stage: Stage,
}

enum Stage {
    Reading(Vec<u8>),
    Writing {
        response: Response,
        with_body: bool,
        written: usize,
    },
    /// Closing with unread bytes would reset the connection, and could lose the response.
    Draining,
}

/// Returns only if a system call fails.
pub fn serve(
    listener: &TcpListener,
    connection_timeout: Duration,
    mut measure: impl FnMut() -> anyhow::Result<String>,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let mut connections = VecDeque::new();
    let mut latest: Option<(Response, Instant)> = None;
    loop {
        let mut ready = wait(listener, &connections)?.into_iter();
        let has_incoming = ready.next() == Some(true);
        let now = Instant::now();
        latest.take_if(|(_, made)| now - *made > PAGE_MAX_AGE);
        let mut page = || {
            let make = || (Response::of(measure()), Instant::now());
            latest.get_or_insert_with(make).0.clone()
        };
        connections.retain_mut(|connection: &mut Connection| {
            let is_ready = ready.next() == Some(true);
            now < connection.deadline && (!is_ready || connection.advance(&mut page))
        });
        // Accepting one at a time polls each connection many times before it can be displaced.
        if has_incoming {
            admit(listener, &mut connections, connection_timeout);
        }
    }
}

fn admit(listener: &TcpListener, connections: &mut VecDeque<Connection>, timeout: Duration) {
    match listener.accept() {
        Ok((stream, _)) if stream.set_nonblocking(true).is_ok() => {
            if connections.len() == MAX_CONNECTIONS {
                connections.pop_front();
            }
            connections.push_back(Connection {
                stream,
                deadline: Instant::now() + timeout,
                stage: Stage::Reading(Vec::new()),
            });
        }
        Ok(_) => {}
        Err(cause) if is_transient(&cause) || cause.kind() == ErrorKind::ConnectionAborted => {}
        Err(_) => {
            if connections.pop_front().is_none() {
                std::thread::sleep(PAUSE_WITHOUT_DESCRIPTORS);
            }
        }
    }
}

/// Waits, and returns whether the listener and then each connection is ready.
fn wait(listener: &TcpListener, connections: &VecDeque<Connection>) -> io::Result<Vec<bool>> {
    let entry = |fd, events| libc::pollfd {
        fd,
        events,
        revents: 0,
    };
    let mut entries = vec![entry(listener.as_raw_fd(), libc::POLLIN)];
    entries.extend(connections.iter().map(|it| match it.stage {
        Stage::Writing { .. } => entry(it.stream.as_raw_fd(), libc::POLLOUT),
        _ => entry(it.stream.as_raw_fd(), libc::POLLIN),
    }));
    let timeout = connections.front().map_or(-1, |oldest| {
        let left = oldest.deadline.saturating_duration_since(Instant::now());
        i32::try_from(left.as_millis() + 1).unwrap_or(i32::MAX)
    });
    // SAFETY: the pointer and the length are those of `entries`.
    if unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as _, timeout) } < 0 {
        let cause = io::Error::last_os_error();
        if !is_transient(&cause) {
            return Err(cause);
        }
    }
    Ok(entries.iter().map(|entry| entry.revents != 0).collect())
}

impl Connection {
    /// Makes one read or write, and says whether the connection is still of use.
    fn advance(&mut self, page: &mut impl FnMut() -> Response) -> bool {
        match self.transfer(page) {
            Ok(bytes) => bytes > 0,
            Err(cause) => is_transient(&cause),
        }
    }

    fn transfer(&mut self, page: &mut impl FnMut() -> Response) -> io::Result<usize> {
        let mut buffer = [0; MAX_REQUEST_BYTES];
        match &mut self.stage {
            Stage::Reading(head) => {
                let room = MAX_REQUEST_BYTES - head.len();
                let count = self.stream.read(&mut buffer[..room])?;
                head.extend(&buffer[..count]);
                if let Some(request) = Request::parse(head) {
                    self.stage = Stage::Writing {
                        response: request.refusal.unwrap_or_else(page),
                        with_body: request.wants_body,
                        written: 0,
                    };
                }
                Ok(count)
            }
            Stage::Writing {
                response,
                with_body,
                written,
            } => {
                let rest = &response.bytes(*with_body)[*written..];
                let count = self.stream.write(rest)?;
                *written += count;
                if count == rest.len() {
                    self.stream.shutdown(Shutdown::Write)?;
                    self.stage = Stage::Draining;
                }
                Ok(count)
            }
            Stage::Draining => self.stream.read(&mut buffer),
        }
    }
}

fn is_transient(cause: &io::Error) -> bool {
    matches!(cause.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}
