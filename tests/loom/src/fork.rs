//! For `crate::sys::fork`. Each execution is a process of its own.

use std::ops::Deref;
use std::{model, sync};

pub struct PerProcess<T>(sync::Mutex<Option<(u64, Box<T>)>>);

impl<T: Default> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self(sync::Mutex::new(None))
    }

    pub fn get(&self) -> &T {
        let (mut slot, now) = (self.0.lock().unwrap(), model::execution());
        slot.take_if(|(execution, _)| *execution != now);
        let (_, value) = slot.get_or_insert_with(|| (now, Box::default()));
        let value = &raw const **value;
        // SAFETY: the box stays until the next execution, by when every borrower has ended.
        unsafe { &*value }
    }
}

pub struct CloseOnFork<T>(T);

impl<T> CloseOnFork<T> {
    pub fn adopt(inner: T) -> Self {
        Self(inner)
    }
}

impl<T> Deref for CloseOnFork<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
