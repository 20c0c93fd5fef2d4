//! Drives a peer session's [`Liveness`]: reports what happens, and carries out the actions.

use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use event_listener::EventListener;
use futures_lite::{FutureExt, future};

use super::PeerSession;
use super::hello::Cause;
use crate::error::Error;
use crate::protocol::config::NEVER;
use crate::protocol::handshake::{Purpose, Reply};
use crate::protocol::listen_addrs::MAX_LISTEN_ADDRS;
use crate::protocol::liveness::{Action, Carrier, Config, Event, Liveness, ProbeOutcome};
use crate::protocol::message::Message;
use crate::protocol::route_table::Patience;
use crate::runtime::{Countdown, Stream};
use crate::sys::socket::ConnectTarget;

/// A [`Liveness`] that any thread may report to, and that wakes its driver if need be.
pub(super) struct LivenessMonitor {
    machine: Liveness,
    /// When the driver wakes by itself.
    wake_time: Option<Instant>,
    wake: event_listener::Event,
}

impl LivenessMonitor {
    pub fn new(config: Config) -> Self {
        Self {
            machine: Liveness::new(config),
            wake_time: None,
            wake: event_listener::Event::new(),
        }
    }

    pub fn report(&mut self, event: Event) {
        self.update(|machine, now| machine.handle_event(now, event));
    }

    fn update<T>(&mut self, call: impl FnOnce(&mut Liveness, Instant) -> T) -> T {
        let result = call(&mut self.machine, Instant::now());
        if let Some(due) = self.machine.poll_timeout()
            && self.wake_time.is_none_or(|time| due < time)
        {
            self.wake.notify(1);
        }
        result
    }

    /// Returns when the driver has to wake, and a listener that fires if that becomes too late.
    fn arm(&mut self) -> (Instant, EventListener) {
        self.wake_time = self.machine.poll_timeout();
        let time = self.wake_time.unwrap_or_else(|| Instant::now() + NEVER);
        (time, self.wake.listen())
    }
}

impl Deref for LivenessMonitor {
    type Target = Liveness;

    fn deref(&self) -> &Liveness {
        &self.machine
    }
}

impl PeerSession {
    /// See [`Liveness::request_heartbeat`].
    pub fn heartbeat(&self, interval: Duration) {
        let liveness = &mut self.state.lock().liveness;
        liveness.update(|machine, now| machine.request_heartbeat(now, interval));
    }

    /// See [`Config::heartbeat_interval`].
    pub fn heartbeat_interval(&self) -> Duration {
        self.context.liveness_config().heartbeat_interval()
    }

    /// See [`Liveness::silent_since`].
    pub fn silent_since(&self) -> Option<Instant> {
        self.state.lock().liveness.silent_since()
    }

    /// See [`Liveness::is_stopped`].
    pub fn is_stopped(&self) -> bool {
        self.state.lock().liveness.is_stopped(Instant::now())
    }

    /// See [`Liveness::is_out_of_reach`].
    pub fn is_out_of_reach(&self) -> bool {
        self.state.lock().liveness.is_out_of_reach()
    }

    /// See [`Liveness::has_timed_out`].
    pub fn has_timed_out(&self, countdown: &mut Countdown) -> bool {
        let liveness = &mut self.state.lock().liveness;
        liveness.update(|machine, now| machine.has_timed_out(countdown, now))
    }

    /// Returns once [`PeerSession::has_timed_out`].
    pub async fn timeout(&self, countdown: &mut Countdown) {
        while !self.has_timed_out(countdown) {
            self.context.runtime.sleep(countdown.poll_interval()).await;
        }
    }

    pub(super) fn report(&self, event: Event) {
        self.state.lock().liveness.report(event);
    }

    /// See [`Event::StreamsInDoubt`].
    pub(super) fn doubt_streams(&self) {
        self.report(Event::StreamsInDoubt);
        self.changed.notify(usize::MAX);
    }

    /// Returns the error that ends the session.
    pub(super) async fn drive_liveness(self: &Arc<Self>) -> Error {
        let mut probe = future::pending().boxed();
        loop {
            self.handle_liveness_timeout();
            while let Some(action) = self.next_liveness_action() {
                match action {
                    Action::Ping(carrier) => self.ping(carrier),
                    Action::SendHeartbeat => self.send(&Message::Heartbeat),
                    Action::ConnectProbe {
                        attempt,
                        left_out,
                        connect_timeout,
                    } => probe = (self.connect_probe(attempt, left_out, connect_timeout)).boxed(),
                    Action::DeclareExited => {
                        self.context.note_exit(self);
                        return Error::peer_gone();
                    }
                    Action::DeclareLost => {
                        return Error::remote(
                            "the peer has not been heard of for BRAID_PEER_TIMEOUT",
                        );
                    }
                }
            }
            let (time, woken) = self.state.lock().liveness.arm();
            let probed = async { Some((&mut probe).await) };
            let woken = async {
                self.context.runtime.before(time, woken).await;
                None
            };
            if let Some(outcome) = probed.or(woken).await {
                probe = future::pending().boxed();
                self.report(Event::ProbeFinished(outcome));
            }
        }
    }

    fn handle_liveness_timeout(&self) {
        // If this process is stopped after the poll, the time that passes must not count as
        // silence.
        let now = Instant::now();
        if self.state.lock().liveness.awaits_ping_answer() {
            self.exchange(|path| !path.is_stream());
        }
        let state = &mut *self.state.lock();
        if state.liveness.awaits_ping_answer() {
            for path in &mut state.paths {
                if path.has_received && path.is_answered() {
                    state.liveness.report(Event::PingAnswered(path.carrier()));
                }
            }
        }
        let needed_new_stream = state.liveness.needs_new_stream();
        state.liveness.machine.handle_timeout(now);
        if state.liveness.needs_new_stream() != needed_new_stream {
            self.changed.notify(usize::MAX);
        }
    }

    fn next_liveness_action(&self) -> Option<Action> {
        self.state.lock().liveness.machine.poll_action()
    }

    fn ping(&self, carrier: Carrier) {
        for path in &mut self.state.lock().paths {
            path.ping_is_due |= path.has_received && path.carrier() == carrier;
        }
        self.exchange(|_| false);
    }

    async fn connect_probe(
        self: &Arc<Self>,
        attempt: usize,
        left_out: bool,
        connect_timeout: Duration,
    ) -> ProbeOutcome {
        let (info, was_local, addrs) = {
            let state = self.state.lock();
            (state.theirs.clone(), state.was_local, state.peer_addrs())
        };
        let Some(info) = info else {
            return ProbeOutcome::Silent;
        };
        let [mut targets, former_targets] = addrs.map(|addrs| {
            let [chosen, others] = self.context.targets_to(&addrs, attempt);
            if left_out { others } else { chosen }
        });
        if was_local && !left_out {
            // A Unix socket that was never reached may be in another network namespace.
            targets.extend(self.context.local_target(info.process));
        }
        let runtime = &self.context.runtime;
        let probe = |target| self.clone().probe_former_listener(target, connect_timeout);
        let former = runtime.race(former_targets.into_iter().map(probe));
        let probe = |target| self.clone().probe_listener(target, connect_timeout);
        let listed = runtime.race(targets.into_iter().map(probe));
        let mut best = ProbeOutcome::Silent;
        for mut outcomes in [listed, former] {
            while best != ProbeOutcome::Alive
                && let Some(outcome) = outcomes.next().await
            {
                best = best.max(outcome);
            }
        }
        best
    }

    /// Only the peer's own answer counts, since the address may have passed to another host.
    async fn probe_former_listener(
        self: Arc<Self>,
        target: ConnectTarget,
        limit: Duration,
    ) -> ProbeOutcome {
        let ask = async {
            let mut stream = self.connect(&target, Patience::Usual).await.ok()?;
            Some(self.ask_listener(&mut stream).await)
        };
        match self.context.runtime.within(limit, ask).await.flatten() {
            Some(ProbeOutcome::Alive) => ProbeOutcome::Alive,
            _ => ProbeOutcome::Silent,
        }
    }

    async fn probe_listener(
        self: Arc<Self>,
        target: ConnectTarget,
        connect_timeout: Duration,
    ) -> ProbeOutcome {
        let connecting = self.connect(&target, Patience::Usual);
        let connected = self.context.runtime.within(connect_timeout, connecting);
        let mut stream = match connected.await {
            Some(Ok(stream)) => stream,
            Some(Err(failure)) if failure.cause == Cause::Refused => return ProbeOutcome::Refused,
            // A Unix socket has no network to be silent, so one of the ends has hit a limit.
            _ if matches!(target, ConnectTarget::Local(_)) => return ProbeOutcome::Interrupted,
            _ => return ProbeOutcome::Silent,
        };
        self.report(Event::ProbeAccepted);
        self.ask_listener(&mut stream).await
    }

    async fn ask_listener(&self, stream: &mut Stream) -> ProbeOutcome {
        let ours = self.state.lock().ours.clone();
        let listen_addrs = ours.listen_addrs().take(MAX_LISTEN_ADDRS).collect();
        let purpose = Purpose::ConnectProbe(self.side.opposite(), listen_addrs);
        match self.request(stream, purpose).await {
            Ok(Reply::Welcome) => ProbeOutcome::Alive,
            Ok(_) => ProbeOutcome::Refused,
            Err(error) if error.is_permanent() => ProbeOutcome::Refused,
            Err(_) => ProbeOutcome::Interrupted,
        }
    }
}
