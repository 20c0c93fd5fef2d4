//! A channel's options, and the set-up of its two ends.

use std::time::Duration;

use super::buffers::Buffers;
use super::peer::Peer;
use crate::api::{Communicator, Error, Rendezvous, Result, Transport, UniqueId};
use crate::rma::Timeout;

const MAX_CHUNK_BYTES: usize = 1 << 30;

/// The options of [`Channel::join`](super::Channel::join).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChannelOptions {
    /// Where this end stages its chunks. The two ends may choose differently.
    pub staging: Staging,
    /// The size of a chunk, which must be the same at both ends. The default is 1 MiB, and each end
    /// stages four chunks.
    pub chunk_bytes: usize,
    /// The only transport that the channel may use, if any. Both ends must name the same.
    pub transport: Option<Transport>,
    /// The NIC, as an index into [`devices`](crate::devices).
    pub device: usize,
}

/// Where an end keeps the chunks that are in flight.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Staging {
    /// Plain host memory, for the blocking calls, which need no CUDA. The other two kinds are for
    /// streams.
    #[default]
    Host,
    /// Host memory that the GPU can reach.
    Pinned,
    /// GPU memory. With GPUDirect RDMA and `cuda-ipc`, the data then never touches host memory.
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
    let communicator = Communicator::on_device(&rendezvous, options.device)?;
    let mut connecting = communicator.open(1 - rank, 0, options.transport);
    let connection = connecting.wait_within(timeout)?;
    let buffers = Buffers::new(&communicator, &connection, options)?;
    let peer = Peer::connect(connection, &buffers, timeout)?;
    Ok((buffers, peer))
}
