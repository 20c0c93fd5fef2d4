//! The wire format of a one-sided session, which has one link in each direction.
//!
//! A link carries *batches* of records under one tag. Under another tag it carries the payloads
//! that the records name, in the same order and cut into segments. Links deliver each message
//! exactly once, so nothing here knows of failover.

use std::collections::VecDeque;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::handshake::{ConnectHandle, Refusal, printable};
use crate::config::Transports;
use crate::error::{Error, Result};

/// The message tag of batches.
pub const BATCH_TAG: i32 = 0;
/// The message tag of payload segments.
pub const PAYLOAD_TAG: i32 = 1;
/// The largest size of a batch.
pub const BATCH_BYTES: usize = 16 << 10;
/// Batches are padded to whole cache lines, which speeds up the copies of the payloads that follow
/// them in a shared ring.
const BATCH_ALIGNMENT: usize = 64;
/// A batch's header holds its `is_last` flag and the length of its records.
const HEAD_BYTES: usize = 3;
/// The largest part of a payload that travels as one message.
pub const SEGMENT_BYTES: u64 = 4 << 20;
/// A write of host memory up to this size travels in its command, and saves a round trip.
pub const INLINE_BYTES: u64 = 1 << 10;
/// The largest part of an out-of-band message that one command carries.
pub const OOB_FRAGMENT_BYTES: usize = 8 << 10;
/// The most commands that one end may have unacknowledged.
pub const MAX_OUTSTANDING: usize = 4096;

/// A process's number in its group.
pub type Rank = u32;
/// Names a window at the rank that owns it.
pub type Key = u64;
/// The number of a command. Each end counts its own commands from 0.
pub type Sequence = u64;
/// Names a stream of out-of-band messages, which are received in the order of their sending.
pub type Topic = u64;

/// The transport that carries a connection's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Transport {
    /// RDMA, on InfiniBand or RoCE.
    Verbs,
    /// TCP, over any IP network.
    Tcp,
    /// Shared memory, within one machine.
    Shm,
    /// Copies between the GPUs of one machine, and shared memory for host buffers.
    CudaIpc,
}

/// Tells apart the sessions between two ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Purpose {
    /// The session between a joining rank and the rank that made the unique id.
    Joining,
    /// The session for a group's out-of-band messages.
    Oob,
    /// The application's connection with this tag.
    Tagged(u32),
}

/// Tells the accepting end which session a new link belongs to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SessionHello {
    /// The sender's rank.
    pub from: Rank,
    /// The receiver's rank, as far as the sender knows it.
    pub to: Rank,
    /// Which of the sessions between the two ranks this is.
    pub purpose: Purpose,
    /// The one transport that the session may use, if it is restricted.
    pub only: Option<Transport>,
    /// The handle with which the receiver dials the link in the other direction.
    pub connect_handle: ConnectHandle,
}

/// One entry of a batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Record {
    /// The first record on every link.
    SessionHello(Box<SessionHello>),
    /// The sender's next command.
    Command(Command),
    /// The next payload is the data for the receiver's read with this number.
    Data(Sequence),
    /// The receiver's command with this number was refused.
    Nak(Sequence, Nak),
    /// This many of the receiver's commands have been executed or refused.
    Ack(Sequence),
}

/// What a requester asks of the target, which is the rank that owns the memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    /// Writes the next payload, which has this length.
    Write(RemoteAddr, u64),
    /// Writes the bytes that the command holds.
    WriteInline(RemoteAddr, Vec<u8>),
    /// Reads this many bytes, which come back as a payload.
    Read(RemoteAddr, u64),
    /// Adds this amount to a 64-bit word.
    Add(RemoteAddr, u64),
    /// Delivers a fragment of an out-of-band message.
    Oob {
        /// The stream that the message belongs to.
        topic: Topic,
        /// The next bytes of the message.
        fragment: Vec<u8>,
        /// Whether this fragment ends the message.
        is_last: bool,
    },
    /// Takes the place of a command that the requester could not prepare, and is always refused.
    Abandoned,
    /// The requester has reported the NAKs among this many commands. The target executes adds again
    /// unless it has sent a later NAK.
    ClearError(Sequence),
}

/// A position in one of the target's windows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemoteAddr {
    /// The window's key.
    pub key: Key,
    /// The offset from the window's start, in bytes.
    pub offset: u64,
}

/// What peers may do with a window.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights {
    /// Peers may read the window.
    pub read: bool,
    /// Peers may write the window.
    pub write: bool,
    /// Peers may add to the window's words.
    pub atomic: bool,
}

/// How a command accesses a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AccessKind {
    /// The command reads bytes.
    Read,
    /// The command writes bytes.
    Write,
    /// The command adds to a word.
    Add,
}

/// Why the target refused a command, which then changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Nak {
    /// No window has that key.
    Stale,
    /// The bytes lie outside the window.
    OutOfBounds {
        /// The offset of the access.
        offset: u64,
        /// The length of the access.
        len: u64,
        /// The size of the window.
        size: u64,
    },
    /// The window's rights do not allow this access.
    Forbidden(AccessKind),
    /// The word of an add is not aligned to 8 bytes.
    Misaligned,
    /// The command is an add that followed a NAK. An add may be a signal, which must not vouch for
    /// a refused command.
    Skipped,
    /// The target could not register or copy its memory.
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

/// Writes the transport's name in `BRAID_TRANSPORTS`.
impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.alone().fmt(f)
    }
}

impl Rights {
    /// The rights to read, write and add.
    pub const ALL: Self = Self {
        read: true,
        write: true,
        atomic: true,
    };

    /// Checks an access to a window that has these rights and `size` bytes.
    pub fn check(self, size: u64, kind: AccessKind, offset: u64, len: u64) -> Checked<()> {
        let is_allowed = match kind {
            AccessKind::Read => self.read,
            AccessKind::Write => self.write,
            AccessKind::Add => self.atomic,
        };
        if !is_allowed {
            return Err(Nak::Forbidden(kind));
        }
        check_bounds(size, offset, len)?;
        if kind == AccessKind::Add && !offset.is_multiple_of(8) {
            return Err(Nak::Misaligned);
        }
        Ok(())
    }
}

/// The outcome of a check that the target makes.
pub type Checked<T> = std::result::Result<T, Nak>;

/// Checks that `len` bytes at `offset` lie within a window of `size` bytes.
pub fn check_bounds(size: u64, offset: u64, len: u64) -> Checked<()> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(Nak::OutOfBounds { offset, len, size }),
    }
}

impl From<Error> for Nak {
    fn from(error: Error) -> Self {
        // The reason is cut short, because a record must fit into a batch.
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
            Self::Forbidden(kind) => {
                let right = match kind {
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

/// Moves as many records as fit into `batch`, and returns the batch's length. After a batch with
/// `is_last` set, a control message announces the next one, so an idle receiver posts nothing.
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

/// Appends the batch's records, and returns its `is_last` flag.
pub fn unpack(batch: &[u8], records: &mut VecDeque<Record>) -> Result<bool> {
    let malformed = || Error::violation("a malformed batch of commands");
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
