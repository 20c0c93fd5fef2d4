//! Threads for calls that may block, such as those into an adapter's firmware or a GPU driver.
//!
//! Each device has a queue and threads of its own, so calls that hang on one device never hold up
//! calls for another. No job ever runs on the events thread, which decides on failover.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use event_listener::Event;
use futures_channel::oneshot;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Countdown, Handle, catch_panic, until};
use crate::error::{Error, Kind, Result};
use crate::sys::process;
use crate::sys::thread::ThreadId;

/// The most threads that one device's queue gets.
const MAX_THREADS: usize = 128;
/// A long queue gets up to this many threads, even if no call blocks.
const BUSY_THREADS: usize = 3;
const JOBS_PER_THREAD: usize = 8;
/// If jobs wait, no call ends for this long, and every thread sleeps, the threads double.
const BLOCKED_TIME: Duration = Duration::from_millis(10);
/// After this long the threads double even if they run, since a driver may spin while it waits.
const SPINNING_TIME: Duration = Duration::from_millis(500);
/// A thread that was not needed for this long exits.
const IDLE_TIME: Duration = Duration::from_secs(2);
/// Shutdown abandons the calls that are left once none has ended for this long.
pub const SHUTDOWN_LIMIT: Duration = Duration::from_secs(5);
/// The queue of the calls that belong to no device.
const NO_DEVICE: &str = "";
const DOING: &str = "making a blocking call";

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Offload {
    /// The queues by device name. `None` after shutdown.
    queues: Mutex<Option<HashMap<String, Arc<Queue>>>>,
    /// Has one permanent thread, for the jobs of a device for which no thread can be started.
    /// Failing those jobs would end links that can work.
    reserve: Arc<Queue>,
    has_warned: AtomicBool,
    submitted: Event,
}

#[derive(Default)]
struct Queue {
    state: Mutex<State>,
    has_job: Condvar,
    thread_exited: Condvar,
    is_reserve: bool,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// When a job last ended or began to wait with none ahead, or threads were added.
    last_progress: Option<Instant>,
    handles: Vec<JoinHandle<()>>,
    /// The threads that have been started and have not exited.
    threads: usize,
    /// The threads that wait for a job.
    idle: usize,
    /// The threads that have had a core at least once.
    scheduled: Vec<ThreadId>,
    is_closed: bool,
}

impl Handle {
    /// Runs a blocking call that belongs to no device. See [`Handle::offload_on`].
    pub fn offload<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        call: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        self.offload_on(NO_DEVICE, call)
    }

    /// Queues a blocking call at once on the threads of `device`. If the future is dropped before
    /// the call has begun, those threads drop the call instead. A panic becomes an error.
    pub fn offload_on<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        device: &str,
        call: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let (reply, outcome) = oneshot::channel();
        let job = move || {
            if !reply.is_canceled() {
                let _ = reply.send(catch_panic(DOING, call));
            }
        };
        self.reactor.offload.submit(device, Box::new(job));
        async { outcome.await.map_err(|_| Error::panicked(DOING))? }
    }

    /// Like [`Handle::offload_on`], but gives up after `limit`, not counting time for which the
    /// process is stopped. The call may then still be running. The error is of the kind
    /// `Os(TimedOut)`, and reads "cannot `action` on `device`".
    pub fn offload_within<T: Send + 'static, F: FnOnce() -> T + Send + 'static>(
        &self,
        device: &str,
        limit: Duration,
        action: &'static str,
        call: F,
    ) -> impl Future<Output = Result<T>> + use<T, F> {
        let outcome = self.offload_on(device, call);
        let (runtime, device) = (self.clone(), device.to_owned());
        async move {
            let outcome = runtime.within_running_time(limit, outcome).await;
            outcome.unwrap_or_else(|| {
                let error = Error::local(format!(
                    "cannot {action} on {device}: its driver has not answered for {limit:?}; look \
                     for its errors in dmesg"
                ));
                Err(error.of_kind(Kind::Os(std::io::ErrorKind::TimedOut)))
            })
        }
    }

    /// Runs a blocking call that belongs to no device, and that nobody waits for.
    pub fn offload_and_forget(&self, call: impl FnOnce() + Send + 'static) {
        self.reactor.offload.submit(NO_DEVICE, Box::new(call));
    }

    /// Drops a value whose destructor calls the driver of `device`, on that device's threads.
    pub fn drop_on(&self, device: &str, value: impl Send + 'static) {
        let job = Box::new(move || drop(value));
        self.reactor.offload.submit(device, job);
    }

    /// Adds threads to the queues that are stuck. It sleeps while no job waits.
    pub(super) async fn supervise_offload(self) {
        let offload = &self.reactor.offload;
        loop {
            let has_jobs = |queue: &Arc<Queue>| !queue.state.lock().jobs.is_empty();
            let any_waits = || offload.queues().iter().any(has_jobs).then_some(());
            until(&offload.submitted, any_waits).await;
            self.sleep(BLOCKED_TIME).await;
            offload.queues().iter().for_each(Queue::grow_if_stuck);
        }
    }
}

impl Offload {
    pub fn start() -> Result<Self> {
        let reserve = Arc::new(Queue {
            is_reserve: true,
            ..Queue::default()
        });
        reserve.add_thread(&mut reserve.state.lock())?;
        Ok(Self {
            queues: Mutex::new(Some(HashMap::new())),
            reserve,
            has_warned: AtomicBool::new(false),
            submitted: Event::new(),
        })
    }

    /// Finishes the queued jobs and joins the threads, except those whose calls hang.
    pub fn shut_down(&self) {
        let queues = self.queues.lock().take().unwrap_or_default();
        let mut countdown = Countdown::new(SHUTDOWN_LIMIT);
        let reserve = (String::new(), self.reserve.clone());
        for (device, queue) in queues.into_iter().chain([reserve]) {
            if !queue.join(&mut countdown) {
                let owner = if device.is_empty() {
                    "a device"
                } else {
                    &device
                };
                log::warn!("a call into the driver of {owner} hangs, so its thread is left behind");
            }
        }
    }

    fn queues(&self) -> Vec<Arc<Queue>> {
        let queues = self.queues.lock();
        queues.iter().flat_map(HashMap::values).cloned().collect()
    }

    fn submit(&self, device: &str, job: Job) {
        let mut guard = self.queues.lock();
        let Some(queues) = &mut *guard else {
            // The tasks are gone, so the caller is not the events thread.
            drop(guard);
            let _ = catch_panic(DOING, job);
            return;
        };
        let queue = queues.entry(device.to_owned()).or_default();
        let mut state = queue.state.lock();
        let is_long = state.jobs.len() > JOBS_PER_THREAD * state.threads;
        let mut added = Ok(());
        if state.threads == 0 || (is_long && state.threads < BUSY_THREADS) {
            added = queue.add_thread(&mut state);
        }
        match added {
            Err(error) if state.threads == 0 => {
                if !self.has_warned.swap(true, Relaxed) {
                    log::warn!(
                        "set-up has no thread of its own, so a slow call delays the handling of faults: {error}"
                    );
                }
                self.reserve.push(&mut self.reserve.state.lock(), job);
            }
            _ => queue.push(&mut state, job),
        }
        self.submitted.notify(1);
    }
}

impl Drop for Offload {
    fn drop(&mut self) {
        if self.queues.get_mut().is_some() {
            self.shut_down();
        }
    }
}

impl Queue {
    fn push(&self, state: &mut State, job: Job) {
        if state.jobs.is_empty() {
            state.last_progress = Some(Instant::now());
        }
        state.jobs.push_back(job);
        self.has_job.notify_one();
    }

    fn grow_if_stuck(self: &Arc<Self>) {
        let mut state = self.state.lock();
        let waited = state
            .last_progress
            .map_or(Duration::ZERO, |at| at.elapsed());
        let wanted = state.jobs.len().min(state.threads);
        let allowed = wanted.min(MAX_THREADS - state.threads);
        if allowed == 0 || waited < BLOCKED_TIME {
            return;
        }
        // On a busy machine the threads may be waiting for a core, and more would not help.
        let all_sleep = state.scheduled.len() == state.threads
            && !state.scheduled.iter().any(|thread| thread.is_runnable());
        if all_sleep || waited >= SPINNING_TIME {
            state.last_progress = Some(Instant::now());
            // If no thread can be started, the jobs wait for the threads that there are.
            let _ = (0..allowed).try_for_each(|_| self.add_thread(&mut state));
        }
    }

    fn add_thread(self: &Arc<Self>, state: &mut State) -> Result<()> {
        for exited in state.handles.extract_if(.., |handle| handle.is_finished()) {
            let _ = exited.join();
        }
        let role = if self.is_reserve { "reserve" } else { "setup" };
        let queue = self.clone();
        let handle = process::spawn(format!("braid-{role}"), move || queue.work())?;
        state.handles.push(handle);
        state.threads += 1;
        Ok(())
    }

    fn work(&self) {
        let (mut state, id) = (self.state.lock(), ThreadId::current());
        state.scheduled.push(id);
        let mut last_needed = Instant::now();
        loop {
            if let Some(job) = state.jobs.pop_front() {
                // Idle threads are woken in turn, so a trickle of jobs would otherwise keep all.
                let is_needed = state.idle <= state.jobs.len();
                let job = std::panic::AssertUnwindSafe(job);
                let _ = MutexGuard::unlocked(&mut state, || std::panic::catch_unwind(job));
                state.last_progress = Some(Instant::now());
                if is_needed {
                    last_needed = Instant::now();
                }
            } else if state.is_closed {
                break;
            } else if self.is_reserve {
                self.has_job.wait(&mut state);
            } else if last_needed.elapsed() < IDLE_TIME {
                state.idle += 1;
                self.has_job.wait_until(&mut state, last_needed + IDLE_TIME);
                state.idle -= 1;
            } else {
                break;
            }
        }
        state.threads -= 1;
        state.scheduled.retain(|other| *other != id);
        self.thread_exited.notify_one();
    }

    /// Returns false if a call hangs. `countdown` restarts whenever a call ends.
    fn join(&self, countdown: &mut Countdown) -> bool {
        let mut state = self.state.lock();
        state.is_closed = true;
        self.has_job.notify_all();
        while state.threads > 0 {
            let before = state.last_progress;
            let step = countdown.poll_interval();
            let timed_out = self.thread_exited.wait_for(&mut state, step).timed_out();
            let is_stuck = timed_out && state.last_progress == before;
            if countdown.has_expired_while(is_stuck, Instant::now()) {
                return false;
            }
        }
        for handle in state.handles.drain(..) {
            let _ = handle.join();
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use parking_lot::RwLock;

    use super::*;
    use crate::runtime::Runtime;

    const PATIENCE: Duration = Duration::from_secs(30);

    #[test]
    fn a_trickle_of_calls_keeps_no_spare_thread() {
        let runtime = Runtime::start().unwrap();
        let handle = runtime.handle();
        block_on(handle.offload(|| ())).unwrap();
        let queue = handle.reactor.offload.queues().remove(0);
        for _ in 0..8 {
            queue.add_thread(&mut queue.state.lock()).unwrap();
        }
        let deadline = Instant::now() + PATIENCE;
        while queue.state.lock().threads > 1 {
            assert!(Instant::now() < deadline, "the spare threads stay");
            block_on(handle.offload(|| ())).unwrap();
            std::thread::sleep(IDLE_TIME / 100);
        }
    }

    #[test]
    fn hung_calls_hold_up_neither_other_devices_nor_shutdown() {
        static FIRMWARE: RwLock<()> = RwLock::new(());
        let _hang = FIRMWARE.write();
        let runtime = Runtime::start().unwrap();
        let handle = runtime.handle();
        let call = || drop(FIRMWARE.read());
        let _first = handle.offload_on("mlx5_0", call);
        block_on(handle.offload_within("mlx5_0", PATIENCE, "pass", || ())).unwrap();

        let hung = (0..2 * MAX_THREADS).map(|_| handle.offload_on("mlx5_0", call));
        let _hung: Vec<_> = hung.collect();
        let limit = Duration::from_millis(300);
        let error = block_on(handle.offload_within("mlx5_0", limit, "query", call)).unwrap_err();
        assert!(error.to_string().starts_with("cannot query on mlx5_0"));
        block_on(handle.offload_within("mlx5_1", PATIENCE, "query", || ())).unwrap();
        drop(runtime);
    }

    #[test]
    fn a_panic_in_a_call_or_a_task_becomes_an_error() {
        let runtime = Runtime::start().unwrap();
        let handle = runtime.handle().clone();
        let called = block_on(handle.offload(|| panic!("on purpose")));
        assert_eq!(called.unwrap_err().kind(), Kind::Panic);

        let mut race = handle.race([async { panic!("on purpose") }]);
        let racing = async move { Ok::<Option<()>, _>(race.next().await) };
        let raced = block_on(handle.spawn_guarded("racing", racing, Err));
        assert_eq!(raced.unwrap_err().kind(), Kind::Panic);
    }
}
