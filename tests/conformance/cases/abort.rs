//! NCCL's abort: with requests in flight it deregisters, frees, and only then closes.

use std::ops::Deref;
use std::thread;

use nccl_plugin_host::{Buffer, Comm, Request, Result, Slice};
use testkit::{A_WHILE, KIB, MIB, until, within};

use crate::case::Case;
use crate::endpoint::{BLANK, Endpoint, Loopback, allocate, expect_blank, slot};
use crate::rank::{End, Rank};

const MESSAGES: usize = 8;

pub fn cases() -> Vec<Case> {
    vec![
        Case::pair(nothing_is_written_after_deregistration),
        Case::pair(a_receiver_may_unmap_in_mid_message).every_version(),
        Case::pair(|rank| abort_sender(rank, |buffer| buffer.fill(0..buffer.len(), BLANK)))
            .named("nothing_read_after_deregistration_is_delivered"),
        Case::pair(|rank| abort_sender(rank, drop))
            .named("a_sender_may_unmap_in_mid_message")
            .every_version(),
        Case::alone(teardown_takes_null).every_version(),
    ]
}

fn nothing_is_written_after_deregistration(rank: &Rank) {
    abort_receiver(rank, |buffer, let_time_pass| {
        buffer.fill(0..buffer.len(), BLANK);
        let_time_pass();
        expect_blank(&buffer, 0..buffer.len());
    });
}

fn a_receiver_may_unmap_in_mid_message(rank: &Rank) {
    abort_receiver(rank, |buffer, let_time_pass| {
        drop(buffer);
        let_time_pass();
    });
}

/// The receiver deregisters once the first message is in, while the sender goes on.
fn abort_receiver(rank: &Rank, afterwards: impl FnOnce(Buffer, &dyn Fn())) {
    let size = rank.scaled(4 * MIB, 256 * KIB);
    let range = |index| slot(index, size, size);
    match rank.connect(MESSAGES * size) {
        End::Receiver(receiver) => {
            let post = |index| receiver.post(&[receiver.region.slice(range(index))]);
            let mut requests: Vec<_> = (0..MESSAGES).map(post).collect();
            receiver.wait(requests.remove(0));
            let buffer = receiver.buffer.clone();
            let comm = receiver.release();
            rank.tell(0);
            afterwards(buffer, &|| {
                keep_using(rank, &comm, |other| comm.irecv(&[other]));
                rank.meet();
            });
            comm.close().unwrap();
            rank.meet();
        }
        End::Sender(sender) => {
            let messages: Vec<_> = (0..MESSAGES).map(|i| sender.message(range(i), i)).collect();
            let first = sender.post(messages[0]);
            // From here on the receiver may be gone, and any call may fail.
            let try_post = |&message| sender.comm.isend(message).ok().flatten();
            let mut requests: Vec<_> = messages[1..5].iter().filter_map(try_post).collect();
            let mut first = [first];
            until("the first send", || settle(&sender, &mut first, |_| ()));
            rank.hear();
            requests.extend(messages[5..].iter().filter_map(try_post));
            within(A_WHILE, || settle(&sender, &mut requests, |_| ()));
            thread::sleep(A_WHILE / 3);
            rank.meet();
            rank.meet();
            sender.close();
        }
    }
}

/// The sender deregisters right after posting. What still arrives must be what it posted.
fn abort_sender(rank: &Rank, afterwards: impl FnOnce(Buffer)) {
    let size = rank.scaled(4 * MIB, 256 * KIB);
    let range = |index| slot(index, size, size);
    match rank.connect((MESSAGES + 1) * size) {
        End::Sender(sender) => {
            let messages: Vec<_> = (0..MESSAGES).map(|i| sender.message(range(i), i)).collect();
            // A first message gets any further streams going.
            sender.wait(sender.post(messages[0]));
            let mut requests: Vec<_> = messages[1..].iter().map(|&m| sender.post(m)).collect();
            sender.comm.test(&mut requests[0]).unwrap();
            let buffer = sender.buffer.clone();
            let comm = sender.release();
            afterwards(buffer);
            rank.meet();
            keep_using(rank, &comm, |other| comm.isend(other));
            rank.meet();
            comm.close().unwrap();
            rank.meet();
        }
        End::Receiver(receiver) => {
            let post = |index| receiver.post(&[receiver.region.slice(range(index))]);
            let mut requests: Vec<_> = (0..MESSAGES).map(post).collect();
            // For what the sender goes on to send.
            post(MESSAGES);
            until("the first message", || {
                settle(&receiver, &mut requests[..1], |i| {
                    receiver.expect(range(i), i)
                })
            });
            rank.meet();
            let check = |index| receiver.expect(range(index), index);
            within(2 * A_WHILE, || settle(&receiver, &mut requests, check));
            rank.meet();
            rank.meet();
            receiver.close();
        }
    }
}

/// Another connection that shares the comm goes on, with memory of its own. Its calls may fail,
/// but must not advance the dead requests. NCCL's own transports do not promise that.
fn keep_using(rank: &Rank, comm: &Comm, post: impl Fn(Slice<'_>) -> Result<Option<Request>>) {
    if !rank.target.is_braid() {
        return;
    }
    let region = comm.register(&allocate(128 * KIB)).unwrap();
    if let Some(Ok(mut request)) = within(A_WHILE, || post(region.all()).transpose()) {
        within(A_WHILE, || comm.test(&mut request).transpose());
    }
    comm.dereg_mr(region).unwrap();
}

/// Tests the oldest unfinished request. Gives `Some` once all are done, or on an error.
fn settle<C: Deref<Target = Comm>>(
    end: &Endpoint<C>,
    requests: &mut [Request],
    on_done: impl Fn(usize),
) -> Option<()> {
    let Some(oldest) = requests.iter().position(|request| !request.is_done()) else {
        return Some(());
    };
    match end.comm.test(&mut requests[oldest]) {
        Ok(None) => None,
        Ok(Some(_)) => {
            on_done(oldest);
            None
        }
        Err(error) => {
            assert!(matches!(error.code(), Some(2..=6)), "{error}");
            Some(())
        }
    }
}

fn teardown_takes_null(rank: &Rank) {
    let net = rank.net();
    let link = Loopback::new(net, KIB);
    net.close_null_send().unwrap();
    net.close_null_recv().unwrap();
    link.sender.comm.dereg_null().unwrap();
    link.receiver.comm.dereg_null().unwrap();
    link.finish(KIB, 1);
}
