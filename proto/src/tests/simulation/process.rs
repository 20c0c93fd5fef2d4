//! The two processes: whether each runs, and what its peer session makes of the other.

use std::time::Instant;

use super::plan::{Departure, Plan};
use super::world::World;
use crate::error::Error;
use crate::linger::{Linger, OwedMessages};
use crate::link::{Event, PeerStatus};
use crate::liveness::{self, Action, Carrier, Liveness, ProbeOutcome};
use crate::message::{LinkMessage, Message};

#[derive(Default)]
pub struct Process {
    pub life: Life,
    pub host: Host,
    pub owed: OwedMessages,
    /// How the process has begun to leave, and when.
    pub departure: Option<(Departure, Instant)>,
    pub linger: Option<Linger>,
    pub link_is_ready_to_exit: bool,
    /// The wait at exit has ended with everything delivered.
    pub has_exited_in_order: bool,
    /// The kernel delivers the control messages of the dead process. A reset would lose them.
    pub kernel_delivers: bool,
    /// The last acknowledgements of the dead process's adapter are not lost.
    pub keeps_acks: bool,
    is_pinging: bool,
    /// When the connect probe gives up on a host that does not answer.
    connect_deadline: Option<Instant>,
    has_seen_hang_up: bool,
    pub has_lost_peer: bool,
    /// The control channel's counts of bytes received and acknowledged, as last reported.
    reported: (u64, u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Life {
    #[default]
    Running,
    Stopped(Instant),
    /// The process has ended, and its kernel answers for it.
    Dead,
    /// The whole host has gone silent.
    Vanished,
}

/// What the program that uses the link is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Host {
    #[default]
    Working,
    /// The program computes, and makes no calls.
    Busy,
    /// The program is inside a call that returns when the link has closed.
    Closing,
    Closed,
    /// The program is inside `exit`, with the link open.
    Exiting,
}

/// The liveness machine of a peer session that has a link and a control stream.
pub fn new_liveness(plan: &Plan, now: Instant) -> Liveness {
    let mut liveness = Liveness::new(liveness::Config {
        probe_timeout: plan.config.path_timeout,
        peer_timeout: plan.config.peer_timeout,
    });
    liveness.handle_event(now, liveness::Event::InfoReceived);
    liveness.handle_event(now, liveness::Event::HasLinks(true));
    liveness.handle_event(now, liveness::Event::PathOpened(Carrier::Stream));
    liveness
}

impl Process {
    pub fn is_gone(&self) -> bool {
        matches!(self.life, Life::Dead | Life::Vanished)
    }
}

impl World {
    pub fn runs(&self, side: usize) -> bool {
        self.processes[side].life == Life::Running
    }

    pub fn works(&self, side: usize) -> bool {
        self.runs(side) && self.processes[side].host == Host::Working
    }

    pub fn peer_status(&self, side: usize) -> PeerStatus {
        let liveness = &self.liveness[side];
        PeerStatus {
            is_stopped: liveness.is_stopped(self.now),
            is_silent: liveness.silent_since().is_some(),
            distance: self.network.table.round_trips.farthest(),
        }
    }

    pub fn request_heartbeat(&mut self, side: usize) {
        let interval = self.plan.config.heartbeat_interval();
        self.liveness[side].request_heartbeat(self.now, interval);
    }

    pub fn send_message(&mut self, side: usize, message: LinkMessage) {
        self.note_message(&message);
        // A stall repeats these for as long as it lasts.
        if !matches!(message, LinkMessage::QueryPsn(_) | LinkMessage::Psns(..)) {
            self.progress += 1;
        }
        let message = self.control.number(side, message);
        self.post_message(side, &message);
    }

    fn post_message(&mut self, side: usize, message: &Message) {
        let (process, channel) = (&mut self.processes[side], &mut self.control.channels[side]);
        channel.post(message);
        process.owed.note_posted(message, channel, false);
        self.liveness[side].handle_event(self.now, liveness::Event::MessageSent);
        self.activity += 1;
    }

    /// Delivers the control messages that have come, and runs the liveness machine.
    pub fn run_session(&mut self, side: usize) {
        if matches!(self.processes[side].life, Life::Stopped(until) if self.now >= until) {
            self.processes[side].life = Life::Running;
        }
        if !self.runs(side) || self.processes[side].has_lost_peer {
            return;
        }
        while let Some(message) = self.control.next_message(side) {
            self.activity += 1;
            self.tell_link(side, Event::Message(message));
        }
        self.report_to_liveness(side);
        let (now, liveness) = (self.now, &mut self.liveness[side]);
        if liveness.poll_timeout().is_some_and(|time| time <= now) {
            liveness.handle_timeout(now);
        }
        while let Some(action) = self.liveness[side].poll_action() {
            self.activity += 1;
            match action {
                Action::Ping(carrier) => {
                    self.processes[side].is_pinging |= carrier == Carrier::Stream;
                }
                Action::SendHeartbeat => self.post_message(side, &Message::Heartbeat),
                Action::ConnectProbe {
                    connect_timeout, ..
                } => self.processes[side].connect_deadline = Some(now + connect_timeout),
                Action::DeclareExited => {
                    self.check_peer_has_exited(side);
                    self.processes[side].has_lost_peer = true;
                    self.tell_link(side, Event::PeerLost(Error::peer_gone()));
                }
                Action::DeclareLost => panic!("a session with a link was abandoned"),
            }
        }
    }

    fn report_to_liveness(&mut self, side: usize) {
        use liveness::Event::*;
        let (now, connects) = (self.now, self.network.connects(self.now));
        let peer = &self.processes[1 - side];
        let has_more = peer.kernel_delivers && !self.control.has_delivered(1 - side);
        let (peer, process) = (peer.life, &mut self.processes[side]);
        let mut report = |event| self.liveness[side].handle_event(now, event);

        let channel = &self.control.channels[side];
        let counts = (channel.received(), channel.acknowledged());
        let before = std::mem::replace(&mut process.reported, counts);
        if counts != before {
            report(PacketReceived);
        }
        if counts.1 > before.1 {
            let all = counts.1 == channel.posted();
            report(MessagesAcknowledged { all });
        }
        let host_answers = connects && peer != Life::Vanished;
        if host_answers && peer != Life::Dead && std::mem::take(&mut process.is_pinging) {
            report(PingAnswered(Carrier::Stream));
        }
        if host_answers && peer == Life::Dead && !has_more && !process.has_seen_hang_up {
            process.has_seen_hang_up = true;
            report(HangUp);
            report(PathClosed(Carrier::Stream));
        }
        let outcome = match (process.connect_deadline, peer) {
            (None, _) => return,
            (Some(deadline), _) if !host_answers && now < deadline => return,
            _ if !host_answers => ProbeOutcome::Silent,
            (_, Life::Stopped(_)) => return report(ProbeAccepted),
            // A refusal does not overtake the messages that were sent before the exit.
            (_, Life::Dead) if has_more => return,
            (_, Life::Dead) => ProbeOutcome::Refused,
            _ => ProbeOutcome::Alive,
        };
        process.connect_deadline = None;
        report(ProbeFinished(outcome));
    }
}
