//! A queue whose items keep their numbers, so that finding one takes only a mask.

/// It doubles when it is full, within room that it has reserved and not touched. It never shrinks.
pub struct Numbered<T> {
    /// A power of two of them.
    places: Vec<T>,
    first: u64,
    end: u64,
}

impl<T: Copy + Default> Numbered<T> {
    /// It starts with places for `usual` items, and allocates no more for up to `most`.
    pub fn new(usual: usize, most: usize) -> Self {
        let mut places = Vec::with_capacity(most.next_power_of_two());
        places.resize(usual.next_power_of_two(), T::default());
        Self {
            places,
            first: 0,
            end: 0,
        }
    }

    /// The number of the oldest item. With none, that of the next.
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
        if self.len() == self.places.len() {
            self.grow();
        }
        let number = self.end;
        self.end += 1;
        let place = &mut self[number];
        *place = item;
        place
    }

    #[inline(always)]
    pub fn get_mut(&mut self, number: u64) -> Option<&mut T> {
        (self.first..self.end)
            .contains(&number)
            .then(|| &mut self[number])
    }

    /// Takes out the oldest item, which must exist, and the run of those behind it that are over.
    #[inline(always)]
    pub fn pop_run(&mut self, is_over: impl Fn(&T) -> bool) {
        self.first += 1;
        while self.first < self.end && is_over(&self[self.first]) {
            self.first += 1;
        }
    }

    /// The items from that number on, with their numbers.
    pub fn from(&self, number: u64) -> impl Iterator<Item = (u64, &T)> {
        (number.max(self.first)..self.end).map(|number| (number, &self[number]))
    }

    #[cold]
    #[inline(never)]
    fn grow(&mut self) {
        // Each item is then in both halves, and so wherever its number leads.
        self.places.extend_from_within(..);
    }
}

impl<T> std::ops::Index<u64> for Numbered<T> {
    type Output = T;

    #[inline(always)]
    fn index(&self, number: u64) -> &T {
        &self.places[number as usize & self.places.len().wrapping_sub(1)]
    }
}

impl<T> std::ops::IndexMut<u64> for Numbered<T> {
    #[inline(always)]
    fn index_mut(&mut self, number: u64) -> &mut T {
        let mask = self.places.len().wrapping_sub(1);
        &mut self.places[number as usize & mask]
    }
}
