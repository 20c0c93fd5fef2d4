//! Sends and receives between two processes, for buffers that were never registered.
//!
//! A message is cut into chunks. An *executor*, which is a CUDA stream or the calling thread,
//! copies each chunk into or out of a staging buffer. The *proxy* runs on the progress thread, and
//! moves the chunk between the two ends' staging buffers. The two wait for each other on shared
//! counters.

mod batch;
mod buffers;
mod counters;
mod executors;
mod peer;
mod proxy;
mod setup;

use std::ffi::c_void;
use std::fmt;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::batch::Batch;
use self::buffers::Buffers;
use self::executors::{StreamExecutor, ThreadExecutor};
use self::proxy::Proxy;
pub use self::setup::{ChannelOptions, Staging};
use super::progress_cell::{ProgressCell, Work};
use super::{Connection, Error, Result, Transport, UniqueId};
use crate::memory::MemorySpec;
use crate::rma::Timeout;
use crate::sys::application::Stream;

/// How long a drop waits for streams to finish the transfers that were queued on them.
const LINGER: Duration = Duration::from_secs(3);

/// One end of a channel. The nth send at one end matches the nth receive at the other, and both
/// must have the same size. A send is complete once the peer's process has all of its bytes. For
/// more than two chunks, that requires the peer's receive.
///
/// Any failure, including a timeout, ends the channel and releases its streams. Dropping the
/// channel does the same, and abandons the transfers that are not complete.
pub struct Channel {
    proxy: ProgressCell<Proxy>,
    buffers: ManuallyDrop<Arc<Buffers>>,
    connection: Connection,
    /// Each direction has a lock, so that a stream gets transfers in the order of their chunk
    /// numbers.
    enqueue_locks: [Mutex<()>; 2],
}

/// Memory that a CUDA stream can copy, which is GPU memory or pinned host memory.
#[derive(Clone, Copy, Debug)]
pub struct StreamBuffer {
    /// The address of the first byte.
    pub address: *mut c_void,
    /// The number of bytes.
    pub size: usize,
}

impl Channel {
    /// Returns once ranks 0 and 1 have both joined. One of the two must have made the id. Unless
    /// the staging is [`Staging::Host`], the CUDA context of the streams must be current.
    pub fn join(
        id: &UniqueId,
        rank: u32,
        options: &ChannelOptions,
        timeout: Duration,
    ) -> Result<Self> {
        let (buffers, peer) = setup::connect(id, rank, options, timeout)?;
        let (buffers, connection) = (Arc::new(buffers), peer.connection.clone());
        let proxy = Proxy::new(buffers.clone(), peer);
        Ok(Self {
            proxy: ProgressCell::start(&connection.domain, proxy),
            buffers: ManuallyDrop::new(buffers),
            connection,
            enqueue_locks: Default::default(),
        })
    }

    /// Returns the channel's transport, as [`Connection::transport`] does.
    pub fn transport(&self) -> Transport {
        self.connection.transport()
    }

    /// Sends `bytes`, and blocks until the send is complete. The blocking calls need
    /// [`Staging::Host`].
    pub fn send(&self, bytes: &[u8], timeout: Duration) -> Result<()> {
        self.exchange(&[bytes], &mut [], timeout)
    }

    /// Blocks until the next message has been received into `bytes`.
    pub fn recv(&self, bytes: &mut [u8], timeout: Duration) -> Result<()> {
        self.exchange(&[], &mut [bytes], timeout)
    }

    /// Runs a batch of sends and receives, and blocks until all are complete. The two directions
    /// advance in step, so if the batch has both, the peer must match them in one batch too.
    /// `timeout` bounds the whole batch.
    pub fn exchange(
        &self,
        sends: &[&[u8]],
        receives: &mut [&mut [u8]],
        timeout: Duration,
    ) -> Result<()> {
        if self.buffers.context().is_some() {
            let message = "this end of the channel was joined for streams; give the call one, or \
                           join it with host staging";
            return Err(Error::usage(message));
        }
        let sent: Vec<_> = sends.iter().map(|bytes| bytes.len()).collect();
        let received: Vec<_> = receives.iter().map(|bytes| bytes.len()).collect();
        let batch = self.plan(&sent, &received)?;
        let mut executor = ThreadExecutor {
            proxy: &self.proxy,
            buffers: &self.buffers,
            sends,
            receives,
            timeout: Timeout::new(timeout),
        };
        self.execute(&batch, &mut executor)
    }

    /// Queues a send on a `cudaStream_t`. Later work on the stream waits until the send is
    /// complete.
    ///
    /// # Safety
    /// As for [`exchange_on`](Self::exchange_on).
    pub unsafe fn send_on(&self, stream: *mut c_void, buffer: StreamBuffer) -> Result<()> {
        // SAFETY: the stream belongs to the channel's context, and the buffer outlives the
        // transfer.
        unsafe { self.exchange_on(stream, &[buffer], &[]) }
    }

    /// Queues a receive on a `cudaStream_t`. Later work on the stream waits for the data.
    ///
    /// # Safety
    /// As for [`exchange_on`](Self::exchange_on).
    pub unsafe fn recv_on(&self, stream: *mut c_void, buffer: StreamBuffer) -> Result<()> {
        // SAFETY: the stream belongs to the channel's context, and the buffer outlives the
        // transfer.
        unsafe { self.exchange_on(stream, &[], &[buffer]) }
    }

    /// Queues a batch like that of [`exchange`](Self::exchange) on a stream. A stream cannot report
    /// a failure, so [`check`](Self::check) the channel after the stream has passed the batch,
    /// before trusting the data.
    ///
    /// # Safety
    /// The stream belongs to the context in which the channel was joined. The buffers stay
    /// allocated, and only the stream uses them, until the stream has passed the batch.
    pub unsafe fn exchange_on(
        &self,
        stream: *mut c_void,
        sends: &[StreamBuffer],
        receives: &[StreamBuffer],
    ) -> Result<()> {
        let context = self.buffers.context().ok_or_else(|| {
            let message = "this channel stages in plain host memory, which a stream cannot reach; \
                           join it with pinned or GPU staging";
            Error::usage(message)
        })?;
        let (sent, received) = (sizes(sends, "send")?, sizes(receives, "receive")?);
        // SAFETY: the stream belongs to `context`, and may use the buffers until it has passed the
        // batch.
        let mut executor = unsafe {
            let stream = Stream::borrow(context, stream)?;
            StreamExecutor::new(stream, &self.buffers, sends, receives)
        };
        let directions = self.enqueue_locks.iter().zip([sends, receives]);
        let used = directions.filter(|(_, buffers)| !buffers.is_empty());
        let _guards: Vec<_> = used.map(|(lock, _)| lock.lock()).collect();
        self.execute(&self.plan(&sent, &received)?, &mut executor)
    }

    /// Returns the error that has ended the channel, without waiting. A peer that has left counts
    /// as an error only if a transfer needs that peer.
    pub fn check(&self) -> Result<()> {
        self.proxy.update(Proxy::check)?
    }

    /// Ends the channel if a transfer is not complete, as dropping the channel does. That releases
    /// the streams and the calls of other threads.
    pub fn abandon(&self) {
        let _ = self.proxy.update(Proxy::close);
    }

    fn plan<'a>(&self, sends: &'a [usize], receives: &'a [usize]) -> Result<Batch<'a>> {
        self.proxy.update(|proxy| proxy.plan(sends, receives))?
    }

    fn execute(&self, batch: &Batch, executor: &mut impl batch::Executor) -> Result<()> {
        let outcome = batch.execute(executor);
        if let Err(error) = &outcome {
            self.proxy.update(|proxy| proxy.fail(error.clone()))?;
            // If this fails too, the drop cannot tell that the executor has finished, and leaks the
            // buffers.
            let _ = batch.skip(executor);
        }
        outcome
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let Ok(planned) = self.proxy.update(Proxy::close) else {
            return;
        };
        let has_streams = self.buffers.context().is_some();
        let have_passed = || self.buffers.counters.have_reached(planned);
        if has_streams && !Timeout::new(LINGER).poll_until(have_passed) {
            log::warn!(
                "a channel was destroyed while a stream had yet to reach its transfers, so its \
                 buffers and connection stay until the process exits; synchronise first"
            );
            return;
        }
        // SAFETY: the buffers are dropped only here, and every stream has finished with them.
        unsafe { ManuallyDrop::drop(&mut self.buffers) };
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.connection).finish()
    }
}

fn sizes(buffers: &[StreamBuffer], what: &str) -> Result<Vec<usize>> {
    let size = |(index, buffer): (usize, &StreamBuffer)| {
        let range = MemorySpec::range_of(buffer.address as u64, buffer.size as u64);
        range.map_err(|error| Error::from(error).context(format_args!("{what} {index}")))?;
        Ok(buffer.size)
    };
    buffers.iter().enumerate().map(size).collect()
}
