//! GPU memory that one process exports and another maps and copies from, device to device.

mod batch;
mod calls;
mod export;
mod local;
mod mapping;

pub(super) use batch::Batcher;
pub use batch::{MAX_TRANSFERS, Transfer};
pub use export::{Export, ExportInfo};
pub use local::LocalExport;
pub(super) use local::LocalExports;
pub use mapping::Mapping;
pub(super) use mapping::Mappings;
