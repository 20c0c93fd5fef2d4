//! Keeps a rank's keys in step with its peers' when one of its registrations fails.
//!
//! A key is the number of a collective registration. For one of those the host may call up to three
//! times: twice with a dma-buf, and then without. However those calls end, they use up one key.

use std::sync::Arc;

use crate::error::Result;
use crate::memory::MemorySpec;
use crate::protocol::rma::Rights;
use crate::rma::{Domain, Registration};
use crate::sys::verbs::Source;

const DMA_BUF_ATTEMPTS: usize = 2;

#[derive(Clone, Copy)]
pub struct Attempt {
    pub address: usize,
    pub size: usize,
    pub has_dma_buf: bool,
}

/// The failed attempts at the key that is next.
#[derive(Default)]
pub struct Keys(Vec<Attempt>);

impl Keys {
    pub fn attempt(
        &mut self,
        domain: &Arc<Domain>,
        attempt: Attempt,
        register: impl FnOnce() -> Result<Registration>,
    ) -> Result<Registration> {
        if !self.may_be_retried_by(attempt) {
            self.give_up(domain)?;
        }
        let outcome = register();
        match outcome {
            Ok(_) => self.0.clear(),
            Err(_) => self.0.push(attempt),
        }
        if outcome.is_err() && !attempt.has_dma_buf {
            self.give_up(domain)?;
        }
        outcome
    }

    fn may_be_retried_by(&self, next: Attempt) -> bool {
        let is_repeated =
            |it: &Attempt| it.has_dma_buf && (it.address, it.size) == (next.address, next.size);
        self.0.iter().all(is_repeated) && (!next.has_dma_buf || self.0.len() < DMA_BUF_ATTEMPTS)
    }

    /// Peers that name the key are denied from now on.
    fn give_up(&mut self, domain: &Arc<Domain>) -> Result<()> {
        let nothing = MemorySpec {
            range: 0..0,
            declared_on_gpu: false,
            source: Source::Address,
            identity: None,
        };
        // SAFETY: it is no memory.
        drop(unsafe { domain.register(&nothing, Rights::default()) }?);
        self.0.clear();
        Ok(())
    }
}
