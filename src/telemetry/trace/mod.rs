//! The trace that `BRAID_TRACE` asks for. Data calls put steps in a queue, with no lock and no
//! allocation, and a thread of its own writes them out.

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
/// The file is at most so far behind.
const WRITE_INTERVAL: Duration = Duration::from_millis(200);

/// It outlasts an engine, so that the limit holds for the process.
static FILE: PerProcess<Mutex<Option<TraceFile>>> = PerProcess::new();

/// Dropping it writes what is left, and joins the thread.
pub struct Tracer {
    queues: Arc<Queues>,
    thread: Option<JoinHandle<()>>,
}

/// Makes tracks. Without a tracer they record nothing.
#[derive(Clone, Default)]
pub struct Recorder(Option<(Arc<Queues>, Thread)>);

/// One link's part of the trace. It is used under that link's lock.
#[derive(Clone, Default)]
pub struct Track(Option<(Arc<Queues>, Thread, Arc<Subject>)>);

#[derive(Clone, Copy)]
pub enum Step {
    Posted(RequestId, u64),
    Done(RequestId, u64),
    Chunk {
        path: u16,
        rail: u8,
        transport: Transport,
        /// On its path, from 1.
        number: u64,
        bytes: u32,
    },
    /// That path has delivered so many chunks in all.
    Confirmed(u16, u64),
    PathsLeft,
    Closed,
    /// So many steps found the queue full.
    Lost(u64),
}

struct Queues {
    steps: ConcurrentQueue<(Instant, Arc<Subject>, Step)>,
    /// Apart from the steps, which would crowd them out.
    milestones: ConcurrentQueue<(Arc<Subject>, Milestone)>,
    is_ending: AtomicBool,
}

struct Subject {
    lost: AtomicU64,
    spans: Mutex<Spans>,
}

impl Tracer {
    pub fn start(settings: &Settings, process: &Process) -> Result<Option<Self>> {
        let Some(directory) = &settings.trace_dir else {
            return Ok(None);
        };
        let mut file = FILE.get().lock();
        if file.as_ref().is_none_or(|file| !file.lies_in(directory)) {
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
            (queues, writer, Arc::new(Subject { lost, spans }))
        }))
    }
}

impl Track {
    #[inline]
    pub fn is_on(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub fn record(&self, step: impl FnOnce() -> Step) {
        if self.is_on() {
            self.push(step());
        }
    }

    /// Something rare, which has lasted from `since` until now.
    pub fn mark(&self, name: &'static str, since: Instant, detail: &str) {
        if let Some((queues, _, subject)) = &self.0 {
            let milestone = Milestone::new(name, since..Instant::now(), detail);
            let _ = queues.milestones.force_push((subject.clone(), milestone));
        }
    }

    #[cold]
    #[inline(never)]
    fn push(&self, step: Step) {
        let Some((queues, writer, subject)) = &self.0 else {
            return;
        };
        let (now, lost) = (Instant::now(), subject.lost.load(Relaxed));
        let push = |step| queues.steps.push((now, subject.clone(), step)).is_ok();
        let lost = match lost == 0 || push(Step::Lost(lost)) {
            true => u64::from(!push(step)),
            false => lost + 1,
        };
        subject.lost.store(lost, Relaxed);
        if queues.steps.len() >= QUEUED_STEPS / 8 {
            writer.unpark();
        }
    }
}

impl Queues {
    fn write_out(&self) {
        let mut file = FILE.get().lock();
        let Some(file) = file.as_mut() else { return };
        for (subject, milestone) in self.milestones.try_iter().take(QUEUED_MILESTONES) {
            subject.spans.lock().write_milestone(&milestone, file);
        }
        for (time, subject, step) in self.steps.try_iter().take(QUEUED_STEPS) {
            subject.spans.lock().write_step(time, step, file);
        }
        file.flush();
    }
}
