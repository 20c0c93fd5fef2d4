//! What both sides of a peer session keep: the peer infos, the mail, its control paths, and the links it is about.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use event_listener::Event;
use futures_lite::FutureExt;
use parking_lot::Mutex;

use super::Context;
use super::control_path::{Connection, ControlPath, ControlPathId, Loss, StreamCarrier};
use super::control_poll::Round;
use super::exit_watch::ExitWatch;
use super::liveness::LivenessMonitor;
use super::open_handles::OpenHandles;
use super::telemetry::RouteStats;
use crate::error::{Error, Result};
use crate::protocol::ExportId;
use crate::protocol::control_channel::ControlChannel;
use crate::protocol::handshake::{Secret, Side};
use crate::protocol::info::PeerInfo;
use crate::protocol::linger::OwedMessages;
use crate::protocol::liveness::{self};
use crate::protocol::message::{Epoch, LinkId, LinkMessage, Message};
use crate::protocol::route::Route;
use crate::runtime::until;
use crate::sys::epoll::{HUNG_UP, READABLE, WRITABLE};
use crate::sys::socket::{ConnectTarget, Socket};
use crate::sys::staging::Export;
use crate::transport::stream::Pipe;
use crate::transport::verbs::ControlQp;

const MAX_CONTROL_PATHS: usize = 256;
const MAX_PROVEN: usize = 40;
const WARNING_INTERVAL: Duration = Duration::from_secs(30);

pub struct PeerSession {
    pub context: Arc<Context>,
    pub secret: Secret,
    pub side: Side,
    pub(super) state: Mutex<State>,
    /// The control paths, a peer info, or a sign of life.
    pub(super) changed: Event,
    message_arrived: Event,
    /// The RDMA control paths need a look.
    pub(super) poll_wanted: Event,
}

pub(super) struct State {
    pub control_channel: ControlChannel,
    pub paths: Vec<ControlPath>,
    last_path_id: ControlPathId,
    pub exit_watch: Option<ExitWatch>,
    /// How the sender last reached the peer without a route.
    pub last_target: Option<ConnectTarget>,
    /// A control path has been a Unix socket.
    pub was_local: bool,
    pub ours: Arc<PeerInfo>,
    pub theirs: Option<Arc<PeerInfo>>,
    /// Where the peer listens, by its handle or its last knock. Its peer info may be held up.
    pub announced_addrs: Vec<SocketAddr>,
    pub links: HashMap<LinkId, Weak<dyn LinkHandler>>,
    pub liveness: LivenessMonitor,
    pub round: Round,
    /// When a link was last seen with anything under way.
    pub last_work: Option<Instant>,
    /// The last news came by RDMA, so the answer had better go that way too.
    pub last_news_by_rdma: bool,
    pub owed: OwedMessages,
    /// Why the last attempt at a first control path failed.
    pub last_connect_error: Option<Error>,
    /// The routes on which a probe is being given all the time that TCP needs.
    pub patient_probes: Vec<Route>,
    /// When each [`Warning`] was last given.
    warned: [Option<Instant>; 4],
    /// The routes that have had a control path, each with when it last got one.
    pub proven: Vec<(Route, Instant)>,
    pub route_stats: Vec<RouteStats>,
    pub open_handles: OpenHandles,
    pub gone: Option<Error>,
}

/// A link, as its peer session sees it. Calls come from the background, with no lock held.
pub trait LinkHandler: Send + Sync {
    fn handle_message(self: Arc<Self>, word: LinkMessage);

    /// A stream has come for the paths of that epoch.
    fn join(self: Arc<Self>, _epoch: Epoch, _path: Option<u8>, _pipe: Pipe) {}

    /// The sender offers GPU memory.
    fn offer(self: Arc<Self>, _share: ExportId, _export: Export) {}

    /// Called again and again while the process exits with the link open. Returns false for as
    /// long as an exit could lose a send that was reported done, or fail one that arrived. It must
    /// not wait for the link's lock, which the exiting thread may hold.
    fn prepare_exit(&self) -> bool;

    /// The peer has exited, or broke the protocol. No word follows.
    fn on_peer_lost(self: Arc<Self>, cause: Error);
}

/// What is said once for all links to a peer.
#[derive(Clone, Copy)]
pub enum Warning {
    Fallback,
    Outage,
    NoSharedMemory,
    NoCudaIpc,
}

/// A link's place in its peer session.
pub struct LinkRegistration {
    session: Arc<PeerSession>,
    link: LinkId,
}

impl PeerSession {
    pub(super) fn new(
        context: Arc<Context>,
        secret: Secret,
        side: Side,
        ours: Arc<PeerInfo>,
    ) -> Arc<Self> {
        let mut control_channel = ControlChannel::default();
        control_channel.post(&Message::PeerInfo(PeerInfo::clone(&ours)));
        let state = State {
            control_channel,
            paths: Vec::new(),
            last_path_id: 0,
            exit_watch: None,
            last_target: None,
            was_local: false,
            ours,
            theirs: None,
            announced_addrs: Vec::new(),
            links: HashMap::new(),
            liveness: LivenessMonitor::new(context.liveness_config()),
            round: None,
            last_work: None,
            last_news_by_rdma: false,
            owed: OwedMessages::default(),
            last_connect_error: None,
            patient_probes: Vec::new(),
            warned: [None; 4],
            proven: Vec::new(),
            route_stats: Vec::new(),
            open_handles: OpenHandles::default(),
            gone: None,
        };
        let session = Arc::new(Self {
            context,
            secret,
            side,
            state: Mutex::new(state),
            changed: Event::new(),
            message_arrived: Event::new(),
            poll_wanted: Event::new(),
        });
        let kept = session.clone();
        let keep = async move {
            let verdict = kept.drive_liveness().or(kept.end());
            let watch = async { kept.break_off(verdict.await) };
            watch.or(kept.poll_control_qps()).await;
        };
        session.context.runtime.spawn(keep).detach();
        session
    }

    /// Hands the message to the kernel before it returns, so that it outlives a prompt exit.
    pub fn send(&self, message: &Message) {
        let state = &mut *self.state.lock();
        if state.gone.is_some() {
            return;
        }
        state.control_channel.post(message);
        let by_rdma = state.needs_rdma();
        (state.owed).note_posted(message, &state.control_channel, by_rdma);
        for path in state.paths.iter_mut().filter(|path| path.is_stream()) {
            // A stream's error shows when the stream is read.
            let _ = path.write(&state.control_channel, true);
        }
        if !state.liveness.has_unacknowledged_messages() {
            self.changed.notify(usize::MAX);
        }
        state.liveness.report(liveness::Event::MessageSent);
        if state.paths.iter().any(|path| !path.is_stream())
            && !matches!(message, Message::Heartbeat)
        {
            state.round = None;
            self.poll_wanted.notify(1);
        }
    }

    pub fn register_link(
        self: &Arc<Self>,
        link: LinkId,
        who: Weak<dyn LinkHandler>,
    ) -> Result<LinkRegistration> {
        let mut state = self.state.lock();
        if let Some(cause) = &state.gone {
            return Err(cause.clone());
        }
        if state.links.contains_key(&link) {
            return Err(Error::violation("two links of one number"));
        }
        state.links.insert(link, who);
        state.liveness.report(liveness::Event::HasLinks(true));
        self.changed.notify(usize::MAX);
        let session = self.clone();
        Ok(LinkRegistration { session, link })
    }

    /// The sender's and the receiver's, once the peer's has come.
    pub fn infos(&self) -> Option<(Arc<PeerInfo>, Arc<PeerInfo>)> {
        let state = self.state.lock();
        let (ours, theirs) = (state.ours.clone(), state.theirs.clone()?);
        Some(match self.side {
            Side::Sending => (ours, theirs),
            Side::Receiving => (theirs, ours),
        })
    }

    pub fn host(&self) -> String {
        let theirs = self.state.lock().theirs.clone();
        theirs.map_or("the peer".into(), |info| info.host.clone())
    }

    pub fn describe(&self, routes: &[Route]) -> String {
        let Some((sender, receiver)) = self.infos() else {
            return String::new();
        };
        let names = routes
            .iter()
            .map(|route| route.describe(&sender, &receiver));
        names.collect::<Vec<_>>().join(" + ")
    }

    pub fn describe_with_transport(&self, routes: &[Route]) -> String {
        let transport = routes.first().map_or("", Route::transport);
        format!("{transport} ({})", self.describe(routes))
    }

    /// Whether an address of one of these routes is no longer offered.
    pub fn has_lost(&self, routes: &[Route]) -> bool {
        let infos = self.infos();
        infos.is_some_and(|(sender, receiver)| {
            routes
                .iter()
                .any(|route| route.absence(&sender, &receiver).is_some())
        })
    }

    /// What the receiving side knows of the routes, once nothing answers.
    pub fn explain_silence(&self) -> String {
        let (Some((sender, receiver)), since) = (self.infos(), self.silent_since()) else {
            return String::new();
        };
        let silence = format!(
            "silent for {} s",
            since.map_or(0, |since| since.elapsed().as_secs())
        );
        let explain = |(route, time): &(Route, Instant)| {
            let (name, age) = (route.describe(&sender, &receiver), time.elapsed().as_secs());
            let fate = route.absence(&sender, &receiver).unwrap_or(silence.clone());
            format!("{name}: worked ({age} s ago), then {fate}")
        };
        let paths: Vec<_> = self.state.lock().proven.iter().map(explain).collect();
        paths.join("; ")
    }

    /// Whether to give the warning now, however many links ask, and when it is next due.
    pub fn turn_to_warn(&self, warning: Warning) -> (bool, Instant) {
        let warned = &mut self.state.lock().warned[warning as usize];
        warned.take_if(|time| time.elapsed() >= WARNING_INTERVAL);
        (
            warned.is_none(),
            *warned.get_or_insert_with(Instant::now) + WARNING_INTERVAL,
        )
    }

    pub fn gone(&self) -> Option<Error> {
        self.state.lock().gone.clone()
    }

    pub(super) async fn end(&self) -> Error {
        until(&self.changed, || self.gone()).await
    }

    /// The first cause stands.
    pub(super) fn break_off(&self, cause: Error) {
        let state = &mut *self.state.lock();
        state.gone.get_or_insert(cause);
        for path in state.paths.drain(..) {
            state
                .liveness
                .report(liveness::Event::PathClosed(path.carrier()));
        }
        state.exit_watch = None;
        self.changed.notify(usize::MAX);
        self.message_arrived.notify(usize::MAX);
    }

    pub(super) fn publish(&self, info: Arc<PeerInfo>) {
        let message = Message::PeerInfo(PeerInfo::clone(&info));
        self.state.lock().ours = info;
        self.send(&message);
        self.changed.notify(usize::MAX);
    }

    /// Delivers peer infos and the words for links, and returns the next other message. At the end of
    /// the peer session it tells the links, after all the mail that had come.
    pub(super) async fn next_message(self: &Arc<Self>) -> Option<Message> {
        loop {
            let next = until(&self.message_arrived, || {
                let mut state = self.state.lock();
                (state.control_channel.next_message().transpose())
                    .or_else(|| state.gone.clone().map(Err))
            });
            let cause = match next.await {
                Ok(Message::Link(link, word)) => {
                    if let LinkMessage::Mapped(share, Err(_)) = word {
                        self.note_handle_closed(link, share);
                    }
                    if let Some(link) = self.link(link) {
                        link.handle_message(word);
                    }
                    continue;
                }
                Ok(Message::PeerInfo(info)) => match info.checked() {
                    Ok(info) => {
                        self.context.index_session(info.process, self);
                        self.state.lock().theirs = Some(Arc::new(info));
                        self.report(liveness::Event::InfoReceived);
                        self.changed.notify(usize::MAX);
                        continue;
                    }
                    Err(cause) => cause,
                },
                Ok(Message::Heartbeat) => continue,
                Ok(other) => return Some(other),
                Err(cause) => cause,
            };
            self.break_off(cause.clone());
            let links = std::mem::take(&mut self.state.lock().links);
            for link in links.values().filter_map(Weak::upgrade) {
                link.on_peer_lost(cause.clone());
            }
            return None;
        }
    }

    pub(super) fn link(&self, link: LinkId) -> Option<Arc<dyn LinkHandler>> {
        self.state.lock().links.get(&link).and_then(Weak::upgrade)
    }

    /// It takes the place of the route's earlier control path.
    pub(super) fn attach_stream(
        self: &Arc<Self>,
        socket: Socket,
        route: Option<Route>,
    ) -> Result<()> {
        // If it cannot be watched, its end must not look like our exit.
        socket.reset_on_close(true);
        self.state.lock().was_local |= socket.is_local();
        let (runtime, interest) = (&self.context.runtime, READABLE | WRITABLE | HUNG_UP);
        let watched = runtime.watch(socket.as_raw_fd(), interest);
        let (watch, mut edges) = watched.map_err(|cause| Error::os("watch a lifeline", cause))?;
        let id = self.attach(route, Connection::Stream(StreamCarrier::new(socket, watch)))?;
        let session = self.clone();
        let serve = async move {
            while edges.next().await {
                // A prober takes our acknowledgement to mean that its probe has been looked for.
                session.exchange(|path| path.id == id || !path.has_received);
            }
        };
        runtime.spawn(serve).detach();
        Ok(())
    }

    /// It takes the place of the route's earlier control path once the peer has written to it.
    pub(super) fn attach_control_qp(
        &self,
        control_qp: ControlQp,
        route: Route,
    ) -> Result<ControlPathId> {
        let id = self.attach(Some(route), Connection::Rdma(Box::new(control_qp)))?;
        self.state.lock().round = None;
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

    pub(super) fn path_on(&self, route: &Route) -> Option<ControlPathId> {
        let state = self.state.lock();
        let mut paths = state.paths.iter();
        let path = paths.find(|path| path.has_received && path.route.as_ref() == Some(route));
        path.map(|path| path.id)
    }

    pub(super) fn newest_stream(&self) -> Option<ControlPathId> {
        let state = self.state.lock();
        state
            .paths
            .iter()
            .rfind(|path| path.is_stream())
            .map(|path| path.id)
    }

    /// Returns the routes of those that went.
    pub(super) fn discard_paths(&self, unwanted: impl Fn(&ControlPath) -> bool) -> Vec<Route> {
        let state = &mut *self.state.lock();
        let discarded: Vec<_> = state.paths.extract_if(.., |path| unwanted(path)).collect();
        for path in &discarded {
            state
                .liveness
                .report(liveness::Event::PathClosed(path.carrier()));
        }
        if !discarded.is_empty() {
            self.changed.notify(usize::MAX);
        }
        let routes = discarded.iter().filter_map(|path| path.route).collect();
        discarded.into_iter().for_each(ControlPath::discard);
        routes
    }

    /// Reads the chosen control paths, and writes to all what is due. Returns whether a packet came or
    /// went.
    pub(super) fn exchange(&self, chosen: impl Fn(&ControlPath) -> bool) -> bool {
        let mut state = self.state.lock();
        let (mut losses, mut proven, mut stirred) = (Vec::new(), Vec::new(), false);
        let counts = |control_channel: &ControlChannel| {
            (control_channel.received(), control_channel.acknowledged())
        };
        let before = counts(&state.control_channel);
        for index in 0..state.paths.len() {
            let state = &mut *state;
            let (path, earlier) = (&mut state.paths[index], counts(&state.control_channel));
            let had_received = path.has_received;
            match chosen(path).then(|| path.read(&mut state.control_channel)) {
                Some(Ok(true)) => {
                    state.liveness.report(liveness::Event::PacketReceived);
                    stirred |= !path.is_stream();
                    proven.extend((!had_received).then_some((path.id, path.route)));
                }
                Some(Err(loss)) => losses.push((path.id, loss)),
                _ => {}
            }
            if counts(&state.control_channel) != earlier {
                state.last_news_by_rdma = !path.is_stream();
            }
        }
        let (received, acknowledged) = counts(&state.control_channel);
        if acknowledged > before.1 {
            let all = acknowledged == state.control_channel.posted();
            state
                .liveness
                .report(liveness::Event::MessagesAcknowledged { all });
        }
        if received > before.0 {
            self.message_arrived.notify(usize::MAX);
        }
        let needs_rdma = state.needs_rdma();
        let State {
            paths,
            control_channel,
            ..
        } = &mut *state;
        for path in paths {
            match path.write(control_channel, needs_rdma) {
                Ok(sent) => stirred |= sent,
                Err(loss) => losses.push((path.id, loss)),
            }
        }
        drop(state);
        for (id, route) in proven {
            self.set_path_of_route(id, route);
        }
        losses
            .into_iter()
            .for_each(|(id, loss)| self.lose(id, loss));
        stirred
    }

    fn lose(&self, id: ControlPathId, loss: Loss) {
        match loss {
            Loss::Violation(cause) => return self.break_off(cause),
            Loss::HangUp => self.report(liveness::Event::HangUp),
            Loss::Broken => {}
        }
        self.discard_paths(|path| path.id == id);
    }

    fn attach(&self, route: Option<Route>, connection: Connection) -> Result<ControlPathId> {
        let mut state = self.state.lock();
        if let Some(cause) = &state.gone {
            return Err(cause.clone());
        }
        state.last_path_id += 1;
        let path = ControlPath::new(state.last_path_id, route, connection);
        let (id, is_stream) = (path.id, path.is_stream());
        state
            .liveness
            .report(liveness::Event::PathOpened(path.carrier()));
        if state.paths.len() == MAX_CONTROL_PATHS {
            let oldest = state.paths.remove(0);
            state
                .liveness
                .report(liveness::Event::PathClosed(oldest.carrier()));
            oldest.discard();
        }
        state.paths.push(path);
        drop(state);
        self.set_path_of_route(id, route.filter(|_| is_stream));
        self.changed.notify(usize::MAX);
        Ok(id)
    }

    /// Makes that the route's one control path.
    fn set_path_of_route(&self, id: ControlPathId, route: Option<Route>) {
        let Some(route) = route else { return };
        self.discard_paths(|path| path.route == Some(route) && path.id < id);
        let proven = &mut self.state.lock().proven;
        proven.retain(|(other, _)| *other != route);
        proven.truncate(MAX_PROVEN - 1);
        proven.insert(0, (route, Instant::now()));
    }
}

impl State {
    /// Mail goes by RDMA only when TCP seems not to carry it.
    pub fn needs_rdma(&self) -> bool {
        self.last_news_by_rdma || self.liveness.needs_rdma(Instant::now())
    }

    pub fn has_stream(&self) -> bool {
        self.paths.iter().any(ControlPath::is_stream)
    }
}

impl Drop for LinkRegistration {
    fn drop(&mut self) {
        let state = &mut *self.session.state.lock();
        state.links.remove(&self.link);
        let has_links = !state.links.is_empty();
        state.liveness.report(liveness::Event::HasLinks(has_links));
        self.session.changed.notify(usize::MAX);
    }
}
