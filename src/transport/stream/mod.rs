//! Paths that are streams of bytes, over TCP or shared memory. A link has an inline stream, which
//! the host's own thread drives. At its first large message it gains bulk streams, which the worker
//! pool drives.
//!
//! Each stream carries bytes one way only. A socket that is closed with unread bytes resets its
//! connection, and would lose sends that were reported done.

mod armed_flag;
mod bulk;
mod control;
mod gather;
mod inline;
mod pipe;
mod pool;
mod quota;
mod reader;
mod spares;
mod targets;
mod writer;
mod zero_copy;

use std::io;

pub use bulk::{BulkRecv, BulkSend};
pub use control::{Control, Flush};
pub use inline::{InlineRecv, InlineSend};
pub use pipe::Pipe;
pub use pool::Pool;
pub use quota::{Permit, Quota};
pub use reader::Reader;
pub use targets::Targets;
pub(super) use targets::WriteGuard;
pub use zero_copy::LentPages;

use crate::error::Error;
use crate::protocol::{EAGER_LIMIT, InlineLimits, Striping};
use crate::settings::Settings;

pub const MAX_BULK_STREAMS: usize = crate::protocol::link::NegotiatedParams::MAX_BULK_STREAMS;

/// The caller writes this much sooner than workers could, with their grants and acknowledgements.
const INLINE: InlineLimits = InlineLimits {
    message: EAGER_LIMIT as u32,
    run: 2 * EAGER_LIMIT as u32,
};

pub fn tcp_striping(settings: &Settings) -> Striping {
    Striping {
        inline: Some(INLINE),
        min_chunk: settings.socket_min_task,
        max_chunk: settings.socket_min_task.max(1 << 20),
        chunks_per_path: 1,
        window: 8 << 20,
        maps: false,
    }
}

/// How many bulk streams this end would have on a link.
pub fn bulk_streams(settings: &Settings, pool: &Pool) -> u8 {
    (pool.size() * settings.sockets_per_thread.unwrap_or(1)).min(MAX_BULK_STREAMS) as u8
}

#[cold]
pub(super) fn broken(cause: io::Error) -> Error {
    match cause.raw_os_error() {
        // This is not a path fault, since another stream would be given the same address.
        Some(libc::EFAULT) => Error::argument("a buffer is not memory that this process can reach"),
        _ if cause.kind() == io::ErrorKind::InvalidData => {
            Error::violation("an impossible position in a ring")
        }
        _ => Error::path(format!("a stream broke: {cause}")),
    }
}

#[cold]
fn misplaced_eager() -> Error {
    Error::violation("an eager message on the wrong stream")
}

#[cold]
pub(super) fn ended() -> Error {
    Error::path("a stream was closed")
}
