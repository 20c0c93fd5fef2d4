//! The `cudaMalloc` buffers of ours that a peer may have open through legacy CUDA IPC.
//!
//! CUDA leaves it undefined to free such a buffer before the peer has closed it. The peer session
//! keeps the count, because the peer may report the close after the link is gone.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::PeerSession;
use crate::protocol::ExportId;
use crate::protocol::message::LinkId;
use crate::runtime::Countdown;

/// Closing takes a millisecond, unless the peer is stopped or its driver waits for a kernel.
const CLOSING_TIME: Duration = Duration::from_secs(2);
const POLL_PAUSE: Duration = Duration::from_micros(200);

/// Exists for as long as the buffer may yet be offered, or may be open at the peer.
pub struct OpenHandle(Weak<PeerSession>);

#[derive(Default)]
pub(super) struct OpenHandles {
    offered: HashMap<(LinkId, ExportId), Arc<OpenHandle>>,
    /// The last handle that was not closed in time.
    overdue: Weak<OpenHandle>,
}

impl PeerSession {
    pub fn note_handle_offered(&self, link: LinkId, share: ExportId, handle: Arc<OpenHandle>) {
        let handles = &mut self.state.lock().open_handles;
        handles.offered.insert((link, share), handle);
    }

    pub fn note_handle_closed(&self, link: LinkId, share: ExportId) {
        let handles = &mut self.state.lock().open_handles;
        handles.offered.remove(&(link, share));
    }
}

impl OpenHandle {
    pub fn new(session: &Arc<PeerSession>) -> Arc<Self> {
        Arc::new(Self(Arc::downgrade(session)))
    }

    /// Blocks until the peers have closed the handles of a buffer that has been deregistered, or
    /// have exited. The caller must hold no lock that the background needs.
    pub fn await_closing(handles: impl IntoIterator<Item = Weak<Self>>) {
        let mut countdown = Countdown::new(CLOSING_TIME);
        for handle in handles {
            while let Some(session) = handle.upgrade().and_then(|it| it.0.upgrade()) {
                let mut state = session.state.lock();
                // A peer that is stuck must not cost the limit for each of many buffers.
                if state.gone.is_some() || state.open_handles.overdue.strong_count() > 0 {
                    break;
                }
                if countdown.has_expired(Instant::now()) {
                    state.open_handles.overdue = handle;
                    drop(state);
                    log::warn!(
                        "{} still has a cudaMalloc buffer open {CLOSING_TIME:?} after it was \
                         deregistered, and CUDA leaves it undefined to free that meanwhile; check \
                         that the process is running, or take such buffers from ncclMemAlloc",
                        session.host()
                    );
                    // The caller frees the memory next, which may crash the process.
                    log::logger().flush();
                    break;
                }
                drop(state);
                thread::sleep(POLL_PAUSE);
            }
        }
    }
}
