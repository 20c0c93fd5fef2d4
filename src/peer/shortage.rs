//! Tells callers that this process is out of descriptors. Left in the kernel's queue, they would
//! take it for stopped, and wait.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::{PeerTable, hello};
use crate::error::Error;
use crate::protocol::handshake::{Hello, Purpose, Reply, Side};
use crate::runtime::Stream;
use crate::sys::epoll::EventFd;

/// Callers are answered one at a time.
const TURN: Duration = Duration::from_secs(1);

/// A descriptor that is kept for answering.
pub struct SpareDescriptor(Option<EventFd>);

pub fn is_shortage(cause: &io::Error) -> bool {
    matches!(cause.raw_os_error(), Some(libc::EMFILE | libc::ENFILE))
}

impl SpareDescriptor {
    pub fn new() -> Self {
        Self(EventFd::new().ok())
    }

    /// Another thread may have taken its place.
    pub fn renew(&mut self) {
        if self.0.is_none() {
            *self = Self::new();
        }
    }

    /// Turns the next caller away. The error is that of `accept`.
    pub async fn refuse_next(
        &mut self,
        listening: &Stream,
        peer_table: &Arc<PeerTable>,
        error: &Error,
    ) -> io::Result<()> {
        let runtime = &peer_table.context.runtime;
        self.0 = None;
        let stream = (listening.socket().accept()).and_then(|socket| Stream::new(runtime, socket));
        let refusal = refuse(stream.inspect_err(|_| self.renew())?, peer_table, error);
        runtime.within(TURN, refusal).await;
        self.renew();
        Ok(())
    }
}

async fn refuse(mut stream: Stream, peer_table: &PeerTable, error: &Error) -> Option<()> {
    let Hello { secret, purpose } = hello::read(&mut stream).await.ok()?;
    let knows = |side| peer_table.session(secret, side).is_some();
    let reply = match purpose {
        // It asks only whether we live.
        Purpose::ConnectProbe(side, _) if knows(side) => Reply::Welcome,
        _ if knows(Side::Receiving) => Reply::Refused(error.into()),
        Purpose::ControlPath(Some((_, token))) if peer_table.fail_listener(token, error) => {
            Reply::Refused(error.into())
        }
        _ => Reply::Stranger,
    };
    hello::write(&mut stream, &reply).await.ok()?;
    // The caller may have more to say, and would miss the reply if that failed.
    while stream.read_exact(&mut [0]).await.is_ok() {}
    Some(())
}
