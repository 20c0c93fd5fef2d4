//! What the links to one peer that have the same wish share: the upkeep of its routes, and turns
//! at moving.

use std::sync::Arc;

use async_lock::{Semaphore, SemaphoreGuardArc};

use super::Peer;
use super::routes::HANDOVERS_AT_ONCE;
use crate::protocol::atlas::{Merit, Wish};

/// While it lasts, routes that would serve its wish better are probed.
pub struct Claim {
    peer: Arc<Peer>,
    pub wish: Wish,
    turns: Turns,
}

/// All the claims of one wish.
pub(super) struct Demand {
    links: usize,
    turns: Turns,
    /// The best to be had when its links were last told.
    pub best: Option<Merit>,
}

/// Links of one wish find the same routes or none, so those with a turn hold up no link that
/// would fare better.
#[derive(Clone)]
struct Turns {
    urgent: Arc<Semaphore>,
    leisurely: Arc<Semaphore>,
}

impl Peer {
    pub fn claim(self: &Arc<Self>, wish: Wish) -> Claim {
        let wishes = &mut self.chart.lock().wishes;
        let demand = wishes.entry(wish).or_insert_with(|| {
            self.changed.notify(usize::MAX);
            let [urgent, leisurely] = [HANDOVERS_AT_ONCE; 2].map(Semaphore::new).map(Arc::new);
            Demand {
                links: 0,
                turns: Turns { urgent, leisurely },
                best: None,
            }
        });
        demand.links += 1;
        let (peer, turns) = (self.clone(), demand.turns.clone());
        Claim { peer, wish, turns }
    }
}

impl Claim {
    /// For a link whose traffic has stopped.
    pub async fn urgent_turn(&self) -> SemaphoreGuardArc {
        self.turns.urgent.acquire_arc().await
    }

    pub async fn leisurely_turn(&self) -> SemaphoreGuardArc {
        self.turns.leisurely.acquire_arc().await
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let wishes = &mut self.peer.chart.lock().wishes;
        wishes.entry(self.wish).and_modify(|it| it.links -= 1);
        wishes.retain(|_, demand| demand.links > 0);
    }
}
