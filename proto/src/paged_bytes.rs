//! A queue of bytes whose pages go back to the kernel when it is dropped.
//!
//! `malloc` keeps freed memory for the thread that allocated it. An eager window, or a commit that
//! holds one, would then stay resident after its link had given it back to the budget.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};

use memmap2::MmapMut;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Anything shorter than the smallest page stays on the heap.
const MIN_MAPPED_BYTES: usize = 4096;

/// Bytes that are appended at the end and consumed from the start.
pub struct PagedBytes {
    storage: Storage,
    used: Range<usize>,
}

enum Storage {
    Heap(Box<[u8]>),
    Mapped(MmapMut),
}

impl PagedBytes {
    /// An empty queue, which allocates nothing more until that many bytes have been appended.
    pub fn with_capacity(capacity: usize) -> Self {
        let mapping = (capacity >= MIN_MAPPED_BYTES).then(|| MmapMut::map_anon(capacity));
        let storage = match mapping {
            Some(Ok(mapping)) => Storage::Mapped(mapping),
            // A process may have run out of mappings and still have memory.
            _ => Storage::Heap(vec![0; capacity].into()),
        };
        let used = 0..0;
        Self { storage, used }
    }

    /// How many bytes are allocated.
    pub fn capacity(&self) -> usize {
        self.storage().len()
    }

    /// Appends `count` bytes, and returns them for the caller to overwrite.
    pub fn append(&mut self, count: usize) -> &mut [u8] {
        let len = self.len();
        if self.used.end + count > self.capacity() {
            let mut larger = Self::with_capacity(2 * (len + count));
            larger.append(len).copy_from_slice(self);
            *self = larger;
        }
        self.used.end += count;
        &mut self[len..]
    }

    /// Removes the first `count` bytes, and frees the memory if none are left.
    pub fn consume(&mut self, count: usize) {
        assert!(count <= self.len());
        self.used.start += count;
        if self.is_empty() {
            *self = Self::default();
        }
    }

    /// Removes all bytes, and keeps the memory.
    pub fn clear(&mut self) {
        self.used = 0..0;
    }

    fn storage(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(bytes) => bytes,
            Storage::Mapped(bytes) => bytes,
        }
    }
}

impl Default for PagedBytes {
    fn default() -> Self {
        Self::with_capacity(0)
    }
}

impl From<&[u8]> for PagedBytes {
    fn from(bytes: &[u8]) -> Self {
        let mut copy = Self::with_capacity(bytes.len());
        copy.append(bytes.len()).copy_from_slice(bytes);
        copy
    }
}

impl Clone for PagedBytes {
    fn clone(&self) -> Self {
        Self::from(&self[..])
    }
}

impl Deref for PagedBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.storage()[self.used.clone()]
    }
}

impl DerefMut for PagedBytes {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(bytes) => &mut bytes[self.used.clone()],
            Storage::Mapped(bytes) => &mut bytes[self.used.clone()],
        }
    }
}

impl fmt::Debug for PagedBytes {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} bytes", self.len())
    }
}

impl Serialize for PagedBytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(self)
    }
}

impl<'de> Deserialize<'de> for PagedBytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn bytes_leave_in_the_order_in_which_they_came(
            steps in prop::collection::vec((0..MIN_MAPPED_BYTES, 0..MIN_MAPPED_BYTES), 1..20),
        ) {
            let (mut queue, mut model) = (PagedBytes::default(), Vec::new());
            for (appended, consumed) in steps {
                let fresh = Vec::from_iter((appended..2 * appended).map(|it| (it % 251) as u8));
                queue.append(appended).copy_from_slice(&fresh);
                model.extend(fresh);
                let consumed = consumed.min(model.len());
                queue.consume(consumed);
                model.drain(..consumed);
                prop_assert_eq!(&queue[..], &model[..]);
                prop_assert_eq!(queue.capacity() == 0, model.is_empty());
            }
        }
    }
}
