//! Another rank's registered memory, and its form as bytes.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use super::{Error, Location, Permissions, Result};
use crate::protocol::rma::{Key, Rank, Rights};

const MAGIC: [u8; 4] = *b"BRMD";
const VERSION: u16 = 1;
const READ: u16 = 1;
const WRITE: u16 = 2;
const ATOMIC: u16 = 4;
const ON_GPU: u16 = 8;

/// The descriptor of registered memory. A descriptor is valid within its communicator, until the
/// owner deregisters the memory. Its permissions are only informative, because the owner checks
/// every operation itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteMemory {
    pub(super) rank: Rank,
    pub(super) key: Key,
    pub(super) size: u64,
    pub(super) rights: Rights,
    pub(super) is_on_gpu: bool,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct WireFormat {
    magic: [u8; 4],
    version: U16,
    flags: U16,
    rank: U32,
    reserved: U32,
    key: U64,
    size: U64,
}

impl RemoteMemory {
    /// The length of a descriptor as bytes.
    pub const BYTES: usize = 32;

    /// Returns the rank that owns the memory.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// Returns the memory's size in bytes.
    pub fn size(&self) -> usize {
        self.size as usize
    }

    /// Returns what the owner lets peers do with the memory.
    pub fn permissions(&self) -> Permissions {
        Permissions(self.rights)
    }

    /// Returns whether the memory is on the host or on a GPU.
    pub fn location(&self) -> Location {
        if self.is_on_gpu {
            Location::Gpu
        } else {
            Location::Host
        }
    }

    /// Encodes the descriptor, so that it can be sent by any means.
    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let flags = u16::from(self.rights.read) * READ
            + u16::from(self.rights.write) * WRITE
            + u16::from(self.rights.atomic) * ATOMIC
            + u16::from(self.is_on_gpu) * ON_GPU;
        transmute!(WireFormat {
            magic: MAGIC,
            version: VERSION.into(),
            flags: flags.into(),
            rank: self.rank.into(),
            reserved: U32::ZERO,
            key: self.key.into(),
            size: self.size.into(),
        })
    }

    /// Decodes the result of [`to_bytes`](Self::to_bytes).
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let foreign = || {
            let count = Self::BYTES;
            Error::argument(format!(
                "that is not a memory descriptor; pass on all {count} bytes of one"
            ))
        };
        let version = bytes.strip_prefix(&MAGIC).and_then(<[u8]>::first_chunk);
        let version = u16::from_le_bytes(*version.ok_or_else(foreign)?);
        if version != VERSION {
            return Err(Error::argument(format!(
                "the memory descriptor has version {version} and this rank reads {VERSION}; run the \
                 same Braid release on every rank"
            )));
        }
        let wire = WireFormat::read_from_bytes(bytes).map_err(|_| foreign())?;
        let has = |bit| wire.flags.get() & bit != 0;
        Ok(Self {
            rank: wire.rank.get(),
            key: wire.key.get(),
            size: wire.size.get(),
            rights: Rights {
                read: has(READ),
                write: has(WRITE),
                atomic: has(ATOMIC),
            },
            is_on_gpu: has(ON_GPU),
        })
    }
}
