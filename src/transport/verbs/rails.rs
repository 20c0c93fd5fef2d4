//! The rails of a path set on verbs. Each rail is one path.
//!
//! The *fast path* is for a healthy link with no backlog. A message is then one write, however
//! long, or one for each rail, and only a replay is cut into chunks by the schedule.

use std::sync::Arc;

use super::Bounces;
use super::imm::{MAX_PARTS, MAX_STRIPED};
use super::local_end::DeferredDrop;
use super::recv::VerbsRecv;
use super::send::VerbsSend;
use crate::device::Port;
use crate::error::Result;
use crate::protocol::meter::FlowSample;
use crate::protocol::{Buffer, PathId, RAILS, RequestId, Sender, Striping, Transmit};
use crate::transport::{AckProgress, Fence, FenceJob, Receiver, more_severe};

pub struct SendRails {
    rails: Vec<VerbsSend>,
    pub striping: Striping,
    /// The longest message that the fast path takes.
    fast_limit: u32,
    /// Into how many parts the fast path cuts each rail's stripe.
    parts: u32,
}

pub struct RecvRails {
    rails: Vec<VerbsRecv>,
    /// The slot of each rail's adapter.
    pub adapter_slots: Vec<usize>,
    /// Set if a rail's adapter is far from the GPU.
    pub bounces: Option<Arc<Bounces>>,
}

/// A queue pair's part in a request. The opcode and the length are 0 where they are not known yet.
pub struct QueuePairWork {
    pub rail: usize,
    pub number: u32,
    pub opcode: u32,
    pub len: u32,
}

/// A request that is open, and whether the adapter took its work requests. If the adapter did not,
/// the path set is broken and the request waits for a migration.
pub type Posted = (RequestId, Result<()>);

impl SendRails {
    /// There is at least one rail, and the first has the grant ring.
    pub fn new(rails: Vec<DeferredDrop<VerbsSend>>, striping: Striping) -> Self {
        let rails: Vec<_> = rails.into_iter().map(DeferredDrop::into_inner).collect();
        let longest = rails.iter().map(VerbsSend::max_message_bytes).min();
        let parts = rails[0].parts().min(MAX_PARTS / rails.len() as u32);
        let is_striped = rails.len() > 1 || parts > 1;
        let limit = if is_striped { MAX_STRIPED } else { u32::MAX };
        Self {
            fast_limit: longest.unwrap_or(0).min(limit),
            parts,
            rails,
            striping,
        }
    }

    pub fn positions(&self) -> [(u64, usize); RAILS] {
        std::array::from_fn(|rail| self.rails.get(rail).map_or((0, 0), VerbsSend::position))
    }

    /// The queue pairs that a message of `len` bytes was posted on since [`SendRails::positions`]. If
    /// it waits behind a backlog, any of them may come to carry it.
    pub fn work_since(&self, positions: [(u64, usize); RAILS], len: u32) -> Vec<QueuePairWork> {
        let mut works = Vec::<QueuePairWork>::new();
        for (rail, position) in positions.into_iter().enumerate().take(self.rails.len()) {
            for (number, opcode, len) in self.rails[rail].chunks_since(position) {
                match (works.iter_mut()).find(|it| (it.rail, it.number) == (rail, number)) {
                    Some(work) => work.len += len,
                    None => works.push(QueuePairWork {
                        rail,
                        number,
                        opcode,
                        len,
                    }),
                }
            }
        }
        if works.is_empty() || works.iter().map(|it| it.len).sum::<u32>() != len {
            return undecided(self.rails.iter().map(VerbsSend::queue_pairs));
        }
        works
    }

    /// Whether [`SendRails::send`] may be given a message of that length.
    #[inline(always)]
    pub fn fits_fast_path(&self, len: u32, sender: &Sender) -> bool {
        len <= self.fast_limit && sender.has_room_for_fast_path(self.rails.len(), self.parts)
    }

    /// Matches a send with its grant and posts it. `None` if no grant has come. An error is fatal
    /// to the link.
    ///
    /// # Safety
    /// The buffer may be read, and its region lives, until the request is done or the rails are
    /// fenced.
    #[inline(always)]
    pub unsafe fn send(
        &mut self,
        tag: i32,
        buffer: Buffer,
        sender: &mut Sender,
    ) -> Result<Option<Posted>> {
        // SAFETY: the buffer is lent until the request is done.
        let rail = unsafe {
            match (&mut self.rails[..], self.parts) {
                ([rail], 1) => rail,
                // The two ports of a card are the usual fusion, and get code without loops.
                ([_, _], 1) => return self.send_striped::<2>(tag, buffer, sender),
                _ => return self.send_striped::<RAILS>(tag, buffer, sender),
            }
        };
        let matched = sender.send_whole(
            tag,
            buffer,
            #[inline(always)]
            || rail.next_grant(1),
        )?;
        let Some((id, transmit, group)) = matched else {
            return Ok(None);
        };
        // SAFETY: the buffer is lent until the request is done.
        Ok(Some((id, unsafe { rail.post_whole(transmit, group) })))
    }

    /// Sends on any rails if `N` is [`RAILS`], and otherwise in one part on each of exactly `N`.
    ///
    /// # Safety
    /// As for [`SendRails::send`].
    #[inline(never)]
    unsafe fn send_striped<const N: usize>(
        &mut self,
        tag: i32,
        buffer: Buffer,
        sender: &mut Sender,
    ) -> Result<Option<Posted>> {
        let (count, parts) = match N {
            RAILS => (self.rails.len(), self.parts),
            _ => (N, 1),
        };
        let rails = &mut self.rails[..count];
        let Some(matched) = sender.match_send::<N>(tag, buffer, || rails[0].next_grant(N))? else {
            return Ok(None);
        };
        let mut outcome = Ok(());
        let id = sender.stripe(
            matched,
            buffer,
            (count, parts),
            #[inline(always)]
            |rail, transmit, part| {
                // SAFETY: the buffer is lent until the request is done.
                if let Err(error) = unsafe { rails[rail].post_stripe_part(transmit, part) } {
                    outcome = Err(error);
                }
            },
        );
        Ok(Some((id, outcome)))
    }

    /// The fast path's poll, which leaves the adapters' fatal events to [`SendRails::poll`].
    /// Returns whether anything has completed.
    #[inline(always)]
    pub fn poll_completions(&mut self, sender: &mut Sender) -> Result<bool> {
        match &mut self.rails[..] {
            [rail] => rail.poll_completions(0, sender),
            _ => self.poll_completions_of_all(sender),
        }
    }

    #[inline(never)]
    fn poll_completions_of_all(&mut self, sender: &mut Sender) -> Result<bool> {
        let mut has_completions = false;
        for (path, rail) in self.rails.iter_mut().enumerate() {
            let polled = rail.poll_completions(path, sender);
            has_completions |= polled.map_err(|error| error.on_rail(path))?;
        }
        if has_completions {
            sender.end_round();
        }
        Ok(has_completions)
    }

    /// Polls every rail, even after an error of one.
    pub fn poll(&mut self, sender: &mut Sender) -> Result<()> {
        let rails = self.rails.iter_mut().enumerate();
        let outcomes =
            rails.map(|(path, rail)| rail.poll(path, sender).map_err(|it| it.on_rail(path)));
        outcomes.fold(Ok(()), more_severe)
    }

    pub fn poll_grants(&mut self, sender: &mut Sender) -> Result<()> {
        self.rails[0].poll_grants(sender)
    }

    /// # Safety
    /// As for [`VerbsSend::post`].
    pub unsafe fn post(&mut self, path: PathId, transmit: Transmit) -> Result<()> {
        // SAFETY: the source is lent until the chunk is confirmed.
        unsafe { self.rails[path].post(transmit) }
    }

    pub fn flush(&mut self) -> Result<()> {
        self.rails.iter_mut().try_for_each(VerbsSend::flush)
    }

    /// The progress and the counts of each rail, in order.
    pub fn samples(&self) -> impl Iterator<Item = (AckProgress, FlowSample)> {
        self.rails.iter().map(VerbsSend::sample)
    }
}

impl Fence for SendRails {
    fn into_jobs(self) -> Vec<FenceJob> {
        let rails = self.rails.into_iter();
        rails.map(VerbsSend::into_fence_job).collect()
    }
}

impl RecvRails {
    /// There is at least one rail, and the first carries the grants.
    pub fn new(rails: Vec<DeferredDrop<VerbsRecv>>, bounces: Option<Bounces>) -> Self {
        let rails: Vec<_> = rails.into_iter().map(DeferredDrop::into_inner).collect();
        Self {
            adapter_slots: rails.iter().map(|rail| rail.port().adapter.slot).collect(),
            rails,
            bounces: bounces.map(Arc::new),
        }
    }

    /// The sender chooses among these for each message.
    pub fn queue_pairs(&self) -> Vec<QueuePairWork> {
        undecided(self.rails.iter().map(VerbsRecv::queue_pairs))
    }

    pub fn ports(&self) -> Vec<Arc<Port>> {
        self.rails.iter().map(|rail| rail.port().clone()).collect()
    }

    /// The fast path: posts a receive and grants its buffers. `None` if it did nothing, since the
    /// receiver needs the slow path.
    ///
    /// # Safety
    /// The buffers came from the link's registrar, and may be written until the request is done or
    /// the rails are fenced.
    #[inline(always)]
    pub unsafe fn receive(
        &mut self,
        buffers: &[(i32, Buffer)],
        receiver: &mut Receiver,
    ) -> Option<Posted> {
        let (id, first_slot) = receiver.post_granted(buffers)?;
        let rail = &mut self.rails[0];
        // SAFETY: the buffers came from the registrar, and have just been posted in those slots.
        let outcome = unsafe {
            match self.adapter_slots[..] {
                // With the count known, the compiler leaves out the keys of other rails.
                [slot] => rail.grant(first_slot, buffers, &[slot]),
                [one, other] => rail.grant(first_slot, buffers, &[one, other]),
                _ => rail.grant(first_slot, buffers, &self.adapter_slots),
            }
        };
        Some((id, outcome))
    }

    /// The fast path's poll, which leaves the adapters' fatal events to [`RecvRails::poll`].
    /// Returns whether anything has completed.
    #[inline(always)]
    pub fn poll_completions(&mut self, receiver: &mut Receiver) -> Result<bool> {
        if self.bounces.is_some() {
            return self.poll_with_bounces(receiver).map(|()| true);
        }
        let has_completions = match &mut self.rails[..] {
            [rail] => rail.poll_completions(0, receiver)?,
            _ => self.poll_completions_of_all(receiver)?,
        };
        if has_completions {
            // A completion may have made room for grants in the send queue.
            self.rails[0].flush_grants()?;
        }
        Ok(has_completions)
    }

    /// Copies end and bounce buffers are made with no completion, so this always does everything.
    #[cold]
    #[inline(never)]
    fn poll_with_bounces(&mut self, receiver: &mut Receiver) -> Result<()> {
        self.poll(receiver)?;
        self.send_grants(receiver)
    }

    #[inline(never)]
    fn poll_completions_of_all(&mut self, receiver: &mut Receiver) -> Result<bool> {
        let mut has_completions = false;
        for (path, rail) in self.rails.iter_mut().enumerate() {
            let polled = rail.poll_completions(path, receiver);
            has_completions |= polled.map_err(|error| error.on_rail(path))?;
        }
        Ok(has_completions)
    }

    /// Polls every rail, even after an error of one.
    pub fn poll(&mut self, receiver: &mut Receiver) -> Result<()> {
        let rails = self.rails.iter_mut().enumerate();
        let outcomes =
            rails.map(|(path, rail)| rail.poll(path, receiver).map_err(|it| it.on_rail(path)));
        let outcome = outcomes.fold(Ok(()), more_severe);
        more_severe(
            outcome,
            (self.bounces.as_ref()).map_or(Ok(()), |it| it.poll(receiver)),
        )
    }

    /// Sends the grants that are due.
    pub fn send_grants(&mut self, receiver: &mut Receiver) -> Result<()> {
        while let Some(grant) = receiver.next_grant() {
            self.rails[0].push_grant(grant);
        }
        self.rails[0].flush_grants()
    }

    /// The progress of the grants, which the first rail carries.
    pub fn ack_progress(&mut self, has_unfilled: bool) -> Result<AckProgress> {
        self.rails[0].ack_progress(has_unfilled)
    }

    /// For each rail, its adapter's name and [`VerbsRecv::psn_query`].
    pub fn psn_queries(
        &self,
    ) -> impl Iterator<Item = (&str, impl FnOnce() -> Option<u32> + Send + use<>)> {
        let rails = self.rails.iter();
        rails.map(|rail| (rail.port().adapter.name(), rail.psn_query()))
    }
}

impl Fence for RecvRails {
    fn into_jobs(self) -> Vec<FenceJob> {
        let rails = self.rails.into_iter().map(VerbsRecv::into_fence_job);
        rails.chain(self.bounces.map(|it| it.fence_job())).collect()
    }
}

fn undecided(rails: impl Iterator<Item = impl Iterator<Item = u32>>) -> Vec<QueuePairWork> {
    let works = rails.enumerate().flat_map(|(rail, numbers)| {
        numbers.map(move |number| QueuePairWork {
            rail,
            number,
            opcode: 0,
            len: 0,
        })
    });
    works.collect()
}
