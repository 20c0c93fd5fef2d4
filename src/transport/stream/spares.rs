//! The buffers that a link's workers read eager messages into. They go round between the workers
//! and the data calls, which therefore neither allocate nor free them.

use std::sync::OnceLock;

use concurrent_queue::ConcurrentQueue;

use crate::protocol::migration::EagerMessage;
use crate::protocol::{EagerHeader, MAX_WINDOW_BLOCKS, PagedBytes, eager_cost, eager_messages};

/// Most links never have an eager window, so the queue is made with the first message.
#[derive(Default)]
pub struct Spares(OnceLock<Box<ConcurrentQueue<Box<EagerMessage>>>>);

impl Spares {
    /// Returns a message whose bytes are still to be read.
    pub fn take(&self, header: EagerHeader) -> Box<EagerMessage> {
        let (len, cost) = (header.len as usize, eager_cost(header.len as usize));
        let mut message = self.find(cost).unwrap_or_else(|| {
            let bytes = PagedBytes::with_capacity(cost);
            Box::new(EagerMessage { header, bytes })
        });
        message.header = header;
        message.bytes.clear();
        message.bytes.append(len);
        message
    }

    pub fn put(&self, message: Box<EagerMessage>) {
        if let Some(queue) = self.0.get() {
            let _ = queue.push(message);
        }
    }

    pub fn clear(&self) {
        let spares = self.0.get().into_iter().flat_map(|it| it.try_iter());
        spares.for_each(drop);
    }

    /// Returns a buffer of that size, or frees as many bytes of others, so that the spare ones and
    /// those in use together stay within the window.
    fn find(&self, size: usize) -> Option<Box<EagerMessage>> {
        let most = eager_messages(MAX_WINDOW_BLOCKS as usize);
        let queue = (self.0).get_or_init(|| Box::new(ConcurrentQueue::bounded(most)));
        let mut freed = 0;
        while freed < size {
            let spare = queue.pop().ok()?;
            if spare.bytes.capacity() == size {
                return Some(spare);
            }
            freed += spare.bytes.capacity();
        }
        None
    }
}
