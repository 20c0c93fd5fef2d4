//! The search for a link's next lanes: which routes to check, and when to stop waiting.

use std::time::{Duration, Instant};

use super::{Atlas, Entry, FAN_OUT, Wish};
use crate::protocol::record::Standing;
use crate::protocol::route::{Candidate, Route};

/// A route that has been silent for so long counts as a miss, and others are tried beside it.
const WIDENING: Duration = Duration::from_millis(30);
const HASTY_WIDENING: Duration = Duration::from_millis(15);
/// How long traffic that is stopped waits for a better route that has never worked, unless the
/// choice is between RDMA and TCP.
const HASTY_PATIENCE: Duration = Duration::from_millis(30);

pub struct Quest {
    pub wish: Wish,
    pub began: Instant,
    /// A route that has answered since then needs no check.
    pub fresh_after: Instant,
    /// How long a silent route keeps worse ones waiting.
    pub patience: Duration,
    /// Traffic is stopped.
    pub hasty: bool,
    /// Routes that this link cannot use, whatever their probes say.
    pub shunned: Vec<Route>,
}

pub enum Plan {
    Ready(Vec<Candidate>),
    /// Start checks of these routes, and ask again. `hopeless` if all have failed or are overdue.
    Wait {
        check: Vec<Route>,
        /// Those after so many are speculation, which may be left out when the process is busy.
        needed: usize,
        hopeless: bool,
    },
}

impl Atlas {
    pub fn plan(&self, quest: &Quest, now: Instant) -> Plan {
        let (wish, elapsed) = (&quest.wish, now.saturating_duration_since(quest.began));
        let is_fresh = |entry: &Entry| entry.record.was_checked_after(quest.fresh_after);
        let mut ranked = self.ranked(wish, now);
        ranked.retain(|entry| !quest.shunned.contains(entry.route()));
        let fallback = ranked.iter().find(|entry| is_fresh(entry));
        let fallback_is_rdma = fallback.map(|entry| entry.route().is_rdma());
        let is_hope = |entry: &Entry| {
            let has_fallback =
                fallback_is_rdma.is_some_and(|rdma| rdma || !entry.route().is_rdma());
            let is_a_gamble = quest.hasty && has_fallback && !entry.record.has_worked;
            let is_overdue =
                entry.silence(now) >= quest.patience || is_a_gamble && elapsed > HASTY_PATIENCE;
            is_fresh(entry) || !entry.has_failed() && !is_overdue
        };
        let hopes = || ranked.iter().copied().filter(|entry| is_hope(entry));

        let mut lanes = wish.weave(hopes());
        if !lanes.is_empty() && lanes.iter().all(|lane| is_fresh(lane)) {
            return Plan::Ready(lanes.iter().map(|lane| lane.candidate).collect());
        }
        let hopeless = lanes.is_empty();
        let mut rivals = quest.rivals(&lanes, &ranked, is_hope, now);
        if quest.hasty {
            lanes.extend(hopes().filter(|entry| entry.record.works()));
        }
        let is_unasked = |lane: &&Entry| !is_fresh(lane) && lane.check.is_none();
        lanes.retain(is_unasked);
        rivals.retain(is_unasked);
        Plan::Wait {
            check: lanes.iter().chain(&rivals).map(|it| *it.route()).collect(),
            needed: lanes.len(),
            hopeless,
        }
    }
}

impl Quest {
    /// The routes to try beside `lanes`. Only a miss makes room for more, so a slow peer, which
    /// keeps checks waiting and not silent, gets no more than it has answered.
    fn rivals<'a>(
        &self,
        lanes: &[&Entry],
        ranked: &[&'a Entry],
        is_hope: impl Fn(&Entry) -> bool,
        now: Instant,
    ) -> Vec<&'a Entry> {
        let widening = if self.hasty { HASTY_WIDENING } else { WIDENING };
        let is_miss = |entry: &Entry| match entry.record.standing {
            Standing::Failed { at } => self.hasty && at > self.began,
            _ => entry.silence(now) >= widening.min(self.patience),
        };
        let mut room = FAN_OUT * lanes.iter().filter(|lane| is_miss(lane)).count();
        let (mut rivals, mut fallback_tier) = (Vec::new(), None);
        for &entry in ranked {
            // Past a route that works, only its equals can serve, as further lanes.
            let tier = self.wish.tier(&entry.candidate);
            if fallback_tier.is_some_and(|it| it != tier || self.wish.lanes() == 1) {
                break;
            }
            if entry.record.works() && is_hope(entry) && !is_miss(entry) {
                fallback_tier = Some(tier);
            }
            if lanes.iter().any(|lane| lane.route() == entry.route()) {
                continue;
            }
            if is_hope(entry) {
                let Some(left) = room.checked_sub(1) else {
                    break;
                };
                room = left;
                rivals.push(entry);
            }
            room += FAN_OUT * usize::from(is_miss(entry));
        }
        rivals
    }
}
