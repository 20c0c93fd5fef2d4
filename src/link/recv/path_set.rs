//! The receiver's paths of one epoch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Receiving;
use crate::error::Result;
use crate::protocol::PathId;
use crate::protocol::frame::Frame;
use crate::protocol::migration::RecvWatermark;
use crate::runtime::{Handle, Watch};
use crate::transport::stream::{Control, Flush, Targets};
use crate::transport::{AckProgress, Fence, FenceJob, Receiver, RecvPath, more_severe};

/// A reply over TCP takes the caller a fifth of this. So while the sender has work, replies are
/// batched.
const REPLY_INTERVAL: Duration = Duration::from_micros(50);
/// A working adapter answers a query in well under a millisecond.
const PSN_QUERY_TIME: Duration = Duration::from_secs(1);

pub type PathSet = crate::link::path_set::PathSet<Receiving>;

#[derive(Default)]
pub struct RecvStreams {
    pub paths: Vec<RecvStream>,
    /// It is dropped before the control stream, whose descriptor it watches.
    pub watch: Option<Watch>,
    /// `None` until it has joined.
    pub control: Option<Control>,
    pub targets: Arc<Targets>,
    pub rails: usize,
    pub is_tcp: bool,
    /// The control stream only writes, since what its socket reads is the first path.
    pub has_single_socket: bool,
    /// The second path carries the addresses of mapped GPU memory.
    pub maps: bool,
    /// When the last reply went out. It is set only where replies are batched.
    pub replied_at: Option<Instant>,
    /// The last [`Frame::RecvWatermark`] that was sent.
    pub sent_watermark: RecvWatermark,
}

pub struct RecvStream {
    pub path: Box<dyn RecvPath>,
    /// The other streams are still read after one has ended, since what reached this host may have
    /// been reported sent.
    pub has_ended: bool,
}

impl PathSet {
    /// Polls every path, even after an error of one.
    pub fn poll(&mut self, receiver: &mut Receiver) -> Result<()> {
        let streams = match self {
            Self::Verbs(rails) => return rails.poll(receiver),
            Self::Streams(streams) => streams,
        };
        let mut outcome = Ok(());
        for (id, stream) in streams.paths.iter_mut().enumerate() {
            if !stream.has_ended
                && let Err(error) = stream.path.poll(id, receiver)
            {
                stream.has_ended = true;
                outcome = more_severe(outcome, Err(error));
            }
        }
        outcome
    }

    /// Sends the grants and acknowledgements that are due.
    pub fn reply(&mut self, receiver: &mut Receiver) -> Result<()> {
        match self {
            Self::Verbs(rails) => rails.send_grants(receiver),
            Self::Streams(streams) => streams.reply(receiver),
        }
    }

    /// The progress of the one path that carries the replies, which is on the first rail.
    pub fn ack_progress(&mut self, has_unfilled: bool) -> Result<AckProgress> {
        match self {
            Self::Verbs(rails) => rails.ack_progress(has_unfilled),
            Self::Streams(streams) => streams.ack_progress(),
        }
    }

    /// For each rail on verbs, a number that changes with every packet that arrives, or zero if the
    /// adapter does not tell. `None` if an adapter has not answered in time.
    ///
    /// The future borrows nothing, so it is awaited outside the link's lock, and a fence need not
    /// wait for it.
    pub fn query_psns(
        &self,
        runtime: &Handle,
    ) -> impl Future<Output = Option<Vec<u32>>> + Send + use<> {
        let mut queries = Vec::new();
        if let Self::Verbs(rails) = self {
            for (adapter, query) in rails.psn_queries() {
                let action = "query a queue pair";
                queries.push(runtime.offload_within(adapter, PSN_QUERY_TIME, action, query));
            }
        }
        async move {
            let mut psns = Vec::new();
            for query in queries {
                psns.push(query.await.ok()?.unwrap_or(0));
            }
            Some(psns)
        }
    }
}

impl RecvStreams {
    /// Whether a stream that may carry eager messages is open.
    pub fn may_deliver_eager(&self, has_window: bool) -> bool {
        let mut streams = self
            .paths
            .iter()
            .take(if has_window { usize::MAX } else { 1 });
        streams.any(|stream| !stream.has_ended)
    }

    /// `None` for the path of mapped messages. The sender adds streams to its rails in turn.
    pub fn rail_of(&self, path: PathId) -> Option<usize> {
        let is_mapped = self.maps && path == 1;
        (!is_mapped).then(|| path.saturating_sub(1) % self.rails)
    }

    /// Tells the sender what has arrived, on a stream that outlives this process. A control message
    /// would not: a control path is reset by the first bytes that reach it after an exit.
    pub fn send_watermark(&mut self, seen: RecvWatermark) {
        let Some(control) = &mut self.control else {
            return;
        };
        if seen != self.sent_watermark && !control.has_unsent() {
            self.sent_watermark = seen;
            control.push(Frame::RecvWatermark(seen));
        }
        // An error stays with the socket, and shows once the path set is in use.
        let _ = control.flush(Flush::Now);
    }

    fn reply(&mut self, receiver: &mut Receiver) -> Result<()> {
        let Some(control) = &mut self.control else {
            return Ok(());
        };
        let is_recent = |at: Instant| at.elapsed() < REPLY_INTERVAL;
        if self.replied_at.is_some_and(is_recent) && receiver.has_large_grants() {
            return Ok(());
        }
        while let Some(grant) = receiver.next_grant() {
            control.push(Frame::Grant(grant));
        }
        while let Some(frame) = receiver.next_reply() {
            control.push(frame);
        }
        if self.paths.len() > 1 && control.has_unsent() && self.is_tcp {
            self.replied_at = Some(Instant::now());
        }
        control.flush(Flush::Now)
    }

    /// Puts the acknowledgements that batching holds back where an exit cannot lose them.
    pub fn flush_deferred_acks(&mut self, receiver: &mut Receiver) -> Result<()> {
        let Some(control) = self.control.as_mut().filter(|_| self.replied_at.is_some()) else {
            return Ok(());
        };
        while let Some(frame) = receiver.next_reply() {
            control.push(frame);
        }
        control.flush(Flush::Deferred)
    }

    /// The progress of the control stream.
    pub fn ack_progress(&self) -> Result<AckProgress> {
        let control = self.control.as_ref();
        control.map_or(Ok(AckProgress::Idle), Control::ack_progress)
    }

    /// Gives back the pages of buffers that are empty.
    pub fn trim(&mut self) {
        self.paths.iter_mut().for_each(|stream| stream.path.trim());
        self.control.iter_mut().for_each(Control::trim);
        self.targets.spares.clear();
    }
}

impl Fence for RecvStreams {
    fn into_jobs(self) -> Vec<FenceJob> {
        let paths = self.paths.into_iter().map(|stream| stream.path);
        let served = paths.filter(|path| path.has_worker());
        served.map(FenceJob::dropping_stream).collect()
    }
}
