//! The sender's part in making a new path set and moving to it. The old one is used until the new one
//! stands.

use std::sync::Arc;

use super::open::OpenError;
use super::{Core, Sending, State};
use crate::error::{Error, Result};
use crate::link::path_set::NextPathSet;
use crate::protocol::message::{Acceptance, Epoch, LinkMessage, MigrationInfo};
use crate::protocol::migration::RecvWatermark;
use crate::protocol::route::Candidate;
use crate::runtime::until;
use crate::telemetry::trace::Step;

/// A path set that both ends have made.
pub struct Prepared(NextPathSet<Sending>, RecvWatermark);

impl Core {
    /// [`Core::commit`] or [`Core::withdraw`] must follow, whatever the outcome.
    pub(super) async fn prepare(
        self: &Arc<Self>,
        epoch: Epoch,
        rails: &[Candidate],
        how: MigrationInfo,
    ) -> std::result::Result<Prepared, OpenError> {
        let (proposed, proposal) = self.propose_paths(epoch, rails, how).await?;
        self.send_message(LinkMessage::Propose(proposal));
        let acceptance = self.acceptance(epoch).await?;
        let next = self.finish_paths(proposed, &acceptance).await?;
        Ok(Prepared(next, acceptance.seen))
    }

    pub(super) fn withdraw(&self) {
        self.registrar.withdraw();
        self.send_message(LinkMessage::Withdraw);
    }

    /// Returns the new path set's detail for the log. Mail is never lost, so this ends only with the
    /// receiver's answer or with the link.
    pub(super) async fn commit(&self, prepared: Prepared) -> Result<String> {
        let Prepared(next, seen) = prepared;
        let (epoch, detail) = (next.epoch, next.detail.clone());
        self.with(|state| {
            state.advance();
            if state.life.is_good() {
                drop(state.leave_path_set().map(|old| old.fence(self)));
                self.fences.wait();
                state.next = Some(next);
                state.stats.track.record(|| Step::PathsLeft);
                (state.broken, state.role.stall, state.role.receivers_stall) = (None, None, None);
                (state.role.stalls, state.role.psn_query, state.role.sounded) = Default::default();
                state.epoch = epoch;
                if let Err(error) = self.registrar.commit() {
                    state.on_error(error);
                }
                self.send_message(LinkMessage::Commit(epoch, state.role.sender.commit(seen)));
            }
        });
        let resume = self.answer(|word| match word {
            LinkMessage::Resume(resumed, resume) if resumed == epoch => Some(resume),
            _ => None,
        });
        let resume = resume.await?;
        self.with(|state| {
            if state.life.failure().is_none()
                && let Err(error) = state.switch_paths(&resume)
            {
                state.fail(error);
            }
        });
        self.changed.notify(usize::MAX);
        Ok(detail)
    }

    async fn acceptance(&self, epoch: Epoch) -> std::result::Result<Acceptance, OpenError> {
        let answer = self.answer(|word| match word {
            LinkMessage::Answer(answered, answer) if answered == epoch => Some(answer),
            _ => None,
        });
        Ok(answer.await??)
    }

    async fn answer<T>(&self, mut wanted: impl FnMut(LinkMessage) -> Option<T>) -> Result<T> {
        let mut look = |state: &mut State| {
            let answer = state.role.answer.take().and_then(&mut wanted);
            answer
                .map(Ok)
                .or_else(|| state.life.cause().cloned().map(Err))
        };
        until(&self.changed, || {
            self.with(&mut look)
                .unwrap_or_else(|| Some(Err(Error::peer_gone())))
        })
        .await
    }
}
