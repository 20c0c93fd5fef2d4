//! Opens a connection, and exchanges its first messages.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::PeerSession;
use super::control_path::ControlPath;
use crate::error::{Error, Result};
use crate::protocol::handshake::{self, Hello, PREAMBLE_BYTES, Purpose, Reply};
use crate::protocol::route_table::Patience;
use crate::runtime::Stream;
use crate::sys::socket::ConnectTarget;

/// A stopped process may take any time to reply, but its kernel has to answer within this.
const KERNEL_SILENCE: Duration = Duration::from_secs(2);

/// Why a connection could not be made.
pub struct Failure {
    pub error: Error,
    pub cause: Cause,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// A host or a firewall answered that nothing listens there.
    Refused,
    /// Another Braid process listens there.
    Stranger,
    Other,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let cause = Cause::Other;
        Self { error, cause }
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl Failure {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        let error = Error::path(message);
        Self { error, cause }
    }

    fn of_connect(cause: std::io::Error, target: &ConnectTarget) -> Self {
        match (cause.raw_os_error(), target) {
            (Some(libc::EMFILE | libc::ENFILE | libc::EADDRINUSE | libc::EAFNOSUPPORT), _) => {
                Error::os("open a socket", cause).into()
            }
            (Some(libc::ECONNREFUSED | libc::ENOENT), ConnectTarget::Local(_)) => Self::new(
                Cause::Refused,
                "it is in another network namespace; give both the same directory as BRAID_LOCAL_DIR",
            ),
            (Some(libc::ECONNREFUSED), _) => {
                Self::new(Cause::Refused, format!("cannot connect: {cause}"))
            }
            _ => Error::path(format!("cannot connect: {cause}")).into(),
        }
    }
}

impl PeerSession {
    /// See [`Patience::step_time`].
    pub(super) fn step_time(&self, patience: Patience) -> Duration {
        let state = self.state.lock();
        let bound = (state.paths.iter().rev()).find_map(ControlPath::round_trip_bound);
        let probe_timeout = self.context.settings.probe_timeout();
        patience.step_time(
            probe_timeout,
            bound.unwrap_or_default(),
            state.round_trips.farthest(),
        )
    }

    /// The stream resets when it is dropped, since a FIN would look like our exit.
    pub(super) async fn connect(
        &self,
        target: &ConnectTarget,
        patience: Patience,
    ) -> std::result::Result<Stream, Failure> {
        let (runtime, limit) = (&self.context.runtime, self.step_time(patience));
        let connected = runtime.within(limit, self.connect_by_any_flow(target));
        let connected =
            (connected.await).ok_or_else(|| Error::path("no answer to a connection"))?;
        let stream = connected.map_err(|cause| Failure::of_connect(cause, target))?;
        let socket = stream.socket();
        socket.reset_on_close(true);
        let _ = socket.fail_after_silence(KERNEL_SILENCE.max(limit));
        Ok(stream)
    }

    pub(super) async fn send_hello(&self, stream: &mut Stream, purpose: Purpose) -> Result<()> {
        let secret = self.secret;
        write(stream, &Hello { secret, purpose }).await
    }

    /// Sends a hello, and waits for the reply.
    pub(super) async fn request(&self, stream: &mut Stream, purpose: Purpose) -> Result<Reply> {
        self.send_hello(stream, purpose).await?;
        read(stream).await
    }
}

pub async fn write(stream: &mut Stream, message: &impl Serialize) -> Result<()> {
    let bytes = handshake::encode(message);
    stream.write_all(&bytes).await.map_err(interrupted)
}

pub async fn read<T: DeserializeOwned>(stream: &mut Stream) -> Result<T> {
    let mut preamble = [0; PREAMBLE_BYTES];
    let read = stream.read_exact(&mut preamble).await;
    read.map_err(interrupted)?;
    let mut body = vec![0; handshake::body_len(preamble)?];
    stream.read_exact(&mut body).await.map_err(interrupted)?;
    handshake::decode_body(&body)
}

pub fn interrupted(cause: std::io::Error) -> Error {
    Error::path(format!("a new connection was cut off: {cause}"))
}
