//! One connection between two domains, as the application's threads see it.

use std::ops::Deref;
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use event_listener::Event;
use parking_lot::{FairMutex, Mutex, MutexGuard};

use super::progress::{Activity, Progress, ProgressWaker};
use super::requester::WorkRequest;
use super::rx::Rx;
use super::session_io::SessionIo;
use super::submission::{OpError, SubmissionQueue, Watermark};
use super::wait::Timeout;
use super::window::Window;
use crate::error::{Error, Kind, Result};
use crate::protocol::rma::{Purpose, Rank, Transport};
use crate::runtime::until;
use crate::sys::fork::{Origin, PerProcess};
use crate::sys::thread::spare_cores;

/// A waiting thread spins first, because a wake-up takes up to 100 us, a sixth of the time that
/// 128 MiB take within a GPU. With no core to spare, a long spin would slow the progress thread.
static SPIN_TIME: LazyLock<Duration> = LazyLock::new(|| match spare_cores() {
    0 => Duration::from_micros(100),
    _ => Duration::from_millis(2),
});
/// A wait gets a [`Waiter`] only after this long, because most waits are over sooner.
const BRIEF_WAIT: Duration = Duration::from_millis(100);
/// A session reports its end after this long even if a driver has not let its links close.
const CLOSE_LIMIT: Duration = Duration::from_secs(5);

/// Names a session within one domain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SessionId {
    pub peer: Rank,
    pub purpose: Purpose,
}

impl SessionId {
    /// Stands for the rank that made the unique id, whose number a joining rank does not know.
    pub const ROOT: Rank = Rank::MAX;
}

pub struct Session {
    pub id: SessionId,
    /// The one transport that the session may use, if the application has restricted it.
    pub only: Option<Transport>,
    queue: Mutex<SubmissionQueue>,
    /// This is `None` once the session begins to close. Under this lock only a signal or an add to
    /// GPU memory waits for a driver. The lock is fair because the progress thread takes it again at once.
    io: FairMutex<Option<SessionIo>>,
    /// Notified when the queue has news, and when the session is established or has ended.
    pub(super) changed: Event,
    waker: Arc<ProgressWaker>,
    origin: Origin,
}

/// While a waiter exists, the session fails if the peer's host vanishes, even with nothing in flight.
pub struct Waiter<S: Deref<Target = Session>>(pub(super) S);

impl Session {
    pub(super) fn start(id: SessionId, only: Option<Transport>, io: SessionIo) -> Arc<Self> {
        let session = Arc::new_cyclic(|session: &Weak<Self>| Self {
            id,
            only,
            queue: Mutex::default(),
            waker: io.context.run_queue.waker(session.clone()),
            io: FairMutex::new(Some(io)),
            changed: Event::new(),
            origin: Origin::here(),
        });
        session.wake();
        session
    }

    /// Queues the requests with no others between them. It never waits, even for set-up.
    pub fn submit(&self, requests: impl IntoIterator<Item = WorkRequest>) -> Result<Watermark> {
        let mut queue = self.queue();
        let watermark = match &queue.failure {
            Some(error) => return Err(error.clone()),
            None => queue.submit(requests),
        };
        drop(queue);
        self.waker.schedule();
        Ok(watermark)
    }

    pub fn submitted(&self) -> Watermark {
        Watermark(self.queue().submitted)
    }

    pub fn finished(&self) -> Watermark {
        Watermark(self.queue().done)
    }

    pub fn unfinished(&self) -> u64 {
        let queue = self.queue();
        queue.submitted - queue.done
    }

    /// Returns `None` while commands below the watermark are in flight. A NAK is reported again
    /// until [`Session::clear_error`] clears it.
    pub fn outcome(&self, watermark: Watermark) -> Option<std::result::Result<(), OpError>> {
        self.queue().outcome(watermark)
    }

    /// Clears the NAKs below the watermark, once the application has been told of them.
    pub fn clear_error(&self, watermark: Watermark) {
        self.queue().clear_error(watermark);
        self.waker.schedule();
    }

    /// Returns the oldest NAK that has not been cleared, or else the error that ended the session.
    pub fn first_error(&self) -> Option<OpError> {
        self.queue().first_error()
    }

    /// Returns the latest NAK at or above the watermark, even if that NAK has been cleared.
    pub fn nak_since(&self, watermark: Watermark) -> Option<OpError> {
        let (sequence, nak) = self.queue().latest_nak.clone()?;
        (sequence >= watermark.0).then_some(nak)
    }

    /// Returns the error that ended the session.
    pub fn failure(&self) -> Option<Error> {
        self.queue().failure.clone()
    }

    /// Returns `None` during set-up, during a migration, and after the end.
    pub fn transport(&self) -> Option<Transport> {
        self.origin.refuse_inherited().ok()?;
        let link = self.io.lock().as_ref()?.send_link()?.clone();
        link.transport()
    }

    /// Waits until both links are up, and returns the transport that the session began on.
    pub async fn established(&self) -> Result<Transport> {
        until(&self.changed, || {
            let queue = self.queue();
            (queue.transport.map(Ok)).or_else(|| queue.failure.clone().map(Err))
        })
        .await
    }

    pub async fn ended(&self) {
        let _waiter = Waiter::new(self);
        until(&self.changed, || self.failure()).await;
    }

    /// Blocks until `check` returns a value, or returns `None` when the time is up. `check` runs
    /// again whenever the peer has added to our memory, and when the session ends.
    pub fn wait<T>(
        &self,
        timeout: &mut Timeout,
        mut check: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let (began, mut waiter) = (Instant::now(), None);
        timeout.wait(&self.changed, *SPIN_TIME, || {
            if waiter.is_none() && began.elapsed() >= BRIEF_WAIT {
                waiter = Some(Waiter::new(self));
            }
            check()
        })
    }

    /// Waits for the watermark's [outcome](Self::outcome). Returns `None` if the time is up.
    pub fn await_outcome(
        &self,
        watermark: Watermark,
        timeout: &mut Timeout,
    ) -> Option<std::result::Result<(), OpError>> {
        self.wait(timeout, || {
            let mut queue = self.queue();
            let outcome = queue.outcome(watermark);
            if outcome.is_none() {
                queue.notify_at(watermark);
            }
            outcome
        })
    }

    /// Waits until the commands below the watermark will reach the peer even if this process exits
    /// at once. Returns `None` if the time is up.
    pub fn await_sent(&self, watermark: Watermark, timeout: &mut Timeout) -> Option<Result<()>> {
        self.wait(timeout, || {
            let mut queue = self.queue();
            let outcome = queue.send_outcome(watermark);
            queue.should_notify |= outcome.is_none();
            outcome
        })
    }

    /// Closes each session once it has nothing in flight, or else when the time is up.
    pub fn close_all(sessions: &[Arc<Self>], timeout: &mut Timeout) {
        for session in sessions {
            let is_settled = |io: &SessionIo| io.is_settled() && session.unfinished() == 0;
            timeout.poll_until(|| session.io.lock().iter().all(is_settled));
            session.begin_close(None);
        }
        sessions.iter().for_each(|session| session.await_end());
    }

    /// Begins to end the session, and does not wait. The links are closed once
    /// [`Session::failure`] returns an error, unless their driver hangs.
    pub fn abort(self: &Arc<Self>, cause: Error) {
        // In a forked child the links belong to the parent.
        if !self.origin.is_inherited() {
            self.begin_close(Some(cause));
        }
    }

    /// Blocks until a session that is closing has ended. The progress thread must not call this.
    pub fn await_end(&self) {
        self.wait(&mut Timeout::new(2 * CLOSE_LIMIT), || self.failure());
    }

    /// Gives the link back, with the reason, if the session has ended or has such a link already.
    pub(super) fn attach(&self, rx: Box<Rx>) -> std::result::Result<(), (Box<Rx>, Error)> {
        rx.link.wake_with(self.waker.clone().into());
        self.waker.schedule();
        let cause = match &mut *self.io.lock() {
            Some(io) if io.rx.is_none() => {
                io.rx = Some(rx);
                return Ok(());
            }
            Some(_) => Error::usage(format!(
                "two processes claim to be rank {}; give each its own",
                self.id.peer
            )),
            None => self.failure().unwrap_or_else(Error::peer_gone),
        };
        Err((rx, cause))
    }

    /// Deregisters the window from the session's links, or ends the session if an operation still
    /// uses the window. [`Window::release_mrs`] covers the links of a session that is closing.
    pub(super) fn release(self: &Arc<Self>, window: &Arc<Window>, may_be_in_use: bool) {
        let mut guard = self.io.lock();
        let Some(io) = &mut *guard else {
            return;
        };
        let is_queued = || self.queue().requests.iter().any(|it| it.holds(window));
        if may_be_in_use && (io.holds(window) || is_queued()) {
            drop(guard);
            self.abort(Error::deregistered_in_flight());
            self.await_end();
        } else {
            let regions = io.remove_regions(window);
            drop(guard);
            drop(regions);
        }
    }

    /// A forked child lacks the thread that may hold the real queue's lock, so it gets a failed queue.
    pub(super) fn queue(&self) -> MutexGuard<'_, SubmissionQueue> {
        static IN_A_CHILD: PerProcess<Mutex<SubmissionQueue>> = PerProcess::new();
        let Err(cause) = self.origin.refuse_inherited() else {
            return self.queue.lock();
        };
        let mut queue = IN_A_CHILD.get().lock();
        queue.submitted = 1;
        queue.failure = Some(cause);
        queue
    }

    fn wake(&self) {
        if !self.origin.is_inherited() {
            self.waker.schedule();
        }
    }

    /// Closes the links on a blocking thread. The end is reported only afterwards, because a caller
    /// that learns of it may reuse its buffers.
    fn begin_close(self: &Arc<Self>, cause: Option<Error>) {
        let Some(io) = self.io.lock().take() else {
            return;
        };
        let failure = match (&cause, self.id.peer) {
            (None, _) => Error::usage("the connection has been closed"),
            (Some(cause), SessionId::ROOT) => {
                cause.context("with the rank that made the unique id")
            }
            (Some(cause), peer) => cause.context(format_args!("with rank {peer}")),
        };
        if cause.as_ref().is_some_and(|it| it.kind() != Kind::PeerGone) {
            crate::telemetry::note_error(&failure);
        }
        let (session, context) = (self.clone(), io.context.clone());
        let (runtime, device) = (&context.runtime, &context.endpoint.device().name);
        let close_rx = io.rx.as_ref().map(|rx| rx.mrs.closing(cause.clone()));
        let close = move || io.close(cause);
        let closed = runtime.offload_within(device, CLOSE_LIMIT, "close a connection", close);
        // The peer's writes must stop even while the sending link hangs in its driver.
        let closing_rx = close_rx.map(|close| runtime.offload_on(device, close));
        let report = async move {
            if let Err(error) = closed.await {
                log::warn!("{error}");
            }
            drop(closing_rx);
            let mut queue = session.queue();
            queue.requests.clear();
            queue.failure = Some(failure);
            session.changed.notify(usize::MAX);
        };
        runtime.spawn(report).detach();
    }

    fn poll_io(&self) -> Result<Activity> {
        let mut guard = self.io.lock();
        let Some(io) = &mut *guard else {
            return Ok(Activity::Idle);
        };
        if let Some(transport) = io.take_established() {
            self.queue().transport = Some(transport);
            self.changed.notify(usize::MAX);
        }
        let is_awaited = self.queue().waiters > 0;
        io.set_awaited(is_awaited);
        let activity = io.poll(&self.queue)?;
        if activity == Activity::Progressed && self.queue().take_notify() {
            self.changed.notify(usize::MAX);
        }
        Ok(activity)
    }
}

impl Progress for Session {
    fn doing(&self) -> &'static str {
        "serving a one-sided connection"
    }

    fn poll(self: Arc<Self>) -> Activity {
        self.poll_io().unwrap_or_else(|cause| {
            self.abort(cause);
            Activity::Progressed
        })
    }

    fn on_panic(self: Arc<Self>, error: Error) {
        self.abort(error);
    }
}

impl<S: Deref<Target = Session>> Waiter<S> {
    pub fn new(session: S) -> Self {
        session.queue().waiters += 1;
        session.wake();
        Self(session)
    }
}

impl<S: Deref<Target = Session>> Drop for Waiter<S> {
    fn drop(&mut self) {
        let mut queue = self.0.queue();
        // A forked child gets another queue than the one that counted this waiter.
        queue.waiters = queue.waiters.saturating_sub(1);
        drop(queue);
        self.0.wake();
    }
}
