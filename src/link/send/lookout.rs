//! Turns sends away without the link's lock, for as long as no grant has come.
//!
//! A host that waits for its receiver asks again and again. Once a send was refused with no grant at
//! hand, only the ring's next entry can change the answer, or whoever takes the paths back.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};

use crate::sys::pages::Pages;
use crate::transport::verbs::NextEntry;

/// The part that is read without the lock.
#[derive(Default)]
pub struct Lookout {
    /// Null, or in [`Keeper::pages`].
    word: AtomicPtr<AtomicU64>,
    /// Entries only grow, so once the word is above this it stays so.
    last: AtomicU64,
}

/// The part that is under the lock.
#[derive(Default)]
pub struct Keeper {
    lookout: Arc<Lookout>,
    /// Only a send replaces them, since a reader may still be there when the lookout has ended.
    pages: Option<Arc<Pages>>,
    /// Those before, which a send has no time to unmap.
    retired: Option<Arc<Pages>>,
}

impl Lookout {
    /// # Safety
    /// Its keeper lives, and [`Keeper::begin`] is not called meanwhile.
    #[inline(always)]
    pub unsafe fn holds(&self) -> bool {
        // SAFETY: the keeper has the pages, by the caller's promise.
        let word = unsafe { self.word.load(Acquire).as_ref() };
        word.is_some_and(|word| u64::from_le(word.load(Relaxed)) <= self.last.load(Relaxed))
    }
}

impl Keeper {
    pub fn new(lookout: Arc<Lookout>) -> Self {
        Self {
            lookout,
            ..Self::default()
        }
    }

    pub fn begin(&mut self, entry: NextEntry) {
        if !(self.pages.as_ref()).is_some_and(|pages| Arc::ptr_eq(pages, entry.pages)) {
            self.retired = self.pages.replace(entry.pages.clone());
        }
        self.lookout.last.store(entry.last, Relaxed);
        (self.lookout.word).store(ptr::from_ref(entry.word).cast_mut(), Release);
    }

    pub fn end(&mut self) {
        self.lookout.word.store(ptr::null_mut(), Relaxed);
        self.retired = None;
    }
}
