//! The thread that copies for all links. The driver starts one copy at a time, so more threads
//! would only queue for it, where one can put every link's chunks in a single batch.

use std::collections::HashMap;
use std::os::fd::AsRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use rtrb::{Consumer, RingBuffer};

use super::Imports;
use super::reader::{Batch, ChunkReader};
use crate::error::{Error, Result};
use crate::protocol::{Chunk, PATH_CHUNKS, PathId};
use crate::runtime::Handle;
use crate::sys::epoll::{self, Epoll, ONCE, READABLE, WRITABLE};
use crate::sys::process;
use crate::sys::staging::{MAX_TRANSFERS, Transfer};
use crate::transport::stream::{Pipe, Targets};
use crate::transport::{Receiver, RecvPath};

/// After a chunk the next is usually nearer than a sleeping thread could be woken.
const SPIN: Duration = Duration::from_micros(200);

/// The thread starts with the first path.
#[derive(Default)]
pub struct Copier(Mutex<Option<(Arc<Shared>, JoinHandle<()>)>>);

pub struct MappedRecv {
    stream: Arc<Stream>,
    shared: Arc<Shared>,
    completions: Consumer<Chunk>,
}

struct Shared {
    runtime: Handle,
    epoll: Epoll,
    streams: Mutex<HashMap<u64, Arc<Stream>>>,
    next_token: AtomicU64,
}

struct Stream {
    token: u64,
    /// The thread holds the lock for as long as it touches the host's memory.
    reader: Mutex<Option<ChunkReader>>,
    /// Keeps the thread from taking that lock again and again.
    is_leaving: AtomicBool,
    error: OnceLock<Error>,
}

/// A stream that is looked at without being woken, until then. `None` once it sleeps or has ended.
type Awake = (Arc<Stream>, Option<Instant>);

/// The streams that have chunks in a batch. A transfer's tag is a position here.
type Held<'a> = [Option<(&'a Stream, MutexGuard<'a, Option<ChunkReader>>)>; MAX_TRANSFERS];

impl Copier {
    /// Starts the thread, so that [`Copier::path`] cannot fail for want of it.
    pub fn start(&self, runtime: &Handle) -> Result<()> {
        self.shared(runtime).map(drop)
    }

    pub fn path(
        &self,
        runtime: &Handle,
        pipe: Pipe,
        targets: Arc<Targets>,
        imports: Arc<Imports>,
    ) -> Result<MappedRecv> {
        let (shared, fd) = (self.shared(runtime)?, pipe.as_raw_fd());
        let (producer, completions) = RingBuffer::new(PATH_CHUNKS);
        let stream = Arc::new(Stream {
            token: shared.next_token.fetch_add(1, Ordering::Relaxed),
            reader: Mutex::new(Some(ChunkReader::new(pipe, targets, imports, producer))),
            is_leaving: AtomicBool::new(false),
            error: OnceLock::new(),
        });
        shared.streams.lock().insert(stream.token, stream.clone());
        // Chunks may have come already, and the socket is always writable.
        let added = shared.epoll.add(fd, WRITABLE | ONCE, stream.token);
        let path = MappedRecv {
            stream,
            shared,
            completions,
        };
        added.map_err(|cause| Error::os("watch a stream", cause))?;
        Ok(path)
    }

    fn shared(&self, runtime: &Handle) -> Result<Arc<Shared>> {
        let mut running = self.0.lock();
        if let Some((shared, _)) = &*running {
            return Ok(shared.clone());
        }
        let shared = Arc::new(Shared {
            runtime: runtime.clone(),
            epoll: Epoll::new().map_err(|cause| Error::os("create an epoll instance", cause))?,
            streams: Mutex::default(),
            next_token: AtomicU64::new(0),
        });
        let served = shared.clone();
        let thread = process::spawn("braid-gpu".into(), move || served.work())?;
        Ok(running.insert((shared, thread)).0.clone())
    }
}

impl Drop for Copier {
    fn drop(&mut self) {
        if let Some((shared, thread)) = self.0.get_mut().take() {
            shared.epoll.ring();
            let _ = thread.join();
        }
    }
}

impl RecvPath for MappedRecv {
    fn poll(&mut self, path: PathId, receiver: &mut Receiver) -> Result<()> {
        // Read first, so that all that arrived before a failure is reported before it.
        let error = self.stream.error.get();
        while let Ok(chunk) = self.completions.pop() {
            receiver.on_chunk(path, chunk.slot, chunk.len, chunk.total())?;
        }
        error.cloned().map_or(Ok(()), Err)
    }
}

impl Drop for MappedRecv {
    fn drop(&mut self) {
        self.stream.is_leaving.store(true, Ordering::Relaxed);
        self.shared.streams.lock().remove(&self.stream.token);
        if let Some(reader) = self.stream.reader.lock().take() {
            self.shared.epoll.remove(reader.pipe.as_raw_fd());
        }
    }
}

impl Shared {
    fn work(&self) {
        let (mut awake, mut batch) = (Vec::<Awake>::new(), Batch::default());
        loop {
            let limit = (!awake.is_empty()).then_some(Duration::ZERO);
            for token in self.epoll.wait::<16>(limit) {
                if token == epoll::DOORBELL {
                    return;
                }
                let stream = self.streams.lock().get(&token).cloned();
                awake.extend(stream.map(|stream| (stream, Some(Instant::now()))));
            }
            if catch_unwind(AssertUnwindSafe(|| self.serve(&mut awake, &mut batch))).is_err() {
                let error =
                    Error::local("the thread that copies GPU memory panicked; please report this");
                awake.drain(..).for_each(|(it, _)| it.fail(error.clone()));
            }
            batch.transfers.clear();
            // Unmapping may wait for a kernel that waits for this thread.
            for mapping in batch.mappings.drain(..).filter_map(Arc::into_inner) {
                self.runtime.offload_and_forget(move || drop(mapping));
            }
            awake.retain(|(_, until)| until.is_some());
            // A full batch must not always leave out the same streams.
            let turn = awake.len().min(1);
            awake.rotate_left(turn);
        }
    }

    fn serve(&self, awake: &mut [Awake], batch: &mut Batch) {
        let (mut held, mut count): (Held, _) = ([const { None }; MAX_TRANSFERS], 0);
        let now = Instant::now();
        for (stream, until) in awake {
            if count == MAX_TRANSFERS || batch.transfers.len() == MAX_TRANSFERS {
                break;
            }
            let is_over = stream.is_leaving.load(Ordering::Relaxed) || stream.error.get().is_some();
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
                    let armed =
                        (self.epoll).rearm(reader.pipe.as_raw_fd(), READABLE | ONCE, stream.token);
                    armed.unwrap_or_else(|cause| stream.fail(Error::os("watch a stream", cause)));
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
            if let Some(reader) = reader.as_mut().filter(|_| stream.error.get().is_none()) {
                reader.deliver().unwrap_or_else(|error| stream.fail(error));
            }
        }
    }
}

impl Stream {
    fn fail(&self, error: Error) {
        let _ = self.error.set(error);
    }
}

/// Fails the streams whose transfers come to nothing.
fn copy(batch: &[Transfer], held: &Held) {
    let is_permitted = |transfer: &Transfer| {
        let reader = held[transfer.tag].as_ref().and_then(|it| it.1.as_ref());
        reader.is_some_and(|reader| !reader.pipe.is_revoked())
    };
    for group in batch.chunk_by(|a, b| Arc::ptr_eq(a.mapping.stager(), b.mapping.stager())) {
        // SAFETY: the held streams' guards cover the destinations, and each transfer suits the
        // stager of its mapping.
        let outcome = unsafe { group[0].mapping.stager().copy_across(group, &is_permitted) };
        for transfer in group
            .iter()
            .filter(|it| outcome.is_err() || it.is_revoked.get())
        {
            if let Some((stream, _)) = &held[transfer.tag] {
                stream.fail(outcome.clone().err().unwrap_or_else(Error::source_revoked));
            }
        }
    }
}
