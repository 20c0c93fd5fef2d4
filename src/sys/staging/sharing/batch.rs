//! Copies from mappings to this GPU, many at a time: starting a copy and waiting for it costs as
//! much as moving several MiB.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Mapping;
use super::calls::Calls;
use crate::error::{Error, Result};
use crate::sys::staging::Stager;
use crate::sys::staging::bounce::Bounce;
use crate::sys::staging::context::Entered;
use crate::sys::staging::kernel::{Function, Kernel};
use crate::sys::staging::rows::Rows;

/// As in batch.ptx.
pub const MAX_TRANSFERS: usize = 64;
const BLOCK_BYTES: u64 = 16 << 10;
/// Whole lines, so that a long copy is split between them.
const SCRATCH_BYTES: u64 = 4 << 20;

pub struct Transfer {
    pub mapping: Arc<Mapping>,
    /// [Located](Mapping::locate) in the mapping.
    pub from: u64,
    pub to: u64,
    pub len: u32,
    /// A kernel may be reading the destination. It starts a line.
    pub polled: bool,
    /// For the caller.
    pub tag: usize,
    /// Set if its source was taken back. Its destination then holds anything, unless it is polled.
    pub is_revoked: Cell<bool>,
}

/// Valid for as long as the context that it was made in.
pub struct Batcher {
    function: Function,
    scratch: Mutex<u64>,
}

/// To, from and length.
struct List([[u64; 3]; MAX_TRANSFERS], usize);

/// One batch, on one stream.
struct Run<'a> {
    cuda: &'a Entered,
    bounce: &'a Bounce<'a>,
    batcher: &'a Batcher,
    kernel: &'a Kernel,
    is_permitted: &'a dyn Fn(&Transfer) -> bool,
}

impl Transfer {
    /// Otherwise it must pass through the host. Without MPS a kernel of ours waits for a time
    /// slice, which between two GPUs is not worth it.
    pub fn can_copy_directly(&self, destination: &Arc<Stager>) -> bool {
        Arc::ptr_eq(self.mapping.stager(), destination) && (self.mapping.is_near || !self.polled)
    }
}

impl Stager {
    /// Loads and allocates what [`Stager::copy_across`] needs, which is best done at registration.
    pub fn prepare_copies(&self) -> Result<()> {
        self.batcher().map(drop)
    }

    /// The GPU sees the bytes on return. `is_permitted` is asked of each transfer before and
    /// after it is read, and so before it lands where it is polled.
    ///
    /// # Safety
    /// The caller may write each destination, and each transfer [can_copy_directly](Transfer::can_copy_directly) this stager.
    pub unsafe fn copy_across(
        &self,
        transfers: &[Transfer],
        is_permitted: &dyn Fn(&Transfer) -> bool,
    ) -> Result<()> {
        let mut held = [const { None }; MAX_TRANSFERS];
        for (index, transfer) in transfers.iter().enumerate() {
            held[index] = transfer
                .mapping
                .hold()
                .inspect_err(|_| transfer.is_revoked.set(true))
                .ok();
        }
        let (batcher, kernel) = (self.batcher()?, self.kernel()?);
        let (cuda, bounce) = (&self.context.enter()?, &self.pool.take());
        let run = Run {
            cuda,
            bounce,
            batcher,
            kernel,
            is_permitted,
        };
        // A GPU polls only aligned words.
        let is_polled = |transfer: &&Transfer| transfer.polled && transfer.to.is_multiple_of(8);
        // What was taken back may have been freed.
        let sound = transfers.iter().filter(|it| run.still_counts(it));
        let scratch = batcher.scratch.lock();
        // SAFETY: the caller's promise, and the sources and the scratch memory are held.
        let queued = unsafe {
            (run.queue_plain(sound.clone().filter(|it| !is_polled(it))))
                .and_then(|()| run.queue_polled(sound.filter(is_polled), *scratch))
        };
        // Also after a failure: an earlier step must not outlive the call.
        let finished = bounce.wait(cuda);
        transfers
            .iter()
            .for_each(|transfer| _ = run.still_counts(transfer));
        queued.and(finished)
    }

    pub(super) fn batcher(&self) -> Result<&Batcher> {
        let make = || {
            self.kernel()?;
            Batcher::new(&self.context.enter()?, &self.pool.take())
        };
        let made = self.batcher.get_or_init(make);
        made.as_ref().map_err(Error::clone)
    }
}

impl Batcher {
    fn new(cuda: &Entered, bounce: &Bounce) -> Result<Self> {
        let (mut scratch, len) = (0, SCRATCH_BYTES as usize);
        // SAFETY: the output is a live variable.
        let code = unsafe { (Calls::get(cuda)?.allocate)(&raw mut scratch, len) };
        cuda.check("allocate memory for its copies", code)?;
        let function = Function::load(cuda, include_str!("batch.ptx"), c"copy_batch")?;
        let (this, mut list) = (
            Self {
                function,
                scratch: scratch.into(),
            },
            List::new(),
        );
        // A first launch may allocate.
        list.push(scratch, scratch + 16, 16);
        // SAFETY: it copies within the scratch memory.
        unsafe { this.launch(cuda, bounce, &list) }?;
        bounce.wait(cuda).map(|()| this)
    }

    /// # Safety
    /// The caller may make every copy on the list.
    unsafe fn launch(&self, cuda: &Entered, bounce: &Bounce, list: &List) -> Result<()> {
        let longest = list.entries().iter().map(|entry| entry[2]).max();
        let grid = match longest {
            None | Some(0) => return Ok(()),
            Some(len) => [len.div_ceil(BLOCK_BYTES) as u32, list.1 as u32],
        };
        let parameters: [*const c_void; 1] = [list.0.as_ptr().cast()];
        // SAFETY: the caller's promise, and the parameter is that of batch.ptx.
        unsafe { self.function.launch(cuda, bounce, grid, &parameters) }
    }
}

impl Run<'_> {
    /// # Safety
    /// As for [`Stager::copy_across`].
    unsafe fn queue_plain<'t>(&self, transfers: impl Iterator<Item = &'t Transfer>) -> Result<()> {
        let (cuda, mut list) = (self.cuda, List::new());
        for transfer in transfers {
            let (mapping, to, from) = (&transfer.mapping, transfer.to, transfer.from);
            // Between GPUs the copy engines need no time slice, but would wait for memory's owner.
            if mapping.is_near || mapping.has_owner() || cuda.place_of(to)?.owner.is_some() {
                list.push(to, from, transfer.len.into());
                continue;
            }
            let (len, stream) = (transfer.len as usize, self.bounce.stream);
            // SAFETY: the caller's promise.
            let code = unsafe { (Calls::get(cuda)?.copy_across)(to, from, len, stream) };
            cuda.check("start a copy", code)?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.batcher.launch(cuda, self.bounce, &list) }
    }

    /// # Safety
    /// As for [`Stager::copy_across`], and the scratch memory is the caller's.
    unsafe fn queue_polled<'t>(
        &self,
        transfers: impl Iterator<Item = &'t Transfer>,
        scratch: u64,
    ) -> Result<()> {
        let (mut inward, mut owners, mut used) = (List::new(), [None; MAX_TRANSFERS], 0);
        for transfer in transfers {
            for offset in (0..transfer.len.into()).step_by(SCRATCH_BYTES as usize) {
                let len = SCRATCH_BYTES.min(u64::from(transfer.len) - offset);
                if used + len > SCRATCH_BYTES || inward.1 == MAX_TRANSFERS {
                    // SAFETY: the caller's promise.
                    unsafe { self.relay(&inward, &owners) }?;
                    (inward.1, used) = (0, 0);
                }
                owners[inward.1] = Some(transfer);
                inward.push(scratch + used, transfer.from + offset, len);
                used += len.next_multiple_of(16);
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.relay(&inward, &owners) }
    }

    /// Only bytes that are known to be good may land where a kernel looks, and each flag last.
    ///
    /// # Safety
    /// Each copy on the list takes a part of its owner's source to the scratch memory, and the caller
    /// may write that owner's destination.
    unsafe fn relay(&self, inward: &List, owners: &[Option<&Transfer>]) -> Result<()> {
        let (cuda, bounce) = (self.cuda, self.bounce);
        if inward.entries().is_empty() {
            return Ok(());
        }
        // SAFETY: the caller's promise.
        unsafe { self.batcher.launch(cuda, bounce, inward) }?;
        bounce.wait(cuda)?;
        let parts = inward.entries().iter().zip(owners.iter().flatten());
        for (&[scratch, from, len], owner) in parts.filter(|(_, owner)| self.still_counts(owner)) {
            let to = owner.to + (from - owner.from);
            for rows in Rows::steps(len as usize, true) {
                // SAFETY: the caller's promise.
                unsafe { self.kernel.queue(cuda, bounce, to, scratch, rows) }?;
            }
        }
        Ok(())
    }

    fn still_counts(&self, transfer: &Transfer) -> bool {
        let is_revoked = transfer.is_revoked.get() || !(self.is_permitted)(transfer);
        transfer.is_revoked.set(is_revoked);
        !is_revoked
    }
}

impl List {
    fn new() -> Self {
        Self([[0; 3]; MAX_TRANSFERS], 0)
    }

    fn push(&mut self, to: u64, from: u64, len: u64) {
        self.0[self.1] = [to, from, len];
        self.1 += 1;
    }

    fn entries(&self) -> &[[u64; 3]] {
        &self.0[..self.1]
    }
}
