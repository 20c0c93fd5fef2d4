//! The paths of one epoch, at either end, and the fence that ends them.

use std::io;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::shell::{Core, Role};
use crate::error::{Error, Kind, Result};
use crate::protocol::message::{Epoch, MigrationInfo};
use crate::protocol::route::Route;
use crate::transport::{Fence, FenceJob};

/// Destroying a queue pair takes a working adapter milliseconds.
const FENCE_TIME: Duration = Duration::from_secs(10);

/// Dropping a path set fences it on the spot, which may block. The host's own calls do that, and
/// the background calls [`PathSet::fence`].
pub enum PathSet<R: Role> {
    Verbs(R::Rails),
    /// TCP or shared memory.
    Streams(Box<R::Streams>),
}

/// A path set that has been opened, and that the link has not moved to yet.
pub struct NextPathSet<R: Role> {
    pub path_set: PathSet<R>,
    pub epoch: Epoch,
    /// One for each rail.
    pub routes: Vec<Route>,
    pub how: MigrationInfo,
    /// For the log.
    pub detail: String,
}

/// A fence job. The first thread that forces it runs it, and any other waits for that one.
type SharedJob = LazyLock<io::Result<()>, Box<dyn FnOnce() -> io::Result<()> + Send>>;

/// An offload thread drops a call that nobody awaits any more. This runs the job even then, in the
/// way that [`PendingFences::wait`] can wait for.
struct StartedJob(Arc<SharedJob>);

/// The fence jobs of one link that may not have finished.
#[derive(Default)]
pub struct PendingFences(Mutex<Vec<Weak<SharedJob>>>);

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

    /// Ends the paths without blocking. After a success they touch no memory of the host's. An
    /// error is of [`Kind::FenceFailed`], and fatal to the link.
    ///
    /// The work starts with this call, and goes on if the future is dropped. Call it under the lock
    /// that the path set was taken out under, so that a `deregMr` finds either the paths or their
    /// fence.
    pub fn fence(self, core: &Core<R>) -> impl Future<Output = Result<()>> + Send + use<R> {
        let runtime = core.services.base.runtime.clone();
        let jobs = match self {
            Self::Verbs(rails) => rails.into_jobs(),
            Self::Streams(streams) => streams.into_jobs(),
        };
        let start = |job: FenceJob| {
            let started = StartedJob(core.fences.add(job.run));
            let outcome = runtime.offload_on(&job.device, move || started.run());
            (job.subject, outcome)
        };
        let started: Vec<_> = jobs.into_iter().map(start).collect();
        async move {
            for (subject, outcome) in started {
                let cause = match runtime.within_running_time(FENCE_TIME, outcome).await {
                    Some(Ok(Ok(()))) => continue,
                    Some(Ok(Err(cause))) => cause,
                    Some(Err(panic)) => panic.to_string(),
                    None => format!("the driver did not answer within {FENCE_TIME:?}"),
                };
                let message = format!(
                    "cannot fence {subject}, which may still touch the link's buffers: {cause}; \
                     see the kernel's log"
                );
                return Err(Error::local(message).of_kind(Kind::FenceFailed));
            }
            Ok(())
        }
    }
}

impl StartedJob {
    fn run(&self) -> std::result::Result<(), String> {
        let outcome = LazyLock::force(&self.0).as_ref();
        outcome.copied().map_err(ToString::to_string)
    }
}

impl Drop for StartedJob {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.run();
        }
    }
}

impl PendingFences {
    fn add(&self, run: Box<dyn FnOnce() -> io::Result<()> + Send>) -> Arc<SharedJob> {
        let (job, mut jobs) = (Arc::new(LazyLock::new(run)), self.0.lock());
        jobs.retain(|job| job.strong_count() > 0);
        jobs.push(Arc::downgrade(&job));
        job
    }

    /// Blocks until every job has run. The host takes memory back only after that.
    pub fn wait(&self) {
        let jobs = self.0.lock().clone();
        for job in jobs.iter().filter_map(Weak::upgrade) {
            let _ = LazyLock::force(&job);
        }
    }
}
