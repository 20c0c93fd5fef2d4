//! The library's last all-gather, when a rank leaves right after it and the network is down.

use std::thread::sleep;
use std::time::Duration;

use braid::{Bootstrap, Rendezvous, UniqueId};
use testkit::process::{Process, exit_at_once};
use testkit::{Channel, PATIENCE, seconds, suite, within};

use crate::case::Case;
use crate::network::{Fault, Network};
use crate::target::Target;

pub const ROLE: &str = "library-rank";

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
    let start = |host, id: Option<String>| {
        let mut command = suite::this_program(ROLE);
        let channel = Channel::to_child(&mut command);
        channel.send(&(id, exit));
        (network.on(host, || Process::spawn(&mut command)), channel)
    };
    let (first, to_first) = start("a", None);
    let (second, to_second) = start("b", to_first.recv());
    for channel in [&to_first, &to_second] {
        assert_eq!(channel.recv(), Some(()), "a rank has ended");
    }
    to_second.send(&());
    sleep(Duration::from_millis(300));
    let faults = ["b1", "b0"].map(Fault::Silent);
    faults.iter().for_each(|&fault| network.inject(fault));
    to_first.send(&());
    let repairs = if exit == "_exit" { 2 } else { 1 };
    for fault in faults.into_iter().take(repairs) {
        // The outage outlasts the 3 s for which `destroy` waits before it closes its links.
        sleep(seconds(5));
        let has_left = first.exit_status().is_some();
        assert_eq!(has_left, exit == "_exit", "whether rank 0 has left");
        network.repair(fault);
    }
    let status = first.wait_for_exit();
    assert!(status.success(), "{status}");
    // Rank 1 must not wait out its 20 s for a peer that has exited.
    let status = within(seconds(15), || second.exit_status());
    assert!(status.is_some_and(|it| it.success()), "{status:?}");
}

/// A rank's process. Rank 0 is given no id, and makes one.
pub fn serve() {
    let director = Channel::from_stdin();
    let (id, exit): (Option<String>, String) = director.recv().unwrap();
    let rank = id.is_some().into();
    let id = id.map_or_else(UniqueId::new, |text| text.parse()).unwrap();
    if rank == 0 {
        director.send(&id.to_string());
    }
    let job = Rendezvous::join(&id, rank, 2, PATIENCE).unwrap();
    job.barrier().unwrap();
    director.send(&());
    director.recv::<()>().unwrap();
    let parts = job.all_gather(&[rank as u8; 100]).unwrap();
    assert_eq!(parts, [[0; 100], [1; 100]]);
    match &*exit {
        "destroy" => drop(job),
        "exit" => std::process::exit(0),
        _ => exit_at_once(0),
    }
}
