//! What this binary does in NCCL's place.

use std::os::fd::{FromRawFd, OwnedFd};

use nccl_plugin_host::Plugin;
use testkit::{namespace, rank};

use crate::ranks::{INSTALLED, ODD_HOST};

pub fn play(role: &str) {
    match role {
        "nccl" | "rccl" => load_by_name(role),
        "init" => _ = Plugin::load(INSTALLED).unwrap().init().unwrap(),
        "rank" => rank::serve(),
        "odd-rank" => {
            namespace::take_host_name(ODD_HOST.as_bytes());
            rank::serve();
        }
        "rank-among-decoys" => {
            let mut decoys: Vec<_> = (0..150).map(|_| file_named_like_a_report()).collect();
            // The real report takes a descriptor in this gap, so decoys come before and after it.
            decoys.drain(1..51);
            rank::serve();
        }
        _ => panic!("no such role: {role}"),
    }
}

/// Prints the file that the loader chose.
fn load_by_name(host: &str) {
    let name = std::env::var("NCCL_NET_PLUGIN").unwrap();
    assert!(Plugin::load(&name).is_err(), "{name} itself was loaded");
    let plugin = Plugin::load(format!("lib{host}-net-{name}.so")).unwrap();
    assert_eq!(plugin.name(), std::env::var("NCCL_NET").unwrap());

    let mappings = std::fs::read_dir("/proc/self/map_files").unwrap();
    let mut files = mappings.filter_map(|mapping| mapping.unwrap().path().read_link().ok());
    let file = files.find(|file| file.to_string_lossy().ends_with("braid.so"));
    println!(
        "{}",
        file.unwrap().as_os_str().as_encoded_bytes().escape_ascii()
    );
}

fn file_named_like_a_report() -> OwnedFd {
    // SAFETY: the name ends with a zero, and the descriptor is new.
    unsafe { OwnedFd::from_raw_fd(libc::memfd_create(c"braid-report".as_ptr(), 0)) }
}
