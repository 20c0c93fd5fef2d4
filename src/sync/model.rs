//! Runs loom models. They must hold, and then they must fail for each of the product's orderings
//! that is made `Relaxed`, or they would prove nothing about that ordering.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::panic::{self, Location};
use std::process::{self, Command};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::{env, fs, thread};

use loom::cell::UnsafeCell;
use loom::sync::{Condvar, Mutex};

/// Names the `file:line:column` of the one ordering that this process makes `Relaxed`.
const WEAKEN: &str = "LOOM_WEAKEN";
/// The default of `LOOM_MAX_PREEMPTIONS`.
const PREEMPTIONS: usize = 4;
const STACK_WORDS: usize = 1 << 15;
const MODEL_FAILED: i32 = 3;

static WEAKENED: LazyLock<Option<String>> = LazyLock::new(|| env::var(WEAKEN).ok());

thread_local! {
    /// The orderings that the running test has reached. Loom's threads share one real thread.
    static SITES: RefCell<BTreeSet<&'static Location<'static>>> = RefCell::default();
}

/// Checks the models, and repeats the calling test once for each ordering that they reach. `spare`
/// lists the orderings that the models can do without, by their code from the method's name on.
pub fn check(models: &[fn()], spare: &[&str]) {
    if WEAKENED.is_some() {
        // Unwinding would run destructors that call loom, which panics again and aborts.
        panic::set_hook(Box::new(|failure| {
            eprintln!("{failure}");
            process::exit(MODEL_FAILED);
        }));
    }
    for &model in models {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound.get_or_insert(PREEMPTIONS);
        builder.check(move || {
            super::atomic::begin_execution();
            // Loom's first thread has a small stack.
            spawn(model).join().unwrap();
        });
    }
    if WEAKENED.is_none() {
        let mut unproven = SITES.take();
        assert!(!unproven.is_empty(), "no atomic of crate::sync was used");
        unproven.retain(|site| is_unproven(site, spare));
        let sites: Vec<_> = unproven.iter().map(ToString::to_string).collect();
        assert!(sites.is_empty(), "the models hold without {sites:?}");
    }
}

fn is_unproven(site: &Location, spare: &[&str]) -> bool {
    let source = fs::read_to_string(site.file()).unwrap();
    let mut product = source.lines().take_while(|it| *it != "mod loom_tests {");
    let Some(line) = product.nth(site.line() as usize - 1) else {
        return false;
    };
    let code = &line[site.column() as usize - 1..];
    if spare.iter().any(|start| code.starts_with(start)) {
        return false;
    }
    let mut test = Command::new(env::current_exe().unwrap());
    test.args(["--exact", thread::current().name().unwrap()]);
    let output = test.env(WEAKEN, site.to_string()).output().unwrap();
    output.status.code() != Some(MODEL_FAILED)
}

/// The ordering that takes effect at the caller's place in the source.
#[track_caller]
pub(super) fn in_force(order: Ordering) -> Ordering {
    let site = Location::caller();
    if order == Relaxed || WEAKENED.as_ref().is_some_and(|it| *it == site.to_string()) {
        return Relaxed;
    }
    SITES.with_borrow_mut(|sites| sites.insert(site));
    order
}

pub fn spawn<T: Send + 'static>(
    body: impl FnOnce() -> T + Send + 'static,
) -> loom::thread::JoinHandle<T> {
    let builder = loom::thread::Builder::new().stack_size(STACK_WORDS);
    builder.spawn(body).unwrap()
}

/// Stands for an eventfd. A wait never times out, so loom reports a lost wake-up as a deadlock.
#[derive(Default)]
pub struct Doorbell(Mutex<bool>, Condvar);

impl Doorbell {
    pub fn ring(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_one();
    }

    pub fn wait(&self) {
        let mut has_rung = self.0.lock().unwrap();
        while !std::mem::take(&mut *has_rung) {
            has_rung = self.1.wait(has_rung).unwrap();
        }
    }
}

/// Stands for a buffer that is not atomic. Loom fails a model in which two threads race for it.
#[derive(Default)]
pub struct Plain(UnsafeCell<u64>);

// SAFETY: loom runs one thread at a time, and panics before an access that would race.
unsafe impl Sync for Plain {}

impl Plain {
    pub fn read(&self) -> u64 {
        // SAFETY: loom has checked that no write races with this read.
        self.0.with(|value| unsafe { *value })
    }

    pub fn write(&self, new: u64) {
        // SAFETY: loom has checked that no access races with this write.
        self.0.with_mut(|value| unsafe { *value = new });
    }
}
