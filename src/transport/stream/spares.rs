//! The buffers that a link's workers read eager messages into. They go round between the workers
//! and the data calls, which therefore neither allocate nor free them.

use std::sync::OnceLock;

use concurrent_queue::ConcurrentQueue;

use crate::protocol::migration::EagerMessage;
use crate::protocol::{EagerHeader, MAX_WINDOW_BLOCKS, eager_cost, eager_messages};

/// Most links never have an eager window, so the queue is made with the first message.
#[derive(Default)]
pub struct Spares(OnceLock<Box<ConcurrentQueue<Box<EagerMessage>>>>);

impl Spares {
    /// Returns a message whose bytes are still to be read. Buffers of other sizes are freed on the
    /// way, so that the spare ones and those in use together stay within the window.
    pub fn take(&self, header: EagerHeader) -> Box<EagerMessage> {
        let most = eager_messages(MAX_WINDOW_BLOCKS as usize);
        let queue = (self.0).get_or_init(|| Box::new(ConcurrentQueue::bounded(most)));
        let (len, cost) = (header.len as usize, eager_cost(header.len as usize));
        let spare = queue.try_iter().find(|it| it.bytes.capacity() == cost);
        let mut message = spare.unwrap_or_else(|| {
            let bytes = vec![0; cost];
            Box::new(EagerMessage { header, bytes })
        });
        message.header = header;
        message.bytes.resize(len, 0);
        message
    }

    pub fn put(&self, message: Box<EagerMessage>) {
        if let Some(queue) = self.0.get() {
            let _ = queue.push(message);
        }
    }

    pub fn clear(&self) {
        self.0
            .get()
            .into_iter()
            .flat_map(|it| it.try_iter())
            .for_each(drop);
    }
}
