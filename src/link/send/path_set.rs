//! The sender's paths of one epoch.

use super::Sending;
use super::lazy_streams::LazyStreams;
use crate::error::Result;
use crate::protocol::link::PathStatus;
use crate::protocol::meter::FlowSample;
use crate::protocol::route::Candidate;
use crate::protocol::{RAILS, RequestId, Sender, Striping};
use crate::telemetry::report::Transport;
use crate::telemetry::trace::{Step, Track};
use crate::transport::stream::{Control, Flush};
use crate::transport::{AckProgress, Fence, FenceJob, SendPath, more_severe};

pub type PathSet = crate::link::path_set::PathSet<Sending>;

pub struct SendStreams {
    /// Each with its rail. The first is the inline stream.
    pub paths: Vec<(usize, Box<dyn SendPath>)>,
    pub control: Control,
    pub rails: Vec<Candidate>,
    pub striping: Striping,
    pub takes_eager: bool,
    pub lazy: LazyStreams,
}

/// Puts sends and their chunks in the trace. It reads the sender's counters, so it sees the fast
/// path and the slow path alike, and changes neither.
#[derive(Default)]
pub struct ChunkTrace {
    track: Track,
    paths: Vec<TracedPath>,
}

struct TracedPath {
    rail: usize,
    transport: Transport,
    /// How many of the path's chunks the trace knows to be posted, and to be confirmed.
    posted: u64,
    confirmed: u64,
}

impl PathSet {
    pub fn poll_grants(&mut self, sender: &mut Sender) -> Result<()> {
        match self {
            Self::Verbs(rails) => rails.poll_grants(sender),
            Self::Streams(streams) => streams.control.read(|frame| sender.on_frame(frame)),
        }
    }

    /// On verbs the receiver never stops granting, so it needs no request.
    pub fn request_grants(&mut self, sender: &mut Sender) -> Result<()> {
        let (Some(request), Self::Streams(streams)) = (sender.grant_request(), self) else {
            return Ok(());
        };
        streams.control.push(request);
        streams.control.flush(Flush::Now)
    }

    /// Polls every path, even after an error of one.
    pub fn poll(&mut self, sender: &mut Sender, trace: &mut ChunkTrace) -> Result<()> {
        let outcome = match self {
            Self::Verbs(rails) => rails.poll(sender),
            Self::Streams(streams) => {
                let mut outcome = streams.control.read(|frame| sender.on_frame(frame));
                for (id, (_, path)) in streams.paths.iter_mut().enumerate() {
                    if let Err(error) = path.poll(id, sender) {
                        outcome = more_severe(outcome, Err(error));
                    }
                }
                outcome
            }
        };
        trace.record_chunks(sender);
        outcome
    }

    /// Gives the paths all that the sender has ready.
    #[inline]
    pub fn transmit(&mut self, sender: &mut Sender, trace: &mut ChunkTrace) -> Result<()> {
        while let Some((path, transmit)) = sender.poll_transmit() {
            trace.record_chunks(sender);
            // SAFETY: the source lies in a buffer given to `send`, whose request is not done.
            unsafe {
                match self {
                    Self::Verbs(rails) => rails.post(path, transmit)?,
                    Self::Streams(streams) => streams.paths[path].1.post(transmit)?,
                }
            }
        }
        match self {
            Self::Verbs(rails) => rails.flush(),
            Self::Streams(streams) => {
                let mut paths = streams.paths.iter_mut();
                paths.try_for_each(|(_, path)| path.flush(sender))
            }
        }
    }

    /// Fills in the progress of everything that can stall. A stream that cannot tell has stalled.
    pub fn sample(&mut self, status: &mut PathStatus) -> Result<()> {
        let streams = match self {
            Self::Verbs(rails) => {
                for (rail, (progress, flow)) in rails.samples().enumerate() {
                    status.data.push((rail, progress));
                    status.flows.push(FlowSample { rail, ..flow });
                }
                return Ok(());
            }
            Self::Streams(streams) => streams,
        };
        let mut outcome = Ok(());
        let mut sample = |progress: Result<AckProgress>| {
            progress.unwrap_or_else(|error| {
                outcome = Err(error);
                AckProgress::Busy {
                    acknowledged: 0,
                    stride: 0,
                }
            })
        };
        let next_rail = (streams.paths.len() - 1) % streams.rails.len();
        status.joining_rail = streams.lazy.is_joining.then_some(next_rail);
        status.control = Some(sample(streams.control.ack_progress()));
        for &mut (rail, ref mut path) in &mut streams.paths {
            let progress = path.sample().map(|(progress, flow)| {
                status
                    .flows
                    .extend(flow.map(|flow| FlowSample { rail, ..flow }));
                progress
            });
            status.data.push((rail, sample(progress)));
        }
        outcome
    }
}

impl SendStreams {
    /// The packets that were sent again, by rail.
    pub fn retransmitted(&self) -> [u64; RAILS] {
        let mut packets = [0; RAILS];
        for (rail, path) in &self.paths {
            packets[*rail] += u64::from(path.retransmitted());
        }
        packets
    }

    /// Gives back the pages of buffers that are empty.
    pub fn trim(&mut self) {
        self.paths.iter_mut().for_each(|(_, path)| path.trim());
        self.control.trim();
    }
}

impl Fence for SendStreams {
    fn into_jobs(self) -> Vec<FenceJob> {
        let paths = self.paths.into_iter().map(|(_, path)| path);
        let served = paths.filter(|path| path.has_worker());
        served.map(FenceJob::dropping_stream).collect()
    }
}

impl ChunkTrace {
    /// Starts the trace of a path set that has no paths yet.
    pub fn new(track: Track) -> Self {
        let paths = Vec::new();
        Self { track, paths }
    }

    pub fn add_path(&mut self, rail: usize, transport: Transport) {
        if self.track.is_on() {
            self.paths.push(TracedPath {
                rail,
                transport,
                posted: 0,
                confirmed: 0,
            });
        }
    }

    /// Records a send that was just taken, and any chunks of it that were posted with it.
    #[inline(always)]
    pub fn record_send(&mut self, id: RequestId, len: u32, sender: &Sender) {
        if self.track.is_on() {
            self.track.record(|| Step::Posted(id, len.into()));
            self.catch_up(sender);
        }
    }

    /// Records the chunks that were posted or confirmed since the last call.
    #[inline(always)]
    pub fn record_chunks(&mut self, sender: &Sender) {
        if self.track.is_on() {
            self.catch_up(sender);
        }
    }

    #[cold]
    #[inline(never)]
    fn catch_up(&mut self, sender: &Sender) {
        for (id, path) in self.paths.iter_mut().enumerate() {
            let (posted, confirmed) = sender.chunks(id);
            for chunk in std::mem::replace(&mut path.posted, posted)..posted {
                self.track.record(|| Step::Chunk {
                    path: id as u16,
                    rail: path.rail as u8,
                    transport: path.transport,
                    number: chunk + 1,
                    bytes: sender.chunk_len(id, chunk),
                });
            }
            if std::mem::replace(&mut path.confirmed, confirmed) != confirmed {
                self.track.record(|| Step::Confirmed(id as u16, confirmed));
            }
        }
    }
}
