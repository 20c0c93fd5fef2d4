//! How long an exiting process waits, and for which messages.

use std::time::Duration;

use super::{RUNNING, STOPPED, Session, UNREACHABLE, ms, secs};
use crate::control_channel::{ControlChannel, Cursor};
use crate::linger::{Linger, OwedMessages};
use crate::message::{LinkMessage, Message};
use crate::migration::{Commit, EagerMessage};

#[test]
fn an_exit_waits_20_s_from_the_start_of_the_silence_or_3_s_after_an_abort() {
    let limit = |session: &Session, abort_age: Option<Duration>| {
        let last_abort = abort_age.map(|age| session.now - age);
        let mut linger = Linger::new(session.now, last_abort, &session.liveness);
        let mut polls = (0..).map(|count| ms(50 * count));
        polls.find(|&time| linger.has_expired(session.now + time, 0))
    };
    let mut session = Session::new(UNREACHABLE);
    session.run(secs(60));
    assert_eq!(limit(&session, None), Some(secs(20)));
    assert_eq!(limit(&session, Some(secs(19))), Some(secs(3)));
    assert_eq!(limit(&session, Some(secs(20))), Some(secs(20)));
    session.send();
    session.run(ms(5250));
    assert_eq!(limit(&session, None), Some(secs(15)));
    assert_eq!(limit(&session, Some(secs(1))), Some(Duration::ZERO));
}

#[test]
fn an_exit_waits_for_as_long_as_a_large_commit_is_taken() {
    const COMMIT: u64 = 128 << 20;
    let wait = |bytes_per_ms: u64| {
        let session = Session::new(RUNNING);
        let mut linger = Linger::new(session.now, None, &session.liveness);
        let taken = |time: u64| COMMIT.min(bytes_per_ms * time);
        let mut polls = (0..).step_by(50);
        polls.find(|&time| linger.has_expired(session.now + ms(time), taken(time)))
    };
    assert!(wait(1 << 10).unwrap() > COMMIT >> 10);
    assert_eq!(wait(10), Some(20_000));
}

#[test]
fn an_exit_waits_for_the_messages_that_complete_sends_and_for_no_others() {
    let commit = |count| Commit {
        eager: vec![
            EagerMessage {
                header: Default::default(),
                bytes: [1][..].into(),
            };
            count
        ],
        ..Commit::default()
    };
    let sender_closed = |count| LinkMessage::SenderClosed {
        error: None,
        commit: Some(commit(count)),
        eager: 0,
    };
    let receiver_closed = || LinkMessage::ReceiverClosed {
        error: None,
        unfilled: Vec::new(),
        eager: 0,
    };
    let mut stopped = Session::new(STOPPED);
    stopped.send();
    stopped.run(secs(2));
    let running = Session::new(RUNNING);
    for (message, by_rdma, is_owed) in [
        (LinkMessage::Commit(1, commit(1)), false, true),
        (LinkMessage::Commit(1, commit(0)), true, false),
        (sender_closed(1), false, true),
        (sender_closed(0), true, false),
        (LinkMessage::Resume(1, Default::default()), false, true),
        (LinkMessage::Exiting(Default::default()), false, true),
        (receiver_closed(), true, true),
        (receiver_closed(), false, false),
        (LinkMessage::Withdraw, true, false),
    ] {
        let message = Message::Link(0, message);
        let (mut channel, mut owed) = (ControlChannel::default(), OwedMessages::default());
        channel.post(&message);
        owed.note_posted(&message, &channel, by_rdma);
        let waits = |channel: &_, session: &Session, kernel_has_all| {
            owed.holds_up_exit(session.now, channel, &session.liveness, || kernel_has_all)
        };
        assert_eq!(waits(&channel, &running, true), is_owed, "{message:?}");
        assert_eq!(waits(&channel, &stopped, false), is_owed, "{message:?}");
        assert!(!waits(&channel, &stopped, true), "{message:?}");

        let packet = |from: &ControlChannel| from.packet(&mut Cursor::default(), usize::MAX);
        let mut theirs = ControlChannel::default();
        theirs.absorb(&packet(&channel)).unwrap();
        channel.absorb(&packet(&theirs)).unwrap();
        assert!(!waits(&channel, &running, false), "{message:?}");
    }
}
