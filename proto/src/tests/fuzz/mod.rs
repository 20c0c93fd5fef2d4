//! Fuzzes the protocol with what a broken peer might send: random bytes, and damaged valid
//! messages.

mod command_batches;
mod infos;
mod parsers;
mod receiver;
mod sender;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::random::{Random, for_each_seed};

const CASES: u64 = 10_000;
const EDGES: [u64; 12] = [
    0,
    1,
    255,
    256,
    1 << 16,
    (1 << 16) + 1,
    1 << 20,
    1 << 31,
    u32::MAX as u64,
    1 << 32,
    u64::MAX - 1,
    u64::MAX,
];

/// Counts accepted and refused inputs, since a fuzzer that yields only one kind tests little.
#[derive(Debug, Default)]
struct Verdicts {
    taken: u64,
    refused: u64,
}

impl Verdicts {
    fn count<T, E>(&mut self, outcome: Result<T, E>) -> Option<T> {
        self.taken += u64::from(outcome.is_ok());
        self.refused += u64::from(outcome.is_err());
        outcome.ok()
    }
}

fn fuzz(mut case: impl FnMut(&mut Random, &mut Verdicts)) {
    let mut verdicts = Verdicts::default();
    let seeded = |mut random| case(&mut random, &mut verdicts);
    let is_full_run = for_each_seed("PROTOCOL_FUZZ_CASES", CASES, seeded);
    println!("{verdicts:?}");
    let fewest = verdicts.taken.min(verdicts.refused);
    assert!(!is_full_run || fewest > CASES / 20, "{verdicts:?}");
}

/// Usually returns `number`, which a correct peer would send, and sometimes a wrong value.
fn about(number: u64, random: &mut Random) -> u64 {
    match random.below(40) {
        0 => random.pick(&EDGES),
        1 => number.wrapping_add(random.pick(&[1, 2, 256])),
        2 => number.wrapping_sub(random.pick(&[1, 2, 256])),
        3 => random.bits() >> random.below(64),
        _ => number,
    }
}

fn mutate(bytes: &mut Vec<u8>, random: &mut Random) {
    for _ in 0..random.pick(&[1, 1, 1, 2, 6]) {
        let at = random.below(bytes.len());
        let end = bytes.len().min(at + 1);
        let (range, new) = match random.below(12) {
            0..4 => {
                let flipped = bytes[at..end]
                    .iter()
                    .map(|byte| byte ^ 1 << random.below(8));
                (at..end, flipped.collect())
            }
            4 | 5 => (at..end, vec![random.pick(&[0, 1, 2, 0x7f, 0x80, 0xff])]),
            // These two insert an edge value as a postcard varint, and as a fixed-width header
            // field.
            6 | 7 => (at..end, postcard::to_stdvec(&random.pick(&EDGES)).unwrap()),
            8 => {
                let (at, number) = (at & !3, random.pick(&EDGES).to_le_bytes());
                let len = random.pick(&[4, 8]).min(bytes.len() - at);
                (at..at + len, number[..len].to_vec())
            }
            9 => (at..random.within(at..=bytes.len()), Vec::new()),
            10 => (at..at, bytes[at..random.within(at..=bytes.len())].to_vec()),
            _ => {
                let len = random.below(64);
                (random.pick(&[0, at])..bytes.len(), random.bytes(len))
            }
        };
        bytes.splice(range, new);
    }
}

/// Encodes and decodes the value, and sometimes damages it in between.
fn over_the_wire<T: Serialize + DeserializeOwned>(value: T, random: &mut Random) -> T {
    let mut bytes = postcard::to_stdvec(&value).unwrap();
    if random.one_in(4) {
        mutate(&mut bytes, random);
    }
    postcard::from_bytes(&bytes).unwrap_or(value)
}
