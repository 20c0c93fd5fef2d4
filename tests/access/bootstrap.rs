//! Braid's own bootstrap, and the collective calls that any bootstrap gets.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::Duration;

use braid::ErrorKind::*;
use braid::{Bootstrap, Communicator, Rendezvous, Result, UniqueId};
use testkit::process::set_env;
use testkit::{Case, KIB, MIB, PATIENCE, cases, eventually, pattern};

use crate::rig::*;

pub fn cases() -> Vec<Case> {
    cases![
        messages_match_by_peer_and_tag_in_order,
        an_all_gather_takes_any_number_of_ranks,
        nobody_leaves_a_barrier_early,
        a_barrier_over_some_ranks_needs_no_others,
        an_id_travels_as_text,
        a_missing_rank_is_named,
        ranks_must_agree_on_the_size,
        a_rank_may_be_claimed_once,
        a_wrong_token_cannot_join,
        a_used_id_is_named,
        a_send_waits_until_its_link_has_sent_it,
        a_receive_that_times_out_loses_nothing,
        an_all_gather_in_the_wrong_order_is_noticed,
    ]
}

/// Nobody leaves while another may still need it.
fn joined(size: u32, body: impl Fn(&Rendezvous) + Sync) {
    let id = UniqueId::new().unwrap();
    on_threads(size, |rank| {
        let bootstrap = Rendezvous::join(&id, rank, size, PATIENCE).unwrap();
        assert_eq!((bootstrap.rank(), bootstrap.size()), (rank, size));
        body(&bootstrap);
        bootstrap
    });
}

fn join_all(claims: &[(u32, u32)], timeout: Duration) -> Vec<Result<()>> {
    let id = UniqueId::new().unwrap();
    on_threads(claims.len() as u32, |index| {
        let (rank, size) = claims[index as usize];
        Rendezvous::join(&id, rank, size, timeout).map(drop)
    })
}

fn messages_match_by_peer_and_tag_in_order() {
    let sizes = [0, 1, 8 * KIB, 8 * KIB + 1, MIB];
    joined(3, |bootstrap| {
        let message = |from: u32, tag: u32, size| pattern((10 * from + tag) as usize, size);
        for (peer, tag) in (0..3).flat_map(|peer| [(peer, 1), (peer, 2)]) {
            for size in sizes {
                bootstrap
                    .send(peer, tag, &message(bootstrap.rank(), tag, size))
                    .unwrap();
            }
        }
        for (peer, tag) in (0..3).flat_map(|peer| [(peer, 2), (peer, 1)]) {
            for size in sizes {
                assert!(bootstrap.recv(peer, tag).unwrap() == message(peer, tag, size));
            }
        }
        assert_invalid(bootstrap.send(3, 0, &[]), "no rank 3");
        assert_invalid(bootstrap.send(0, 0, &vec![0; 65 * MIB]), "64 MiB");
    });
}

fn an_all_gather_takes_any_number_of_ranks() {
    fn gather(bootstrap: &dyn Bootstrap) {
        let part = |rank: u32| pattern(rank as usize, rank as usize * 3);
        let expected: Vec<_> = (0..bootstrap.size()).map(part).collect();
        assert_eq!(
            bootstrap.all_gather(&part(bootstrap.rank())).unwrap(),
            expected
        );
    }
    for size in 1..=13 {
        with_bootstraps(size, |bootstrap| gather(bootstrap));
    }
    for size in [1, 6] {
        joined(size, |bootstrap| gather(bootstrap));
    }
}

fn nobody_leaves_a_barrier_early() {
    let entered = AtomicU32::new(0);
    joined(5, |bootstrap| {
        for round in 0..5 {
            if bootstrap.rank() == round {
                thread::sleep(Duration::from_millis(30));
            }
            entered.fetch_add(1, SeqCst);
            bootstrap.barrier().unwrap();
            assert!(entered.load(SeqCst) >= 5 * (round + 1));
        }
    });
}

fn a_barrier_over_some_ranks_needs_no_others() {
    let entered = AtomicU32::new(0);
    joined(5, |bootstrap| {
        let (rank, mut some) = (bootstrap.rank(), vec![4, 0, 3, 0]);
        assert_invalid(bootstrap.barrier_among(&[rank, 5]), "no rank 5");
        if !some.contains(&rank) {
            return assert_invalid(bootstrap.barrier_among(&some), "does not list it");
        }
        thread::sleep(Duration::from_millis(20) * rank);
        some.rotate_left(rank as usize);
        entered.fetch_add(1, SeqCst);
        bootstrap.barrier_among(&some).unwrap();
        assert_eq!(entered.load(SeqCst), 3);
    });
}

fn an_id_travels_as_text() {
    let id = UniqueId::new().unwrap();
    let text = id.to_string();
    for form in [text.clone(), format!(" {text}\r\n"), text.to_uppercase()] {
        assert_eq!(form.parse::<UniqueId>().unwrap(), id);
    }
    assert_eq!(UniqueId::from_bytes(&id.to_bytes()).unwrap(), id);
    assert!(!format!("{id:?}").contains(&text[..16]));
    for bad in [
        "",
        "é",
        &text[1..],
        &text[..254],
        &text.repeat(2),
        &"0".repeat(256),
    ] {
        assert_invalid(bad.parse::<UniqueId>(), "not a unique id");
    }
    assert_invalid(Rendezvous::join(&id, 2, 2, PATIENCE), "no rank 2");
    assert_invalid(Rendezvous::join(&id, 0, u32::MAX, PATIENCE), "may have");
}

fn a_missing_rank_is_named() {
    let outcome = join_all(&[(0, 3)], Duration::from_millis(50)).remove(0);
    assert_fails(
        outcome,
        Timeout,
        "2 of 3 ranks to join, the first being rank 1",
    );
}

fn ranks_must_agree_on_the_size() {
    for outcome in join_all(&[(0, 2), (1, 3)], PATIENCE) {
        assert_says(outcome, "give all the same size");
    }
}

fn a_rank_may_be_claimed_once() {
    for outcome in join_all(&[(0, 2), (0, 2)], PATIENCE) {
        assert_says(outcome, "two processes claim to be rank 0");
    }
}

fn a_wrong_token_cannot_join() {
    let mut bytes = UniqueId::new().unwrap().to_bytes();
    // The preamble, the process and the listener's number come before it.
    bytes[8 + 8 + 1 + 4] ^= 1;
    let outcome = Rendezvous::join(&UniqueId::from_bytes(&bytes).unwrap(), 1, 2, PATIENCE);
    assert_fails(outcome, Remote, "no listener");
}

fn a_used_id_is_named() {
    let id = UniqueId::new().unwrap();
    let join = |rank, size| Rendezvous::join(&id, rank, size, PATIENCE);
    let joined = on_threads(2, |rank| join(rank, 2).unwrap());
    for (rank, size) in [(0, 2), (1, 2), (2, 3)] {
        let outcome = join(rank, size).inspect_err(|error| {
            let text = error.to_string();
            assert!(!text.contains(&u32::MAX.to_string()), "{text}");
        });
        let advice = "has been used, and serves only one join; make a new id";
        assert_fails(outcome, InvalidUsage, advice);
    }
    let _keeps_the_engine = communicators::<1>();
    drop(joined);
    assert_fails(join(1, 2), Remote, "make a new id");
}

fn a_send_waits_until_its_link_has_sent_it() {
    let fabric = verbs_alone(&infiniband());
    set_env([("BRAID_PATH_TIMEOUT", "off")]);
    let id = UniqueId::new().unwrap();
    let ranks = on_threads(2, |rank| {
        let bootstrap = Rendezvous::join(&id, rank, 2, PATIENCE).unwrap();
        bootstrap.barrier().unwrap();
        bootstrap
    });
    fabric.hold(true);
    thread::scope(|scope| {
        let sending = scope.spawn(|| ranks[0].send(1, 0, b"last").unwrap());
        thread::sleep(Duration::from_millis(100));
        let has_returned = sending.is_finished();
        fabric.hold(false);
        assert!(!has_returned);
    });
    assert_eq!(ranks[1].recv(0, 0).unwrap(), b"last");
}

fn a_receive_that_times_out_loses_nothing() {
    let bootstrap =
        Rendezvous::join(&UniqueId::new().unwrap(), 0, 1, Duration::from_millis(20)).unwrap();
    assert_fails(bootstrap.recv(0, 4), Timeout, "from rank 0 with tag 4");
    bootstrap.send(0, 4, b"late").unwrap();
    eventually("the message", || {
        bootstrap.recv(0, 4).is_ok_and(|bytes| bytes == b"late")
    });
}

fn an_all_gather_in_the_wrong_order_is_noticed() {
    struct Reversing<'a>(&'a LocalBootstrap<'a>);
    impl Bootstrap for Reversing<'_> {
        fn rank(&self) -> u32 {
            self.0.rank
        }

        fn size(&self) -> u32 {
            2
        }

        fn send(&self, _: u32, _: u32, _: &[u8]) -> Result<()> {
            panic!("a communicator needs only the all-gather")
        }

        fn recv(&self, _: u32, _: u32) -> Result<Vec<u8>> {
            panic!("a communicator needs only the all-gather")
        }

        fn all_gather(&self, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
            Ok(self.0.all_gather(bytes)?.into_iter().rev().collect())
        }
    }
    for outcome in with_bootstraps(2, |bootstrap| {
        Communicator::new(&Reversing(bootstrap)).map(drop)
    }) {
        assert_fails(outcome, InvalidUsage, "in the place of its rank");
    }
}
