//! Looks into a peer session's RDMA control paths, which raise no event.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PeerSession;

/// The pause between two looks grows from this, to that of the peer session's pace.
const BRISK: Duration = Duration::from_millis(1);
const BUSY: Duration = Duration::from_millis(20);
const IDLE: Duration = Duration::from_millis(250);
/// Past so many peer sessions at one pace, each waits longer, and together they cost no more.
const CROWD: usize = 1000;
/// A peer session counts as busy for so long after a link had anything under way.
const LINGER: Duration = Duration::from_millis(500);
/// A probe that the sender has not used by then was given up.
pub const PROBE_LIFE: Duration = Duration::from_secs(10);

/// The pause after the last look. `None` if there is news, and the next is due now.
pub type Round = Option<Duration>;

/// For all peer sessions of a process.
pub struct Paces {
    busy: Arc<Pace>,
    idle: Arc<Pace>,
}

/// Each peer session that keeps it holds a reference.
struct Pace {
    beat: Duration,
    start: Instant,
}

impl Default for Paces {
    fn default() -> Self {
        let start = Instant::now();
        let [busy, idle] = [BUSY, IDLE].map(|beat| Arc::new(Pace { beat, start }));
        Self { busy, idle }
    }
}

impl Pace {
    fn longest_pause(self: &Arc<Self>) -> Duration {
        self.beat * Arc::strong_count(self).div_ceil(CROWD) as u32
    }

    /// Long pauses end on a beat, so that one wake-up serves many peer sessions.
    fn end_of(&self, pause: Duration) -> Instant {
        let end = Instant::now() + pause;
        let past_beat = (end - self.start).as_nanos() % self.beat.as_nanos();
        match pause < self.beat {
            true => end,
            false => end - Duration::from_nanos(past_beat as u64),
        }
    }
}

impl PeerSession {
    /// A link has something under way, so mail that comes by RDMA must be noticed soon.
    pub fn note_work(&self) {
        let last = self.state.lock().last_work.replace(Instant::now());
        if !is_recent(last) {
            self.poll_wanted.notify(1);
        }
    }

    /// It never returns.
    pub(super) async fn poll_control_qps(&self) {
        loop {
            let stirred = self.poll_wanted.listen();
            match self.visit() {
                Some((pace, pause)) => {
                    let runtime = &self.context.runtime;
                    if runtime.before(pace.end_of(pause), stirred).await.is_some() {
                        // TCP usually delivers meanwhile, and one look serves a run of messages.
                        runtime.sleep(BRISK).await;
                    }
                }
                None => stirred.await,
            }
        }
    }

    /// Returns the pause before the next, if there is an RDMA control path.
    fn visit(&self) -> Option<(Arc<Pace>, Duration)> {
        let state = self.state.lock();
        state.paths.iter().find(|path| !path.is_stream())?;
        let is_probed = state.paths.iter().any(|path| !path.has_received);
        let waits = is_recent(state.last_work) || state.liveness.has_unacknowledged_messages();
        drop(state);
        if is_probed {
            self.discard_paths(|path| !path.has_received && path.attached.elapsed() > PROBE_LIFE);
        }
        let is_lively = self.exchange(|path| !path.is_stream());
        let pace = match waits || is_probed {
            true => self.context.paces.busy.clone(),
            false => self.context.paces.idle.clone(),
        };
        let round = &mut self.state.lock().round;
        let pause = match round.filter(|_| !is_lively) {
            // It slows down gently, since the peer's answer takes a few of the peer's pauses.
            Some(pause) => pace.longest_pause().min(pause + pause / 4),
            None => BRISK,
        };
        Some((pace, *round.insert(pause)))
    }
}

fn is_recent(work: Option<Instant>) -> bool {
    work.is_some_and(|time| time.elapsed() < LINGER)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_of_sessions_is_looked_at_no_more_often_than_a_thousand() {
        let idle = Paces::default().idle;
        for count in [1, 500, 2_000, 32_766] {
            let keepers = vec![idle.clone(); count];
            let pause = idle.longest_pause();
            let looks_in_a_second = keepers.len() as f64 / pause.as_secs_f64();
            assert!(looks_in_a_second <= 4000.0, "{count}: {pause:?}");
            assert_eq!(pause == IDLE, count <= 500);
        }
    }
}
