//! The library's last all-gather, when a rank leaves right after it and the network is down.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::Duration;

use braid::{Bootstrap, Rendezvous, UniqueId};

use crate::case::Case;
use crate::launch::own_program;
use crate::network::{Fault, Network};
use crate::target::Target;
use crate::wait::{PATIENCE, seconds, until, within};

pub const ROLE: &str = "--library-rank";

pub fn cases() -> Vec<Case> {
    let case = |exit: &'static str| {
        let name = format!("bootstrap::an_all_gather_outlasts_an_outage::{exit}");
        Case::named(&name, move |network| outlast_outage(network, exit)).on(&[Target::Tcp])
    };
    ["destroy", "exit", "_exit"].map(case).into()
}

/// Rank 0 has rank 1's part when the outage begins, so it finishes at once. The second rail heals
/// first. Only after `_exit` does rank 1 need the first rail too.
fn outlast_outage(network: &Network, exit: &str) {
    let start = |host, id: &str| {
        let mut command = own_program();
        command.args([ROLE, id, exit]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        network.on(host, || command.spawn()).unwrap()
    };
    let mut first = start("a", "new");
    let mut second = start("b", &read_line(&mut first));
    for rank in [&mut first, &mut second] {
        assert_eq!(read_line(rank), "ready");
    }
    let release = |rank: &mut Child| writeln!(rank.stdin.as_mut().unwrap()).unwrap();
    release(&mut second);
    sleep(Duration::from_millis(300));
    let faults = ["b1", "b0"].map(Fault::Silent);
    faults.iter().for_each(|&fault| network.inject(fault));
    release(&mut first);
    let repairs = if exit == "_exit" { 2 } else { 1 };
    for fault in faults.into_iter().take(repairs) {
        // The outage outlasts the 3 s for which `destroy` waits before it closes its links.
        sleep(seconds(5));
        let has_left = first.try_wait().unwrap().is_some();
        assert_eq!(has_left, exit == "_exit", "whether rank 0 has left");
        network.repair(fault);
    }
    let status = until("rank 0 to exit", || first.try_wait().unwrap());
    assert!(status.success(), "{status}");
    // Rank 1 must not wait out its 20 s for a peer that has exited.
    let status = within(seconds(15), || second.try_wait().unwrap());
    assert!(status.is_some_and(|it| it.success()), "{status:?}");
}

/// A rank prints its next line only after the director has acted, so none is read ahead.
fn read_line(rank: &mut Child) -> String {
    let mut lines = BufReader::new(rank.stdout.as_mut().unwrap()).lines();
    lines.next().expect("the rank has ended").unwrap()
}

/// A rank's process. Rank 0 is given `new` in place of an id.
pub fn serve(id: &str, exit: &str) {
    let (rank, id) = match id {
        "new" => (0, UniqueId::new().inspect(|id| println!("{id}")).unwrap()),
        text => (1, text.parse().unwrap()),
    };
    let job = Rendezvous::join(&id, rank, 2, PATIENCE).unwrap();
    job.barrier().unwrap();
    println!("ready");
    io::stdin().read_line(&mut String::new()).unwrap();
    let parts = job.all_gather(&[rank as u8; 100]).unwrap();
    assert_eq!(parts, [[0; 100], [1; 100]]);
    match exit {
        "destroy" => drop(job),
        "exit" => std::process::exit(0),
        // SAFETY: it takes no pointer, and does not return.
        _ => unsafe { libc::_exit(0) },
    }
}
