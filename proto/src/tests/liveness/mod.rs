//! A scripted peer for [`Liveness`], on a virtual clock.

mod checks;
mod linger;

use std::time::{Duration, Instant};

use crate::Countdown;
use crate::liveness::{Action, Carrier, Config, Event, Liveness, ProbeOutcome};

const ROUND_TRIP: Duration = ms(2);
const PEER_TIMEOUT: Duration = secs(120);

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

const fn secs(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// What answers at the peer's end.
#[derive(Clone, Copy)]
struct Peer {
    streams: bool,
    queue_pairs: bool,
    /// Its process reads the control messages that reach it.
    runs: bool,
    /// What a connect probe finds. `None` if a kernel accepts it and no process answers.
    listener: Option<ProbeOutcome>,
    /// The listener can be reached only by the pairs that an attempt leaves out.
    is_off_rail: bool,
}

const RUNNING: Peer = Peer {
    streams: true,
    queue_pairs: true,
    runs: true,
    listener: Some(ProbeOutcome::Alive),
    is_off_rail: false,
};
const STOPPED: Peer = Peer {
    runs: false,
    listener: None,
    ..RUNNING
};
const UNREACHABLE: Peer = Peer {
    streams: false,
    queue_pairs: false,
    runs: false,
    listener: Some(ProbeOutcome::Silent),
    is_off_rail: false,
};
const EXITED: Peer = only_listener(Some(ProbeOutcome::Refused));

/// A peer that no control path reaches, and what a connect probe finds of it.
const fn only_listener(listener: Option<ProbeOutcome>) -> Peer {
    Peer {
        listener,
        ..UNREACHABLE
    }
}

/// An established session with one link, one stream and one queue pair.
struct Session {
    liveness: Liveness,
    peer: Peer,
    now: Instant,
    round_trip: Duration,
    in_flight: Vec<(Instant, Event)>,
    actions: Vec<Action>,
}

impl Session {
    fn new(peer: Peer) -> Self {
        let mut session = Self::connecting(peer);
        session.report(&[
            Event::PathOpened(Carrier::Stream),
            Event::PathOpened(Carrier::QueuePair),
            Event::InfoReceived,
            Event::HasLinks(true),
        ]);
        session.run(secs(1));
        session
    }

    fn distant(peer: Peer, distance: Duration) -> Self {
        let mut session = Self::new(peer);
        session.round_trip = distance;
        let (nearest, farthest) = (distance, distance);
        session.report(&[Event::Distances { nearest, farthest }]);
        session
    }

    fn connecting(peer: Peer) -> Self {
        Self {
            liveness: Liveness::new(Config {
                probe_timeout: ms(500),
                peer_timeout: PEER_TIMEOUT,
            }),
            peer,
            now: super::origin(),
            round_trip: ROUND_TRIP,
            in_flight: Vec::new(),
            actions: Vec::new(),
        }
    }

    fn report(&mut self, events: &[Event]) {
        for &event in events {
            self.liveness.handle_event(self.now, event);
        }
    }

    fn hang_up(&mut self) {
        self.report(&[Event::HangUp, Event::PathClosed(Carrier::Stream)]);
    }

    fn send(&mut self) {
        self.report(&[Event::MessageSent]);
        if self.peer.runs && (self.peer.streams || self.peer.queue_pairs) {
            self.answer(Event::PacketReceived);
            self.answer(Event::MessagesAcknowledged { all: true });
        }
    }

    fn answer(&mut self, event: Event) {
        self.in_flight.push((self.now + self.round_trip, event));
    }

    /// Lets `time` pass, and returns the verdict if there has been one.
    fn run(&mut self, time: Duration) -> Option<Action> {
        let end = self.now + time;
        loop {
            let arrivals = self.in_flight.iter().map(|(time, _)| *time);
            let next = arrivals.chain(self.liveness.poll_timeout()).min();
            let Some(next) = next.filter(|next| *next <= end) else {
                break;
            };
            self.now = self.now.max(next);
            match self.in_flight.iter().position(|(time, _)| *time == next) {
                Some(index) => {
                    let (_, event) = self.in_flight.remove(index);
                    self.report(&[event]);
                }
                None => self.liveness.handle_timeout(self.now),
            }
            while let Some(action) = self.liveness.poll_action() {
                self.carry_out(action);
            }
        }
        self.now = end;
        let is_verdict = |it: &Action| matches!(it, Action::DeclareExited | Action::DeclareLost);
        self.actions.last().copied().filter(is_verdict)
    }

    fn carry_out(&mut self, action: Action) {
        self.actions.push(action);
        match action {
            Action::Ping(Carrier::Stream) if !self.peer.streams => {}
            Action::Ping(Carrier::QueuePair) if !self.peer.queue_pairs => {}
            Action::Ping(carrier) => self.answer(Event::PingAnswered(carrier)),
            Action::SendHeartbeat => self.send(),
            Action::ConnectProbe {
                left_out,
                connect_timeout,
                ..
            } => match self.peer.listener {
                None => self.answer(Event::ProbeAccepted),
                Some(found)
                    if found != ProbeOutcome::Silent && left_out == self.peer.is_off_rail =>
                {
                    self.answer(Event::ProbeFinished(found));
                }
                Some(_) => {
                    let silence = Event::ProbeFinished(ProbeOutcome::Silent);
                    self.in_flight.push((self.now + connect_timeout, silence));
                }
            },
            Action::DeclareExited | Action::DeclareLost => {}
        }
    }

    /// Waits as a link does, and returns how long it took to time out, if that was within `time`.
    fn wait(&mut self, limit: Duration, time: Duration) -> Option<Duration> {
        let (mut countdown, began) = (Countdown::new(limit), self.now);
        while !self.liveness.has_timed_out(&mut countdown, self.now) {
            assert_eq!(self.run(countdown.poll_interval()), None);
            if self.now - began > time {
                return None;
            }
        }
        Some(self.now - began)
    }

    fn probes(&self) -> Vec<usize> {
        let attempt = |action: &Action| match action {
            Action::ConnectProbe { attempt, .. } => Some(*attempt),
            _ => None,
        };
        self.actions.iter().filter_map(attempt).collect()
    }

    fn is_stopped(&self) -> bool {
        self.liveness.is_stopped(self.now)
    }
}
