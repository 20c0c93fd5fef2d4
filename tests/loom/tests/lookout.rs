//! A sender that is turned away without the link's lock, while a grant lands or the paths go.

#[path = "../../../src/link/send/lookout.rs"]
mod lookout;

mod sys {
    pub mod pages {
        /// The word lies outside, so that reading it too late is an assertion and no crash.
        pub struct Pages;
    }
}

mod transport {
    pub mod verbs {
        use std::sync::Arc;
        use std::sync::atomic::AtomicU64;

        pub struct NextEntry<'a> {
            pub pages: &'a Arc<crate::sys::pages::Pages>,
            pub word: &'a AtomicU64,
            pub last: u64,
        }
    }
}

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::{model, models, thread};

use braid_loom::Mutex;
use lookout::{Keeper, Lookout};
use sys::pages::Pages;
use transport::verbs::NextEntry;

const LAST: u64 = 7;

fn main() {
    // The thread that reads a lookout is the one that began it.
    let spare = ["load(Acquire)", "store(ptr::from_ref"];
    let models = models![
        a_grant_ends_the_refusals,
        the_ring_outlives_a_reader_when_the_paths_go,
    ];
    model::check(models, &spare);
}

/// Gives the ring's next word, which still has an old entry.
fn begin(keeper: &mut Keeper, pages: &Arc<Pages>) -> Arc<AtomicU64> {
    let word = Arc::<AtomicU64>::default();
    word.store(LAST.to_le(), Relaxed);
    keeper.begin(NextEntry {
        pages,
        word: &word,
        last: LAST,
    });
    word
}

fn refuses(lookout: &Lookout) -> bool {
    // SAFETY: each model keeps its keeper and its words, and begins on this thread only.
    unsafe { lookout.holds() }
}

fn a_grant_ends_the_refusals() {
    let lookout = Arc::<Lookout>::default();
    let mut keeper = Keeper::new(lookout.clone());
    assert!(!refuses(&lookout));
    let word = begin(&mut keeper, &Arc::new(Pages));
    assert!(refuses(&lookout));
    let its_word = word.clone();
    let adapter = thread::spawn(move || its_word.store((LAST + 1).to_le(), Relaxed));
    let answers = [refuses(&lookout), refuses(&lookout)];
    assert_ne!(answers, [false, true], "a grant was seen and then missed");
    adapter.join().unwrap();
    assert!(!refuses(&lookout));
}

fn the_ring_outlives_a_reader_when_the_paths_go() {
    let lookout = Arc::<Lookout>::default();
    let keeper = Arc::new(Mutex::new(Keeper::new(lookout.clone())));
    let pages = Arc::new(Pages);
    let ring = Arc::downgrade(&pages);
    let _word = begin(&mut keeper.lock(), &pages);
    let its_keeper = keeper.clone();
    let background = thread::spawn(move || {
        its_keeper.lock().end();
        drop(pages);
    });
    if refuses(&lookout) {
        assert!(ring.strong_count() > 0, "it read a ring that was unmapped");
    }
    background.join().unwrap();
    assert!(!refuses(&lookout), "the old ring would never show a grant");

    let _next_word = begin(&mut keeper.lock(), &Arc::new(Pages));
    assert!(refuses(&lookout));
    assert!(ring.strong_count() > 0, "a send unmapped the old ring");
    keeper.lock().end();
    assert_eq!(ring.strong_count(), 0, "the old ring was kept");
}
