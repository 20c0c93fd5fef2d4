//! Polls a peer session's control queue pairs, which raise no event.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::PeerSession;

/// The pause between two polls grows from this to the period of the session's schedule.
const MIN_INTERVAL: Duration = Duration::from_millis(1);
const BUSY_PERIOD: Duration = Duration::from_millis(20);
const IDLE_PERIOD: Duration = Duration::from_millis(250);
/// With more sessions on one schedule, each waits longer, so that together they cost no more.
const SESSIONS_PER_PERIOD: usize = 1000;
/// A session counts as busy for this long after a link had anything under way.
const BUSY_TIME: Duration = Duration::from_millis(500);
/// A probe whose queue pair the sender has not used within this time has been given up.
pub const PROBE_LIFETIME: Duration = Duration::from_secs(10);

/// The schedules that all peer sessions of a process share.
pub struct PollSchedules {
    busy: Arc<Schedule>,
    idle: Arc<Schedule>,
}

/// Each session holds a reference while it waits, so the reference count counts the sessions.
struct Schedule {
    period: Duration,
    start: Instant,
}

impl Default for PollSchedules {
    fn default() -> Self {
        let start = Instant::now();
        let schedule = |period| Arc::new(Schedule { period, start });
        Self {
            busy: schedule(BUSY_PERIOD),
            idle: schedule(IDLE_PERIOD),
        }
    }
}

impl Schedule {
    fn max_interval(self: &Arc<Self>) -> Duration {
        self.period * Arc::strong_count(self).div_ceil(SESSIONS_PER_PERIOD) as u32
    }

    /// A long pause ends on a multiple of the period, so that one wake-up serves many sessions.
    fn next_poll(&self, interval: Duration) -> Instant {
        let end = Instant::now() + interval;
        if interval < self.period {
            return end;
        }
        end - Duration::from_nanos(((end - self.start).as_nanos() % self.period.as_nanos()) as u64)
    }
}

impl PeerSession {
    /// A link has something under way, so a message that comes by RDMA must be noticed soon.
    pub fn note_work(&self) {
        let last = self.state.lock().last_work.replace(Instant::now());
        if !is_recent(last) {
            self.poll_wanted.notify(1);
        }
    }

    /// Never returns.
    pub(super) async fn poll_control_qps(&self) {
        let runtime = &self.context.runtime;
        loop {
            let wanted = self.poll_wanted.listen();
            let Some((schedule, interval)) = self.poll_once() else {
                wanted.await;
                continue;
            };
            if (runtime.before(schedule.next_poll(interval), wanted).await).is_some() {
                // TCP usually delivers meanwhile, and one poll serves a run of messages.
                runtime.sleep(MIN_INTERVAL).await;
            }
        }
    }

    /// Returns the pause before the next poll, if there is a control queue pair.
    fn poll_once(&self) -> Option<(Arc<Schedule>, Duration)> {
        let state = self.state.lock();
        state.paths.iter().find(|path| !path.is_stream())?;
        let is_probed = state.paths.iter().any(|path| !path.is_proven);
        let is_busy = is_recent(state.last_work) || state.liveness.has_unacknowledged_messages();
        drop(state);
        if is_probed {
            self.discard_paths(|it| !it.is_proven && it.attached.elapsed() > PROBE_LIFETIME);
        }
        let had_traffic = self.exchange(|path| !path.is_stream());
        let PollSchedules { busy, idle } = &self.context.poll_schedules;
        let schedule = if is_busy || is_probed { busy } else { idle }.clone();
        let last = &mut self.state.lock().poll_interval;
        let interval = match *last {
            // The pause grows gently, since an answer takes a few of the peer's own pauses.
            Some(last) if !had_traffic => schedule.max_interval().min(last + last / 4),
            _ => MIN_INTERVAL,
        };
        Some((schedule, *last.insert(interval)))
    }
}

fn is_recent(work: Option<Instant>) -> bool {
    work.is_some_and(|time| time.elapsed() < BUSY_TIME)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_sessions_is_polled_no_more_often_than_a_thousand() {
        let idle = PollSchedules::default().idle;
        for count in [1, 500, 2_000, 32_766] {
            let sessions = vec![idle.clone(); count];
            let interval = idle.max_interval();
            let polls_per_second = sessions.len() as f64 / interval.as_secs_f64();
            assert!(polls_per_second <= 4000.0, "{count}: {interval:?}");
            assert_eq!(interval == IDLE_PERIOD, count <= 500);
        }
    }
}
