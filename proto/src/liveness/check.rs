//! The steps of a liveness check. A check starts when a control message goes unacknowledged, when the
//! peer hangs up, or when a link asks for a heartbeat:
//!
//! ```text
//! Connecting -> Idle -> PingingStreams -> ConnectProbing -> PingingAll -> Closed
//!                ^            |                                 |
//!                +------------+---------------------------------+
//! ```
//!
//! After a hang-up a check skips `PingingStreams`, since an exiting process closes its connections
//! one by one.

use std::time::{Duration, Instant};

use super::{Action, Carrier, HangUp, Liveness, ProbeOutcome, State};

/// How long an exiting process may take between closing one descriptor and the next.
const EXIT_TIME: Duration = Duration::from_millis(300);
/// After a hang-up, silence for this long means that a container took its network along.
const VANISH_TIME: Duration = Duration::from_secs(1);
/// The pause between checks that follow each other grows by this step, and doubles.
const CHECK_PAUSE_STEP: Duration = Duration::from_millis(20);
const MAX_CHECK_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) struct Check {
    began: Instant,
    follows_hang_up: bool,
    /// Whether a ping has been answered, by [`Carrier`].
    answered: [bool; 2],
}

/// No event tells of a kernel's or an adapter's acknowledgement, so the driver has to poll for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Polling {
    pub next: Instant,
    interval: Duration,
}

impl Liveness {
    pub(super) fn set_answered(&mut self, now: Instant, carrier: Carrier, is_answered: bool) {
        match &mut self.state {
            State::PingingStreams(check, polling) | State::PingingAll(check, polling, _) => {
                let was_answered =
                    std::mem::replace(&mut check.answered[carrier as usize], is_answered);
                // The driver reports an answer at every poll, which must not bring the next forward.
                if !(was_answered && is_answered) {
                    polling.next = now;
                }
            }
            State::ConnectProbing { check, .. } => check.answered[carrier as usize] = is_answered,
            State::Connecting | State::Idle { .. } | State::Closed => {}
        }
    }

    pub(super) fn begin_check(&mut self, now: Instant) {
        self.check_pause = MAX_CHECK_PAUSE.min(2 * self.check_pause + CHECK_PAUSE_STEP);
        self.heartbeat_is_wanted = false;
        let check = Check {
            began: now,
            follows_hang_up: self.hang_up.is_some(),
            answered: [false; 2],
        };
        if !check.follows_hang_up && !self.has_unacknowledged_messages() {
            self.actions.push_back(Action::SendHeartbeat);
        }
        self.actions.push_back(Action::Ping(Carrier::Stream));
        if check.follows_hang_up {
            self.widen_check(check);
        } else {
            self.state = State::PingingStreams(check, Polling::new(now));
        }
    }

    pub(super) fn poll_streams(&mut self, now: Instant, check: Check, polling: Polling) {
        let is_answered = check.answered[Carrier::Stream as usize];
        let may_be_answered = self.has_stream() && self.hang_up.is_none();
        if !is_answered && may_be_answered && now < check.began + self.ping_timeout() {
            self.state = State::PingingStreams(check, polling.advanced(now));
            return;
        }
        self.streams_are_silent = !is_answered;
        if is_answered {
            self.note_contact();
            self.become_idle(now);
        } else if self.hang_up.is_some() {
            // Only a check that began after the hang-up can disprove it.
            self.become_idle(now);
        } else {
            self.widen_check(check);
        }
    }

    /// Goes on to the queue pairs, and to new connections.
    fn widen_check(&mut self, mut check: Check) {
        check.answered[Carrier::QueuePair as usize] = false;
        self.actions.push_back(Action::Ping(Carrier::QueuePair));
        self.start_probe(check, self.silent_probes, false);
    }

    fn start_probe(&mut self, check: Check, attempt: usize, left_out: bool) {
        self.actions.push_back(Action::ConnectProbe {
            attempt,
            left_out,
            connect_timeout: self.ping_timeout(),
        });
        self.state = State::ConnectProbing {
            check,
            left_out,
            stopped_at: None,
        };
    }

    pub(super) fn on_probe_finished(&mut self, now: Instant, outcome: ProbeOutcome) {
        let State::ConnectProbing {
            check, left_out, ..
        } = self.state
        else {
            return;
        };
        if outcome == ProbeOutcome::Silent && !left_out {
            let attempt = self.silent_probes;
            self.silent_probes += 1;
            // Silence after a hang-up counts as an exit, so no pair may be left for a later check.
            if self.hang_up.is_some_and(|it| !it.is_second_hand) {
                return self.start_probe(check, attempt, true);
            }
        }
        self.state = State::PingingAll(check, Polling::new(now), outcome);
    }

    pub(super) fn poll_all(
        &mut self,
        now: Instant,
        check: Check,
        polling: Polling,
        outcome: ProbeOutcome,
    ) {
        let is_alive = outcome == ProbeOutcome::Alive;
        let is_refused = outcome == ProbeOutcome::Refused;
        let is_answered = is_alive || check.answered.contains(&true);
        // The kernel of an exited peer may still be retransmitting its last messages on our
        // streams, so a second-hand hang-up counts only once all of those have ended.
        let has_hung_up = (self.hang_up).is_some_and(|it| !it.is_second_hand || !self.has_stream());
        let is_futile = self.paths == [0; 2] || check.follows_hang_up && has_hung_up && is_refused;
        if !is_answered && !is_futile && now < check.began + self.ping_timeout() {
            self.state = State::PingingAll(check, polling.advanced(now), outcome);
            return;
        }
        let stream_answers = check.answered[Carrier::Stream as usize];
        // A child that the peer forked may keep its queue pairs alive, so those prove nothing here.
        if has_hung_up && is_refused && !stream_answers {
            return self.close(Action::DeclareExited);
        }
        if is_answered {
            self.note_contact();
            self.runs_out_of_reach = is_alive && !stream_answers;
            self.hang_up.take_if(|HangUp { time, .. }| {
                is_alive && *time < check.began || stream_answers && *time + EXIT_TIME < check.began
            });
        } else {
            self.silent_since.get_or_insert(check.began);
            let has_vanished = |it: HangUp| !it.is_second_hand && now - it.time >= VANISH_TIME;
            if outcome == ProbeOutcome::Silent && self.hang_up.is_some_and(has_vanished) {
                return self.close(Action::DeclareExited);
            }
        }
        self.become_idle(now);
    }
}

impl Polling {
    fn new(now: Instant) -> Self {
        Self {
            next: now,
            interval: Duration::ZERO,
        }
    }

    fn advanced(self, now: Instant) -> Self {
        if now < self.next {
            return self;
        }
        let interval = next_poll_interval(self.interval);
        Self {
            next: now + interval,
            interval,
        }
    }
}

/// The pause before the next poll for an acknowledgement, given the last pause or zero.
pub fn next_poll_interval(last: Duration) -> Duration {
    (last + last / 2).clamp(Duration::from_millis(1), Duration::from_millis(20))
}
