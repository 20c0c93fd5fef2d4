//! How a channel fails. Each failure must release the streams that wait.

use std::ptr::null_mut;
use std::time::Duration;
use std::{process, thread};

use braid::ErrorKind::{InvalidArgument, InvalidUsage, Remote, System, Timeout};
use braid::Transport::{Shm, Tcp};
use braid::{Channel, ChannelOptions, Staging, StreamBuffer};
use testkit::{Case, PATIENCE, assert_same, pattern};

use crate::end::{CHUNK, End, STAGINGS, options, synchronize};
use crate::rank::{Rank, TRANSPORTS, assert_fails, over};

const OUT_OF_MEMORY: i32 = 2;
const LONG: usize = 9 * CHUNK;

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        over(Tcp, "a_timeout_ends_both_ends", a_timeout_ends_both_ends),
        over(Tcp, "a_drop_releases_both_streams", a_drop_releases),
        over(Tcp, "a_released_stream_tears_no_message", a_released_stream),
        over(Tcp, "abandoning_releases_a_blocked_call", abandoning),
        over(Tcp, "a_late_stream_keeps_the_buffers", a_late_stream),
        over(Tcp, "a_peer_that_has_left", a_peer_that_has_left),
        over(Shm, "a_refused_copy", a_refused_copy),
        over(Shm, "bad_calls_leave_it_working", bad_calls),
        over(Tcp, "bad_options", bad_options),
    ];
    for (staging, transport) in STAGINGS.into_iter().zip(TRANSPORTS) {
        for (sent, expected) in [(LONG, LONG - 1), (LONG, 0)] {
            let name = format!("mismatch::{sent}_{expected}::{staging:?}");
            let run = move |rank: &Rank| mismatch(rank, staging, sent, expected);
            cases.push(over(transport, &name, run));
        }
        for (what, sends) in [("send", true), ("receive", false)] {
            let name = format!("a_killed_peer_fails_a_{what}::{staging:?}");
            let run = move |rank: &Rank| a_killed_peer(rank, staging, sends);
            cases.push(over(transport, &name, run));
        }
    }
    cases
}

fn mismatch(rank: &Rank, staging: Staging, sent: usize, expected: usize) {
    let end = End::join(rank, staging);
    let text = format!("message 1 was sent with {sent} bytes and is received with {expected}");
    let (outcome, kind) = match rank.number {
        0 => (end.exchange(&[vec![1], pattern(0, sent)], &[]), Remote),
        _ => (end.exchange(&[], &[1, expected]), InvalidUsage),
    };
    assert_fails(outcome, kind, &text);
    assert_fails(end.channel.check(), kind, &text);
    assert_fails(end.exchange(&[vec![1]], &[]), kind, &text);
    rank.meet();
}

/// The peer dies once the transfer is under way: it has taken part in the batch's first message.
fn a_killed_peer(rank: &Rank, staging: Staging, sends: bool) {
    let end = End::join(rank, staging);
    if rank.number == 1 {
        match sends {
            true => end.exchange(&[], &[1]).unwrap(),
            false => end.exchange(&[vec![1]], &[]).unwrap(),
        };
        return rank.kill_rank_1();
    }
    thread::scope(|scope| {
        scope.spawn(|| rank.kill_rank_1());
        let outcome = match sends {
            true => end.exchange(&[vec![1], pattern(0, LONG)], &[]),
            false => end.exchange(&[], &[1, LONG]),
        };
        assert_fails(outcome, Remote, "with rank 1");
    });
}

fn a_timeout_ends_both_ends(rank: &Rank) {
    let end = End::join(rank, Staging::Host);
    let (patience, kind) =
        [(Duration::from_millis(5), Timeout), (PATIENCE, Remote)][rank.number as usize];
    let mut bytes = [7; 3];
    let outcome = end.channel.recv(&mut bytes, patience);
    assert_fails(outcome, kind, "gave up waiting for the peer to send");
    assert_eq!(bytes, [7; 3]);
    rank.meet();
}

fn a_drop_releases(rank: &Rank) {
    let end = End::join(rank, Staging::Pinned);
    let (stream, buffer) = (end.stream, end.upload(&pattern(0, LONG)));
    end.queue(stream, &[], &[buffer]).unwrap();
    rank.meet();
    if rank.number == 0 {
        assert!(!stream.is_idle());
        drop(end);
        synchronize(stream);
    } else {
        synchronize(stream);
        assert_fails(end.channel.check(), Remote, "destroyed before");
    }
}

/// The sender gives up at some point, and its stream then runs through the staging buffers.
fn a_released_stream(rank: &Rank) {
    let messages = [0, 1, 2, 3, 4, 5].map(|seed| pattern(seed, CHUNK));
    for step in 0..12 {
        let end = End::join(rank, [Staging::Gpu, Staging::Host][rank.number as usize]);
        rank.meet();
        if rank.number == 0 {
            let buffers = messages.each_ref().map(|it| end.upload(it));
            end.queue(end.stream, &buffers, &[]).unwrap();
            thread::sleep(Duration::from_micros(60 * step));
            end.channel.abandon();
            synchronize(end.stream);
        } else {
            let received = messages
                .iter()
                .map_while(|_| end.exchange(&[], &[CHUNK]).ok());
            received
                .zip(&messages)
                .for_each(|(found, sent)| assert_same(&found[0], sent));
        }
        rank.meet();
    }
}

fn abandoning(rank: &Rank) {
    let end = End::join(rank, Staging::Host);
    let channel = &end.channel;
    thread::scope(|scope| {
        let blocked = scope.spawn(|| channel.recv(&mut [0], PATIENCE));
        while rank.number == 0 && !blocked.is_finished() {
            channel.abandon();
            thread::yield_now();
        }
        let kind = [InvalidUsage, Remote][rank.number as usize];
        assert_fails(blocked.join().unwrap(), kind, "destroyed before");
    });
    rank.meet();
}

/// The driver would abort if the buffers were freed before the stream came to them.
fn a_late_stream(rank: &Rank) {
    let end = End::join(rank, Staging::Pinned);
    rank.kill_rank_1();
    let (stream, buffer) = (end.stream, end.upload(&[1]));
    stream.hold(true);
    end.queue(stream, &[buffer], &[buffer]).unwrap();
    drop(end);
    stream.hold(false);
    synchronize(stream);
    assert_ne!(rank.gpu.registered(), 0);
    // Past the check for leaks.
    process::exit(0);
}

fn a_peer_that_has_left(rank: &Rank) {
    let end = End::join(rank, Staging::Pinned);
    if rank.number == 1 {
        drop(end);
        return rank.meet();
    }
    rank.meet();
    end.channel.check().unwrap();
    assert_fails(end.exchange(&[vec![1]], &[]), Remote, "");
}

fn a_refused_copy(rank: &Rank) {
    let end = End::join(rank, Staging::Pinned);
    let kind = [System, Remote][rank.number as usize];
    if rank.number == 0 {
        rank.gpu.fail(c"cuMemcpyAsync", OUT_OF_MEMORY);
    }
    let outcome = end.exchange(&[pattern(0, LONG)], &[LONG]);
    assert_fails(outcome, kind, "CUDA_ERROR_OUT_OF_MEMORY");
    synchronize(end.stream);
    rank.meet();
}

fn bad_calls(rank: &Rank) {
    let end = End::join(rank, [Staging::Host, Staging::Pinned][rank.number as usize]);
    let (stream, good) = (end.stream, end.upload(&[1]));
    let misused = |outcome, part| assert_fails(outcome, InvalidUsage, part);
    if rank.number == 0 {
        misused(end.queue(stream, &[good], &[]), "pinned or GPU staging");
    } else {
        misused(end.channel.send(&[1], PATIENCE), "host staging");
        let address = null_mut();
        let null = StreamBuffer { address, size: 1 };
        assert_fails(
            end.queue(stream, &[good], &[good, null]),
            InvalidArgument,
            "receive 1",
        );
        stream.capture(true);
        misused(end.queue(stream, &[good], &[]), "captured");
        stream.capture(false);
        assert!(stream.is_idle());
    }
    let received = end
        .exchange(&[pattern(rank.number as usize, 9)], &[9])
        .unwrap();
    assert_same(&received[0], &pattern(rank.peer() as usize, 9));
}

fn bad_options(rank: &Rank) {
    let join = |id, chunk_bytes, staging| {
        let options = ChannelOptions {
            chunk_bytes,
            ..options(rank, staging)
        };
        Channel::join(&id, rank.number, &options, PATIENCE)
    };
    let id = rank.share_id();
    assert_fails(join(id, 0, Staging::Host), InvalidArgument, "not 0");
    let differing = join(id, CHUNK << rank.number, Staging::Pinned);
    assert_fails(differing, InvalidUsage, "give both the same");

    // The other rank hears of a failed set-up, and does not wait out its time.
    let fault = |code| rank.gpu.fail(c"cuMemCreate", code * rank.number as i32);
    fault(OUT_OF_MEMORY);
    let outcome = join(rank.share_id(), CHUNK, Staging::Gpu);
    match rank.number {
        0 => assert_fails(outcome, Remote, ""),
        _ => assert_fails(outcome, System, "stage in pinned host memory"),
    }
    fault(0);
}
