//! Takes the streams that the sender opens for a receiving link.

use std::sync::Arc;

use super::Core;
use super::weave::Weave;
use crate::error::{Error, Result, Scope};
use crate::protocol::LANES;
use crate::protocol::handshake::{self, Reply};
use crate::protocol::message::Epoch;
use crate::transport::RecvPath;
use crate::transport::cuda_ipc::Imports;
use crate::transport::stream::{BulkRecv, Control, ExpressRecv, MAX_BULK_STREAMS, Pipe, Reader};

impl Core {
    /// A stream that is not wanted is closed, which the sender sees.
    pub(super) fn take_stream(&self, epoch: Epoch, path: Option<u8>, pipe: Pipe) {
        self.with(|state| {
            let imports = &state.shares.imports;
            let proposed = state.proposed.as_mut().filter(|it| it.epoch == epoch);
            match (proposed.and_then(|it| it.weave.as_mut()), path) {
                (Some(weave), None | Some(0)) => _ = self.add_stream(weave, path, pipe, imports),
                (None, Some(1..)) if epoch == state.epoch && state.life.is_good() => {
                    match self.add_stream(&mut state.weave, path, pipe, imports) {
                        Ok(true) => state.receiver.add_path(),
                        Ok(false) => {}
                        // The sender may be using the stream already.
                        Err(error) => state.suffer(error.scoped(Scope::Path)),
                    }
                }
                _ => {}
            }
        });
    }

    /// Paths are numbered alike at both ends, so they must join in order. False if it is not its turn.
    fn add_stream(
        &self,
        weave: &mut Weave,
        path: Option<u8>,
        pipe: Pipe,
        imports: &Arc<Imports>,
    ) -> Result<bool> {
        let is_in_turn = match path.map(usize::from) {
            Some(id) => id == weave.paths.len() && id <= MAX_BULK_STREAMS + LANES,
            None => weave.control.is_none(),
        };
        let Some(targets) = weave.targets.clone().filter(|_| is_in_turn) else {
            return Ok(false);
        };
        if targets.is_source_unreadable() {
            pipe.refuse_pulls();
        }
        let settings = &self.services.base.settings;
        // A firewall may forget an idle stream. This end writes little or nothing, so a full window
        // cannot be mistaken for silence here.
        let socket = &pipe.socket;
        let buffer = settings.socket_receive_buffer.filter(|_| path.is_some());
        let reply = |reply| socket.send(&handshake::encode(&reply));
        let welcome = || {
            (socket.fail_after_silence(self.services.base.peer_timeout))
                .and_then(|()| socket.set_buffers(None, buffer))
                .and_then(|()| reply(Reply::Welcome))
                .map_err(|cause| Error::os("take a stream", cause))
        };
        let path: Box<dyn RecvPath> = match path {
            None => {
                welcome()?;
                weave.control = Some(Control::of_receiver(pipe));
                return Ok(true);
            }
            Some(1) if weave.maps => {
                welcome()?;
                let (copier, runtime) = (&self.services.copier, &self.services.base.runtime);
                Box::new(copier.path(runtime, pipe, targets, imports.clone())?)
            }
            Some(1..) if self.services.uses_workers(&self.device) => {
                welcome()?;
                Box::new(BulkRecv::new(pipe, targets, &self.services.pool)?)
            }
            Some(_) => {
                // The sender commits to a weave whose first path is welcomed.
                let reader = Reader::new(&pipe, targets, false)
                    .inspect_err(|error| _ = reply(Reply::Refused(error.into())))?;
                welcome()?;
                Box::new(ExpressRecv::new(pipe, reader))
            }
        };
        weave.paths.push(Some(path));
        Ok(true)
    }
}
