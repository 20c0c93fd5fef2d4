//! The events thread of a process, which runs set-up and watches every peer, as async tasks.
//!
//! Braid has a reactor of its own, so that a forked child can close every
//! descriptor and the last `finalize` can join every thread.

mod doorbell;
mod offload;
mod panic;
mod stream;
mod timer;

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::pin::pin;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};
use std::thread::JoinHandle;
use std::time::Duration;

use async_executor::Executor;
pub use async_executor::Task;
pub use braid_proto::Countdown;
pub use doorbell::{Doorbell, DoorbellListener};
use event_listener::Event;
use futures_channel::{mpsc, oneshot};
use futures_lite::{FutureExt, StreamExt};
pub use offload::SHUTDOWN_LIMIT;
use panic::fail_point;
pub use panic::{catch_panic, catch_panic_async, log_panic};
use parking_lot::Mutex;
pub use stream::Stream;

use crate::error::{Error, Result};
use crate::sys::epoll::{self, Epoll};
use crate::sys::process;

thread_local! {
    static IS_EVENTS_THREAD: Cell<bool> = const { Cell::new(false) };
}

/// Dropping the runtime cancels every task and joins the threads, except any whose call hangs.
pub struct Runtime {
    handle: Handle,
    running: Option<(oneshot::Sender<()>, JoinHandle<()>)>,
}

#[derive(Clone)]
pub struct Handle {
    reactor: Arc<Reactor>,
    // This is weak, because tasks hold handles and the executor holds the tasks.
    executor: Weak<Executor<'static>>,
}

struct Reactor {
    epoll: Epoll,
    woken: AtomicBool,
    next_token: AtomicU64,
    watchers: Mutex<HashMap<u64, mpsc::Sender<()>>>,
    timers: timer::Timers,
    offload: offload::Offload,
}

/// Watches a descriptor, and must be dropped before the descriptor is closed.
pub struct Watch {
    reactor: Arc<Reactor>,
    fd: RawFd,
    token: u64,
}

/// The edge-triggered events of a watched descriptor.
pub struct Edges(mpsc::Receiver<()>);

pub struct Race<T> {
    _tasks: Vec<Task<()>>,
    outcomes: mpsc::UnboundedReceiver<std::thread::Result<T>>,
}

impl Runtime {
    pub fn start() -> Result<Self> {
        // The first call reads the environment, which the host may change later.
        fail_point("starting");
        let reactor = Arc::new(Reactor {
            epoll: Epoll::new().map_err(|cause| Error::os("create an epoll instance", cause))?,
            woken: AtomicBool::new(true),
            next_token: AtomicU64::new(0),
            watchers: Mutex::default(),
            timers: Default::default(),
            offload: offload::Offload::start()?,
        });
        let executor = Arc::new(Executor::new());
        let handle = Handle {
            reactor: reactor.clone(),
            executor: Arc::downgrade(&executor),
        };
        let (stop, stopped) = oneshot::channel();
        let thread = process::spawn("braid-events".into(), move || {
            reactor.drive(executor.run(stopped));
            drop(executor);
        })?;
        let supervise = handle.clone().supervise_offload();
        (handle.spawn_guarded("adding threads", supervise, log_panic)).detach();
        Ok(Self {
            handle,
            running: Some((stop, thread)),
        })
    }

    pub fn handle(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        if let Some((stop, thread)) = self.running.take() {
            drop(stop);
            let _ = thread.join();
            self.handle.reactor.offload.shut_down();
        }
    }
}

impl Handle {
    /// Starts a task. If it panics, its future is dropped, and `on_panic` must fail whatever the
    /// task served. The error says that Braid was `doing` that. For a future that returns a
    /// `Result` to a waiter, `Err` is the handler.
    ///
    /// Dropping the task cancels it, unless it is detached.
    pub fn spawn_guarded<T: Send + 'static>(
        &self,
        doing: &'static str,
        future: impl Future<Output = T> + Send + 'static,
        on_panic: impl FnOnce(Error) -> T + Send + 'static,
    ) -> Task<T> {
        // Each `async` layer would otherwise hold a copy of the future's state.
        let future = Box::pin(future);
        self.spawn(async move {
            let outcome = catch_panic_async(doing, future).await;
            outcome.unwrap_or_else(on_panic)
        })
    }

    /// A panic in the future reaches only a task that awaits this one, so prefer
    /// [`Handle::spawn_guarded`].
    pub fn spawn<T: Send + 'static>(
        &self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> Task<T> {
        let executor = self.executor.upgrade();
        executor
            .expect("only the runtime's owner and its tasks spawn")
            .spawn(future)
    }

    /// Runs the futures side by side, until the result is dropped. A panic in one of them
    /// continues in the caller of [`Race::next`].
    pub fn race<T: Send + 'static>(
        &self,
        futures: impl IntoIterator<Item = impl Future<Output = T> + Send + 'static>,
    ) -> Race<T> {
        let (finish, outcomes) = mpsc::unbounded();
        let start = |future| {
            let finish = finish.clone();
            let outcome = FutureExt::catch_unwind(AssertUnwindSafe(future));
            self.spawn(async move { _ = finish.unbounded_send(outcome.await) })
        };
        let _tasks = futures.into_iter().map(start).collect();
        Race { _tasks, outcomes }
    }

    pub fn watch(&self, fd: RawFd, interest: u32) -> io::Result<(Watch, Edges)> {
        let reactor = self.reactor.clone();
        let token = reactor.next_token.fetch_add(1, Ordering::Relaxed);
        let (notify, edges) = mpsc::channel(0);
        reactor.watchers.lock().insert(token, notify);
        let watch = Watch { reactor, fd, token };
        watch.reactor.epoll.add(fd, interest | epoll::EDGE, token)?;
        Ok((watch, Edges(edges)))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.reactor.epoll.remove(self.fd);
        self.reactor.watchers.lock().remove(&self.token);
    }
}

impl Edges {
    /// Waits for the next edge. Returns false once the watch is gone.
    pub async fn next(&mut self) -> bool {
        self.0.next().await.is_some()
    }
}

impl<T> Race<T> {
    /// The next outcome, or `None` when all have come.
    pub async fn next(&mut self) -> Option<T> {
        let outcome = self.outcomes.next().await?;
        Some(outcome.unwrap_or_else(|payload| resume_unwind(payload)))
    }
}

/// Waits until `look` finds something. `look` runs again whenever the event is notified.
pub async fn until<T>(event: &Event, mut look: impl FnMut() -> Option<T>) -> T {
    loop {
        let notified = event.listen();
        if let Some(found) = look() {
            return found;
        }
        notified.await;
    }
}

impl Reactor {
    fn drive(self: &Arc<Self>, future: impl Future) {
        IS_EVENTS_THREAD.set(true);
        let waker = Waker::from(self.clone());
        let (mut future, mut context) = (pin!(future), Context::from_waker(&waker));
        loop {
            let was_woken = self.woken.swap(false, Ordering::AcqRel);
            if was_woken && future.as_mut().poll(&mut context).is_ready() {
                return;
            }
            let next_timer = self.timers.fire_due();
            let limit = if self.woken.load(Ordering::Acquire) {
                Some(Duration::ZERO)
            } else {
                next_timer
            };
            for token in self.epoll.wait::<64>(limit) {
                if token == epoll::DOORBELL {
                    self.epoll.clear();
                } else if let Some(watcher) = self.watchers.lock().get_mut(&token) {
                    // A full channel holds an edge already.
                    let _ = watcher.try_send(());
                }
            }
        }
    }
}

impl Wake for Reactor {
    fn wake(self: Arc<Self>) {
        if !self.woken.swap(true, Ordering::AcqRel) {
            self.epoll.ring();
        }
    }
}
