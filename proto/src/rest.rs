//! What an idle link's two ends can do without. Nothing is freed, so no data call has to allocate.

use std::collections::VecDeque;
use std::mem;

use super::{Receiver, Sender};

/// Takes back the pages of memory whose contents do not matter.
pub trait PageTrimmer {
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
    pub fn trim<P: PageTrimmer>(&mut self) -> bool {
        P::release_spare_of_queue(&mut self.grants);
        self.eager.trim::<P>()
    }
}

impl<L> Receiver<L> {
    /// Also puts all credit among the next replies, however little, so that the sender's copies can
    /// go.
    pub fn trim<P: PageTrimmer>(&mut self) {
        self.unexpected.hasten_credit();
        self.unexpected.trim::<P>();
    }
}
