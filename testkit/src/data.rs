//! Test data that a seed repeats.

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Returns bytes that differ with the seed and the offset. Each is odd and below 128, so that none
/// looks like zeroed, blanked or poisoned memory.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut random = Random(seed as u64);
    let mut words = vec![[0; 8]; len.div_ceil(8)];
    for word in &mut words {
        *word = (random.word() & 0x7F7F_7F7F_7F7F_7F7F | 0x0101_0101_0101_0101).to_le_bytes();
    }
    let mut bytes = words.into_flattened();
    bytes.truncate(len);
    bytes
}

/// Returns the offset of the first byte that differs.
#[track_caller]
pub fn mismatch(found: &[u8], expected: &[u8]) -> Option<usize> {
    assert_eq!(found.len(), expected.len());
    if found == expected {
        return None;
    }
    found.iter().zip(expected).position(|(a, b)| a != b)
}

/// Unlike `assert_eq!`, this does not print megabytes.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    if let Some(offset) = mismatch(found, expected) {
        panic!("the byte at {offset} of {} is wrong", found.len());
    }
}

/// SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn word(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let word = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let word = (word ^ (word >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        word ^ (word >> 31)
    }

    pub fn below(&mut self, bound: usize) -> usize {
        (self.word() % bound as u64) as usize
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }
}
