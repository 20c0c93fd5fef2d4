//! The standard library, with loom behind whatever threads share. A source file that is compiled
//! against it needs no `cfg`.

pub use ::std::*;

mod atomic;
mod execution;
mod files;
mod plain;
mod runner;
mod threads;

/// What the models use, and the product does not.
pub mod model {
    pub use crate::execution::number as execution;
    pub use crate::files::share_files;
    pub use crate::plain::{Plain, watch};
    pub use crate::runner::check;
    pub use crate::threads::Doorbell;
}

pub mod sync {
    pub use ::std::sync::*;

    pub use crate::threads::OnceLock;

    pub mod atomic {
        pub use ::std::sync::atomic::Ordering;

        pub use crate::atomic::*;
    }
}

pub mod thread {
    pub use loom::thread::{JoinHandle, yield_now};

    pub use crate::threads::spawn;
}

pub mod time {
    pub use ::std::time::Duration;

    pub use crate::execution::Instant;
}

pub mod ptr {
    pub use ::std::ptr::*;

    pub use crate::plain::copy_nonoverlapping;
}

pub mod os {
    pub use ::std::os::fd;

    pub mod unix {
        pub mod fs {
            pub use ::std::os::unix::fs::MetadataExt;

            pub use crate::files::FileExt;
        }
    }
}
