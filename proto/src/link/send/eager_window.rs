//! Sizes the eager window of a long link to its bandwidth times its round trip.
//!
//! NCCL keeps eight messages in flight on a link. If each had to wait for a grant and an
//! acknowledgement, a long link would carry only those eight in each round trip.

use std::time::{Duration, Instant};

use super::{Routes, SendMachine};
use crate::BLOCK_BYTES;
use crate::budget::Claim;
use crate::error::Result;
use crate::link::PathStatus;
use crate::message::LinkMessage;

/// Below this round trip, the two copies of an eager message cost more than the wait for a grant.
const LONG_ROUND_TRIP: Duration = Duration::from_micros(200);
/// The first window is twice the largest send buffer that Linux gives NCCL's one socket by default.
const FIRST_BLOCKS: u32 = 8;
/// The window is this many times what a round trip carries on average, since an operation sends in
/// a burst and then waits.
const GAIN: f64 = 8.0;
/// A stream keeps 2 MiB in flight within that buffer, and the window is larger than the flight.
const BLOCKS_PER_STREAM: u32 = 3;
const MAX_STREAMS: u32 = 16;
/// The receiver can take a part of the window back only in an answer, so it is asked this often.
const RENEWAL: Duration = Duration::from_secs(1);

pub(super) struct EagerWindow {
    claim: Claim,
    /// The blocks that the path calls for. It is kept while the link is idle.
    needed: u32,
    is_wanted: bool,
    /// The blocks that the receiver has room for.
    granted: u32,
    /// The last request's `keeps` and `wants`, and when it was sent.
    asked: Option<((u32, u32), Instant)>,
    awaits_answer: bool,
    /// The bytes that had been acknowledged at the last tick, and that tick's time.
    mark: Option<(u64, Instant)>,
}

impl EagerWindow {
    pub fn new(claim: Claim) -> Self {
        Self {
            claim,
            needed: FIRST_BLOCKS,
            is_wanted: false,
            granted: 0,
            asked: None,
            awaits_answer: false,
            mark: None,
        }
    }

    /// Returns the bytes a second that were acknowledged since the last call.
    fn take_rate(&mut self, now: Instant, paths: &PathStatus) -> f64 {
        let acknowledged = paths.flows.iter().map(|flow| flow.acknowledged).sum();
        let (earlier, time) = (self.mark.replace((acknowledged, now))).unwrap_or((u64::MAX, now));
        // Acknowledgements come in bursts, so two ticks in quick succession overstate the rate.
        acknowledged.saturating_sub(earlier) as f64 / (now - time).as_secs_f64().max(0.01)
    }
}

impl SendMachine {
    /// How many bulk streams it takes to keep the window in flight. Zero if there is no window.
    pub fn streams_for_window(&self) -> usize {
        let blocks = self.sender.eager.blocks();
        blocks.div_ceil(BLOCKS_PER_STREAM).min(MAX_STREAMS) as usize
    }

    /// Gives an idle link's window back to the budgets of both processes.
    pub fn release_eager_window(&mut self, now: Instant) {
        self.window.is_wanted = false;
        self.update_window(now);
    }

    /// Lets the window grow if a send has lacked room in it since the last tick.
    pub(super) fn size_window(&mut self, now: Instant, paths: &PathStatus, routes: &Routes) {
        let of_flows = paths.flows.iter().filter_map(|it| Some(it.tcp?.round_trip));
        // A flow that began behind other links' data has never seen the route without a queue.
        let of_routes =
            (self.link.routes.iter()).filter_map(|it| routes.table.round_trips.measured(it));
        let round_trip = of_flows.chain(of_routes).min().unwrap_or_default();
        let (window, was_short) = (&mut self.window, self.sender.take_lack_of_window());
        let in_flight = window.take_rate(now, paths) * round_trip.as_secs_f64();
        if round_trip < LONG_ROUND_TRIP || !self.sender.eager.is_enabled() {
            window.is_wanted = false;
        } else if was_short {
            let blocks = (GAIN * in_flight / BLOCK_BYTES as f64).ceil() as u32;
            (window.is_wanted, window.needed) = (true, window.needed.max(blocks));
        }
        self.update_window(now);
    }

    pub(super) fn on_window(&mut self, now: Instant, blocks: u32) {
        if std::mem::take(&mut self.window.awaits_answer) {
            self.window.granted = blocks;
            self.update_window(now);
        }
    }

    pub(super) fn on_credit(&mut self, now: Instant, released: u64) -> Result<()> {
        // Credit for a commit's messages follows the resume, so the sender knows of them by now.
        self.sender.eager.release(released)?;
        self.update_window(now);
        Ok(())
    }

    fn update_window(&mut self, now: Instant) {
        let (window, eager) = (&mut self.window, &mut self.sender.eager);
        if !window.is_wanted && window.asked.is_none() {
            return;
        }
        let needed = if window.is_wanted { window.needed } else { 0 };
        let wants = window.claim.adjust(needed, eager.blocks());
        eager.resize_window(wants.min(window.granted));
        let keeps = eager.blocks();
        // The second call gives back the blocks that the first found in use, if they are now freed.
        window.claim.adjust(needed, keeps);
        let is_due = window.asked.is_none_or(|((kept, wanted), time)| {
            keeps < kept || wants != wanted || wants > 0 && now >= time + RENEWAL
        });
        if is_due && !window.awaits_answer && self.link.is_open() {
            window.granted = window.granted.min(keeps);
            window.asked = Some(((keeps, wants), now));
            window.awaits_answer = true;
            self.link.send(LinkMessage::AskWindow { keeps, wants });
        }
    }
}
