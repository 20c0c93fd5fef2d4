//! A connection on which nothing is ever sent, so that its orderly end can only mean that the peer
//! closed it. A control path cannot tell: a process that exits with unread mail resets it, just as a
//! firewall would.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;

use super::hello::{Patience, request};
use super::{Peer, PeerSession};
use crate::error::{Error, Result};
use crate::protocol::handshake::{Hello, Purpose};
use crate::protocol::info::LOCAL_ADDRESS;
use crate::protocol::liveness::Event;
use crate::runtime::Watch;
use crate::sys::epoll::HUNG_UP;
use crate::sys::socket::{ConnectTarget, Received, Socket};

const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub struct ExitWatch {
    // Before the socket, so that it is dropped first.
    _watch: Watch,
    socket: Socket,
    /// At the sender, the address that it called.
    listen_addr: Option<IpAddr>,
}

impl PeerSession {
    /// It relieves the one before.
    pub(super) fn set_exit_watch(
        self: &Arc<Self>,
        socket: Socket,
        listen_addr: Option<IpAddr>,
    ) -> Result<()> {
        // If it cannot be watched, its end must not look like our exit.
        socket.reset_on_close(true);
        let watched = self.context.runtime.watch(socket.as_raw_fd(), HUNG_UP);
        let (_watch, mut edges) = watched.map_err(|cause| Error::os("watch a peer", cause))?;
        socket.reset_on_close(false);
        let _ = socket.keep_alive();
        let mut state = self.state.lock();
        if let Some(cause) = &state.gone {
            return Err(cause.clone());
        }
        if let Some(relieved) = state.exit_watch.replace(ExitWatch {
            _watch,
            socket,
            listen_addr,
        }) {
            relieved.socket.reset_on_close(true);
        }
        self.changed.notify(usize::MAX);
        let session = self.clone();
        let stand_guard = async move {
            while edges.next().await {
                let mut state = session.state.lock();
                match state
                    .exit_watch
                    .as_ref()
                    .map(|it| it.socket.receive(&mut [0]))
                {
                    None | Some(Ok(Received::Nothing)) => continue,
                    Some(Ok(Received::End)) => state.liveness.report(Event::HangUp),
                    Some(_) => {}
                }
                state
                    .exit_watch
                    .take()
                    .inspect(|it| it.socket.reset_on_close(true));
                session.changed.notify(usize::MAX);
            }
        };
        self.context.runtime.spawn(stand_guard).detach();
        Ok(())
    }
}

impl Peer {
    /// Sees to it that there is a exit watch, on a route that works.
    pub(super) async fn maintain_exit_watch(&self) {
        let session = &self.session;
        loop {
            let changed = self.changed.listen().or(session.changed.listen());
            let Some((target, listen_addr)) = self.exit_watch_target() else {
                changed.await;
                continue;
            };
            let posted = async {
                let connected = session.connect(&target, Patience::Usual).await;
                let mut stream = connected.map_err(|failure| failure.error)?;
                let (secret, purpose) = (session.secret, Purpose::ExitWatch);
                request(&mut stream, &Hello { secret, purpose })
                    .await?
                    .welcomed()?;
                session.set_exit_watch(stream.into_socket(), listen_addr)
            };
            if posted.await.is_err() {
                session.context.runtime.sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// `None` if the exit watch stands well, or there is no better place.
    fn exit_watch_target(&self) -> Option<(ConnectTarget, Option<IpAddr>)> {
        let (listen_addr, lined, last_target) = {
            let state = self.session.state.lock();
            let tcp = state.paths.iter().filter(|path| path.is_stream());
            let lined: Vec<_> = tcp.filter_map(|path| path.route).collect();
            let listen_addr = state
                .exit_watch
                .as_ref()
                .map(|exit_watch| exit_watch.listen_addr);
            (
                listen_addr,
                lined,
                state
                    .last_target
                    .clone()
                    .filter(|_| state.has_stream() && listen_addr.is_none()),
            )
        };
        let sound: Vec<_> = self.with_route_table(|route_table| {
            let entries = lined.iter().filter_map(|route| route_table.entry(route));
            entries
                .filter(|entry| entry.record.works())
                .map(|entry| entry.candidate)
                .collect()
        });
        match sound.first() {
            Some(_)
                if sound
                    .iter()
                    .any(|it| listen_addr == Some(Some(it.route.to.ip))) =>
            {
                None
            }
            Some(candidate) => Some((self.target_of(candidate).ok()?, Some(candidate.route.to.ip))),
            None => last_target.map(|target| match target {
                ConnectTarget::Tcp { to, .. } => (target, Some(to.ip())),
                ConnectTarget::Local(_) => (target, Some(LOCAL_ADDRESS)),
            }),
        }
    }
}
