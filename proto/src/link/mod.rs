//! The two ends of a link, as state machines.
//!
//! A [`SendMachine`] and a [`RecvMachine`] decide when a link migrates, how long it waits, and what
//! its close must deliver. They do no I/O. A driver feeds them [`Event`]s with the time, calls
//! `handle_tick` every few milliseconds while work is under way, and carries out every [`Action`]
//! that [`Machine::poll_action`] returns, in order. The plugin has one such driver, and the
//! simulation has another.

mod params;
mod recv;
mod send;
mod stall;
mod state;
mod timers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use params::NegotiatedParams;
pub use recv::{AcceptedPaths, RecvAction, RecvEvent, RecvMachine};
pub use send::{
    Condition, Notice, Permit, RouteReading, Routes, SendAction, SendEvent, SendMachine, SendPaths,
    SteeringContext, TRIAL_PERIOD, TrialKind,
};
pub use stall::AckProgress;

use self::stall::StallDetector;
use self::state::State;
use self::timers::ProgressTimer;
use crate::error::{Error, Kind, Scope};
use crate::handshake::Refusal;
use crate::message::{Epoch, LinkMessage};
use crate::meter::FlowSample;
use crate::route::Route;
use crate::route::round_trips::ANSWER;
use crate::{Countdown, EagerBudget};

/// A wait of this length is worth telling the user about. Shorter ones are normal in a job.
pub const NOTABLE_WAIT: Duration = Duration::from_secs(2);

/// The longest time between two of the driver's calls of `handle_tick`, under that path timeout.
pub fn tick_interval(path_timeout: Duration) -> Duration {
    (path_timeout / 10).clamp(Duration::from_millis(2), Duration::from_millis(50))
}

/// The time from tick `number` to the next. It varies as if by chance, since ticks at a steady pace
/// would find a job whose steps have that pace always busy, or never.
pub fn tick_length(interval: Duration, number: u32) -> Duration {
    let scrambled = number.wrapping_mul(number).wrapping_mul(0x9e37_79b9);
    interval.mul_f64(1.0 - 0.4 * f64::from(scrambled) / f64::from(u32::MAX))
}

/// What the driver of either end needs of its machine.
pub trait Machine {
    /// The events that only this end takes.
    type Event;
    /// The actions that only this end asks for.
    type Action;

    /// The state that both ends have.
    fn link(&self) -> &Link<Self::Action>;

    /// Records an event. It never blocks, so a data call may report an [`Event::Error`].
    fn handle_event(&mut self, now: Instant, event: Event<Self::Event>);

    /// Returns the next thing that the driver has to do.
    fn poll_action(&mut self) -> Option<Action<Self::Action>>;

    /// Whether requests have long been waiting for a peer that has not left. A close at such a
    /// time aborts a job that hangs, and does not merely withdraw a receive that was posted ahead.
    fn is_hanging(&self, now: Instant) -> bool;

    /// Called repeatedly while the process exits with the link open. Returns false for as long as
    /// the exit could lose a send that was reported done, or fail a send that has arrived.
    fn prepare_exit(&mut self, paths: &PathStatus) -> bool;
}

/// Something that has happened to a link.
pub enum Event<E> {
    /// A control message has come from the other end.
    Message(LinkMessage),
    /// A path or a data call has failed. The error's [`Scope`] says whether the link can go on.
    Error(Error),
    /// The link cannot go on, whatever the error's scope.
    Fail(Error),
    /// [`Action::CommitMemory`] found memory that the new paths cannot reach.
    MemoryUnreachable(Error),
    /// The peer has exited, or has broken the protocol. No control message follows.
    PeerLost(Error),
    /// The host has deregistered memory with a request in flight.
    Abort,
    /// The host has closed the link, when its paths were in this state.
    Close(PathStatus),
    /// An event of one end only.
    Role(E),
}

/// Something that a driver has to do.
#[derive(Debug)]
pub enum Action<A> {
    /// Send a control message to the other end.
    Send(LinkMessage),
    /// Ask the peer for a sign of life, unless another link has just done so.
    Heartbeat,
    /// From now on, register memory for the paths that were opened last, and for no others.
    CommitMemory,
    /// Stop opening paths, and drop any that were opened and not activated.
    DiscardPaths,
    /// End the paths in use, if there are any, and answer with this end's `Fenced` event once they
    /// can no longer touch the host's memory.
    Fence,
    /// Tell the user that requests wait for the last data of a peer that has exited.
    WarnOfLongDrain,
    /// An action of one end only.
    Role(A),
}

/// What holds for the life of a link.
#[derive(Clone)]
pub struct Config {
    /// The peer's host name, for errors.
    pub host: String,
    /// How long requests wait while no path works.
    pub peer_timeout: Duration,
    /// How long a path on a LAN may leave bytes unacknowledged.
    pub path_timeout: Duration,
    /// False if a silent path is only reported, and never left.
    pub leaves_silent_paths: bool,
    /// What the two processes allow.
    pub params: NegotiatedParams,
    /// The memory that this process has for eager windows.
    pub eager_budget: Arc<EagerBudget>,
}

/// What the peer session knows of the peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct PeerStatus {
    /// The peer's host answers, but its process does not run.
    pub is_stopped: bool,
    /// Nothing answers for the peer.
    pub is_silent: bool,
    /// The longest round trip among the routes that the link uses, or zero on a LAN.
    pub distance: Duration,
}

/// The state of the paths in use, as the kernel or the adapters tell it. It is empty without paths.
#[derive(Clone, Debug, Default)]
pub struct PathStatus {
    /// At the sender, the rail and the progress of each data path. On streams the first is the
    /// inline stream.
    pub data: Vec<(usize, AckProgress)>,
    /// At the sender, a sample of each data path that crosses a network.
    pub flows: Vec<FlowSample>,
    /// The progress of what carries this end's grants, acknowledgements or grant requests.
    pub control: Option<AckProgress>,
    /// At the sender, the rail on which a further stream is being opened.
    pub joining_rail: Option<usize>,
    /// A stream that outlives the peer's exit has not been read to its end. That is the control
    /// stream at the sender, and any that may carry eager messages at the receiver.
    pub may_deliver_more: bool,
}

/// The state that both ends of a link have.
pub struct Link<A> {
    config: Config,
    state: State,
    /// When the link ceased to be open.
    ended: Option<Instant>,
    /// The reason to give the peer, while a close message is due.
    close_reason: Option<Option<Refusal>>,
    /// The last epoch that was committed.
    epoch: Epoch,
    /// The routes of the paths that were activated last.
    routes: Vec<Route>,
    /// The latest [`PeerStatus::distance`].
    distance: Duration,
    /// The first error of the paths in use.
    fault: Option<PathFault>,
    /// Why the paths that are being committed to must carry nothing.
    next_fault: Option<PathFault>,
    is_fencing: bool,
    /// The driver has panicked during a fence, or while one was due.
    may_lose_fence: bool,
    stalls: StallDetector,
    /// How long the host's requests have waited with no message moving.
    requests: ProgressTimer,
    /// How long the host's requests have waited with not even a packet moving.
    traffic: ProgressTimer,
    /// How long the peer has given no sign of life while `traffic` runs.
    silence: Countdown,
    actions: VecDeque<Action<A>>,
}

#[derive(Clone)]
struct PathFault {
    since: Instant,
    cause: Error,
}

impl Config {
    /// How often a link that waits asks for a sign of life.
    pub fn heartbeat_interval(&self) -> Duration {
        Duration::from_secs(1).min(self.peer_timeout / 4)
    }

    /// The error of a wait that `BRAID_PEER_TIMEOUT` has ended.
    pub fn no_path(&self, history: &str) -> Error {
        let message = format!(
            "no path to {} within BRAID_PEER_TIMEOUT ({:?}): {history}",
            self.host, self.peer_timeout
        );
        Error::remote(message).of_kind(Kind::NoPath)
    }
}

impl<A> Link<A> {
    fn new(config: Config) -> Self {
        Self {
            state: State::Open,
            ended: None,
            close_reason: None,
            epoch: 0,
            routes: Vec::new(),
            distance: Duration::ZERO,
            fault: None,
            next_fault: None,
            is_fencing: false,
            may_lose_fence: false,
            stalls: StallDetector::default(),
            requests: ProgressTimer::default(),
            traffic: ProgressTimer::default(),
            silence: Countdown::new(config.peer_timeout),
            actions: VecDeque::new(),
            config,
        }
    }

    /// What holds for the life of the link.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The last epoch that was committed, or zero during set-up.
    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    /// The first error of the paths in use.
    #[inline]
    pub fn fault(&self) -> Option<&Error> {
        self.fault.as_ref().map(|fault| &fault.cause)
    }

    /// Whether this end may put anything new on its paths.
    #[inline]
    pub fn may_transmit(&self) -> bool {
        self.is_open() && self.fault.is_none() && !self.is_fencing
    }

    /// Since when the host's requests have waited with no message moving.
    pub fn waiting_since(&self) -> Option<Instant> {
        self.requests.since()
    }

    /// How long the paths in use may leave bytes unacknowledged. A stall is examined after half of
    /// this, so each half allows for an answer.
    fn path_timeout(&self) -> Duration {
        self.config.path_timeout + 2 * ANSWER * self.distance
    }

    fn is_on_streams(&self) -> bool {
        self.routes.first().is_some_and(|route| !route.is_rdma())
    }

    fn send(&mut self, message: LinkMessage) {
        self.actions.push_back(Action::Send(message));
    }

    fn push(&mut self, action: A) {
        self.actions.push_back(Action::Role(action));
    }

    fn on_error(&mut self, now: Instant, cause: Error) {
        match cause.scope() {
            Scope::Path | Scope::Access => {
                self.fault.get_or_insert(PathFault { since: now, cause });
            }
            Scope::Link | Scope::Peer => self.fail(now, cause),
        }
    }

    fn on_memory_unreachable(&mut self, now: Instant, cause: Error) {
        self.next_fault = Some(PathFault { since: now, cause });
    }

    fn fence(&mut self) {
        if !std::mem::replace(&mut self.is_fencing, true) {
            self.actions.push_back(Action::Fence);
        }
    }

    /// Forgets the old paths' faults, once they are fenced.
    fn enter_epoch(&mut self, epoch: Epoch) {
        self.epoch = epoch;
        self.fault = self.next_fault.take();
        self.stalls = StallDetector::default();
    }
}
