//! Braid's own bootstrap. It runs on ordinary sessions, and so has their tokens and failover.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::bootstrap::all_gather_by_messages;
use super::communicator::{Group, check_message};
use super::{Bootstrap, Error, ErrorKind, OobTopic, Pending, Result, check_job, engine};
use crate::protocol::handshake::{self, ConnectHandle};
use crate::protocol::rma::{Purpose, Rank};
use crate::rma::{Domain, KeyScheme, Session, SessionId, Timeout};
use crate::sys::fork::PerProcess;

/// A send may have to set up its connection, however short the application's timeout for receives
/// is.
const SHORTEST_SEND_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_PAUSE: Duration = Duration::from_millis(2);

/// The domains that listen for the ids which this process has made and not yet joined.
static LISTENERS: PerProcess<Mutex<HashMap<UniqueId, Arc<Domain>>>> = PerProcess::new();

/// Names the place where a job meets. One rank makes the id, and the application carries it to the
/// other ranks as bytes or as text. Any process that has the id can join the job.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct UniqueId([u8; Self::BYTES]);

/// A [`Bootstrap`] among the ranks that have joined one [`UniqueId`].
pub struct Rendezvous {
    group: Group,
    timeout: Duration,
    /// Setting this flag makes every wait of this bootstrap time out.
    pub(super) is_cancelled: Arc<AtomicBool>,
}

impl UniqueId {
    /// The length of an id as bytes.
    pub const BYTES: usize = 128;

    /// Makes an id and listens for ranks. This process must then join as one of the ranks. An id
    /// serves one join, whether or not that join succeeds.
    pub fn new() -> Result<Self> {
        let domain = Domain::new(engine()?, 0, KeyScheme::Random)?;
        let id = Self::of(&domain);
        LISTENERS.get().lock().insert(id, domain);
        Ok(id)
    }

    /// Encodes the id. The bytes hold the job's secret.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        self.0
    }

    /// Decodes the result of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes = bytes.try_into();
        let id = Self(bytes.map_err(|_| not_an_id(&"it has another length"))?);
        id.connect_handle().map(|_| id)
    }

    pub(super) fn of(domain: &Domain) -> Self {
        Self(domain.encoded_handle())
    }

    pub(super) fn connect_handle(&self) -> Result<ConnectHandle> {
        handshake::decode(&self.0).map_err(|cause| not_an_id(&cause))
    }
}

/// Writes the id in hexadecimal, which [`FromStr`] parses.
impl fmt::Display for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// Leaves out the bytes, which hold a secret.
impl fmt::Debug for UniqueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UniqueId").finish_non_exhaustive()
    }
}

impl FromStr for UniqueId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digit = |byte: u8| char::from(byte).to_digit(16);
        let byte = |pair: &[u8]| Some((digit(pair[0])? << 4 | digit(*pair.get(1)?)?) as u8);
        let pairs = text.trim().as_bytes().chunks(2).take(Self::BYTES + 1);
        let bytes: Option<Vec<_>> = pairs.map(byte).collect();
        Self::from_bytes(&bytes.ok_or_else(|| not_an_id(&"it is not hexadecimal"))?)
    }
}

impl Rendezvous {
    /// Returns once all `size` ranks have joined. `timeout` bounds the join, each later receive and
    /// each send. A send gets at least 30 s, and so does the list of ranks that the maker of the id
    /// sends at the end of the join.
    pub fn join(id: &UniqueId, rank: u32, size: u32, timeout: Duration) -> Result<Self> {
        Self::join_within(id, rank, size, &mut Timeout::new(timeout))
    }

    pub(super) fn join_within(
        id: &UniqueId,
        rank: u32,
        size: u32,
        timeout: &mut Timeout,
    ) -> Result<Self> {
        check_job(rank, size)?;
        let own = LISTENERS.get().lock().remove(id);
        let (ids, domain) = match own {
            Some(domain) => (join_as_root(&domain, rank, size, timeout)?, domain),
            None => {
                let domain = Domain::new(engine()?, 0, KeyScheme::Random)?;
                (join_as_member(&domain, id, rank, size, timeout)?, domain)
            }
        };
        Ok(Self {
            group: Group::new(domain, rank, size, ids.chunks(UniqueId::BYTES))?,
            timeout: timeout.limit(),
            is_cancelled: Arc::default(),
        })
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}

impl Bootstrap for Rendezvous {
    fn rank(&self) -> u32 {
        self.group.rank
    }

    fn size(&self) -> u32 {
        self.group.size()
    }

    /// Returns once the message will arrive even if this process exits at once.
    fn send(&self, peer: u32, tag: u32, bytes: &[u8]) -> Result<()> {
        let (session, watermark) = self.group.send(peer, tag, bytes)?;
        let is_cancelled = || self.is_cancelled();
        let limit = self.timeout.max(SHORTEST_SEND_TIMEOUT);
        let timeout = &mut Timeout::cancellable(limit, &is_cancelled);
        let Some(outcome) = session.await_sent(watermark, timeout) else {
            let what = format!("a message to rank {peer} with tag {tag} to be sent");
            return Err(Error::timeout(what, timeout));
        };
        Ok(outcome?)
    }

    fn recv(&self, peer: u32, tag: u32) -> Result<Vec<u8>> {
        let what = format!("a message from rank {peer} with tag {tag}");
        let is_cancelled = || self.is_cancelled();
        let timeout = &mut Timeout::cancellable(self.timeout, &is_cancelled);
        Pending::new(what, self.group.recv(peer, tag)).wait_within(timeout)
    }

    fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        check_message(bytes)?;
        all_gather_by_messages(self, bytes)
    }
}

/// Collects the ids of all ranks, and sends each rank either the whole list or the error.
fn join_as_root(domain: &Domain, rank: Rank, size: u32, timeout: &mut Timeout) -> Result<Vec<u8>> {
    let ids = gather(domain, rank, size, timeout);
    domain.sessions().end_joining();
    let answer = postcard::to_stdvec(&ids.as_ref().map_err(Error::to_string));
    let answer = answer.expect("the answer is plain data");
    let members = joining_sessions(domain);
    for session in &members {
        // A rank that has left is noticed at the next collective call.
        let _ = session.send_oob(OobTopic::Joining.into(), &answer);
    }
    let ids = ids?;
    let timeout = &mut Timeout::new(timeout.limit().max(SHORTEST_SEND_TIMEOUT));
    for session in &members {
        if session.await_sent(session.submitted(), timeout).is_none() {
            let what = format!("rank {} to take the list of ranks", session.id.peer);
            return Err(Error::timeout(what, timeout));
        }
    }
    Session::close_all(&members, timeout);
    Ok(ids)
}

fn gather(domain: &Domain, rank: Rank, size: u32, timeout: &mut Timeout) -> Result<Vec<u8>> {
    let mut ids = vec![None; size as usize];
    ids[rank as usize] = Some(UniqueId::of(domain));
    let mut seen = HashSet::new();
    while let Some(missing) = ids.iter().position(Option::is_none) {
        if timeout.next_sleep().is_none() {
            let count = ids.iter().filter(|id| id.is_none()).count();
            let what = format!("{count} of {size} ranks to join, the first being rank {missing},");
            return Err(Error::timeout(what, timeout));
        }
        thread::sleep(POLL_PAUSE);
        for session in joining_sessions(domain) {
            let peer = session.id.peer;
            if !seen.insert(peer) {
                continue;
            }
            let message = recv_joining(&session, format!("rank {peer} to join"), timeout)?;
            let (peer_size, id) = message.split_first_chunk().unwrap_or((&[0; 4], &[]));
            let (peer_size, id) = (u32::from_le_bytes(*peer_size), UniqueId::from_bytes(id)?);
            let problem = match ids.get_mut(peer as usize) {
                Some(entry @ None) if peer_size == size => {
                    *entry = Some(id);
                    continue;
                }
                _ if peer == rank => {
                    format!("two processes claim to be rank {peer}; give each its own")
                }
                _ => format!(
                    "rank {peer} counts {peer_size} ranks and rank {rank} {size}; give all the same size"
                ),
            };
            return Err(Error::usage(problem));
        }
    }
    Ok(ids.iter().flatten().flat_map(UniqueId::to_bytes).collect())
}

fn joining_sessions(domain: &Domain) -> Vec<Arc<Session>> {
    let mut sessions = domain.sessions().all();
    sessions.retain(|session| session.id.purpose == Purpose::Joining);
    sessions
}

fn recv_joining(session: &Arc<Session>, what: String, timeout: &mut Timeout) -> Result<Vec<u8>> {
    let message = session.recv_oob(OobTopic::Joining.into()).read();
    Pending::new(what, async { Ok(message.await?) }).wait_within(timeout)
}

fn join_as_member(
    domain: &Domain,
    id: &UniqueId,
    rank: Rank,
    size: u32,
    timeout: &mut Timeout,
) -> Result<Vec<u8>> {
    let session_id = SessionId {
        peer: SessionId::ROOT,
        purpose: Purpose::Joining,
    };
    let root = id.connect_handle()?;
    let session = domain.sessions().open(rank, session_id, &root, None)?;
    let message = [&size.to_le_bytes()[..], &UniqueId::of(domain).0].concat();
    // If the session has failed already, the wait for the answer gives that error.
    let _ = session.send_oob(OobTopic::Joining.into(), &message);
    let what = "all ranks to join, and the one that made the id to say so,".into();
    let answer = recv_joining(&session, what, timeout);
    let answer = answer.map_err(|error| match error.kind() {
        // The maker of a used id may have closed its bootstrap or exited, and cannot say so then.
        ErrorKind::Remote => Error::new(
            ErrorKind::Remote,
            format!("{error}. A unique id serves only one join; if this one has been used, make a new id"),
        ),
        _ => error,
    })?;
    let answer = postcard::from_bytes::<std::result::Result<Vec<u8>, String>>(&answer);
    let answer = answer.unwrap_or(Err("its answer is malformed".into()));
    answer.map_err(|reason| {
        let reason = handshake::printable(&reason, 2000);
        Error::new(ErrorKind::Remote, reason).context("the rank that made the id reports")
    })
}

fn not_an_id(cause: &dyn fmt::Display) -> Error {
    Error::argument(format!(
        "that is not a unique id of this Braid release; pass on all {} bytes of one ({cause})",
        UniqueId::BYTES
    ))
}
