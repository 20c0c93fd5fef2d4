//! Accepts the connections at one address, and hands each to the peer session that it names.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{PeerSession, PeerTable, hello};
use crate::error::{Error, Result};
use crate::protocol::handshake::{Hello, Purpose, Reply, Side};
use crate::protocol::route_table::PATIENT_STEP_TIME;
use crate::runtime::{Stream, Task, catch_panic_async};
use crate::sys::epoll::EventFd;

/// The limit on connections that have not yet shown a secret. Beyond it, the oldest is closed.
const MAX_UNKNOWN_CONNECTIONS: usize = 256;
const MIN_WAIT_FOR_HELLO: Duration = Duration::from_millis(100);
const MAX_WAIT_FOR_HELLO: Duration = Duration::from_secs(10);
/// With no descriptor left, connections are refused one at a time, each within this time.
const REFUSAL_TIME: Duration = Duration::from_secs(1);

struct Acceptor {
    listener: Stream,
    peer_table: Arc<PeerTable>,
    /// Makes room to tell a peer that this process is out of descriptors. Left in the kernel's
    /// queue, the peer would take us for stopped, and wait.
    spare_descriptor: Option<EventFd>,
    /// The connections that have not yet shown a secret, each with when it may be closed.
    unknown: VecDeque<(Instant, Task<()>)>,
    has_warned: bool,
}

/// Accepts connections until the task is dropped. A panic fails the listeners that wait, and the
/// socket stays open for the sessions that exist.
pub fn spawn(listener: Stream, peer_table: Arc<PeerTable>) -> Task<()> {
    let mut acceptor = Acceptor {
        listener,
        peer_table: peer_table.clone(),
        // By the time that the task runs, the host may have used up the descriptors.
        spare_descriptor: EventFd::new().ok(),
        unknown: VecDeque::new(),
        has_warned: false,
    };
    peer_table.clone().context.runtime.spawn(async move {
        loop {
            if let Err(error) = catch_panic_async("accepting a connection", acceptor.step()).await {
                peer_table.fail_listeners(&error);
                peer_table.context.runtime.sleep(MIN_WAIT_FOR_HELLO).await;
            }
        }
    })
}

impl Acceptor {
    async fn step(&mut self) {
        let runtime = self.peer_table.context.runtime.clone();
        let accepted = self.listener.accept().await;
        match accepted.and_then(|socket| Stream::new(&runtime, socket)) {
            Ok(stream) => {
                self.has_warned = false;
                self.renew_spare();
                // Time in the listen backlog counts, so that silent connections wait concurrently.
                let wait = MIN_WAIT_FOR_HELLO.saturating_sub(stream.socket().silence());
                let table = self.peer_table.clone();
                let answer = identify(stream, table.clone());
                let on_panic = move |error| table.fail_listeners(&error);
                let task = runtime.spawn_guarded("reading a hello", answer, on_panic);
                self.unknown.push_back((Instant::now() + wait, task));
            }
            Err(cause) if cause.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(cause) => self.on_error(cause).await,
        }
        // Yielding lets the new task read its hello, and keeps a flood from starving other tasks.
        futures_lite::future::yield_now().await;
        self.unknown.retain(|(_, task)| !task.is_finished());
        if self.unknown.len() > MAX_UNKNOWN_CONNECTIONS
            && let Some((deadline, _cancelled)) = self.unknown.pop_front()
        {
            runtime.sleep_until(deadline).await;
        }
    }

    async fn on_error(&mut self, cause: io::Error) {
        let runtime = self.peer_table.context.runtime.clone();
        let is_shortage = matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE));
        // Unknown connections make room before any peer is refused.
        if is_shortage && let Some((deadline, task)) = self.unknown.pop_front() {
            runtime.before(deadline, task).await;
            return;
        }
        let error = Error::os("accept a connection", cause);
        if is_shortage {
            self.spare_descriptor = None;
            let accepted = self.listener.socket().accept();
            let refused = match accepted.and_then(|socket| Stream::new(&runtime, socket)) {
                Ok(stream) => {
                    let refusal = refuse(stream, &self.peer_table, &error);
                    Ok(runtime.within(REFUSAL_TIME, refusal).await)
                }
                Err(cause) => Err(cause.kind()),
            };
            self.renew_spare();
            match refused {
                Ok(_) => {}
                // The kernel looks for a descriptor before it looks for a connection.
                Err(io::ErrorKind::WouldBlock) => return self.listener.edge().await,
                Err(_) => runtime.sleep(MIN_WAIT_FOR_HELLO).await,
            }
        } else {
            runtime.sleep(MIN_WAIT_FOR_HELLO).await;
        }
        if !std::mem::replace(&mut self.has_warned, true) {
            log::warn!("{error}");
        }
    }

    /// Another thread may have taken the descriptor's number while it was free.
    fn renew_spare(&mut self) {
        if self.spare_descriptor.is_none() {
            self.spare_descriptor = EventFd::new().ok();
        }
    }
}

async fn identify(mut stream: Stream, peer_table: Arc<PeerTable>) {
    let context = &peer_table.context;
    let hello = (context.runtime).within(MAX_WAIT_FOR_HELLO, hello::read(&mut stream));
    let Hello { secret, purpose } = match hello.await {
        Some(Ok(hello)) => hello,
        // Our preamble lets another release name the mismatch.
        Some(Err(_)) => return drop(hello::write(&mut stream, &Reply::Stranger).await),
        None => return,
    };
    let side = match purpose {
        Purpose::ConnectProbe(side, _) => side,
        _ => Side::Receiving,
    };
    let session = match (peer_table.session(secret, side), &purpose) {
        (Some(session), _) => Ok(session),
        (None, &Purpose::ControlPath(Some((process, token)))) if process == context.process => {
            (peer_table.accept_session(secret, token)).map_err(|error| Reply::refused(&error))
        }
        (None, _) => Err(Reply::Stranger),
    };
    match session {
        // The connection gets a new task, which the limit on unknown connections cannot cancel.
        Ok(session) => {
            let served = serve(stream, session.clone(), purpose);
            // The peer sees any failure for itself.
            session.spawn("answering a peer", async { _ = served.await });
        }
        Err(reply) => _ = hello::write(&mut stream, &reply).await,
    }
}

async fn serve(mut stream: Stream, session: Arc<PeerSession>, purpose: Purpose) -> Result<()> {
    match purpose {
        Purpose::ControlPath(_) => {
            let _ = hello::write(&mut stream, &Reply::Welcome).await;
            // Even a dead stream is attached, since its loss ends a session that came to nothing.
            session.attach_stream(stream.into_socket(), None)
        }
        Purpose::Probe {
            route,
            bytes,
            is_patient,
        } => {
            let limit = if is_patient {
                PATIENT_STEP_TIME
            } else {
                MAX_WAIT_FOR_HELLO
            };
            let probed = session.answer_stream_probe(stream, route, bytes);
            (session.context.runtime.within(limit, probed).await).unwrap_or(Ok(()))
        }
        Purpose::Join { link, epoch, path } => {
            session.accept_stream(stream, link, epoch, path).await
        }
        Purpose::Share { link, share } => session.accept_export(stream, link, share).await,
        Purpose::ExitWatch => {
            hello::write(&mut stream, &Reply::Welcome).await?;
            session.set_exit_watch(stream.into_socket(), None)
        }
        Purpose::ConnectProbe(side, listen_addrs) => {
            // The receiver probes when it has lost contact, which only the sender can restore.
            if side == Side::Sending {
                session.state.lock().address_history.remember(listen_addrs);
                session.heartbeat(Duration::ZERO);
                // No switch hashes what stays within the host, so a new stream would only be spare.
                let address = stream.socket().local_address();
                if address.is_ok_and(|it| !it.ip().is_loopback()) {
                    session.doubt_streams();
                }
            }
            hello::write(&mut stream, &Reply::Welcome).await
        }
    }
}

async fn refuse(mut stream: Stream, peer_table: &PeerTable, error: &Error) -> Result<()> {
    let Hello { secret, purpose } = hello::read(&mut stream).await?;
    let knows = |side| peer_table.session(secret, side).is_some();
    let reply = match purpose {
        // A connect probe asks only whether we live.
        Purpose::ConnectProbe(side, _) if knows(side) => Reply::Welcome,
        _ if knows(Side::Receiving) => Reply::refused(error),
        Purpose::ControlPath(Some((_, token))) if peer_table.fail_listener(token, error) => {
            Reply::refused(error)
        }
        _ => Reply::Stranger,
    };
    hello::write(&mut stream, &reply).await?;
    // The peer may have more to write, and would miss the reply if that failed.
    while stream.read_exact(&mut [0]).await.is_ok() {}
    Ok(())
}
