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

/// The descriptor of registered memory. It is good within its communicator, until the owner
/// deregisters the memory. It only tells what the owner allows: the owner checks for itself.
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
struct Form {
    magic: [u8; 4],
    version: U16,
    flags: U16,
    rank: U32,
    reserved: U32,
    key: U64,
    size: U64,
}

impl RemoteMemory {
    pub const BYTES: usize = 32;

    /// The owner.
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// In bytes.
    pub fn size(&self) -> usize {
        self.size as usize
    }

    pub fn permissions(&self) -> Permissions {
        Permissions(self.rights)
    }

    pub fn location(&self) -> Location {
        match self.is_on_gpu {
            true => Location::Gpu,
            false => Location::Host,
        }
    }

    pub fn to_bytes(&self) -> [u8; Self::BYTES] {
        let flags = [
            (self.rights.read, READ),
            (self.rights.write, WRITE),
            (self.rights.atomic, ATOMIC),
            (self.is_on_gpu, ON_GPU),
        ];
        transmute!(Form {
            magic: MAGIC,
            version: VERSION.into(),
            flags: U16::new(
                flags
                    .iter()
                    .map(|&(is_set, bit)| u16::from(is_set) * bit)
                    .sum()
            ),
            rank: self.rank.into(),
            reserved: U32::ZERO,
            key: self.key.into(),
            size: self.size.into(),
        })
    }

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
        let form = Form::read_from_bytes(bytes).map_err(|_| foreign())?;
        let has = |bit| form.flags.get() & bit != 0;
        Ok(Self {
            rank: form.rank.get(),
            key: form.key.get(),
            size: form.size.get(),
            rights: Rights {
                read: has(READ),
                write: has(WRITE),
                atomic: has(ATOMIC),
            },
            is_on_gpu: has(ON_GPU),
        })
    }
}
