//! What the two ends of a one-sided connection say to each other, over a link each way.
//!
//! A link carries *batches* of records under one tag. Under another it carries the payloads that
//! the records call for, in their order and cut into segments. Links deliver each message once, so
//! nothing here knows of failover.

use std::collections::VecDeque;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::handshake::{ConnectHandle, Refusal, printable};
use crate::config::Transports;
use crate::error::{Error, Result};

pub const BATCH_TAG: i32 = 0;
pub const PAYLOAD_TAG: i32 = 1;
pub const BATCH_BYTES: usize = 16 << 10;
/// Payloads that follow an batch in a shared ring are copied faster from whole cache lines.
const BATCH_ALIGNMENT: usize = 64;
/// Whether it is a last one, and the length of its records.
const HEAD_BYTES: usize = 3;
pub const SEGMENT_BYTES: u64 = 4 << 20;
/// A write of host memory up to this size travels in its command, and saves a round trip.
pub const INLINE_BYTES: u64 = 1 << 10;
pub const OOB_FRAGMENT_BYTES: usize = 8 << 10;
/// Commands that may be unanswered.
pub const MAX_OUTSTANDING: usize = 4096;

pub type Rank = u32;
/// Names a registration at its owner.
pub type Key = u64;
/// Each end numbers its commands from 0.
pub type Sequence = u64;
/// OobQueues of one topic are read in the order of their sending.
pub type Topic = u64;

/// What carries a connection's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// RDMA, on InfiniBand or RoCE.
    Verbs,
    Tcp,
    /// Shared memory, within one machine.
    Shm,
    /// Copies between the GPUs of one machine, and shared memory for host buffers.
    CudaIpc,
}

/// Tells apart the connections between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Purpose {
    Joining,
    Oob,
    Tagged(u32),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionHello {
    pub from: Rank,
    pub to: Rank,
    pub purpose: Purpose,
    pub only: Option<Transport>,
    /// Where to call back.
    pub connect_handle: ConnectHandle,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    /// The first on every link.
    SessionHello(Box<SessionHello>),
    Command(Command),
    /// The payload of that read follows.
    Data(Sequence),
    Nak(Sequence, Nak),
    /// So many commands have been carried out or denied.
    Ack(Sequence),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// A payload of that length follows.
    Write(RemoteAddr, u64),
    WriteInline(RemoteAddr, Vec<u8>),
    Read(RemoteAddr, u64),
    Add(RemoteAddr, u64),
    Oob {
        topic: Topic,
        piece: Vec<u8>,
        is_last: bool,
    },
    /// Stands for a command that its requester could not prepare, and is denied.
    Abandoned,
    /// The requester has learnt of the naks among so many commands. Adds count again if that is all.
    ClearError(Sequence),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteAddr {
    pub key: Key,
    pub offset: u64,
}

/// What peers may do with memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights {
    pub read: bool,
    pub write: bool,
    pub atomic: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccessKind {
    Read,
    Write,
    Add,
}

/// Why a command changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Nak {
    Stale,
    OutOfBounds {
        offset: u64,
        len: u64,
        size: u64,
    },
    Forbidden(AccessKind),
    Misaligned,
    /// An add may be a signal, which must not vouch for a command that was denied.
    Skipped,
    /// The owner could not register or copy its memory.
    Failed(Refusal),
}

impl Transport {
    #[doc(hidden)]
    pub fn alone(self) -> Transports {
        Transports {
            verbs: self == Self::Verbs,
            tcp: self == Self::Tcp,
            shm: self == Self::Shm,
            cuda_ipc: self == Self::CudaIpc,
        }
    }
}

/// Its name in `BRAID_TRANSPORTS`.
impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.alone().fmt(f)
    }
}

impl Rights {
    pub const ALL: Self = Self {
        read: true,
        write: true,
        atomic: true,
    };

    /// Whether memory of that `size` admits the access.
    pub fn check(self, size: u64, verb: AccessKind, offset: u64, len: u64) -> Checked<()> {
        let is_allowed = match verb {
            AccessKind::Read => self.read,
            AccessKind::Write => self.write,
            AccessKind::Add => self.atomic,
        };
        if !is_allowed {
            return Err(Nak::Forbidden(verb));
        }
        check_bounds(size, offset, len)?;
        match verb == AccessKind::Add && !offset.is_multiple_of(8) {
            true => Err(Nak::Misaligned),
            false => Ok(()),
        }
    }
}

pub type Checked<T> = std::result::Result<T, Nak>;

pub fn check_bounds(size: u64, offset: u64, len: u64) -> Checked<()> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(Nak::OutOfBounds { offset, len, size }),
    }
}

impl From<Error> for Nak {
    fn from(error: Error) -> Self {
        // A record must fit an batch.
        let reason = printable(&error.to_string(), BATCH_BYTES / 8);
        Self::Failed((&Error::new(error.fault(), reason)).into())
    }
}

impl fmt::Display for Nak {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Stale => f.write_str(
                "the descriptor is stale: its memory was deregistered, or belongs to another \
                 communicator; get a new one from its owner",
            ),
            Self::OutOfBounds { offset, len, size } => write!(
                f,
                "{len} bytes at offset {offset} lie outside the {size} bytes that are registered"
            ),
            Self::Forbidden(verb) => {
                let right = match verb {
                    AccessKind::Read => "read",
                    AccessKind::Write => "write",
                    AccessKind::Add => "atomic",
                };
                write!(
                    f,
                    "the memory lacks the {right} permission; its owner must register it with that"
                )
            }
            Self::Misaligned => {
                f.write_str("an atomic add needs a word that is aligned to 8 bytes")
            }
            Self::Skipped => f.write_str(
                "an atomic add or signal was left out, since an operation before it had failed",
            ),
            Self::Failed(refusal) => f.write_str(&refusal.reason()),
        }
    }
}

/// Moves as many records as fit into `batch`, and returns its length. After one that `is_last`
/// the next is announced by mail, so that an idle receiver need post nothing.
pub fn pack(records: &mut VecDeque<Record>, is_last: bool, batch: &mut [u8; BATCH_BYTES]) -> usize {
    let mut len = HEAD_BYTES;
    while let Some(record) = records.front()
        && let Ok(packed) = postcard::to_slice(record, &mut batch[len..])
    {
        len += packed.len();
        records.pop_front();
    }
    let [low, high] = ((len - HEAD_BYTES) as u16).to_le_bytes();
    batch[..HEAD_BYTES].copy_from_slice(&[is_last.into(), low, high]);
    let padded = len.next_multiple_of(BATCH_ALIGNMENT);
    batch[len..padded].fill(0);
    padded
}

/// Returns whether the batch is a last one.
pub fn unpack(batch: &[u8], records: &mut VecDeque<Record>) -> Result<bool> {
    let malformed = || Error::violation("a malformed envelope");
    let Some((&[is_last @ (0 | 1), low, high], padded)) = batch.split_first_chunk() else {
        return Err(malformed());
    };
    let len = u16::from_le_bytes([low, high]).into();
    let mut rest = padded.get(..len).ok_or_else(malformed)?;
    while !rest.is_empty() {
        let record;
        (record, rest) = postcard::take_from_bytes(rest).map_err(|_| malformed())?;
        records.push_back(record);
    }
    Ok(is_last == 1)
}
