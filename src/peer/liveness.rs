//! Tells a peer that has exited from one that is stopped, and from a network that is down.
//!
//! A stopped process has a kernel and an adapter that answer. One that has exited has hung up in
//! an orderly way, and nobody answers for it where it listened. All else is the network.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use super::PeerSession;
use super::control_path::ControlPath;
use super::hello::{Patience, request};
use crate::error::Error;
use crate::protocol::handshake::{Hello, Purpose, Reply, Side};
use crate::protocol::message::Message;
use crate::runtime::{Countdown, until};
use crate::sys::socket::ConnectTarget;

/// How long an answer may take, at the least. A kernel may delay an acknowledgement by 200 ms.
const MIN_PATIENCE: Duration = Duration::from_millis(250);
/// How long an exiting process may take between closing one descriptor and the next.
const EXIT_TIME: Duration = Duration::from_millis(300);
/// After a hang-up, silence for this long means that a container took its network along.
const VANISH_TIME: Duration = Duration::from_millis(1000);
const MAX_PAUSE: Duration = Duration::from_secs(1);
/// So many addresses fit into a `Hello`.
const MAX_TOLD_LISTEN_ADDRS: usize = 128;

#[derive(Default)]
pub(super) struct Signs {
    /// When the first control path was attached.
    established: Option<Instant>,
    /// No TCP control path answered the last ping.
    pub tcp_is_doubted: bool,
    /// The peer's process answered the last knock, so it runs, though no control path reaches it.
    runs_out_of_reach: bool,
    /// Nothing has answered since then.
    silent_since: Option<Instant>,
    /// The latest. A Unix socket that is merely discarded gives one too, and an exit may follow
    /// while that is being disproved.
    hang_up: Option<Instant>,
    /// Knocks that got no answer. The count selects the source addresses of the next.
    unanswered_knocks: usize,
    heartbeat_is_wanted: bool,
    last_heartbeat: Option<Instant>,
    /// The first calls that the peer's kernel has taken, and its process has yet to answer.
    pub unanswered_calls: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Knocked {
    Nothing,
    Nobody,
    /// The knock could not be made, or was cut off, as it is while a process exits.
    Cut,
    Alive,
}

impl Signs {
    pub fn hear(&mut self) {
        self.silent_since = None;
        self.runs_out_of_reach = false;
    }

    pub fn hang_up(&mut self) {
        self.hang_up = Some(Instant::now());
    }

    /// The peer has answered an inquiry that `began` then.
    fn take_answer(&mut self, began: Instant, knocked: Knocked, tcp_answers: bool) {
        self.hear();
        self.runs_out_of_reach = knocked == Knocked::Alive && !tcp_answers;
        self.hang_up.take_if(|time| {
            knocked == Knocked::Alive && *time < began || tcp_answers && began > *time + EXIT_TIME
        });
    }

    pub fn reconnect(&mut self) {
        self.hear();
        self.established.get_or_insert_with(Instant::now);
        self.tcp_is_doubted = false;
    }

    pub fn is_established(&self) -> bool {
        self.established.is_some()
    }
}

impl PeerSession {
    /// Asks for a sign of life, unless that was done within `interval`.
    pub fn heartbeat(&self, interval: Duration) {
        let signs = &mut self.state.lock().signs;
        if signs
            .last_heartbeat
            .is_none_or(|time| time.elapsed() >= interval)
        {
            signs.last_heartbeat = Some(Instant::now());
            signs.heartbeat_is_wanted = true;
            self.changed.notify(usize::MAX);
        }
    }

    pub fn silent_since(&self) -> Option<Instant> {
        self.state.lock().signs.silent_since
    }

    pub fn heartbeat_interval(&self) -> Duration {
        Duration::from_secs(1).min(self.context.peer_timeout / 4)
    }

    /// Whether its host answers, but its process leaves a first call or its mail unread.
    pub fn is_stopped(&self) -> bool {
        let state = self.state.lock();
        let is_late = state
            .unacknowledged_since
            .is_some_and(|since| since.elapsed() >= self.heartbeat_interval());
        let host_answers = state.signs.is_established() && state.signs.silent_since.is_none();
        is_late && host_answers && !state.signs.runs_out_of_reach
            || state.signs.unanswered_calls > 0
    }

    /// Whether its process runs, and yet mail does not get to it.
    pub fn is_out_of_reach(&self) -> bool {
        let state = self.state.lock();
        state.signs.runs_out_of_reach && state.unacknowledged_since.is_some()
    }

    /// Polls a limit on a wait for the peer, which starts anew whenever the peer is found stopped.
    pub fn has_timed_out(&self, countdown: &mut Countdown) -> bool {
        let interval = self.heartbeat_interval();
        if countdown.poll(Instant::now()) < interval {
            return countdown.has_expired(Instant::now());
        }
        self.heartbeat(interval);
        countdown.has_expired_while(!self.is_stopped(), Instant::now())
    }

    /// Returns once [`PeerSession::has_timed_out`].
    pub async fn timeout(&self, countdown: &mut Countdown) {
        while !self.has_timed_out(countdown) {
            self.context.runtime.sleep(countdown.poll_interval()).await;
        }
    }

    /// Looks ever more seldom until `look` finds something, since no event tells of an
    /// acknowledgement.
    pub(super) async fn poll<T>(
        &self,
        limit: Duration,
        mut look: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let (deadline, mut pause) = (Instant::now() + limit, Duration::from_millis(1));
        loop {
            self.exchange(|path| !path.is_stream());
            let found = look();
            if found.is_some() || Instant::now() >= deadline {
                return found;
            }
            self.context.runtime.sleep(pause).await;
            pause = Duration::from_millis(20).min(pause + pause / 2);
        }
    }

    pub(super) async fn keep_vigil(self: &Arc<Self>) {
        let vigil = async {
            until(&self.changed, || {
                self.state.lock().signs.is_established().then_some(())
            })
            .await;
            let mut pause = Duration::ZERO;
            let mut out_of_touch = Countdown::new(self.context.peer_timeout);
            loop {
                if let Err(cause) = self.reason_to_inquire(&mut pause, &mut out_of_touch).await {
                    break cause;
                }
                if self.has_exited().await {
                    if let Some(info) = self.state.lock().theirs.clone() {
                        self.context.note_exit(info.process);
                    }
                    break Error::peer_gone();
                }
            }
        };
        self.break_off(vigil.or(self.end()).await);
    }

    /// An error means that the peer session has no link and no contact, and so is over. `pause` grows
    /// while inquiries follow each other.
    async fn reason_to_inquire(
        &self,
        pause: &mut Duration,
        out_of_touch: &mut Countdown,
    ) -> Result<(), Error> {
        let (settings, began) = (&self.context.settings, Instant::now());
        loop {
            let changed = self.changed.listen();
            let (due, is_out_of_touch) = {
                let state = self.state.lock();
                let signs = &state.signs;
                let has_no_contact = signs.silent_since.is_some() || !state.has_stream();
                let info_is_awaited = signs.established.filter(|_| state.theirs.is_none());
                let control_channel_is_late = (info_is_awaited.or(state.unacknowledged_since))
                    .map(|it| it + settings.probe_timeout() / 2);
                let heartbeat = signs.heartbeat_is_wanted.then_some(began);
                let rested = |due: Instant| if due <= began { began + *pause } else { due };
                let repeated = control_channel_is_late
                    .into_iter()
                    .chain(signs.hang_up)
                    .map(rested);
                (
                    repeated.chain(heartbeat).min(),
                    has_no_contact && state.links.is_empty(),
                )
            };
            let now = Instant::now();
            if out_of_touch.has_expired_while(is_out_of_touch, Instant::now()) {
                return Err(Error::remote(
                    "the peer has not been heard of for BRAID_PEER_TIMEOUT",
                ));
            }
            if due.is_some_and(|due| due <= now) {
                *pause = MAX_PAUSE.min(2 * *pause + Duration::from_millis(20));
                return Ok(());
            }
            let next_poll = is_out_of_touch.then(|| now + out_of_touch.poll_interval());
            match due.into_iter().chain(next_poll).min() {
                Some(time) => _ = self.context.runtime.before(time, changed).await,
                None => changed.await,
            }
            if due.is_none() {
                *pause = Duration::ZERO;
            }
        }
    }

    async fn has_exited(self: &Arc<Self>) -> bool {
        let (began, patience) = (Instant::now(), self.patience());
        let has_hung_up = self.ping_tcp();
        let answers = |kind: fn(&ControlPath) -> bool| {
            let paths = &mut self.state.lock().paths;
            paths
                .iter_mut()
                .any(|path| kind(path) && path.has_received && path.is_answered())
        };
        if !has_hung_up {
            let tcp_answers = || {
                let is_settled = answers(ControlPath::is_stream);
                let state = self.state.lock();
                (is_settled || !state.has_stream() || state.signs.hang_up.is_some())
                    .then_some(is_settled)
            };
            let has_answered = self.poll(patience, tcp_answers).await == Some(true);
            let signs = &mut self.state.lock().signs;
            signs.tcp_is_doubted = !has_answered;
            if has_answered {
                signs.hear();
                return false;
            }
            self.changed.notify(usize::MAX);
            if signs.hang_up.is_some() {
                return false;
            }
        }
        self.ping(|path| !path.is_stream());
        let knocked = self.knock().await;
        let is_settled = || {
            let has_answered = knocked == Knocked::Alive || answers(|_| true);
            let is_in_vain =
                self.state.lock().paths.is_empty() || has_hung_up && knocked == Knocked::Nobody;
            (has_answered || is_in_vain).then_some(has_answered)
        };
        let rest = patience.saturating_sub(began.elapsed());
        let has_answered = self.poll(rest, is_settled).await == Some(true);
        let tcp_answers = answers(ControlPath::is_stream);

        let signs = &mut self.state.lock().signs;
        // A child that it forked may keep its queue pairs alive, so those prove nothing here.
        if signs.hang_up.is_some() && knocked == Knocked::Nobody && !tcp_answers {
            return true;
        }
        if has_answered {
            signs.take_answer(began, knocked, tcp_answers);
            return false;
        }
        signs.silent_since.get_or_insert(began);
        knocked == Knocked::Nothing
            && signs
                .hang_up
                .is_some_and(|time| time.elapsed() >= VANISH_TIME)
    }

    fn patience(&self) -> Duration {
        (self.context.settings.probe_timeout() / 2).clamp(MIN_PATIENCE, 2 * MIN_PATIENCE)
    }

    /// Returns whether the peer has hung up.
    fn ping_tcp(&self) -> bool {
        let mut state = self.state.lock();
        state.signs.heartbeat_is_wanted = false;
        let has_hung_up = state.signs.hang_up.is_some();
        let has_control_channel = state.unacknowledged_since.is_some();
        drop(state);
        // Only a running process acknowledges this.
        if !has_control_channel && !has_hung_up {
            self.send(&Message::Heartbeat);
        }
        self.ping(ControlPath::is_stream);
        has_hung_up
    }

    fn ping(&self, chosen: fn(&ControlPath) -> bool) {
        for path in &mut self.state.lock().paths {
            path.ping_is_due |= path.has_received && chosen(path);
        }
        self.exchange(|_| false);
    }

    /// Returns once the peer's process has read mail that is sent now.
    pub(super) async fn has_run(&self) {
        self.send(&Message::Heartbeat);
        let posted = self.state.lock().control_channel.posted();
        while self.state.lock().control_channel.acknowledged() < posted {
            self.context.runtime.sleep(MIN_PATIENCE).await;
        }
    }

    /// Asks at every address where the peer listens. If it is stopped, this waits for it.
    async fn knock(self: &Arc<Self>) -> Knocked {
        let info = self.state.lock().theirs.clone();
        let listen_addrs: Vec<_> = info.iter().flat_map(|info| info.listen_addrs()).collect();
        let local = info
            .as_ref()
            .and_then(|info| self.context.local_target(info.process));
        let attempt = self.state.lock().signs.unanswered_knocks;
        let [mut targets, left_out] = self.context.targets_to(&listen_addrs, attempt);
        targets.extend(local);
        let knocked = self.knock_by(targets).await;
        if knocked != Knocked::Nothing {
            return knocked;
        }
        self.state.lock().signs.unanswered_knocks += 1;
        if self.state.lock().signs.hang_up.is_none() {
            return knocked;
        }
        // Silence after a hang-up counts as an exit, so no way may be left for a later knock.
        self.knock_by(left_out).await
    }

    async fn knock_by(self: &Arc<Self>, targets: Vec<ConnectTarget>) -> Knocked {
        let knocks = targets
            .into_iter()
            .map(|target| self.clone().knock_at(target));
        let (mut knocks, mut best) = (self.context.runtime.race(knocks), Knocked::Nothing);
        while best != Knocked::Alive
            && let Some(knocked) = knocks.next().await
        {
            best = best.max(knocked);
        }
        best
    }

    async fn knock_at(self: Arc<Self>, target: ConnectTarget) -> Knocked {
        let is_local = matches!(target, ConnectTarget::Local(_));
        // A Unix socket that was never seen may be in another network namespace.
        if is_local && !self.state.lock().was_local {
            return Knocked::Nothing;
        }
        let connecting = self.connect(&target, Patience::Usual);
        let mut stream = match self
            .context
            .runtime
            .within(self.patience(), connecting)
            .await
        {
            Some(Ok(stream)) => stream,
            Some(Err(failure)) if failure.is_refusal => return Knocked::Nobody,
            // A Unix socket has no network to be silent, so this is a limit at one of the ends.
            _ if is_local => return Knocked::Cut,
            _ => return Knocked::Nothing,
        };
        let ours = self.state.lock().ours.clone();
        let side = match self.side {
            Side::Sending => Side::Receiving,
            Side::Receiving => Side::Sending,
        };
        let hello = Hello {
            secret: self.secret,
            purpose: Purpose::ConnectProbe(
                side,
                ours.listen_addrs().take(MAX_TOLD_LISTEN_ADDRS).collect(),
            ),
        };
        // Another process at that address says so at once. Only a stopped one keeps us waiting.
        let is_stopped = async {
            self.context.runtime.sleep(2 * self.patience()).await;
            self.state.lock().signs.hear();
            std::future::pending().await
        };
        match request(&mut stream, &hello).or(is_stopped).await {
            Ok(Reply::Welcome) => Knocked::Alive,
            Ok(_) => Knocked::Nobody,
            Err(error) if error.is_permanent() => Knocked::Nobody,
            Err(_) => Knocked::Cut,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_disproves_no_hang_up_that_came_after_the_question() {
        for exits_meanwhile in [false, true] {
            let began = Instant::now();
            let mut signs = Signs {
                hang_up: Some(began - 2 * EXIT_TIME),
                ..Signs::default()
            };
            if exits_meanwhile {
                signs.hang_up();
            }
            signs.take_answer(began, Knocked::Alive, true);
            assert_eq!(signs.hang_up.is_some(), exits_meanwhile);
        }
    }
}
