//! What [`Liveness`] concludes about a peer that runs, stops, exits or cannot be reached.

use std::time::Duration;

use super::{
    EXITED, PEER_TIMEOUT, Peer, ROUND_TRIP, RUNNING, STOPPED, Session, UNREACHABLE, ms,
    only_listener, secs,
};
use crate::liveness::{Action, Carrier, Config, Event, Liveness, ProbeOutcome};

#[test]
fn streams_in_doubt_are_renewed_unless_a_packet_comes() {
    for relief in [Event::PacketReceived, Event::PathOpened(Carrier::Stream)] {
        let mut session = Session::new(RUNNING);
        session.report(&[Event::StreamsInDoubt]);
        assert!(session.liveness.needs_new_stream());
        session.report(&[relief]);
        assert!(!session.liveness.needs_new_stream());
    }
}

#[test]
fn a_healthy_session_does_nothing_and_sets_no_timer() {
    let mut session = Session::new(RUNNING);
    session.send();
    assert_eq!(session.run(secs(3600)), None);
    assert_eq!(session.actions, []);
    assert_eq!(session.liveness.poll_timeout(), None);
    assert!(!session.liveness.needs_rdma(session.now));
    assert!(!session.liveness.needs_new_stream());
}

#[test]
fn a_distant_peer_is_not_checked_while_its_answer_is_on_the_way() {
    let mut session = Session::distant(RUNNING, ms(1200));
    session.send();
    assert_eq!(session.run(ms(1100)), None);
    assert!(!session.liveness.needs_rdma(session.now) && !session.is_stopped());
    assert_eq!(session.run(secs(10)), None);
    assert_eq!(session.actions, []);
}

#[test]
fn a_distant_kernel_gets_the_time_to_answer_a_ping() {
    let mut session = Session::distant(STOPPED, ms(600));
    assert_eq!(session.wait(secs(10), secs(100)), None);
    assert!(session.is_stopped());
    assert_eq!(session.probes(), []);
}

#[test]
fn a_distant_peer_is_still_found_silent_or_gone() {
    let mut session = Session::distant(UNREACHABLE, ms(300));
    session.send();
    assert_eq!(session.run(secs(3)), None);
    assert!(session.liveness.silent_since().is_some());
    session.peer = EXITED;
    session.hang_up();
    assert_eq!(session.run(secs(4)), Some(Action::DeclareExited));
}

#[test]
fn an_exit_is_declared_within_a_round_trip_of_the_hang_up() {
    let mut session = Session::new(EXITED);
    session.hang_up();
    assert_eq!(session.run(ROUND_TRIP), Some(Action::DeclareExited));
    assert_eq!(session.liveness.poll_timeout(), None);
}

#[test]
fn an_exit_during_an_outage_is_declared_only_after_the_repair() {
    let mut session = Session::new(UNREACHABLE);
    session.send();
    assert_eq!(session.run(secs(100)), None);
    session.peer = EXITED;
    session.hang_up();
    assert_eq!(session.run(secs(2)), Some(Action::DeclareExited));
}

#[test]
fn resets_and_refusals_alone_are_the_network() {
    let mut session = Session::new(EXITED);
    session.report(&[Event::PathClosed(Carrier::Stream)]);
    assert!(session.liveness.needs_new_stream());
    session.send();
    assert_eq!(session.run(10 * PEER_TIMEOUT), None);
    assert!(session.liveness.silent_since().is_some());
}

#[test]
fn a_stopped_peer_is_not_silent_and_no_limit_runs_against_it() {
    let mut session = Session::new(STOPPED);
    assert_eq!(session.wait(secs(10), secs(100)), None);
    assert!(session.is_stopped());
    assert_eq!(session.liveness.silent_since(), None);
    assert_eq!(session.probes(), []);

    session.peer = RUNNING;
    session.report(&[Event::MessagesAcknowledged { all: true }]);
    assert!(!session.is_stopped());
    assert_eq!(session.wait(secs(10), secs(100)), Some(secs(10)));
}

#[test]
fn a_stopped_peer_is_recognized_by_its_adapter_or_by_its_listener() {
    let by_adapter = Peer {
        queue_pairs: true,
        ..UNREACHABLE
    };
    for peer in [by_adapter, only_listener(None)] {
        let mut session = Session::new(UNREACHABLE);
        session.send();
        session.run(secs(5));
        assert!(!session.is_stopped());
        session.peer = peer;
        assert_eq!(session.run(secs(5)), None);
        assert!(session.is_stopped());
    }
}

#[test]
fn a_peer_that_is_stopped_before_it_answers_the_first_hello_is_waited_for() {
    let mut session = Session::connecting(STOPPED);
    session.report(&[Event::MessageSent, Event::HelloDelivered]);
    assert_eq!(session.wait(secs(10), secs(100)), None);
    session.report(&[Event::HelloFinished]);
    assert_eq!(session.wait(secs(10), secs(100)), Some(secs(10)));
    assert_eq!(session.actions, []);
}

#[test]
fn a_partition_is_silence_and_is_probed_at_a_bounded_rate() {
    let mut session = Session::new(UNREACHABLE);
    let sent = session.now;
    session.send();
    assert!(!session.liveness.needs_rdma(sent + ms(9)));
    assert!(session.liveness.needs_rdma(sent + ms(10)));
    assert_eq!(session.run(secs(600)), None);
    assert_eq!(session.liveness.silent_since(), Some(sent + ms(250)));
    assert!(!session.is_stopped() && session.liveness.needs_new_stream());
    // Each probe takes other pairs of addresses.
    let probes = session.probes();
    assert!((300..600).contains(&probes.len()), "{}", probes.len());
    assert!(probes.iter().copied().eq(0..probes.len()));
    assert_eq!(session.wait(secs(10), secs(100)), Some(secs(10)));

    session.peer = RUNNING;
    session.run(secs(2));
    assert_eq!(session.liveness.silent_since(), None);
    assert!(!session.liveness.needs_new_stream());
}

#[test]
fn a_peer_that_answers_only_new_connections_is_out_of_reach_and_not_stopped() {
    let mut session = Session::new(only_listener(Some(ProbeOutcome::Alive)));
    session.send();
    assert_eq!(session.run(secs(5)), None);
    assert!(session.liveness.is_out_of_reach() && !session.is_stopped());
    session.report(&[Event::PathOpened(Carrier::Stream)]);
    assert!(!session.liveness.is_out_of_reach() && !session.liveness.needs_new_stream());
}

#[test]
fn a_session_with_no_link_and_no_contact_ends_after_the_peer_timeout() {
    let mut session = Session::new(UNREACHABLE);
    session.report(&[Event::PathClosed(Carrier::Stream), Event::HasLinks(false)]);
    assert!(!session.liveness.needs_new_stream());
    assert_eq!(session.run(PEER_TIMEOUT / 2), None);
    session.report(&[Event::HasLinks(true), Event::HasLinks(false)]);
    // An hour for which this process is stopped counts for two seconds.
    session.run(ms(1));
    session.now += secs(3600);
    assert_eq!(session.run(PEER_TIMEOUT - secs(3)), None);
    assert_eq!(session.run(secs(3)), Some(Action::DeclareLost));
}

#[test]
fn a_peer_whose_info_does_not_come_is_checked() {
    let mut session = Session::connecting(UNREACHABLE);
    session.report(&[Event::PathOpened(Carrier::Stream)]);
    assert_eq!(session.run(secs(2)), None);
    assert!(session.liveness.silent_since().is_some() && session.liveness.needs_new_stream());
}

#[test]
fn a_container_that_takes_its_network_along_has_exited_after_a_second() {
    let mut session = Session::new(UNREACHABLE);
    session.hang_up();
    assert_eq!(session.run(ms(999)), None);
    assert_eq!(session.run(ms(1000)), Some(Action::DeclareExited));
}

#[test]
fn a_hang_up_is_disproved_by_the_process_at_any_of_its_addresses() {
    for is_off_rail in [false, true] {
        let mut session = Session::new(Peer {
            listener: Some(ProbeOutcome::Alive),
            is_off_rail,
            ..UNREACHABLE
        });
        session.hang_up();
        assert_eq!(session.run(secs(2)), None);
        session.peer = EXITED;
        session.send();
        assert_eq!(session.run(secs(60)), None);
    }
}

#[test]
fn another_stream_disproves_a_hang_up_only_once_an_exit_would_have_closed_it() {
    for (time, verdict) in [(ms(250), Some(Action::DeclareExited)), (secs(2), None)] {
        let mut session = Session::new(Peer {
            streams: true,
            ..EXITED
        });
        session.report(&[Event::HangUp]);
        assert_eq!(session.run(time), None);
        session.peer = EXITED;
        session.send();
        assert_eq!(session.run(secs(60)), verdict);
    }
}

#[test]
fn an_answer_disproves_no_hang_up_that_came_after_the_question() {
    let mut session = Session::new(RUNNING);
    session.report(&[Event::HangUp]);
    session.run(ms(5));
    while session.in_flight.is_empty() {
        session.run(ms(1));
    }
    session.run(ms(1));
    session.peer = EXITED;
    session.hang_up();
    assert_eq!(session.run(secs(1)), Some(Action::DeclareExited));
}

#[test]
fn a_probe_that_is_cut_off_is_no_evidence_of_an_exit() {
    let mut session = Session::new(only_listener(Some(ProbeOutcome::Interrupted)));
    session.hang_up();
    assert_eq!(session.run(secs(60)), None);
}

#[test]
fn queue_pairs_that_a_forked_child_keeps_do_not_hide_an_exit() {
    let mut session = Session::new(Peer {
        queue_pairs: true,
        ..EXITED
    });
    session.hang_up();
    assert_eq!(session.run(ms(10)), Some(Action::DeclareExited));
}

#[test]
fn an_exit_seen_elsewhere_needs_a_refusal_and_the_end_of_every_stream() {
    let mut session = Session::new(EXITED);
    session.report(&[Event::ExitSeenElsewhere]);
    assert_eq!(session.run(secs(60)), None);
    session.peer = UNREACHABLE;
    session.run(secs(1));
    session.report(&[Event::PathClosed(Carrier::Stream)]);
    assert_eq!(session.run(secs(60)), None);
    session.peer = EXITED;
    assert_eq!(session.run(secs(2)), Some(Action::DeclareExited));
}

#[test]
fn an_exit_seen_elsewhere_does_not_weaken_a_hang_up() {
    let mut session = Session::new(UNREACHABLE);
    session.hang_up();
    session.report(&[Event::ExitSeenElsewhere]);
    assert_eq!(session.run(secs(2)), Some(Action::DeclareExited));
}

#[test]
fn the_answer_of_a_stream_that_has_since_ended_does_not_disprove_a_hang_up() {
    let mut session = Session::new(UNREACHABLE);
    session.report(&[Event::HangUp]);
    session.run(ms(400));
    session.peer = Peer {
        streams: true,
        ..UNREACHABLE
    };
    let pings = |session: &Session| {
        let is_ping = |action: &&Action| **action == Action::Ping(Carrier::Stream);
        session.actions.iter().filter(is_ping).count()
    };
    while pings(&session) < 2 {
        session.run(ms(1));
    }
    session.run(ROUND_TRIP);
    session.peer = UNREACHABLE;
    session.report(&[Event::PathClosed(Carrier::Stream)]);
    assert_eq!(session.run(secs(2)), Some(Action::DeclareExited));
}

#[test]
fn a_queue_pair_that_has_not_been_pinged_has_not_answered() {
    let mut session = Session::new(UNREACHABLE);
    session.send();
    session.run(ms(300));
    assert!(session.liveness.awaits_ping_answer());
    session.report(&[Event::PingAnswered(Carrier::QueuePair)]);
    session.run(ms(500));
    assert!(session.liveness.silent_since().is_some());
}

#[test]
fn a_packet_ends_a_silence_and_the_next_outage_is_checked_at_once() {
    let mut session = Session::new(UNREACHABLE);
    session.send();
    session.run(secs(60));
    session.report(&[Event::PacketReceived]);
    assert_eq!(session.liveness.silent_since(), None);
    session.report(&[Event::MessagesAcknowledged { all: false }]);
    assert!(session.liveness.has_unacknowledged_messages());
    session.report(&[Event::MessagesAcknowledged { all: true }]);
    session.run(secs(5));

    session.actions.clear();
    session.send();
    session.run(ms(1400));
    assert_eq!(session.probes().len(), 2);
}

#[test]
fn heartbeats_keep_to_their_interval_however_many_links_ask() {
    let mut session = Session::new(RUNNING);
    for _ in 0..1000 {
        session.liveness.request_heartbeat(session.now, secs(1));
        session.run(ms(10));
    }
    let check = [Action::SendHeartbeat, Action::Ping(Carrier::Stream)];
    assert_eq!(session.actions, check.repeat(10));
}

#[test]
fn an_answer_that_is_reported_again_does_not_make_the_driver_spin() {
    let mut liveness = Liveness::new(Config {
        probe_timeout: Duration::from_millis(500),
        peer_timeout: Duration::from_secs(120),
    });
    let now = crate::tests::origin();
    liveness.handle_event(now, Event::PathOpened(Carrier::Stream));
    liveness.handle_event(now, Event::PathOpened(Carrier::QueuePair));
    liveness.request_heartbeat(now, Duration::ZERO);
    liveness.handle_timeout(now);
    liveness.handle_event(now, Event::PingAnswered(Carrier::QueuePair));
    liveness.handle_timeout(now);
    assert!(liveness.awaits_ping_answer());
    liveness.handle_event(now, Event::PingAnswered(Carrier::QueuePair));
    assert!(liveness.poll_timeout() > Some(now));
}
