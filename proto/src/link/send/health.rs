//! The sender's timers: whether its paths have stalled, and whether an outage has lasted too long.

use std::time::{Duration, Instant};

use super::{Routes, SendAction, SendMachine};
use crate::Countdown;
use crate::link::stall::PathStall;
use crate::link::{PathStatus, PeerStatus};
use crate::message::{BlockedReason, LinkMessage};

/// Paths that break as soon as they are made are one outage, if the gaps are shorter than this.
const OUTAGE_GAP: Duration = Duration::from_secs(2);
/// The receiver is told of a wait that has lasted this long, which a failover's does not.
const TELLING_TIME: Duration = Duration::from_secs(1);

pub(super) struct Health {
    /// The longest stall at either end, as of the last tick.
    pub stall: Option<PathStall>,
    /// An RDMA path is known to carry nothing, so its speed calls for no further time.
    pub has_stopped: bool,
    receivers_stall: Option<PathStall>,
    /// The earliest time for the next query of the receiver's packet sequence numbers.
    pub psns_due: Option<Instant>,
    /// When the stall may be judged. Just before that, every tick brings a query.
    pub verdict_due: Option<Instant>,
    /// When the unanswered query for the receiver's packet sequence numbers was sent.
    psns_asked: Option<Instant>,
    /// When the last query that has been answered was sent.
    pub psns_answered: Option<Instant>,
    /// A send has been turned away since the last tick.
    was_refused: bool,
    /// The tag of the last send, if that send was turned away.
    refused_tag: Option<i32>,
    told_reason: Option<BlockedReason>,
    /// How long requests have waited on a link with no working paths.
    outage: Countdown,
    last_trouble: Instant,
}

impl Health {
    pub fn new(now: Instant, peer_timeout: Duration) -> Self {
        Self {
            stall: None,
            has_stopped: false,
            receivers_stall: None,
            psns_due: None,
            verdict_due: None,
            psns_asked: None,
            psns_answered: None,
            was_refused: false,
            refused_tag: None,
            told_reason: None,
            outage: Countdown::new(peer_timeout),
            last_trouble: now,
        }
    }

    #[inline(always)]
    pub fn note_send(&mut self, tag: i32, is_refused: bool) {
        self.was_refused |= is_refused;
        self.refused_tag = is_refused.then_some(tag);
    }

    pub fn on_psns(&mut self) {
        self.psns_answered = self.psns_asked.take();
    }

    pub fn forget_paths(&mut self) {
        self.stall = None;
        self.receivers_stall = None;
        self.psns_due = None;
        self.psns_asked = None;
        self.psns_answered = None;
    }
}

impl SendMachine {
    /// Runs the timers, after the driver has polled the paths. Returns whether more ticks are needed.
    pub fn handle_tick(
        &mut self,
        now: Instant,
        paths: &PathStatus,
        peer: PeerStatus,
        routes: &Routes,
    ) -> bool {
        self.link.distance = peer.distance;
        if !self.link.is_open() {
            self.drain(now, paths);
            if self.link.is_closing() {
                self.timeout = Some(now);
            }
            return !self.link.is_closing();
        }
        let is_watching = self.link.fault.is_none() && !paths.data.is_empty();
        let had_stopped = std::mem::take(&mut self.health.has_stopped);
        let stall = is_watching.then(|| self.find_stall(now, paths)).flatten();
        let is_news = std::mem::replace(&mut self.health.stall, stall) != stall
            || self.health.has_stopped != had_stopped;

        if is_watching {
            self.sender.age_rates();
            self.measure(now, paths, routes);
            self.size_window(now, paths, routes);
        }

        let was_refused = std::mem::take(&mut self.health.was_refused);
        // A host that has stopped asking, though it could now send, no longer waits for the link.
        if !was_refused && !self.awaits_grant() && !self.lacks_paths() {
            self.health.refused_tag = None;
        }
        let is_pending =
            was_refused || self.sender.has_incomplete_sends() || self.has_undelivered_eager();
        self.time_requests(now, is_pending);
        let progress = self.sender.progress();
        let has_vanished = self.link.has_peer_vanished(now, is_pending, progress, peer);
        if self.has_outage_lasted(now, peer, routes) || has_vanished {
            let history = routes.explain(self.constraints(), now);
            self.link.fail(now, self.link.config.no_path(&history));
        }
        if self.initiator.on_tick() || is_news || !self.link.is_open() {
            self.timeout = Some(now);
        }
        let may_stall = !self.link.stalls.is_idle() || self.health.receivers_stall.is_some();
        is_pending || is_watching && may_stall
    }

    /// Whether the host waits for a send to be taken or to complete.
    pub fn has_requests(&self) -> bool {
        self.sender.has_incomplete_sends() || self.health.refused_tag.is_some()
    }

    /// Whether the host's last send was turned away for want of a grant that is still missing.
    pub fn awaits_grant(&self) -> bool {
        (self.health.refused_tag).is_some_and(|tag| !self.sender.has_grant(tag))
    }

    /// Ends the wait of a host that has stopped asking, if the grant that it asked for has come.
    pub fn on_grants_polled(&mut self) {
        if !self.awaits_grant() && !self.health.was_refused {
            self.health.refused_tag = None;
            if !self.sender.has_incomplete_sends() {
                self.link.requests.stop();
            }
        }
    }

    /// What holds up a message that both ends have posted.
    pub fn blocked_reason(&self, now: Instant) -> Option<BlockedReason> {
        let is_silent = |stall: PathStall| now >= stall.since + stall.allowance;
        if self.health.stall.is_some_and(is_silent) || self.lacks_paths() {
            return Some(BlockedReason::PathDown);
        }
        let is_held_back = self.health.refused_tag.is_some() && !self.awaits_grant();
        (is_held_back || self.sender.has_granted_sends()).then_some(BlockedReason::InTransit)
    }

    /// Whether the paths have been given work that they have not finished.
    pub(super) fn has_work(&self) -> bool {
        self.health.was_refused || self.sender.has_incomplete_sends()
    }

    pub(super) fn on_receivers_stall(&mut self, since: Option<Instant>) {
        let allowance = Duration::ZERO;
        self.health.receivers_stall = since.map(|since| PathStall { since, allowance });
        self.link.push(SendAction::Tick);
    }

    fn lacks_paths(&self) -> bool {
        self.link.fault.is_some() || self.initiator.has_given_up_paths()
    }

    fn find_stall(&mut self, now: Instant, paths: &PathStatus) -> Option<PathStall> {
        self.note_delivery(paths);
        let (link, health) = (&mut self.link, &mut self.health);
        link.stalls.observe(now, paths);
        let time = link.path_timeout() / 2;
        let stall = link.stalls.longest(now, time, health.receivers_stall);
        let Some(PathStall { since, .. }) = stall.filter(|_| !link.is_on_streams()) else {
            health.psns_due = None;
            return stall;
        };
        health.has_stopped = (link.stalls).has_stopped(now, 2 * time, health.receivers_stall);
        let is_due = health.psns_due.is_none_or(|due| now >= due)
            || (health.verdict_due).is_some_and(|due| now <= due && due <= now + time / 2);
        if health.psns_asked.is_none() && is_due {
            // Each query is a firmware command, and a pause stalls thousands of links at once.
            health.psns_due = Some(now + (now - since));
            health.psns_asked = Some(now);
            link.send(LinkMessage::QueryPsn(link.epoch));
        }
        stall
    }

    /// Tells the receiver of a long wait. It could not otherwise tell a message that is held up from
    /// one that was never sent.
    fn time_requests(&mut self, now: Instant, is_pending: bool) {
        let is_pending = is_pending || self.awaits_grant();
        let reason = self.blocked_reason(now);
        // Eager sends are taken even while the paths are down, so they are no progress then.
        let progress = match reason {
            Some(BlockedReason::PathDown) => self.link.requests.progress(),
            _ => self.sender.progress(),
        };
        let since = self.link.requests.observe(now, is_pending, progress);
        let reason = reason.filter(|_| since.is_some_and(|since| now >= since + TELLING_TIME));
        if std::mem::replace(&mut self.health.told_reason, reason) != reason {
            self.link.send(LinkMessage::BlockedReason(reason));
        }
    }

    fn has_outage_lasted(&mut self, now: Instant, peer: PeerStatus, routes: &Routes) -> bool {
        // No path can be replaced, or shown to be dead, while the peer's process is stopped.
        if self.link.traffic.since().is_none() || peer.is_stopped {
            self.health.outage.restart();
            return false;
        }
        // A slow path stalls too, but its route answers.
        let is_troubled = self.lacks_paths()
            || self.health.stall.is_some() && !routes.table.has_working_route(self.constraints());
        let health = &mut self.health;
        if is_troubled {
            health.last_trouble = now;
        }
        let is_outage = now <= health.last_trouble + OUTAGE_GAP;
        health.outage.has_expired_while(is_outage, now) && is_troubled
    }
}
