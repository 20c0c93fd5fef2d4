//! The memory that all eager windows of a process may take together.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::{BLOCK_BYTES, MAX_WINDOW_BLOCKS};

/// A number of blocks that the sending and receiving ends of a process's links share equally.
#[derive(Default)]
pub struct EagerBudget {
    blocks: u32,
    usage: Mutex<Usage>,
}

#[derive(Default)]
struct Usage {
    held: u32,
    claimants: u32,
}

/// One end's part of the budget, which a drop gives back.
pub(crate) struct Claim {
    budget: Arc<EagerBudget>,
    held: u32,
    is_claimant: bool,
}

impl EagerBudget {
    /// A budget of that many bytes, rounded down to whole blocks.
    pub fn new(bytes: u64) -> Self {
        Self {
            blocks: u32::try_from(bytes / BLOCK_BYTES as u64).unwrap_or(u32::MAX),
            usage: Mutex::default(),
        }
    }

    fn usage(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Claim {
    pub fn new(budget: Arc<EagerBudget>) -> Self {
        Self {
            budget,
            held: 0,
            is_claimant: false,
        }
    }

    pub fn held(&self) -> u32 {
        self.held
    }

    /// Returns how many of the `wanted` blocks this end may use. It then holds those, or the
    /// `in_use` blocks if they are more, which must be no more than it held before.
    pub fn adjust(&mut self, wanted: u32, in_use: u32) -> u32 {
        let (total, mut usage) = (self.budget.blocks, self.budget.usage());
        usage.claimants -= u32::from(self.is_claimant);
        self.is_claimant = wanted > 0;
        usage.claimants += u32::from(self.is_claimant);
        usage.held -= self.held;
        let share = (total / usage.claimants.max(1)).clamp(1, MAX_WINDOW_BLOCKS);
        let allowed = wanted.min(share).min(total - usage.held);
        self.held = allowed.max(in_use);
        usage.held += self.held;
        allowed
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.adjust(0, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_claim_gets_its_share_once_the_earlier_one_has_drained() {
        let budget = Arc::new(EagerBudget::new(64 << 20));
        let [mut early, mut late] = [(); 2].map(|()| Claim::new(budget.clone()));
        assert_eq!(early.adjust(100, 0), 64);
        assert_eq!(late.adjust(100, 0), 0);
        assert_eq!((early.adjust(100, 60), late.adjust(100, 0)), (32, 4));
        assert_eq!((early.adjust(100, 20), late.adjust(100, 4)), (32, 32));
        drop(early);
        assert_eq!(late.adjust(100, 32), 64);
    }
}
