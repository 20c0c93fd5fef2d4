//! Schedules that are written out, for the timers and reports that no oracle judges.

use std::time::Duration;

use super::faults::{FOREVER, Fault};
use super::plan::{Departure, Message, Plan};
use super::process::Host;
use super::world::{RX, TX, World, ms};
use crate::error::{Error, Kind};
use crate::link::{Action, Event, Machine, PathStatus, SendEvent};
use crate::message::{Acceptance, BlockedReason, LinkMessage};
use crate::migration::{Commit, Resume};
use crate::tests::random::Random;

const SMALL: u32 = 100;
const LARGE: u32 = 500_000;

impl World {
    /// A link for one message, which neither host has posted yet.
    fn linked(plan: Plan, len: u32) -> Self {
        let message = Message {
            tag: 0,
            len,
            capacity: len,
            from_gpu: false,
            to_gpu: false,
        };
        let messages = vec![message];
        let mut world = Self::new(Plan { messages, ..plan }, Random::new(1));
        world.set_hosts(Host::Busy);
        world.time_until(|world| world.tx.active.is_some());
        world
    }

    /// Has both hosts post the message, whose data then stops on its way.
    fn post_on_silent_paths(&mut self) {
        self.hold_data();
        self.faults.justify_failover = true;
        self.set_hosts(Host::Working);
        self.time_until(|world| world.tx.taken == 1 && world.rx.posted == 1);
        self.set_hosts(Host::Busy);
    }

    fn hold_data(&mut self) {
        for path in self.path_sets.iter_mut().flat_map(|it| &mut it.paths) {
            path.data.held_until = Some(self.now + FOREVER);
        }
    }

    /// Has the sender's message done within an eager window, before its receive is posted.
    fn send_ahead(&mut self) {
        self.plan.is_long = true;
        self.processes[TX].host = Host::Working;
        self.time_until(|world| world.tx.done.len() == 1);
        self.set_hosts(Host::Busy);
    }

    fn has_window(&self) -> bool {
        self.tx.machine.streams_for_window() > 0 || self.rx.machine.receiver.has_window()
    }

    fn set_hosts(&mut self, host: Host) {
        self.processes.iter_mut().for_each(|it| it.host = host);
    }

    fn cut_first_route(&mut self, path_set: usize) {
        let cable = self.network.cable_mut(&self.path_sets[path_set].routes[0]);
        cable.down_until = self.now + FOREVER;
        self.faults.justify_failover = true;
    }

    /// Leaves the sender opening its end of new paths, which it has not proposed yet.
    fn begin_failover(&mut self) {
        self.strike(Fault::Eviction, TX);
        while self.tx.next.is_none() {
            self.now += ms(1);
            self.maintain_routes();
            self.run_senders_background();
        }
    }

    fn time_until(&mut self, mut is_reached: impl FnMut(&mut Self) -> bool) -> Duration {
        let began = self.now;
        while !is_reached(self) {
            assert!(
                self.now < began + ms(60_000),
                "it did not happen in a minute"
            );
            self.run_round();
        }
        self.now - began
    }

    fn wait(&mut self, time: Duration) {
        let until = self.now + time;
        self.time_until(|world| world.now >= until);
    }

    /// Does what the driver does when it finds a flush unfinished.
    fn poll_flush(&mut self) {
        self.rx.machine.flush_waits = true;
        self.rx.background.ask_for_ticks(self.now);
    }

    /// Returns the sender's reason, and then the receiver's.
    fn blocked_reasons(&self) -> [Option<BlockedReason>; 2] {
        let senders = self.tx.machine.blocked_reason(self.now);
        [senders, self.rx.machine.blocked_reason()]
    }

    fn are_hanging(&self) -> [bool; 2] {
        let (tx, rx) = (&self.tx.machine, &self.rx.machine);
        [tx.is_hanging(self.now), rx.is_hanging(self.now)]
    }

    fn epoch(&self) -> u64 {
        self.tx.machine.link().epoch()
    }

    fn kind_of_failure(&self, side: usize) -> Option<Kind> {
        self.failure(side).map(Error::kind)
    }
}

#[track_caller]
fn assert_about(time: Duration, least: Duration, slack: Duration) {
    assert!((least..least + slack).contains(&time), "it took {time:?}");
}

#[test]
fn an_unanswered_flush_replaces_the_paths() {
    let mut world = World::linked(Plan::quiet(2, 1), SMALL);
    world.faults.justify_failover = true;
    let time = world.time_until(|world| {
        world.poll_flush();
        world.epoch() > 1
    });
    assert_about(time, 2 * world.plan.config.path_timeout, ms(400));
}

#[test]
fn a_flush_without_paths_fails_at_the_peer_timeout_though_the_sender_is_idle() {
    let mut world = World::linked(Plan::quiet(2, 0), SMALL);
    world.strike(Fault::RdmaGivesNoPaths, RX);
    world.fail_path(RX, Error::path("a reset"));
    world.wait(2 * world.plan.config.peer_timeout);
    assert_eq!(world.oracle.failed, [None; 2]);
    let time = world.time_until(|world| {
        world.poll_flush();
        world.failure(RX).is_some()
    });
    assert_about(time, world.plan.config.peer_timeout, ms(400));
    assert_eq!(world.kind_of_failure(RX), Some(Kind::NoPath));
}

#[test]
fn a_send_without_paths_fails_at_the_peer_timeout_though_the_receiver_answers() {
    let mut world = World::linked(Plan::quiet(2, 0), SMALL);
    world.strike(Fault::RdmaGivesNoPaths, RX);
    world.fail_path(TX, Error::path("a reset"));
    world.set_hosts(Host::Working);
    let time = world.time_until(|world| world.failure(TX).is_some());
    assert_about(time, world.plan.config.peer_timeout, ms(400));
    assert_eq!(world.kind_of_failure(TX), Some(Kind::NoPath));
}

#[test]
fn a_silent_path_is_given_four_round_trips_beyond_the_path_timeout() {
    for distance in [ms(0), ms(100), ms(1000)] {
        let mut world = World::linked(Plan::quiet(0, 2), SMALL);
        world.network.table.round_trips.record(None, distance);
        world.post_on_silent_paths();
        world.cut_first_route(0);
        let time = world.time_until(|world| world.epoch() > 1);
        let timeout = world.plan.config.path_timeout + 4 * distance;
        assert_about(time, timeout - ms(50), ms(300));
    }
}

#[test]
fn silence_moves_a_link_to_tcp_after_five_seconds_and_a_reported_failure_at_once() {
    for (is_reported, least) in [(false, ms(5000)), (true, ms(0))] {
        let mut world = World::linked(Plan::quiet(2, 1), LARGE);
        world.post_on_silent_paths();
        world.strike(Fault::RdmaDown, TX);
        if is_reported {
            world.network.cables[0].withdrawn_at = Some(world.now);
        }
        let time = world.time_until(|world| !world.oracle.routes[0].is_rdma());
        assert_about(time, least, ms(1000));
    }
}

#[test]
fn silent_queue_pairs_on_a_route_that_answers_also_lead_to_tcp_only_after_five_seconds() {
    let mut world = World::linked(Plan::quiet(1, 1), LARGE);
    world.post_on_silent_paths();
    let time = world.time_until(|world| {
        let rdma = world.path_sets.iter_mut().filter(|it| !it.is_stream());
        for path in rdma.flat_map(|it| &mut it.paths) {
            path.data.held_until = Some(world.now + FOREVER);
        }
        !world.oracle.routes[0].is_rdma()
    });
    assert_about(time, ms(5000), ms(1000));
}

#[test]
fn failed_attempts_do_not_put_a_reconnection_off_until_the_peer_timeout() {
    let mut world = World::linked(Plan::quiet(0, 1), LARGE);
    world.network.cables[0].gives_no_paths_until = world.now + ms(2000);
    world.strike(Fault::Eviction, TX);
    world.time_until(|world| world.epoch() > 4 && world.tx.active.is_some());
    let epoch = world.epoch();
    world.set_hosts(Host::Working);
    let time = world.time_until(|world| {
        world.hold_data();
        world.epoch() > epoch
    });
    let quarter = world.plan.config.peer_timeout / 4;
    assert_about(time, quarter, quarter);
}

#[test]
fn a_proposal_is_withdrawn_when_its_route_dies() {
    let mut world = World::linked(Plan::quiet(0, 3), SMALL);
    world.begin_failover();
    world.cut_first_route(1);
    assert!(world.time_until(|world| world.epoch() == 3) < ms(1000));
}

#[test]
fn a_stream_that_cannot_be_opened_replaces_the_paths() {
    let plan = Plan {
        sender_has_gpu: true,
        ..Plan::quiet(0, 2)
    };
    let mut world = World::linked(plan, LARGE);
    world.plan.messages[0].from_gpu = true;
    world.post();
    world.wait(ms(200));
    world.cut_first_route(0);
    world.set_hosts(Host::Working);
    assert!(world.time_until(|world| world.is_done(RX)) < ms(1000));
}

#[test]
fn an_outage_that_is_over_does_not_count_against_a_long_wait() {
    let mut world = World::linked(Plan::quiet(0, 1), SMALL);
    world.post();
    world.wait(ms(200));
    world.network.cables[0].down_until = world.now + ms(3000);
    world.time_until(|world| world.peer_status(RX).is_silent);
    world.wait(2 * world.plan.config.peer_timeout);
    assert!(world.is_open(RX));
}

#[test]
fn set_up_waits_for_a_receiver_that_is_stopped_just_after_a_false_hang_up() {
    let mut world = World::new(Plan::quiet(0, 1), Random::new(1));
    world.strike(Fault::FalseHangUp, TX);
    world.strike(Fault::Stop(30_000), RX);
    assert!(world.time_until(|world| world.epoch() == 1) >= ms(30_000));
}

#[test]
fn only_an_awaited_link_notices_that_its_sender_has_vanished() {
    let mut world = World::linked(Plan::quiet(0, 1), SMALL);
    world.depart(TX, Departure::Vanish);
    world.wait(2 * world.plan.config.peer_timeout);
    assert!(world.is_open(RX));
    world.rx.machine.is_awaited = true;
    world.rx.background.ask_for_ticks(world.now);
    let time = world.time_until(|world| world.failure(RX).is_some());
    assert_about(time, world.plan.config.peer_timeout, ms(2000));
    assert_eq!(world.kind_of_failure(RX), Some(Kind::NoPath));
}

#[test]
fn with_the_path_timeout_off_a_silent_path_is_reported_and_only_a_broken_one_is_left() {
    let mut plan = Plan::quiet(2, 1);
    plan.config.leaves_silent_paths = false;
    let mut world = World::linked(plan, LARGE);
    world.post_on_silent_paths();
    assert_eq!(
        world.blocked_reasons(),
        [Some(BlockedReason::InTransit), None]
    );
    assert_eq!(world.are_hanging(), [false; 2]);

    world.wait(2 * world.plan.config.peer_timeout);
    assert_eq!((world.epoch(), world.oracle.failed), (1, [None; 2]));
    assert_eq!(world.blocked_reasons(), [Some(BlockedReason::PathDown); 2]);
    assert_eq!(world.are_hanging(), [true; 2]);

    world.fail_path(TX, Error::path("a reset"));
    world.wait(ms(500));
    assert!(world.epoch() == 2 && world.rx.is_filled(0));
    assert_eq!(world.blocked_reasons()[TX], None);
    assert_eq!(world.are_hanging(), [false; 2]);
}

#[test]
fn a_close_waits_for_a_worker_that_has_yet_to_read_a_done_send() {
    let mut world = World::linked(Plan::quiet(0, 1), LARGE);
    let index = world.rx.active.unwrap();
    world.path_sets[index].completions_held_until = Some(world.now + ms(10_000));
    world.send_ahead();
    world.wait(ms(1000));
    world.post();
    world.depart(TX, Departure::Close);
    world.wait(ms(3000));
    assert!(!world.rx.is_filled(0) && world.failure(RX).is_none());
    world.time_until(|world| world.rx.is_filled(0));
}

#[test]
fn an_exit_waits_for_a_done_send_that_a_bulk_stream_has_lost() {
    let mut world = World::linked(Plan::quiet(0, 2), LARGE);
    let index = world.tx.active.unwrap();
    world.plan.is_long = true;
    world.processes[TX].host = Host::Working;
    world.time_until(|world| world.path_sets[index].paths.len() > 1);
    for path in &mut world.path_sets[index].paths[1..] {
        path.data.cut(&mut world.random);
    }
    world.faults.justify_failover = true;
    world.send_ahead();
    assert_eq!(world.rx.machine.receiver.watermark().eager, 0);
    world.post();
    assert_eq!(world.epoch(), 1);
    world.depart(TX, Departure::Exit);
    world.time_until(|world| world.rx.is_filled(0));
}

#[test]
fn an_idle_sender_gives_its_window_back_when_a_late_receiver_has_emptied_it() {
    let mut world = World::linked(Plan::quiet(0, 1), LARGE);
    world.send_ahead();
    world.wait(ms(3000));
    world.tx.machine.release_eager_window(world.now);
    world.wait(ms(20_000));
    world.post();
    world.wait(ms(3000));
    assert!(world.rx.is_filled(0) && world.has_window());
    world.rx.machine.return_window_credit();
    world.time_until(|world| !world.has_window());
}

#[test]
fn a_link_that_has_returned_to_rdma_gives_its_window_back() {
    let mut world = World::linked(Plan::quiet(1, 1), LARGE);
    let rdma = world.path_sets[world.tx.active.unwrap()].routes[0];
    let is_on_rdma = |world: &mut World| world.oracle.routes[0].is_rdma();
    world.strike(Fault::RdmaDown, TX);
    let cable = world.network.cable_mut(&rdma);
    (cable.withdrawn_at, cable.down_until) = (Some(world.now), world.now + ms(20_000));
    world.send_ahead();
    assert!(!is_on_rdma(&mut world));
    world.time_until(is_on_rdma);
    world.wait(ms(3000));
    assert!(world.has_window());
    world.post();
    world.time_until(|world| !world.has_window());
}

#[test]
fn a_receive_does_not_hang_once_its_sender_has_left() {
    let mut world = World::linked(Plan::quiet(0, 1), SMALL);
    world.post();
    world.wait(ms(1500));
    assert!(world.rx.machine.is_hanging(world.now));
    world.depart(TX, Departure::Close);
    world.time_until(|world| world.failure(RX).is_some());
    assert!(!world.rx.machine.is_hanging(world.now));
}

#[test]
fn the_user_is_told_of_an_outage_after_a_second() {
    let mut world = World::linked(Plan::quiet(2, 1), LARGE);
    world.post_on_silent_paths();
    world.strike(Fault::Blackout, TX);
    let time = world.time_until(|world| world.oracle.told_of_outage);
    assert_about(time, ms(1000), ms(1500));
}

#[test]
fn a_host_that_has_stopped_asking_waits_only_until_its_grant_comes() {
    let mut world = World::linked(Plan::quiet(1, 0), LARGE);
    world.tx.machine.note_send(0, None);
    world.tx.background.ask_for_ticks(world.now);
    world.wait(ms(200));
    assert!(world.tx.machine.has_requests() && world.tx.machine.awaits_grant());
    world.post();
    world.wait(ms(200));
    world.read_replies(0);
    world.tx.background.ask_for_ticks(world.now);
    world.wait(ms(200));
    assert!(!world.tx.machine.has_requests());
}

#[test]
fn an_exit_waits_for_the_close_message_of_a_link_that_is_still_fencing() {
    let mut world = World::linked(Plan::quiet(0, 1), SMALL);
    world.post_on_silent_paths();
    world.tell_link(TX, Event::Abort);
    assert!(!world.tx.machine.prepare_exit(&PathStatus::default()));
    world.processes[TX].departure = Some((Departure::Abort, world.now));
    world.time_until(|world| world.tx.machine.prepare_exit(&PathStatus::default()));
    world.time_until(|world| world.rx.is_filled(0));
}

#[test]
fn an_acknowledgement_that_is_slower_than_the_news_of_an_exit_completes_its_send() {
    let mut world = World::linked(Plan::quiet(1, 0), SMALL);
    world.path_sets[0].delay_last_packets(world.now + ms(100));
    world.set_hosts(Host::Working);
    world.wait(ms(100));
    world.processes[RX].departure = Some((Departure::Kill, world.now));
    world.tell_link(TX, Event::PeerLost(Error::peer_gone()));
    assert!(world.tx.taken == 1 && !world.is_done(TX));
    world.wait(ms(500));
    assert!(world.is_done(TX));
}

#[test]
fn an_exit_makes_up_for_acknowledgements_that_a_fencing_sender_has_not_read() {
    let mut world = World::linked(Plan::quiet(1, 1), SMALL);
    // A single socket takes no eager messages, so the send needs an acknowledgement.
    world.plan.has_single_socket = true;
    world.cut_first_route(0);
    world.strike(Fault::Eviction, TX);
    world.wait(ms(1000));
    world.post_on_silent_paths();
    world.wait(ms(100));
    let streams = &mut world.path_sets[1];
    streams.replies.held_until = streams.paths[0].data.held_until.take();
    world.network.cables[0].down_until = world.now;
    world.faults.delays_next_fence[TX] = true;
    world.set_hosts(Host::Working);
    world.time_until(|world| world.tx.fencing.is_some());
    world.path_sets[1].replies.held_until = None;
    world.wait(ms(100));
    assert!(world.is_done(RX) && !world.is_done(TX));
    world.depart(RX, Departure::Exit);
    world.wait(ms(2000));
    assert!(world.is_done(TX));
}

#[test]
fn what_a_closed_sender_has_left_in_the_receivers_kernel_is_read() {
    let mut world = World::linked(Plan::quiet(0, 1), SMALL);
    world.path_sets[0].completions_held_until = Some(world.now + ms(600));
    world.set_hosts(Host::Working);
    world.wait(ms(100));
    assert!(world.is_done(TX) && !world.is_done(RX));
    world.depart(TX, Departure::Close);
    world.wait(ms(1000));
    assert!(world.is_done(RX));
}

#[test]
fn a_fence_that_ends_after_its_deadline_changes_nothing() {
    let World { mut tx, now, .. } = World::linked(Plan::quiet(1, 0), SMALL);
    let fenced = |outcome| Event::Role(SendEvent::Fenced(PathStatus::default(), outcome));
    tx.machine.handle_event(now, Event::Abort);
    assert!(matches!(tx.machine.poll_action(), Some(Action::Fence)));
    tx.machine
        .handle_event(now, fenced(Err(Error::local("it hangs"))));
    while tx.machine.poll_action().is_some() {}
    tx.machine.handle_event(now, fenced(Ok(())));
    assert!(tx.machine.poll_action().is_none() && tx.machine.link().failure().is_some());
}

#[test]
fn a_message_out_of_turn_is_a_violation() {
    let acceptance = Acceptance {
        seen: Default::default(),
        stages: false,
        wants_single_socket: false,
        endpoints: Vec::new(),
    };
    let cases = [
        (TX, LinkMessage::Answer(2, Ok(acceptance))),
        (TX, LinkMessage::Resume(2, Resume::default())),
        (TX, LinkMessage::Withdraw),
        (RX, LinkMessage::Commit(2, Commit::default())),
        (RX, LinkMessage::Resume(1, Resume::default())),
    ];
    for (side, message) in cases {
        let mut world = World::linked(Plan::quiet(2, 0), SMALL);
        world.begin_failover();
        world.tell_link(side, Event::Message(message.clone()));
        let (tx, rx) = (world.tx.machine.link(), world.rx.machine.link());
        let cause = [tx.cause(), rx.cause()][side];
        assert_eq!(cause.map(Error::kind), Some(Kind::Violation), "{message:?}");
    }
}

#[test]
fn a_panic_fails_requests_before_the_fence_only_if_the_driver_may_lose_it() {
    let World { mut tx, now, .. } = World::linked(Plan::quiet(1, 0), SMALL);
    let (machine, panic) = (&mut tx.machine, Error::panicked("serving a stream"));
    machine.handle_event(now, Event::Fail(panic.clone()));
    assert!(matches!(machine.poll_action(), Some(Action::Fence)));
    machine.handle_event(now, Event::Error(panic.clone()));
    assert!(machine.link().failure().is_none());
    machine.handle_event(now, Event::Fail(panic));
    assert_eq!(machine.link().failure().map(Error::kind), Some(Kind::Panic));
}
