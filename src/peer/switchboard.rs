//! All relations of a process, and the tickets by which new links come in.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::home::Home;
use super::{Base, Peer, Relation, acceptor, guest};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::protocol::card::Card;
use crate::protocol::handshake::{Invitation, ProcessId, Secret, Side, Ticket};
use crate::protocol::message::LinkId;
use crate::sys::process;

/// The host polls a listener in a busy loop.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);
/// A listener that the host has never polled counts as abandoned after this.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30 * 60);

pub struct Switchboard {
    pub(super) base: Arc<Base>,
    bulk_streams: u8,
    home: Mutex<Home>,
    relations: Mutex<HashMap<(Secret, Side), Arc<Relation>>>,
    peers: Mutex<HashMap<ProcessId, Arc<Peer>>>,
    tickets: Mutex<HashMap<u64, Booking>>,
    next_ticket: AtomicU64,
}

/// Makes the receiving end of a link.
pub enum Admit {
    Once(Box<OneLink>),
    Always(Arc<ManyLinks>),
}

type Booking = (Ticket, Admit, Arc<Interest>);
type OneLink = dyn FnOnce(&Arc<Relation>, LinkId) -> Result<()> + Send;
type ManyLinks = dyn Fn(&Arc<Relation>, LinkId) -> Result<()> + Send + Sync;

/// A ticket is good until it is used up, or this is dropped.
pub struct Reservation {
    switchboard: Weak<Switchboard>,
    pub invitation: Invitation,
    interest: Arc<Interest>,
}

/// After an abort the host leaves its listeners open, and only ceases to ask for their links.
struct Interest {
    since: Instant,
    last_poll: Mutex<Option<Instant>>,
    /// Why its sender was turned away, or will not come.
    failure: OnceLock<Error>,
    /// The relation that was started with its ticket.
    caller: OnceLock<Weak<Relation>>,
}

impl Switchboard {
    pub fn start(base: Arc<Base>, bulk_streams: u8) -> Result<Arc<Self>> {
        let this = Arc::new(Self {
            base: base.clone(),
            bulk_streams,
            home: Mutex::default(),
            relations: Mutex::default(),
            peers: Mutex::default(),
            tickets: Mutex::default(),
            next_ticket: AtomicU64::new(0),
        });
        let switchboard = this.clone();
        let follow_network = async move {
            loop {
                let changed = switchboard.base.network.changed.listen();
                if switchboard.home.lock().card.is_some() {
                    switchboard.refresh_card();
                }
                changed.await;
            }
        };
        base.runtime.spawn(follow_network).detach();
        Ok(this)
    }

    pub fn reserve(self: &Arc<Self>, device: &Device, admit: Admit) -> Result<Reservation> {
        if !self.home.lock().is_complete() {
            self.refresh_card();
        }
        let ticket = Ticket {
            id: self.next_ticket.fetch_add(1, Ordering::Relaxed),
            token: process::random()?,
        };
        let invitation = Invitation {
            process: self.base.process,
            ticket,
            nics: device.nics(),
            takes_gpu_memory: device.takes_gpu_memory(),
            addresses: self.home.lock().doors(device.nics())?,
        };
        let interest = Arc::new(Interest {
            since: Instant::now(),
            last_poll: Mutex::default(),
            failure: OnceLock::new(),
            caller: OnceLock::new(),
        });
        let entry = (ticket, admit, interest.clone());
        self.tickets.lock().insert(ticket.id, entry);
        Ok(Reservation {
            switchboard: Arc::downgrade(self),
            invitation,
            interest,
        })
    }

    /// The relation with that process, which may have yet to be introduced.
    pub fn peer(self: &Arc<Self>, process: ProcessId) -> Result<Arc<Peer>> {
        let mut peers = self.peers.lock();
        if let Some(peer) = peers
            .get(&process)
            .filter(|peer| peer.relation.gone().is_none())
        {
            return Ok(peer.clone());
        }
        let peer = Peer::new(self.relate(process::random()?, Side::Sending), process);
        peers.insert(process, peer.clone());
        let (this, kept) = (self.clone(), peer.clone());
        let keep = async move {
            kept.clone().keep().await;
            this.forget(&kept.relation);
            remove_unless_replaced(&mut this.peers.lock(), &process, &kept);
        };
        self.base.runtime.spawn(keep).detach();
        Ok(peer)
    }

    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().values().cloned().collect()
    }

    /// Since when each has waited for its one sender.
    pub fn uncalled_listeners(&self) -> Vec<Instant> {
        let tickets = self.tickets.lock();
        let listeners = tickets.values().filter(|it| matches!(it.1, Admit::Once(_)));
        let patience = FORGOTTEN_AFTER.min(self.base.settings.listen_timeout());
        let is_wanted = |interest: &&Interest| match *interest.last_poll.lock() {
            Some(time) => time.elapsed() < ABANDONED_AFTER,
            None => interest.since.elapsed() < patience,
        };
        let wanted = listeners.map(|it| &*it.2).filter(is_wanted);
        wanted.map(|interest| interest.since).collect()
    }

    pub fn relations(&self) -> Vec<Arc<Relation>> {
        self.relations.lock().values().cloned().collect()
    }

    pub(super) fn relation(&self, secret: Secret, side: Side) -> Option<Arc<Relation>> {
        let relation = self.relations.lock().get(&(secret, side)).cloned();
        relation.filter(|relation| relation.gone().is_none())
    }

    /// Starts a relation with the holder of a ticket.
    pub(super) fn receive_guest(
        self: &Arc<Self>,
        secret: Secret,
        ticket: Ticket,
    ) -> Result<Arc<Relation>> {
        let interest = self.interest_in(ticket).ok_or_else(no_listener)?;
        let relation = self.relate(secret, Side::Receiving);
        let _ = interest.caller.set(Arc::downgrade(&relation));
        let (this, served) = (self.clone(), relation.clone());
        let serve = async move {
            guest::serve(served.clone(), Arc::downgrade(&this)).await;
            this.forget(&served);
            if let Some(cause) = served.gone().filter(Error::is_peer_gone) {
                let _ = interest.failure.set(cause);
            }
        };
        self.base.runtime.spawn(serve).detach();
        Ok(relation)
    }

    /// False if the ticket is no good.
    pub(super) fn fail_listener(&self, ticket: Ticket, cause: &Error) -> bool {
        let interest = self.interest_in(ticket);
        (interest.map(|it| it.failure.set(cause.clone()))).is_some()
    }

    fn interest_in(&self, ticket: Ticket) -> Option<Arc<Interest>> {
        let tickets = self.tickets.lock();
        let (booked, _, interest) = tickets.get(&ticket.id)?;
        booked.admits(&ticket).then(|| interest.clone())
    }

    pub(super) fn admit(
        &self,
        ticket: Ticket,
        relation: &Arc<Relation>,
        link: LinkId,
    ) -> Result<()> {
        let mut tickets = self.tickets.lock();
        let is_good = tickets
            .get(&ticket.id)
            .is_some_and(|it| it.0.admits(&ticket));
        let (_, admit, interest) = is_good
            .then(|| tickets.remove(&ticket.id))
            .flatten()
            .ok_or_else(no_listener)?;
        if let Admit::Always(admit) = &admit {
            tickets.insert(ticket.id, (ticket, Admit::Always(admit.clone()), interest));
        }
        drop(tickets);
        match admit {
            Admit::Once(admit) => admit(relation, link),
            Admit::Always(admit) => admit(relation, link),
        }
    }

    /// The card cannot change between its being read and the relation's being listed.
    fn relate(self: &Arc<Self>, secret: Secret, side: Side) -> Arc<Relation> {
        let mut home = self.home.lock();
        let card = home.card.clone().or_else(|| self.refresh(&mut home));
        let card = card.expect("the first card is a change");
        let relation = Relation::new(self.base.clone(), secret, side, card);
        self.relations
            .lock()
            .insert((secret, side), relation.clone());
        relation
    }

    fn forget(&self, relation: &Arc<Relation>) {
        let key = (relation.secret, relation.side);
        remove_unless_replaced(&mut self.relations.lock(), &key, relation);
    }

    fn refresh_card(self: &Arc<Self>) {
        let mut home = self.home.lock();
        if let Some(card) = self.refresh(&mut home) {
            self.relations()
                .iter()
                .for_each(|relation| relation.publish(card.clone()));
        }
    }

    fn refresh(self: &Arc<Self>, home: &mut Home) -> Option<Arc<Card>> {
        home.refresh(&self.base, self.bulk_streams, |listening| {
            self.base
                .runtime
                .spawn(acceptor::take_calls(listening, self.clone()))
        })
    }
}

impl Reservation {
    /// The process that has presented the ticket, and has yet to open its link.
    pub fn caller(&self) -> Option<Arc<Relation>> {
        self.interest.caller.get()?.upgrade()
    }

    /// The error is that of a sender that was turned away, or has exited.
    pub fn note_poll(&self) -> Result<()> {
        *self.interest.last_poll.lock() = Some(Instant::now());
        self.interest.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(switchboard) = self.switchboard.upgrade() {
            let _unused = switchboard
                .tickets
                .lock()
                .remove(&self.invitation.ticket.id);
        }
    }
}

fn remove_unless_replaced<K: Eq + Hash, V>(map: &mut HashMap<K, Arc<V>>, key: &K, value: &Arc<V>) {
    if map.get(key).is_some_and(|it| Arc::ptr_eq(it, value)) {
        map.remove(key);
    }
}

fn no_listener() -> Error {
    Error::remote(
        "it has no listener for this handle; that was closed or used, or the handle is damaged",
    )
}
