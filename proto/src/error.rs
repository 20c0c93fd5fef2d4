//! Errors, sorted by whose fault they are.

use std::sync::Arc;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// A result whose error is an [`Error`].
pub type Result<T> = std::result::Result<T, Error>;

/// Linux's numbers for the two limits on descriptors, which `io::ErrorKind` does not name.
const ENFILE: i32 = 23;
const EMFILE: i32 = 24;

/// A cause and, where one is known, its fix. A clone is cheap, since a failed link returns its
/// error from every call.
#[derive(Clone, Debug)]
pub struct Error(Arc<Inner>);

#[derive(Clone, Debug)]
struct Inner {
    kind: Kind,
    fault: Fault,
    scope: Scope,
    rail: Option<u8>,
    message: String,
}

/// What happened. Code matches on the kind, and only people read the message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The peer closed the link or exited, and named no error.
    PeerGone,
    /// The peer sent something that no correct peer sends.
    Violation,
    /// No path to the peer worked within a time limit.
    NoPath,
    /// A path or a probe got no answer, and nothing reported a fault.
    Silent,
    /// An operator has drained a NIC of the route.
    Drained,
    /// The host deregistered memory with a request in flight.
    Aborted,
    /// A set of paths could not be ended, so they may still touch the host's memory.
    FenceFailed,
    /// A background task panicked.
    Panic,
    /// A system call failed.
    Os(io::ErrorKind),
    /// Anything that no caller has to tell apart.
    Other,
}

/// How much an error invalidates, which decides whether a link fails over or fails.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// The link fails, because another path would fail too.
    Link,
    /// Only the path has failed.
    Path,
    /// An adapter could not reach its own host's memory: ours if the fault is [`Fault::Local`], and
    /// otherwise the peer's. That fails the link, unless the adapter is a standby or is being removed.
    Access,
    /// The peer reported the error, and the network did not cause it.
    Peer,
}

/// Whose fault an error is, which decides the result code that the host gets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fault {
    /// This machine: a system call, an adapter, a limit.
    Local,
    /// The peer, or the network on the way to it.
    Remote,
    /// The job's settings, or calls that do not fit together.
    Usage,
    /// One argument of one call.
    Argument,
}

impl Error {
    /// An error of [`Kind::Other`] and [`Scope::Link`].
    #[cold]
    pub fn new(fault: Fault, message: impl Into<String>) -> Self {
        Self(Arc::new(Inner {
            kind: Kind::Other,
            fault,
            scope: Scope::Link,
            rail: None,
            message: message.into(),
        }))
    }

    /// An error of [`Fault::Local`].
    pub fn local(message: impl Into<String>) -> Self {
        Self::new(Fault::Local, message)
    }

    /// An error of [`Fault::Remote`].
    pub fn remote(message: impl Into<String>) -> Self {
        Self::new(Fault::Remote, message)
    }

    /// The network failed one path.
    pub fn path(message: impl Into<String>) -> Self {
        Self::remote(message).scoped(Scope::Path)
    }

    /// An error of [`Fault::Usage`].
    pub fn usage(message: impl Into<String>) -> Self {
        Self::new(Fault::Usage, message)
    }

    /// An error of [`Fault::Argument`].
    pub fn argument(message: impl Into<String>) -> Self {
        Self::new(Fault::Argument, message)
    }

    /// The error of [`Kind::PeerGone`].
    #[cold]
    pub fn peer_gone() -> Self {
        Self::remote("the peer closed the connection or exited; its log says why")
            .of_kind(Kind::PeerGone)
    }

    /// The error of [`Kind::Aborted`].
    #[cold]
    pub fn deregistered_in_flight() -> Self {
        Self::usage("memory was deregistered with a request in flight, which ends the connection")
            .of_kind(Kind::Aborted)
    }

    /// A background task panicked. `doing` describes its work.
    #[cold]
    pub fn panicked(doing: &str) -> Self {
        Self::local(format!(
            "an internal error stopped Braid while it was {doing}; please report the panic that \
             was printed to stderr"
        ))
        .of_kind(Kind::Panic)
    }

    /// The sender revoked its buffers while the receiver was copying from them.
    #[cold]
    pub fn source_revoked() -> Self {
        Self::path("the sender has taken its buffers back")
    }

    /// Set-up failed on every route, for a permanent reason. The wording keeps a resource limit
    /// from reading like a fault of the network.
    pub fn cannot_link(fault: Fault, host: &str, history: &str) -> Self {
        let message = match fault {
            Fault::Usage => format!("no path to {host}: {history}"),
            _ => format!("cannot set up a link to {host}: {history}"),
        };
        Self::new(fault, message)
    }

    /// The peer sent something that no correct peer sends.
    #[cold]
    pub fn violation(what: impl fmt::Display) -> Self {
        Self::remote(format!(
            "the peer broke the protocol with {what}; run the same Braid release on every rank"
        ))
        .of_kind(Kind::Violation)
    }

    /// A failed system call on this machine.
    #[cold]
    pub fn os(action: impl fmt::Display, cause: io::Error) -> Self {
        let fix = match (cause.raw_os_error(), cause.kind()) {
            (Some(EMFILE), _) => "; raise the limit on open files (ulimit -n)",
            (Some(ENFILE), _) => "; raise the host's limit on open files (the sysctl fs.file-max)",
            (Some(_), io::ErrorKind::AddrInUse) => {
                "; no port is free, so widen the sysctl net.ipv4.ip_local_port_range"
            }
            (Some(_), io::ErrorKind::OutOfMemory) => {
                "; free memory, or raise the sysctl vm.max_map_count"
            }
            _ => "",
        };
        Self::local(format!("cannot {action}: {cause}{fix}")).of_kind(Kind::Os(cause.kind()))
    }

    /// What happened.
    pub fn kind(&self) -> Kind {
        self.0.kind
    }

    /// Whose fault the error is.
    pub fn fault(&self) -> Fault {
        self.0.fault
    }

    /// How much the error invalidates.
    pub fn scope(&self) -> Scope {
        self.0.scope
    }

    /// The position in its path set of the rail that met the error, if that is known.
    pub fn rail(&self) -> Option<u8> {
        self.0.rail
    }

    /// Sets the rail.
    #[cold]
    pub fn on_rail(mut self, rail: impl Into<Option<usize>>) -> Self {
        Arc::make_mut(&mut self.0).rail = rail.into().map(|rail| rail as u8);
        self
    }

    /// Sets whose fault the error is.
    #[cold]
    pub fn blamed_on(mut self, fault: Fault) -> Self {
        Arc::make_mut(&mut self.0).fault = fault;
        self
    }

    /// Sets the kind.
    #[cold]
    pub fn of_kind(mut self, kind: Kind) -> Self {
        Arc::make_mut(&mut self.0).kind = kind;
        self
    }

    /// Sets the scope.
    #[cold]
    pub fn scoped(mut self, scope: Scope) -> Self {
        Arc::make_mut(&mut self.0).scope = scope;
        self
    }

    /// Whether the error will persist even if the network recovers.
    pub fn is_permanent(&self) -> bool {
        self.fault() != Fault::Remote || self.scope() == Scope::Peer
    }

    /// Returns the same error with `context` in front of its message.
    #[cold]
    pub fn context(&self, context: impl fmt::Display) -> Self {
        let message = format!("{context}: {self}");
        Self(Arc::new(Inner { message, ..*self.0 }))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}
