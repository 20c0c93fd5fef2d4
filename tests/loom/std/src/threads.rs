//! Threads, and their ways to wait. A wait never times out, so a lost wake-up is a deadlock.

use std::sync::atomic::Ordering::{Acquire, Release};

use loom::sync::{Condvar, Mutex};
use loom::thread::JoinHandle;

use crate::atomic::AtomicBool;

const STACK_WORDS: usize = 1 << 14;

/// Stands for an eventfd, or a socket that only wakes.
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

pub fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    let builder = loom::thread::Builder::new().stack_size(STACK_WORDS);
    builder.spawn(body).unwrap()
}

pub struct OnceLock<T>(std::sync::OnceLock<T>, AtomicBool);

impl<T> OnceLock<T> {
    #[expect(clippy::new_without_default, reason = "nothing calls it")]
    pub fn new() -> Self {
        Self(std::sync::OnceLock::new(), false.into())
    }

    pub fn set(&self, value: T) -> Result<(), T> {
        self.0.set(value).map(|()| self.1.store(true, Release))
    }

    pub fn get(&self) -> Option<&T> {
        self.1.load(Acquire).then(|| self.0.get())?
    }
}
