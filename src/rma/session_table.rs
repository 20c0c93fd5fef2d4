//! A domain's sessions, and the incoming links that have yet to say which session they belong to.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::domain::DomainContext;
use super::progress::{Activity, Progress, ProgressWaker};
use super::rx::Rx;
use super::session::{Session, SessionId};
use super::session_io::SessionIo;
use crate::error::{Error, Result};
use crate::link::{ConnectParams, Incoming};
use crate::peer::Reservation;
use crate::protocol::handshake::ConnectHandle;
use crate::protocol::rma::{Purpose, Rank, Record, SessionHello, Transport};
use crate::settings::Transports;
use crate::sys::fork::Origin;

pub struct SessionTable {
    pub(super) connect_handle: ConnectHandle,
    /// The listener puts new links here, so that it never waits for the lock of `pending`.
    accept_queue: Arc<Mutex<Vec<PendingLink>>>,
    /// The progress thread holds this lock while it attaches links to sessions.
    pending: Mutex<Vec<PendingLink>>,
    state: Mutex<State>,
    context: Arc<DomainContext>,
    origin: Origin,
}

#[derive(Default)]
struct State {
    /// The listener is `None` once the domain closes.
    listener: Option<Reservation>,
    sessions: HashMap<SessionId, Arc<Session>>,
    traffic_class: Option<u8>,
    has_joining_ended: bool,
}

enum PendingLink {
    Accepting(Incoming),
    AwaitingHello(Box<Rx>),
}

impl SessionTable {
    pub(super) fn listen(context: Arc<DomainContext>) -> Result<Arc<Self>> {
        let accept_queue = Arc::<Mutex<Vec<_>>>::default();
        let waker = Arc::<OnceLock<Arc<ProgressWaker>>>::default();
        let (queue, shared_waker) = (accept_queue.clone(), waker.clone());
        let listener = context.endpoint.listen_for_many(move |incoming| {
            queue.lock().push(PendingLink::Accepting(incoming));
            // The waker is set before any peer can have the connect handle.
            if let Some(waker) = shared_waker.get() {
                waker.schedule();
            }
        })?;
        let table = Arc::new(Self {
            connect_handle: listener.connect_handle.clone(),
            accept_queue,
            pending: Mutex::default(),
            state: Mutex::new(State {
                listener: Some(listener),
                ..State::default()
            }),
            context,
            origin: Origin::here(),
        });
        waker.get_or_init(|| table.context.run_queue.waker(Arc::downgrade(&table) as _));
        Ok(table)
    }

    /// Returns the session with that id, and starts it without waiting if neither end has done so.
    /// Each end dials its own sending link, so it does not matter which end is first.
    pub fn open(
        &self,
        own_rank: Rank,
        id: SessionId,
        connect_handle: &ConnectHandle,
        only: Option<Transport>,
    ) -> Result<Arc<Session>> {
        self.origin.refuse_inherited()?;
        let mut state = self.state.lock();
        if let Some(session) = state.sessions.get(&id) {
            if session.only == only {
                return Ok(session.clone());
            }
            let [a, b] =
                [session.only, only].map(|it| it.map_or("none".into(), |it| it.to_string()));
            return Err(Error::usage(format!(
                "one connection between ranks {own_rank} and {} was asked to insist on different \
                 transports, {a} and {b}; ask for the same at both ends, or use two tags",
                id.peer
            )));
        }
        if state.listener.is_none() {
            return Err(Error::peer_gone());
        }
        let connecting = self.context.endpoint.dial(ConnectParams {
            carries_collectives: false,
            is_pinned: false,
            connect_handle: connect_handle.clone(),
            traffic_class: state.traffic_class,
            transports: only.map_or(Transports::ALL, Transport::alone),
        });
        let hello = SessionHello {
            from: own_rank,
            to: id.peer,
            purpose: id.purpose,
            only,
            connect_handle: self.connect_handle.clone(),
        };
        let io = SessionIo::new(connecting, hello, self.context.clone());
        let session = Session::start(id, only, io);
        state.sessions.insert(id, session.clone());
        Ok(session)
    }

    /// Returns every session, including those that peers have started and those that have ended.
    pub fn all(&self) -> Vec<Arc<Session>> {
        self.state.lock().sessions.values().cloned().collect()
    }

    /// Sets the traffic class of the sessions that start from now on.
    pub fn set_traffic_class(&self, class: Option<u8>) {
        self.state.lock().traffic_class = class;
    }

    /// From now on, a rank that connects to join is told that the unique id has been used.
    pub fn end_joining(&self) {
        // With this lock, each joining rank either has its session already or will be refused.
        let _pending = self.pending.lock();
        self.state.lock().has_joining_ended = true;
    }

    /// No session starts after this.
    pub(super) fn stop_listening(&self) {
        self.state.lock().listener = None;
        drop(self.take_pending());
    }

    fn take_pending(&self) -> Vec<PendingLink> {
        let mut links = mem::take(&mut *self.pending.lock());
        links.append(&mut self.accept_queue.lock());
        links
    }

    /// Returns the link if it is still pending. When a link fails, its sender reports the error.
    fn poll_pending(&self, link: PendingLink) -> Option<PendingLink> {
        let mut rx = match link {
            PendingLink::AwaitingHello(rx) => rx,
            PendingLink::Accepting(mut incoming) => match incoming.poll() {
                Ok(None) => return Some(PendingLink::Accepting(incoming)),
                Ok(Some(link)) => {
                    let rx = Rx::new(link, &self.context);
                    Box::new(rx.inspect_err(|error| log::warn!("{error}")).ok()?)
                }
                Err(_) => {
                    self.context.drop_in_background(incoming);
                    return None;
                }
            },
        };
        let session = match rx.mrs.poll_job().and_then(|()| rx.recv_batch(false)) {
            Ok(false) => return Some(PendingLink::AwaitingHello(rx)),
            Ok(true) => self.session_for(rx.records.pop_front()),
            Err(cause) => Err(cause),
        };
        let rejected = match session {
            Ok(session) => session.attach(rx).err(),
            Err(cause) => Some((rx, cause)),
        };
        if let Some((rx, cause)) = rejected {
            let close = move || rx.mrs.closing(Some(cause))();
            self.context.runtime.offload_and_forget(close);
        }
        None
    }

    fn session_for(&self, first_record: Option<Record>) -> Result<Arc<Session>> {
        let Some(Record::SessionHello(hello)) = first_record else {
            return Err(Error::violation("a link that starts with no hello"));
        };
        if hello.purpose == Purpose::Joining && self.state.lock().has_joining_ended {
            return Err(Error::usage(
                "the unique id has been used, and serves only one join; make a new id for each",
            ));
        }
        let id = SessionId {
            peer: hello.from,
            purpose: hello.purpose,
        };
        let opened = self.open(hello.to, id, &hello.connect_handle, hello.only);
        let existing = self.state.lock().sessions.get(&id).cloned();
        if let (Err(cause), Some(session)) = (&opened, existing) {
            // Our end of the session would otherwise wait for the link that is being rejected.
            session.abort(cause.clone());
        }
        opened
    }
}

impl Progress for SessionTable {
    fn doing(&self) -> &'static str {
        "accepting one-sided connections"
    }

    fn poll(self: Arc<Self>) -> Activity {
        let mut pending = self.pending.lock();
        pending.append(&mut self.accept_queue.lock());
        let still_pending = pending.drain(..).filter_map(|it| self.poll_pending(it));
        *pending = still_pending.collect();
        if pending.is_empty() {
            Activity::Idle
        } else {
            Activity::SlowPolling
        }
    }

    /// Closing the pending links fails their senders' sessions, and those then fail ours.
    fn on_panic(self: Arc<Self>, error: Error) {
        log::warn!("{error}");
        self.context.drop_in_background(self.take_pending());
    }
}
