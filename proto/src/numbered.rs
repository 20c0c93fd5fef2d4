//! A ring whose items are indexed by their sequence numbers, so that a lookup takes only a mask.

/// The ring doubles when it is full, within capacity that is reserved but not touched. It never
/// shrinks.
pub struct Numbered<T> {
    /// The length is a power of two.
    ring: Vec<T>,
    first: u64,
    end: u64,
}

impl<T: Copy + Default> Numbered<T> {
    /// Starts with room for `initial` items, and reserves enough to hold `max` without allocating.
    pub fn new(initial: usize, max: usize) -> Self {
        let mut ring = Vec::with_capacity(max.next_power_of_two());
        ring.resize(initial.next_power_of_two(), T::default());
        Self {
            ring,
            first: 0,
            end: 0,
        }
    }

    /// The number of the oldest item, or of the next one if the ring is empty.
    pub fn first(&self) -> u64 {
        self.first
    }

    /// The number of the next item.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn len(&self) -> usize {
        (self.end - self.first) as usize
    }

    #[inline(always)]
    pub fn push(&mut self, item: T) -> &T {
        if self.len() == self.ring.len() {
            self.grow();
        }
        let number = self.end;
        self.end += 1;
        let entry = &mut self[number];
        *entry = item;
        entry
    }

    #[inline(always)]
    pub fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        (self.first..self.end)
            .contains(&number)
            .then(|| &mut self[number])
    }

    /// Removes the oldest item, which must exist, and then further items while `is_done` holds.
    #[inline(always)]
    pub fn pop_run(&mut self, is_done: impl Fn(&T) -> bool) {
        self.first += 1;
        while self.first < self.end && is_done(&self[self.first]) {
            self.first += 1;
        }
    }

    /// The items from `number` on, with their numbers.
    pub fn from(&self, number: u64) -> impl Iterator<Item = (u64, &T)> {
        (number.max(self.first)..self.end).map(|number| (number, &self[number]))
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        // Each item is then in both halves, so the wider mask finds it in either.
        self.ring.extend_from_within(..);
    }
}

impl<T> std::ops::Index<u64> for Numbered<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, number: u64) -> &T {
        &self.ring[number as usize & self.ring.len().wrapping_sub(1)]
    }
}

impl<T> std::ops::IndexMut<u64> for Numbered<T> {
    #[inline(always)]
    fn index_mut(&mut self, number: u64) -> &mut T {
        let mask = self.ring.len().wrapping_sub(1);
        &mut self.ring[number as usize & mask]
    }
}
