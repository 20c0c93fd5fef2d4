//! How the two ends of a channel connect.

use std::time::Duration;

use super::buffers::Buffers;
use super::peer::Peer;
use crate::api::{Communicator, Error, Rendezvous, Result, Transport, UniqueId};
use crate::rma::Timeout;

const MAX_CHUNK_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelOptions {
    /// The ends may differ in it.
    pub staging: Staging,
    /// The same at both ends, 1 MiB by default. Each end stages four chunks.
    pub chunk_bytes: usize,
    /// The one to insist on, the same at both ends.
    pub transport: Option<Transport>,
    /// One of the [`devices`](crate::devices).
    pub device: usize,
}

/// Where an end keeps the chunks that are on their way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Staging {
    /// For the blocking calls, which need no CUDA. The other two are for streams.
    #[default]
    Host,
    /// Host memory that the GPU can reach.
    Pinned,
    /// For GPUDirect RDMA and `cuda-ipc`, on which the data then never touches host memory.
    Gpu,
}

impl Default for ChannelOptions {
    fn default() -> Self {
        Self {
            staging: Staging::default(),
            chunk_bytes: 1 << 20,
            transport: None,
            device: 0,
        }
    }
}

pub fn connect(
    id: &UniqueId,
    rank: u32,
    options: &ChannelOptions,
    timeout: Duration,
) -> Result<(Buffers, Peer)> {
    if !(1..=MAX_CHUNK_BYTES).contains(&options.chunk_bytes) {
        return Err(Error::argument(format!(
            "a channel's chunks have 1 to {MAX_CHUNK_BYTES} bytes, not {}",
            options.chunk_bytes
        )));
    }
    let timeout = &mut Timeout::new(timeout);
    let rendezvous = Rendezvous::join_within(id, rank, 2, timeout)?;
    let (communicator, peer) = (
        Communicator::on_device(&rendezvous, options.device)?,
        1 - rank,
    );
    let mut connecting = match options.transport {
        Some(transport) => communicator.connect_over(peer, 0, transport),
        None => communicator.connect(peer, 0),
    };
    let connection = connecting.wait_within(timeout)?;
    let buffers = Buffers::new(&communicator, &connection, options)?;
    let peer = Peer::connect(connection, &buffers, timeout)?;
    Ok((buffers, peer))
}
