//! What both sides of a peer session keep, and the dispatch of its control messages to its links.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use event_listener::Event;
use futures_lite::FutureExt;
use parking_lot::Mutex;

use super::Context;
use super::control_path::{ControlPath, ControlPathId};
use super::exit_watch::ExitWatch;
use super::liveness::LivenessMonitor;
use super::open_handles::OpenHandles;
use super::telemetry::RouteStats;
use crate::error::{Error, Kind, Result};
use crate::protocol::ExportId;
use crate::protocol::control_channel::ControlChannel;
use crate::protocol::handshake::{Secret, Side};
use crate::protocol::info::PeerInfo;
use crate::protocol::linger::OwedMessages;
use crate::protocol::listen_addrs::AddressHistory;
use crate::protocol::liveness::Event::{HasLinks, InfoReceived};
use crate::protocol::message::{Epoch, LinkId, LinkMessage, Message};
use crate::protocol::route::Route;
use crate::protocol::route::round_trips::RoundTrips;
use crate::runtime::{catch_panic, catch_panic_async, log_panic, until};
use crate::sys::socket::ConnectTarget;
use crate::sys::staging::Export;
use crate::transport::stream::Pipe;

pub(super) const WARNING_INTERVAL: Duration = Duration::from_secs(30);

/// What two processes share for all the links that go from one of them to the other.
pub struct PeerSession {
    pub context: Arc<Context>,
    pub secret: Secret,
    pub side: Side,
    pub(super) state: Mutex<State>,
    /// Fires when the control paths, the links or a peer info change, and when the session ends.
    pub(super) changed: Event,
    pub(super) message_arrived: Event,
    /// Fires when the control queue pairs should be polled before their time.
    pub(super) poll_wanted: Event,
}

pub(super) struct State {
    pub control_channel: ControlChannel,
    /// The control paths, the oldest first.
    pub paths: Vec<ControlPath>,
    pub last_path_id: ControlPathId,
    pub exit_watch: Option<ExitWatch>,
    /// Where the sender last opened a control path that has no route.
    pub last_target: Option<ConnectTarget>,
    pub round_trips: RoundTrips,
    /// A control path has been a Unix socket.
    pub was_local: bool,
    pub ours: Arc<PeerInfo>,
    pub theirs: Option<Arc<PeerInfo>>,
    pub address_history: AddressHistory,
    pub links: HashMap<LinkId, Weak<dyn LinkHandler>>,
    pub liveness: LivenessMonitor,
    /// The pause after the last poll of the control queue pairs. `None` restarts the back-off.
    pub poll_interval: Option<Duration>,
    /// When a link was last seen with anything under way.
    pub last_work: Option<Instant>,
    /// The last new message or acknowledgement came by RDMA, so the answer should go that way too.
    pub last_news_by_rdma: bool,
    pub owed: OwedMessages,
    /// Why the last attempt at a first control path failed.
    pub last_connect_error: Option<Error>,
    /// When each [`Warning`] was last given.
    warned: [Option<Instant>; 6],
    /// The routes that have had a control path, each with when it last got one, the latest first.
    pub proven: Vec<(Route, Instant)>,
    pub route_stats: Vec<RouteStats>,
    pub open_handles: OpenHandles,
    /// The open drain queries by number, each with the sender's answer once that has come.
    pub drain_answers: HashMap<u64, Option<bool>>,
    /// Why the session has ended.
    pub gone: Option<Error>,
}

/// A link, as its peer session sees it. Calls come from the background, with no lock held.
pub trait LinkHandler: Send + Sync {
    fn handle_message(self: Arc<Self>, message: LinkMessage);

    /// A stream has come for the path set of that epoch.
    fn join(self: Arc<Self>, _epoch: Epoch, _path: Option<u8>, _pipe: Pipe) {}

    /// The sender offers GPU memory.
    fn offer(self: Arc<Self>, _share: ExportId, _export: Export) {}

    /// Called again and again while the process exits with the link open. Returns false for as
    /// long as an exit could lose a send that was reported done, or fail one that arrived. It must
    /// not wait for the link's lock, which the exiting thread may hold.
    fn prepare_exit(self: Arc<Self>) -> bool;

    /// The peer session has ended. No message follows.
    fn on_peer_lost(self: Arc<Self>, cause: Error);
}

/// A warning that is given once for all links to a peer.
#[derive(Clone, Copy)]
pub enum Warning {
    Fallback,
    Outage,
    NoSharedMemory,
    NoCudaIpc,
    BadRoute,
    /// The event of an outage, which the receiver records too.
    OutageEvent,
}

/// The session delivers a link's messages until this is dropped.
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
            round_trips: RoundTrips::default(),
            was_local: false,
            ours,
            theirs: None,
            address_history: AddressHistory::default(),
            links: HashMap::new(),
            liveness: LivenessMonitor::new(context.liveness_config()),
            poll_interval: None,
            last_work: None,
            last_news_by_rdma: false,
            owed: OwedMessages::default(),
            last_connect_error: None,
            warned: [None; 6],
            proven: Vec::new(),
            route_stats: Vec::new(),
            open_handles: OpenHandles::default(),
            drain_answers: HashMap::new(),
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
        let this = session.clone();
        session.spawn("watching a peer", async move {
            let verdict = this.drive_liveness().or(this.end());
            let watch = async { this.break_off(verdict.await) };
            watch.or(this.poll_control_qps()).await;
        });
        session
    }

    pub fn register_link(
        self: &Arc<Self>,
        link: LinkId,
        handler: Weak<dyn LinkHandler>,
    ) -> Result<LinkRegistration> {
        let mut state = self.state.lock();
        state.ensure_open()?;
        if state.links.contains_key(&link) {
            return Err(Error::violation("two links of one number"));
        }
        state.links.insert(link, handler);
        state.liveness.report(HasLinks(true));
        self.changed.notify(usize::MAX);
        let session = self.clone();
        Ok(LinkRegistration { session, link })
    }

    /// The sender's and the receiver's peer info, once the peer's has come.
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

    /// Whether an address of one of these routes is no longer offered.
    pub fn has_lost(&self, routes: &[Route]) -> bool {
        let Some((sender, receiver)) = self.infos() else {
            return false;
        };
        (routes.iter()).any(|route| route.absence(&sender, &receiver).is_some())
    }

    /// Whether to give the warning now. It is given once in an interval, however many links ask.
    pub fn should_warn(&self, warning: Warning) -> bool {
        let warned = &mut self.state.lock().warned[warning as usize];
        let is_due = warned.is_none_or(|time| time.elapsed() >= WARNING_INTERVAL);
        if is_due {
            *warned = Some(Instant::now());
        }
        is_due
    }

    /// Why the session has ended, if it has.
    pub fn gone(&self) -> Option<Error> {
        self.state.lock().gone.clone()
    }

    pub(super) async fn end(&self) -> Error {
        until(&self.changed, || self.gone()).await
    }

    /// Ends the session, unless it has ended. The control paths close with a FIN, so that the
    /// peer's links fail too.
    pub(super) fn break_off(&self, cause: Error) {
        let mut state = self.state.lock();
        state.gone.get_or_insert(cause);
        state.remove_paths(|_| true);
        state.exit_watch = None;
        self.changed.notify(usize::MAX);
        self.message_arrived.notify(usize::MAX);
    }

    /// Starts a task that serves this session. A panic in the task ends the session.
    pub(super) fn spawn(
        self: &Arc<Self>,
        doing: &'static str,
        task: impl Future<Output = ()> + Send + 'static,
    ) {
        let (session, runtime) = (self.clone(), &self.context.runtime);
        let on_panic = move |error| session.break_off(error);
        runtime.spawn_guarded(doing, task, on_panic).detach();
    }

    pub(super) fn publish(&self, info: Arc<PeerInfo>) {
        let message = Message::PeerInfo(PeerInfo::clone(&info));
        self.state.lock().ours = info;
        self.send(&message);
        self.changed.notify(usize::MAX);
    }

    pub(super) fn link(&self, link: LinkId) -> Option<Arc<dyn LinkHandler>> {
        self.state.lock().links.get(&link).and_then(Weak::upgrade)
    }

    /// Dispatches control messages until the session ends, and then fails its links. `handle` gets
    /// the messages that only one side understands, and `background` runs meanwhile.
    pub(super) async fn run(
        self: &Arc<Self>,
        mut handle: impl FnMut(Message) -> Result<()>,
        background: impl Future<Output = ()>,
    ) -> Error {
        let dispatch = async {
            loop {
                // The links get every message that had come before the session ended.
                let message = until(&self.message_arrived, || {
                    let mut state = self.state.lock();
                    let message = state.control_channel.next_message().transpose();
                    message.or_else(|| state.gone.clone().map(Err))
                });
                match message.await? {
                    Message::Link(link, message) => self.deliver(link, message),
                    Message::PeerInfo(info) => self.set_peer_info(info.checked()?),
                    Message::Heartbeat => {}
                    other => handle(other).unwrap_or_else(|cause| self.break_off(cause)),
                }
            }
        };
        let background = async {
            background.await;
            std::future::pending().await
        };
        let ended = catch_panic_async("handling control messages", dispatch.or(background));
        let (Ok(Err::<std::convert::Infallible, _>(cause)) | Err(cause)) = ended.await;
        // The host may never ask the links that this fails.
        if cause.kind() == Kind::Panic {
            log_panic(cause.clone());
        }
        self.break_off(cause.clone());
        let links = std::mem::take(&mut self.state.lock().links);
        for link in links.values().filter_map(Weak::upgrade) {
            let fail = || link.on_peer_lost(cause.clone());
            catch_panic("failing a link", fail).unwrap_or_else(log_panic);
        }
        cause
    }

    fn deliver(&self, link: LinkId, message: LinkMessage) {
        if let LinkMessage::Mapped(export, Err(_)) = message {
            self.note_handle_closed(link, export);
        }
        if let Some(link) = self.link(link) {
            link.handle_message(message);
        }
    }

    fn set_peer_info(self: &Arc<Self>, info: PeerInfo) {
        self.context.index_session(info.process, self);
        self.context.network.note_peer(&info);
        let mut state = self.state.lock();
        if let Some(earlier) = state.theirs.replace(Arc::new(info)) {
            state.address_history.remember(earlier.listen_addrs());
        }
        state.liveness.report(InfoReceived);
        self.changed.notify(usize::MAX);
    }
}

impl State {
    /// The addresses in the peer's latest peer info, and the others at which it may listen.
    pub fn peer_addrs(&self) -> [Vec<SocketAddr>; 2] {
        let listed: Vec<_> = (self.theirs.iter().flat_map(|it| it.listen_addrs())).collect();
        let others = self.address_history.besides(&listed);
        [listed, others]
    }

    pub fn ensure_open(&self) -> Result<()> {
        self.gone.clone().map_or(Ok(()), Err)
    }
}

impl Drop for LinkRegistration {
    fn drop(&mut self) {
        let state = &mut *self.session.state.lock();
        state.links.remove(&self.link);
        state.liveness.report(HasLinks(!state.links.is_empty()));
        self.session.changed.notify(usize::MAX);
    }
}
