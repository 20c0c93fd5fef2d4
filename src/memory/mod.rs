//! The host's memory: registering it, and copying into it.

mod cache;
mod copy;
mod offer;
mod pin;
mod region;
mod registrar;
#[cfg(test)]
mod tests;

pub use cache::Cache;
pub use copy::{FILL_ALL_BYTES, copy_in, copy_out, fetch, fill, fill_all};
pub use offer::Offer;
pub use region::Region;
pub use registrar::{Access, Reach, Registrar, Terms};
