//! Sleeps and deadlines for tasks.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::atomic::Ordering;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use parking_lot::Mutex;

use super::{Countdown, Handle, IS_EVENTS_THREAD};

#[derive(Default)]
pub(super) struct Timers(Mutex<BTreeMap<(Instant, u64), Waker>>);

impl Timers {
    /// Wakes the timers that are due, and returns the time until the next.
    pub fn fire_due(&self) -> Option<Duration> {
        let now = Instant::now();
        let mut timers = self.0.lock();
        loop {
            let first = timers.first_entry()?;
            if first.key().0 > now {
                return Some(first.key().0 - now);
            }
            first.remove().wake();
        }
    }
}

impl Handle {
    pub async fn sleep_until(&self, time: Instant) {
        let token = self.reactor.next_token.fetch_add(1, Ordering::Relaxed);
        let (timers, key) = (&self.reactor.timers.0, (time, token));
        scopeguard::defer! { timers.lock().remove(&key); }
        poll_fn(|context| {
            if Instant::now() >= time {
                return Poll::Ready(());
            }
            timers.lock().insert(key, context.waker().clone());
            if !IS_EVENTS_THREAD.get() {
                // The reactor may be asleep with a later timeout.
                self.reactor.epoll.ring();
            }
            Poll::Pending
        })
        .await;
    }

    pub async fn sleep(&self, time: Duration) {
        self.sleep_until(Instant::now() + time).await;
    }

    /// Awaits the future. Returns `None` if the deadline comes first.
    pub async fn before<T>(&self, deadline: Instant, future: impl Future<Output = T>) -> Option<T> {
        let expiry = async {
            self.sleep_until(deadline).await;
            None
        };
        async { Some(future.await) }.or(expiry).await
    }

    pub async fn within<T>(&self, limit: Duration, future: impl Future<Output = T>) -> Option<T> {
        self.before(Instant::now() + limit, future).await
    }

    /// Like [`Handle::within`], but time for which the process is stopped does not count.
    pub async fn within_running_time<T>(
        &self,
        limit: Duration,
        future: impl Future<Output = T>,
    ) -> Option<T> {
        let (mut future, mut countdown) = (pin!(future), Countdown::new(limit));
        loop {
            let left = limit.saturating_sub(countdown.poll(Instant::now()));
            let step = left.min(countdown.poll_interval());
            let outcome = self.within(step, &mut future).await;
            if outcome.is_some() || left.is_zero() {
                return outcome;
            }
        }
    }

    /// Pauses before retry number `retry`, longer each time as NCCL does. Returns false at once if
    /// the deadline would pass, so that the caller still has the real cause to report.
    pub async fn back_off(&self, retry: u32, step_ms: u32, deadline: Instant) -> bool {
        let pause = Duration::from_millis(u64::from(retry) * u64::from(step_ms));
        let in_time = pause < deadline.saturating_duration_since(Instant::now());
        if in_time {
            self.sleep(pause).await;
        }
        in_time
    }
}
