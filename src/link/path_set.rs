//! The paths of one epoch, at either end, and the fence that ends them.

use std::io;
use std::sync::{Arc, LazyLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::shell::Role;
use crate::error::{Error, Kind, Result};
use crate::protocol::message::Epoch;
use crate::protocol::route::Route;
use crate::runtime::Handle;
use crate::transport::{Fence, FenceJob};

/// Destroying a queue pair takes a working adapter milliseconds.
const FENCE_TIME: Duration = Duration::from_secs(10);

/// The paths of one epoch. [`PendingFences::begin`] ends them, since dropping them may block.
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
    /// For the log.
    pub detail: String,
}

/// A fence job. The first thread that forces it runs it, and any other waits for that one.
type SharedJob = LazyLock<io::Result<()>, Box<dyn FnOnce() -> io::Result<()> + Send>>;

/// Runs its job when it is dropped, at the latest. An offload thread drops a call that nobody awaits
/// any more.
struct StartedJob(Arc<SharedJob>);

/// The part of one fence that may block, each job with its device and subject. Dropping this runs
/// the jobs on the spot.
pub struct FenceJobs(Vec<(String, String, StartedJob)>);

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
}

impl FenceJobs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Starts each job on its device's threads, where it goes on if the future is dropped. After a
    /// success the paths touch no memory of the host's. An error is of [`Kind::FenceFailed`].
    pub fn offload(self, runtime: &Handle) -> impl Future<Output = Result<()>> + Send + use<> {
        let runtime = runtime.clone();
        let start = |(device, subject, job): (String, String, StartedJob)| {
            (subject, runtime.offload_on(&device, move || job.run()))
        };
        let started: Vec<_> = self.0.into_iter().map(start).collect();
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
    /// Ends at once what cannot block. The caller holds the lock that the path set was taken out
    /// under, so that a `deregMr` finds either the paths or their fence.
    pub fn begin<R: Role>(&self, path_set: Option<PathSet<R>>) -> FenceJobs {
        let jobs = match path_set {
            Some(PathSet::Verbs(rails)) => rails.into_jobs(),
            Some(PathSet::Streams(streams)) => streams.into_jobs(),
            None => Vec::new(),
        };
        let mut pending = self.0.lock();
        pending.retain(|job| job.strong_count() > 0);
        let add = |job: FenceJob| {
            let shared = Arc::new(LazyLock::new(job.run));
            pending.push(Arc::downgrade(&shared));
            (job.device, job.subject, StartedJob(shared))
        };
        FenceJobs(jobs.into_iter().map(add).collect())
    }

    /// Blocks until every job has run. The host takes memory back only after that.
    pub fn wait(&self) {
        let jobs = self.0.lock().clone();
        for job in jobs.iter().filter_map(Weak::upgrade) {
            let _ = LazyLock::force(&job);
        }
    }
}
