//! Writes lines to stderr, within a rate limit, and gives up on a pipe that nobody reads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::sys::fork::PerProcess;
use crate::sys::process;

const LINES_PER_PERIOD: u32 = 20;
const PERIOD: Duration = Duration::from_secs(10);

static BUDGET: PerProcess<Mutex<Option<(Instant, u32)>>> = PerProcess::new();
/// The lines that stderr has had no room for since it last took one.
static LOST: AtomicUsize = AtomicUsize::new(0);

/// Counts one warning, and returns whether the rate limit allows it.
pub fn take_budget() -> bool {
    let mut budget = BUDGET.get().lock();
    budget.take_if(|(since, _)| since.elapsed() >= PERIOD);
    let (_, used) = budget.get_or_insert((Instant::now(), 0));
    *used = used.saturating_add(1);
    *used <= LINES_PER_PERIOD
}

/// Writes a line. Waits up to `timeout` for room, unless the previous line was lost already.
pub fn write(prefix: &str, text: &str, mut timeout: Duration) {
    let lost = LOST.swap(0, Relaxed);
    let mut lines = format!("{prefix} {text}\n");
    if lost > 0 {
        lines =
            format!("{prefix} NET/Braid : stderr was full, and {lost} lines were lost\n{lines}");
        timeout = Duration::ZERO;
    }
    if !process::write_to_stderr(lines.as_bytes(), timeout) {
        LOST.fetch_add(lost + 1, Relaxed);
    }
}
