//! A driver that hangs in a call for one connection holds up no other connection.

use std::thread;
use std::time::Duration;

use braid::ErrorKind::*;
use braid::{Communicator, Connection, Memory};
use testkit::mock::Fabric;
use testkit::process::set_env;
use testkit::{Case, MIB, PATIENCE, cases, eventually, pattern};

use crate::rig::*;

/// The adapter whose calls hang. The bystander uses the other one.
const SLOW: &str = ADAPTERS[0];
const MOMENT: Duration = Duration::from_millis(50);

pub fn cases() -> Vec<Case> {
    cases![
        a_hung_registration_delays_only_its_connection,
        a_hung_deregistration_delays_no_connection,
        a_hung_close_delays_no_other_connection,
        an_overdue_registration_fails_only_what_needs_it,
        an_overdue_registration_at_the_target_ends_the_connection,
    ]
}

/// Two more ranks, which share the progress thread with the pair under test.
struct Bystander {
    ranks: Vec<Communicator>,
    connection: Connection,
}

impl Bystander {
    fn new() -> Self {
        let ranks = with_bootstraps(2, |bootstrap| {
            Communicator::on_device(bootstrap, 1).unwrap()
        });
        let connection = ranks[0].connect(1, 0).wait(PATIENCE).unwrap();
        Self { ranks, connection }
    }

    /// Uses new memory, so both ends have to register and deregister.
    fn assert_works(&self) {
        let source = holding(&self.ranks[0], &pattern(9, MIB));
        let target = zeroed(&self.ranks[1], MIB);
        write(&self.connection, &target, &source, MIB);
        self.connection.flush(PATIENCE).unwrap();
        assert_holds(&target, &pattern(9, MIB));
    }
}

fn start() -> (Fabric, Pair, Bystander) {
    let fabric = verbs_alone(&infiniband());
    (fabric, Pair::new(), Bystander::new())
}

/// Returns once `start_call` has led to a call of `verb` that hangs.
fn hang_in<T>(fabric: &Fabric, verb: &str, start_call: impl FnOnce() -> T) -> T {
    let hung_calls = || fabric.calls("firmware_fault").len();
    let before = hung_calls();
    fabric.hang_calls(SLOW, verb);
    let started = start_call();
    eventually("a call to hang", || hung_calls() > before);
    started
}

/// The window that hangs is in turn the source and the destination of a write and of a read.
fn a_hung_registration_delays_only_its_connection() {
    let (fabric, pair, bystander) = start();
    for (is_read, new_end) in [(false, 0), (false, 1), (true, 0), (true, 1)] {
        let (owners, start): (_, fn(&Connection, &Memory, &Memory, usize)) = match is_read {
            true => ([&pair.b, &pair.a], read),
            false => ([&pair.a, &pair.b], write),
        };
        let copy = |[from, to]: &[Memory; 2]| start(&pair.forth, to, from, MIB);
        let mut ends = owners.map(|owner| zeroed(owner, MIB));
        copy(&ends);
        pair.flush();
        ends[new_end] = zeroed(owners[new_end], MIB);
        ends[0].store(0, &pattern(1, MIB)).unwrap();
        let counter = zeroed(&pair.b, 8);

        hang_in(&fabric, "reg_mr", || copy(&ends));
        pair.forth.atomic_add(&counter.descriptor(), 0, 1).unwrap();
        bystander.assert_works();
        assert_fails(pair.forth.flush(MOMENT), Timeout, "2 operations");
        assert_eq!(word(&counter), 0, "the add overtook the copy");

        fabric.repair_calls(SLOW, "reg_mr");
        pair.flush();
        assert_holds(&ends[1], &pattern(1, MIB));
        assert_eq!(word(&counter), 1);
    }
}

fn a_hung_deregistration_delays_no_connection() {
    let (fabric, pair, bystander) = start();
    let (source, old_source) = (holding(&pair.a, &pattern(1, MIB)), zeroed(&pair.a, MIB));
    let target = zeroed(&pair.b, MIB);
    write(&pair.forth, &target, &old_source, MIB);
    pair.flush();
    let dropping = hang_in(&fabric, "dereg_mr", || thread::spawn(|| drop(old_source)));

    bystander.assert_works();
    write(&pair.forth, &target, &source, MIB);
    pair.flush();
    assert_holds(&target, &pattern(1, MIB));
    assert!(!dropping.is_finished());
    fabric.repair_calls(SLOW, "dereg_mr");
    dropping.join().unwrap();
}

/// One end closes on the application's call, and the other on the progress thread's own decision.
fn a_hung_close_delays_no_other_connection() {
    let (fabric, pair, bystander) = start();
    let connection = pair.forth.clone();
    let abandon = || thread::spawn(move || connection.abandon());
    let abandoning = hang_in(&fabric, "destroy_qp", abandon);

    bystander.assert_works();
    eventually("the call to return", || abandoning.is_finished());
    assert_fails(pair.forth.check(), InvalidUsage, "abandoned");
    eventually("the peer's end to fail", || pair.back.check().is_err());
    bystander.assert_works();
    fabric.repair_calls(SLOW, "destroy_qp");
}

fn an_overdue_registration_fails_only_what_needs_it() {
    set_env([("BRAID_PEER_TIMEOUT", "4s")]);
    let (fabric, pair, bystander) = start();
    let [known, new, newer] = [1, 2, 3].map(|seed| holding(&pair.a, &pattern(seed, MIB)));
    let target = zeroed(&pair.b, MIB);
    write(&pair.forth, &target, &known, MIB);
    pair.flush();
    target.store(0, &vec![0; MIB]).unwrap();

    hang_in(&fabric, "reg_mr", || write(&pair.forth, &target, &new, MIB));
    // If each of these waited for a limit of its own, the flush would time out.
    (0..100).for_each(|_| write(&pair.forth, &target, &newer, MIB));
    let text = "cannot register memory with mlx5_0: its driver has not answered";
    assert_fails(pair.forth.flush(PATIENCE), System, text);
    assert_holds(&target, &vec![0; MIB]);
    write(&pair.forth, &target, &known, MIB);
    pair.flush();
    assert_holds(&target, &pattern(1, MIB));
    bystander.assert_works();
    // The driver still has this memory, and the drop must not wait for the driver.
    drop(new);

    fabric.repair_calls(SLOW, "reg_mr");
    write(&pair.forth, &target, &newer, MIB);
    pair.flush();
    assert_holds(&target, &pattern(3, MIB));
}

/// The target cannot register a buffer to discard the payload into either.
fn an_overdue_registration_at_the_target_ends_the_connection() {
    set_env([("BRAID_PEER_TIMEOUT", "4s")]);
    let (fabric, pair, bystander) = start();
    let source = zeroed(&pair.a, MIB);
    let [known, new] = [(); 2].map(|()| zeroed(&pair.b, MIB));
    write(&pair.forth, &known, &source, MIB);
    pair.flush();

    hang_in(&fabric, "reg_mr", || write(&pair.forth, &new, &source, MIB));
    let text = "its driver has not answered";
    assert_says(pair.forth.flush(PATIENCE), text);
    eventually("the target's end to fail", || pair.back.check().is_err());
    assert_fails(pair.back.check(), System, text);
    drop((source, known, new, pair));
    bystander.assert_works();
    fabric.repair_calls(SLOW, "reg_mr");
}
