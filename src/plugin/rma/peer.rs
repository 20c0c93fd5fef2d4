//! The session with one rank, which is opened at its first use.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::sync::OnceCell;

use crate::error::{Error, Result};
use crate::protocol::handshake::ConnectHandle;
use crate::protocol::rma::{Nak, Purpose, Rank};
use crate::rma::{Domain, OpError, Session, SessionId, Watermark, WorkRequest};

pub struct Peer {
    rank: Rank,
    connect_handle: ConnectHandle,
    session: OnceCell<Arc<Session>>,
    newest: AtomicU64,
    pub totals: Totals,
}

#[derive(Default)]
pub struct Totals {
    pub bytes_put: AtomicU64,
    pub bytes_got: AtomicU64,
    pub signals: AtomicU64,
}

/// The low half of a watermark, which leaves room for a rank in a request. The half is enough,
/// because far fewer than 2^32 work requests are ever in flight.
#[derive(Clone, Copy)]
pub struct ShortWatermark(pub u32);

impl Peer {
    pub fn new(rank: Rank, connect_handle: ConnectHandle) -> Self {
        Self {
            rank,
            connect_handle,
            session: OnceCell::new(),
            newest: AtomicU64::new(0),
            totals: Totals::default(),
        }
    }

    pub fn submit(
        &self,
        domain: &Domain,
        own_rank: Rank,
        requests: impl IntoIterator<Item = WorkRequest>,
    ) -> Result<ShortWatermark> {
        let id = SessionId {
            peer: self.rank,
            purpose: Purpose::Tagged(0),
        };
        let sessions = domain.sessions();
        let open = || sessions.open(own_rank, id, &self.connect_handle, None);
        let Watermark(watermark) = self.session.get_or_try_init(open)?.submit(requests)?;
        self.newest.fetch_max(watermark, Relaxed);
        Ok(ShortWatermark(watermark as u32))
    }

    /// Returns the watermark of all work requests so far, or `None` if there have been none.
    pub fn newest(&self) -> Option<ShortWatermark> {
        let newest = self.newest.load(Relaxed);
        (newest > 0).then_some(ShortWatermark(newest as u32))
    }

    /// A NAK is never cleared, because NCCL takes every error as final.
    pub fn is_done(&self, short: ShortWatermark) -> Result<bool> {
        let watermark = widen(short, self.newest.load(Relaxed));
        let (session, watermark) = (self.session.get().zip(watermark))
            .ok_or_else(|| Error::argument("test was given a request that was never made"))?;
        match session.outcome(watermark) {
            None => Ok(false),
            Some(Ok(())) => Ok(true),
            Some(Err(failure)) => Err(self.explain(failure)),
        }
    }

    /// Ranks close at different times, so a peer that leaves with nothing in flight is no error.
    pub fn unreported_error(&self) -> Option<Error> {
        let session = self.session.get()?;
        match session.first_error()? {
            OpError::Broken(_) if session.unfinished() == 0 => None,
            failure => Some(self.explain(failure)),
        }
    }

    pub fn log_totals(&self) {
        if self.session.get().is_some() {
            log::info!(
                "one-sided calls to rank {}: {} bytes put, {} bytes got, {} signals",
                self.rank,
                self.totals.bytes_put.load(Relaxed),
                self.totals.bytes_got.load(Relaxed),
                self.totals.signals.load(Relaxed),
            );
        }
    }

    #[cold]
    fn explain(&self, failure: OpError) -> Error {
        let error = match failure {
            OpError::Broken(error) => return error,
            OpError::Denied(Nak::Stale) => Error::argument(
                "it has deregistered that window, or never registered it; see its log",
            ),
            failure => failure.into(),
        };
        let rank = self.rank;
        error.context(format_args!("a one-sided call to rank {rank} failed"))
    }
}

/// Returns the latest watermark that has that low half.
fn widen(ShortWatermark(low): ShortWatermark, newest: u64) -> Option<Watermark> {
    let age = (newest as u32).wrapping_sub(low);
    newest.checked_sub(age.into()).map(Watermark)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_watermark_is_widened_on_either_side_of_a_wrap() {
        let newest = (3 << 32) + 2;
        for watermark in newest - 5..=newest {
            assert_eq!(
                widen(ShortWatermark(watermark as u32), newest),
                Some(Watermark(watermark))
            );
        }
        assert_eq!(widen(ShortWatermark(8), 7), None);
    }
}
