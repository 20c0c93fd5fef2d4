//! The thread that copies for all links. The driver starts one copy at a time, so more threads
//! would only queue, while one thread can put every link's chunks in a single batch.

use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rtrb::{Consumer, RingBuffer};

use super::Imports;
use super::reader::{Batch, ChunkReader};
use crate::error::{Error, Result};
use crate::protocol::{Chunk, PATH_CHUNKS, PathId};
use crate::runtime::{Handle, catch_panic};
use crate::sys::epoll::{READABLE, WRITABLE};
use crate::sys::process;
use crate::sys::staging::{MAX_TRANSFERS, Transfer};
use crate::transport::poller::{Poller, PollerThreads, Registration};
use crate::transport::stream::{Pipe, Targets};
use crate::transport::{Receiver, RecvPath};

/// How long a stream is polled after a chunk. The next chunk usually comes sooner than a sleeping
/// thread could be woken.
const SPIN: Duration = Duration::from_micros(200);

/// The thread starts with the first path.
#[derive(Default)]
pub struct Copier(Mutex<Option<PollerThreads<Stream>>>);

/// The receiving end of a CUDA IPC path. Dropping it is the fence.
pub struct MappedRecv {
    stream: Arc<Stream>,
    completions: Consumer<Chunk>,
}

struct Stream {
    registration: Registration<Self>,
    /// The copier holds this lock for as long as it touches the host's memory.
    reader: Mutex<Option<ChunkReader>>,
    /// Set by the fence, which the copier could otherwise starve of the lock.
    is_closing: AtomicBool,
    error: OnceLock<Error>,
}

/// A stream that the copier polls, and until when. The time is `None` once the stream is armed
/// again or has ended.
type Polled = (Arc<Stream>, Option<Instant>);

/// The streams that have chunks in a batch. A transfer's tag is an index into this array.
type Held<'a> = [Option<(&'a Stream, MutexGuard<'a, Option<ChunkReader>>)>; MAX_TRANSFERS];

impl Copier {
    /// Starts the thread, so that [`Copier::path`] cannot fail for want of it.
    pub fn start(&self, runtime: &Handle) -> Result<()> {
        self.poller(runtime).map(drop)
    }

    pub fn path(
        &self,
        runtime: &Handle,
        pipe: Pipe,
        targets: Arc<Targets>,
        imports: Arc<Imports>,
    ) -> Result<MappedRecv> {
        let (producer, completions) = RingBuffer::new(PATH_CHUNKS);
        let stream = Arc::new(Stream {
            registration: self.poller(runtime)?.registration(pipe.as_raw_fd()),
            reader: Mutex::new(Some(ChunkReader::new(pipe, targets, imports, producer))),
            is_closing: AtomicBool::new(false),
            error: OnceLock::new(),
        });
        let weak = Arc::downgrade(&stream);
        let path = MappedRecv {
            stream,
            completions,
        };
        // Chunks may have come already. The socket is always writable, so this wakes the copier.
        path.stream.registration.add(weak, WRITABLE)?;
        Ok(path)
    }

    fn poller(&self, runtime: &Handle) -> Result<Arc<Poller<Stream>>> {
        let mut running = self.0.lock();
        if let Some(running) = &*running {
            return Ok(running.poller.clone());
        }
        let poller = Poller::new()?;
        let (shared, runtime) = (poller.clone(), runtime.clone());
        let thread = process::spawn("braid-gpu".into(), move || work(&shared, &runtime))?;
        let threads = vec![thread];
        let running = running.insert(PollerThreads { poller, threads });
        Ok(running.poller.clone())
    }
}

impl RecvPath for MappedRecv {
    fn has_worker(&self) -> bool {
        true
    }

    fn poll(&mut self, path: PathId, receiver: &mut Receiver) -> Result<()> {
        // The error is read first, so that every chunk from before a failure is reported.
        let error = self.stream.error.get();
        while let Ok(chunk) = self.completions.pop() {
            receiver.on_chunk(path, chunk.slot, chunk.len, chunk.total())?;
        }
        error.cloned().map_or(Ok(()), Err)
    }
}

impl Drop for MappedRecv {
    fn drop(&mut self) {
        self.stream.is_closing.store(true, Ordering::Relaxed);
        let mut reader = self.stream.reader.lock();
        self.stream.registration.remove();
        *reader = None;
    }
}

fn work(poller: &Poller<Stream>, runtime: &Handle) {
    let (mut polled, mut batch) = (Vec::<Polled>::new(), Batch::default());
    loop {
        let limit = (!polled.is_empty()).then_some(Duration::ZERO);
        if !poller.wait::<16>(limit, |stream| polled.push((stream, Some(Instant::now())))) {
            return;
        }
        if let Err(error) = catch_panic("copying GPU memory", || serve(&mut polled, &mut batch)) {
            for (stream, _) in polled.drain(..) {
                stream.fail(error.clone());
            }
        }
        batch.transfers.clear();
        // Unmapping may wait for a kernel that waits for this thread.
        for mapping in batch.mappings.drain(..).filter_map(Arc::into_inner) {
            runtime.offload_and_forget(move || drop(mapping));
        }
        polled.retain(|(_, until)| until.is_some());
        // A full batch must not always leave out the same streams.
        if !polled.is_empty() {
            polled.rotate_left(1);
        }
    }
}

/// Collects one batch from the polled streams, copies it, and reports its chunks.
fn serve(polled: &mut [Polled], batch: &mut Batch) {
    let mut held: Held = [const { None }; MAX_TRANSFERS];
    let mut count = 0;
    let now = Instant::now();
    for (stream, until) in polled {
        if count == MAX_TRANSFERS || batch.transfers.len() == MAX_TRANSFERS {
            break;
        }
        let is_over = stream.is_closing.load(Ordering::Relaxed) || stream.error.get().is_some();
        let mut guard = (!is_over).then(|| stream.reader.lock());
        let Some(reader) = guard.as_mut().and_then(|guard| guard.as_mut()) else {
            *until = None;
            continue;
        };
        let earlier = batch.transfers.len();
        match reader.collect(batch, count) {
            Ok(true) => {
                *until = Some(now + SPIN);
                held[count] = guard.map(|guard| (&**stream, guard));
                count += 1;
            }
            Ok(false) if Some(now) >= *until && reader.pipe.request_wakeup() => {
                *until = None;
                if let Err(error) = stream.registration.arm(READABLE) {
                    stream.fail(error);
                }
            }
            Ok(false) => {}
            Err(error) => {
                batch.transfers.truncate(earlier);
                stream.fail(error);
            }
        }
    }
    copy(&batch.transfers, &held);
    for (stream, reader) in held.iter_mut().map_while(Option::as_mut) {
        if stream.error.get().is_none()
            && let Some(reader) = &mut **reader
            && let Err(error) = reader.deliver()
        {
            stream.fail(error);
        }
    }
}

impl Stream {
    fn fail(&self, error: Error) {
        let _ = self.error.set(error);
    }
}

/// Makes the copies, and fails each stream whose copy failed or whose source was revoked.
fn copy(batch: &[Transfer], held: &Held) {
    let is_permitted = |transfer: &Transfer| {
        let reader = held[transfer.tag].as_ref().and_then(|it| it.1.as_ref());
        reader.is_some_and(|reader| !reader.pipe.is_revoked())
    };
    for group in batch.chunk_by(|a, b| Arc::ptr_eq(a.mapping.stager(), b.mapping.stager())) {
        // SAFETY: the held streams' write guards cover the destinations, and each transfer suits
        // the stager of its mapping.
        let outcome = unsafe { group[0].mapping.stager().copy_across(group, &is_permitted) };
        let has_failed = |it: &&Transfer| outcome.is_err() || it.is_revoked.get();
        for transfer in group.iter().filter(has_failed) {
            if let Some((stream, _)) = &held[transfer.tag] {
                stream.fail(outcome.clone().err().unwrap_or_else(Error::source_revoked));
            }
        }
    }
}
