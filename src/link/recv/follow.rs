//! The receiver's part in a migration: it makes the path set that the sender proposes, and moves to it
//! when the sender commits.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Core, State};
use crate::error::{Error, Result};
use crate::link::life::closed_by_peer;
use crate::peer::LinkHandler;
use crate::protocol::ExportId;
use crate::protocol::message::{Epoch, LinkMessage, Proposal, Report};
use crate::protocol::migration::Commit;
use crate::sys::staging::Export;
use crate::transport::stream::Pipe;

impl LinkHandler for Core {
    fn handle_message(self: Arc<Self>, word: LinkMessage) {
        self.with(|state| {
            let outcome = match word {
                LinkMessage::Unshare(id) => {
                    self.unmap(state, id);
                    Ok(())
                }
                LinkMessage::Announce(number) => {
                    self.role.announced.fetch_max(number, Ordering::SeqCst);
                    self.wake();
                    Ok(())
                }
                _ if !state.life.is_good() => Ok(()),
                LinkMessage::BlockedReason(blocked_reason) => {
                    state.role.blocked_reason = blocked_reason;
                    Ok(())
                }
                LinkMessage::Propose(proposal) => self.consider(state, proposal),
                LinkMessage::Withdraw => {
                    self.registrar.withdraw();
                    (state.next, state.role.opening) = (None, None);
                    Ok(())
                }
                LinkMessage::QueryPsn(epoch) => {
                    let (core, runtime) = (self.clone(), &self.services.base.runtime);
                    let path_set = state.path_set.as_ref().filter(|_| epoch == state.epoch);
                    if let Some(query) = path_set.map(|it| it.query_psns(runtime)) {
                        let answer = async move {
                            let psns = query.await.unwrap_or_default();
                            core.send_message(LinkMessage::Psns(epoch, psns));
                        };
                        runtime.spawn(answer).detach();
                    }
                    Ok(())
                }
                LinkMessage::Commit(epoch, commit) => self.move_on(state, epoch, &commit),
                LinkMessage::SenderClosed { error, account } => {
                    state.life.end(closed_by_peer(error));
                    state.role.may_lack_done_sends = false;
                    state.attention.alarm();
                    account.map_or(Ok(()), |account| self.settle(state, &account))
                }
                _ => Err(Error::violation("a receiver's word")),
            };
            outcome.unwrap_or_else(|error| state.fail(error));
        });
    }

    fn join(self: Arc<Self>, epoch: Epoch, path: Option<u8>, pipe: Pipe) {
        self.with(|state| self.join_stream(state, epoch, path, pipe));
    }

    fn offer(self: Arc<Self>, share: ExportId, export: Export) {
        self.with(|state| self.on_export_offered(state, share, export));
    }

    fn prepare_exit(&self) -> bool {
        let Some(mut state) = self.state.try_lock() else {
            return false;
        };
        if let Some(state) = state.as_mut()
            && state
                .streams()
                .is_some_and(|it| it.replied_at.take().is_some())
        {
            state.reply();
        }
        let Some(state) = state.as_mut().filter(|it| it.may_owe_acks()) else {
            return true;
        };
        // A stream's acknowledgements either arrive, or make the sender fail over.
        if state.streams().is_some() {
            return false;
        }
        let seen = state.role.receiver.watermark();
        if std::mem::replace(&mut state.role.told_at_exit, seen) != seen {
            self.send_message(LinkMessage::Exiting(seen));
        }
        true
    }

    fn on_peer_lost(self: Arc<Self>, cause: Error) {
        // The host may not call for a long time, and an exited sender's kernel will not wait.
        self.with(|state| {
            state.life.end(cause);
            state.attention.alarm();
        });
    }
}

impl Core {
    fn consider(self: &Arc<Self>, state: &mut State, proposal: Proposal) -> Result<()> {
        self.check_proposal(&proposal)?;
        let (core, epoch) = (self.clone(), proposal.epoch);
        if epoch <= state.epoch {
            return Err(Error::violation("an impossible proposal"));
        }
        let open = async move {
            let opened = core.open_paths(proposal).await;
            core.with(|state| {
                if state.role.opening.as_ref().is_some_and(|it| it.0 == epoch) {
                    let answer = opened.map(|opened| core.accept_paths(state, opened));
                    core.send_message(LinkMessage::Answer(epoch, answer));
                }
            });
        };
        state.next = None;
        state.role.opening = Some((epoch, self.services.base.runtime.spawn(open)));
        Ok(())
    }

    fn move_on(self: &Arc<Self>, state: &mut State, epoch: Epoch, commit: &Commit) -> Result<()> {
        let is_in_reach = self.registrar.commit();
        drop(state.leave_path_set());
        let resume = self.switch_paths(state, epoch, commit)?;
        (state.role.reported, state.role.stalls) = (Report::Flowing, Default::default());
        if let Err(error) = is_in_reach {
            // Ahead of the resume, so that the sender never uses keys that were not made.
            state.role.reported = Report::Broken((&error).into());
            self.send_message(LinkMessage::Report(epoch, state.role.reported.clone()));
            state.on_error(error);
        }
        self.send_message(LinkMessage::Resume(epoch, resume));
        self.start_paths(state);
        Ok(())
    }

    /// Takes the account of a sender that has closed the link.
    fn settle(self: &Arc<Self>, state: &mut State, account: &Commit) -> Result<()> {
        drop(state.leave_path_set());
        self.take_commit(state, None, account)?;
        state.life.expire(Duration::ZERO);
        Ok(())
    }
}
