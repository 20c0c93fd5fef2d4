//! Tells a peer that has exited from one that is stopped, and from a network that is down.
//!
//! A stopped process has a kernel and an adapter that answer. A process that has exited has closed
//! its connections with a FIN, and nothing answers for it where it listened. Everything else is
//! taken for a fault of the network. A *check* finds out which is the case.

mod check;
mod events;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub use self::check::next_poll_interval;
use self::check::{Check, Polling};
pub use self::events::{Action, Carrier, Event, ProbeOutcome};
use crate::Countdown;
use crate::route::round_trips::ANSWER;

/// The least time that a ping is given. A kernel may delay an acknowledgement by 200 ms.
pub const MIN_PING_TIMEOUT: Duration = Duration::from_millis(250);
/// A control message that streams have not delivered within this time also goes by RDMA.
const STREAM_DELIVERY_TIME: Duration = Duration::from_millis(10);

/// What one peer session knows of whether its peer lives.
///
/// Events only record facts, and [`Self::handle_timeout`] decides. After each call, carry out what
/// [`Self::poll_action`] returns, and then ask [`Self::poll_timeout`] again.
pub struct Liveness {
    config: Config,
    state: State,
    actions: VecDeque<Action>,
    /// The number of open control paths, by [`Carrier`].
    paths: [usize; 2],
    has_links: bool,
    /// See [`Event::Distances`].
    nearest: Duration,
    farthest: Duration,
    /// When the first stream was opened, for as long as the peer's info has not come.
    info_awaited_since: Option<Instant>,
    has_info: bool,
    /// Since when the oldest unacknowledged control message has waited.
    unacknowledged_since: Option<Instant>,
    /// First connections that the peer's kernel has accepted and its process has not answered.
    unanswered_hellos: usize,
    /// No stream answered the last ping.
    streams_are_silent: bool,
    /// Nothing has come from the peer since [`Event::StreamsInDoubt`].
    streams_are_in_doubt: bool,
    /// The peer's process answered the last connect probe, but no stream reaches that process.
    runs_out_of_reach: bool,
    silent_since: Option<Instant>,
    /// The latest hang-up that has not been disproved. A Unix socket that the peer merely discards
    /// hangs up too, and a real exit may follow while that hang-up is being disproved.
    hang_up: Option<HangUp>,
    silent_probes: usize,
    heartbeat_is_wanted: bool,
    last_heartbeat: Option<Instant>,
    /// The pause before a check whose cause had arisen by the end of the last check.
    check_pause: Duration,
    /// Runs while the session has no link and no contact with the peer.
    abandonment: Countdown,
}

/// The settings that [`Liveness`] decides by.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    /// How long a path may be silent before it is left.
    pub probe_timeout: Duration,
    /// `BRAID_PEER_TIMEOUT`.
    pub peer_timeout: Duration,
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// No stream has been opened yet.
    Connecting,
    Idle {
        since: Instant,
        /// When the abandonment countdown is polled next, if it runs.
        next_poll: Option<Instant>,
    },
    PingingStreams(Check, Polling),
    ConnectProbing {
        check: Check,
        left_out: bool,
        /// When an accepted connection that stays unanswered shows that the peer is stopped.
        /// Another process at the peer's address would have said so at once.
        stopped_at: Option<Instant>,
    },
    PingingAll(Check, Polling, ProbeOutcome),
    Closed,
}

#[derive(Clone, Copy, Debug)]
struct HangUp {
    time: Instant,
    /// Only the peer session for the other direction has seen it.
    is_second_hand: bool,
}

impl Liveness {
    /// Starts with no control path.
    pub fn new(config: Config) -> Self {
        Self {
            config,
            state: State::Connecting,
            actions: VecDeque::new(),
            paths: [0; 2],
            has_links: false,
            nearest: Duration::ZERO,
            farthest: Duration::ZERO,
            info_awaited_since: None,
            has_info: false,
            unacknowledged_since: None,
            unanswered_hellos: 0,
            streams_are_silent: false,
            streams_are_in_doubt: false,
            runs_out_of_reach: false,
            silent_since: None,
            hang_up: None,
            silent_probes: 0,
            heartbeat_is_wanted: false,
            last_heartbeat: None,
            check_pause: Duration::ZERO,
            abandonment: Countdown::new(config.peer_timeout),
        }
    }

    /// Records what has happened.
    pub fn handle_event(&mut self, now: Instant, event: Event) {
        match event {
            Event::PathOpened(carrier) => self.on_path_opened(now, carrier),
            Event::PathClosed(carrier) => {
                self.paths[carrier as usize] -= 1;
                if self.paths[carrier as usize] == 0 {
                    self.set_answered(now, carrier, false);
                }
            }
            Event::HangUp => self.hang_up = Some(HangUp::new(now, false)),
            Event::ExitSeenElsewhere => _ = self.hang_up.get_or_insert(HangUp::new(now, true)),
            Event::PacketReceived => {
                self.streams_are_in_doubt = false;
                self.note_contact();
            }
            Event::StreamsInDoubt => self.streams_are_in_doubt = true,
            Event::InfoReceived => {
                self.has_info = true;
                self.info_awaited_since = None;
            }
            Event::MessageSent => _ = self.unacknowledged_since.get_or_insert(now),
            Event::MessagesAcknowledged { all } => {
                self.unacknowledged_since = (!all).then_some(now);
            }
            Event::PingAnswered(carrier) => self.set_answered(now, carrier, true),
            Event::ProbeAccepted => {
                let time = now + 2 * self.ping_timeout();
                if let State::ConnectProbing { stopped_at, .. } = &mut self.state {
                    stopped_at.get_or_insert(time);
                }
            }
            Event::ProbeFinished(outcome) => self.on_probe_finished(now, outcome),
            Event::HelloDelivered => self.unanswered_hellos += 1,
            Event::HelloFinished => self.unanswered_hellos -= 1,
            Event::HasLinks(has_links) => self.has_links = has_links,
            Event::Distances { nearest, farthest } => {
                (self.nearest, self.farthest) = (nearest, farthest);
            }
        }
        self.update_idle_timers(now);
    }

    /// Makes the decisions that are due. An early call does no harm. While
    /// [`Self::awaits_ping_answer`], report the pings that have been answered before each call.
    pub fn handle_timeout(&mut self, now: Instant) {
        match self.state {
            State::Connecting | State::Closed => {}
            State::Idle { since, .. } => self.poll_idle(now, since),
            State::PingingStreams(check, polling) => self.poll_streams(now, check, polling),
            State::ConnectProbing {
                ref mut stopped_at, ..
            } => {
                if stopped_at.take_if(|time| *time <= now).is_some() {
                    self.note_contact();
                    // Only an unread message shows a stop, and a check after a hang-up sends none.
                    if !self.has_unacknowledged_messages() {
                        self.actions.push_back(Action::SendHeartbeat);
                    }
                }
            }
            State::PingingAll(check, polling, outcome) => {
                self.poll_all(now, check, polling, outcome);
            }
        }
    }

    /// When to call [`Self::handle_timeout`] next. The time may have passed.
    pub fn poll_timeout(&self) -> Option<Instant> {
        match self.state {
            State::Connecting | State::Closed => None,
            State::Idle { since, next_poll } => {
                self.next_check(since).into_iter().chain(next_poll).min()
            }
            State::PingingStreams(_, polling) | State::PingingAll(_, polling, _) => {
                Some(polling.next)
            }
            State::ConnectProbing { stopped_at, .. } => stopped_at,
        }
    }

    /// The next thing to do. Only [`Self::handle_timeout`] and [`Event::ProbeFinished`] add any.
    pub fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Asks for a sign of life, unless one was asked for within `interval`.
    pub fn request_heartbeat(&mut self, now: Instant, interval: Duration) {
        if (self.last_heartbeat).is_none_or(|time| now - time >= interval) {
            self.last_heartbeat = Some(now);
            self.heartbeat_is_wanted = true;
        }
    }

    /// Polls a limit on a wait for the peer. The limit starts anew whenever the peer is found
    /// stopped, and heartbeats are requested to find that out.
    pub fn has_timed_out(&mut self, countdown: &mut Countdown, now: Instant) -> bool {
        let interval = self.config.heartbeat_interval();
        if countdown.poll(now) < interval {
            return countdown.has_expired(now);
        }
        self.request_heartbeat(now, interval);
        countdown.has_expired_while(!self.is_stopped(now), now)
    }

    /// Whether the peer's host answers, but its process leaves a hello or a control message unread.
    pub fn is_stopped(&self, now: Instant) -> bool {
        let time = self.config.heartbeat_interval() + ANSWER * self.farthest;
        let is_late = self.is_unacknowledged_for(time, now);
        let host_answers = self.is_established() && self.silent_since.is_none();
        is_late && host_answers && !self.runs_out_of_reach || self.has_unanswered_hello()
    }

    /// Since when neither the peer's process nor its host has answered.
    pub fn silent_since(&self) -> Option<Instant> {
        self.silent_since
    }

    /// Whether the peer's process runs, and yet control messages do not get to it.
    pub fn is_out_of_reach(&self) -> bool {
        self.runs_out_of_reach && self.has_unacknowledged_messages()
    }

    /// Whether the session has ever had a stream.
    pub fn is_established(&self) -> bool {
        !matches!(self.state, State::Connecting)
    }

    /// Whether a check is waiting for [`Event::PingAnswered`].
    pub fn awaits_ping_answer(&self) -> bool {
        matches!(
            self.state,
            State::PingingStreams(..) | State::PingingAll(..)
        )
    }

    /// Whether a control message waits for the peer's acknowledgement.
    pub fn has_unacknowledged_messages(&self) -> bool {
        self.unacknowledged_since.is_some()
    }

    /// Whether a kernel has accepted a first connection that no process has answered.
    pub fn has_unanswered_hello(&self) -> bool {
        self.unanswered_hellos > 0
    }

    /// Whether the sender should open another stream: none works, and the session needs one.
    pub fn needs_new_stream(&self) -> bool {
        let is_in_use = self.has_links || !self.has_info || self.has_unacknowledged_messages();
        self.is_established() && is_in_use && !self.has_working_stream()
    }

    /// Whether control messages should also go by RDMA, since streams seem not to carry them.
    pub fn needs_rdma(&self, now: Instant) -> bool {
        let time = STREAM_DELIVERY_TIME + ANSWER * self.nearest;
        !self.has_working_stream() || self.is_unacknowledged_for(time, now)
    }

    pub(crate) fn config(&self) -> Config {
        self.config
    }

    fn on_path_opened(&mut self, now: Instant, carrier: Carrier) {
        self.paths[carrier as usize] += 1;
        if carrier != Carrier::Stream {
            return;
        }
        self.note_contact();
        (self.streams_are_silent, self.streams_are_in_doubt) = (false, false);
        if !self.is_established() {
            self.info_awaited_since = (!self.has_info).then_some(now);
            self.become_idle(now);
        }
    }

    fn note_contact(&mut self) {
        self.silent_since = None;
        self.runs_out_of_reach = false;
    }

    fn become_idle(&mut self, now: Instant) {
        self.state = State::Idle {
            since: now,
            next_poll: None,
        };
        self.update_idle_timers(now);
    }

    fn update_idle_timers(&mut self, now: Instant) {
        let State::Idle { since, next_poll } = self.state else {
            return;
        };
        if self.next_check(since).is_none() {
            self.check_pause = Duration::ZERO;
        }
        let is_abandoned = self.is_abandoned();
        if !is_abandoned {
            self.abandonment.restart();
        }
        let next_poll = is_abandoned.then(|| next_poll.unwrap_or(now));
        self.state = State::Idle { since, next_poll };
    }

    fn next_check(&self, idle_since: Instant) -> Option<Instant> {
        if self.heartbeat_is_wanted {
            return Some(idle_since);
        }
        let waiting_since = self.info_awaited_since.or(self.unacknowledged_since);
        let time = self.config.probe_timeout / 2 + ANSWER * self.farthest;
        let overdue = waiting_since.map(|since| since + time);
        let causes = overdue.into_iter().chain(self.hang_up.map(|it| it.time));
        let paused = |due| {
            if due <= idle_since {
                idle_since + self.check_pause
            } else {
                due
            }
        };
        causes.map(paused).min()
    }

    fn poll_idle(&mut self, now: Instant, since: Instant) {
        let is_abandoned = self.is_abandoned();
        if self.abandonment.has_expired_while(is_abandoned, now) {
            self.close(Action::DeclareLost);
        } else if self.next_check(since).is_some_and(|due| due <= now) {
            self.begin_check(now);
        } else {
            let next_poll = is_abandoned.then(|| now + self.abandonment.poll_interval());
            self.state = State::Idle { since, next_poll };
        }
    }

    fn close(&mut self, verdict: Action) {
        self.state = State::Closed;
        self.actions.push_back(verdict);
    }

    fn ping_timeout(&self) -> Duration {
        (self.config.probe_timeout / 2).clamp(MIN_PING_TIMEOUT, 2 * MIN_PING_TIMEOUT)
            + ANSWER * self.farthest
    }

    fn has_stream(&self) -> bool {
        self.paths[Carrier::Stream as usize] > 0
    }

    fn has_working_stream(&self) -> bool {
        self.has_stream() && !self.streams_are_silent && !self.streams_are_in_doubt
    }

    fn is_abandoned(&self) -> bool {
        !self.has_links && (self.silent_since.is_some() || !self.has_stream())
    }

    fn is_unacknowledged_for(&self, time: Duration, now: Instant) -> bool {
        (self.unacknowledged_since).is_some_and(|since| now - since >= time)
    }
}

impl Config {
    /// How often a link that waits asks for a sign of life.
    pub fn heartbeat_interval(&self) -> Duration {
        Duration::from_secs(1).min(self.peer_timeout / 4)
    }
}

impl HangUp {
    fn new(time: Instant, is_second_hand: bool) -> Self {
        Self {
            time,
            is_second_hand,
        }
    }
}
