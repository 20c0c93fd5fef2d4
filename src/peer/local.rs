//! Where processes on one machine find each other: an abstract socket, which one network namespace
//! sees, and a socket in `BRAID_LOCAL_DIR`, for containers that share only that.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::Context;
use crate::error::{Error, Result};
use crate::protocol::handshake::ProcessId;
use crate::runtime::Stream;
use crate::sys::socket::{ConnectTarget, Socket};
use crate::telemetry;

const PREFIX: &str = "braid-";

/// Removes its socket's file when it is dropped.
pub struct SocketFile(PathBuf);

impl Context {
    /// `None` if this process takes no local connections.
    pub(super) fn local_target(&self, process: ProcessId) -> Option<ConnectTarget> {
        let name = name_of(process);
        let in_directory = self.settings.local_dir.as_ref().map(|dir| dir.join(&name));
        let paths = [format!("\0{name}").into()].into_iter().chain(in_directory);
        self.allowed
            .is_local()
            .then(|| ConnectTarget::Local(paths.collect()))
    }

    pub(super) fn listen_in_namespace(&self) -> Result<Stream> {
        let socket = Socket::listen_locally(format!("\0{}", name_of(self.process)).as_ref());
        let stream = socket.and_then(|socket| Stream::new(&self.runtime, socket));
        stream.map_err(|cause| Error::os("listen on an abstract Unix socket", cause))
    }

    pub(super) fn listen_in_directory(&self, dir: &Path) -> Result<(Stream, SocketFile)> {
        let listen = || {
            sweep(dir)?;
            // The socket gets its name only once it listens, so that no sweep takes it for dead.
            let mut file = SocketFile(dir.join(format!(".{}", name_of(self.process))));
            let socket = Socket::listen_locally(&file.0)?;
            // Containers may run as different users. The token keeps others out.
            fs::set_permissions(&file.0, Permissions::from_mode(0o666))?;
            let path = dir.join(name_of(self.process));
            fs::rename(&file.0, &path)?;
            file.0 = path;
            io::Result::Ok((Stream::new(&self.runtime, socket)?, file))
        };
        listen().map_err(|cause| {
            Error::usage(format!(
                "cannot listen in BRAID_LOCAL_DIR={dir:?} ({cause}), so other containers cannot use \
                 shared memory with this one; mount a writable directory there"
            ))
        })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// An identifier that is the same for all processes that share a kernel, whatever their host names.
pub fn machine() -> String {
    let id = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    id.unwrap_or_default().trim().to_owned()
}

fn name_of(process: ProcessId) -> String {
    format!("{PREFIX}{}", telemetry::name_of(process))
}

/// Removes the sockets of processes that ended without doing so.
fn sweep(dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(dir)?.flatten() {
        let name = entry.file_name();
        let id = name.to_str().and_then(|name| name.strip_prefix(PREFIX));
        let is_ours = id.is_some_and(|id| id.len() == 16 && u64::from_str_radix(id, 16).is_ok())
            && entry.file_type().is_ok_and(|kind| kind.is_socket());
        let is_dead = |cause: io::Error| cause.kind() == io::ErrorKind::ConnectionRefused;
        if is_ours && Socket::connect_locally(&[entry.path()]).is_err_and(is_dead) {
            drop(SocketFile(entry.path()));
        }
    }
    Ok(())
}
