//! The connect handle, and the first messages on a socket.
//!
//! Each message, and the handle, is a preamble and a postcard body. The preamble never changes, so
//! that any two releases can name their mismatch.

use std::net::SocketAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ExportId;
use super::message::{Epoch, LinkId};
use super::route::{NicSet, Route};
use super::standby::Standbys;
use crate::error::{Error, Fault, Result, Scope};

/// The magic number, the wire version and the length of the body.
pub const PREAMBLE_BYTES: usize = 8;
const MAGIC: [u8; 4] = *b"BRAI";
const WIRE_VERSION: u16 = 11;
const MAX_BODY_BYTES: usize = 4 << 10;
const MAX_REASON_CHARS: usize = 8000;
/// The most that a probe sends over a stream, each way.
pub const MAX_PROBE_BYTES: u32 = 66 << 10;

/// What a listener gives the host to carry to the sender.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectHandle {
    /// The listener's process.
    pub process: ProcessId,
    /// The right to connect to the listener.
    pub token: ListenerToken,
    /// The NICs of the listener's device.
    pub nics: NicSet,
    /// The order in which the listener prefers its other NICs.
    pub standbys: Standbys,
    /// Whether the listener's device takes GPU pointers.
    pub takes_gpu_memory: bool,
    /// As many of the process's addresses as fit, the likeliest first.
    pub addresses: Vec<SocketAddr>,
}

/// Identifies a process. It is random, since an address may lead to another process than the one
/// that gave it.
pub type ProcessId = [u8; 8];
/// Identifies a peer session. It is random, and known only to the session's two processes.
pub type Secret = [u8; 16];

/// Names a listener, and proves the right to connect to it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ListenerToken {
    /// The listener's number in its process.
    pub id: u64,
    /// Random bytes.
    pub token: [u8; 16],
}

impl ConnectHandle {
    /// Encodes the handle, without its last addresses if need be. The peer learns those from the
    /// peer info.
    pub fn encode_within(&self, limit: usize) -> Vec<u8> {
        let mut short = self.clone();
        loop {
            let bytes = encode(&short);
            if bytes.len() <= limit || short.addresses.pop().is_none() {
                return bytes;
            }
        }
    }
}

impl ListenerToken {
    /// Whether `presented` has this token's bytes. Takes the same time wherever they differ.
    pub fn admits(&self, presented: &Self) -> bool {
        u128::from_ne_bytes(self.token) ^ u128::from_ne_bytes(presented.token) == 0
    }
}

/// The first message on every socket.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    /// The peer session that the socket belongs to.
    pub secret: Secret,
    /// What the socket is for.
    pub purpose: Purpose,
}

/// What a new socket is for.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Purpose {
    /// The socket becomes a control path. A session's first needs a listener's token, and makes the
    /// secret known.
    ControlPath(Option<(ProcessId, ListenerToken)>),
    /// Full-size packets cross the socket each way, and it becomes the route's control path.
    Probe {
        /// The route that is probed.
        route: Route,
        /// How many bytes cross each way.
        bytes: u32,
        /// The sender waits for as long as TCP needs.
        is_patient: bool,
    },
    /// The socket becomes one of a link's streams. On a Unix socket, the descriptor of the stream's
    /// memory follows.
    Join {
        /// The link that gets the stream.
        link: LinkId,
        /// The path set that the stream belongs to.
        epoch: Epoch,
        /// The path's number, or `None` for the link's control stream.
        path: Option<u8>,
    },
    /// Offers GPU memory. Its description follows, and its descriptor if it has one.
    Share {
        /// The link that the memory is registered with.
        link: LinkId,
        /// The sender's number for the memory.
        share: ExportId,
    },
    /// Nothing is sent on the socket, so that its end shows an exit.
    ExitWatch,
    /// Asks whether that side of the peer session still exists, and tells where the asking process
    /// listens.
    ConnectProbe(Side, Vec<SocketAddr>),
}

/// The two ends of a peer session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Side {
    /// The process that connects, sends the data and chooses the routes.
    Sending,
    /// The process that listens.
    Receiving,
}

/// The answer to a [`Hello`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    /// The socket is accepted.
    Welcome,
    /// The secret, or the process, is not known here.
    Stranger,
    /// The right process has answered, and cannot accept the socket.
    Refused(Refusal),
}

/// An error on its way to the peer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Refusal {
    fault: Fault,
    reason: String,
}

impl Side {
    /// The side that the peer is on.
    pub fn opposite(self) -> Self {
        match self {
            Self::Sending => Self::Receiving,
            Self::Receiving => Self::Sending,
        }
    }
}

impl Reply {
    /// The reply that passes an error on to the peer.
    pub fn refused(error: &Error) -> Self {
        Self::Refused(error.into())
    }

    /// Turns every reply but a welcome into its error.
    pub fn welcomed(self) -> Result<()> {
        match self {
            Self::Welcome => Ok(()),
            Self::Stranger => Err(Error::path("another process answers there")),
            Self::Refused(refusal) => Err(refusal.into()),
        }
    }
}

impl Refusal {
    /// Whether waiting for the network cannot help.
    pub fn is_permanent(&self) -> bool {
        self.fault != Fault::Remote
    }

    /// The peer's message, fit for one line of a log.
    pub fn reason(&self) -> String {
        printable(&self.reason, MAX_REASON_CHARS)
    }
}

impl From<&Error> for Refusal {
    fn from(error: &Error) -> Self {
        Self {
            fault: error.fault(),
            reason: error.to_string().chars().take(MAX_REASON_CHARS).collect(),
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let message = format!("the peer reports: {}", refusal.reason());
        match refusal.fault {
            Fault::Usage => Self::usage(message),
            _ if refusal.is_permanent() => Self::remote(message).scoped(Scope::Peer),
            _ => Self::remote(message),
        }
    }
}

/// The preamble and the body of a message.
pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(message).expect("handshake messages are plain data");
    let len = (body.len() as u16).to_le_bytes();
    [&MAGIC[..], &WIRE_VERSION.to_le_bytes(), &len, &body].concat()
}

/// The length of the body that follows this preamble.
pub fn body_len(preamble: [u8; PREAMBLE_BYTES]) -> Result<usize> {
    let [magic @ .., v0, v1, l0, l1] = preamble;
    let version = u16::from_le_bytes([v0, v1]);
    let len = usize::from(u16::from_le_bytes([l0, l1]));
    if magic != MAGIC {
        Err(Error::usage(
            "the peer is not Braid; set NCCL_NET_PLUGIN=braid and NCCL_NET=braid on every rank",
        ))
    } else if version != WIRE_VERSION {
        Err(Error::usage(format!(
            "the peer speaks wire version {version} and this rank {WIRE_VERSION}; run the same \
             Braid release on every rank"
        )))
    } else if len > MAX_BODY_BYTES {
        Err(Error::violation(format_args!(
            "a set-up message of {len} bytes"
        )))
    } else {
        Ok(len)
    }
}

/// Decodes a message whose preamble [`body_len`] has checked.
pub fn decode_body<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    postcard::from_bytes(body).map_err(|_| Error::violation("a malformed set-up message"))
}

/// Decodes the message at the start of `bytes`.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    let cut_short = || Error::violation("a set-up message that is cut short");
    let (preamble, rest) = bytes.split_first_chunk().ok_or_else(cut_short)?;
    decode_body(rest.get(..body_len(*preamble)?).ok_or_else(cut_short)?)
}

/// A peer's text, made fit for one line of a log.
pub fn printable(text: &str, limit: usize) -> String {
    let text: String = text.chars().take(limit).collect();
    text.replace(char::is_control, "?")
}
