//! Offers the link's GPU memory to a receiver on this machine, and knows what that has mapped.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use event_listener::Listener;

use super::{Core, SendLink, State};
use crate::error::{Error, Result};
use crate::memory::Region;
use crate::peer::Warning;
use crate::protocol::message::Word;
use crate::protocol::route::Candidate;
use crate::protocol::{Buffer, MAX_SHARE_ID, ShareId};
use crate::runtime::{Countdown, Task, until};
use crate::settings::Transports;
use crate::sys::process;
use crate::sys::staging::{Export, Loan};

/// How long sends wait for a mapping before they are staged. Mapping takes a millisecond, unless
/// the driver makes it wait for a kernel that waits for those very sends.
const MAPPING_TIME: Duration = Duration::from_secs(1);
/// An offer that breaks off is made again for longer than it takes to learn that the receiver left.
const OFFER_ATTEMPTS: u32 = 25;
const OFFER_PAUSE: Duration = Duration::from_millis(100);
/// How long `deregMr` waits for the receiver to close a legacy handle. That takes a millisecond,
/// unless the receiver is stopped or its driver waits for a kernel.
const UNMAPPING_TIME: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Shares {
    by_region: HashMap<usize, ShareId>,
    shares: HashMap<ShareId, Share>,
    last_id: ShareId,
    /// They wait until the link is on a weave that can use them.
    unoffered: BTreeMap<ShareId, Result<Export>>,
    retracted: Vec<ShareId>,
    /// The legacy handles that the receiver may have open, whether or not they are still registered.
    open_handles: HashSet<ShareId>,
    /// The last of those that `deregMr` gave up waiting for.
    overdue_handle: Option<ShareId>,
    /// Since when a send has waited for a mapping.
    held_since: Option<Instant>,
    is_announced: bool,
    /// Why the link must leave this machine's paths, where it may not stage through shared memory.
    pub obstacle: Option<Error>,
    task: Option<Task<()>>,
}

pub struct Share {
    id: ShareId,
    /// `None` until the receiver has answered.
    is_mapped: Option<bool>,
    method: &'static str,
    _loan: Option<Loan>,
}

enum Errand {
    Offer(Candidate, ShareId, Result<Export>),
    Retract(ShareId),
}

impl SendLink {
    /// Exports GPU memory now, since later the driver might wait for the host's kernel.
    pub fn prepare(&self, region: &Region) {
        let core = &self.core;
        let Some(stager) = region.stager().filter(|_| core.accord.may_use_cuda_ipc) else {
            return;
        };
        let (export, loan) = match core.accord.is_one_process {
            false => (stager.export(region.range()), None),
            true => match process::random().and_then(|token| stager.lend(region.range(), token)) {
                Ok((export, loan)) => (Ok(export), Some(loan)),
                Err(error) => (Err(error), None),
            },
        };
        let start = || core.services.base.runtime.spawn(core.clone().share());
        core.with(|state| {
            state.shares.add(region.id(), export, loan);
            state.shares.task.get_or_insert_with(start);
        });
        core.changed.notify(usize::MAX);
    }
}

impl Shares {
    /// Whether [`State::with_share`] might have anything to say of it.
    pub fn may_hold(&self, buffer: &Buffer) -> bool {
        buffer.on_gpu && !self.by_region.is_empty()
    }

    pub fn remove(&mut self, region: usize) -> Option<Share> {
        let id = self.by_region.remove(&region)?;
        let was_offered = self.unoffered.remove(&id).is_none();
        self.retracted.extend(was_offered.then_some(id));
        self.held_since = None;
        self.shares.remove(&id)
    }

    fn add(&mut self, region: usize, export: Result<Export>, _loan: Option<Loan>) {
        self.remove(region);
        if self.last_id == MAX_SHARE_ID {
            return;
        }
        self.last_id += 1;
        let share = Share {
            id: self.last_id,
            is_mapped: None,
            method: export.as_ref().map_or("", |it| it.description.method()),
            _loan,
        };
        self.by_region.insert(region, self.last_id);
        self.shares.insert(self.last_id, share);
        self.unoffered.insert(self.last_id, export);
    }
}

impl State {
    /// The buffer with its share, if it has one. `None` if the send had better wait for that.
    #[inline]
    pub(super) fn with_share(&mut self, tag: i32, buffer: Buffer) -> Option<Buffer> {
        if !buffer.on_gpu {
            return Some(buffer);
        }
        let shares = &mut self.shares;
        let Some(&share) = shares.by_region.get(&buffer.region) else {
            return Some(buffer);
        };
        match shares.shares.get(&share)?.is_mapped {
            Some(true) => Some(Buffer { share, ..buffer }),
            None if self.sender.would_map(tag) => {
                let waited = shares.held_since.get_or_insert_with(Instant::now).elapsed();
                (waited >= MAPPING_TIME).then_some(buffer)
            }
            _ => Some(buffer),
        }
    }

    fn next_errand(&mut self) -> Option<Errand> {
        if let Some(id) = self.shares.retracted.pop() {
            return Some(Errand::Retract(id));
        }
        let weave = self.weave.as_ref().filter(|weave| weave.striping.maps)?;
        let (id, export) = self.shares.unoffered.pop_first()?;
        if export.as_ref().is_ok_and(|it| it.description.is_legacy()) {
            self.shares.open_handles.insert(id);
        }
        Some(Errand::Offer(weave.lanes[0], id, export))
    }
}

impl Core {
    /// One errand at a time, so that a retraction cannot overtake its offer.
    async fn share(self: Arc<Self>) {
        loop {
            let errand = until(&self.changed, || self.with(State::next_errand).flatten());
            match errand.await {
                Errand::Retract(id) => self.say(Word::Unshare(id)),
                Errand::Offer(lane, id, export) => {
                    let offered = async { self.offer(&lane, id, &export?).await };
                    if let Err(cause) = offered.await {
                        self.with(|state| self.take_verdict(state, id, Err(cause)));
                        self.changed.notify(usize::MAX);
                    }
                }
            }
        }
    }

    async fn offer(&self, lane: &Candidate, id: ShareId, export: &Export) -> Result<()> {
        let is_wanted =
            |state: &mut State| state.life.is_good() && state.shares.shares.contains_key(&id);
        for _ in 1..OFFER_ATTEMPTS {
            match self.peer.share(lane, self.id, id, export).await {
                Err(cause) if !cause.is_lasting() && self.with(is_wanted) == Some(true) => {
                    self.services.base.runtime.sleep(OFFER_PAUSE).await;
                }
                outcome => return outcome,
            }
        }
        self.peer.share(lane, self.id, id, export).await
    }

    /// Blocks until the receiver has closed its legacy handle of a share that was removed. The host
    /// may free the memory next, and CUDA leaves that undefined while a peer has it open.
    pub(super) fn await_unmapping(&self, share: &Share) {
        let must_wait = |state: &mut State| {
            let shares = &state.shares;
            // A receiver that is stuck must not cost the limit for each of many buffers.
            let is_stuck =
                (shares.overdue_handle).is_some_and(|id| shares.open_handles.contains(&id));
            shares.open_handles.contains(&share.id) && !is_stuck
        };
        let mut countdown = Countdown::new(UNMAPPING_TIME);
        loop {
            let changed = self.changed.listen();
            if self.with(must_wait) != Some(true) || self.peer.relation.gone().is_some() {
                return;
            }
            if countdown.has_expired() {
                break;
            }
            changed.wait_timeout(countdown.poll_interval());
        }
        self.with(|state| state.shares.overdue_handle = Some(share.id));
        log::warn!(
            "{} still has a cudaMalloc buffer open {UNMAPPING_TIME:?} after it was deregistered, and \
             CUDA leaves it undefined to free that meanwhile; check that the process is running, or \
             take such buffers from ncclMemAlloc",
            self.host
        );
    }

    pub(super) fn mind_overdue_mapping(&self, state: &State) {
        let is_overdue = |since: Instant| since.elapsed() >= MAPPING_TIME;
        if state.shares.held_since.is_some_and(is_overdue) {
            self.warn_of_staging(format_args!(
                "the receiver has not mapped them in {MAPPING_TIME:?}"
            ));
        }
    }

    fn warn_of_staging(&self, cause: impl Display) {
        if self.peer.relation.turn_to_warn(Warning::NoCudaIpc).0 {
            log::warn!(
                "GPU buffers for {} are staged through host memory, which is far slower, since {cause}. BRAID_TRANSPORTS={} silences this",
                self.host,
                Transports {
                    cuda_ipc: false,
                    ..self.services.base.settings.allowed_transports()
                }
            );
        }
    }

    pub(super) fn take_verdict(&self, state: &mut State, id: ShareId, verdict: Result<()>) {
        let (shares, accord, host) = (&mut state.shares, &self.accord, &self.host);
        if verdict.is_err() {
            shares.open_handles.remove(&id);
        }
        let Some(share) = shares.shares.get_mut(&id).filter(|_| state.life.is_good()) else {
            return;
        };
        (share.is_mapped, shares.held_since) = (Some(verdict.is_ok()), None);
        match verdict.map_err(|cause| cause.context("cuda-ipc cannot be used")) {
            Ok(()) if std::mem::replace(&mut shares.is_announced, true) => {}
            Ok(()) => log::info!(
                "sending GPU buffers to {host} over cuda-ipc ({})",
                share.method
            ),
            Err(cause) if accord.may_use_shm => self.warn_of_staging(cause),
            Err(cause) if accord.may_use_tcp || accord.may_use_rdma => {
                shares.obstacle = Some(cause)
            }
            Err(cause) => state.fail(cause.context("BRAID_TRANSPORTS allows nothing else")),
        }
    }
}
