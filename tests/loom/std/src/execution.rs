//! What starts afresh with each schedule that loom tries. Its threads share one real thread.

use std::cell::RefCell;
use std::ops::{Add, Sub};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;

pub const WORDS: usize = 24;

#[derive(Default)]
pub struct Execution {
    number: u64,
    /// Made before any thread starts, since loom takes the making for a plain write.
    pub words: Vec<Rc<AtomicU64>>,
    pub words_used: usize,
    pub watched_bytes: Vec<(usize, Rc<UnsafeCell<()>>)>,
    pub shared_file: Option<crate::files::Content>,
    clock: Duration,
}

thread_local! {
    static CURRENT: RefCell<Execution> = RefCell::default();
}

/// `look` must not call loom, which may switch threads.
pub fn with<T>(look: impl FnOnce(&mut Execution) -> T) -> T {
    CURRENT.with_borrow_mut(look)
}

/// From 1.
pub fn number() -> u64 {
    with(|execution| execution.number)
}

pub fn begin() {
    let word = |_| {
        let word = AtomicU64::new(0);
        // Loom keeps a SeqCst load from an old value only if that was stored with SeqCst too.
        word.store(0, SeqCst);
        Rc::new(word)
    };
    let fresh = Execution {
        number: number() + 1,
        words: (0..WORDS).map(word).collect(),
        ..Execution::default()
    };
    with(|execution| *execution = fresh);
}

/// Each look at this clock takes so long that no spin lasts, and a schedule always repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Instant(Duration);

impl Instant {
    pub fn now() -> Self {
        with(|execution| {
            execution.clock += Duration::from_millis(300);
            Self(execution.clock)
        })
    }

    pub fn elapsed(&self) -> Duration {
        Self::now() - *self
    }
}

impl Add<Duration> for Instant {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0 + time)
    }
}

impl Sub for Instant {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}
