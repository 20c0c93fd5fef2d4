//! A domain's sessions, and the callers that are yet to push which they are for.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::progress::{Activity, Progress, ProgressWaker, RunQueue};
use super::rx::Rx;
use super::session::{Session, SessionId};
use super::session_io::SessionIo;
use super::window::WindowTable;
use crate::error::{Error, Result};
use crate::link::{ConnectParams, Endpoint, Incoming};
use crate::peer::Reservation;
use crate::protocol::handshake::ConnectHandle;
use crate::protocol::rma::{Purpose, Rank, Record, SessionHello, Transport};
use crate::settings::Transports;

pub struct SessionTable {
    pub endpoint: Endpoint,
    pub windows: Arc<WindowTable>,
    pub connect_handle: ConnectHandle,
    run_queue: Arc<RunQueue>,
    accept_queue: Arc<Mutex<Vec<Incoming>>>,
    /// The agent holds this lock while it hears and seats them.
    callers: Mutex<Vec<PendingLink>>,
    state: Mutex<State>,
}

struct State {
    /// `None` once the table is closed.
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
    pub fn open(
        endpoint: Endpoint,
        windows: WindowTable,
        run_queue: Arc<RunQueue>,
    ) -> Result<Arc<Self>> {
        let (accept_queue, doorbell) = (Arc::<Mutex<Vec<_>>>::default(), Arc::new(OnceLock::new()));
        let (its_lobby, its_bell) = (accept_queue.clone(), doorbell.clone());
        let listener = endpoint.listen_for_many(move |arrival| {
            its_lobby.lock().push(arrival);
            // It is set before anybody has the invitation.
            its_bell.get().map(ProgressWaker::schedule);
        })?;
        let table = Arc::new(Self {
            endpoint,
            windows: Arc::new(windows),
            connect_handle: listener.connect_handle.clone(),
            run_queue,
            accept_queue,
            callers: Mutex::default(),
            state: Mutex::new(State {
                listener: Some(listener),
                sessions: HashMap::new(),
                traffic_class: None,
                has_joining_ended: false,
            }),
        });
        doorbell.get_or_init(|| table.run_queue.waker(Arc::downgrade(&table) as _));
        Ok(table)
    }

    /// The session at that address, which is started if neither end has yet. Each end dials its own
    /// sending link, so it does not matter who is first.
    pub fn session(
        &self,
        own_rank: Rank,
        address: SessionId,
        connect_handle: &ConnectHandle,
        only: Option<Transport>,
    ) -> Result<Arc<Session>> {
        let mut state = self.state.lock();
        if let Some(session) = state.sessions.get(&address) {
            if session.only == only {
                return Ok(session.clone());
            }
            let [a, b] =
                [session.only, only].map(|it| it.map_or("none".into(), |it| it.to_string()));
            return Err(Error::usage(format!(
                "one connection between ranks {own_rank} and {} was asked to insist on different \
                 transports, {a} and {b}; ask for the same at both ends, or use two tags",
                address.peer
            )));
        }
        if state.listener.is_none() {
            return Err(Error::peer_gone());
        }
        let connecting = self.endpoint.dial(ConnectParams {
            connect_handle: connect_handle.clone(),
            traffic_class: state.traffic_class,
            transports: only.map_or(Transports::ALL, Transport::alone),
        });
        let hello = SessionHello {
            from: own_rank,
            to: address.peer,
            purpose: address.purpose,
            only,
            connect_handle: self.connect_handle.clone(),
        };
        let timeout = self.endpoint.peer_timeout();
        let io = SessionIo::new(connecting, hello, self.windows.clone(), timeout);
        let session = Session::start(address, only, io, &self.run_queue);
        state.sessions.insert(address, session.clone());
        Ok(session)
    }

    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.state.lock().sessions.values().cloned().collect()
    }

    pub fn set_traffic_class(&self, class: Option<u8>) {
        self.state.lock().traffic_class = class;
    }

    pub fn end_joining(&self) {
        // The agent holds this lock while it seats a caller, so each is either listed or refused.
        let _callers = self.callers.lock();
        self.state.lock().has_joining_ended = true;
    }

    /// No session starts after this.
    pub fn close(&self) {
        let mut callers = self.callers.lock();
        self.state.lock().listener = None;
        self.accept_queue.lock().clear();
        callers.clear();
    }

    /// Returns the caller if it has yet to greet. One that fails has its own end to tell of it.
    fn poll_pending(&self, caller: PendingLink) -> Option<PendingLink> {
        let mut rx = match caller {
            PendingLink::Accepting(mut arrival) => match arrival.poll().ok()? {
                Some(link) => Box::new(Rx::new(link).inspect_err(warn).ok()?),
                None => return Some(PendingLink::Accepting(arrival)),
            },
            PendingLink::AwaitingHello(rx) => rx,
        };
        match rx.recv_batch(false) {
            Ok(true) => self.attach(*rx),
            Ok(false) => return Some(PendingLink::AwaitingHello(rx)),
            Err(cause) => rx.abort(cause),
        }
        None
    }

    fn attach(&self, mut rx: Rx) {
        let Some(Record::SessionHello(hello)) = rx.records.pop_front() else {
            return rx.abort(Error::violation("a link that starts with no greeting"));
        };
        if hello.purpose == Purpose::Joining && self.state.lock().has_joining_ended {
            return rx.abort(Error::usage(
                "the unique id has been used, and serves only one join; make a new id for each",
            ));
        }
        let address = SessionId {
            peer: hello.from,
            purpose: hello.purpose,
        };
        match self.session(hello.to, address, &hello.connect_handle, hello.only) {
            Ok(session) => session.attach(rx).map_or((), |(it, cause)| it.abort(cause)),
            Err(cause) => {
                // Our own end would wait for this very link.
                let ours = self.state.lock().sessions.get(&address).cloned();
                ours.inspect(|session| session.fail(cause.clone()));
                rx.abort(cause);
            }
        }
    }
}

impl Progress for SessionTable {
    fn poll(self: Arc<Self>) -> Activity {
        let mut callers = self.callers.lock();
        callers.extend(
            self.accept_queue
                .lock()
                .drain(..)
                .map(PendingLink::Accepting),
        );
        *callers = callers
            .drain(..)
            .filter_map(|it| self.poll_pending(it))
            .collect();
        match callers.is_empty() {
            true => Activity::Idle,
            false => Activity::SlowPolling,
        }
    }
}

fn warn(error: &Error) {
    log::warn!("{error}");
}
