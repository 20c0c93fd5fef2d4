//! RDMA paths. One path is all the queue pairs of one rail.
//!
//! The receiver writes grants into a ring at the sender, and the sender writes each chunk straight
//! to its place.

mod activity;
mod bounce;
mod connect;
mod control_qp;
mod flow_test;
mod flush;
mod grants;
mod imm;
mod local_end;
mod loopback;
mod port_copier;
mod rails;
mod recv;
mod registered;
mod send;
mod states;
mod timing;

use std::io;
use std::sync::Arc;

pub use activity::Activity;
pub use bounce::Bounces;
pub use connect::{UnconnectedRail, accept_rail};
pub use control_qp::{ControlQp, PACKET_BYTES, UnconnectedControlQp};
pub use flush::{FLUSHES, Flusher};
pub use local_end::{LocalPort, ProbeHooks};
pub use loopback::Loopback;
pub use port_copier::PortCopier;
pub use rails::{QueuePairWork, RecvRails, SendRails};
pub(super) use recv::target_of;
pub use timing::{CallTimer, time_writes};

use crate::device::Port;
use crate::error::{Error, Result, Scope};
use crate::protocol::Striping;
use crate::settings::Settings;
use crate::sys::memlock;
use crate::sys::verbs::bindings::*;
use crate::sys::verbs::{Depths, Polled, QueuePair};

/// The inline size holds one grant. More would lengthen every entry of the send queue.
const INLINE_BYTES: u32 = 64;

pub fn striping(settings: &Settings, queue_pairs: u8) -> Striping {
    let (min_chunk, chunks_per_path) = if settings.ib_split_data {
        (0, queue_pairs.into())
    } else {
        (imm::MAX_CHUNK, 1)
    };
    Striping {
        inline: None,
        min_chunk,
        max_chunk: imm::MAX_CHUNK,
        chunks_per_path,
        window: 32 << 20,
        maps: false,
    }
}

/// A queue pair, with what it takes to explain its failure.
#[derive(Clone)]
struct Queue {
    pair: Arc<QueuePair>,
    port: Arc<Port>,
    /// A copy of the adapter's slot, which saves the data calls two loads.
    slot: usize,
    heeds_fatal_events: bool,
}

impl Queue {
    fn new(port: &Arc<Port>, settings: &Settings, sends: u32, receives: u32) -> Result<Self> {
        Ok(Self::several(port, settings, sends, receives, 1, false)?.remove(0))
    }

    /// The queue pairs share one completion queue.
    fn several(
        port: &Arc<Port>,
        settings: &Settings,
        sends: u32,
        receives: u32,
        count: u8,
        out_of_order: bool,
    ) -> Result<Vec<Self>> {
        let depths = Depths {
            sends,
            receives,
            inline_bytes: if settings.ib_inline { INLINE_BYTES } else { 0 },
            out_of_order,
        };
        let mut queues: Vec<Self> = Vec::with_capacity(count.into());
        // The completion queue that they share may be more than the adapter allows.
        let fewer = match count {
            1 => "",
            _ => "lower NCCL_IB_QPS_PER_CONNECTION at both ends, or ",
        };
        for _ in 0..count {
            let pair = match queues.first() {
                None => QueuePair::new(&port.adapter.context, depths, count),
                Some(first) => first.pair.sibling(depths),
            };
            let pair = pair.map_err(|cause| {
                Error::local(format!(
                    "cannot create a queue pair on {}: {cause}; {fewer}check the adapter's limit on \
                     queue pairs, and {}",
                    port.label(),
                    memlock::ADVICE
                ))
            })?;
            queues.push(Self {
                pair: Arc::new(pair),
                port: port.clone(),
                slot: port.adapter.slot,
                heeds_fatal_events: settings.ib_fatal_events,
            });
        }
        Ok(queues)
    }

    /// Destroys the queue pairs of a rail, and returns the first error. If one survives, the
    /// adapter may still touch the grant ring, which is then leaked.
    fn destroy_all<Ring>(queues: Vec<Self>, ring: Option<Ring>) -> io::Result<()> {
        let mut outcome = Ok(());
        for Self { pair, port, .. } in queues {
            outcome = outcome.and(match pair.destroy() {
                // The kernel has destroyed all that belonged to an adapter that it removed.
                Err(cause) if cause.raw_os_error() == Some(libc::EIO) && port.adapter.is_gone() => {
                    Ok(())
                }
                destroyed => destroyed,
            });
        }
        if outcome.is_err() {
            std::mem::forget(ring);
        }
        outcome
    }

    /// Polls, and reports each successful completion.
    #[inline(always)]
    fn poll(
        &self,
        batch: &mut [ibv_wc],
        completed: impl FnMut(&ibv_wc) -> Result<()>,
    ) -> Result<()> {
        let polled = self.pair.poll(batch);
        self.drain(batch, polled, completed)
    }

    /// Reports what a poll has found, and polls on while the batch is full. Errors and fatal events
    /// count only once nothing is left to report, since what the other queue pairs have
    /// acknowledged may have been reported sent.
    #[inline(always)]
    fn drain(
        &self,
        batch: &mut [ibv_wc],
        mut polled: Polled,
        mut completed: impl FnMut(&ibv_wc) -> Result<()>,
    ) -> Result<()> {
        let mut outcome = Ok(());
        while !polled.is_nothing() {
            let Some(completions) = polled.completions(batch) else {
                return Err(self.refused("poll completions", io::ErrorKind::Other.into()));
            };
            for completion in completions {
                match completion.status {
                    IBV_WC_SUCCESS => completed(completion)?,
                    _ if outcome.is_ok() => outcome = Err(self.failed(completion)),
                    _ => {}
                }
            }
            if completions.len() < batch.len() {
                return outcome;
            }
            polled = self.pair.poll(batch);
        }
        outcome.and_then(|()| self.check_fatal_events())
    }

    #[inline]
    fn check_fatal_events(&self) -> Result<()> {
        match self
            .pair
            .fatal_event()
            .get()
            .or_else(|| self.port.adapter.fatal_event.get())
        {
            Some(&(what, scope)) if self.heeds_fatal_events => {
                Err(self.fatal_error(what).scoped(scope))
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn fatal_error(&self, what: &str) -> Error {
        let port = self.port.label();
        Error::local(format!("on {port} {what}; see the kernel's log"))
    }

    #[cold]
    fn refused(&self, action: &str, cause: io::Error) -> Error {
        Error::os(format_args!("{action} on {}", self.port.label()), cause).scoped(Scope::Path)
    }

    #[cold]
    fn failed(&self, completion: &ibv_wc) -> Error {
        let (error, meaning): (fn(String) -> Error, _) = match completion.status {
            IBV_WC_RETRY_EXC_ERR => (Error::remote, "the peer's adapter does not answer"),
            IBV_WC_WR_FLUSH_ERR => (Error::remote, "the queue pair was stopped"),
            IBV_WC_REM_ACCESS_ERR => (
                Error::remote,
                "the peer refused a write; its buffer is no longer registered",
            ),
            IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR => (
                Error::remote,
                "the peer's adapter rejected a request; see its log",
            ),
            IBV_WC_LOC_PROT_ERR | IBV_WC_LOC_ACCESS_ERR => (
                Error::local,
                "the adapter cannot reach a buffer; with GPU memory, check PCI ACS and the IOMMU",
            ),
            _ => (Error::local, "see the kernel's log"),
        };
        let scope = match completion.status {
            IBV_WC_REM_ACCESS_ERR
            | IBV_WC_REM_INV_REQ_ERR
            | IBV_WC_REM_OP_ERR
            | IBV_WC_LOC_PROT_ERR
            | IBV_WC_LOC_ACCESS_ERR
            | IBV_WC_LOC_LEN_ERR => Scope::Access,
            _ => Scope::Path,
        };
        let (status, vendor) = (completion.status, completion.vendor_err);
        error(format!(
            "completion error {status} (vendor code {vendor:#x}) on {}: {meaning}",
            self.port.label()
        ))
        .scoped(scope)
    }
}
