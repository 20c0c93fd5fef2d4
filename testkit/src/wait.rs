//! Polling with a deadline.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use nccl_plugin_host::Result;

/// How long anything may take. The limit only ends a hang, and is no measure of speed.
///
/// A build for a slow environment sets `BRAID_TEST_PATIENCE` to a number of seconds.
pub const PATIENCE: Duration = match option_env!("BRAID_TEST_PATIENCE") {
    None => seconds(40),
    Some(text) => match u64::from_str_radix(text, 10) {
        Ok(count) => seconds(count),
        Err(_) => panic!("BRAID_TEST_PATIENCE is not a whole number of seconds"),
    },
};

/// How long to watch for something that must not happen.
pub const A_WHILE: Duration = Duration::from_millis(150);

static POLLS_SLOWLY: AtomicBool = AtomicBool::new(false);

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// Makes this process pause longer between attempts. A process that only watches other processes
/// calls this, to leave them the cores.
pub fn poll_slowly() {
    POLLS_SLOWLY.store(true, Relaxed);
}

/// Repeats `attempt` until it gives a value. One last attempt follows `limit`, so that a stall of
/// this process does not fail the wait.
pub fn within<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let elapsed = start.elapsed();
        let outcome = attempt();
        if outcome.is_some() || elapsed > limit {
            return outcome;
        }
        if POLLS_SLOWLY.load(Relaxed) {
            let pause = (elapsed / 10).max(4 * (start.elapsed() - elapsed));
            thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(40)));
        } else if elapsed < Duration::from_millis(2) {
            // There may be more pollers than cores.
            thread::yield_now();
        } else {
            let pause = elapsed / 1000;
            thread::sleep(pause.clamp(Duration::from_micros(50), Duration::from_micros(200)));
        }
    }
}

#[track_caller]
pub fn until<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    match within(PATIENCE, attempt) {
        Some(outcome) => outcome,
        None => panic!("gave up waiting for {what}"),
    }
}

/// Like [`until`], but an error of the plugin also ends the wait.
#[track_caller]
pub fn try_until<T>(what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    until(what, || attempt().transpose())
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    until(what, || holds().then_some(()));
}

/// Says whether `holds` becomes true within `limit`, for a caller that words the failure itself.
pub fn holds_within(limit: Duration, mut holds: impl FnMut() -> bool) -> bool {
    within(limit, || holds().then_some(())).is_some()
}
