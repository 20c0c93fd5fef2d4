//! What is posted, and how much of it at once.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use nccl_plugin_host::abi::REMOTE_ERROR;
use nccl_plugin_host::{Buffer, Comm, Request};
use testkit::mock::{Call, Host};
use testkit::rig::{
    Link, NO_PATH_TIMEOUT, RECEIVER, Rig, SENDER, WRITE, WRITE_WITH_IMMEDIATE, code, finish,
    infiniband, roce, with_each,
};
use testkit::{Case, Settings, allocations, case, cases, eventually, try_until};

use crate::groups::immediates;
use crate::peer::Peer;

const QPS: &str = "NCCL_IB_QPS_PER_CONNECTION";
const SPLIT: &str = "NCCL_IB_SPLIT_DATA_ON_QPS";
const ADAPTIVE: &str = "NCCL_IB_ADAPTIVE_ROUTING";
const THRESHOLD: &str = "NCCL_IB_AR_THRESHOLD";

/// The watchdog's period.
const TICK: Duration = Duration::from_millis(50);

/// What NCCL may have outstanding on a connection.
const RECEIVES: usize = 32;
const GROUP: usize = 8;
/// More than an immediate can tell as a plain length.
const LONG: u64 = 5 << 20;

pub fn cases() -> Vec<Case> {
    let mut all = cases![
        data_is_written_straight_from_the_callers_buffer,
        messages_rotate_over_queue_pairs,
        messages_are_split_over_queue_pairs,
        a_long_message_takes_one_of_the_queue_pairs,
        chunks_and_whole_messages_may_follow_each_other,
        ranks_may_disagree_on_queue_pairs,
        small_messages_and_grants_are_inline,
        inline_can_be_turned_off => assert_nothing_inline(&roce(), &[("NCCL_IB_USE_INLINE", "0")]),
        inline_keeps_to_a_small_limit,
        a_device_without_inline_works =>
            assert_nothing_inline(&with_each(roce(), |device| device.max_inline = 0), &[]),
        requests_are_chained,
        large_messages_wait_for_a_receiver_that_does_not_poll,
        a_sender_of_large_messages_never_finds_its_receiver_unready,
        a_long_message_is_one_write,
        a_long_message_under_adaptive_routing_ends_with_its_odd_bytes,
        no_write_exceeds_the_ports_limit,
        most_grants_are_unsignalled,
        a_refused_send_is_taken_once_its_tag_is_granted,
        a_refused_send_fails_once_the_receiver_has_closed,
        the_first_full_load_allocates_nothing,
        grants_that_were_used_are_not_asked_after,
    ];
    let loads: [(&str, Settings); 5] = [
        ("default", &[]),
        ("not_inline", &[("NCCL_IB_USE_INLINE", "0")]),
        ("always_adaptive", &[(THRESHOLD, "0")]),
        ("rotating", &[(QPS, "3")]),
        ("splitting", &[(QPS, "4"), (SPLIT, "1")]),
    ];
    for (name, settings) in loads {
        for group in [1, GROUP] {
            let name = format!("full_load_{name}_in_groups_of_{group}");
            all.push(case(name, move || full_load(settings, group)));
        }
    }
    type Routing = (&'static str, fn() -> Host, Settings<'static>, usize, bool);
    let routings: [Routing; 6] = [
        ("on_infiniband", infiniband, &[], 8193, true),
        ("not_up_to_the_threshold", infiniband, &[], 8192, false),
        ("not_on_roce", roce, &[], 1 << 16, false),
        ("turned_on", roce, &[(ADAPTIVE, "1")], 1 << 16, true),
        ("turned_off", infiniband, &[(ADAPTIVE, "0")], 1 << 16, false),
        ("threshold", infiniband, &[(THRESHOLD, "1000")], 1001, true),
    ];
    for (name, host, settings, size, apart) in routings {
        let run = move || assert_adaptive(&host(), settings, size, apart);
        all.push(case(format!("adaptive_routing_{name}"), run));
    }
    all
}

/// Moves `rounds` times the most that NCCL may post. The fabric is held, so that queues fill.
fn saturate(rig: &Rig, link: &Link, group: usize, rounds: usize) {
    const SLOT: usize = 80 << 10;
    let (sender, receiver) = (link.sender(), link.receiver());
    let count = RECEIVES * group;
    let (source, target) = (Buffer::new(count * SLOT), Buffer::new(count * SLOT));
    let from = sender.register(&source).unwrap();
    let to = receiver.register(&target).unwrap();
    let tag = |i: usize| (i % group) as i32;

    for round in 0..rounds {
        let size = |i: usize| [0, 8, 200, 9000, 64, SLOT][(i / (round + 1)) % 6];
        let range = |i: usize| i * SLOT..i * SLOT + size(i);
        let seed = |i: usize| (round * count + i) as u64;

        rig.fabric.hold(true);
        let post_receive = |first: usize| {
            let slot = |i: usize| to.slice(i * SLOT..(i + 1) * SLOT).tagged(tag(i));
            let slots: Vec<_> = (first..first + group).map(slot).collect();
            try_until("irecv", || receiver.irecv(&slots)).unwrap()
        };
        let receives: Vec<Request> = (0..count).step_by(group).map(post_receive).collect();

        // The fabric runs only while a send waits for its grant.
        let mut sends = Vec::new();
        for i in 0..count {
            source.fill_pattern(range(i), seed(i));
            let send = try_until("isend", || {
                let taken = sender.isend(from.slice(range(i)).tagged(tag(i)))?;
                rig.fabric.hold(taken.is_some());
                Ok(taken)
            });
            sends.push(send.unwrap());
        }
        rig.fabric.hold(false);

        for (i, mut send) in sends.into_iter().enumerate() {
            assert_eq!(finish(sender, &mut send).unwrap(), [size(i)]);
            source.fill(range(i), 0xEE);
        }
        for (mut receive, first) in receives.into_iter().zip((0..).step_by(group)) {
            let sizes: Vec<_> = (first..first + group).map(size).collect();
            assert_eq!(finish(receiver, &mut receive).unwrap(), sizes);
            for i in first..first + group {
                assert_eq!(target.pattern_mismatch(range(i), seed(i)), None);
            }
        }
    }
    link.deregister(from, to);
}

fn full_load(settings: Settings, group: usize) {
    let mut host = infiniband();
    host.trace = false;
    let rig = Rig::start(&host, &[settings, &[NO_PATH_TIMEOUT]].concat());
    // Enough to go round every ring several times.
    saturate(&rig, &rig.link(), group, 12 + 24 / group);
    let stalls = rig.fabric.calls("receiver_not_ready");
    assert!(stalls.is_empty(), "a write found no receive: {stalls:?}");
}

fn bytes_by_queue_pair(posts: &[Call]) -> Vec<u64> {
    let mut bytes = BTreeMap::new();
    for post in posts {
        *bytes.entry(post.number("id")).or_default() += post.number("length");
    }
    bytes.into_values().collect()
}

/// The work requests that carried the bytes of these messages.
fn data_posts(rig: &Rig, sizes: &[usize]) -> Vec<Call> {
    let source = rig.link().transfer(sizes);
    rig.posts_from(source.as_ptr(), source.len())
}

fn data_is_written_straight_from_the_callers_buffer() {
    let rig = Rig::start(&roce(), &[]);
    let posts = data_posts(&rig, &[1 << 20]);
    assert_eq!(bytes_by_queue_pair(&posts), [1 << 20]);
    assert_eq!(rig.queue_pairs(SENDER).len(), 1);
}

fn messages_rotate_over_queue_pairs() {
    let rig = Rig::start(&roce(), &[(QPS, "4")]);
    let posts = data_posts(&rig, &[1 << 20; 8]);
    assert_eq!(bytes_by_queue_pair(&posts), [2 << 20; 4]);
    assert!(posts.iter().all(|post| post.number("length") == 1 << 20));
}

fn messages_are_split_over_queue_pairs() {
    const SIZE: u64 = 1_000_003;
    let rig = Rig::start(&roce(), &[(QPS, "4"), (SPLIT, "1")]);
    let posts = data_posts(&rig, &[SIZE as usize]);
    let shares = bytes_by_queue_pair(&posts);
    assert_eq!((shares.len(), shares.iter().sum()), (4, SIZE));
    assert!(shares.iter().all(|share| share.abs_diff(SIZE / 4) < 1024));
    // An LL128 line must not be cut in two.
    assert!(posts.iter().all(|post| post.number("local") % 128 == 0));
}

fn a_long_message_takes_one_of_the_queue_pairs() {
    let rig = Rig::start(&roce(), &[(QPS, "2")]);
    let posts = data_posts(&rig, &[LONG as usize; 2]);
    assert_eq!(
        (posts.len(), bytes_by_queue_pair(&posts)),
        (2, vec![LONG; 2])
    );
}

/// A queue pair that carried a chunk does not see its message end. An immediate has only 8 bits of
/// slot, so the message that comes 256 later must not be taken for that end.
fn chunks_and_whole_messages_may_follow_each_other() {
    let mut host = with_longest_write(roce(), 4 << 20);
    host.trace = false;
    let (_rig, link) = Rig::linked(&host, &[(QPS, "2"), (SPLIT, "1")]);
    for chunked in [5 << 20, 7 << 20] {
        link.transfer(&[chunked]);
        link.transfer(&[1024; 255]);
        link.transfer(&[8; 256]);
    }
}

fn ranks_may_disagree_on_queue_pairs() {
    let rig = Rig::start(&infiniband(), &[(QPS, "4"), (SPLIT, "1")]);
    Peer::spawn(&rig, &infiniband(), &[(QPS, "2")]).exchange(&rig);
    assert!(!rig.posts(SENDER).is_empty());
}

fn inline_lengths(posts: &[Call]) -> Vec<u64> {
    let inline = posts.iter().filter(|post| post.flag("inline"));
    let lengths = inline.map(|post| post.number("length"));
    lengths.filter(|&length| length > 0).collect()
}

fn small_messages_and_grants_are_inline() {
    let rig = Rig::start(&roce(), &[]);
    assert_eq!(inline_lengths(&data_posts(&rig, &[8, 64, 4096])), [8, 64]);
    assert_eq!(inline_lengths(&rig.posts(RECEIVER)), [64; 3]);
}

fn assert_nothing_inline(host: &Host, settings: Settings) {
    let rig = Rig::start(host, settings);
    assert_eq!(data_posts(&rig, &[8, 64]).len(), 2);
    assert_eq!(inline_lengths(&rig.fabric.calls("post_send")), [0; 0]);
}

fn inline_keeps_to_a_small_limit() {
    let host = with_each(roce(), |device| device.max_inline = 96);
    let rig = Rig::start(&host, &[NO_PATH_TIMEOUT]);
    assert_eq!(inline_lengths(&data_posts(&rig, &[64, 97, 128])), [64]);
    saturate(&rig, &rig.link(), GROUP, 1);
}

fn with_longest_write(host: Host, bytes: u32) -> Host {
    with_each(host, |device| device.ports[0].max_message = bytes)
}

/// More chunks than the receiver has receives posted for.
fn large_messages_wait_for_a_receiver_that_does_not_poll() {
    let rig = Rig::start(&with_longest_write(infiniband(), 2 << 20), &[]);
    send_ahead_of_polling(&rig, 32 << 20);
}

/// An immediate for each message, and a receive for each immediate.
fn a_sender_of_large_messages_never_finds_its_receiver_unready() {
    let rig = Rig::start(&infiniband(), &[]);
    send_ahead_of_polling(&rig, 5 << 20);
    assert_eq!(immediates(&rig, SENDER), RECEIVES);
    assert!(rig.fabric.calls("receiver_not_ready").is_empty());
}

fn send_ahead_of_polling(rig: &Rig, size: usize) {
    let link = rig.link();
    let (sender, receiver) = (link.sender(), link.receiver());
    let (source, target) = (Buffer::new(size), Buffer::new(size));
    source.fill_pattern(0..size, 1);
    let from = sender.register(&source).unwrap();
    let to = receiver.register(&target).unwrap();
    let receive = |_| try_until("irecv", || receiver.irecv(&[to.all()])).unwrap();
    let send = |_| try_until("isend", || sender.isend(from.all())).unwrap();
    let mut receives: Vec<_> = (0..RECEIVES).map(receive).collect();
    let mut sends: Vec<_> = (0..RECEIVES).map(send).collect();

    let advance = |comm: &Comm, requests: &mut Vec<Request>| {
        if !requests.is_empty() && comm.test(&mut requests[0]).unwrap().is_some() {
            requests.remove(0);
        }
        requests.is_empty()
    };
    let stalled = || rig.fabric.has_called("receiver_not_ready");
    eventually("a stall", || advance(sender, &mut sends) || stalled());
    eventually("the rest", || {
        advance(sender, &mut sends) & advance(receiver, &mut receives)
    });
    assert_eq!(target.pattern_mismatch(0..size, 1), None);
    link.deregister(from, to);
}

fn shapes(rig: &Rig) -> Vec<(u64, u64)> {
    let shape = |post: &Call| (post.number("opcode"), post.number("length"));
    rig.posts(SENDER).iter().map(shape).collect()
}

fn a_long_message_is_one_write() {
    let rig = Rig::start(&roce(), &[]);
    rig.link().transfer(&[LONG as usize + 77]);
    assert_eq!(shapes(&rig), [(WRITE_WITH_IMMEDIATE, LONG + 77)]);
}

fn a_long_message_under_adaptive_routing_ends_with_its_odd_bytes() {
    let rig = Rig::start(&infiniband(), &[]);
    let odd = [0, 7, 511];
    rig.link().transfer(&odd.map(|odd| (LONG + odd) as usize));
    let expected = odd.map(|odd| [(WRITE, LONG), (WRITE_WITH_IMMEDIATE, odd)]);
    assert_eq!(shapes(&rig), expected.concat());
}

fn no_write_exceeds_the_ports_limit() {
    let rig = Rig::start(&with_longest_write(roce(), LONG as u32), &[]);
    rig.link().transfer(&[LONG as usize, LONG as usize + 1]);
    let lengths: Vec<_> = shapes(&rig).iter().map(|shape| shape.1).collect();
    assert_eq!(lengths, [LONG, 2 << 20, 2 << 20, (1 << 20) + 1]);
}

fn requests_are_chained() {
    let rig = Rig::start(&infiniband(), &[]);
    rig.link().transfer(&[1 << 16]);
    let [data, immediate] = &rig.posts(SENDER)[..] else {
        panic!("posted {:#?}", rig.posts(SENDER));
    };
    assert_eq!(
        (data.number("chained"), immediate.number("chained")),
        (0, 1)
    );
    assert!(!data.flag("signalled") && immediate.flag("signalled"));
}

fn most_grants_are_unsignalled() {
    let rig = Rig::start(&roce(), &[]);
    let (link, start) = (rig.link(), Instant::now());
    link.transfer(&[8; 1000]);
    // A run of 8 is signalled at first, and after each of the watchdog's looks.
    let most = 100 + 8 * start.elapsed().div_duration_f64(TICK) as usize;
    let grants = rig.posts(RECEIVER);
    let signalled = grants.iter().filter(|post| post.flag("signalled")).count();
    assert_eq!(grants.len(), 1000);
    assert!((1..=most).contains(&signalled), "{signalled} signalled");
}

/// An empty write to learn of their fate would cost two packets.
fn grants_that_were_used_are_not_asked_after() {
    let (rig, link) = Rig::linked(&roce(), &[]);
    for count in [1, 12] {
        link.transfer(&vec![8; count]);
        thread::sleep(4 * TICK);
    }
    let mut posts = rig.fabric.calls("post_send");
    posts.retain(|post| !post.flag("probe"));
    assert_eq!(posts.len(), 2 * 13, "{posts:#?}");
}

fn a_refused_send_is_taken_once_its_tag_is_granted() {
    let rig = Rig::start(&roce(), &[]);
    let (link, buffer) = (rig.link(), Buffer::new(8));
    let (sender, receiver) = (link.sender(), link.receiver());
    let from = sender.register(&buffer).unwrap();
    let to = receiver.register(&Buffer::new(8)).unwrap();
    let send = |tag| sender.isend(from.all().tagged(tag));
    let mut receives = Vec::new();
    for tag in [1, 2] {
        receives.push(try_until("irecv", || receiver.irecv(&[to.all().tagged(tag)])).unwrap());
        let start = Instant::now();
        while start.elapsed() < TICK {
            assert!(send(3).unwrap().is_none());
            assert_eq!(receiver.test(&mut receives[0]), Ok(None));
        }
    }
    // The refusals have taken both grants from the ring.
    for tag in [2, 1] {
        assert!(send(3).unwrap().is_none());
        finish(sender, &mut try_until("isend", || send(tag)).unwrap()).unwrap();
        assert_eq!(finish(receiver, &mut receives.pop().unwrap()).unwrap(), [8]);
    }
    link.deregister(from, to);
}

fn a_refused_send_fails_once_the_receiver_has_closed() {
    let rig = Rig::start(&roce(), &[]);
    let (sender, receiver) = rig.net().connect_to_self(0, 1).unwrap();
    let from = sender.register(&Buffer::new(8)).unwrap();
    for _ in 0..10 {
        assert!(sender.isend(from.all()).unwrap().is_none());
    }
    receiver.close().unwrap();
    assert_eq!(
        code(try_until("isend", || sender.isend(from.all()))),
        REMOTE_ERROR
    );
    sender.dereg_mr(from).unwrap();
    sender.close().unwrap();
}

fn the_first_full_load_allocates_nothing() {
    let mut host = roce();
    host.trace = false;
    let rig = Rig::start(&host, &[]);
    let seen = allocations::during(|| rig.net().listen(0).unwrap().0.close().unwrap());
    assert!(seen > 0, "the plugin's allocations are not being counted");
    let link = rig.link();
    let (sender, receiver) = (link.sender(), link.receiver());
    let from = sender.register(&Buffer::new(8)).unwrap();
    let to = receiver.register(&Buffer::new(8)).unwrap();
    let group: [_; GROUP] = std::array::from_fn(|tag| to.all().tagged(tag as i32));
    let mut receives = Vec::with_capacity(RECEIVES);
    let mut sends = Vec::with_capacity(RECEIVES * GROUP);
    let count = allocations::during(|| {
        let receive = |_| try_until("irecv", || receiver.irecv(&group)).unwrap();
        receives.extend((0..RECEIVES).map(receive));
        // Tag by tag, so that nearly every grant has to be kept.
        let message = |i: usize| from.all().tagged((i / RECEIVES) as i32);
        let send = |i| try_until("isend", || sender.isend(message(i))).unwrap();
        sends.extend((0..RECEIVES * GROUP).map(send));
        for (comm, requests) in [(&**sender, &mut sends), (receiver, &mut receives)] {
            for request in requests {
                try_until("a request", || comm.test(request)).unwrap();
            }
        }
    });
    assert_eq!(count, 0);
    link.deregister(from, to);
}

/// Packets of a plain write may take any route; those of one with an immediate may not.
fn assert_adaptive(host: &Host, settings: Settings, size: usize, apart: bool) {
    let rig = Rig::start(host, settings);
    rig.link().transfer(&[size]);
    let found = shapes(&rig);
    match apart {
        true => assert_eq!(found, [(WRITE, size as u64), (WRITE_WITH_IMMEDIATE, 0)]),
        false => assert_eq!(found, [(WRITE_WITH_IMMEDIATE, size as u64)]),
    }
}
