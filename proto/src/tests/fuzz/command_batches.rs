//! Batches of one-sided records: an intact batch decodes to its records, and a damaged one causes
//! no panic.

use std::collections::VecDeque;

use crate::error::Error;
use crate::rma::*;
use crate::tests::random::{Random, for_each_seed};

fn record(random: &mut Random) -> Record {
    let (key, offset, number) = (random.bits(), random.bits(), random.bits());
    let (place, len) = (
        RemoteAddr { key, offset },
        random.within(0..=OOB_FRAGMENT_BYTES),
    );
    match random.below(7) {
        0 => Record::Command(Command::Write(place, number)),
        1 => Record::Command(Command::WriteInline(place, random.bytes(len / 8))),
        2 => Record::Command(Command::Add(place, number)),
        3 => Record::Command(Command::Oob {
            topic: number,
            fragment: random.bytes(len),
            is_last: random.one_in(2),
        }),
        4 => Record::Nak(number, Error::local("𝄞".repeat(len)).into()),
        5 => Record::Data(number),
        _ => Record::Ack(number),
    }
}

#[test]
fn every_record_fits_and_comes_back_in_order() {
    for_each_seed("PROTOCOL_FUZZ_CASES", 100, |mut random| {
        let sent: VecDeque<_> = (0..40).map(|_| record(&mut random)).collect();
        let (mut left, mut found) = (sent.clone(), VecDeque::new());
        while !left.is_empty() {
            let (mut batch, is_last) = ([0; BATCH_BYTES], random.one_in(2));
            let count = left.len();
            let len = pack(&mut left, is_last, &mut batch);
            assert!(left.len() < count, "a record is too large for a batch");
            assert_eq!(unpack(&batch[..len], &mut found).unwrap(), is_last);
        }
        assert_eq!(postcard::to_stdvec(&found), postcard::to_stdvec(&sent));
    });
}

#[test]
fn damage_is_an_error_or_other_records() {
    let mut errors = 0;
    let is_thorough = for_each_seed("PROTOCOL_FUZZ_CASES", 1000, |mut random| {
        let mut records = (0..4).map(|_| record(&mut random)).collect();
        let mut batch = [0; BATCH_BYTES];
        let len = pack(&mut records, false, &mut batch);
        batch[random.below(len.min(64))] = random.bits() as u8;
        errors += usize::from(unpack(&batch[..random.within(0..=len)], &mut records).is_err());
    });
    assert!(!is_thorough || errors > 500);
}
