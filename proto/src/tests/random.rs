//! Seeded choices, and the loop over seeds that names the one that fails.

use std::env;
use std::ops::RangeInclusive;
use std::panic::{self, AssertUnwindSafe};

const SEED_VARIABLE: &str = "PROTOCOL_SEED";

/// SplitMix64, so that a seed means the same with every release of every crate.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ mixed >> 31
    }

    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    pub fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        range.start() + self.below(range.end() - range.start() + 1)
    }

    /// A number from 0 up to 1.
    pub fn fraction(&mut self) -> f64 {
        self.bits() as f64 / u64::MAX as f64
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    pub fn bytes(&mut self, len: usize) -> Vec<u8> {
        (0..len).map(|_| self.bits() as u8).collect()
    }
}

/// Runs as many seeds as the variable says, or else `count`, or only the one to replay. Returns
/// whether they were at least `count`, and so can be held to have reached the rare cases.
pub fn for_each_seed(variable: &str, count: u64, mut case: impl FnMut(Random)) -> bool {
    let seeds = match number_in(SEED_VARIABLE) {
        Some(seed) => seed..=seed,
        None => 1..=number_in(variable).unwrap_or(count),
    };
    let fails =
        |&seed: &u64| panic::catch_unwind(AssertUnwindSafe(|| case(Random::new(seed)))).is_err();
    if let Some(seed) = seeds.clone().find(fails) {
        panic!("set {SEED_VARIABLE}={seed} to replay the failure");
    }
    seeds.count() as u64 >= count
}

/// Whether one seed is being replayed, so that a test may print its steps.
pub fn is_replaying() -> bool {
    number_in(SEED_VARIABLE).is_some()
}

fn number_in(variable: &str) -> Option<u64> {
    let number = env::var(variable).ok()?.parse();
    Some(number.unwrap_or_else(|_| panic!("{variable} is not a number")))
}
