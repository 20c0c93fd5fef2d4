//! The receiver's part in a migration: it opens the paths that the sender proposes, and moves to
//! them when the sender commits.

use std::time::{Duration, Instant};

use super::{RecvAction, RecvMachine};
use crate::error::{Error, Result};
use crate::link::Action;
use crate::message::{
    Acceptance, Epoch, LinkMessage, MigrationInfo, Proposal, RdmaEndpoint, Reject, Report,
};
use crate::migration::Commit;
use crate::route::Route;
use crate::{Countdown, RecvMemory};

/// How long a fence waits for the completion of a write that the sender has seen acknowledged. An
/// adapter that works reports it within microseconds.
const COMPLETION_TIME: Duration = Duration::from_secs(1);

/// The stage of a migration at the receiver.
#[derive(Default)]
pub(super) enum Responder {
    /// No paths are proposed.
    #[default]
    Settled,
    /// The driver is opening the proposed paths.
    Opening(Proposed),
    /// The proposal is accepted, and its streams have yet to connect.
    Joining(Proposed),
    /// The proposed paths are ready for the sender's commit.
    Ready(Proposed),
    /// The old paths are being fenced or are about to be, and the sender's commits wait for that.
    Fencing {
        /// The paths that the sender has committed to, with what the old ones delivered.
        migration: Option<(Proposed, Commit)>,
        /// The commit in the sender's close message, which may come during a migration's fence.
        final_commit: Option<Commit>,
    },
}

pub(super) struct Proposed {
    epoch: Epoch,
    routes: Vec<Route>,
    info: MigrationInfo,
    has_single_socket: bool,
}

/// What the sender has to know of the receiver's end of new paths.
pub struct AcceptedPaths {
    /// See [`Acceptance::stages`].
    pub stages: bool,
    /// See [`Acceptance::wants_single_socket`].
    pub wants_single_socket: bool,
    /// On RDMA, one endpoint for each rail.
    pub endpoints: Vec<RdmaEndpoint>,
}

impl Responder {
    pub fn on_streams_joined(&mut self, has_single_socket: bool) {
        *self = match std::mem::take(self) {
            Self::Joining(proposed) => Self::Ready(Proposed {
                has_single_socket,
                ..proposed
            }),
            other => other,
        };
    }
}

impl<M: RecvMemory + Clone> RecvMachine<M> {
    pub(super) fn on_proposal(&mut self, proposal: Proposal) -> Result<()> {
        let link = &mut self.link;
        let is_in_turn = proposal.epoch > link.epoch && !link.is_fencing;
        if !is_in_turn || !link.config.params.allow(&proposal) {
            return Err(Error::violation("an impossible proposal"));
        }
        self.responder = Responder::Opening(Proposed {
            epoch: proposal.epoch,
            routes: proposal.routes.clone(),
            info: proposal.how,
            has_single_socket: false,
        });
        link.push(RecvAction::OpenPaths(proposal));
        Ok(())
    }

    pub(super) fn on_withdrawal(&mut self) -> Result<()> {
        if self.link.is_fencing {
            return Err(Error::violation("a withdrawal after its commit"));
        }
        self.responder = Responder::Settled;
        self.link.actions.push_back(Action::DiscardPaths);
        Ok(())
    }

    pub(super) fn on_opened(
        &mut self,
        epoch: Epoch,
        paths: std::result::Result<AcceptedPaths, Reject>,
    ) {
        let proposed = match std::mem::take(&mut self.responder) {
            Responder::Opening(it) if it.epoch == epoch && self.link.is_open() => it,
            other => return self.responder = other,
        };
        self.responder = match paths {
            Err(_) => Responder::Settled,
            Ok(_) if proposed.routes[0].is_rdma() => Responder::Ready(proposed),
            Ok(_) => Responder::Joining(proposed),
        };
        let answer = paths.map(|paths| Acceptance {
            seen: self.receiver.watermark(),
            stages: paths.stages,
            wants_single_socket: paths.wants_single_socket,
            endpoints: paths.endpoints,
        });
        self.link.send(LinkMessage::Answer(epoch, answer));
    }

    pub(super) fn on_commit(&mut self, epoch: Epoch, commit: Commit) -> Result<()> {
        let proposed = match std::mem::take(&mut self.responder) {
            Responder::Ready(proposed) if proposed.epoch == epoch => proposed,
            _ => return Err(Error::violation("a commit to paths that were not made")),
        };
        self.responder = Responder::Fencing {
            migration: Some((proposed, commit)),
            final_commit: None,
        };
        self.link.actions.push_back(Action::CommitMemory);
        self.request_fence();
        Ok(())
    }

    /// The sender has closed the link with sends that only this commit delivers.
    pub(super) fn on_final_commit(&mut self, commit: Commit) {
        let migration = match std::mem::take(&mut self.responder) {
            Responder::Fencing { migration, .. } => migration,
            _ => None,
        };
        self.responder = Responder::Fencing {
            migration,
            final_commit: Some(commit),
        };
        self.request_fence();
    }

    /// A fence discards completions, so it waits for those of the messages that a commit names.
    fn request_fence(&mut self) {
        if !std::mem::replace(&mut self.link.is_fencing, true) {
            self.fence_delay = Some(Countdown::default());
        }
    }

    /// Whether a fence has waited for messages that are now in place, so that the driver should poll
    /// for actions.
    pub fn is_fence_due(&self) -> bool {
        self.fence_delay.is_some() && (self.link.is_closing() || !self.lacks_committed())
    }

    fn lacks_committed(&self) -> bool {
        let Responder::Fencing {
            migration,
            final_commit,
        } = &self.responder
        else {
            return false;
        };
        let mut commits = migration.iter().map(|it| &it.1).chain(final_commit);
        commits.any(|commit| self.receiver.lacks(commit))
    }

    pub(super) fn poll_fence_delay(&mut self, now: Instant) {
        let Some(delay) = &mut self.fence_delay else {
            return;
        };
        // A copy to a GPU that is only busy may take long.
        let limit = match self.receiver.has_bounced() {
            true => self.link.config.peer_timeout,
            false => COMPLETION_TIME,
        };
        if delay.poll(now) >= limit {
            self.start_fence();
        }
    }

    pub(super) fn start_fence(&mut self) {
        self.fence_delay = None;
        self.link.actions.push_back(Action::Fence);
    }

    pub(super) fn on_fenced(&mut self, now: Instant, memory: Result<M>) {
        let has_closed = self.link.on_fenced(now, memory.as_ref().err());
        let responder = std::mem::take(&mut self.responder);
        if let (false, Ok(memory)) = (has_closed, memory)
            && let Err(error) = self.apply_commits(responder, memory)
        {
            self.link.fail(now, error);
        }
    }

    fn apply_commits(&mut self, responder: Responder, memory: M) -> Result<()> {
        let Responder::Fencing {
            migration,
            final_commit,
        } = responder
        else {
            return Ok(());
        };
        self.link.push(RecvAction::FlushOldPaths);
        if let Some((proposed, commit)) = migration {
            self.resume(proposed, commit, memory)?;
        }
        if let Some(commit) = final_commit {
            let memory = self.unreached_memory.clone();
            self.receiver.on_commit(commit, false, || memory)?;
            self.link.end_drain();
        }
        Ok(())
    }

    fn resume(&mut self, proposed: Proposed, commit: Commit, memory: M) -> Result<()> {
        let takes_eager = !proposed.routes[0].is_rdma();
        let resume = self.receiver.on_commit(commit, takes_eager, || memory)?;
        self.link.enter_epoch(proposed.epoch);
        self.link.routes = proposed.routes;
        self.has_single_socket = proposed.has_single_socket;
        self.reported = Report::Flowing;
        // The report goes ahead of the resume, so that the sender never uses keys that were not made.
        if let Some(cause) = self.link.fault() {
            self.report(Report::of(cause));
        }
        self.link.push(RecvAction::Activate(proposed.info));
        self.link.send(LinkMessage::Resume(proposed.epoch, resume));
        Ok(())
    }
}
