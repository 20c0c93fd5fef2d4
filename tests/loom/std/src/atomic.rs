//! Atomics that, unlike loom's own, can be statics or lie in zeroed memory. Each holds only the
//! number of a loom atomic, which it is given at its first use.

use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, Release};

use crate::execution::{self, WORDS};
use crate::runner::in_force;

pub type AtomicBool = Atomic<bool>;
pub type AtomicU8 = Atomic<u8>;
pub type AtomicU32 = Atomic<u32>;
pub type AtomicU64 = Atomic<u64>;
pub type AtomicUsize = Atomic<usize>;
pub type AtomicPtr<T> = Atomic<*mut T>;

#[repr(transparent)]
pub struct Atomic<T>(std::sync::atomic::AtomicU64, PhantomData<fn() -> T>);

pub trait Bits: Copy {
    fn bits(self) -> u64;
    fn of(bits: u64) -> Self;
}

macro_rules! kinds {
    ($([$($generic:ident)?] $kind:ty, |$value:ident| $is_zero:expr, $of:expr;)*) => {$(
        impl<$($generic)?> Bits for $kind {
            fn bits(self) -> u64 {
                self as u64
            }

            fn of($value: u64) -> Self {
                $of
            }
        }

        impl<$($generic)?> Atomic<$kind> {
            pub const fn new($value: $kind) -> Self {
                assert!($is_zero, "only atomics that start at zero are modelled");
                Self(std::sync::atomic::AtomicU64::new(0), PhantomData)
            }
        }

        impl<$($generic)?> From<$kind> for Atomic<$kind> {
            fn from(value: $kind) -> Self {
                Self::new(value)
            }
        }
    )*};
}

kinds! {
    [] bool, |value| !value, value != 0;
    [] u8, |value| value == 0, value as u8;
    [] u32, |value| value == 0, value as u32;
    [] u64, |value| value == 0, value;
    [] usize, |value| value == 0, value as usize;
    [T] *mut T, |value| value.is_null(), value as *mut T;
}

impl<T> Default for Atomic<T> {
    fn default() -> Self {
        Self(0.into(), PhantomData)
    }
}

macro_rules! changes {
    ($($name:ident)*) => {$(
        #[track_caller]
        pub fn $name(&self, value: T, order: Ordering) -> T {
            T::of(self.word().$name(value.bits(), in_force(order)))
        }
    )*};
}

impl<T: Bits> Atomic<T> {
    changes!(swap fetch_add fetch_sub fetch_and fetch_or);

    #[track_caller]
    pub fn load(&self, order: Ordering) -> T {
        T::of(self.word().load(in_force(order)))
    }

    /// As a swap. Loom would let a store fall between the two halves of another thread's swap.
    #[track_caller]
    pub fn store(&self, value: T, order: Ordering) {
        let order = match in_force(order) {
            Relaxed => Relaxed,
            // Unlike a swap, a store acquires nothing.
            _ => Release,
        };
        self.word().swap(value.bits(), order);
    }

    #[track_caller]
    pub fn compare_exchange(&self, from: T, to: T, set: Ordering, get: Ordering) -> Result<T, T> {
        let (set, get) = (in_force(set), in_force(get));
        let outcome = self
            .word()
            .compare_exchange(from.bits(), to.bits(), set, get);
        outcome.map(T::of).map_err(T::of)
    }

    #[track_caller]
    pub fn fetch_update(
        &self,
        set: Ordering,
        get: Ordering,
        mut change: impl FnMut(T) -> Option<T>,
    ) -> Result<T, T> {
        let change = |bits| change(T::of(bits)).map(T::bits);
        let outcome = self
            .word()
            .fetch_update(in_force(set), in_force(get), change);
        outcome.map(T::of).map_err(T::of)
    }

    fn word(&self) -> Rc<loom::sync::atomic::AtomicU64> {
        // A static holds a number from an earlier execution, which is lower.
        let first = execution::number() * WORDS as u64;
        execution::with(|execution| {
            if self.0.load(Relaxed) < first {
                assert!(execution.words_used < WORDS, "the model needs more WORDS");
                self.0.store(first + execution.words_used as u64, Relaxed);
                execution.words_used += 1;
            }
            execution.words[(self.0.load(Relaxed) - first) as usize].clone()
        })
    }
}

impl AtomicU64 {
    /// # Safety
    /// As for the real one; and the word was zero, and is used in no other way.
    pub unsafe fn from_ptr<'a>(word: *mut u64) -> &'a Self {
        // SAFETY: the caller's promise, and the layouts are the same.
        unsafe { &*word.cast() }
    }
}

#[track_caller]
pub fn fence(order: Ordering) {
    match in_force(order) {
        Relaxed => {}
        order => loom::sync::atomic::fence(order),
    }
}
