//! A node's sessions, and the callers that are yet to say which they are for.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::agent::{Board, Chore, Errand, Pace};
use super::area::Areas;
use super::inlet::Inlet;
use super::session::{Address, Session};
use super::wiring::Wiring;
use crate::error::{Error, Result};
use crate::link::{ConnectParams, Endpoint, Incoming};
use crate::peer::Reservation;
use crate::protocol::handshake::ConnectHandle;
use crate::protocol::rma::{Greeting, Purpose, Rank, Record, Transport};
use crate::settings::Transports;

pub struct Desk {
    pub endpoint: Endpoint,
    pub areas: Arc<Areas>,
    pub connect_handle: ConnectHandle,
    board: Arc<Board>,
    lobby: Arc<Mutex<Vec<Incoming>>>,
    /// The agent holds this lock while it hears and seats them.
    callers: Mutex<Vec<Caller>>,
    book: Mutex<Book>,
}

struct Book {
    /// `None` once the desk is closed.
    door: Option<Reservation>,
    sessions: HashMap<Address, Arc<Session>>,
    traffic_class: Option<u8>,
    has_joining_ended: bool,
}

enum Caller {
    Arriving(Incoming),
    Silent(Box<Inlet>),
}

impl Desk {
    pub fn open(endpoint: Endpoint, areas: Areas, board: Arc<Board>) -> Result<Arc<Self>> {
        let (lobby, doorbell) = (Arc::<Mutex<Vec<_>>>::default(), Arc::new(OnceLock::new()));
        let (its_lobby, its_bell) = (lobby.clone(), doorbell.clone());
        let door = endpoint.listen_for_many(move |arrival| {
            its_lobby.lock().push(arrival);
            // It is set before anybody has the invitation.
            its_bell.get().map(Errand::raise);
        })?;
        let desk = Arc::new(Self {
            endpoint,
            areas: Arc::new(areas),
            connect_handle: door.connect_handle.clone(),
            board,
            lobby,
            callers: Mutex::default(),
            book: Mutex::new(Book {
                door: Some(door),
                sessions: HashMap::new(),
                traffic_class: None,
                has_joining_ended: false,
            }),
        });
        doorbell.get_or_init(|| desk.board.errand(Arc::downgrade(&desk) as _));
        Ok(desk)
    }

    /// The session at that address, which is started if neither end has yet. Each end dials its own
    /// sending link, so it does not matter who is first.
    pub fn session(
        &self,
        own_rank: Rank,
        address: Address,
        connect_handle: &ConnectHandle,
        only: Option<Transport>,
    ) -> Result<Arc<Session>> {
        let mut book = self.book.lock();
        if let Some(session) = book.sessions.get(&address) {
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
        if book.door.is_none() {
            return Err(Error::peer_gone());
        }
        let connecting = self.endpoint.dial(ConnectParams {
            connect_handle: connect_handle.clone(),
            traffic_class: book.traffic_class,
            transports: only.map_or(Transports::ALL, Transport::alone),
        });
        let greeting = Greeting {
            from: own_rank,
            to: address.peer,
            purpose: address.purpose,
            only,
            connect_handle: self.connect_handle.clone(),
        };
        let timeout = self.endpoint.peer_timeout();
        let wiring = Wiring::new(connecting, greeting, self.areas.clone(), timeout);
        let session = Session::start(address, only, wiring, &self.board);
        book.sessions.insert(address, session.clone());
        Ok(session)
    }

    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.book.lock().sessions.values().cloned().collect()
    }

    pub fn set_traffic_class(&self, class: Option<u8>) {
        self.book.lock().traffic_class = class;
    }

    pub fn end_joining(&self) {
        // The agent holds this lock while it seats a caller, so each is either listed or refused.
        let _callers = self.callers.lock();
        self.book.lock().has_joining_ended = true;
    }

    /// No session starts after this.
    pub fn close(&self) {
        let mut callers = self.callers.lock();
        self.book.lock().door = None;
        self.lobby.lock().clear();
        callers.clear();
    }

    /// Returns the caller if it has yet to greet. One that fails has its own end to tell of it.
    fn hear(&self, caller: Caller) -> Option<Caller> {
        let mut inlet = match caller {
            Caller::Arriving(mut arrival) => match arrival.poll().ok()? {
                Some(link) => Box::new(Inlet::new(link).inspect_err(warn).ok()?),
                None => return Some(Caller::Arriving(arrival)),
            },
            Caller::Silent(inlet) => inlet,
        };
        match inlet.open_envelope(false) {
            Ok(true) => self.seat(*inlet),
            Ok(false) => return Some(Caller::Silent(inlet)),
            Err(cause) => inlet.abort(cause),
        }
        None
    }

    fn seat(&self, mut inlet: Inlet) {
        let Some(Record::Greeting(greeting)) = inlet.records.pop_front() else {
            return inlet.abort(Error::violation("a link that starts with no greeting"));
        };
        if greeting.purpose == Purpose::Joining && self.book.lock().has_joining_ended {
            return inlet.abort(Error::usage(
                "the unique id has been used, and serves only one join; make a new id for each",
            ));
        }
        let address = Address {
            peer: greeting.from,
            purpose: greeting.purpose,
        };
        match self.session(
            greeting.to,
            address,
            &greeting.connect_handle,
            greeting.only,
        ) {
            Ok(session) => session
                .attach(inlet)
                .map_or((), |(it, cause)| it.abort(cause)),
            Err(cause) => {
                // Our own end would wait for this very link.
                let ours = self.book.lock().sessions.get(&address).cloned();
                ours.inspect(|session| session.fail(cause.clone()));
                inlet.abort(cause);
            }
        }
    }
}

impl Chore for Desk {
    fn run(self: Arc<Self>) -> Pace {
        let mut callers = self.callers.lock();
        callers.extend(self.lobby.lock().drain(..).map(Caller::Arriving));
        *callers = callers.drain(..).filter_map(|it| self.hear(it)).collect();
        match callers.is_empty() {
            true => Pace::Idle,
            false => Pace::Dozing,
        }
    }
}

fn warn(error: &Error) {
    log::warn!("{error}");
}
