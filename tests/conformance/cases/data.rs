//! Single messages and streams of them.

use nccl_plugin_host::{Request, Slice, abi};
use testkit::{A_WHILE, KIB, MIB, until, within};

use crate::case::Case;
use crate::endpoint::{BLANK, Receiver, Sender, expect_blank, slot};
use crate::gpu::Setting;
use crate::rank::Rank;
use crate::target::Target;

/// How many requests NCCL keeps in flight on a connection.
const STEPS: usize = 8;

pub fn cases() -> Vec<Case> {
    vec![
        Case::pair(every_size_arrives_and_nothing_else_is_written).every_version(),
        Case::pair(a_full_pipeline_keeps_its_order).every_version_in_guest_too(),
        Case::pair(zero_bytes_consume_a_receive).every_version(),
        Case::pair(zero_bytes_need_no_memory)
            .every_version()
            .not_on(Target::is_nccl_ib, "NCCL's IB transport reads the mhandle"),
        Case::pair(one_gibibyte_arrives)
            .only_on(|target| target.gpu().is_none_or(|gpu| gpu == Setting::Vmm))
            .not_on(Target::is_emulated, "too slow and too large for the guest"),
        Case::pair(testing_the_newest_request_advances_the_older).not_on(
            Target::is_nccl_socket,
            "without groups no comm is shared, so NCCL tests in order",
        ),
        Case::pair(sending_ahead_is_bounded_and_loses_nothing),
        Case::pair(a_flush_completes)
            .every_version_in_guest_too()
            .not_on_nccl("NCCL's transports flush only where they take GPU memory"),
    ]
}

fn every_size_arrives_and_nothing_else_is_written(rank: &Rank) {
    const MARGIN: usize = 300;
    let powers = (0..=rank.scaled(22, 17)).map(|power| 1usize << power);
    let mut sizes: Vec<_> = powers.flat_map(|size| [size - 1, size, size + 1]).collect();
    sizes.extend([614_400, rank.scaled(9 * MIB, 2 * MIB) + 77]);
    // Buffers start anywhere, and a receive is as large as its message or larger.
    let messages = || sizes.iter().copied().enumerate();
    rank.link(
        sizes.last().unwrap() + 2 * MARGIN,
        |sender| {
            for (index, len) in messages() {
                let range = index % 7..index % 7 + len;
                let request = sender.post(sender.message(range.clone(), index));
                assert_eq!(sender.wait(request), [len]);
                sender.buffer.fill(range, 0);
            }
        },
        |receiver| {
            let buffer = &receiver.buffer;
            buffer.fill(0..buffer.len(), BLANK);
            for (index, len) in messages() {
                let (start, end) = (index, index + len);
                let limit = [end, buffer.len()][index % 2];
                let request = receiver.post(&[receiver.region.slice(start..limit)]);
                assert_eq!(receiver.wait(request), [len]);
                receiver.expect(start..end, index);
                buffer.fill(start..end, BLANK);
                expect_blank(buffer, 0..start);
                expect_blank(buffer, end..end + MARGIN);
            }
            expect_blank(buffer, 0..buffer.len());
        },
    );
}

fn a_full_pipeline_keeps_its_order(rank: &Rank) {
    let stream = Stream {
        count: rank.scaled(400, 40),
        largest: rank.scaled(MIB, 128 * KIB),
    };
    stream.carry(rank);
}

fn zero_bytes_consume_a_receive(rank: &Rank) {
    let sizes = [0, 0, 5, 0, KIB, 0];
    rank.link(
        KIB,
        |sender| sizes.iter().for_each(|&len| sender.send(len, len)),
        |receiver| {
            for len in sizes {
                receiver.buffer.fill(0..KIB, BLANK);
                receiver.receive(len, len);
                expect_blank(&receiver.buffer, len..KIB);
            }
        },
    );
}

fn zero_bytes_need_no_memory(rank: &Rank) {
    // SAFETY: neither pointer of a zero-byte message may be followed.
    let wild = unsafe { Slice::from_raw(8 as *mut u8, 0, 8 as *mut _) };
    rank.link(
        KIB,
        |sender| {
            for nothing in [Slice::empty(), wild, Slice::empty()] {
                assert_eq!(sender.wait(sender.post(nothing)), [0]);
            }
            sender.send(KIB, 1);
        },
        |receiver| {
            for nothing in [wild, Slice::empty(), receiver.region.all()] {
                assert_eq!(receiver.wait(receiver.post(&[nothing])), [0]);
            }
            receiver.receive(KIB, 1);
        },
    );
}

fn one_gibibyte_arrives(rank: &Rank) {
    let len = abi::MAX_MESSAGE_BYTES;
    rank.link(len, |to| to.send(len, 1), |from| from.receive(len, 1));
}

fn testing_the_newest_request_advances_the_older(rank: &Rank) {
    let size = rank.scaled(2 * MIB, 128 * KIB);
    let range = |index| slot(index, size, size >> (index % 3 * 6));
    rank.link(
        STEPS * size,
        |sender| {
            let post = |index| sender.post(sender.message(range(index), index));
            let requests: Vec<_> = (0..STEPS).map(post).collect();
            for (index, request) in requests.into_iter().enumerate().rev() {
                assert_eq!(sender.wait(request), [range(index).len()]);
            }
        },
        |receiver| {
            let post = |index| receiver.post(&[receiver.region.slice(slot(index, size, size))]);
            let requests: Vec<_> = (0..STEPS).map(post).collect();
            for (index, request) in requests.into_iter().enumerate().rev() {
                assert_eq!(receiver.wait(request), [range(index).len()]);
                receiver.expect(range(index), index);
            }
        },
    );
}

fn sending_ahead_is_bounded_and_loses_nothing(rank: &Rank) {
    const LEN: usize = 32 * KIB;
    rank.link(
        LEN,
        |sender| {
            let (done, pending) = send_ahead(sender, LEN);
            rank.tell(done + 1);
            let last = pending.unwrap_or_else(|| sender.post(sender.region.all()));
            assert_eq!(sender.wait(last), [LEN]);
        },
        |receiver| (0..rank.hear()).for_each(|index| receiver.receive(LEN, index)),
    );
}

fn a_flush_completes(rank: &Rank) {
    rank.link(
        KIB,
        |sender| (0..40).for_each(|index| sender.send(KIB, index)),
        |receiver| {
            let (full, empty) = (receiver.region.all(), receiver.region.slice(0..0));
            let groups: [&[_]; 4] = [&[full], &[empty, full], &[full, empty], &[empty]];
            for index in 0..40 {
                receiver.receive(KIB, index);
                if let Some(flush) = receiver.comm.iflush(groups[index % 4]).unwrap() {
                    receiver.wait(flush);
                }
                receiver.expect(0..KIB, index);
            }
        },
    );
}

/// Sends messages 0, 1, ... to a receiver that posts nothing, until they stop completing.
/// Gives how many did, and the request of the next if that was taken.
pub fn send_ahead(sender: &Sender, len: usize) -> (usize, Option<Request>) {
    for index in 0..256 * MIB / len {
        let message = sender.message(0..len, index);
        let Some(mut request) = within(A_WHILE, || sender.comm.isend(message).unwrap()) else {
            return (index, None);
        };
        if within(A_WHILE, || sender.comm.test(&mut request).unwrap()).is_none() {
            return (index, Some(request));
        }
    }
    panic!("256 MiB were taken with no receive posted");
}

/// Messages of mixed sizes through a ring of slots, driven as NCCL's progress thread does:
/// it posts what it can, then tests the oldest request only.
pub struct Stream {
    pub count: usize,
    pub largest: usize,
}

impl Stream {
    pub fn bytes(&self) -> usize {
        STEPS * self.largest
    }

    /// Sends or receives the stream on a link of its own.
    pub fn carry(&self, rank: &Rank) {
        rank.link(self.bytes(), |to| self.send(to), |from| self.receive(from));
    }

    pub fn send(&self, sender: &Sender) {
        let range = |index| slot(index % STEPS, self.largest, self.len(index));
        let mut filled = None;
        self.drive(
            |index| {
                if filled.replace(index) != Some(index) {
                    sender.message(range(index), index);
                }
                let message = sender.region.slice(range(index));
                sender.comm.isend(message).unwrap()
            },
            |index, request| {
                let sizes = sender.comm.test(request).unwrap();
                sizes.map(|sizes| assert_eq!(*sizes, [self.len(index)]))
            },
        );
    }

    pub fn receive(&self, receiver: &Receiver) {
        let range = |index, len| slot(index % STEPS, self.largest, len);
        self.drive(
            |index| {
                let target = receiver.region.slice(range(index, self.largest));
                receiver.comm.irecv(&[target]).unwrap()
            },
            |index, request| {
                let sizes = receiver.comm.test(request).unwrap()?;
                assert_eq!(*sizes, [self.len(index)]);
                receiver.expect(range(index, sizes[0]), index);
                Some(())
            },
        );
    }

    fn len(&self, index: usize) -> usize {
        let scrambled = (index as u32).wrapping_mul(0x9E37_79B9) as usize;
        (self.largest - scrambled % 3) >> [0, 0, 1, 3, 4, 5, 8, 13, 31][(scrambled >> 16) % 9]
    }

    fn drive(
        &self,
        mut post: impl FnMut(usize) -> Option<Request>,
        mut test: impl FnMut(usize, &mut Request) -> Option<()>,
    ) {
        let mut ring = [const { None }; STEPS];
        let mut posted = 0;
        for oldest in 0..self.count {
            until("the oldest request", || {
                while posted < self.count.min(oldest + STEPS) {
                    let Some(request) = post(posted) else { break };
                    ring[posted % STEPS] = Some(request);
                    posted += 1;
                }
                test(oldest, ring[oldest % STEPS].as_mut()?)
            });
            ring[oldest % STEPS] = None;
        }
    }
}
