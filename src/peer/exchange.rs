//! Adds and removes a peer session's control paths, and moves control messages over them.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Instant;

use super::PeerSession;
use super::control_path::{Connection, ControlPath, ControlPathId, ControlStream, Loss};
use super::session::State;
use crate::error::{Error, Result};
use crate::protocol::control_channel::ControlChannel;
use crate::protocol::liveness::Event;
use crate::protocol::message::Message;
use crate::protocol::route::Route;
use crate::sys::epoll::{HUNG_UP, READABLE, WRITABLE};
use crate::sys::socket::Socket;
use crate::transport::verbs::ControlQp;

const MAX_CONTROL_PATHS: usize = 256;
const MAX_PROVEN_ROUTES: usize = 40;

impl PeerSession {
    /// Hands the message to the kernel before it returns, so that the message outlives an exit.
    pub fn send(&self, message: &Message) {
        let state = &mut *self.state.lock();
        if state.gone.is_some() {
            return;
        }
        state.control_channel.post(message);
        let by_rdma = state.needs_rdma();
        (state.owed).note_posted(message, &state.control_channel, by_rdma);
        for path in &mut state.paths {
            if path.is_stream() {
                // A stream's error shows when the stream is read.
                let _ = path.write(&state.control_channel, true);
            } else if !matches!(message, Message::Heartbeat) {
                state.poll_interval = None;
                self.poll_wanted.notify(1);
            }
        }
        if !state.liveness.has_unacknowledged_messages() {
            state.liveness.report(Event::MessageSent);
            self.changed.notify(usize::MAX);
        }
    }

    /// The stream replaces the route's earlier control path.
    pub(super) fn attach_stream(
        self: &Arc<Self>,
        socket: Socket,
        route: Option<Route>,
    ) -> Result<()> {
        // If the socket cannot be watched, its end must not look like our exit.
        socket.reset_on_close(true);
        let is_local = socket.is_local();
        self.state.lock().was_local |= is_local;
        let interest = READABLE | WRITABLE | HUNG_UP;
        let watched = self.context.runtime.watch(socket.as_raw_fd(), interest);
        let (watch, mut edges) = watched.map_err(|it| Error::os("watch a control path", it))?;
        let id = self.attach(route, Connection::Stream(ControlStream::new(socket, watch)))?;
        self.note_proven(id, route);
        // The first packets may have met a queue, so a stream that seems distant is measured again.
        let mut may_be_distant = !is_local && self.measure_round_trip(id);
        let session = self.clone();
        self.spawn("reading a control path", async move {
            while edges.next().await {
                // A prober takes our acknowledgement to mean that we have polled for its probe.
                session.exchange(|path| path.id == id || !path.has_received);
                may_be_distant = may_be_distant && session.measure_round_trip(id);
            }
        });
        Ok(())
    }

    /// The queue pair replaces the route's earlier control path once it is proven.
    pub(super) fn attach_control_qp(&self, qp: ControlQp, route: Route) -> Result<ControlPathId> {
        let id = self.attach(Some(route), Connection::Rdma(Box::new(qp)))?;
        self.state.lock().poll_interval = None;
        self.poll_wanted.notify(1);
        Ok(id)
    }

    pub(super) fn with_path<T>(
        &self,
        id: ControlPathId,
        call: impl FnOnce(&mut ControlPath) -> T,
    ) -> Option<T> {
        let mut state = self.state.lock();
        state.paths.iter_mut().find(|path| path.id == id).map(call)
    }

    /// The route's control path, if it has one that the peer has written to. While a queue pair
    /// replaces another, this is the newer.
    pub(super) fn path_on(&self, route: &Route) -> Option<ControlPathId> {
        let is_on_route = |path: &&ControlPath| path.has_received && path.route == Some(*route);
        Some(self.state.lock().paths.iter().rfind(is_on_route)?.id)
    }

    pub(super) fn discard_paths(&self, unwanted: impl Fn(&ControlPath) -> bool) {
        let removed = self.state.lock().remove_paths(unwanted);
        if !removed.is_empty() {
            self.changed.notify(usize::MAX);
        }
        removed.into_iter().for_each(ControlPath::discard);
    }

    /// Reads the chosen control paths, and writes what is due to all. Returns whether a queue pair
    /// has received or sent a packet.
    pub(super) fn exchange(&self, chosen: impl Fn(&ControlPath) -> bool) -> bool {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        let (mut losses, mut proven, mut had_traffic) = (Vec::new(), Vec::new(), false);
        let progress = |channel: &ControlChannel| (channel.received(), channel.acknowledged());
        let channel = &mut state.control_channel;
        let (received, acknowledged) = progress(channel);
        for path in state.paths.iter_mut().filter(|path| chosen(path)) {
            let before = progress(channel);
            match path.read(channel) {
                Ok(true) => {
                    state.liveness.report(Event::PacketReceived);
                    had_traffic |= !path.is_stream();
                }
                Ok(false) => {}
                Err(loss) => losses.push((path.id, loss)),
            }
            if !path.is_proven && path.has_received && path.is_answered() {
                path.is_proven = true;
                proven.push((path.id, path.route));
            }
            if progress(channel) != before {
                state.last_news_by_rdma = !path.is_stream();
            }
        }
        if channel.acknowledged() > acknowledged {
            let all = channel.acknowledged() == channel.posted();
            state.liveness.report(Event::MessagesAcknowledged { all });
        }
        if channel.received() > received {
            self.message_arrived.notify(usize::MAX);
        }
        let needs_rdma = state.needs_rdma();
        for path in &mut state.paths {
            match path.write(&state.control_channel, needs_rdma) {
                Ok(has_sent) => had_traffic |= has_sent,
                Err(loss) => losses.push((path.id, loss)),
            }
        }
        drop(guard);
        for (id, route) in proven {
            self.note_proven(id, route);
        }
        for (id, loss) in losses {
            match loss {
                Loss::Violation(cause) => self.break_off(cause),
                Loss::HangUp => self.report(Event::HangUp),
                Loss::Broken => {}
            }
            self.discard_paths(|path| path.id == id);
        }
        had_traffic
    }

    fn attach(&self, route: Option<Route>, connection: Connection) -> Result<ControlPathId> {
        let mut state = self.state.lock();
        state.ensure_open()?;
        state.last_path_id += 1;
        let path = ControlPath::new(state.last_path_id, route, connection);
        state.liveness.report(Event::PathOpened(path.carrier()));
        state.paths.push(path);
        if state.paths.len() > MAX_CONTROL_PATHS {
            let oldest = state.paths[0].id;
            let removed = state.remove_paths(|path| path.id == oldest);
            removed.into_iter().for_each(ControlPath::discard);
        }
        self.changed.notify(usize::MAX);
        Ok(state.last_path_id)
    }

    /// Makes that path the only control path of its route.
    fn note_proven(&self, id: ControlPathId, route: Option<Route>) {
        let Some(route) = route else { return };
        self.discard_paths(|path| path.route == Some(route) && path.id < id);
        let proven = &mut self.state.lock().proven;
        proven.retain(|(other, _)| *other != route);
        proven.truncate(MAX_PROVEN_ROUTES - 1);
        proven.insert(0, (route, Instant::now()));
    }
}

impl State {
    pub fn remove_paths(&mut self, unwanted: impl Fn(&ControlPath) -> bool) -> Vec<ControlPath> {
        let removed: Vec<_> = self.paths.extract_if(.., |path| unwanted(path)).collect();
        for path in &removed {
            self.liveness.report(Event::PathClosed(path.carrier()));
        }
        removed
    }

    fn needs_rdma(&self) -> bool {
        self.last_news_by_rdma || self.liveness.needs_rdma(Instant::now())
    }
}
