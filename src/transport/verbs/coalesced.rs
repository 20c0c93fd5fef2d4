//! One imm for the messages of a grouped receive, where each would take a write of its own.
//!
//! The receiver reports only the whole group, so it loses no time. A imm must follow its data on
//! one queue pair; if that fails first, the sender's account tells of the messages instead.

use super::imm::ImmData;

/// Messages of one group and one length that are posted, and whose imm is not.
#[derive(Clone, Copy, Default)]
pub struct CoalescedImm {
    /// The group's last.
    slot: u64,
    len: u32,
    members: u8,
}

impl CoalescedImm {
    pub fn is_empty(&self) -> bool {
        self.members == 0
    }

    /// Adds a message, if one imm can tell of it and of all the others.
    #[inline(always)]
    pub fn add(&mut self, slot: u64, followers: u8, len: u32) -> bool {
        let last = slot.wrapping_add(followers.into());
        let fits = match self.is_empty() {
            true => ImmData::can_coalesce(len),
            false => (last, len) == (self.slot, self.len),
        };
        if fits {
            (self.slot, self.len) = (last, len);
            self.members |= 1u8.wrapping_shl(followers.into());
        }
        fits
    }

    /// It must not be empty.
    #[inline(always)]
    pub fn take(&mut self) -> ImmData {
        ImmData::Coalesced {
            slot: self.slot as u8,
            len: self.len,
            members: std::mem::take(&mut self.members),
        }
    }
}
