//! One connection between two nodes, as its callers see it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use event_listener::Event;
use parking_lot::{FairMutex, Mutex, MutexGuard};

use super::progress::{Activity, Progress, ProgressWaker, RunQueue};
use super::requester::WorkRequest;
use super::rx::Rx;
use super::session_io::SessionIo;
use super::submission::{OpError, SubmissionQueue, Watermark};
use super::timeout::Timeout;
use super::window::Window;
use crate::error::{Error, Result};
use crate::protocol::rma::{Purpose, Rank, Transport};
use crate::runtime::until;
use crate::sys::fork::{Origin, PerProcess};

const CLOSE_PAUSE: Duration = Duration::from_micros(100);

/// Names a session at one of its nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SessionId {
    pub peer: Rank,
    pub purpose: Purpose,
}

impl SessionId {
    /// What a joining rank calls the rank that made the unique id, whose number it does not know.
    pub const ROOT: Rank = Rank::MAX;
}

pub struct Session {
    pub address: SessionId,
    pub only: Option<Transport>,
    queue: Mutex<SubmissionQueue>,
    /// Empty once the session is over. The lock is fair, since the agent takes it again at once.
    io: FairMutex<Option<SessionIo>>,
    /// The queue has news, or the session has come up or ended.
    pub(super) changed: Event,
    waker: Arc<ProgressWaker>,
    origin: Origin,
}

impl Session {
    pub(super) fn start(
        address: SessionId,
        only: Option<Transport>,
        io: SessionIo,
        run_queue: &Arc<RunQueue>,
    ) -> Arc<Self> {
        let session = Arc::new_cyclic(|session: &Weak<Self>| Self {
            address,
            only,
            queue: Mutex::default(),
            io: FairMutex::new(Some(io)),
            changed: Event::new(),
            waker: run_queue.waker(session.clone()),
            origin: Origin::here(),
        });
        session.waker.schedule();
        session
    }

    /// Never waits, even for set-up. The requests stay together.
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

    /// For all that has been submitted.
    pub fn watermark(&self) -> Watermark {
        Watermark(self.queue().submitted)
    }

    /// For all that has been finished.
    pub fn finished(&self) -> Watermark {
        Watermark(self.queue().done)
    }

    pub fn unfinished(&self) -> u64 {
        let queue = self.queue();
        queue.submitted - queue.done
    }

    /// `None` while some of the watermark's commands are under way. A nak stands until it is pardoned.
    pub fn outcome(&self, watermark: Watermark) -> Option<std::result::Result<(), OpError>> {
        self.queue().outcome(watermark)
    }

    /// The caller has been told of the naks among the watermark's commands.
    pub fn clear_error(&self, watermark: Watermark) {
        self.queue().clear_error(watermark);
        self.waker.schedule();
    }

    /// A nak that has not been pardoned, or else what ended the session.
    pub fn first_error(&self) -> Option<OpError> {
        self.queue().first_error()
    }

    /// The latest command after the watermark's that failed of itself, even if that has been pardoned.
    pub fn nak_since(&self, watermark: Watermark) -> Option<OpError> {
        let latest = self.queue().latest_nak.clone();
        latest.and_then(|(sequence, nak)| (sequence >= watermark.0).then_some(nak))
    }

    pub fn failure(&self) -> Option<Error> {
        self.queue().failure.clone()
    }

    /// `None` during set-up, in a handover, and after the end.
    pub fn transport(&self) -> Option<Transport> {
        self.origin.refuse_inherited().ok()?;
        self.io.lock().as_ref()?.transport()
    }

    /// Gives the transport that it began on.
    pub async fn established(&self) -> Result<Transport> {
        until(&self.changed, || {
            let queue = self.queue();
            (queue.transport.map(Ok)).or_else(|| queue.failure.clone().map(Err))
        })
        .await
    }

    /// Ends it once nothing is under way, or else when the time is up.
    pub fn close(&self, timeout: &mut Timeout) {
        let is_settled = |it: &SessionIo| it.is_settled() && self.unfinished() == 0;
        while !self.io.lock().iter().all(is_settled) && timeout.next_sleep().is_some() {
            thread::sleep(CLOSE_PAUSE);
        }
        let mut io = self.io.lock();
        drop(io.take());
        self.record_end(Error::usage("the connection has been closed"));
    }

    /// Gives the rx back, with the reason, if it cannot be this session's.
    pub(super) fn attach(&self, rx: Rx) -> Option<(Rx, Error)> {
        rx.mrs.link.wake_with(self.waker.clone().into());
        self.waker.schedule();
        let rx = match &mut *self.io.lock() {
            Some(io) => io.attach(rx)?,
            None => rx,
        };
        let twice = || {
            let peer = self.address.peer;
            Error::usage(format!(
                "two processes claim to be rank {peer}; give each its own"
            ))
        };
        Some((rx, self.failure().unwrap_or_else(twice)))
    }

    /// Once this returns, the session does not touch the window. If it still would, it ends.
    pub(super) fn release(&self, window: &Arc<Window>, may_be_held: bool) {
        let mut io = self.io.lock();
        let is_ordered = || self.queue().requests.iter().any(|it| it.holds(window));
        match &mut *io {
            Some(it) if may_be_held && (it.holds(window) || is_ordered()) => {
                self.abort(&mut io, Error::deregistered_in_flight());
            }
            Some(it) => it.release(window),
            None => {}
        }
    }

    /// Once this returns, nothing more is read or written for it.
    pub fn fail(&self, cause: Error) {
        // In a forked child the links are the parent's.
        if !self.origin.is_inherited() {
            self.abort(&mut self.io.lock(), cause);
        }
    }

    pub(super) fn wake(&self) {
        if !self.origin.is_inherited() {
            self.waker.schedule();
        }
    }

    /// A forked child lacks the thread that may hold the real one, and gets one that has failed.
    pub(super) fn queue(&self) -> MutexGuard<'_, SubmissionQueue> {
        static IN_A_CHILD: PerProcess<Mutex<SubmissionQueue>> = PerProcess::new();
        let Err(cause) = self.origin.refuse_inherited() else {
            return self.queue.lock();
        };
        let mut queue = IN_A_CHILD.get().lock();
        (queue.submitted, queue.failure) = (1, Some(cause));
        queue
    }

    fn abort(&self, io: &mut Option<SessionIo>, cause: Error) {
        if let Some(io) = io.take() {
            io.abort(&cause);
            self.record_end(match self.address.peer {
                SessionId::ROOT => cause.context("with the rank that made the unique id"),
                peer => cause.context(format_args!("with rank {peer}")),
            });
        }
    }

    /// Only once the links are gone: a caller who learns of the end may free its memory.
    fn record_end(&self, cause: Error) {
        let mut queue = self.queue();
        queue.requests.clear();
        queue.failure.get_or_insert(cause);
        self.changed.notify(usize::MAX);
    }
}

impl Progress for Session {
    fn poll(self: Arc<Self>) -> Activity {
        let mut guard = self.io.lock();
        let Some(io) = &mut *guard else {
            return Activity::Idle;
        };
        if let Some(transport) = io.take_established() {
            self.queue().transport = Some(transport);
            self.changed.notify(usize::MAX);
        }
        let is_awaited = self.queue().waiters > 0;
        io.set_awaited(is_awaited);
        let turned = catch_unwind(AssertUnwindSafe(|| io.poll(&self.queue)));
        let panicked = |_| Err(Error::local("Braid panicked; please report this"));
        match turned.unwrap_or_else(panicked) {
            Ok(Activity::Progressed) if self.queue().take_notify() => {
                _ = self.changed.notify(usize::MAX)
            }
            Ok(activity) => return activity,
            Err(cause) => self.abort(&mut guard, cause),
        }
        Activity::Progressed
    }
}
