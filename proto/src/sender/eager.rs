//! Decides which sends are eager, and which streams carry them.

use super::Sender;
use crate::eager::Carrier;
use crate::frame::Frame;
use crate::{BLOCK_BYTES, Buffer, EagerHeader, PathId, Transmit};

/// Up to this size, nearly all of a message's cost is its system call and its packet.
const SHORT_BYTES: u32 = 1 << 10;

/// How one send goes.
pub(super) struct Choice {
    /// `None` if the send is not eager.
    pub carrier: Option<Carrier>,
    /// Whether the message belongs on a bulk path.
    pub is_bulk: bool,
    /// Whether the send needs a grant, or would be faster with one.
    pub wants_grant: bool,
    /// Whether the send would be eager if the eager window had room.
    pub lacks_window: bool,
}

impl Sender {
    /// Whether the receiver's latest grants, credit and acknowledgements may change how this send
    /// goes, so that the caller should poll for them first.
    pub fn wants_replies(&self, tag: i32, buffer: &Buffer) -> bool {
        let choice = self.choose(buffer, false, false);
        choice.carrier == Some(Carrier::Bulk) || choice.wants_grant && !self.has_grant(tag)
    }

    /// `is_staged` says that the send's grant is of a GPU buffer.
    pub(super) fn choose(&self, buffer: &Buffer, has_grant: bool, is_staged: bool) -> Choice {
        let (len, open) = (buffer.len as usize, self.open_sends());
        let may_copy = !(buffer.on_gpu || buffer.is_batched || is_staged) && len <= BLOCK_BYTES;
        let is_bulk = !may_copy || self.schedule.is_bulk(buffer.len, open);
        let has_credit = |carrier| may_copy && self.eager.has_credit(carrier, len);
        let has_inline_credit = has_credit(Carrier::Inline);
        let has_window = has_credit(Carrier::Bulk) && self.schedule.has_bulk_paths();
        let (carrier, wants_grant) = if has_inline_credit && !is_bulk {
            (Some(Carrier::Inline), false)
        } else if has_window {
            (Some(Carrier::Bulk), false)
        } else {
            let is_eager = has_inline_credit && !has_grant;
            (is_eager.then_some(Carrier::Inline), true)
        };
        Choice {
            carrier,
            is_bulk,
            wants_grant,
            lacks_window: may_copy && wants_grant,
        }
    }

    #[inline(never)]
    pub(super) fn transmit_eager(&mut self, header: EagerHeader) -> Option<(PathId, Transmit)> {
        let path = match header.is_bulk {
            true => self.schedule.book_eager(header.number, header.len)?,
            false => 0,
        };
        let transmit = Transmit {
            header: Frame::Eager(header),
            source: self.sends[usize::from(self.eager.mark_posted())].buffer,
            remote_address: 0,
            remote_key: 0,
        };
        Some((path, transmit))
    }

    /// Whether the last send is a short one behind others that the host has not tested yet. More may
    /// follow, and one write at the next test costs far less than one for each.
    pub fn is_in_short_run(&self) -> bool {
        let is_short = |header: EagerHeader| header.len <= SHORT_BYTES && !header.is_bulk;
        self.open_sends() > 1 && self.eager.newest_header().is_some_and(is_short)
    }

    fn open_sends(&self) -> usize {
        self.sends.len() - self.free.len()
    }

    /// If the last send is eager, gives `copy` its address and the space for its replay copy.
    pub fn save_eager(&mut self, copy: impl FnOnce(u64, &mut [u8])) {
        self.eager.save(copy);
    }

    /// Records that the inline path has written all of that eager message to the kernel.
    pub fn on_eager_written(&mut self, number: u64) {
        (self.eager).mark_written(number as u32, |id| self.sends[usize::from(id)].waits = 0);
    }

    /// Whether a bulk path holds an eager message that the receiver has not acknowledged.
    pub(crate) fn has_unacknowledged_eager(&self) -> bool {
        self.schedule.has_unconfirmed_eager()
    }

    /// Whether a send has lacked room in the eager window since the last call.
    pub(crate) fn take_lack_of_window(&mut self) -> bool {
        std::mem::take(&mut self.lacked_window)
    }
}
