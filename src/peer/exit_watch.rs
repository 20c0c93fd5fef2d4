//! A connection on which nothing is ever sent, so that the peer's exit always ends it with a FIN.
//! A control path cannot show an exit reliably: a process that exits with unread messages resets
//! the connection, just as a firewall would.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;

use super::{Peer, PeerSession};
use crate::error::{Error, Result};
use crate::protocol::handshake::Purpose;
use crate::protocol::info::LOCAL_ADDRESS;
use crate::protocol::liveness::Event;
use crate::protocol::route_table::Patience;
use crate::runtime::Watch;
use crate::sys::epoll::HUNG_UP;
use crate::sys::socket::{ConnectTarget, Received, Socket};

const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub struct ExitWatch {
    // The watch comes first, so that it is dropped before the socket is closed.
    _watch: Watch,
    socket: Socket,
    /// At the sender, the address that it connected to.
    address: Option<IpAddr>,
}

impl PeerSession {
    /// Replaces the session's exit watch.
    pub(super) fn set_exit_watch(
        self: &Arc<Self>,
        socket: Socket,
        address: Option<IpAddr>,
    ) -> Result<()> {
        // If the socket cannot be watched, its end must not look like our exit.
        socket.reset_on_close(true);
        let watched = self.context.runtime.watch(socket.as_raw_fd(), HUNG_UP);
        let (_watch, mut edges) = watched.map_err(|cause| Error::os("watch a peer", cause))?;
        socket.reset_on_close(false);
        let _ = socket.keep_alive();
        let mut state = self.state.lock();
        state.ensure_open()?;
        let exit_watch = ExitWatch {
            _watch,
            socket,
            address,
        };
        if let Some(old) = state.exit_watch.replace(exit_watch) {
            old.socket.reset_on_close(true);
        }
        self.changed.notify(usize::MAX);
        let session = self.clone();
        self.spawn("watching for a peer's exit", async move {
            while edges.next().await {
                session.read_exit_watch();
            }
        });
        Ok(())
    }

    fn read_exit_watch(&self) {
        let state = &mut *self.state.lock();
        let Some(ExitWatch { socket, .. }) = &state.exit_watch else {
            return;
        };
        match socket.receive(&mut [0]) {
            Ok(Received::Nothing) => return,
            Ok(Received::End) => state.liveness.report(Event::HangUp),
            Ok(Received::Bytes(_)) | Err(_) => {}
        }
        socket.reset_on_close(true);
        state.exit_watch = None;
        self.changed.notify(usize::MAX);
    }
}

impl Peer {
    /// Keeps an exit watch open on a route that works. Never returns.
    pub(super) async fn maintain_exit_watch(&self) {
        loop {
            let changed = self.changed.listen().or(self.session.changed.listen());
            let Some(target) = self.exit_watch_target() else {
                changed.await;
                continue;
            };
            if self.open_exit_watch(target).await.is_err() {
                self.session.context.runtime.sleep(RETRY_PAUSE).await;
            }
        }
    }

    async fn open_exit_watch(&self, (target, address): (ConnectTarget, IpAddr)) -> Result<()> {
        let session = &self.session;
        let mut stream = session.connect(&target, Patience::Usual).await?;
        let reply = session.request(&mut stream, Purpose::ExitWatch).await?;
        reply.welcomed()?;
        session.set_exit_watch(stream.into_socket(), Some(address))
    }

    /// `None` if the exit watch is on a working route, or if there is no better route for it.
    fn exit_watch_target(&self) -> Option<(ConnectTarget, IpAddr)> {
        let state = self.session.state.lock();
        let streams = state.paths.iter().filter(|path| path.is_stream());
        let routes: Vec<_> = streams.map(|path| path.route).collect();
        let current = state.exit_watch.as_ref().and_then(|it| it.address);
        let last_target = state.last_target.clone();
        drop(state);
        let working: Vec<_> = self.with_route_table(|table| {
            let entries = routes.iter().flatten().filter_map(|it| table.entry(it));
            let working = entries.filter(|entry| entry.record.works());
            working.map(|entry| entry.candidate).collect()
        });
        if working.iter().any(|it| Some(it.route.to.ip) == current) {
            return None;
        }
        if let Some(candidate) = working.first() {
            return Some((self.target_of(candidate).ok()?, candidate.route.to.ip));
        }
        let target = last_target.filter(|_| current.is_none() && !routes.is_empty())?;
        let address = match target {
            ConnectTarget::Tcp { to, .. } => to.ip(),
            ConnectTarget::Local(_) => LOCAL_ADDRESS,
        };
        Some((target, address))
    }
}
