//! The handle, and the first words on a socket.
//!
//! Each message, and the handle, is a preamble and a postcard body. The preamble never changes, so
//! that any two releases can name their mismatch.

use std::net::SocketAddr;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::ExportId;
use super::message::{Epoch, LinkId};
use super::route::{NicSet, Route};
use crate::error::{Error, Fault, Result, Scope};

pub const PREAMBLE_BYTES: usize = 8;
const MAGIC: [u8; 4] = *b"BRAI";
const WIRE_VERSION: u16 = 8;
const MAX_BODY_BYTES: usize = 4 << 10;
const MAX_REASON_CHARS: usize = 8000;
pub const MAX_PROBE_BYTES: u32 = 66 << 10;

/// What a listener gives the host to carry to the sender.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectHandle {
    pub process: ProcessId,
    pub token: ListenerToken,
    /// The NICs of the listener's device.
    pub nics: NicSet,
    pub takes_gpu_memory: bool,
    /// As many of the process's addresses as fit, the likeliest first.
    pub addresses: Vec<SocketAddr>,
}

/// Random. An address may lead to another process than the one that gave it.
pub type ProcessId = [u8; 8];
/// Random, and known only to two related processes.
pub type Secret = [u8; 16];

/// Names a listener, and proves the right to connect to it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ListenerToken {
    pub id: u64,
    pub token: [u8; 16],
}

impl ConnectHandle {
    /// Leaves out the last addresses, if need be. The peer learns them from the peer info.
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
    /// Takes the same time wherever the tokens differ.
    pub fn admits(&self, presented: &Self) -> bool {
        u128::from_ne_bytes(self.token) ^ u128::from_ne_bytes(presented.token) == 0
    }
}

/// The first message on every socket.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    pub secret: Secret,
    pub purpose: Purpose,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Purpose {
    /// The socket becomes a control path. The first needs a ticket, and makes the secret known.
    ControlPath(Option<(ProcessId, ListenerToken)>),
    /// So many bytes cross the socket each way, and it becomes that route's control path.
    Probe {
        route: Route,
        bytes: u32,
        /// The caller waits for as long as TCP needs.
        is_patient: bool,
    },
    /// The socket becomes one of a link's streams: its control stream, or the path of that number.
    /// On a Unix socket, the descriptor of the stream's memory follows.
    Join {
        link: LinkId,
        epoch: Epoch,
        path: Option<u8>,
    },
    /// Offers GPU memory. Its description follows, and its descriptor if it has one.
    Share { link: LinkId, share: ExportId },
    /// The socket stays silent, and its end tells of an exit.
    ExitWatch,
    /// Asks whether that side of the peer session still exists, and tells where the caller listens.
    ConnectProbe(Side, Vec<SocketAddr>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Side {
    Sending,
    Receiving,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Welcome,
    /// The secret, or the process, is not known here.
    Stranger,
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

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let body = postcard::to_stdvec(message).expect("handshake messages are plain data");
    [
        &MAGIC[..],
        &WIRE_VERSION.to_le_bytes(),
        &(body.len() as u16).to_le_bytes(),
        &body,
    ]
    .concat()
}

/// The length of the body that follows this preamble.
pub fn body_len(preamble: [u8; PREAMBLE_BYTES]) -> Result<usize> {
    let [magic @ .., v0, v1, l0, l1] = preamble;
    let (version, len) = (
        u16::from_le_bytes([v0, v1]),
        usize::from(u16::from_le_bytes([l0, l1])),
    );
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
    text.chars()
        .take(limit)
        .map(|c| if c.is_control() { '?' } else { c })
        .collect()
}
