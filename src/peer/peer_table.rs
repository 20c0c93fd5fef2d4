//! All peer sessions of a process, and the listeners through which new links come in.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::listeners::ListenSockets;
use super::{Context, Peer, PeerSession, acceptor};
use crate::device::Device;
use crate::error::{Error, Kind, Result};
use crate::protocol::handshake::{ConnectHandle, ListenerToken, ProcessId, Secret, Side};
use crate::protocol::info::PeerInfo;
use crate::protocol::message::{LinkId, LinkMessage, Message};
use crate::runtime::{catch_panic, log_panic};
use crate::sys::process;

/// The host polls a listener in a busy loop, so a longer pause means that it has given up.
const ABANDONED_AFTER: Duration = Duration::from_secs(2);
/// A listener that the host has never polled counts as abandoned after this.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(30 * 60);

pub struct PeerTable {
    pub(super) context: Arc<Context>,
    bulk_streams: u8,
    sockets: Mutex<ListenSockets>,
    sessions: Mutex<HashMap<(Secret, Side), Arc<PeerSession>>>,
    peers: Mutex<HashMap<ProcessId, Arc<Peer>>>,
    registrations: Mutex<HashMap<u64, (Admit, Arc<ListenerState>)>>,
    next_listener_id: AtomicU64,
}

/// Makes the receiving end of a link.
pub enum Admit {
    Once(Box<OneLink>),
    Always(Arc<ManyLinks>),
}

type OneLink = dyn FnOnce(&Arc<PeerSession>, LinkId) -> Result<()> + Send;
type ManyLinks = dyn Fn(&Arc<PeerSession>, LinkId) -> Result<()> + Send + Sync;

/// A listener's token is good until it is used up, or until this is dropped.
pub struct Reservation {
    peer_table: Weak<PeerTable>,
    pub connect_handle: ConnectHandle,
    listener: Arc<ListenerState>,
}

struct ListenerState {
    token: ListenerToken,
    since: Instant,
    /// After an abort the host leaves its listeners open, and only ceases to poll them.
    last_poll: Mutex<Option<Instant>>,
    /// Why the listener's sender was refused, or will not come.
    failure: OnceLock<Error>,
    /// The peer session that was started with the token.
    session: OnceLock<Weak<PeerSession>>,
}

impl PeerTable {
    pub fn start(context: Arc<Context>, bulk_streams: u8) -> Result<Arc<Self>> {
        let this = Arc::new(Self {
            context: context.clone(),
            bulk_streams,
            sockets: Mutex::default(),
            sessions: Mutex::default(),
            peers: Mutex::default(),
            registrations: Mutex::default(),
            next_listener_id: AtomicU64::new(0),
        });
        let peer_table = this.clone();
        let follow_network = async move {
            loop {
                let changed = peer_table.context.network.changed.listen();
                if peer_table.sockets.lock().info.is_some() {
                    let refresh = || peer_table.refresh_info();
                    catch_panic("announcing new addresses", refresh).unwrap_or_else(log_panic);
                }
                changed.await;
            }
        };
        context.runtime.spawn(follow_network).detach();
        Ok(this)
    }

    pub fn reserve(self: &Arc<Self>, device: &Device, admit: Admit) -> Result<Reservation> {
        if !self.sockets.lock().is_complete() {
            self.refresh_info();
        }
        let token = ListenerToken {
            id: self.next_listener_id.fetch_add(1, Ordering::Relaxed),
            token: process::random()?,
        };
        let connect_handle = ConnectHandle {
            process: self.context.process,
            token,
            nics: device.nics(),
            standbys: device.affinity.standbys,
            takes_gpu_memory: device.takes_gpu_memory(),
            addresses: self.sockets.lock().listen_addrs(device.nics())?,
        };
        let listener = Arc::new(ListenerState {
            token,
            since: Instant::now(),
            last_poll: Mutex::default(),
            failure: OnceLock::new(),
            session: OnceLock::new(),
        });
        (self.registrations.lock()).insert(token.id, (admit, listener.clone()));
        Ok(Reservation {
            peer_table: Arc::downgrade(self),
            connect_handle,
            listener,
        })
    }

    /// The sending session with that process, which may have yet to make its handshake.
    pub fn peer(self: &Arc<Self>, process: ProcessId) -> Result<Arc<Peer>> {
        let mut peers = self.peers.lock();
        if let Some(peer) = peers.get(&process)
            && peer.session.gone().is_none()
        {
            return Ok(peer.clone());
        }
        let peer = Peer::new(self.new_session(process::random()?, Side::Sending), process);
        peers.insert(process, peer.clone());
        let (this, running) = (self.clone(), peer.clone());
        let run = async move {
            running.run().await;
            this.forget(&running.session);
            remove_unless_replaced(&mut this.peers.lock(), &process, &running);
        };
        self.context.runtime.spawn(run).detach();
        Ok(peer)
    }

    pub fn peers(&self) -> Vec<Arc<Peer>> {
        self.peers.lock().values().cloned().collect()
    }

    /// Since when each listener that the host still wants has waited for its one sender.
    pub fn waiting_listeners(&self) -> Vec<Instant> {
        let patience = FORGOTTEN_AFTER.min(self.context.settings.listen_timeout());
        let waiting_since = |(admit, listener): &(Admit, Arc<ListenerState>)| {
            let is_wanted = match *listener.last_poll.lock() {
                Some(time) => time.elapsed() < ABANDONED_AFTER,
                None => listener.since.elapsed() < patience,
            };
            (is_wanted && matches!(admit, Admit::Once(_))).then_some(listener.since)
        };
        (self.registrations.lock().values().filter_map(waiting_since)).collect()
    }

    pub fn sessions(&self) -> Vec<Arc<PeerSession>> {
        self.sessions.lock().values().cloned().collect()
    }

    pub(super) fn session(&self, secret: Secret, side: Side) -> Option<Arc<PeerSession>> {
        let session = self.sessions.lock().get(&(secret, side)).cloned();
        session.filter(|session| session.gone().is_none())
    }

    /// Starts a receiving session with the holder of a listener's token.
    pub(super) fn accept_session(
        self: &Arc<Self>,
        secret: Secret,
        token: ListenerToken,
    ) -> Result<Arc<PeerSession>> {
        let listener = self.listener(token).ok_or_else(no_listener)?;
        let session = self.new_session(secret, Side::Receiving);
        let _ = listener.session.set(Arc::downgrade(&session));
        let (this, running) = (self.clone(), session.clone());
        let run = async move {
            let handle = |message| this.handle_senders_message(&running, message);
            let cause = running.run(handle, async {}).await;
            this.forget(&running);
            if matches!(cause.kind(), Kind::PeerGone | Kind::Panic) {
                let _ = listener.failure.set(cause);
            }
        };
        self.context.runtime.spawn(run).detach();
        Ok(session)
    }

    /// Returns false if the token is not good.
    pub(super) fn fail_listener(&self, token: ListenerToken, cause: &Error) -> bool {
        let Some(listener) = self.listener(token) else {
            return false;
        };
        let _ = listener.failure.set(cause.clone());
        true
    }

    /// Fails every listener that waits for its sender.
    pub(super) fn fail_listeners(&self, cause: &Error) {
        log::warn!("{cause}");
        for (_, listener) in self.registrations.lock().values() {
            let _ = listener.failure.set(cause.clone());
        }
    }

    fn listener(&self, token: ListenerToken) -> Option<Arc<ListenerState>> {
        let listener = self.registrations.lock().get(&token.id)?.1.clone();
        listener.token.admits(&token).then_some(listener)
    }

    fn handle_senders_message(&self, session: &Arc<PeerSession>, message: Message) -> Result<()> {
        match message {
            Message::Probe {
                number,
                route,
                offer,
                is_further,
            } => {
                let answer = session
                    .clone()
                    .answer_rdma_probe(number, route, offer, is_further);
                session.spawn("answering a probe", answer);
            }
            Message::Retire(route) => session.discard_paths(|path| path.route == Some(route)),
            Message::Standby { route, is_lost } => {
                session.note_standby(
                    route,
                    is_lost.then(|| "the sender has found it dead".into()),
                );
            }
            Message::DrainAnswer { number, has_path } => session.on_drain_answer(number, has_path),
            Message::Open { link, token } => {
                if let Err(error) = self.admit(token, session, link) {
                    let closed = LinkMessage::ReceiverClosed {
                        error: Some((&error).into()),
                        unfilled: Vec::new(),
                        eager: 0,
                    };
                    session.send(&Message::Link(link, closed));
                }
            }
            _ => return Err(Error::violation("a receiver's message")),
        }
        Ok(())
    }

    fn admit(&self, token: ListenerToken, session: &Arc<PeerSession>, link: LinkId) -> Result<()> {
        self.listener(token).ok_or_else(no_listener)?;
        let mut registrations = self.registrations.lock();
        match registrations.remove(&token.id).ok_or_else(no_listener)? {
            (Admit::Once(admit), _) => {
                drop(registrations);
                admit(session, link)
            }
            (Admit::Always(admit), listener) => {
                registrations.insert(token.id, (Admit::Always(admit.clone()), listener));
                drop(registrations);
                admit(session, link)
            }
        }
    }

    fn new_session(self: &Arc<Self>, secret: Secret, side: Side) -> Arc<PeerSession> {
        // The lock keeps the peer info from changing before the session is listed.
        let mut sockets = self.sockets.lock();
        let info = sockets.info.clone().or_else(|| self.refresh(&mut sockets));
        let info = info.expect("the first peer info is a change");
        let session = PeerSession::new(self.context.clone(), secret, side, info);
        self.sessions.lock().insert((secret, side), session.clone());
        session
    }

    fn forget(&self, session: &Arc<PeerSession>) {
        let key = (session.secret, session.side);
        remove_unless_replaced(&mut self.sessions.lock(), &key, session);
    }

    fn refresh_info(self: &Arc<Self>) {
        let mut sockets = self.sockets.lock();
        if let Some(info) = self.refresh(&mut sockets) {
            for session in self.sessions() {
                session.publish(info.clone());
            }
        }
    }

    fn refresh(self: &Arc<Self>, sockets: &mut ListenSockets) -> Option<Arc<PeerInfo>> {
        let accept = |listener| acceptor::spawn(listener, self.clone());
        sockets.refresh(&self.context, self.bulk_streams, accept)
    }
}

impl Reservation {
    /// The session of the sender that has presented the token, and has yet to open its link.
    pub fn sender_session(&self) -> Option<Arc<PeerSession>> {
        self.listener.session.get()?.upgrade()
    }

    /// Notes that the host still waits. The error says why no link will come.
    pub fn note_poll(&self) -> Result<()> {
        *self.listener.last_poll.lock() = Some(Instant::now());
        self.listener.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if let Some(peer_table) = self.peer_table.upgrade() {
            // The binding makes the registration outlive the lock.
            let _removed = (peer_table.registrations.lock()).remove(&self.listener.token.id);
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
