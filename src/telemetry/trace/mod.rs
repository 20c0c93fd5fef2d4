//! The trace that `BRAID_TRACE` asks for. Data calls queue steps, with no lock and no allocation,
//! and the `braid-trace` thread writes them out.

mod file;
mod spans;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};

use concurrent_queue::ConcurrentQueue;
use parking_lot::Mutex;

use self::file::TraceFile;
use self::spans::{Milestone, Spans};
use super::report::{Process, Transport};
use crate::error::Result;
use crate::protocol::RequestId;
use crate::settings::Settings;
use crate::sys::fork::PerProcess;
use crate::sys::process;

const QUEUED_STEPS: usize = 1 << 16;
const QUEUED_MILESTONES: usize = 4096;
/// The file lags behind the queues by at most this long.
const WRITE_INTERVAL: Duration = Duration::from_millis(200);

/// The file outlives an engine, so that the size limit holds for the whole process.
static FILE: PerProcess<Mutex<Option<TraceFile>>> = PerProcess::new();

/// Dropping the tracer writes the remaining events and joins the thread.
pub struct Tracer {
    queues: Arc<Queues>,
    thread: Option<JoinHandle<()>>,
}

/// Makes tracks, which record nothing if tracing is off.
#[derive(Clone, Default)]
pub struct Recorder(Option<(Arc<Queues>, Thread)>);

/// One link's part of the trace. A track is used only under its link's lock.
#[derive(Clone, Default)]
pub struct Track(Option<(Arc<Queues>, Thread, Arc<TrackState>)>);

#[derive(Clone, Copy)]
pub enum Step {
    Posted(RequestId, u64),
    Done(RequestId, u64),
    Chunk {
        path: u16,
        rail: u8,
        transport: Transport,
        /// The chunk's number on its path, from 1.
        number: u64,
        bytes: u32,
    },
    /// The path has delivered this many chunks in total.
    Confirmed(u16, u64),
    PathsLeft,
    Closed,
    /// This many steps were dropped because the queue was full.
    Lost(u64),
}

struct Queues {
    steps: ConcurrentQueue<(Instant, Arc<TrackState>, Step)>,
    /// Milestones have their own queue, since the steps would crowd them out.
    milestones: ConcurrentQueue<(Arc<TrackState>, Milestone)>,
    is_ending: AtomicBool,
}

struct TrackState {
    lost: AtomicU64,
    spans: Mutex<Spans>,
}

impl Tracer {
    pub fn start(settings: &Settings, process: &Process) -> Result<Option<Self>> {
        let Some(directory) = &settings.trace_dir else {
            return Ok(None);
        };
        let mut file = FILE.get().lock();
        if file.as_ref().is_none_or(|file| !file.is_in(directory)) {
            *file = Some(TraceFile::create(directory, settings.trace_limit, process)?);
        }
        let queues = Arc::new(Queues {
            steps: ConcurrentQueue::bounded(QUEUED_STEPS),
            milestones: ConcurrentQueue::bounded(QUEUED_MILESTONES),
            is_ending: AtomicBool::new(false),
        });
        let shared = queues.clone();
        let thread = process::spawn("braid-trace".into(), move || {
            while !shared.is_ending.load(Relaxed) {
                if shared.steps.len() < QUEUED_STEPS / 8 {
                    thread::park_timeout(WRITE_INTERVAL);
                }
                shared.write_out();
            }
        })?;
        let thread = Some(thread);
        Ok(Some(Self { queues, thread }))
    }

    pub fn recorder(&self) -> Recorder {
        let thread = self.thread.as_ref().map(JoinHandle::thread);
        Recorder(thread.map(|thread| (self.queues.clone(), thread.clone())))
    }

    pub fn flush(&self) {
        self.queues.write_out();
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        self.queues.is_ending.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
        self.flush();
    }
}

impl Recorder {
    pub fn track(&self, name: impl FnOnce() -> String) -> Track {
        Track(self.0.clone().map(|(queues, writer)| {
            let (lost, spans) = (AtomicU64::new(0), Mutex::new(Spans::new(&name())));
            (queues, writer, Arc::new(TrackState { lost, spans }))
        }))
    }
}

impl Track {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    #[inline(always)]
    pub fn record(&self, step: impl FnOnce() -> Step) {
        if self.is_on() {
            self.push(step());
        }
    }

    /// Records a rare event, such as a failover, that has lasted from `since` until now.
    pub fn mark(&self, name: &'static str, since: Instant, detail: &str) {
        if let Some((queues, _, track)) = &self.0 {
            let milestone = Milestone::new(name, since..Instant::now(), detail);
            let _ = queues.milestones.force_push((track.clone(), milestone));
        }
    }

    #[cold]
    #[inline(never)]
    fn push(&self, step: Step) {
        let Some((queues, writer, track)) = &self.0 else {
            return;
        };
        let (now, lost) = (Instant::now(), track.lost.load(Relaxed));
        let push = |step| queues.steps.push((now, track.clone(), step)).is_ok();
        let lost = if lost == 0 || push(Step::Lost(lost)) {
            u64::from(!push(step))
        } else {
            lost + 1
        };
        track.lost.store(lost, Relaxed);
        if queues.steps.len() >= QUEUED_STEPS / 8 {
            writer.unpark();
        }
    }
}

impl Queues {
    fn write_out(&self) {
        let mut file = FILE.get().lock();
        let Some(file) = file.as_mut() else { return };
        for (track, milestone) in self.milestones.try_iter().take(QUEUED_MILESTONES) {
            track.spans.lock().write_milestone(&milestone, file);
        }
        for (time, track, step) in self.steps.try_iter().take(QUEUED_STEPS) {
            track.spans.lock().write_step(time, step, file);
        }
        file.flush();
    }
}
