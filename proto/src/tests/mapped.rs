//! The choice of path on a link whose receiver maps the sender's GPU memory.

use super::pair::{Pair, TCP};
use crate::frame::Frame;
use crate::*;

const MAPPING: Striping = Striping { maps: true, ..TCP };
const ADDRESS: u64 = 1 << 40;

/// Returns what the paths are given for one send from a GPU.
fn transmits(
    striping: Striping,
    paths: usize,
    export: ExportId,
    to_gpu: bool,
    len: u32,
) -> Vec<(PathId, Transmit)> {
    let mut sender = Pair::new(striping, paths).sender;
    let target = Target {
        staged: to_gpu,
        ..Target::default()
    };
    let grant = Grant {
        capacity: len,
        target,
        ..Grant::default()
    };
    sender.on_grant(grant).unwrap();
    let buffer = Buffer {
        address: ADDRESS,
        len,
        on_gpu: true,
        export,
        ..Buffer::default()
    };
    assert!(sender.send(0, buffer).unwrap().is_some());
    std::iter::from_fn(|| sender.poll_transmit()).collect()
}

#[test]
fn a_mapped_message_takes_its_own_path_as_addresses_with_no_window() {
    let transmits = transmits(MAPPING, 4, 7, true, 9 << 20);
    let mut next = 0;
    for (path, transmit) in &transmits {
        let Frame::Mapped(chunk, 7, address) = transmit.header else {
            panic!("{transmit:?}");
        };
        assert_eq!((*path, transmit.source.len), (1, 0));
        assert_eq!((chunk.offset, address), (next, ADDRESS + u64::from(next)));
        assert_eq!(
            Frame::decode(transmit.header.encode()).unwrap(),
            transmit.header
        );
        next += chunk.len;
    }
    assert_eq!((transmits.len(), next), (3, 9 << 20));
}

#[test]
fn all_else_is_staged_and_keeps_off_that_path() {
    for (striping, export, to_gpu, paths) in [
        (MAPPING, 0, true, [2, 3]),
        (MAPPING, 7, false, [2, 3]),
        (TCP, 7, true, [1, 2]),
    ] {
        let transmits = transmits(striping, 4, export, to_gpu, 64 << 10);
        let is_staged = |transmit: &Transmit| matches!(transmit.header, Frame::Chunk(_));
        assert!(transmits.iter().all(|(_, transmit)| is_staged(transmit)));
        assert_eq!(Vec::from_iter(transmits.iter().map(|it| it.0)), paths);
    }
}

#[test]
fn a_message_waits_until_its_path_has_joined() {
    assert!(transmits(MAPPING, 1, 7, true, 100).is_empty());
    assert!(transmits(MAPPING, 2, 0, true, 100).is_empty());
}
