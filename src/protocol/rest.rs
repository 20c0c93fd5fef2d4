//! What an idle link's two ends can do without. Nothing is freed, so no data call has to allocate.

use std::collections::VecDeque;
use std::mem;

use super::{Receiver, Sender};

/// Takes back the pages of memory whose contents do not matter.
pub trait Pager {
    fn release(bytes: &mut [u8]);

    /// The room beyond the items.
    fn release_spare<T>(items: &mut Vec<T>);

    fn release_spare_of_queue<T>(queue: &mut VecDeque<T>) {
        // Both conversions keep the allocation.
        let mut items = Vec::from(mem::take(queue));
        Self::release_spare(&mut items);
        *queue = items.into();
    }
}

impl Sender {
    /// False while the receiver has yet to release the copy of an eager message.
    pub fn shed<P: Pager>(&mut self) -> bool {
        P::release_spare_of_queue(&mut self.grants);
        self.eager.shed::<P>()
    }
}

impl<L> Receiver<L> {
    /// Also puts all credit among the next replies, however little, so that the sender's copies can
    /// go.
    pub fn shed<P: Pager>(&mut self) {
        self.stash.hasten_credit();
        self.stash.shed::<P>();
    }
}
