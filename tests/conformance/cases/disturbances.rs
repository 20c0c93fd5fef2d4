//! What the rest of the process may do meanwhile: take signals, fork, use up its descriptors.

use std::process::Command;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use testkit::process::exit_at_once;
use testkit::procfs::descriptors;
use testkit::{KIB, MIB};

use super::data::Stream;
use super::life_cycle::use_once;
use crate::case::Case;
use crate::endpoint::Loopback;
use crate::process::{leave_descriptors, limit_descriptors};
use crate::rank::Rank;
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    vec![
        Case::alone(signals_interrupt_nothing),
        Case::alone(forks_during_set_up_harm_nothing)
            .not_on_nccl("a child keeps NCCL's sockets open"),
        Case::alone(a_child_forked_in_mid_call_can_clean_up).on([Target::Tcp]),
        Case::alone(a_started_program_inherits_no_socket)
            .not_on(Target::on_real_gpu, "the driver has descriptors of its own")
            .not_on_nccl("a child keeps NCCL's sockets open"),
        Case::alone(running_out_of_descriptors_is_an_error_that_passes)
            .with("BRAID_PEER_TIMEOUT", "1s")
            .on([Target::Tcp, Target::TcpWorkers]),
    ]
}

/// Calls `disturb` again and again on another thread while `work` runs.
pub fn while_disturbed(pause: Duration, disturb: impl Fn() + Sync, work: impl FnOnce()) {
    let over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(Ordering::Relaxed) {
                disturb();
                thread::sleep(pause);
            }
        });
        work();
        over.store(true, Ordering::Relaxed);
    });
}

fn signals_interrupt_nothing(rank: &Rank) {
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: the handler does nothing. With no flags, interrupted calls are not restarted.
    let caller = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = ignore as extern "C" fn(libc::c_int) as usize;
        assert_eq!(libc::sigaction(libc::SIGUSR1, &action, null_mut()), 0);
        libc::pthread_self()
    };
    // SAFETY: that thread outlives the one that signals it.
    let signal = || _ = unsafe { libc::pthread_kill(caller, libc::SIGUSR1) };
    let stream = Stream {
        count: rank.scaled(100, 10),
        largest: rank.scaled(MIB, 128 * KIB),
    };
    let net = rank.net();
    let pause = Duration::from_micros(rank.scaled(50, 2000) as u64);
    while_disturbed(pause, signal, || {
        for _ in 0..rank.scaled(5, 2) {
            let link = Loopback::new(net, stream.bytes());
            thread::scope(|scope| {
                scope.spawn(|| stream.send(&link.sender));
                stream.receive(&link.receiver);
            });
            link.finish(MIB, 1);
        }
    });
}

/// Runs `body` in a forked child, which must then exit cleanly.
fn in_a_child(body: impl FnOnce()) {
    let mut status = -1;
    // SAFETY: the child makes at most one call and exits; the alarm ends it if that hangs.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::alarm(10);
            body();
            exit_at_once(0);
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0, "the child hung or crashed");
}

fn forks_during_set_up_harm_nothing(rank: &Rank) {
    let plugin = rank.load();
    let pause = Duration::from_millis(rank.scaled(1, 50) as u64);
    let fork = || in_a_child(|| ());
    while_disturbed(pause, fork, || {
        for _ in 0..rank.scaled(8, 2) {
            let net = plugin.init().unwrap();
            (0..3).for_each(|seed| use_once(&net, seed));
            net.finalize().unwrap();
        }
    });
}

/// A child's exit handlers may close what it inherited, while the parent's locks were held.
fn a_child_forked_in_mid_call_can_clean_up(rank: &Rank) {
    let net = rank.net();
    let (inherited, _) = net.listen(0).unwrap();
    let mut inherited = Some(inherited);
    let query = || _ = net.properties(0).unwrap();
    while_disturbed(Duration::ZERO, query, || {
        for _ in 0..200 {
            in_a_child(|| inherited.take().unwrap().close().unwrap());
        }
    });
    inherited.unwrap().close().unwrap();
}

/// `posix_spawn` runs no fork handlers, so only close-on-exec helps.
fn a_started_program_inherits_no_socket(rank: &Rank) {
    let ours = descriptors("self");
    let link = Loopback::new(rank.net(), MIB);
    link.carry(MIB, 1);
    link.carry(MIB, 2);
    let listing = Command::new("ls").args(["-l", "/proc/self/fd"]).output();
    let listing = String::from_utf8(listing.unwrap().stdout).unwrap();
    assert!(listing.contains("pipe:"), "{listing}");
    let mut inherited = descriptors("self");
    inherited.retain(|open| !ours.contains(open) && listing.contains(open.as_str()));
    assert!(inherited.is_empty(), "{inherited:?}");
    link.close();
}

/// With each number of spare descriptors, set-up ends one way or the other, and so does traffic.
fn running_out_of_descriptors_is_an_error_that_passes(rank: &Rank) {
    let net = rank.net();
    limit_descriptors(128, Some(128));
    let mut failures = 0;
    for spare in 0..10 {
        let hoard = leave_descriptors(spare);
        match net.connect_to_self(0, 0) {
            Ok(ends) => {
                let link = Loopback::of(ends, MIB);
                (0..20).for_each(|seed| link.carry(MIB, seed));
                link.close();
            }
            Err(error) => {
                assert!(matches!(error.code(), Some(2 | 6)), "{error}");
                failures += 1;
            }
        }
        drop(hoard);
        use_once(net, spare);
        // The background closes some of them, and must not free one in the next round.
        thread::sleep(Duration::from_millis(30));
    }
    assert!(failures > 0);
}
