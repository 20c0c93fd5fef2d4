//! For `parking_lot`.

use std::ops::{Deref, DerefMut};
use std::time::Duration;

#[derive(Default)]
pub struct Mutex<T>(loom::sync::Mutex<T>);

/// Empty only within a wait.
pub struct MutexGuard<'a, T>(Option<loom::sync::MutexGuard<'a, T>>, &'a Mutex<T>);

#[derive(Default)]
pub struct Condvar(loom::sync::Condvar);

impl<T> Mutex<T> {
    pub fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub fn lock(&self) -> MutexGuard<'_, T> {
        MutexGuard(self.0.lock().ok(), self)
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap()
    }
}

impl<T> Deref for MutexGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().unwrap()
    }
}

impl<T> DerefMut for MutexGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.0.as_mut().unwrap()
    }
}

impl Condvar {
    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    pub fn wait<T>(&self, guard: &mut MutexGuard<T>) {
        guard.0 = self.0.wait(guard.0.take().unwrap()).ok();
    }

    /// It times out at once, and says so.
    pub fn wait_for<T>(&self, guard: &mut MutexGuard<T>, _: Duration) -> bool {
        guard.0 = None;
        *guard = guard.1.lock();
        true
    }
}
