//! Stand-ins for what the copier imports.

pub mod protocol {
    pub const PATH_CHUNKS: usize = 2;
    pub type PathId = u8;

    pub struct Chunk {
        pub slot: u64,
        pub len: u32,
    }

    impl Chunk {
        pub fn total(&self) -> u32 {
            self.len
        }
    }
}

pub mod runtime {
    #[derive(Clone)]
    pub struct Handle;

    impl Handle {
        pub fn offload_and_forget(&self, call: impl FnOnce()) {
            call();
        }
    }
}

pub mod sys {
    pub use braid_loom::{epoll, process};

    pub mod shared {
        pub use std::ptr::copy_nonoverlapping as copy_non_temporal;
        pub use std::ptr::copy_nonoverlapping as copy_shared;
    }

    pub mod staging {
        use std::cell::Cell;
        use std::sync::Arc;

        use crate::Imports;
        use crate::error::Result;

        pub const MAX_TRANSFERS: usize = 2;

        pub struct Mapping(pub Arc<Imports>);

        pub struct Transfer {
            pub mapping: Mapping,
            pub tag: usize,
            pub is_revoked: Cell<bool>,
        }

        impl Mapping {
            pub fn stager(&self) -> &Arc<Imports> {
                &self.0
            }
        }

        impl Imports {
            pub(crate) unsafe fn copy_across(
                &self,
                transfers: &[Transfer],
                is_permitted: &dyn Fn(&Transfer) -> bool,
            ) -> Result<()> {
                assert!(transfers.iter().all(is_permitted), "its stream is not held");
                self.buffer.write(1);
                Ok(())
            }
        }
    }
}

pub mod transport {
    use crate::error::Result;

    #[derive(Default)]
    pub struct Receiver {
        pub chunks: usize,
    }

    pub trait RecvPath {
        fn poll(&mut self, path: u8, receiver: &mut Receiver) -> Result<()>;
    }

    impl Receiver {
        pub fn on_chunk(&mut self, _path: u8, _slot: u64, _len: u32, _total: u32) -> Result<()> {
            self.chunks += 1;
            Ok(())
        }
    }

    pub mod stream {
        use std::os::fd::{AsRawFd, RawFd};

        pub type Targets = ();
        pub struct Pipe(pub crate::ring::End);

        impl Pipe {
            pub fn will_tell(&self) -> bool {
                braid_loom::epoll::set_readable(false);
                self.0.fall_asleep()
            }

            pub fn is_withdrawn(&self) -> bool {
                false
            }
        }

        impl AsRawFd for Pipe {
            fn as_raw_fd(&self) -> RawFd {
                0
            }
        }
    }
}

pub mod inflow {
    use std::sync::Arc;

    use rtrb::Producer;

    use super::protocol::Chunk;
    use super::sys::staging::{Mapping, Transfer};
    use super::transport::stream::{Pipe, Targets};
    use crate::Imports;
    use crate::error::{Error, Result};

    pub const CHUNK: u8 = 1;
    pub const GARBAGE: u8 = 2;

    #[derive(Default)]
    pub struct Batch {
        pub transfers: Vec<Transfer>,
        pub mappings: Vec<Arc<Mapping>>,
    }

    pub struct Inflow {
        pub pipe: Pipe,
        host: Arc<Imports>,
        arrivals: Producer<Chunk>,
    }

    impl Inflow {
        pub fn new(
            pipe: Pipe,
            _: Arc<Targets>,
            host: Arc<Imports>,
            arrivals: Producer<Chunk>,
        ) -> Self {
            Self {
                pipe,
                host,
                arrivals,
            }
        }

        pub fn collect(&mut self, batch: &mut Batch, tag: usize) -> Result<bool> {
            let mut frame = 0u8;
            let part = libc::iovec {
                iov_base: (&raw mut frame).cast(),
                iov_len: 1,
            };
            // SAFETY: the part is that byte.
            unsafe { self.pipe.0.transfer(&[part], || {}) }.unwrap();
            match frame {
                GARBAGE => Err(Error::violation("garbage")),
                CHUNK => {
                    let (mapping, is_revoked) = (Mapping(self.host.clone()), false.into());
                    batch.transfers.push(Transfer {
                        mapping,
                        tag,
                        is_revoked,
                    });
                    Ok(true)
                }
                _ => Ok(false),
            }
        }

        pub fn deliver(&mut self) -> Result<()> {
            self.arrivals.push(Chunk { slot: 0, len: 1 });
            self.host.delivered.ring();
            Ok(())
        }
    }
}
