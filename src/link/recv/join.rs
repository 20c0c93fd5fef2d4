//! Takes the streams that the sender opens for a receiving link.

use std::sync::Arc;

use super::Core;
use super::path_set::PathSet;
use crate::error::{Error, Result, Scope};
use crate::link::{OPTIONAL_STREAM, SINGLE_SOCKET};
use crate::protocol::RAILS;
use crate::protocol::handshake::{self, Reply};
use crate::protocol::message::Epoch;
use crate::transport::RecvPath;
use crate::transport::cuda_ipc::Imports;
use crate::transport::stream::{
    BulkRecv, Control, ExpressRecv, MAX_BULK_STREAMS, Pipe, Reader, Targets,
};

/// What will read a stream. It has all that it needs of this host, so the stream can be welcomed.
enum Driver {
    Control,
    Copier,
    Workers(Reader),
    Caller(Reader),
}

impl Core {
    /// A stream that is not wanted is closed, which the sender sees.
    pub(super) fn take_stream(&self, epoch: Epoch, number: Option<u8>, pipe: Pipe) {
        self.with(|state| {
            let imports = &state.shares.imports;
            let proposed = state.proposed.as_mut().filter(|it| it.epoch == epoch);
            match (proposed.and_then(|it| it.path_set.as_mut()), number) {
                (Some(path_set), None | Some(0)) => {
                    _ = self.add_stream(path_set, number, pipe, imports)
                }
                (Some(path_set), Some(SINGLE_SOCKET)) => {
                    self.add_single_socket(path_set, pipe, imports)
                }
                (None, Some(1..)) if epoch == state.epoch && state.life.is_good() => {
                    match self.add_stream(&mut state.path_set, number, pipe, imports) {
                        Ok(true) => state.receiver.add_path(),
                        Ok(false) => {}
                        // The sender may be using the stream already.
                        Err(error) => state.on_error(error.scoped(Scope::Path)),
                    }
                }
                _ => {}
            }
        });
    }

    fn add_single_socket(&self, path_set: &mut PathSet, pipe: Pipe, imports: &Arc<Imports>) {
        if path_set.control.is_some() || pipe.socket.is_local() {
            return;
        }
        let replies = pipe.other_direction();
        if matches!(self.add_stream(path_set, Some(0), pipe, imports), Ok(true)) {
            path_set.control = Some(Control::of_receiver(replies));
            path_set.has_single_socket = true;
        }
    }

    /// Paths are numbered alike at both ends, so they must join in order. False if it is not this
    /// stream's turn, or if the stream was refused because this host has run short of something.
    fn add_stream(
        &self,
        path_set: &mut PathSet,
        number: Option<u8>,
        mut pipe: Pipe,
        imports: &Arc<Imports>,
    ) -> Result<bool> {
        let path = number.map(|number| number & !OPTIONAL_STREAM);
        let is_in_turn = match path.map(usize::from) {
            Some(id) => id == path_set.paths.len() && id <= MAX_BULK_STREAMS + RAILS,
            None => path_set.control.is_none(),
        };
        let Some(targets) = path_set.targets.clone().filter(|_| is_in_turn) else {
            return Ok(false);
        };
        if targets.is_source_unreadable() {
            pipe.refuse_pulls();
        }
        let (pool, base) = (&self.services.pool, &self.services.base);
        let permit = (path != number).then(|| pool.quota.permit(None));
        let driver = permit.transpose().and_then(|permit| {
            pipe.permit = permit;
            self.driver_for(path, path_set.maps, &pipe, &targets)
        });
        let socket = &pipe.socket;
        let reply = |reply| socket.send(&handshake::encode(&reply));
        let driver = match driver {
            Ok(driver) => driver,
            Err(error) => {
                let _ = reply(Reply::Refused((&error).into()));
                return Ok(false);
            }
        };
        let buffer = base
            .settings
            .socket_receive_buffer
            .filter(|_| path.is_some());
        // A firewall may forget an idle stream. This end writes little or nothing, so a full window
        // cannot be mistaken for silence here.
        (socket.fail_after_silence(base.peer_timeout))
            .and_then(|()| socket.set_buffers(None, buffer))
            .and_then(|()| reply(Reply::Welcome))
            .map_err(|cause| Error::os("take a stream", cause))?;
        let path: Box<dyn RecvPath> = match driver {
            Driver::Control => {
                path_set.control = Some(Control::of_receiver(pipe));
                return Ok(true);
            }
            Driver::Copier => {
                let copier = &self.services.copier;
                Box::new(copier.path(&base.runtime, pipe, targets, imports.clone())?)
            }
            Driver::Workers(reader) => Box::new(BulkRecv::new(pipe, reader, pool)?),
            Driver::Caller(reader) => Box::new(ExpressRecv::new(pipe, reader)),
        };
        path_set.paths.push(Some(path));
        Ok(true)
    }

    fn driver_for(
        &self,
        path: Option<u8>,
        maps: bool,
        pipe: &Pipe,
        targets: &Arc<Targets>,
    ) -> Result<Driver> {
        let services = &self.services;
        Ok(match path {
            None => Driver::Control,
            Some(1) if maps => {
                services.copier.start(&services.base.runtime)?;
                Driver::Copier
            }
            Some(1..) if services.uses_workers(&self.device)? => {
                Driver::Workers(Reader::new(pipe, targets.clone(), true)?)
            }
            Some(_) => Driver::Caller(Reader::new(pipe, targets.clone(), false)?),
        })
    }
}
