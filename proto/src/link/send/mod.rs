//! The sending end of a link, which chooses the paths and leads every migration.

mod eager_window;
mod health;
mod initiator;
mod routes;
mod search;
mod steering;
mod validation;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::eager_window::EagerWindow;
use self::health::Health;
use self::initiator::Initiator;
pub use self::routes::Routes;
use self::steering::Steering;
pub use self::steering::{Condition, RouteReading, SteeringContext, TRIAL_PERIOD, TrialKind};
use super::state::closed_by_peer;
use super::{AckProgress, Action, Config, Event, Link, Machine, PathStatus};
use crate::budget::Claim;
use crate::error::{Error, Result, Scope};
use crate::handshake::{Refusal, Side};
use crate::message::{
    Acceptance, Epoch, LinkMessage, MigrationInfo, NicCounts, RdmaOffer, Reason, Reject, Report,
};
use crate::migration::RecvWatermark;
use crate::rehash::Flow;
use crate::route::round_trips::ANSWER;
use crate::route::{Candidate, Route};
use crate::route_table::RouteConstraints;
use crate::{Countdown, RequestId, Sender, Striping};

/// An adapter's acknowledgement may be slower than the news that the receiver has exited.
const DRAIN: Duration = Duration::from_millis(200);

/// The sending end of a link.
///
/// Events only record facts. [`SendMachine::handle_timeout`] acts on them, and
/// [`SendMachine::poll_timeout`] says when the driver has to call it.
pub struct SendMachine {
    /// Matching, credit and scheduling. The host's data calls use it directly.
    pub sender: Sender,
    link: Link<SendAction>,
    initiator: Initiator,
    health: Health,
    steering: Box<Steering>,
    window: EagerWindow,
    timeout: Option<Instant>,
    /// The paths that the receiver uses are streams, which it reads to their end after a close.
    receiver_reads_streams: bool,
    /// How many eager messages are known to have reached the receiver's host.
    delivered_eager: u64,
    /// What the receiver last said that it had, before it left.
    last_report: Option<LastReport>,
}

enum LastReport {
    /// The receiver's process began to exit with the link open.
    Exiting(RecvWatermark),
    /// The receiver closed the link with these slots unfilled, and with so many eager messages.
    Closed(Vec<u64>, u64),
}

/// An event that only a sender takes.
pub enum SendEvent {
    /// The route table has changed.
    RoutesChanged,
    /// The answer to [`SendAction::AcquirePermit`].
    PermitGranted,
    /// The first answer to [`SendAction::OpenPaths`]: this end's queue pairs, or none for streams.
    Offered(Epoch, Vec<RdmaOffer>),
    /// The answer to [`SendAction::ConnectPaths`].
    PathsReady(Epoch, SendPaths),
    /// The paths of that epoch cannot be opened or connected.
    OpenFailed(Epoch, Error),
    /// The answer to [`SendAction::ConnectPaths`] if, of the flows that were tested, only these have
    /// answered. See [`SendMachine::flow_test_limit`].
    FlowsSilent(Epoch, Vec<Flow>),
    /// This end holds GPU memory that the proposed streams cannot carry.
    NeedsRdma(Epoch, Error),
    /// The receiver cannot map this end's GPU memory, so the link has to leave shared memory.
    SharedMemoryUnusable(Error),
    /// The answer to [`SendAction::CountNics`].
    NicsCounted(Epoch, NicCounts),
    /// The answer to [`Action::Fence`], with the state of the paths just before the fence.
    Fenced(PathStatus, Result<()>),
}

/// How a new path set carries messages.
#[derive(Clone, Copy)]
pub struct SendPaths {
    /// How messages are cut into chunks.
    pub striping: Striping,
    /// Whether messages may be sent ahead of their receives.
    pub takes_eager: bool,
}

/// An action that only a sender asks for.
#[derive(Debug)]
pub enum SendAction {
    /// Probe that route, unless a probe is under way, and record the outcome in the route table.
    Probe {
        /// The route to probe.
        route: Route,
        /// A busy process may leave this probe out.
        is_speculative: bool,
    },
    /// Tell the other links to this peer that the route table has changed.
    AnnounceRoutes,
    /// Queue for a permit, in place of any that is held or awaited.
    AcquirePermit(Permit),
    /// Give back the permit, or stop waiting for it.
    ReleasePermit,
    /// Keep routes for these constraints probed, in place of the earlier ones.
    Constrain(RouteConstraints),
    /// Open this end of a path set on these rails.
    OpenPaths(Epoch, Vec<Candidate>),
    /// Connect the paths that were opened to the receiver's.
    ConnectPaths(Acceptance),
    /// Start to use the paths that were connected.
    Activate(MigrationInfo),
    /// Read how much the NICs of the paths in use have carried.
    CountNics(Epoch),
    /// Call [`SendMachine::handle_tick`] at once.
    Tick,
    /// Tell the user.
    Notify(Notice),
}

/// The queues in which the links to one peer take turns at migrating, so that thousands of them do
/// not overrun the peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Permit {
    /// For a link's first paths.
    SetUp,
    /// For a link whose traffic has stopped. It does not wait for the idle links.
    Urgent,
    /// For an idle link, and for a failback.
    Idle,
}

/// What the user should know of a link's paths. The driver limits how often each is logged.
#[derive(Debug)]
pub enum Notice {
    /// The link has its first paths.
    SetUp,
    /// The link has migrated.
    Migrated {
        /// Whether that was a failover, a reconnection or a failback.
        reason: Reason,
        /// The routes that it has left.
        left: Vec<Route>,
        /// The fault that made it move. `None` for a failback.
        cause: Option<Error>,
        /// When traffic stopped.
        paused: Instant,
    },
    /// The link has migrated from these routes, for a trial or to undo one.
    MovedOnTrial(Vec<Route>),
    /// A trial has been measured.
    TrialEnded {
        /// What the link has tried.
        kind: TrialKind,
        /// The rails before the trial.
        left: Vec<Route>,
        /// Whether the link has gained by it.
        has_paid: bool,
        /// The link's rate in bytes a second before the trial, and in it if it was found busy.
        rates: (f64, Option<f64>),
        /// How long traffic paused for the migration.
        paused: Duration,
    },
    /// A route in use is slow or lossy as that says, and there is no standby to try.
    NoBetterRoute(String),
    /// Every route is down.
    Outage,
    /// TCP stands in for RDMA.
    Fallback,
    /// The link will use no stream from now on, for that reason.
    KeepsToRdma(Error),
}

impl SendMachine {
    /// Starts the set-up, which `limit` ends.
    pub fn new(
        now: Instant,
        config: Config,
        constraints: RouteConstraints,
        limit: Countdown,
        context: Arc<SteeringContext>,
    ) -> Self {
        let health = Health::new(now, config.peer_timeout);
        let window = EagerWindow::new(Claim::new(config.eager_budget.clone()));
        let mut link = Link::new(config);
        Self {
            sender: Sender::default(),
            initiator: Initiator::new(now, &mut link, constraints, limit),
            link,
            health,
            steering: Box::new(Steering::new(context)),
            window,
            timeout: Some(now),
            receiver_reads_streams: false,
            delivered_eager: 0,
            last_report: None,
        }
    }

    /// When the driver has to call [`SendMachine::handle_timeout`].
    pub fn poll_timeout(&self) -> Option<Instant> {
        self.timeout
    }

    /// Whether the paths in use may be polled. Streams are polled even after a fault: a receiver's
    /// exit breaks them at once, while its kernel goes on retransmitting its last acknowledgements.
    #[inline]
    pub fn may_poll(&self) -> bool {
        !self.link.is_closing() && (self.link.fault.is_none() || self.link.is_on_streams())
    }

    /// Whether the driver has to read the control stream of the paths that were committed to, and
    /// pass each [`RecvWatermark`] there to the [`Sender`]. A receiver that exits before its resume
    /// has got through leaves no other record of what it had.
    pub fn awaits_watermark(&self) -> bool {
        !self.link.is_open() && !self.link.is_closing() && self.initiator.is_committed()
    }

    /// Records the outcome of a send, since a host that is turned away waits for the link too.
    #[inline(always)]
    pub fn note_send(&mut self, tag: i32, request: Option<RequestId>) {
        self.health.note_send(tag, request.is_none());
    }

    fn has_undelivered_eager(&self) -> bool {
        self.delivered_eager < self.sender.eager_count()
    }

    /// Whether every stream that may hold an eager message `is_settled`.
    fn are_eager_streams(&self, paths: &PathStatus, is_settled: fn(AckProgress) -> bool) -> bool {
        let has_bulk = self.sender.has_unacknowledged_eager();
        let mut streams = paths
            .data
            .iter()
            .take(if has_bulk { usize::MAX } else { 1 });
        self.link.is_on_streams()
            && !paths.data.is_empty()
            && streams.all(|&(_, progress)| is_settled(progress))
    }

    fn note_delivery(&mut self, paths: &PathStatus) {
        let is_written = !self.sender.eager.has_unwritten();
        if is_written && self.are_eager_streams(paths, |it| it == AckProgress::Idle) {
            self.delivered_eager = self.sender.eager_count();
        }
    }

    /// Waits for the acknowledgements that a departed receiver has left on their way.
    fn drain(&mut self, now: Instant, paths: &PathStatus) {
        let may_complete = self.link.has_peer_left()
            && self.sender.has_incomplete_sends()
            && (paths.may_deliver_more || self.link.is_fencing);
        let limit = if may_complete {
            self.link.config.peer_timeout
        } else {
            DRAIN + ANSWER * self.link.distance
        };
        self.link.poll_drain(now, limit, true);
    }

    fn handle_message(&mut self, now: Instant, message: LinkMessage) -> Result<()> {
        match message {
            LinkMessage::Exiting(watermark) => {
                self.last_report = Some(LastReport::Exiting(watermark));
            }
            LinkMessage::ReceiverClosed {
                error,
                unfilled,
                eager,
            } => {
                self.last_report = Some(LastReport::Closed(unfilled, eager));
                self.link.on_peer_left(now, closed_by_peer(error));
                self.link.end_drain();
            }
            _ if self.link.is_closing() => {}
            LinkMessage::Answer(epoch, Ok(acceptance)) => self.on_acceptance(epoch, acceptance)?,
            LinkMessage::Answer(epoch, Err(Reject::NeedsRdma(cause))) => {
                self.initiator.on_needs_rdma(epoch, cause.into());
            }
            LinkMessage::Answer(epoch, Err(Reject::Failed(cause))) => {
                self.initiator.on_open_failed(epoch, cause.into());
            }
            LinkMessage::Answer(epoch, Err(Reject::Denied(cause))) => {
                self.initiator.on_open_failed(epoch, cause.at_sender());
            }
            LinkMessage::Credit(released) => self.on_credit(now, released)?,
            LinkMessage::Window(blocks) => self.on_window(now, blocks),
            LinkMessage::Resume(epoch, resume) => self.on_resume(now, epoch, &resume)?,
            LinkMessage::Report(epoch, _)
            | LinkMessage::Psns(epoch, _)
            | LinkMessage::NicCounts(epoch, ..)
                if epoch != self.link.epoch => {}
            LinkMessage::NicCounts(_, check, _) if check != self.steering.checks => {}
            LinkMessage::NicCounts(.., counts) => {
                self.steering.on_counts(now, Side::Receiving, counts)
            }
            LinkMessage::Psns(_, psns) => {
                self.health.on_psns();
                self.link.stalls.observe_psns(now, &psns);
            }
            LinkMessage::Report(_, Report::Broken(cause)) => {
                let cause = Error::remote(format!("at the receiver {}", cause.reason()));
                self.link.on_error(now, cause.scoped(Scope::Path));
            }
            LinkMessage::Report(_, Report::Denied(cause)) => {
                self.link.on_error(now, cause.at_sender());
            }
            LinkMessage::Report(_, Report::Stalled(time)) => {
                let since = now.checked_sub(time).unwrap_or(now);
                self.on_receivers_stall(Some(since));
            }
            LinkMessage::Report(_, Report::Flowing) => self.on_receivers_stall(None),
            _ => return Err(Error::violation("a sender's message")),
        }
        Ok(())
    }

    fn on_fenced(&mut self, now: Instant, paths: &PathStatus, outcome: Result<()>) {
        self.note_delivery(paths);
        if !self.link.on_fenced(now, outcome.as_ref().err()) {
            return self.commit();
        }
        // A send may complete only if no path can still be reading its buffer.
        match self.last_report.take().filter(|_| outcome.is_ok()) {
            Some(LastReport::Exiting(watermark)) => self.sender.on_receiver_exit(watermark),
            Some(LastReport::Closed(unfilled, eager)) => {
                self.sender.on_receiver_closed(&unfilled, eager)
            }
            None => {}
        }
        if let Some(error) = self.link.close_reason.take() {
            self.send_close(error);
        }
    }

    /// Tells the receiver what it cannot learn from the paths.
    fn send_close(&mut self, error: Option<Refusal>) {
        let is_delivered = !self.has_undelivered_eager();
        // What has reached the receiver's kernel needs only to be read.
        let needs_commit = self.link.epoch > 0 && !(self.receiver_reads_streams && is_delivered);
        let watermark = RecvWatermark {
            eager: if is_delivered { u64::MAX } else { 0 },
            first_slot: 0,
        };
        let commit = needs_commit.then(|| self.sender.commit(watermark, false));
        let eager = self.delivered_eager;
        self.link.send(LinkMessage::SenderClosed {
            error,
            commit,
            eager,
        });
    }
}

impl Machine for SendMachine {
    type Event = SendEvent;
    type Action = SendAction;

    #[inline]
    fn link(&self) -> &Link<SendAction> {
        &self.link
    }

    fn handle_event(&mut self, now: Instant, event: Event<SendEvent>) {
        self.timeout = Some(now);
        match event {
            Event::Message(message) => {
                if let Err(error) = self.handle_message(now, message) {
                    self.link.fail(now, error);
                }
            }
            Event::Error(error) => self.link.on_error(now, error),
            Event::Fail(error) => self.link.on_driver_failure(now, error),
            Event::MemoryUnreachable(error) => self.link.on_memory_unreachable(now, error),
            Event::PeerLost(cause) => self.link.on_peer_left(now, cause),
            Event::Abort => self.link.abort(now),
            Event::Close(_) => self.link.close(now),
            Event::Role(event) => match event {
                SendEvent::RoutesChanged => {}
                SendEvent::PermitGranted => self.initiator.on_permit(),
                SendEvent::Offered(epoch, offers) => self.on_offers(epoch, offers),
                SendEvent::PathsReady(epoch, paths) => self.initiator.on_ready(epoch, paths),
                SendEvent::OpenFailed(epoch, cause) => self.initiator.on_open_failed(epoch, cause),
                SendEvent::FlowsSilent(epoch, flows) => {
                    self.initiator.on_flows_silent(epoch, flows)
                }
                SendEvent::NeedsRdma(epoch, cause) => self.initiator.on_needs_rdma(epoch, cause),
                SendEvent::SharedMemoryUnusable(cause) => self.initiator.on_shm_unusable(cause),
                SendEvent::NicsCounted(epoch, _) if epoch != self.link.epoch => {}
                SendEvent::NicsCounted(_, counts) => {
                    self.steering.on_counts(now, Side::Sending, counts)
                }
                SendEvent::Fenced(paths, outcome) => self.on_fenced(now, &paths, outcome),
            },
        }
    }

    fn poll_action(&mut self) -> Option<Action<SendAction>> {
        self.link.fence_if_closing();
        self.link.actions.pop_front()
    }

    fn is_hanging(&self, now: Instant) -> bool {
        self.sender.has_incomplete_sends() && self.link.has_waited_long(now)
    }

    /// A send that waits only for room at the receiver needs no other path, since its route answers.
    fn prepare_exit(&mut self, paths: &PathStatus) -> bool {
        let is_answered = self.are_eager_streams(paths, |progress| {
            matches!(progress, AckProgress::Idle | AckProgress::Blocked)
        });
        // A link that is closing hands its undelivered sends to the close message, after the fence.
        let may_deliver = self.link.is_open() || self.link.close_reason.is_some();
        !may_deliver || !self.has_undelivered_eager() || is_answered
    }
}
