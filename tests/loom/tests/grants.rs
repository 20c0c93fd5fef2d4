//! The verbs ring of grants. Both ends have the same pages here, so the receiver's relaxed stores
//! stand for an adapter's, which land in any order.

#[path = "../../../src/transport/verbs/grants.rs"]
#[allow(dead_code, clippy::modulo_one)]
mod grants;
#[path = "../../../src/transport/verbs/registered.rs"]
#[allow(dead_code)]
mod registered;

mod device {
    pub struct Port {
        pub adapter: Adapter,
    }

    pub struct Adapter {
        pub context: (),
    }

    impl Port {
        pub fn label(&self) -> &str {
            "port"
        }
    }
}

mod protocol {
    pub const LANES: usize = 2;
    pub const MAX_GROUP: usize = 8;
    pub const SLOTS: usize = 1;

    #[derive(Debug, PartialEq)]
    pub struct Grant {
        pub slot: u64,
        pub tag: i32,
        pub capacity: u32,
        pub eager_seen: u64,
        pub followers: u8,
        pub target: Target,
    }

    #[derive(Debug, PartialEq)]
    pub struct Target {
        pub address: u64,
        pub keys: [u32; LANES],
        pub staged: bool,
    }

    #[allow(dead_code)]
    pub mod message {
        pub struct Window {
            pub address: u64,
            pub key: u32,
        }
    }
}

mod sys {
    pub mod memlock {
        pub const ADVICE: &str = "";
    }

    pub mod pages {
        use std::io;
        use std::sync::atomic::AtomicU64;

        use braid_loom::fork::PerProcess;

        static WORDS: PerProcess<[AtomicU64; 8]> = PerProcess::new();

        pub struct Pages;

        impl Pages {
            pub fn zeroed(_: usize) -> io::Result<Self> {
                Ok(Self)
            }

            pub fn address(&self) -> u64 {
                0
            }

            pub fn words(&self) -> &[AtomicU64] {
                WORDS.get()
            }
        }
    }

    pub mod verbs {
        use std::io;
        use std::ops::Range;

        #[allow(dead_code, non_camel_case_types)]
        pub mod bindings {
            pub struct ibv_sge {
                pub addr: u64,
                pub length: u32,
                pub lkey: u32,
            }
        }

        pub enum Source {
            Address,
        }

        #[derive(Default)]
        pub struct MemoryRegion {
            pub local_key: u32,
            pub remote_key: u32,
        }

        impl MemoryRegion {
            pub unsafe fn new(_: &(), _: Range<u64>, _: Source, _: u32) -> io::Result<Self> {
                Ok(Self::default())
            }
        }
    }
}

use std::{model, models, thread};

use braid_loom::error;
use device::{Adapter, Port};
use grants::{GrantRing, RING_BYTES};
use protocol::{Grant, LANES, Target};
use registered::Registered;

fn main() {
    // An adapter releases nothing: the seal does all the work.
    let spare = ["load(Ordering::Acquire)"];
    model::check(models![a_grant_is_taken_whole_and_once], &spare);
}

fn grant(slot: u64) -> Grant {
    let number = slot as u32 + 1;
    Grant {
        slot,
        tag: number as i32,
        capacity: number,
        eager_seen: u64::MAX,
        followers: number as u8,
        target: Target {
            address: number.into(),
            keys: [number; LANES],
            staged: false,
        },
    }
}

fn a_grant_is_taken_whole_and_once() {
    let adapter = Adapter { context: () };
    let port = Port { adapter };
    let ring = || GrantRing::new(Registered::new(&port, RING_BYTES, 0).unwrap());
    let (mut receiver, mut sender) = (ring(), ring());
    receiver.store(grant(0));
    assert_eq!(sender.take(LANES), Some(grant(0)));
    let writing = thread::spawn(move || receiver.store(grant(1)));
    let early = sender.take(LANES);
    writing.join().unwrap();
    let taken = Vec::from_iter(early.into_iter().chain(sender.take(LANES)));
    assert_eq!(taken, [grant(1)]);
}
