//! Matching, credit and acknowledgements on paths that never fail.

use std::collections::{BTreeSet, VecDeque};

use proptest::prelude::*;

use super::pair::{INLINE, Pair, TCP, VERBS, buffer};
use crate::error::Fault;
use crate::frame::Frame;
use crate::*;

fn payload(number: usize, len: usize) -> Vec<u8> {
    (0..len)
        .map(|index| (index / 251 + index + number * 7) as u8)
        .collect()
}

/// A pair whose sender has the grants of one receive.
fn granted(striping: Striping, paths: usize, group: &[(i32, usize)]) -> Pair {
    let mut pair = Pair::new(striping, paths);
    pair.post(group);
    pair.drain();
    pair
}

/// Groups of message lengths; a message's tag is its position in the group, modulo 3.
fn traffic() -> impl Strategy<Value = Vec<Vec<usize>>> {
    let len = prop_oneof![2 => Just(0), 30 => 1..300usize, 3 => EAGER_LIMIT - 2..EAGER_LIMIT + 2, 1 => 100_000..200_000usize];
    prop::collection::vec(prop::collection::vec(len, 1..=MAX_GROUP), 1..120)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 300, failure_persistence: None, ..ProptestConfig::default() })]

    /// Each actor has its own pace, so that any of them can run far ahead or fall far behind.
    #[test]
    fn every_message_arrives_whole_in_its_buffer_under_any_schedule(
        groups in traffic(),
        striping in prop_oneof![3 => Just(TCP), 1 => Just(VERBS)],
        paths in 1..=3usize,
        window in prop_oneof![Just(0), 1..4u32],
        paces in prop::array::uniform9(1..40u32),
        mut random in Just(()).prop_perturb(|(), random| random),
    ) {
        let mut pair = Pair::new(striping, paths);
        pair.set_window(window);
        let mut unsent: [VecDeque<Vec<u8>>; 3] = Default::default();
        let mut unposted = VecDeque::new();
        for (number, lens) in groups.iter().enumerate() {
            let messages: Vec<_> = lens.iter().enumerate().map(|(position, &len)| payload(number * MAX_GROUP + position, len)).collect();
            for (position, message) in messages.iter().enumerate() {
                unsent[position % 3].push_back(message.clone());
            }
            unposted.push_back(messages);
        }
        let (mut sends, mut receives) = (BTreeSet::new(), VecDeque::new());
        let actors: Vec<_> = (0..paths + 6).flat_map(|actor| vec![actor; paces[actor] as usize]).collect();

        for step in 0.. {
            if unsent.iter().all(VecDeque::is_empty) && unposted.is_empty() && sends.is_empty() && receives.is_empty() {
                break;
            }
            prop_assert!(step < 2_000_000, "the link is stuck");
            match actors[random.next_u32() as usize % actors.len()] {
                tag @ 0..3 => {
                    if let Some(request) = unsent[tag].front().and_then(|message| pair.send(tag as i32, message)) {
                        unsent[tag].pop_front();
                        prop_assert!(sends.insert(request));
                    }
                }
                3 => {
                    let group: Vec<_> = (0..).zip(unposted.front().into_iter().flatten()).map(|(position, message)| (position % 3, message.len() + 5)).collect();
                    if !group.is_empty() && receives.len() < MAX_RECEIVES {
                        let posted = pair.post(&group).expect("32 receives fit");
                        receives.push_back((posted, unposted.pop_front().unwrap()));
                    }
                }
                actor => _ = pair.deliver(actor - 4).unwrap(),
            }
            sends.retain(|&request| pair.sender.take_completed(request).unwrap().is_none());
            if let Some(((request, first), messages)) = receives.front()
                && let Some(lens) = pair.receiver.take_completed(*request).unwrap()
            {
                prop_assert_eq!(lens.len(), messages.len());
                for ((buffer, message), &len) in pair.memory.borrow().buffers[*first..].iter().zip(messages).zip(lens) {
                    prop_assert!(len as usize == message.len() && *buffer == [message, &[0; 5][..]].concat());
                }
                receives.pop_front();
            }
        }
        prop_assert!(pair.memory.borrow().exposed.is_empty());
    }
}

#[test]
fn a_large_send_completes_only_when_every_chunk_is_acknowledged() {
    let mut pair = granted(TCP, 3, &[(0, 90_000)]);
    let request = pair.send(0, &payload(0, 90_000)).unwrap();
    assert_eq!(
        pair.paths.iter().map(VecDeque::len).collect::<Vec<_>>(),
        [0, 1, 1]
    );
    assert!(pair.deliver(2).unwrap() && pair.deliver(3).unwrap());
    assert_eq!(pair.sender.take_completed(request).unwrap(), None);
    pair.drain();
    assert_eq!(pair.sender.take_completed(request).unwrap(), Some(90_000));
    assert_eq!(
        pair.sender.take_completed(request).unwrap_err().fault(),
        Fault::Argument
    );
}

#[test]
fn an_early_acknowledgement_frees_no_memory_that_is_still_to_be_read() {
    let mut pair = granted(VERBS, 1, &[(0, 8)]);
    let sender = &mut pair.sender;
    let buffer = Buffer {
        region: 5,
        ..buffer(0, 8)
    };
    let request = sender.send(0, buffer).unwrap().unwrap();
    sender.poll_transmit().unwrap();
    sender.on_delivered(0, 1).unwrap();
    assert!(sender.uses(5) && sender.take_completed(request).unwrap().is_none());
    sender.on_read(0, 1);
    assert_eq!(sender.take_completed(request).unwrap(), Some(8));
}

#[test]
fn a_medium_message_is_copied_only_when_it_has_no_grant() {
    let bytes = payload(0, INLINE.message as usize + 1);
    let mut pair = granted(TCP, 1, &[(0, bytes.len())]);
    pair.send(0, &bytes).unwrap();
    pair.send(0, &bytes).unwrap();
    assert!(matches!(
        pair.paths[0].make_contiguous(),
        [(Frame::Chunk(_), _), (Frame::Eager(_), _)]
    ));
}

#[test]
fn of_a_run_of_medium_messages_only_the_first_takes_the_inline_path() {
    let bytes = payload(0, INLINE.message as usize);
    let mut pair = granted(TCP, 2, &[(0, bytes.len()); 3]);
    for _ in 0..3 {
        pair.send(0, &bytes).unwrap();
    }
    assert_eq!([0, 1].map(|path| pair.paths[path].len()), [1, 2]);
}

#[test]
fn replies_may_wait_only_while_the_sender_has_two_large_buffers() {
    let mut pair = Pair::new(TCP, 1);
    let large = EAGER_LIMIT + 1;
    for (len, has_two) in [(large, false), (8, false), (large, true)] {
        pair.post(&[(0, len)]);
        assert_eq!(pair.receiver.has_large_grants(), has_two);
    }
    pair.drain();
    pair.send(0, &payload(0, large)).unwrap();
    pair.drain();
    assert!(!pair.receiver.has_large_grants());
}

#[test]
fn a_stalled_path_gets_no_more_than_its_window() {
    let mut pair = granted(VERBS, 2, &[(0, 2 << 20)]);
    pair.send(0, &payload(0, 2 << 20)).unwrap();
    while pair.deliver(1).unwrap() || pair.deliver(2).unwrap() {}
    let stalled: usize = pair.paths[0].iter().map(|(_, bytes)| bytes.len()).sum();
    assert!(
        (1..=(VERBS.window + u64::from(VERBS.max_chunk)) as usize).contains(&stalled),
        "{stalled}"
    );
}

#[test]
fn a_posted_receive_is_served_when_another_tag_holds_all_the_credit() {
    let mut pair = Pair::new(TCP, 1);
    let mut ahead = 0;
    while let Some(request) = pair.send(1, &[7; 4096]) {
        pair.sender.take_completed(request).unwrap().unwrap();
        pair.drain();
        ahead += 4096;
    }
    assert_eq!(ahead, EAGER_BYTES);
    let (request, _) = pair.post(&[(2, 8)]).unwrap();
    pair.drain();
    pair.send(2, &[1; 8]).unwrap();
    pair.drain();
    assert_eq!(
        pair.receiver.take_completed(request).unwrap(),
        Some(&[8][..])
    );
}

#[test]
fn a_window_lets_that_much_be_done_before_any_receive() {
    let (mut pair, len) = (Pair::new(TCP, 3), 128 << 10);
    pair.set_window(1);
    let mut count = 0;
    while let Some(request) = pair.send(0, &payload(count, len)) {
        count += 1;
        pair.drain();
        assert!(pair.sender.take_completed(request).unwrap().is_some());
    }
    assert_eq!(count * len, BLOCK_BYTES);
    for number in 0..count {
        let (request, index) = pair.post(&[(0, len)]).unwrap();
        assert!(pair.receiver.is_complete(request).unwrap());
        assert!(pair.memory.borrow().buffers[index] == payload(number, len));
    }
    pair.drain();
    assert!(pair.send(0, &payload(0, len)).is_some());
}

#[test]
fn an_eager_message_waits_for_an_earlier_one_on_another_stream() {
    let mut pair = Pair::new(TCP, 2);
    pair.set_window(1);
    let receives = [(); 2].map(|()| pair.post(&[(0, 100_000)]).unwrap().0);
    for len in [100_000, 8] {
        pair.send(0, &payload(0, len)).unwrap();
    }
    assert!(pair.deliver(0).unwrap());
    assert!(receives.iter().all(|&it| pair.receiver.is_waiting(it)));
    assert!(pair.deliver(1).unwrap());
    let lens = receives.map(|it| pair.receiver.take_completed(it).unwrap().unwrap()[0]);
    assert_eq!(lens, [100_000, 8]);
}

#[test]
fn a_bulk_stream_may_not_bring_more_than_the_window() {
    let mut pair = Pair::new(TCP, 2);
    pair.sender.eager.resize_window(1);
    pair.send(0, &payload(0, 100_000)).unwrap();
    assert_eq!(pair.deliver(1).unwrap_err().fault(), Fault::Remote);
}

#[test]
fn short_messages_behind_an_untested_send_may_share_a_write() {
    let sender = &mut Pair::new(TCP, 1).sender;
    let waits = [8, 8, 9000, 8].map(|len| {
        sender.send(0, buffer(0, len)).unwrap().unwrap();
        let waits = sender.is_in_short_run();
        sender.save_eager(|_, _| ());
        waits
    });
    assert_eq!(waits, [false, true, false, true]);
}

#[test]
fn a_long_link_keeps_to_its_first_bulk_stream_while_that_keeps_up() {
    let striping = Striping {
        window: 8 << 20,
        ..TCP
    };
    let mut pair = Pair::new(striping, 4);
    pair.set_window(8);
    for _ in 0..4 {
        pair.send(0, &payload(0, BLOCK_BYTES)).unwrap();
    }
    let loads = Vec::from_iter(pair.paths.iter().map(VecDeque::len));
    assert_eq!(loads, [0, 2, 2, 0]);
}

#[test]
fn small_messages_stop_costing_grants() {
    let mut pair = Pair::new(TCP, 1);
    let mut replies = 0;
    for _ in 0..1000 {
        let (receive, _) = pair.post(&[(0, 1 << 20)]).unwrap();
        let send = pair.send(0, &[1; 8]).unwrap();
        pair.deliver(0).unwrap();
        replies += pair.replies.len();
        pair.drain();
        pair.sender.take_completed(send).unwrap().unwrap();
        pair.receiver.take_completed(receive).unwrap().unwrap();
    }
    assert!(replies < 50, "{replies}");
}

#[test]
fn an_oversize_send_is_refused_by_whichever_end_sees_it() {
    let oversize = "a send of 9 bytes met a receive of 8 bytes";
    let mut pair = Pair::new(TCP, 1);
    pair.post(&[(0, 8)]);
    pair.send(0, &[1; 9]).unwrap();
    let error = pair.deliver(0).unwrap_err();
    assert!(error.fault() == Fault::Usage && error.to_string().contains(oversize));
    assert_eq!(pair.memory.borrow().buffers[0], [0; 8]);

    let mut pair = granted(TCP, 1, &[(0, 8)]);
    let error = pair.sender.send(0, buffer(0, 9)).unwrap_err();
    assert!(error.fault() == Fault::Usage && error.to_string().contains(oversize));
}

#[test]
fn frames_that_no_correct_peer_sends_are_errors() {
    let granted = || granted(TCP, 1, &[(0, 1000)]);
    for frame in [
        Frame::Ack { path: 0, chunks: 1 },
        Frame::Ack { path: 1, chunks: 0 },
        Frame::Credit { released: 1 },
        Frame::Grant(Grant::default()),
        Frame::GrantRequest,
    ] {
        let error = granted().sender.on_frame(frame).unwrap_err();
        assert_eq!(error.fault(), Fault::Remote, "{frame:?}");
    }
    for (slot, len, total) in [
        (1, 1, None),
        (u64::MAX, 1, None),
        (0, 1001, None),
        (0, 1, Some(1001)),
        (0, 2, Some(1)),
    ] {
        assert!(
            granted().receiver.on_chunk(0, slot, len, total).is_err(),
            "{slot} {len} {total:?}"
        );
    }
    let header = |number| EagerHeader {
        number,
        tag: 9,
        ..EagerHeader::default()
    };
    let mut flooded = granted().receiver;
    let refused = (0..).find(|&number| flooded.on_eager(header(number), &[]).is_err());
    assert_eq!(refused, Some(EAGER_MESSAGES as u64));
    assert!(flooded.on_eager(header(0), &[]).is_err());
}

/// Data that one migration has flushed must not wait for the next migration's flush.
#[test]
fn gpu_data_is_new_only_until_the_next_migration() {
    let receiver = &mut Pair::new(VERBS, 1).receiver;
    let buffer = Buffer {
        on_gpu: true,
        ..buffer(0, 1024)
    };
    let id = receiver.post(&[(0, buffer); 3]).unwrap().unwrap();
    while let Some(grant) = receiver.next_grant() {
        // A part of a message does not count, since a replay writes it again.
        receiver.on_chunk(0, grant.slot, 256, None).unwrap();
        assert!(!receiver.has_new_gpu_data(id));
        receiver.on_chunk(0, grant.slot, 256, Some(512)).unwrap();
        assert!(receiver.has_new_gpu_data(id));
        receiver.note_migration();
    }
    assert!(receiver.is_complete(id).unwrap() && !receiver.has_new_gpu_data(id));
}
