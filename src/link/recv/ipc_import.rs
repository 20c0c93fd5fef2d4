//! Maps the GPU memory that a sender on this machine offers.
//!
//! Every offer ends with a [`LinkMessage::Mapped`] that holds an error, once its memory is not mapped and
//! will not be. The sender's `deregMr` may be waiting for that.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Core, State};
use crate::error::Error;
use crate::memory::Region;
use crate::protocol::ExportId;
use crate::protocol::message::{LinkMessage, Message};
use crate::sys::staging::{Export, Stager};
use crate::transport::cuda_ipc::{Import, Imports};

/// Each parked offer may hold a descriptor.
const MAX_PARKED: usize = 64;

#[derive(Default)]
pub struct IpcImports {
    pub imports: Arc<Imports>,
    /// The stager of the link's first GPU memory, so that a process with none gets no CUDA context.
    stager: Option<Arc<Stager>>,
    /// Offers that wait for the stager, and `None` for those that are being mapped.
    pending: HashMap<ExportId, Option<Export>>,
}

impl Core {
    /// Maps the offers that have waited for the link's first GPU memory. It blocks.
    pub(super) fn prepare_mappings(&self, region: &Region) {
        let Some(stager) = region.stager().filter(|_| self.params.may_use_cuda_ipc) else {
            return;
        };
        // The error comes again with each mapping, and so reaches the sender's log.
        let _ = stager.prepare_copies();
        let parked = self.with(|state| {
            state.role.ipc.stager.get_or_insert_with(|| stager.clone());
            let pending = state.role.ipc.pending.iter_mut();
            let parked = pending.filter_map(|(id, export)| Some((*id, export.take()?)));
            parked.collect::<Vec<_>>()
        });
        for (id, export) in parked.into_iter().flatten() {
            self.map(stager, id, &export);
        }
    }

    pub(super) fn on_export_offered(
        self: &Arc<Self>,
        state: &mut State,
        id: ExportId,
        export: Export,
    ) {
        let is_open = state.link().is_open();
        let ipc = &mut state.role.ipc;
        // The sender repeats an offer whose reply was cut off.
        if ipc.pending.contains_key(&id) || ipc.imports.contains(id) {
            return;
        }
        let refusal = match ipc.stager.clone() {
            _ if !is_open => Error::peer_gone(),
            _ if !self.params.may_use_cuda_ipc => Error::violation("an offer of GPU memory"),
            Some(stager) => {
                ipc.pending.insert(id, None);
                let (core, runtime) = (self.clone(), &self.context.base.runtime);
                return runtime.offload_and_forget(move || core.map(&stager, id, &export));
            }
            None if ipc.pending.len() < MAX_PARKED => {
                ipc.pending.insert(id, Some(export));
                return;
            }
            None => Error::usage(format!(
                "more than {MAX_PARKED} buffers came before the receiver had any on a GPU; register \
                 its buffers first"
            )),
        };
        self.send_message(LinkMessage::Mapped(id, Err((&refusal).into())));
    }

    pub(super) fn unmap(&self, state: &mut State, id: ExportId) {
        // An offer that is being mapped is answered when that has ended.
        if let Some(Some(_parked)) = state.role.ipc.pending.remove(&id) {
            self.send_message(unmapped(id));
        }
        if let Some(mapping) = state.role.ipc.imports.remove(id) {
            let runtime = &self.context.base.runtime;
            runtime.offload_and_forget(move || drop(mapping));
        }
    }

    /// A mapping would keep a dead sender's memory from being freed.
    pub(super) fn unmap_all(&self, state: &mut State) {
        for (id, parked) in state.role.ipc.pending.drain() {
            if parked.is_some() {
                self.send_message(unmapped(id));
            }
        }
        let mappings = state.role.ipc.imports.drain();
        if !mappings.is_empty() {
            let runtime = &self.context.base.runtime;
            runtime.offload_and_forget(move || drop(mappings));
        }
    }

    /// Maps an export and answers the sender. It blocks, and the sender sets the deadline.
    fn map(&self, stager: &Arc<Stager>, id: ExportId, export: &Export) {
        let (session, link) = (self.session.clone(), self.id);
        let on_release = move || session.send(&Message::Link(link, unmapped(id)));
        match stager.map(self.session.secret, export) {
            Ok(mapping) => {
                let import = Import::new(mapping, on_release);
                // A mapping that is not kept is dropped here, where no lock is held.
                let _replaced = self.with(|state| {
                    state.role.ipc.pending.remove(&id)?;
                    let replaced = state.role.ipc.imports.insert(id, import.clone());
                    self.send_message(LinkMessage::Mapped(id, Ok(())));
                    replaced
                });
            }
            Err(cause) => {
                self.with(|state| state.role.ipc.pending.remove(&id));
                self.send_message(LinkMessage::Mapped(id, Err((&cause).into())));
            }
        }
    }
}

fn unmapped(id: ExportId) -> LinkMessage {
    let cause = Error::remote("the memory has been unmapped");
    LinkMessage::Mapped(id, Err((&cause).into()))
}
