//! A connection on which nothing is ever sent, so that its orderly end can only mean that the peer
//! closed it. A lifeline cannot tell: a process that exits with unread mail resets it, just as a
//! firewall would.

use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::FutureExt;

use super::exchange::{Patience, greet};
use super::{Peer, Relation};
use crate::error::{Error, Result};
use crate::protocol::card::LOCAL_ADDRESS;
use crate::protocol::handshake::{Hello, Purpose};
use crate::runtime::Watch;
use crate::sys::epoll::HUNG_UP;
use crate::sys::socket::{Received, Socket, Way};

const RETRY_PAUSE: Duration = Duration::from_millis(200);

pub struct Sentinel {
    // Before the socket, so that it is dropped first.
    _watch: Watch,
    socket: Socket,
    /// At the sender, the address that it called.
    door: Option<IpAddr>,
}

impl Relation {
    /// It relieves the one before.
    pub(super) fn post_sentinel(
        self: &Arc<Self>,
        socket: Socket,
        door: Option<IpAddr>,
    ) -> Result<()> {
        // If it cannot be watched, its end must not look like our exit.
        socket.reset_on_close(true);
        let watched = self.base.runtime.watch(socket.as_raw_fd(), HUNG_UP);
        let (_watch, mut edges) = watched.map_err(|cause| Error::os("watch a peer", cause))?;
        socket.reset_on_close(false);
        let _ = socket.keep_alive();
        let mut state = self.state.lock();
        if let Some(cause) = &state.gone {
            return Err(cause.clone());
        }
        if let Some(relieved) = state.sentinel.replace(Sentinel {
            _watch,
            socket,
            door,
        }) {
            relieved.socket.reset_on_close(true);
        }
        self.changed.notify(usize::MAX);
        let relation = self.clone();
        let stand_guard = async move {
            while edges.next().await {
                let mut state = relation.state.lock();
                match state
                    .sentinel
                    .as_ref()
                    .map(|it| it.socket.receive(&mut [0]))
                {
                    None | Some(Ok(Received::Nothing)) => continue,
                    Some(Ok(Received::End)) => state.signs.hang_up(),
                    Some(_) => {}
                }
                state
                    .sentinel
                    .take()
                    .inspect(|it| it.socket.reset_on_close(true));
                relation.changed.notify(usize::MAX);
            }
        };
        self.base.runtime.spawn(stand_guard).detach();
        Ok(())
    }
}

impl Peer {
    /// Sees to it that there is a sentinel, on a route that works.
    pub(super) async fn keep_sentinel(&self) {
        let relation = &self.relation;
        loop {
            let changed = self.changed.listen().or(relation.changed.listen());
            let Some((way, door)) = self.way_for_sentinel() else {
                changed.await;
                continue;
            };
            let posted = async {
                let connected = relation.connect(&way, Patience::Usual).await;
                let mut stream = connected.map_err(|failure| failure.error)?;
                let (secret, purpose) = (relation.secret, Purpose::Sentinel);
                greet(&mut stream, &Hello { secret, purpose })
                    .await?
                    .welcomed()?;
                relation.post_sentinel(stream.into_socket(), door)
            };
            if posted.await.is_err() {
                relation.base.runtime.sleep(RETRY_PAUSE).await;
            }
        }
    }

    /// `None` if the sentinel stands well, or there is no better place.
    fn way_for_sentinel(&self) -> Option<(Way, Option<IpAddr>)> {
        let (door, lined, last_way) = {
            let state = self.relation.state.lock();
            let tcp = state.lines.iter().filter(|line| line.is_stream());
            let lined: Vec<_> = tcp.filter_map(|line| line.route).collect();
            let door = state.sentinel.as_ref().map(|sentinel| sentinel.door);
            (
                door,
                lined,
                state
                    .last_way
                    .clone()
                    .filter(|_| state.has_stream() && door.is_none()),
            )
        };
        let sound: Vec<_> = self.with_atlas(|atlas| {
            let entries = lined.iter().filter_map(|route| atlas.entry(route));
            entries
                .filter(|entry| entry.record.works())
                .map(|entry| entry.candidate)
                .collect()
        });
        match sound.first() {
            Some(_) if sound.iter().any(|it| door == Some(Some(it.route.to.ip))) => None,
            Some(candidate) => Some((self.way_of(candidate).ok()?, Some(candidate.route.to.ip))),
            None => last_way.map(|way| match way {
                Way::Tcp { to, .. } => (way, Some(to.ip())),
                Way::Local(_) => (way, Some(LOCAL_ADDRESS)),
            }),
        }
    }
}
