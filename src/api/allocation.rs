//! Allocations whose size comes from an argument. A failure is an error here, where `Vec` would
//! abort.

use super::{Error, ErrorKind, Result};

pub fn with_capacity<T>(count: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(count).map_err(|_| {
        let bytes = count.saturating_mul(size_of::<T>());
        let message = format!("cannot allocate {bytes} bytes; check the call's sizes and counts");
        Error::new(ErrorKind::System, message)
    })?;
    Ok(vector)
}

pub fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut vector = with_capacity(items.len())?;
    vector.extend(items);
    Ok(vector)
}

pub fn copy_of<T: Copy>(items: &[T]) -> Result<Vec<T>> {
    collect(items.iter().copied())
}

pub fn zeroes(len: usize) -> Result<Vec<u8>> {
    collect(std::iter::repeat_n(0, len))
}
