//! Sends and receives between two processes, for buffers that were never registered.
//!
//! A message is cut into chunks. A *executor*, which is a CUDA stream or the calling thread, copies each
//! into or out of a staging buffer, and the *proxy* on the agent's thread moves it between the two
//! ends' buffers. They wait for each other through the counters of `counters`.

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
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use self::batch::Batch;
use self::buffers::Buffers;
use self::executors::{StreamExecutor, ThreadExecutor};
use self::proxy::Proxy;
pub use self::setup::{ChannelOptions, Staging};
use super::progress_cell::ProgressCell;
use super::{Connection, Error, ErrorKind, Result, Transport, UniqueId};
use crate::memory::MemorySpec;
use crate::rma::Timeout;
use crate::sys::application::Stream;

/// How long a drop waits for streams to pass what they were given.
const LINGER: Duration = Duration::from_secs(3);
const LINGER_PAUSE: Duration = Duration::from_micros(100);

/// One end of a channel. The nth send at one end meets the nth receive at the other, and both must
/// have the same size. A send is complete once the peer's process has all of it; beyond two chunks,
/// that takes the peer's receive.
///
/// Any failure, a timeout too, ends the channel and releases its streams. So does dropping it, which
/// abandons what is not complete.
pub struct Channel {
    proxy: ProgressCell<Proxy>,
    buffers: ManuallyDrop<Arc<Buffers>>,
    connection: Connection,
    /// One for each direction, so that a stream gets transfers in the order of their numbers.
    enqueue_locks: [Mutex<()>; 2],
}

/// Memory that a CUDA stream can copy: a GPU's, or pinned.
#[derive(Clone, Copy, Debug)]
pub struct StreamBuffer {
    pub address: *mut c_void,
    pub size: usize,
}

impl Channel {
    /// Returns once ranks 0 and 1 have both joined. One of the two made the id. Unless the staging is
    /// [`Staging::Host`], the CUDA context of the streams must be current.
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

    /// As [`Connection::transport`].
    pub fn transport(&self) -> Transport {
        self.connection.transport()
    }

    /// Blocks until it is complete. The blocking calls are for an end with [`Staging::Host`].
    pub fn send(&self, bytes: &[u8], timeout: Duration) -> Result<()> {
        self.exchange(&[bytes], &mut [], timeout)
    }

    pub fn recv(&self, bytes: &mut [u8], timeout: Duration) -> Result<()> {
        self.exchange(&[], &mut [bytes], timeout)
    }

    /// A batch. Its sends and receives advance in step, so if it has both, the peer must connect them
    /// in one batch too. `timeout` is for all of it.
    pub fn exchange(
        &self,
        sends: &[&[u8]],
        receives: &mut [&mut [u8]],
        timeout: Duration,
    ) -> Result<()> {
        if self.buffers.context().is_some() {
            let message = "this end of the channel was joined for streams; give the call one, or \
                           join it with host staging";
            return Err(Error::new(ErrorKind::InvalidUsage, message));
        }
        let sent: Vec<_> = sends.iter().map(|bytes| bytes.len()).collect();
        let received: Vec<_> = receives.iter().map(|bytes| bytes.len()).collect();
        let batch = self.plan(&sent, &received)?;
        let mut executor =
            ThreadExecutor::new(&self.proxy, &self.buffers, sends, receives, timeout);
        self.execute(&batch, &mut executor)
    }

    /// Queues a send on a `cudaStream_t`. Work that follows on the stream waits until it is complete.
    ///
    /// # Safety
    /// As for [`exchange_on`](Self::exchange_on).
    pub unsafe fn send_on(&self, stream: *mut c_void, buffer: StreamBuffer) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.exchange_on(stream, &[buffer], &[]) }
    }

    /// # Safety
    /// As for [`exchange_on`](Self::exchange_on).
    pub unsafe fn recv_on(&self, stream: *mut c_void, buffer: StreamBuffer) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.exchange_on(stream, &[], &[buffer]) }
    }

    /// Queues a batch, as [`exchange`](Self::exchange) performs one. A stream cannot fail, so
    /// [`check`](Self::check) the channel after the stream has passed it, before trusting the data.
    ///
    /// # Safety
    /// The stream is one of the context in which the channel was joined. The buffers stay allocated,
    /// and are the stream's to use, until it has passed the batch.
    pub unsafe fn exchange_on(
        &self,
        stream: *mut c_void,
        sends: &[StreamBuffer],
        receives: &[StreamBuffer],
    ) -> Result<()> {
        let context = self.buffers.context().ok_or_else(|| {
            let message = "this channel stages in plain host memory, which a stream cannot reach; \
                           join it with pinned or GPU staging";
            Error::new(ErrorKind::InvalidUsage, message)
        })?;
        let (sent, received) = (sizes(sends, "send")?, sizes(receives, "receive")?);
        // SAFETY: the caller's promise.
        let mut executor = unsafe {
            let stream = Stream::borrow(context, stream)?;
            StreamExecutor::new(stream, &self.buffers, sends, receives)
        };
        let directions = self.enqueue_locks.iter().zip([sends, receives]);
        let used = directions.filter(|(_, buffers)| !buffers.is_empty());
        let _turns: Vec<_> = used.map(|(lock, _)| lock.lock()).collect();
        self.execute(&self.plan(&sent, &received)?, &mut executor)
    }

    /// The error that has ended the channel. It does not wait. A peer that has left is one only if a
    /// transfer needs it.
    pub fn check(&self) -> Result<()> {
        self.proxy.update(Proxy::check)?
    }

    /// Ends the channel if a transfer is not complete, as dropping it does. That releases streams, and
    /// other threads' calls.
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
            // If this fails too, the drop cannot tell that the executor is through.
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
        let mut linger = Timeout::new(LINGER);
        while self.buffers.context().is_some() && !self.buffers.counters.have_reached(planned) {
            if linger.next_sleep().is_none() {
                log::warn!(
                    "a channel was destroyed while a stream had yet to reach its transfers, so its \
                     buffers and connection stay until the process exits; synchronise first"
                );
                return;
            }
            thread::sleep(LINGER_PAUSE);
        }
        // SAFETY: this is their last use here, and no stream has any left.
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
