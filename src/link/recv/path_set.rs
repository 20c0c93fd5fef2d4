//! The receiver's paths of one epoch.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::device::Port;
use crate::error::Result;
use crate::link::stall::Stalls;
use crate::protocol::PathId;
use crate::protocol::frame::Frame;
use crate::protocol::info::Fabric;
use crate::protocol::message::MigrationInfo;
use crate::protocol::migration::RecvWatermark;
use crate::protocol::route::Route;
use crate::runtime::Watch;
use crate::transport::stream::{Control, Targets};
use crate::transport::{AckProgress, Approach, Receiver, RecvPath};

/// A reply over TCP takes the caller a fifth of this. So while the sender has work, replies wait
/// for company.
const REPLY_INTERVAL: Duration = Duration::from_micros(50);

/// Dropping it is the fence.
#[derive(Default)]
pub struct PathSet {
    /// `None` for a path that has ended. The others are still read: what reached this host may
    /// have been reported sent.
    pub paths: Vec<Option<Box<dyn RecvPath>>>,
    /// Paths that have ended, until the background drops them: that may block.
    pub ended: Vec<Box<dyn RecvPath>>,
    // Before the control stream, so that it is dropped first.
    pub watch: Option<Watch>,
    /// On TCP and shared memory.
    pub control: Option<Control>,
    /// The control stream only writes, since what its socket reads is the express stream.
    pub has_single_socket: bool,
    /// Kept only where replies are paced.
    pub replied_at: Option<Instant>,
    /// What the sender was last told has arrived, in a [`Frame::RecvWatermark`] or at exit.
    pub told_seen: RecvWatermark,
    pub targets: Option<Arc<Targets>>,
    /// The path after the express path carries the addresses of mapped memory.
    pub maps: bool,
    /// On verbs, one for each rail.
    pub ports: Vec<Arc<Port>>,
    pub routes: Vec<Route>,
    pub how: MigrationInfo,
    pub stalls: Stalls,
    /// For the log.
    pub detail: String,
}

impl PathSet {
    pub fn is_streamed(&self) -> bool {
        self.targets.is_some()
    }

    pub fn is_on_tcp(&self) -> bool {
        (self.routes.first()).is_some_and(|route| route.fabric == Fabric::Ip)
    }

    /// Tells the sender what has arrived, on a stream that outlives this process. Mail does not:
    /// a control path is reset by the first bytes that reach it after an exit.
    pub fn tell_seen(&mut self, seen: RecvWatermark) {
        let Some(control) = &mut self.control else {
            return;
        };
        if seen != self.told_seen && !control.has_unsent() {
            self.told_seen = seen;
            control.push(Frame::RecvWatermark(seen));
        }
        // An error stays with the socket, and shows once the path set is in use.
        let _ = control.flush();
    }

    pub fn approach(&self) -> Approach {
        match &self.targets {
            Some(targets) => Approach::Streams(targets.clone()),
            None => Approach::Verbs(self.ports.iter().map(|port| port.adapter.slot).collect()),
        }
    }

    /// `None` for the path of mapped messages. The sender adds streams to its rails in turn.
    pub fn rail_of(&self, path: PathId) -> Option<usize> {
        let rails = self.routes.len().max(1);
        match self.is_streamed() {
            true if self.maps && path == 1 => None,
            true => Some(path.saturating_sub(1) % rails),
            false => Some((path * rails / self.paths.len().max(1)).min(rails - 1)),
        }
    }

    pub fn poll(&mut self, id: PathId, receiver: &mut Receiver) -> Result<()> {
        let Some(path) = &mut self.paths[id] else {
            return Ok(());
        };
        path.poll(id, receiver).inspect_err(|_| self.end_path(id))
    }

    #[cold]
    pub fn end_path(&mut self, id: PathId) {
        let path = self.paths[id].take_if(|path| !path.outlives_errors());
        self.ended.extend(path);
    }

    pub fn reply(&mut self, receiver: &mut Receiver) -> Result<()> {
        if let Some(control) = &mut self.control {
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
            if self.paths.len() > 1 && control.has_unsent() && self.routes[0].fabric == Fabric::Ip {
                self.replied_at = Some(Instant::now());
            }
            return control.flush();
        }
        let first = self.paths.first_mut().and_then(Option::as_mut);
        let Some(carrier) = first.and_then(|path| path.grant_carrier()) else {
            return Ok(());
        };
        while let Some(grant) = receiver.next_grant() {
            carrier.push(grant);
        }
        carrier.flush()
    }

    /// Puts the acknowledgements that [`PathSet::reply`] holds back where an exit cannot lose them.
    pub fn secure_acks(&mut self, receiver: &mut Receiver) -> Result<()> {
        let Some(control) = self.control.as_mut().filter(|_| self.replied_at.is_some()) else {
            return Ok(());
        };
        while let Some(frame) = receiver.next_reply() {
            control.push(frame);
        }
        control.queue_in_kernel()
    }

    /// Of what carries the replies.
    pub fn ack_progress(&mut self, has_unfilled: bool) -> Result<AckProgress> {
        let first = self.paths.first_mut().and_then(Option::as_mut);
        match (&self.control, first.and_then(|path| path.grant_carrier())) {
            (Some(control), _) => control.ack_progress(),
            (_, Some(carrier)) => carrier.ack_progress(has_unfilled),
            _ => Ok(AckProgress::Idle),
        }
    }
}
