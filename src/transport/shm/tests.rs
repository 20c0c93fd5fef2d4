//! Both ends of a channel in one process, with a third mapping for a peer that writes anything.

use std::fs::File;
use std::os::fd::AsRawFd;

use proptest::prelude::*;

use super::*;
use crate::sys::socket::part;

struct Ends {
    sender: Channel,
    receiver: Channel,
    /// The sender's, and the receiver's.
    sockets: [Socket; 2],
    hostile: SharedMemory,
}

fn ends() -> Ends {
    let name = format!(
        "\0braid-test-{:?}",
        crate::sys::process::random::<8>().unwrap()
    );
    let listener = Socket::listen_locally(name.as_ref()).unwrap();
    let sockets = [
        Socket::connect_locally(&[name.into()]).unwrap(),
        listener.accept().unwrap(),
    ];
    let (sender, fd) = Channel::create(false).unwrap();
    sockets[0].send_descriptor(fd.as_raw_fd()).unwrap();
    let fd = sockets[1].receive_descriptor().unwrap().unwrap();
    Ends {
        sender,
        receiver: Channel::open(&fd, false, &sockets[1]).unwrap(),
        hostile: SharedMemory::map(&fd, Channel::bytes(false)).unwrap(),
        sockets,
    }
}

impl Ends {
    fn send(&self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: the part is the borrowed slice.
        unsafe {
            self.sender.send(
                &[part(bytes.as_ptr() as u64, bytes.len())],
                &self.sockets[0],
            )
        }
    }

    fn receive(&self, bytes: &mut [u8]) -> io::Result<Received> {
        // SAFETY: the part is the borrowed slice.
        unsafe {
            self.receiver.receive(
                &[part(bytes.as_mut_ptr() as u64, bytes.len())],
                &self.sockets[1],
            )
        }
    }

    fn scribble(&self, word: usize, value: u64) {
        // SAFETY: the word is in the header, which is all atomics.
        unsafe { AtomicU64::from_ptr(self.hostile.start().cast::<u64>().add(word)) }
            .store(value, Relaxed);
    }
}

/// Where the forward ring's two positions lie, in words.
const POSITIONS: [usize; 2] = [0, size_of::<Cursor>() / 8];

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn bytes_come_out_as_they_went_in(steps in prop::collection::vec((any::<bool>(), 1..300_000usize), 1..30)) {
        let (ends, mut counts) = (ends(), [0, 0]);
        let stream = |from: usize, len| (from..from + len).map(|at| (at % 251) as u8).collect::<Vec<_>>();
        for (sends, len) in steps {
            let unread = counts[0] - counts[1];
            if sends {
                prop_assert_eq!(ends.send(&stream(counts[0], len)).unwrap(), len.min(DATA_RING_BYTES - unread));
                counts[0] += len.min(DATA_RING_BYTES - unread);
            } else {
                let (mut bytes, count) = (vec![0; len], len.min(unread));
                let expected = if count == 0 { Received::Nothing } else { Received::Bytes(count) };
                prop_assert_eq!(ends.receive(&mut bytes).unwrap(), expected);
                prop_assert!(bytes[..count] == stream(counts[1], count));
                counts[1] += count;
            }
        }
    }

    /// A copy past the ring would fault, or show in the guard bytes.
    #[test]
    fn no_position_leads_outside_the_ring(
        lies in prop::collection::vec((0..2usize, prop_oneof![any::<u64>(), 0..4_000_000u64], 1..2_000_000usize), 1..20),
    ) {
        let ends = ends();
        for (whose, position, len) in lies {
            ends.scribble(POSITIONS[whose], position);
            let mut bytes = vec![7; len + 64];
            prop_assert!(ends.send(&bytes[..len]).unwrap_or(0) <= len);
            if let Ok(Received::Bytes(count)) = ends.receive(&mut bytes[..len]) {
                prop_assert!(count <= len);
            }
            prop_assert_eq!(&bytes[len..], &[7; 64]);
        }
    }
}

#[test]
fn an_impossible_position_is_an_error() {
    let ends = ends();
    ends.scribble(POSITIONS[0], DATA_RING_BYTES as u64 + 1);
    ends.scribble(POSITIONS[1], 1);
    assert_eq!(
        ends.receive(&mut [0]).unwrap_err().kind(),
        io::ErrorKind::InvalidData
    );
    assert_eq!(
        ends.send(&[0]).unwrap_err().kind(),
        io::ErrorKind::InvalidData
    );
}

#[test]
fn a_sleeper_is_woken_once_and_hears_of_the_end_after_the_last_bytes() {
    let ends = ends();
    assert!(ends.receiver.request_wakeup(false, false, &ends.sockets[1]));
    ends.send(&[1]).unwrap();
    ends.send(&[2]).unwrap();
    assert_eq!(
        ends.sockets[1].receive(&mut [0; 8]).unwrap(),
        Received::Bytes(1)
    );

    let Ends {
        receiver,
        sockets: [theirs, ours],
        ..
    } = ends;
    drop(theirs);
    let mut bytes = [0; 8];
    // SAFETY: the part is `bytes`.
    let mut receive = || unsafe { receiver.receive(&[part(bytes.as_mut_ptr() as u64, 8)], &ours) };
    assert_eq!(receive().unwrap(), Received::Bytes(2));
    assert!(!receiver.request_wakeup(false, false, &ours));
    assert_eq!(receive().unwrap(), Received::End);
}

#[test]
fn memory_that_could_shrink_is_refused() {
    let ends = ends();
    let file: File = tempfile::tempfile().unwrap();
    file.set_len(Channel::bytes(false) as u64).unwrap();
    assert!(Channel::open(&file.into(), false, &ends.sockets[1]).is_err());
    let (_, too_small) = Channel::create(true).unwrap();
    assert!(Channel::open(&too_small, false, &ends.sockets[1]).is_err());
}

#[test]
fn nothing_is_pulled_once_the_sender_has_taken_its_buffers_back() {
    let Ends {
        sender, receiver, ..
    } = ends();
    let (source, mut copy) = ([5u8; 100], [0u8; 100]);
    // SAFETY: the destination is `copy`, which has 100 bytes.
    let mut pull = || unsafe {
        receiver.source.as_ref().unwrap().read(
            source.as_ptr() as u64,
            copy.as_mut_ptr() as u64,
            100,
        )
    };
    assert!(sender.can_pull() && pull().is_ok());
    drop(sender);
    assert!(pull().is_err());
    assert_eq!(copy, source);
}
