//! Stores and loads while other threads and peers use the same memory.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use braid::{Location, Permissions};
use testkit::{Case, KIB, MIB, PATIENCE, cases, pattern};

use crate::everywhere;
use crate::rig::*;

pub fn cases() -> Vec<Case> {
    let mut all = everywhere![stores_and_loads_may_overlap_operations];
    all.extend(cases![
        a_store_changes_only_its_bytes_at_any_alignment,
        threads_that_share_a_word_keep_each_others_bytes,
        a_word_is_never_torn,
    ]);
    all
}

fn a_store_changes_only_its_bytes_at_any_alignment() {
    let [communicator] = communicators();
    let (backing, bytes) = (zeroed(&communicator, 64), pattern(1, 40));
    for (start, size) in (0..8).flat_map(|start| [0, 3, 8, 33].map(|size| (start, size))) {
        let address = backing.as_ptr().wrapping_byte_add(start);
        // SAFETY: `backing` outlives the registration, and only this thread uses either.
        let memory =
            unsafe { communicator.register(address, size, Location::Host, Permissions::NONE) };
        let memory = memory.unwrap();
        for (offset, len) in (0..=size).flat_map(|at| (0..=size - at).map(move |len| (at, len))) {
            let mut expected = [0xff; 64];
            backing.store(0, &expected).unwrap();
            memory.store(offset, &bytes[..len]).unwrap();
            expected[start + offset..][..len].copy_from_slice(&bytes[..len]);
            assert_holds(&backing, &expected);
            let mut found = vec![0; len];
            memory.load(offset, &mut found).unwrap();
            assert_eq!(found, bytes[..len]);
        }
    }
}

fn threads_that_share_a_word_keep_each_others_bytes() {
    let [communicator] = communicators();
    let memory = zeroed(&communicator, 8);
    on_threads(2, |thread| {
        let (offset, mut found) = (4 * thread as usize, [0; 4]);
        for count in 0..200_000u32 {
            memory.store(offset, &count.to_ne_bytes()).unwrap();
            memory.load(offset, &mut found).unwrap();
            assert_eq!(u32::from_ne_bytes(found), count);
        }
    });
}

/// The copies start inside a word, where `memcpy` would cut the words after it in two.
fn a_word_is_never_torn() {
    let [communicator] = communicators();
    let memory = zeroed(&communicator, 256);
    on_threads(2, |thread| {
        let mut found = [0; 253];
        for _ in 0..200_000 {
            memory.store(3, &[thread as u8; 253]).unwrap();
            memory.load(3, &mut found).unwrap();
            let (words, _) = found[5..].as_chunks::<8>();
            assert!(words.iter().all(|word| *word == [word[0]; 8]), "{found:?}");
        }
    });
}

/// Each byte has one of the two values that were ever stored, and no call waits for another.
fn stores_and_loads_may_overlap_operations(pair: &Pair) {
    let (source, target) = (holding(&pair.a, &[1; MIB]), holding(&pair.b, &[1; MIB]));
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            for value in [2, 1]
                .into_iter()
                .cycle()
                .take_while(|_| !is_over.load(SeqCst))
            {
                source.store(0, &vec![value; MIB]).unwrap();
                assert!(contents(&target).iter().all(|byte| (1..=2).contains(byte)));
            }
        });
        let outcome = [KIB, 20 * KIB, MIB]
            .repeat(5)
            .into_iter()
            .try_for_each(|size| {
                pair.forth
                    .write(&target.descriptor(), 0, &source, 0, size)?;
                pair.forth.flush(PATIENCE)
            });
        is_over.store(true, SeqCst);
        outcome.unwrap();
    });
}
