//! The way to one rank, which is opened at its first use.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use once_cell::sync::OnceCell;

use crate::access::{Address, Failure, Node, Order, Session, Ticket};
use crate::error::{Error, Result};
use crate::protocol::handshake::ConnectHandle;
use crate::protocol::rma::{Denial, Purpose, Rank};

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

/// The low half of a ticket, which leaves room for a rank in a request. That is enough, since far
/// fewer orders are ever in flight.
#[derive(Clone, Copy)]
pub struct ShortTicket(pub u32);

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
        node: &Node,
        own_rank: Rank,
        orders: impl IntoIterator<Item = Order>,
    ) -> Result<ShortTicket> {
        let address = Address {
            peer: self.rank,
            purpose: Purpose::Tagged(0),
        };
        let open = || node.session(own_rank, address, &self.connect_handle, None);
        let Ticket(ticket) = self.session.get_or_try_init(open)?.submit(orders)?;
        self.newest.fetch_max(ticket, Relaxed);
        Ok(ShortTicket(ticket as u32))
    }

    /// For all orders so far, unless there have been none.
    pub fn newest(&self) -> Option<ShortTicket> {
        let newest = self.newest.load(Relaxed);
        (newest > 0).then_some(ShortTicket(newest as u32))
    }

    /// A denial is never pardoned: NCCL takes every error as final.
    pub fn is_done(&self, short: ShortTicket) -> Result<bool> {
        let ticket = widen(short, self.newest.load(Relaxed));
        let (session, ticket) = (self.session.get().zip(ticket))
            .ok_or_else(|| Error::argument("test was given a request that was never made"))?;
        match session.outcome(ticket) {
            None => Ok(false),
            Some(Ok(())) => Ok(true),
            Some(Err(failure)) => Err(self.explain(failure)),
        }
    }

    /// Ranks close at different times, so one that leaves with nothing under way is no error.
    pub fn lost_work(&self) -> Option<Error> {
        let session = self.session.get()?;
        match session.trouble()? {
            Failure::Broken(_) if session.unfinished() == 0 => None,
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
    fn explain(&self, failure: Failure) -> Error {
        let error = match failure {
            Failure::Broken(error) => return error,
            Failure::Denied(Denial::Stale) => Error::argument(
                "it has deregistered that window, or never registered it; see its log",
            ),
            failure => failure.into(),
        };
        error.context(format_args!(
            "a one-sided call to rank {} failed",
            self.rank
        ))
    }
}

/// The latest ticket with that low half.
fn widen(ShortTicket(low): ShortTicket, newest: u64) -> Option<Ticket> {
    let age = (newest as u32).wrapping_sub(low);
    newest.checked_sub(age.into()).map(Ticket)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_ticket_finds_its_whole_on_either_side_of_a_wrap() {
        let newest = (3 << 32) + 2;
        for ticket in newest - 5..=newest {
            assert_eq!(
                widen(ShortTicket(ticket as u32), newest),
                Some(Ticket(ticket))
            );
        }
        assert_eq!(widen(ShortTicket(8), 7), None);
    }
}
