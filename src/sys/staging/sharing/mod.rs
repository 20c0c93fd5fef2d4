//! GPU memory that one process exports and another maps and copies from, device to device.

mod batch;
mod calls;
mod export;
mod mapping;

pub(super) use batch::Batcher;
pub use batch::{MAX_TRANSFERS, Transfer};
pub(super) use export::LocalExports;
pub use export::{Export, ExportInfo, LocalExport};
pub use mapping::Mapping;
pub(super) use mapping::Mappings;
