//! One end of a channel, with the same calls for blocking and for a stream.

use braid::{Channel, ChannelOptions, Result, Staging, StreamBuffer};
use testkit::mock::{Memory, Stream};
use testkit::{PATIENCE, assert_same, eventually};

use crate::rank::Rank;

pub const CHUNK: usize = 48 << 10;
pub const STAGINGS: [Staging; 3] = [Staging::Host, Staging::Pinned, Staging::Gpu];
/// Lies after each GPU buffer, and must stay.
const GUARD: [u8; 8] = [0xee; 8];

pub struct End<'a> {
    pub channel: Channel,
    pub stream: Stream<'a>,
    rank: &'a Rank,
    staging: Staging,
}

pub fn options(rank: &Rank, staging: Staging) -> ChannelOptions {
    ChannelOptions {
        staging,
        chunk_bytes: CHUNK,
        transport: Some(rank.transport),
        ..ChannelOptions::default()
    }
}

impl<'a> End<'a> {
    pub fn join(rank: &'a Rank, staging: Staging) -> Self {
        let options = options(rank, staging);
        let channel = Channel::join(&rank.share_id(), rank.number, &options, PATIENCE).unwrap();
        assert_eq!(channel.transport(), rank.transport);
        Self {
            channel,
            stream: rank.gpu.create_stream(),
            rank,
            staging,
        }
    }

    /// Returns what was received, once the batch is complete.
    pub fn exchange(&self, sends: &[Vec<u8>], sizes: &[usize]) -> Result<Vec<Vec<u8>>> {
        let mut received: Vec<_> = sizes.iter().map(|&size| vec![0; size]).collect();
        if self.staging == Staging::Host {
            let sends: Vec<_> = sends.iter().map(Vec::as_slice).collect();
            let mut receives: Vec<_> = received.iter_mut().map(Vec::as_mut_slice).collect();
            self.channel.exchange(&sends, &mut receives, PATIENCE)?;
            return Ok(received);
        }
        let [sends, receives] =
            [sends, &received].map(|all| all.iter().map(|it| self.upload(it)).collect::<Vec<_>>());
        self.queue(self.stream, &sends, &receives)?;
        synchronize(self.stream);
        self.channel.check()?;
        Ok(receives.iter().map(|it| self.download(it)).collect())
    }

    pub fn queue(
        &self,
        on: Stream,
        sends: &[StreamBuffer],
        receives: &[StreamBuffer],
    ) -> Result<()> {
        // SAFETY: the mock's streams and our buffers last as long as the process.
        unsafe { self.channel.exchange_on(on.handle(), sends, receives) }
    }

    pub fn upload(&self, bytes: &[u8]) -> StreamBuffer {
        let (gpu, size) = (&self.rank.gpu, bytes.len());
        let address = gpu.alloc(Memory::Device, size + GUARD.len());
        gpu.write(address, &[bytes, &GUARD].concat());
        let address = address.cast();
        StreamBuffer { address, size }
    }

    pub fn download(&self, buffer: &StreamBuffer) -> Vec<u8> {
        let mut bytes = (self.rank.gpu).read(buffer.address.cast(), buffer.size + GUARD.len());
        assert_same(&bytes.split_off(buffer.size), &GUARD);
        bytes
    }
}

#[track_caller]
pub fn synchronize(stream: Stream) {
    eventually("the stream", || stream.is_idle());
}
