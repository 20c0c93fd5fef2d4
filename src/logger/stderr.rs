//! Writes lines to stderr, within a rate limit, and gives up on a pipe that nobody reads.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::sys::fork::PerProcess;
use crate::sys::process;

/// So many warnings may go to stderr in each period.
const LINES: u32 = 20;
const PERIOD: Duration = Duration::from_secs(10);

static BUDGET: PerProcess<Mutex<Option<(Instant, u32)>>> = PerProcess::new();
/// The lines that stderr has had no room for since it last took one.
static LOST: AtomicUsize = AtomicUsize::new(0);

pub fn take_budget() -> bool {
    let mut budget = BUDGET.get().lock();
    budget.take_if(|(since, _)| since.elapsed() >= PERIOD);
    let (_, used) = budget.get_or_insert((Instant::now(), 0));
    *used = used.saturating_add(1);
    *used <= LINES
}

/// Waits for room for up to `patience`, unless the line before has already waited in vain.
pub fn write(text: &str, patience: Duration) {
    let lost = LOST.swap(0, Relaxed);
    let host = process::host_name().replace(char::is_control, "?");
    let prefix = format!("{host}:{}", std::process::id());
    let (lines, patience) = match lost {
        0 => (format!("{prefix} {text}\n"), patience),
        _ => {
            let notice = format!("NET/Braid : stderr was full, and {lost} lines were lost");
            (
                format!("{prefix} {notice}\n{prefix} {text}\n"),
                Duration::ZERO,
            )
        }
    };
    if !process::write_to_stderr(lines.as_bytes(), patience) {
        LOST.fetch_add(lost + 1, Relaxed);
    }
}
