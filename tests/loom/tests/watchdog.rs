//! How the watchdog falls asleep, and a data call wakes it.

extern crate braid_loom as parking_lot;

#[path = "../../../src/link/watchdog.rs"]
#[allow(dead_code)]
mod watchdog;

mod glance {
    pub enum Glance {}
}

mod peer {
    use std::time::Duration;

    #[derive(Default)]
    pub struct Base {
        pub runtime: crate::runtime::Handle,
        pub settings: Settings,
    }

    #[derive(Default)]
    pub struct Settings;

    impl Settings {
        pub fn probe_timeout(&self) -> Duration {
            Duration::ZERO
        }
    }
}

/// A wait for the bell blocks the thread, a deadline has always passed, and a sleep never ends.
mod runtime {
    use std::io;
    use std::model::Doorbell;
    use std::pin::Pin;
    use std::sync::{Arc, Mutex};
    use std::time::{Duration, Instant};

    pub type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

    #[derive(Clone, Default)]
    pub struct Handle {
        pub tasks: Arc<Mutex<Vec<Task>>>,
        pub bell: Arc<Doorbell>,
    }

    pub struct Spawned;
    pub struct Bell(Arc<Doorbell>);
    pub struct Rings(Arc<Doorbell>);

    impl Handle {
        pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) -> Spawned {
            self.tasks.lock().unwrap().push(Box::pin(task));
            Spawned
        }

        pub async fn before<T>(&self, _: Instant, _: impl Future<Output = T>) -> Option<T> {
            None
        }

        pub async fn sleep(&self, _: Duration) {
            std::future::pending().await
        }
    }

    impl Spawned {
        pub fn detach(self) {}
    }

    impl Bell {
        pub fn new(runtime: &Handle) -> io::Result<(Self, Rings)> {
            Ok((Self(runtime.bell.clone()), Rings(runtime.bell.clone())))
        }

        pub fn ring(&self) {
            self.0.ring();
        }
    }

    impl Rings {
        pub async fn next(&mut self) {
            self.0.wait();
        }
    }
}

use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::{model, models, thread};

use braid_loom::{Mutex, error};
use watchdog::{Attention, Watchdog, Watched};

const CALLS: u32 = 2;

fn main() {
    // A swap here reads the newest value whatever its ordering, so these cannot be shown.
    let spare = ["swap(true", "swap(0", "store(false", "store(true"];
    model::check(models![every_call_is_followed_by_an_inspection], &spare);
}

struct Link {
    attention: Attention,
    calls: Mutex<u32>,
    inspected_after: std::sync::Mutex<u32>,
}

impl Watched for Link {
    fn inspect(self: Arc<Self>) {
        let calls = self.calls.lock();
        *self.inspected_after.lock().unwrap() = *calls;
        self.attention.rest();
    }

    fn shed(self: Arc<Self>) -> bool {
        true
    }

    fn glance(self: Arc<Self>) -> Option<glance::Glance> {
        None
    }
}

/// A call that the watchdog sleeps through is a deadlock.
fn every_call_is_followed_by_an_inspection() {
    let base = peer::Base::default();
    let watchdog = Watchdog::start(&base).unwrap();
    let link = Arc::new_cyclic(|link: &Weak<Link>| Link {
        attention: watchdog.watch(link.clone()),
        calls: Mutex::default(),
        inspected_after: Default::default(),
    });
    let its_link = link.clone();
    let host = thread::spawn(move || {
        for _ in 0..CALLS {
            let mut calls = its_link.calls.lock();
            *calls += 1;
            its_link.attention.raise();
        }
    });
    let mut tasks = std::mem::take(&mut *base.runtime.tasks.lock().unwrap());
    let mut context = Context::from_waker(Waker::noop());
    while *link.inspected_after.lock().unwrap() < CALLS {
        for task in &mut tasks {
            assert!(task.as_mut().poll(&mut context).is_pending());
        }
    }
    host.join().unwrap();
}
