//! A link between ranks, its buffers, and checked messages between those.

use std::rc::Rc;
use std::sync::atomic::{AtomicUsize, Ordering};

use testkit::memory::Kind;
use testkit::rank::{Buffer, Content, End, Rank};
use testkit::{ByteCounts, MIB};

pub const ROOM: usize = 4 * MIB;
/// How much is checked to be untouched after a message, and offered to it.
const GUARD: usize = 256;

pub struct Link {
    pub sender: End,
    pub receiver: End,
}

/// Its length, and its offsets in the two buffers.
#[derive(Clone, Copy, Debug, Default)]
pub struct Message {
    pub len: usize,
    pub from: usize,
    pub to: usize,
    pub polled: bool,
}

impl Link {
    pub fn new(sender: &Rc<Rank>, receiver: &Rc<Rank>) -> Self {
        let [sender, receiver] = sender.link_to(receiver);
        Self { sender, receiver }
    }

    /// A source and a target of [`ROOM`] bytes, on these GPUs.
    pub fn buffers_on(&self, kinds: [Kind; 2], devices: [i32; 2]) -> [Buffer; 2] {
        let target = self.receiver.buffer(kinds[1], devices[1], ROOM);
        [self.sender.buffer(kinds[0], devices[0], ROOM), target]
    }

    pub fn buffers(&self, kinds: [Kind; 2]) -> [Buffer; 2] {
        self.buffers_on(kinds, [0, 0])
    }

    /// Closes both ends, and returns the sender's count and the receiver's. They can differ on a
    /// message that arrived as the link migrated.
    pub fn close_after_migration(self) -> [ByteCounts; 2] {
        [
            self.sender.close_and_count("to"),
            self.receiver.close_and_count("from"),
        ]
    }

    /// Closes both ends, and returns the count on which their logs agree.
    #[track_caller]
    pub fn close(self) -> ByteCounts {
        let [sent, received] = self.close_after_migration();
        assert_eq!(sent, received, "the sender's count, and the receiver's");
        sent
    }
}

impl Message {
    pub fn of(len: usize) -> Self {
        Self {
            len,
            ..Self::default()
        }
    }

    /// Checks that it arrives and that nothing beside it is written. Returns its length.
    #[track_caller]
    pub fn carry(self, source: &Buffer, target: &Buffer) -> usize {
        let Self { len, from, to, .. } = self;
        let (pattern, end) = (fresh_pattern(), to + len);
        source.write(from..from + len, pattern);
        target.write(0..end + GUARD, Content::Zeros);
        let receive = target.post(to..end + GUARD, self.polled);
        let send = source.post(from..from + len, false);
        assert_eq!([receive.wait(), send.wait()], [Ok(len); 2], "{self:?}");
        target.assert_holds(0..to, Content::Zeros);
        target.assert_holds(to..end, pattern);
        target.assert_holds(end..end + GUARD, Content::Zeros);
        len
    }
}

/// Odd sizes at odd places, plain and polled. Returns their sum.
#[track_caller]
pub fn carry_assorted(source: &Buffer, target: &Buffer) -> usize {
    let shapes = [
        (1, 0, 0),
        (0, 0, 0),
        (8, 8, 128),
        (127, 1, 3),
        (4099, 3, 8),
        (16_385, 16, 16),
        (70_001, 5, 0),
        (2 * MIB + 136, 128, 256),
    ];
    let mut sum = 0;
    for (len, from, to) in shapes {
        for polled in [false, true] {
            let message = Message {
                len,
                from,
                to,
                polled,
            };
            sum += message.carry(source, target);
        }
    }
    sum
}

pub fn fresh_pattern() -> Content {
    static SEED: AtomicUsize = AtomicUsize::new(0);
    Content::Pattern(SEED.fetch_add(1, Ordering::Relaxed))
}

pub fn over(transport: &str, bytes: usize) -> ByteCounts {
    ByteCounts::from([(transport.to_owned(), bytes)])
}
