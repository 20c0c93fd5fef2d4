//! The lines that wait to be printed, and the thread that prints them.
//!
//! The thread exits when no lines come, so an idle process has none. The host's threads also print,
//! at the end of calls that may block, so that a line precedes the result that it explains.

use std::cell::Cell;
use std::collections::VecDeque;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Line, stderr};
use crate::sys::fork::PerProcess;
use crate::sys::process;

/// A logger or a stderr that takes longer than this over one line is no longer waited for.
pub const PRINT_TIMEOUT: Duration = Duration::from_secs(1);
/// The thread stays for this long after its last line, so that a burst starts only one.
const IDLE_TIME: Duration = Duration::from_millis(50);
/// A blocked logger must not use up the memory. This many lines take a few MiB.
const MAX_LINES: usize = 16_384;

static SHARED: PerProcess<Shared> = PerProcess::new();

thread_local! {
    /// The lines that this thread has made within [`on_this_thread`], and `None` outside it.
    static OWN_LINES: Cell<Option<Vec<Line>>> = const { Cell::new(None) };
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    lines: VecDeque<Line>,
    /// The lines that found the queue full, and have not been reported yet.
    lost: usize,
    /// Set while a line is being printed. Lines are printed one at a time, which keeps their order.
    printing_since: Option<Instant>,
    printed: u64,
    thread: Option<JoinHandle<()>>,
    /// Whether the thread will look at the queue again before it ends.
    has_thread: bool,
}

/// Queues a line, and never waits for it to be printed.
pub fn push(mut line: Line) {
    if let Ok(Some(mut own)) = OWN_LINES.try_with(Cell::take) {
        own.push(line);
        return OWN_LINES.set(Some(own));
    }
    let shared = SHARED.get();
    let mut queue = shared.queue.lock();
    if !queue.has_thread {
        queue.thread = process::spawn("braid-log".into(), || shared.serve()).ok();
        queue.has_thread = queue.thread.is_some();
    }
    // With no thread, the host's logger gets the line at the next flush, which may be hours away.
    if !queue.has_thread && std::mem::take(&mut line.is_for_stderr) {
        stderr::write(&line.origin(), &line.text, Duration::ZERO);
    }
    if queue.lines.len() < MAX_LINES {
        queue.lines.push_back(line);
    } else {
        queue.lost += 1;
    }
    shared.changed.notify_all();
}

/// Prints the queued lines. Only the host's threads may call this, holding none of our locks.
pub fn flush() {
    let shared = SHARED.get();
    // A signal handler may call `exit` on a thread that holds the lock.
    if let Some(mut queue) = shared.queue.try_lock_for(PRINT_TIMEOUT) {
        shared.drain(&mut queue);
    }
}

/// Flushes, and ends the thread unless that is blocked in the host's logger.
pub fn flush_and_join() {
    let shared = SHARED.get();
    let mut queue = shared.queue.lock();
    // Lines that have come meanwhile are from an engine that still runs, and need the thread.
    if !shared.drain(&mut queue) || !queue.lines.is_empty() || queue.printing_since.is_some() {
        return;
    }
    if let Some(thread) = queue.thread.take() {
        queue.has_thread = false;
        drop(queue);
        shared.changed.notify_all();
        let _ = thread.join();
    }
}

/// Runs one of the host's calls, flushes, and then prints the call's own lines. NCCL keeps its last
/// error, and whether a warning is expected, by what the calling thread logs.
pub fn on_this_thread<T>(call: impl FnOnce() -> T) -> T {
    // The host may call us from a destructor, after this thread's variables have gone.
    let _ = OWN_LINES.try_with(|own| own.set(Some(Vec::new())));
    let outcome = call();
    let own = OWN_LINES.try_with(Cell::take).ok().flatten();
    flush();
    own.iter().flatten().for_each(Line::print);
    outcome
}

impl Shared {
    /// Waits until the lines queued so far are printed. Returns false if another thread is blocked
    /// in printing one.
    fn drain(&self, queue: &mut MutexGuard<Queue>) -> bool {
        let pending = queue.lines.len() + usize::from(queue.printing_since.is_some());
        let goal = queue.printed + pending as u64;
        while queue.printed < goal {
            match queue.printing_since {
                Some(since) if since.elapsed() >= PRINT_TIMEOUT => return false,
                Some(since) => _ = self.changed.wait_until(queue, since + PRINT_TIMEOUT),
                None => self.print_next(queue),
            }
        }
        true
    }

    fn serve(&self) {
        let own = Some(std::thread::current().id());
        let is_wanted = |queue: &Queue| queue.thread.as_ref().map(|it| it.thread().id()) == own;
        let mut queue = self.queue.lock();
        while is_wanted(&queue) {
            if queue.lines.is_empty() {
                let is_idle = self.changed.wait_for(&mut queue, IDLE_TIME).timed_out();
                if is_idle && queue.lines.is_empty() && is_wanted(&queue) {
                    queue.has_thread = false;
                    return;
                }
            } else if queue.printing_since.is_some() {
                self.changed.wait(&mut queue);
            } else {
                self.print_next(&mut queue);
            }
        }
    }

    fn print_next(&self, queue: &mut MutexGuard<Queue>) {
        let Some(mut line) = queue.lines.pop_front() else {
            return;
        };
        let lost = if queue.lines.is_empty() {
            std::mem::take(&mut queue.lost)
        } else {
            0
        };
        queue.printing_since = Some(Instant::now());
        MutexGuard::unlocked(queue, || {
            line.print();
            if lost > 0 {
                line.text =
                    format!("NET/Braid : the logger was blocked, and {lost} lines were lost");
                line.is_warning = true;
                line.print();
            }
        });
        queue.printing_since = None;
        queue.printed += 1;
        self.changed.notify_all();
    }
}
