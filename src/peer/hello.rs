//! The first words on a stream.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::PeerSession;
use super::control_path::ControlPath;
use crate::error::{Error, Result};
use crate::protocol::handshake::{self, Hello, PREAMBLE_BYTES, Reply};
use crate::runtime::Stream;
use crate::sys::socket::ConnectTarget;

/// Long enough for the kernel to send its first packet twice.
const CONNECT_TIME: Duration = Duration::from_millis(1500);
/// A stopped process may take any time to reply, but its kernel has to answer within this.
const KERNEL_SILENCE: Duration = Duration::from_secs(2);

/// About as long as Linux itself tries to connect.
pub const TCP_PATIENCE: Duration = Duration::from_secs(120);

/// How long the network may take for one step of a new connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Patience {
    /// Short, since a new attempt notices a repair sooner than TCP's retransmissions would.
    Usual,
    /// For the one attempt that runs beside those while nothing else works. A path with deep
    /// queues, or one whose MTU has to be discovered, may need this much.
    AsTcpNeeds,
}

/// Why a connection could not be made.
pub struct Failure {
    pub error: Error,
    /// A host answered that nothing listens there.
    pub is_refusal: bool,
}

impl PeerSession {
    pub(super) fn time_for(&self, patience: Patience) -> Duration {
        let least = match patience {
            Patience::Usual => CONNECT_TIME,
            Patience::AsTcpNeeds => TCP_PATIENCE,
        };
        let state = self.state.lock();
        let round_trip = state
            .paths
            .iter()
            .rev()
            .find_map(ControlPath::round_trip_bound);
        least.max(
            2 * self
                .context
                .settings
                .probe_timeout()
                .max(round_trip.unwrap_or_default()),
        )
    }

    /// The stream resets when it is dropped, since an orderly end would look like our exit.
    pub(super) async fn connect(
        &self,
        target: &ConnectTarget,
        patience: Patience,
    ) -> std::result::Result<Stream, Failure> {
        let (runtime, limit) = (&self.context.runtime, self.time_for(patience));
        let connecting = runtime.within(limit, Stream::connect(runtime, target));
        let failure = |error, is_refusal| Failure { error, is_refusal };
        match connecting.await {
            Some(Ok(stream)) => {
                stream.socket().reset_on_close(true);
                let _ = stream
                    .socket()
                    .fail_after_silence(KERNEL_SILENCE.max(limit));
                Ok(stream)
            }
            Some(Err(cause)) => Err(match cause.raw_os_error() {
                Some(libc::EMFILE | libc::ENFILE | libc::EADDRINUSE | libc::EAFNOSUPPORT) => {
                    failure(Error::os("open a socket", cause), false)
                }
                Some(libc::ECONNREFUSED | libc::ENOENT)
                    if matches!(target, ConnectTarget::Local(_)) =>
                {
                    let error = Error::path(
                        "it is in another network namespace; give both the same directory as BRAID_LOCAL_DIR",
                    );
                    failure(error, true)
                }
                code => {
                    let error = Error::path(format!("cannot connect: {cause}"));
                    failure(error, code == Some(libc::ECONNREFUSED))
                }
            }),
            None => Err(failure(Error::path("no answer to a connection"), false)),
        }
    }
}

pub async fn request(stream: &mut Stream, hello: &Hello) -> Result<Reply> {
    write(stream, hello).await?;
    read(stream).await
}

pub async fn write(stream: &mut Stream, message: &impl Serialize) -> Result<()> {
    stream
        .write_all(&handshake::encode(message))
        .await
        .map_err(interrupted)
}

pub async fn read<T: DeserializeOwned>(stream: &mut Stream) -> Result<T> {
    let mut preamble = [0; PREAMBLE_BYTES];
    stream
        .read_exact(&mut preamble)
        .await
        .map_err(interrupted)?;
    let mut body = vec![0; handshake::body_len(preamble)?];
    stream.read_exact(&mut body).await.map_err(interrupted)?;
    handshake::decode_body(&body)
}

pub fn interrupted(cause: std::io::Error) -> Error {
    Error::path(format!("a new connection was cut off: {cause}"))
}
