//! Loom's atomics behind the standard interface. Unlike loom's own, these can be statics or lie in
//! zeroed memory: each holds only the number of a loom atomic, which it gets at its first use.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed, Release, SeqCst};

use super::model::in_force;

/// The most atomics that one model may use.
const WORDS: u64 = 24;

/// The atomics of the schedule that loom is trying.
#[derive(Default)]
struct Execution {
    /// The number of the first word. Lower numbers are left over from earlier executions.
    first: u64,
    used: u64,
    words: Vec<Rc<loom::sync::atomic::AtomicU64>>,
}

thread_local! {
    static EXECUTION: RefCell<Execution> = RefCell::default();
}

/// Makes the words before any thread starts, because loom takes the making for a plain write.
pub(super) fn begin_execution() {
    let word = |_| {
        let word = loom::sync::atomic::AtomicU64::new(0);
        // Loom keeps a SeqCst load from an old value only if that was stored with SeqCst too.
        word.store(0, SeqCst);
        Rc::new(word)
    };
    let words = (0..WORDS).map(word).collect();
    let first = EXECUTION.with_borrow(|last| last.first + WORDS);
    EXECUTION.set(Execution {
        first,
        used: 0,
        words,
    });
}

pub type AtomicBool = Atomic<bool>;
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
    )*};
}

kinds! {
    [] bool, |value| !value, value != 0;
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

    /// This is a swap, because loom lets a store fall between the halves of another thread's swap.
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
        EXECUTION.with_borrow_mut(|execution| {
            if self.0.load(Relaxed) < execution.first {
                assert!(execution.used < WORDS, "the model needs more WORDS");
                self.0.store(execution.first + execution.used, Relaxed);
                execution.used += 1;
            }
            execution.words[(self.0.load(Relaxed) - execution.first) as usize].clone()
        })
    }
}

impl AtomicU64 {
    /// # Safety
    /// The word is aligned, outlives `'a`, was zero, and is used in no other way.
    pub unsafe fn from_ptr<'a>(word: *mut u64) -> &'a Self {
        // SAFETY: the word is valid for `'a`, and the two layouts are the same.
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
