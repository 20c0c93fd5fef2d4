//! What the links to one peer that have the same wish share: the maintenance of its routes, and turns
//! at moving.

use std::sync::Arc;

use async_lock::{Semaphore, SemaphoreGuardArc};

use super::Peer;
use super::routes::MIGRATIONS_AT_ONCE;
use crate::protocol::route_table::{RouteConstraints, RouteCost};

/// While it lasts, routes that would serve its wish better are probed.
pub struct Claim {
    peer: Arc<Peer>,
    pub constraints: RouteConstraints,
    turns: Turns,
}

/// All the claims of one wish.
pub(super) struct Demand {
    links: usize,
    turns: Turns,
    /// The best to be had when its links were last told.
    pub best: Option<RouteCost>,
}

/// Links of one wish find the same routes or none, so those with a turn hold up no link that
/// would fare better.
#[derive(Clone)]
struct Turns {
    urgent: Arc<Semaphore>,
    leisurely: Arc<Semaphore>,
}

impl Peer {
    pub fn claim(self: &Arc<Self>, constraints: RouteConstraints) -> Claim {
        let constraint_sets = &mut self.routing.lock().constraint_sets;
        let demand = constraint_sets.entry(constraints).or_insert_with(|| {
            self.changed.notify(usize::MAX);
            let [urgent, leisurely] = [MIGRATIONS_AT_ONCE; 2].map(Semaphore::new).map(Arc::new);
            Demand {
                links: 0,
                turns: Turns { urgent, leisurely },
                best: None,
            }
        });
        demand.links += 1;
        let (peer, turns) = (self.clone(), demand.turns.clone());
        Claim {
            peer,
            constraints,
            turns,
        }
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
        let constraint_sets = &mut self.peer.routing.lock().constraint_sets;
        constraint_sets
            .entry(self.constraints)
            .and_modify(|it| it.links -= 1);
        constraint_sets.retain(|_, demand| demand.links > 0);
    }
}
