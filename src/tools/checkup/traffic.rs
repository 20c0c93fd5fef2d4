//! Test traffic between two given NICs, on a link that never takes another route.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, TryRecvError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::link::{Incoming, RecvLink, SendLink};
use crate::memory::{MemorySpec, Region, Registrar};
use crate::protocol::{Buffer, RequestId};
use crate::sys::pages::Pages;
use crate::sys::verbs::Source;
use crate::sys::{process, sysfs};

const IN_FLIGHT: usize = 16;
const SMALLEST_MESSAGE: usize = 8 << 10;
const LARGEST_MESSAGE: usize = 2 << 20;
/// The messages in flight last about this long, so that a slow port builds no long queue.
const QUEUE_TIME: Duration = Duration::from_millis(10);
const PINGS: usize = 20;
const PING_TIME: Duration = Duration::from_millis(50);
/// A link that completes nothing for this long has stopped.
const STALL_TIME: Duration = Duration::from_secs(3);
/// An adapter counts no packets for a queue pair, so their number is taken from the largest MTU.
const RDMA_PACKET_BYTES: u64 = 4096;

/// The sending end of a test link.
pub struct Sender {
    // The link is dropped first, so that no path reads the memory afterwards.
    link: SendLink,
    memory: Memory,
    /// The RDMA port as `ADAPTER:PORT`, if the link runs on one.
    port: Option<String>,
    round_trip: Duration,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Throughput {
    pub bytes_per_second: f64,
    /// The packets that were sent, and those that had to be sent again. Not every adapter tells.
    pub packets: Option<[u64; 2]>,
}

/// Receives on every link that it is given, until that link's sender closes it.
pub(super) struct Sink {
    incoming: Option<mpsc::Sender<Incoming>>,
    thread: Option<JoinHandle<()>>,
}

struct Receiver {
    // The link is dropped first, so that no path writes the memory afterwards.
    link: RecvLink,
    memory: Memory,
    requests: VecDeque<RequestId>,
    posted: usize,
}

struct Memory {
    region: Arc<Region>,
    pages: Pages,
}

/// Spins while work keeps coming, and then sleeps, since a host may have fewer cores than links.
struct Backoff {
    last_work: Instant,
}

impl Sender {
    pub(super) fn new(link: SendLink, port: Option<String>) -> Result<Self> {
        Ok(Self {
            memory: Memory::new(link.registrar(), LARGEST_MESSAGE)?,
            link,
            port,
            round_trip: Duration::ZERO,
        })
    }

    /// The shortest time in which a small message was acknowledged.
    pub fn round_trip(&mut self) -> std::result::Result<Duration, String> {
        let (began, mut shortest) = (Instant::now(), Duration::MAX);
        for count in 0..PINGS {
            // The first messages wait for the receiver to post and for a stream to open.
            if count > 3 && began.elapsed() > PING_TIME {
                break;
            }
            let (sent, id) = wait(|| Ok(Some(Instant::now()).zip(self.send(8)?)))?;
            wait(|| self.link.test(id))?;
            shortest = shortest.min(sent.elapsed());
        }
        self.round_trip = shortest;
        Ok(shortest)
    }

    /// Keeps the link full for that long, and for some round trips more.
    pub fn stream(&self, time: Duration) -> std::result::Result<Throughput, String> {
        let (queue_time, retries) = (QUEUE_TIME.max(4 * self.round_trip), self.port_retries());
        // TCP and the size of the messages both need some round trips to grow.
        let measured_from = Instant::now() + (time / 4).max(40 * self.round_trip.min(time));
        let end = measured_from + time * 3 / 4;
        let (mut size, mut queued, mut measured, mut total) = (SMALLEST_MESSAGE, 0, 0, 0);
        let (mut open, mut backoff) = (VecDeque::new(), Backoff::new());
        while Instant::now() < end || total == 0 {
            while open.len() < IN_FLIGHT
                && let Some(id) = self.send(size).map_err(describe)?
            {
                queued += size;
                open.push_back((id, size, Instant::now(), queued));
            }
            let done = match open.front() {
                Some(&(id, ..)) => self.link.test(id).map_err(describe)?,
                None => None,
            };
            if let Some((_, len, sent, ahead)) = done.and_then(|_| open.pop_front()) {
                let rate = ahead as f64 / sent.elapsed().as_secs_f64();
                let fitting = (rate * queue_time.as_secs_f64()) as usize / IN_FLIGHT;
                // The constant part keeps a link from yielding for ever to a queue that holds up only
                // its acknowledgements.
                size = (fitting + SMALLEST_MESSAGE)
                    .min(2 * len)
                    .min(LARGEST_MESSAGE);
                (queued, total) = (queued - len, total + len as u64);
                measured += if Instant::now() >= measured_from {
                    len
                } else {
                    0
                };
            }
            backoff.pause_unless(done.is_some())?;
        }
        let retried =
            (self.port_retries().zip(retries)).map(|(now, then)| now.saturating_sub(then));
        Ok(Throughput {
            bytes_per_second: measured as f64 / measured_from.elapsed().as_secs_f64(),
            packets: match self.port {
                Some(_) => retried.map(|retried| [total / RDMA_PACKET_BYTES + retried, retried]),
                None => Some(self.link.tcp_packets()),
            },
        })
    }

    fn send(&self, len: usize) -> Result<Option<RequestId>> {
        let buffer = Buffer {
            // An eager send would be done before the receiver has it.
            is_batched: self.port.is_none(),
            ..self.memory.buffer(self.link.registrar(), 0, len)?
        };
        // SAFETY: the buffer is from the link's registrar, and the memory outlives the link.
        unsafe { self.link.send(0, buffer) }
    }

    fn port_retries(&self) -> Option<u64> {
        let (adapter, port) = self.port.as_ref()?.rsplit_once(':')?;
        sysfs::port_retries(adapter, port)
    }
}

impl Sink {
    pub fn start() -> Result<Self> {
        let (incoming, arrivals) = mpsc::channel();
        Ok(Self {
            incoming: Some(incoming),
            thread: Some(process::spawn("braid-sink".into(), move || {
                receive(&arrivals)
            })?),
        })
    }

    /// The sink ends only once every such function has been dropped.
    pub fn intake(&self) -> impl Fn(Incoming) + Send + Sync + use<> {
        let incoming = self.incoming.clone();
        move |link| _ = incoming.as_ref().map(|it| it.send(link))
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        self.incoming = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

fn receive(arrivals: &mpsc::Receiver<Incoming>) {
    let (mut opening, mut open) = (Vec::<Incoming>::new(), Vec::<Receiver>::new());
    let mut backoff = Backoff::new();
    loop {
        let arrival = match opening.len() + open.len() {
            0 => arrivals.recv().map_err(|_| TryRecvError::Disconnected),
            _ => arrivals.try_recv(),
        };
        match arrival {
            Ok(incoming) => opening.push(incoming),
            Err(TryRecvError::Disconnected) => return,
            Err(TryRecvError::Empty) => {}
        }
        // A link that fails here tells its sender, who reports it.
        opening.retain_mut(|incoming| match incoming.poll() {
            Ok(None) => true,
            outcome => {
                open.extend(outcome.ok().flatten().and_then(Receiver::new));
                false
            }
        });
        let mut has_worked = false;
        open.retain_mut(|receiver| receiver.poll().map(|it| has_worked |= it).is_ok());
        let _ = backoff.pause_unless(has_worked);
    }
}

impl Receiver {
    fn new(link: RecvLink) -> Option<Self> {
        let memory = Memory::new(link.registrar(), IN_FLIGHT * LARGEST_MESSAGE);
        Some(Self {
            memory: memory.map_err(|error| link.abort(error)).ok()?,
            link,
            requests: VecDeque::new(),
            posted: 0,
        })
    }

    /// Returns whether a message has arrived.
    fn poll(&mut self) -> Result<bool> {
        while self.requests.len() < IN_FLIGHT {
            let offset = self.posted % IN_FLIGHT * LARGEST_MESSAGE;
            let buffer = (self.memory).buffer(self.link.registrar(), offset, LARGEST_MESSAGE)?;
            // SAFETY: the buffer is from the link's registrar and in no other open request, and the
            // memory outlives the link.
            let Some(id) = unsafe { self.link.receive_one(0, buffer) }? else {
                break;
            };
            self.requests.push_back(id);
            self.posted += 1;
        }
        match self.requests.front() {
            Some(&id) if self.link.test(id, |_| {})? => Ok(self.requests.pop_front().is_some()),
            _ => Ok(false),
        }
    }
}

impl Memory {
    fn new(registrar: &Registrar, len: usize) -> Result<Self> {
        let pages = Pages::zeroed(len).map_err(|cause| Error::os("map a test buffer", cause))?;
        let spec = MemorySpec {
            range: MemorySpec::range_of(pages.address(), len as u64)?,
            declared_on_gpu: false,
            source: Source::Address,
            identity: None,
        };
        // SAFETY: the pages stay mapped until the region is deregistered, when this is dropped.
        let region = unsafe { registrar.register(spec) }?;
        Ok(Self { region, pages })
    }

    fn buffer(&self, registrar: &Registrar, offset: usize, len: usize) -> Result<Buffer> {
        registrar.locate(
            self.pages.address() + offset as u64,
            len,
            Some(&self.region),
        )
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.region.deregister();
    }
}

impl Backoff {
    const SPIN_TIME: Duration = Duration::from_micros(100);
    const LONGEST_PAUSE: Duration = Duration::from_millis(2);

    fn new() -> Self {
        let last_work = Instant::now();
        Self { last_work }
    }

    /// Fails once there has been no work for [`STALL_TIME`].
    fn pause_unless(&mut self, has_worked: bool) -> std::result::Result<(), String> {
        if has_worked {
            self.last_work = Instant::now();
        }
        let idle = self.last_work.elapsed();
        if idle > Self::SPIN_TIME {
            std::thread::sleep((idle / 2).min(Self::LONGEST_PAUSE));
        }
        match idle < STALL_TIME {
            true => Ok(()),
            false => Err(format!(
                "it connects, and then carries nothing for {STALL_TIME:?}"
            )),
        }
    }
}

fn wait<T>(mut poll: impl FnMut() -> Result<Option<T>>) -> std::result::Result<T, String> {
    let mut backoff = Backoff::new();
    loop {
        if let Some(outcome) = poll().map_err(describe)? {
            return Ok(outcome);
        }
        backoff.pause_unless(false)?;
    }
}

fn describe(error: Error) -> String {
    error.to_string()
}
