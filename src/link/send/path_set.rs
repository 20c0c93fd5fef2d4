//! The sender's paths of one epoch.

use std::time::Instant;

use crate::error::Result;
use crate::link::stall::Stalls;
use crate::protocol::frame::Frame;
use crate::protocol::route::Candidate;
use crate::protocol::{PathId, RAILS, Sender, Striping};
use crate::runtime::Task;
use crate::telemetry::report::Transport;
use crate::telemetry::trace::{Step, Track};
use crate::transport::stream::Control;
use crate::transport::{AckProgress, SendPath};

/// The stalls before it are those of a joining stream and of the control stream.
const FIRST_PATH: usize = 2;

pub struct PathSet {
    /// Each with its rail.
    pub paths: Vec<(usize, Box<dyn SendPath>)>,
    /// On TCP and shared memory.
    pub control: Option<Control>,
    pub rails: Vec<Candidate>,
    pub striping: Striping,
    pub takes_eager: bool,
    pub growth: Growth,
    pub stalls: Stalls,
    /// When the receiver was asked for the soundings that it still owes.
    pub psn_query: Option<Instant>,
    /// The same for the last that came.
    pub sounded: Option<Instant>,
    /// For the log.
    pub detail: String,
    pub track: Track,
    /// How many of each path's chunks the trace knows to be confirmed.
    pub traced: Vec<u64>,
}

/// The bulk streams, which are opened at the first message that wants them.
#[derive(Default)]
pub struct Growth {
    pub streams: usize,
    /// Then the first bulk stream is not optional.
    pub may_carry_gpu_memory: bool,
    pub is_asked_for: bool,
    pub task: Option<Task<()>>,
    /// A stream is being opened, which takes a working route as much as data does.
    pub is_joining: bool,
}

impl PathSet {
    pub fn is_streamed(&self) -> bool {
        self.control.is_some()
    }

    /// True once.
    pub fn asks_for_growth(&mut self) -> bool {
        self.growth.streams > 0 && !std::mem::replace(&mut self.growth.is_asked_for, true)
    }

    pub fn hear_grants(&mut self, sender: &mut Sender) -> Result<()> {
        match &mut self.control {
            Some(control) => control.read(|frame| sender.on_frame(frame)),
            None => self.paths[0].1.poll_grants(sender),
        }
    }

    pub fn request_grants(&mut self, sender: &mut Sender) -> Result<()> {
        let (Some(grant_request), Some(control)) = (sender.grant_request(), &mut self.control)
        else {
            return Ok(());
        };
        control.push(grant_request);
        control.flush()
    }

    /// One path's error keeps no other from being heard.
    pub fn poll(&mut self, sender: &mut Sender) -> Result<()> {
        let mut outcome = match &mut self.control {
            Some(control) => control.read(|frame| sender.on_frame(frame)),
            None => Ok(()),
        };
        for (id, (_, path)) in self.paths.iter_mut().enumerate() {
            outcome = outcome.and(path.poll(id, sender));
        }
        if self.track.is_on() {
            self.trace_confirmations(sender);
        }
        outcome
    }

    #[inline]
    pub fn pump(&mut self, sender: &mut Sender) -> Result<()> {
        while let Some((path, piece)) = sender.poll_transmit() {
            if self.track.is_on() {
                self.trace_chunk(path, &piece.header, sender);
            }
            // SAFETY: it lies in a buffer given to `send`, or in the sender's own copy of one.
            unsafe { self.paths[path].1.post(piece) }?;
        }
        self.paths
            .iter_mut()
            .try_for_each(|(_, path)| path.flush(sender))
    }

    /// By rail.
    pub fn retransmitted(&self) -> [u64; RAILS] {
        let mut packets = [0; RAILS];
        for (rail, path) in &self.paths {
            packets[*rail] += u64::from(path.retransmitted());
        }
        packets
    }

    /// Whether every eager message has reached the receiver's host.
    pub fn express_is_idle(&mut self) -> bool {
        self.is_streamed() && matches!(self.paths[0].1.ack_progress(), Ok(AckProgress::Idle))
    }

    /// Whether the receiver's host has taken all eager messages that it has room for.
    pub fn express_is_answered(&mut self) -> bool {
        self.is_streamed()
            && matches!(
                self.paths[0].1.ack_progress(),
                Ok(AckProgress::Idle | AckProgress::Blocked)
            )
    }

    pub fn take_psns(&mut self, psns: Vec<u32>) {
        self.sounded = self.psn_query.take();
        for (id, psn_query) in psns.into_iter().enumerate() {
            self.stalls
                .sound(FIRST_PATH + id, psn_query, Instant::now());
        }
    }

    /// Returns whether [`PathSet::express_is_idle`].
    pub fn take_ack_progress(&mut self, now: Instant) -> Result<bool> {
        let joining = match self.growth.is_joining {
            true => AckProgress::Busy {
                acknowledged: self.paths.len() as u64,
                stride: 0,
            },
            false => AckProgress::Idle,
        };
        let next_rail = (self.paths.len() - 1) % self.rails.len();
        self.stalls.observe(0, next_rail, joining, now);
        if let Some(control) = &self.control {
            self.stalls.observe(1, 0, control.ack_progress()?, now);
        }
        let mut express_is_idle = false;
        for (id, (rail, path)) in self.paths.iter_mut().enumerate() {
            let ack_progress = path.ack_progress()?;
            express_is_idle |= id == 0 && ack_progress == AckProgress::Idle;
            self.stalls
                .observe(FIRST_PATH + id, *rail, ack_progress, now);
        }
        Ok(express_is_idle && self.is_streamed())
    }

    #[cold]
    #[inline(never)]
    fn trace_chunk(&self, path: PathId, header: &Frame, sender: &Sender) {
        let rail = self.paths[path].0;
        let (chunk, transport) = match *header {
            Frame::Chunk(chunk) => (chunk, self.rails[rail].route.fabric.into()),
            Frame::Mapped(chunk, ..) => (chunk, Transport::CudaIpc),
            _ => return,
        };
        self.track.record(|| Step::Chunk {
            path: path as u16,
            rail: rail as u8,
            transport,
            number: sender.chunks(path).0,
            bytes: chunk.len,
        });
    }

    #[cold]
    #[inline(never)]
    fn trace_confirmations(&mut self, sender: &Sender) {
        for (path, traced) in self.traced.iter_mut().enumerate() {
            let (_, confirmed) = sender.chunks(path);
            if std::mem::replace(traced, confirmed) != confirmed {
                (self.track).record(|| Step::Confirmed(path as u16, confirmed));
            }
        }
    }
}
