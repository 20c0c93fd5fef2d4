//! What `link::send::direct` does with a send.

use std::collections::VecDeque;

use super::memory::Memory;
use super::weave::{Notice, Weave};
use super::{Rare, Reached};
use crate::protocol::frame::Frame;
use crate::protocol::{Buffer, Grant, LANES, Portion, RequestId, Sender};

impl Weave {
    /// Each lane's share is so many `parts`.
    pub fn send_directly(
        &mut self,
        sender: &mut Sender,
        (tag, buffer): (i32, Buffer),
        parts: u32,
        memory: &Memory,
        reached: &mut Reached,
    ) -> Option<RequestId> {
        let (shape, ring) = ((self.lanes, parts), &mut self.replies.arrived);
        if shape == (1, 1) {
            let taken = sender.send_whole(tag, buffer, || next_grant(ring));
            let (request, piece, membership) = taken.unwrap()?;
            reached.note(Rare::SentWhole, true);
            reached.note(Rare::NoticeWithheld, membership.is_early);
            let notice = match membership.is_early {
                true => Notice::Withheld,
                false => Notice::Plain,
            };
            self.post(0, piece, notice, memory);
            return Some(request);
        }
        let claim = sender.claim::<LANES>(tag, buffer, || next_grant(ring));
        let post = |path, piece, portion| {
            reached.note(Rare::SharedOut, portion != Portion::Whole);
            self.post(path, piece, Notice::Counted(portion), memory);
        };
        Some(sender.share_out(claim.unwrap()?, buffer, shape, post))
    }
}

fn next_grant(ring: &mut VecDeque<Frame>) -> Option<Grant> {
    match ring.pop_front()? {
        Frame::Grant(grant) => Some(grant),
        other => panic!("{other:?} in the ring of grants"),
    }
}
