//! The paths of one epoch, at either end, and the fence that ends them.

use std::fmt::Display;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, LazyLock, OnceLock, Weak};
use std::time::Duration;

use futures_channel::oneshot;
use futures_lite::{FutureExt, future};
use parking_lot::Mutex;

use super::shell::Role;
use crate::error::{Error, Kind, Result};
use crate::peer::Context;
use crate::protocol::message::Epoch;
use crate::protocol::route::Route;
use crate::runtime::{Handle, catch_panic};
use crate::transport::stream::LentPages;
use crate::transport::{Fence, FenceJob};

/// Destroying a queue pair takes a working adapter milliseconds.
const FENCE_TIME: Duration = Duration::from_secs(10);
/// A job may wait this long for a thread, behind other links' calls into a busy adapter.
const QUEUE_TIME: Duration = Duration::from_secs(30);

/// The paths of one epoch. [`PendingFences::begin`] ends them, since dropping them may block.
pub enum PathSet<R: Role> {
    Verbs(R::Rails),
    /// TCP or shared memory.
    Streams(Box<R::Streams>),
}

/// A path set that has been opened, and that the link has not moved to yet.
pub struct NextPathSet<R: Role> {
    pub path_set: UnusedPaths<R>,
    pub epoch: Epoch,
    /// One for each rail.
    pub routes: Vec<Route>,
    /// What the log line of the set-up says besides the routes.
    pub detail: String,
}

/// Paths that have never been given the caller's buffers. Nothing has to wait for their end, so a
/// drop hands what may block to the offload threads.
pub struct UnusedPaths<R: Role> {
    path_set: Option<PathSet<R>>,
    runtime: Handle,
}

/// A fence job. The first thread that forces it runs it, and any other waits for that one.
type SharedJob = LazyLock<(), Box<dyn FnOnce() + Send>>;

/// Runs its job when it is dropped, unless the job has run. An offload thread drops a call that
/// nobody awaits any more, so the job runs in that case too.
struct RunOnDrop(Arc<SharedJob>);

/// The fence jobs of one link.
#[derive(Default)]
pub struct PendingFences {
    unfinished: Mutex<Vec<Weak<SharedJob>>>,
    /// The first error of any job. The link's buffers are never known to be safe after one.
    failure: Arc<OnceLock<Error>>,
    pub lent_pages: LentPages,
}

impl<R: Role> PathSet<R> {
    pub fn streams(&self) -> Option<&R::Streams> {
        match self {
            Self::Verbs(_) => None,
            Self::Streams(streams) => Some(streams),
        }
    }

    pub fn streams_mut(&mut self) -> Option<&mut R::Streams> {
        match self {
            Self::Verbs(_) => None,
            Self::Streams(streams) => Some(streams),
        }
    }

    fn into_jobs(self) -> Vec<FenceJob> {
        match self {
            Self::Verbs(rails) => rails.into_jobs(),
            Self::Streams(streams) => streams.into_jobs(),
        }
    }
}

impl<R: Role> UnusedPaths<R> {
    pub fn new(path_set: PathSet<R>, runtime: &Handle) -> Self {
        Self {
            path_set: Some(path_set),
            runtime: runtime.clone(),
        }
    }

    pub fn into_inner(mut self) -> PathSet<R> {
        self.path_set.take().expect("taken only at the end")
    }
}

impl<R: Role> Deref for UnusedPaths<R> {
    type Target = PathSet<R>;

    fn deref(&self) -> &PathSet<R> {
        self.path_set.as_ref().expect("taken only at the end")
    }
}

impl<R: Role> DerefMut for UnusedPaths<R> {
    fn deref_mut(&mut self) -> &mut PathSet<R> {
        self.path_set.as_mut().expect("taken only at the end")
    }
}

impl<R: Role> Drop for UnusedPaths<R> {
    fn drop(&mut self) {
        // Dropping a job ends its paths as well, and warns if that fails.
        for job in self
            .path_set
            .take()
            .into_iter()
            .flat_map(PathSet::into_jobs)
        {
            self.runtime.drop_on(&job.device, job.run);
        }
    }
}

impl Drop for RunOnDrop {
    fn drop(&mut self) {
        LazyLock::force(&self.0);
    }
}

impl PendingFences {
    /// Ends at once what cannot block, and starts the other jobs on their devices' threads. The
    /// caller holds the lock that the path set was taken out under, so that a `deregMr` finds
    /// either the paths or their fence.
    ///
    /// Returns `None` if there is no job. Otherwise the future ends once every job has ended or is
    /// overdue, and the jobs go on if it is dropped. An error is of [`Kind::FenceFailed`].
    pub fn begin<R: Role>(
        &self,
        path_set: Option<PathSet<R>>,
        context: &Context,
    ) -> Option<impl Future<Output = Result<()>> + use<R>> {
        self.unfinished.lock().retain(|job| job.strong_count() > 0);
        let jobs = path_set?.into_jobs().into_iter();
        let both = |some, more| async move {
            let (some, more): (Result<()>, _) = future::zip(some, more).await;
            some.and(more)
        };
        let jobs = jobs.map(|job| self.start(job, context));
        let in_time = jobs.reduce(|some, more| both(some, more).boxed())?;
        let failure = self.failure.clone();
        Some(async move {
            let in_time = in_time.await;
            failure.get().cloned().map_or(in_time, Err)
        })
    }

    /// The future fails only if the job is overdue. The job's own error goes to `failure`.
    fn start(&self, job: FenceJob, context: &Context) -> future::Boxed<Result<()>> {
        let (failure, subject) = (self.failure.clone(), job.subject.clone());
        let run = move || match catch_panic("fencing paths", job.run) {
            Ok(Ok(())) => {}
            Ok(Err(cause)) => _ = failure.set(fence_error(&subject, cause)),
            Err(panic) => _ = failure.set(fence_error(&subject, panic)),
        };
        let shared = RunOnDrop(Arc::new(LazyLock::new(Box::new(run))));
        self.unfinished.lock().push(Arc::downgrade(&shared.0));

        // A stream's worker may be waiting for a GPU that is only busy.
        let limit = if job.device.is_empty() {
            context.peer_timeout
        } else {
            FENCE_TIME
        };
        let (runtime, (start, started)) = (context.runtime.clone(), oneshot::channel());
        let ended = runtime.offload_on(&job.device, move || {
            let _ = start.send(());
            drop(shared);
        });
        let deadline = async move {
            runtime.within_running_time(QUEUE_TIME, started).await;
            let ended = runtime.within_running_time(limit, ended).await;
            let cause = format!("the driver did not answer within {limit:?}");
            ended.unwrap_or_else(|| Err(fence_error(&job.subject, cause)))
        };
        deadline.boxed()
    }

    /// Blocks until every job has run. The caller takes its buffers back only after that.
    pub fn wait(&self) -> Result<()> {
        let jobs = self.unfinished.lock().clone();
        for job in jobs.iter().filter_map(Weak::upgrade) {
            LazyLock::force(&job);
        }
        self.lent_pages.wait();
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

fn fence_error(subject: &str, cause: impl Display) -> Error {
    let message = format!(
        "cannot fence {subject}, which may still touch the link's buffers: {cause}; see the \
         kernel's log"
    );
    Error::local(message).of_kind(Kind::FenceFailed)
}
