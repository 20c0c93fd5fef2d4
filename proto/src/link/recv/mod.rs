//! The receiving end of a link. The sender chooses the paths, so this end reports its faults to
//! the sender and follows.

mod responder;

use std::time::{Duration, Instant};

pub use self::responder::AcceptedPaths;
use self::responder::Responder;
use super::state::closed_by_peer;
use super::{AckProgress, Action, Config, Event, Link, Machine, PathStatus, PeerStatus};
use crate::budget::Claim;
use crate::error::{Error, Fault, Result, Scope};
use crate::info::Fabric;
use crate::message::{
    BlockedReason, Epoch, LinkMessage, MigrationInfo, Proposal, Reason, Reject, Report,
};
use crate::migration::RecvWatermark;
use crate::route::NicSet;
use crate::route::round_trips::ANSWER;
use crate::standby::rails_of;
use crate::{Countdown, Receiver, RecvMemory};

/// How long a departed sender's streams are read after the last arrival, where no kernel can
/// be retransmitting a send that was reported done.
const STREAM_DRAIN: Duration = Duration::from_millis(800);
/// An adapter acknowledges a write a moment before its completion can be polled.
const VERBS_DRAIN: Duration = Duration::from_millis(200);

/// The receiving end of a link.
pub struct RecvMachine<M> {
    /// Matching and credit. The host's data calls use it directly.
    pub receiver: Receiver<M>,
    /// While this is set, the link fails if the sender vanishes, as if a receive were posted.
    pub is_awaited: bool,
    /// Set by the driver whenever it finds a GPU flush unfinished. Each tick clears it.
    pub flush_waits: bool,
    link: Link<RecvAction>,
    responder: Responder,
    /// The memory for the sender's eager window.
    claim: Claim,
    /// What the last [`LinkMessage::Credit`] reported.
    credited: u64,
    /// Set while a fence waits for messages that the sender takes for delivered.
    fence_delay: Option<Countdown>,
    /// The NICs of this end's device. Any other NIC is a standby.
    own_nics: NicSet,
    /// The host's memory as it is with no paths.
    unreached_memory: M,
    /// What the sender was last told of the paths.
    reported: Report,
    /// What the sender last said about its own waits.
    senders_wait: Option<BlockedReason>,
    /// How long a flush has waited for broken paths to be replaced.
    flush_outage: Countdown,
    /// The most eager messages that a departed sender may have left in the streams. Only those
    /// sends are done so early, and a close message counts or carries them.
    eager_in_streams: u64,
    /// One socket carries both the inline and the control stream, so an exit may reset it.
    has_single_socket: bool,
    /// The receiver's count of arrivals at the last tick of a drain.
    arrivals: u64,
    /// What the last [`LinkMessage::Exiting`] reported.
    told_at_exit: RecvWatermark,
    /// The host closed the link when the sender might still lack acknowledgements.
    close_replaces_acks: bool,
}

/// An event that only a receiver takes.
pub enum RecvEvent<M> {
    /// The answer to [`RecvAction::OpenPaths`].
    PathsOpened(Epoch, std::result::Result<AcceptedPaths, Reject>),
    /// The inline and control streams of the proposed paths have both connected.
    StreamsJoined {
        /// The two share one socket.
        has_single_socket: bool,
    },
    /// The answer to [`Action::Fence`], with the host's memory as the proposed paths reach it.
    Fenced(Result<M>),
}

/// An action that only a receiver asks for.
#[derive(Debug)]
pub enum RecvAction {
    /// Open this end of the proposed paths, in place of any that were proposed before.
    OpenPaths(Proposal),
    /// Make what the fenced paths wrote to a GPU visible there.
    FlushOldPaths,
    /// Start to use the proposed paths.
    Activate(MigrationInfo),
    /// Send [`LinkMessage::Psns`] for that epoch, with each queue pair's packet sequence number.
    QueryPsns(Epoch),
    /// Send [`LinkMessage::NicCounts`] for that epoch and check, with what the NICs have carried.
    CountNics(Epoch, u32),
    /// Count the sender's trials as one migration, for that reason.
    NoteKeptTrial(Reason),
    /// Make the process's exit wait until the control messages that were sent so far have arrived.
    DeliverBeforeExit,
}

impl<M: RecvMemory + Clone> RecvMachine<M> {
    /// `memory` is reached by no path yet. `takes_eager` is false on a device that takes GPU pointers.
    pub fn new(config: Config, own_nics: NicSet, memory: M, takes_eager: bool) -> Self {
        Self {
            receiver: Receiver::new(memory.clone()),
            unreached_memory: memory,
            is_awaited: false,
            flush_waits: false,
            responder: Responder::Settled,
            claim: Claim::new(config.eager_budget.clone()),
            fence_delay: None,
            own_nics,
            reported: Report::Flowing,
            senders_wait: None,
            flush_outage: Countdown::new(config.peer_timeout),
            eager_in_streams: if takes_eager { u64::MAX } else { 0 },
            credited: 0,
            has_single_socket: false,
            arrivals: 0,
            told_at_exit: RecvWatermark::default(),
            close_replaces_acks: false,
            link: Link::new(config),
        }
    }

    /// Whether the host waits for a message.
    pub fn has_requests(&self) -> bool {
        self.is_awaited || self.receiver.has_unfilled()
    }

    /// What holds up a message that both ends have posted.
    pub fn blocked_reason(&self) -> Option<BlockedReason> {
        match self.reported {
            Report::Stalled(_) | Report::Broken(_) | Report::Denied(_) => {
                Some(BlockedReason::PathDown)
            }
            Report::Flowing if self.has_requests() => self.senders_wait,
            // Only a flush can be waiting.
            Report::Flowing => Some(BlockedReason::InTransit),
        }
    }

    /// Runs the timers, after the driver has polled the paths. Returns whether more ticks are needed.
    ///
    /// `has_lost_route` says that a route in use is no longer offered. `history` describes the routes
    /// for an error.
    pub fn handle_tick(
        &mut self,
        now: Instant,
        paths: &PathStatus,
        peer: PeerStatus,
        has_lost_route: bool,
        history: impl Fn() -> String,
    ) -> bool {
        self.link.distance = peer.distance;
        self.poll_fence_delay(now);
        if !self.link.is_open() {
            self.drain(now, paths);
            return !self.link.is_closing();
        }
        if !self.link.is_on_streams() {
            self.return_window_credit();
        }
        // The faults of paths that are being fenced end with those paths.
        let is_unsettled = self.link.is_fencing || self.report_paths(now, paths, has_lost_route);
        let flush_waits = std::mem::take(&mut self.flush_waits);
        let is_pending = flush_waits || self.has_requests();
        let (link, arrivals) = (&mut self.link, self.receiver.arrivals());
        link.requests.observe(now, is_pending, arrivals);
        if link.has_peer_vanished(now, is_pending, arrivals, peer) {
            link.fail(now, link.config.no_path(&history()));
        }

        // The sender may have nothing to send, and then sets no limit of its own.
        let is_outage = flush_waits && link.fault.is_some() && !peer.is_stopped;
        let has_lasted = self.flush_outage.has_expired_while(is_outage, now);
        let is_late = |since| now >= since + 2 * link.config.path_timeout;
        if let Some(cause) = link.fault().filter(|_| has_lasted) {
            link.fail(now, link.config.no_path(&format!("{}: {cause}", history())));
        } else if flush_waits && link.traffic.since().is_some_and(is_late) {
            link.on_error(now, Error::path("a flush went unanswered"));
        }
        is_pending || is_unsettled
    }

    /// Lets the sender give its eager window back, though it is idle or has moved to RDMA.
    pub fn return_window_credit(&mut self) {
        let released = self.receiver.released_eager();
        if self.receiver.has_window() && self.link.is_open() && self.credited < released {
            self.credited = released;
            self.link.send(LinkMessage::Credit(released));
        }
    }

    /// Tells the sender when the state of the paths has changed. Returns whether it may change again
    /// by the mere passing of time.
    fn report_paths(&mut self, now: Instant, paths: &PathStatus, has_lost_route: bool) -> bool {
        let timeout = self.link.path_timeout();
        let is_own_denial = self.link.fault().is_some_and(|it| self.is_own_denial(it));
        let link = &mut self.link;
        let report = match link.fault.clone() {
            // An adapter that is being removed loses its memory before its route is withdrawn.
            Some(fault) if is_own_denial => {
                if !has_lost_route && now >= fault.since + timeout {
                    link.fail(now, fault.cause);
                }
                return !has_lost_route;
            }
            Some(fault) => Report::of(&fault.cause),
            None => {
                link.stalls.observe(now, paths);
                let stall = link.stalls.longest(now, timeout / 2, None);
                stall.map_or(Report::Flowing, |stall| Report::Stalled(now - stall.since))
            }
        };
        if std::mem::discriminant(&report) != std::mem::discriminant(&self.reported) {
            self.report(report);
        }
        self.link.fault.is_none() && !self.link.stalls.is_idle()
    }

    /// Whether the fault is an access error of one of this device's own NICs. The sender judges any
    /// other, since that may be a standby's.
    fn is_own_denial(&self, fault: &Error) -> bool {
        fault.scope() == Scope::Access
            && fault.fault() == Fault::Local
            && rails_of(fault, &self.link.routes).all(|it| self.own_nics.contains(it.to.nic))
    }

    fn report(&mut self, report: Report) {
        // The control paths may have died with the link's, and only a check gets them replaced.
        if matches!(report, Report::Stalled(_)) {
            self.link.actions.push_back(Action::Heartbeat);
        }
        self.reported = report.clone();
        self.link.send(LinkMessage::Report(self.link.epoch, report));
    }

    /// Waits for what a departed sender has left on its way. Over TCP the streams are read to
    /// their ends, since the sender's kernel retransmits eager messages through an outage.
    fn drain(&mut self, now: Instant, paths: &PathStatus) {
        let arrivals = self.receiver.arrivals();
        // A commit that waits for the fence may hold eager messages.
        if std::mem::replace(&mut self.arrivals, arrivals) != arrivals || self.link.is_fencing {
            self.link.extend_drain();
        }
        let may_be_in_flight = self.is_on_tcp()
            && self.link.has_peer_left()
            && self.receiver.watermark().eager < self.eager_in_streams
            && !self.has_single_socket;
        let limit = if self.receiver.has_bounced() {
            self.link.config.peer_timeout
        } else if self.link.is_fencing || !self.link.is_on_streams() {
            VERBS_DRAIN
        } else if !paths.may_deliver_more {
            Duration::ZERO
        } else if may_be_in_flight {
            self.link.config.peer_timeout
        } else {
            STREAM_DRAIN + ANSWER * self.link.distance
        };
        let is_awaited = self.receiver.has_unfilled();
        self.link.poll_drain(now, limit, is_awaited);
    }

    fn is_on_tcp(&self) -> bool {
        (self.link.routes.first()).is_some_and(|route| route.fabric == Fabric::Ip)
    }

    /// Whether the sender may still lack acknowledgements. An adapter does not tell whether its own
    /// have arrived, and shared memory cannot lose any.
    fn may_owe_acks(&self, paths: &PathStatus) -> bool {
        let is_delivered = if self.is_on_tcp() {
            self.link.fault.is_none() && paths.control == Some(AckProgress::Idle)
        } else {
            self.link.is_on_streams()
        };
        self.has_sent_acks() && !is_delivered
    }

    /// Whether acknowledgements that have reached the sender's host may go unread there. A sender
    /// whose proposal has been accepted may fence its old paths at any moment.
    fn may_acks_go_unread(&self) -> bool {
        self.has_sent_acks() && matches!(self.responder, Responder::Ready(_))
    }

    fn has_sent_acks(&self) -> bool {
        self.link.is_open() && self.receiver.has_had_chunks()
    }

    fn grant_window(&mut self, keeps: u32, wants: u32) -> Result<()> {
        if keeps > self.claim.held() {
            return Err(Error::violation("an eager window that was not granted"));
        }
        let granted = self.claim.adjust(wants, keeps);
        self.receiver.resize_window(self.claim.held());
        self.link.send(LinkMessage::Window(granted));
        Ok(())
    }

    fn handle_message(&mut self, now: Instant, message: LinkMessage) -> Result<()> {
        match message {
            _ if !self.link.is_open() => {}
            LinkMessage::BlockedReason(reason) => self.senders_wait = reason,
            LinkMessage::QueryPsn(epoch) => self.link.push(RecvAction::QueryPsns(epoch)),
            LinkMessage::CountNics(epoch, _) if epoch != self.link.epoch => {}
            LinkMessage::CountNics(epoch, check) => {
                self.link.push(RecvAction::CountNics(epoch, check))
            }
            LinkMessage::TrialKept(reason) => self.link.push(RecvAction::NoteKeptTrial(reason)),
            LinkMessage::AskWindow { keeps, wants } => self.grant_window(keeps, wants)?,
            LinkMessage::Propose(proposal) => self.on_proposal(proposal)?,
            LinkMessage::Withdraw => self.on_withdrawal()?,
            LinkMessage::Commit(epoch, commit) => self.on_commit(epoch, commit)?,
            LinkMessage::SenderClosed {
                error,
                commit,
                eager,
            } => {
                self.link.on_peer_left(now, closed_by_peer(error));
                self.eager_in_streams = if commit.is_some() { 0 } else { eager };
                if let Some(commit) = commit {
                    self.on_final_commit(commit);
                }
            }
            _ => return Err(Error::violation("a receiver's message")),
        }
        Ok(())
    }
}

impl<M: RecvMemory + Clone> Machine for RecvMachine<M> {
    type Event = RecvEvent<M>;
    type Action = RecvAction;

    #[inline]
    fn link(&self) -> &Link<RecvAction> {
        &self.link
    }

    fn handle_event(&mut self, now: Instant, event: Event<RecvEvent<M>>) {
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
            Event::Close(paths) => {
                self.close_replaces_acks = self.may_owe_acks(&paths) || self.may_acks_go_unread();
                self.link.close(now);
            }
            Event::Role(RecvEvent::PathsOpened(epoch, paths)) => self.on_opened(epoch, paths),
            Event::Role(RecvEvent::StreamsJoined { has_single_socket }) => {
                self.responder.on_streams_joined(has_single_socket);
            }
            Event::Role(RecvEvent::Fenced(memory)) => self.on_fenced(now, memory),
        }
    }

    fn poll_action(&mut self) -> Option<Action<RecvAction>> {
        // The close message says what has arrived, since the fence may lose the last acknowledgements.
        if let Some(error) = self.link.close_reason.take() {
            let unfilled = self.receiver.unfilled().collect();
            let eager = self.receiver.watermark().eager;
            let closed = LinkMessage::ReceiverClosed {
                error,
                unfilled,
                eager,
            };
            self.link.send(closed);
            if self.close_replaces_acks {
                self.link.push(RecvAction::DeliverBeforeExit);
            }
        }
        if self.is_fence_due() {
            self.start_fence();
        }
        self.link.fence_if_closing();
        self.link.actions.pop_front()
    }

    fn is_hanging(&self, now: Instant) -> bool {
        self.receiver.has_unfilled() && self.link.has_waited_long(now)
    }

    fn prepare_exit(&mut self, paths: &PathStatus) -> bool {
        // The resume that follows the fence may complete sends.
        if self.link.is_open() && self.link.is_fencing {
            return false;
        }
        let may_owe_acks = self.may_owe_acks(paths);
        // A stream's acknowledgements either arrive, or make the sender fail over.
        if may_owe_acks && self.link.is_on_streams() {
            return false;
        }
        if !may_owe_acks && !self.may_acks_go_unread() {
            return true;
        }
        let watermark = self.receiver.watermark();
        if std::mem::replace(&mut self.told_at_exit, watermark) != watermark {
            self.link.send(LinkMessage::Exiting(watermark));
        }
        true
    }
}
