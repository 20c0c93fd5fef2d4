//! Bounce buffers in host memory, for polled receives through a standby that is far from the GPU.
//!
//! A write that crosses a CPU may reach the GPU in pieces, an LL128 flag ahead of its line. So the
//! sender is granted a bounce buffer instead, and the whole message then takes an ordered copy.

mod copier;

use std::collections::HashMap;
use std::convert::identity;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures_lite::StreamExt;
use parking_lot::Mutex;

use self::copier::{Copier, Message};
use super::LocalPort;
use crate::device::Adapter;
use crate::error::{Error, Result, Scope};
use crate::memory;
use crate::protocol::{Buffer, Sealed, Target};
use crate::runtime::{Handle, Task};
use crate::sys::memlock;
use crate::sys::pages::Pages;
use crate::sys::verbs::bindings::*;
use crate::sys::verbs::{MemoryRegion, Source};
use crate::transport::{FenceJob, Receiver};

const MIN_BYTES: usize = 64 << 10;
/// With default settings, no LL or LL128 buffer of NCCL or RCCL is longer.
const USUAL_POLLED_BYTES: u32 = 8 << 20;
/// A working adapter registers the largest buffer well within this.
const REGISTRATION_TIME: Duration = Duration::from_secs(10);

/// The bounce buffers of one path set. They are made as receives need them, and are used again.
pub struct Bounces {
    /// A longer receive is not polled, even if the host does not say so.
    longest_polled: u32,
    worker: Arc<Worker>,
    /// A data call may not wait for the lock of the offload threads, so a task hands the jobs on.
    jobs: UnboundedSender<Job>,
    _task: Task<()>,
    /// It is taken only under the link's lock, so no data call waits for it.
    state: Mutex<State>,
}

struct State {
    free: Vec<BounceBuffer>,
    /// The granted buffers, by slot.
    exposed: HashMap<u64, (Buffer, BounceBuffer)>,
    is_allocating: bool,
    outcomes: UnboundedReceiver<Result<Outcome>>,
}

/// Does what may block.
struct Worker {
    /// The adapter of each rail.
    adapters: Vec<Arc<Adapter>>,
    runtime: Handle,
    copier: Copier,
}

enum Job {
    Allocate(usize),
    Copy(Message),
}

enum Outcome {
    Allocated(Vec<BounceBuffer>),
    Copied(Message),
}

/// Dropping it does not block.
struct BounceBuffer {
    pages: Arc<Pages>,
    len: usize,
    /// One registration for each adapter, which several rails may share.
    regions: Vec<(Arc<Adapter>, MemoryRegion)>,
}

impl Bounces {
    pub fn new(rails: &[LocalPort]) -> Self {
        let LocalPort {
            runtime, settings, ..
        } = &rails[0];
        let worker = Arc::new(Worker {
            adapters: rails.iter().map(|it| it.port.adapter.clone()).collect(),
            runtime: runtime.clone(),
            copier: Copier::new(&rails[0]),
        });
        let ((jobs, mut queued), (report, outcomes)) = (mpsc::unbounded(), mpsc::unbounded());
        let (serving, report_panic) = (worker.clone(), report.clone());
        let serve = async move {
            while let Some(job) = queued.next().await {
                let _ = report.unbounded_send(serving.run(job).await);
            }
        };
        let on_panic = move |error| _ = report_panic.unbounded_send(Err(error));
        Self {
            longest_polled: (settings.ll_buffer.max(settings.ll128_buffer)).max(USUAL_POLLED_BYTES),
            _task: runtime.spawn_guarded("serving bounce buffers", serve, on_panic),
            worker,
            jobs,
            state: Mutex::new(State {
                free: Vec::new(),
                exposed: HashMap::new(),
                is_allocating: false,
                outcomes,
            }),
        }
    }

    /// Makes a bounce buffer for each of those receive buffers that needs one, before the paths are
    /// used. Returns `None` if none does.
    pub fn reserve(
        self: Arc<Self>,
        buffers: Vec<Buffer>,
    ) -> Option<impl Future<Output = Result<()>>> {
        let lens = Vec::from_iter(buffers.into_iter().filter_map(|it| self.room_for(&it)));
        (!lens.is_empty()).then_some(async move {
            let made = self.worker.allocate(lens).await?;
            self.state.lock().free.extend(made);
            Ok(())
        })
    }

    /// The size of the buffer's bounce buffer, if it needs one. There are few sizes, so that most
    /// receives find one.
    fn room_for(&self, buffer: &Buffer) -> Option<usize> {
        (buffer.polled && (1..=self.longest_polled).contains(&buffer.len))
            .then(|| MIN_BYTES.max(buffer.len as usize).next_power_of_two())
    }

    /// Starts to make a bounce buffer, if the buffer needs one and none is free.
    pub fn can_expose(&self, buffer: &Buffer) -> bool {
        let state = &mut *self.state.lock();
        let Some(len) = self.room_for(buffer).filter(|&it| state.find(it).is_none()) else {
            return true;
        };
        if !std::mem::replace(&mut state.is_allocating, true) {
            let _ = self.jobs.unbounded_send(Job::Allocate(len));
        }
        false
    }

    /// # Safety
    /// The buffer may be written, and its region lives, until it is filled or the fence has run.
    pub unsafe fn expose(&self, slot: u64, buffer: &Buffer) {
        let state = &mut *self.state.lock();
        if let Some(position) = self.room_for(buffer).and_then(|len| state.find(len)) {
            let bounce = state.free.swap_remove(position);
            state.exposed.insert(slot, (*buffer, bounce));
        }
    }

    /// `None` if the sender writes straight to the buffer.
    pub fn target(&self, slot: u64, buffer: &Buffer) -> Option<Target> {
        self.room_for(buffer)?;
        let mut target = Target::default();
        // Paths whose bounce buffers could not be made carry nothing.
        if let Some((_, bounce)) = self.state.lock().exposed.get(&slot) {
            target.address = bounce.pages.address();
            for (key, adapter) in target.keys.iter_mut().zip(&self.worker.adapters) {
                *key = bounce.region(adapter).map_or(0, |region| region.remote_key);
            }
        }
        Some(target)
    }

    pub fn seal(&self, slot: u64, len: u32) -> Sealed {
        let state = &mut *self.state.lock();
        let Some((buffer, bounce)) = state.exposed.remove(&slot) else {
            return Sealed::InPlace;
        };
        let message = Message {
            slot,
            place: Buffer { len, ..buffer },
            bounce,
        };
        if buffer.on_gpu && len > 0 {
            let _ = self.jobs.unbounded_send(Job::Copy(message));
            return Sealed::Bounced;
        }
        // SAFETY: the buffer was exposed, so it may be written, and the receiver has checked the length.
        unsafe { memory::copy_in(buffer.address, message.bytes(), true) };
        state.free.push(message.bounce);
        Sealed::InPlace
    }

    /// Tells the receiver of the copies that have ended.
    pub fn poll(&self, receiver: &mut Receiver) -> Result<()> {
        let state = &mut *self.state.lock();
        while let Ok(outcome) = state.outcomes.try_recv() {
            match outcome? {
                Outcome::Allocated(made) => {
                    state.is_allocating = false;
                    state.free.extend(made);
                }
                Outcome::Copied(Message { slot, bounce, .. }) => {
                    receiver.on_copied(slot);
                    state.free.push(bounce);
                }
            }
        }
        Ok(())
    }

    /// The job waits for the copy that is under way, and lets no other start.
    pub fn fence_job(&self) -> FenceJob {
        let worker = self.worker.clone();
        FenceJob {
            device: String::new(),
            subject: "the copies from bounce buffers".into(),
            run: Box::new(move || worker.copier.stop()),
        }
    }
}

impl State {
    fn find(&self, len: usize) -> Option<usize> {
        self.free.iter().position(|bounce| bounce.len == len)
    }
}

impl Worker {
    async fn run(self: &Arc<Self>, job: Job) -> Result<Outcome> {
        let (worker, message) = match job {
            Job::Allocate(len) => return self.allocate(vec![len]).await.map(Outcome::Allocated),
            Job::Copy(message) => (self.clone(), message),
        };
        // SAFETY: the buffer was exposed and is not filled, and the fence stops the copier.
        let copy = move || unsafe { worker.copier.copy(&message) }.map(|()| message);
        let copied = self.runtime.offload_on("the GPU", copy).await?;
        // The send is done, so no other path can bring this message.
        copied
            .map(Outcome::Copied)
            .map_err(|error| error.scoped(Scope::Link))
    }

    /// The error blames the standby, since another path may need no bounce buffers.
    async fn allocate(self: &Arc<Self>, lens: Vec<usize>) -> Result<Vec<BounceBuffer>> {
        let (worker, action) = (self.clone(), "register bounce buffers");
        let make = move || {
            lens.iter()
                .map(|&len| BounceBuffer::new(&worker.adapters, len))
                .collect()
        };
        let name = self.adapters[0].name();
        let made = (self.runtime).offload_within(name, REGISTRATION_TIME, action, make);
        (made.await.and_then(identity)).map_err(|error| error.scoped(Scope::Access))
    }
}

impl BounceBuffer {
    fn new(adapters: &[Arc<Adapter>], len: usize) -> Result<Self> {
        let failed = |cause| {
            let (name, advice) = (adapters[0].name(), memlock::ADVICE);
            Error::local(format!(
                "cannot register a bounce buffer of {len} bytes with {name}: {cause}; {advice}"
            ))
        };
        let pages = Arc::new(Pages::zeroed(len).map_err(failed)?);
        let (start, regions) = (pages.address(), Vec::new());
        let mut bounce = Self {
            pages,
            len,
            regions,
        };
        for adapter in adapters {
            if bounce.region(adapter).is_some() {
                continue;
            }
            let range = start..start + len as u64;
            let access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE;
            // SAFETY: the pages are ours, and the drop keeps them until the registration has ended.
            let region =
                unsafe { MemoryRegion::new(&adapter.context, range, Source::Address, access) };
            bounce
                .regions
                .push((adapter.clone(), region.map_err(failed)?));
        }
        Ok(bounce)
    }

    fn region(&self, adapter: &Adapter) -> Option<&MemoryRegion> {
        let mut regions = self.regions.iter();
        regions.find_map(|(it, region)| (it.slot == adapter.slot).then_some(region))
    }
}

impl Drop for BounceBuffer {
    fn drop(&mut self) {
        for (adapter, region) in self.regions.drain(..) {
            adapter.drop_later((region, self.pages.clone()));
        }
    }
}
