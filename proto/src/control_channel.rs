//! The control messages between two processes, as one reliable stream of bytes.
//!
//! Each end keeps what it has posted until the other acknowledges it, so a control path can start
//! at any time, and several can carry the same bytes.

use postcard::ser_flavors::Size;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::message::Message;
use super::{BLOCK_BYTES, MAX_WINDOW_BLOCKS, PagedBytes};
use crate::error::{Error, Result};

/// The length of a packet that carries no bytes of a message.
pub const HEADER_BYTES: usize = size_of::<Header>();
/// The longest packet, with its header.
pub const MAX_PACKET_BYTES: usize = 64 << 10;
/// The largest message is a commit with all the eager messages that there is credit for.
const MAX_MESSAGE_BYTES: usize = (MAX_WINDOW_BLOCKS as usize + 1) * BLOCK_BYTES;

/// One end of the stream, which all control paths of a peer session share.
#[derive(Default)]
pub struct ControlChannel {
    unacknowledged: PagedBytes,
    /// How many of our bytes the peer has acknowledged.
    acknowledged: u64,
    received: u64,
    unread: PagedBytes,
}

/// How much one control path has carried.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cursor {
    sent: u64,
    /// The acknowledgement that the path last carried.
    acknowledged: u64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    start: U64,
    acknowledged: U64,
    len: U32,
}

impl Cursor {
    /// The cursor for a control path whose last packet may have been overwritten before it was
    /// read.
    pub fn rewound(self) -> Self {
        Self { sent: 0, ..self }
    }
}

impl ControlChannel {
    /// Appends a message to the stream.
    pub fn post(&mut self, message: &Message) {
        // A commit may hold a whole eager window, so the message is encoded in place.
        let len = postcard::serialize_with_flavor(message, Size::default());
        let len: usize = len.expect("messages are plain data");
        let (prefix, body) = self.unacknowledged.append(4 + len).split_at_mut(4);
        prefix.copy_from_slice(&(len as u32).to_le_bytes());
        postcard::to_slice(message, body).expect("the message has been measured");
    }

    /// How many bytes have been posted.
    pub fn posted(&self) -> u64 {
        self.acknowledged + self.unacknowledged.len() as u64
    }

    /// How many of the posted bytes the peer's process has acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.acknowledged
    }

    /// How many bytes have come from the peer.
    pub fn received(&self) -> u64 {
        self.received
    }

    /// Whether the control path with that cursor has a message or an acknowledgement to carry.
    pub fn is_ahead_of(&self, cursor: Cursor) -> bool {
        cursor.sent.max(self.acknowledged) < self.posted() || cursor.acknowledged < self.received
    }

    /// The next packet for a control path, of at most `limit` bytes. It may be only a header.
    pub fn packet(&self, cursor: &mut Cursor, limit: usize) -> Vec<u8> {
        let start = cursor.sent.max(self.acknowledged);
        let unsent = &self.unacknowledged[(start - self.acknowledged) as usize..];
        let body = &unsent[..unsent.len().min(limit.min(MAX_PACKET_BYTES) - HEADER_BYTES)];
        let header = Header {
            start: start.into(),
            acknowledged: self.received.into(),
            len: (body.len() as u32).into(),
        };
        (cursor.sent, cursor.acknowledged) = (start + body.len() as u64, self.received);
        [header.as_bytes(), body].concat()
    }

    /// Takes in the packet at the start of `bytes` and returns its length, if all of it is there.
    pub fn absorb(&mut self, bytes: &[u8]) -> Result<Option<usize>> {
        let Ok((header, rest)) = Header::read_from_prefix(bytes) else {
            return Ok(None);
        };
        let (start, acknowledged) = (header.start.get(), header.acknowledged.get());
        let len = header.len.get() as usize;
        if start > self.received || acknowledged > self.posted() || len > MAX_PACKET_BYTES {
            return Err(Error::violation("a control packet out of turn"));
        }
        let Some(body) = rest.get(..len) else {
            return Ok(None);
        };
        let fresh = body.get((self.received - start) as usize..);
        let fresh = fresh.unwrap_or_default();
        self.unread.append(fresh.len()).copy_from_slice(fresh);
        self.received += fresh.len() as u64;
        if let Some(count) = acknowledged.checked_sub(self.acknowledged) {
            self.acknowledged = acknowledged;
            self.unacknowledged.consume(count as usize);
        }
        Ok(Some(HEADER_BYTES + len))
    }

    /// The next message that has come whole.
    pub fn next_message(&mut self) -> Result<Option<Message>> {
        let Some((len, rest)) = self.unread.split_first_chunk() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(*len) as usize;
        if len > MAX_MESSAGE_BYTES {
            return Err(Error::violation(format_args!("a message of {len} bytes")));
        }
        let Some(body) = rest.get(..len) else {
            return Ok(None);
        };
        let message = postcard::from_bytes(body);
        self.unread.consume(4 + len);
        message
            .map(Some)
            .map_err(|_| Error::violation("a malformed message"))
    }
}
