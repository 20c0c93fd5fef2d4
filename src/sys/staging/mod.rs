//! Copies to and from GPU memory while NCCL's kernel spins.
//!
//! Work in the application's CUDA context can queue behind a kernel that waits for that very work,
//! so each GPU gets a context of ours. Whatever allocates or loads is done at registration: later
//! the GPU may be full, or the application may hold the driver's locks until its kernel ends.

mod bounce;
pub(super) mod context;
pub(super) mod driver;
mod kernel;
mod rows;
mod sharing;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
pub use sharing::{Export, ExportInfo, LocalExport, MAX_TRANSFERS, Mapping, Transfer};

pub use self::bounce::BOUNCE_BYTES;
use self::bounce::{Bounce, Pool};
use self::context::{Context, Entered, RemoteWrites};
use self::driver::{Driver, Place};
use self::kernel::Kernel;
use self::rows::{Direction, Rows};
use self::sharing::{Batcher, Loans, Mappings};
use super::fork::Origin;
use crate::error::{Error, Result};

/// A failed attempt can take 100 ms, and a job registers thousands of buffers.
const RETRY_AFTER: Duration = Duration::from_secs(60);

/// One [`Stager`] for each GPU, made on demand.
pub struct Stagers {
    origin: Origin,
    by_device: Mutex<BTreeMap<i32, Attempt>>,
    loans: Arc<Loans>,
}

struct Attempt {
    at: Instant,
    outcome: Result<Arc<Stager>>,
}

impl Default for Stagers {
    fn default() -> Self {
        Self {
            origin: Origin::here(),
            by_device: Mutex::default(),
            loans: Arc::default(),
        }
    }
}

impl Stagers {
    /// Prepares copies to and from `range`. The thread's current context stays as it was.
    pub fn for_range(&self, range: Range<u64>) -> Result<Arc<Stager>> {
        self.origin.refuse_inherited()?;
        let driver = Driver::get()?;
        let first = driver.place_of(range.start)?;
        let last = driver.place_of(range.end.saturating_sub(1).max(range.start))?;
        let stager = self.for_device(driver, first.device)?;
        stager.kernel_for(first)?;
        stager.kernel_for(last)?;
        Ok(stager)
    }

    fn for_device(&self, driver: &'static Driver, device: i32) -> Result<Arc<Stager>> {
        let mut attempts = self.by_device.lock();
        if let Some(Attempt { at, outcome }) = attempts.get(&device)
            && (outcome.is_ok() || at.elapsed() < RETRY_AFTER)
        {
            return outcome.clone();
        }
        let outcome = Stager::new(driver, device, self.loans.clone())
            .map(Arc::new)
            .map_err(|error| {
                error.context(format_args!(
                    "cannot prepare GPU {device} for copying its memory"
                ))
            });
        let attempt = Attempt {
            at: Instant::now(),
            outcome: outcome.clone(),
        };
        attempts.insert(device, attempt);
        outcome
    }
}

/// Copies for one GPU. Any thread may call it, with any context or none.
pub struct Stager {
    /// Owns all that the other fields name.
    context: Context,
    pool: Pool,
    kernel: OnceLock<Result<Kernel>>,
    remote_writes: RemoteWrites,
    batcher: OnceLock<Result<Batcher>>,
    mappings: Mappings,
    /// Those of the whole process.
    loans: Arc<Loans>,
}

impl Stager {
    fn new(driver: &'static Driver, device: i32, loans: Arc<Loans>) -> Result<Self> {
        let context = Context::new(driver, device)?;
        let pool = Pool::new(&context.enter()?)?;
        Ok(Self {
            remote_writes: context.remote_writes(),
            context,
            pool,
            kernel: OnceLock::new(),
            batcher: OnceLock::new(),
            mappings: Mappings::default(),
            loans,
        })
    }

    /// The GPU sees the bytes on return. Where the buffer is `polled`, `address` starts a line, and
    /// no LL or LL128 flag lands before its data.
    ///
    /// # Safety
    /// `bytes.len()` bytes at `address` are memory of this GPU that the caller may write.
    pub unsafe fn copy_in(&self, address: u64, bytes: &[u8], polled: bool) -> Result<()> {
        // A GPU polls only aligned words.
        let polled = polled && address.is_multiple_of(8);
        for (index, piece) in bytes.chunks(BOUNCE_BYTES).enumerate() {
            let address = address + (index * BOUNCE_BYTES) as u64;
            let entered = self.context.enter()?;
            let kernel = self.kernel_for(entered.place_of(address)?)?;
            let mut bounce = self.pool.take();
            bounce.bytes()[..piece.len()].copy_from_slice(piece);
            let steps = Rows::steps(piece.len(), polled);
            // SAFETY: the caller's promise.
            unsafe { run(&entered, kernel, &bounce, Direction::In, address, steps) }?;
        }
        Ok(())
    }

    /// Copies `bytes`, at most [`BOUNCE_BYTES`], to one address and length after another, and waits
    /// once. Returns how many that took.
    ///
    /// # Safety
    /// Each place is memory of this GPU that the caller may write, and that no kernel polls.
    pub unsafe fn scatter(
        &self,
        mut places: impl Iterator<Item = (u64, usize)>,
        bytes: &[u8],
    ) -> Result<usize> {
        let entered = self.context.enter()?;
        let (mut bounce, mut offset) = (self.pool.take(), 0);
        let queued = places.try_for_each(|(address, len)| {
            let kernel = self.kernel_for(entered.place_of(address)?)?;
            bounce.bytes()[offset..][..len].copy_from_slice(&bytes[offset..][..len]);
            let (base, rows) = (address - offset as u64, Rows::plain(offset, len));
            offset += len;
            // SAFETY: the caller's promise, and the rows were just written to the bounce buffer.
            unsafe { queue(&entered, kernel, &bounce, Direction::In, base, rows) }
        });
        let finished = bounce.wait(&entered);
        queued.and(finished).map(|()| offset)
    }

    /// # Safety
    /// `bytes.len()` bytes at `address` are memory of this GPU that the caller may read.
    pub unsafe fn copy_out(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        for (index, piece) in bytes.chunks_mut(BOUNCE_BYTES).enumerate() {
            let address = address + (index * BOUNCE_BYTES) as u64;
            let entered = self.context.enter()?;
            let kernel = self.kernel_for(entered.place_of(address)?)?;
            let mut bounce = self.pool.take();
            let steps = Rows::steps(piece.len(), false);
            // SAFETY: the caller's promise.
            unsafe { run(&entered, kernel, &bounce, Direction::Out, address, steps) }?;
            piece.copy_from_slice(&bounce.bytes()[..piece.len()]);
        }
        Ok(())
    }

    /// Makes what adapters have written visible to this GPU's kernels. False if the driver cannot.
    pub fn flush_remote_writes(&self) -> Result<bool> {
        match self.remote_writes {
            RemoteWrites::Ordered => Ok(true),
            RemoteWrites::Flushable => self.context.enter()?.flush_remote_writes(),
            RemoteWrites::NotFlushable => Ok(false),
        }
    }

    /// The driver makes a copy wait for the context that owns the memory, whichever stream it is
    /// given to. A kernel of ours reaches that memory without the driver's knowing.
    fn kernel_for(&self, place: Place) -> Result<Option<&Kernel>> {
        place.owner.map(|_| self.kernel()).transpose()
    }

    fn kernel(&self) -> Result<&Kernel> {
        let load = || Kernel::load(&self.context.enter()?, &self.pool.take());
        let loaded = self.kernel.get_or_init(load);
        loaded.as_ref().map_err(Error::clone)
    }
}

/// Carries out `steps` in order, and waits for them.
///
/// # Safety
/// The steps lie within `bounce`, and within memory at `address` that the caller may use.
unsafe fn run(
    entered: &Entered,
    kernel: Option<&Kernel>,
    bounce: &Bounce,
    direction: Direction,
    address: u64,
    mut steps: impl Iterator<Item = Rows>,
) -> Result<()> {
    // SAFETY: the caller's promise.
    let queued = steps
        .try_for_each(|rows| unsafe { queue(entered, kernel, bounce, direction, address, rows) });
    // Also after a failure: an earlier step must not outlive the call.
    let finished = bounce.wait(entered);
    queued.and(finished)
}

/// # Safety
/// As for [`run`], and the caller waits for the copy.
unsafe fn queue(
    entered: &Entered,
    kernel: Option<&Kernel>,
    bounce: &Bounce,
    direction: Direction,
    address: u64,
    rows: Rows,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match (kernel, direction) {
            (Some(it), Direction::In) => it.queue(entered, bounce, address, bounce.address, rows),
            (Some(it), Direction::Out) => it.queue(entered, bounce, bounce.address, address, rows),
            (None, _) => rows.queue(entered, bounce, direction, address),
        }
    }
}
