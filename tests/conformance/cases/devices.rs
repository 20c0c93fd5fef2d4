//! The table, and what it says about devices.

use std::collections::HashSet;
use std::path::Path;

use nccl_plugin_host::{POISON, Properties, abi};

use crate::case::Case;
use crate::rank::Rank;

pub fn cases() -> Vec<Case> {
    vec![
        Case::alone(every_property_is_set_and_usable)
            .every_version_in_guest_too()
            .needs_no_cuda_ipc_proof(),
    ]
}

fn every_property_is_set_and_usable(rank: &Rank) {
    let plugin = rank.load();
    assert_eq!(plugin.name(), rank.target.plugin_name());
    if rank.target.is_braid() {
        let slots = &["regMrDmaBuf", "makeVDevice"][..if rank.version < 9 { 1 } else { 2 }];
        assert_eq!(plugin.optional_slots(), slots);
    }
    let count = rank.net().devices().unwrap();
    assert!(count > 0);
    let mut names = HashSet::new();
    for index in 0..count {
        let device = rank.net().properties(index).unwrap();
        eprintln!("{device:?}");
        check_common(&device);
        check_by_version(&device, index, rank.version);
        assert_eq!(device.name == "lo", !rank.target.is_verbs());
        if rank.target.is_braid() {
            assert_eq!(device.max_recvs, 8);
        }
        if rank.target.is_braid() && !rank.target.is_verbs() {
            // Loopback has no speed, so NCCL's default holds whatever transport carries the data.
            assert_eq!(device.speed, 10_000);
        }
        if !rank.target.is_verbs() {
            let gpu = rank.target.gpu().map_or(0, |_| abi::PTR_CUDA);
            assert_eq!(device.ptr_support, abi::PTR_HOST | gpu);
        }
        assert!(names.insert(device.name), "two devices share a name");
    }
}

fn check_common(device: &Properties) {
    assert!((1..255).contains(&device.name.len()));
    if let Some(path) = &device.pci_path {
        assert_eq!(Path::new(path).canonicalize().unwrap(), Path::new(path));
    }
    assert_ne!(device.guid.to_ne_bytes(), [POISON; 8]);
    let known = abi::PTR_HOST | abi::PTR_CUDA | abi::PTR_DMABUF;
    assert_eq!(device.ptr_support & (abi::PTR_HOST | !known), abi::PTR_HOST);
    assert!(device.speed > 0 && device.port >= 0 && device.latency >= 0.0);
    assert!(device.max_comms > 0 && (1..=8).contains(&device.max_recvs));
}

fn check_by_version(device: &Properties, index: i32, version: u32) {
    if version >= 7 {
        assert_eq!(device.net_device_type, Some(abi::DEVICE_HOST));
        assert_eq!(device.net_device_version, Some(abi::DEVICE_INVALID_VERSION));
    }
    if version >= 8 {
        assert!(matches!(device.reg_is_global, Some(0 | 1)));
    }
    if version >= 9 {
        assert!(matches!(device.force_flush, Some(0 | 1)));
        assert_eq!(device.members, Some(vec![index]));
        assert!((abi::MAX_MESSAGE_BYTES..=1 << 40).contains(&device.max_p2p_bytes.unwrap()));
        assert!((1..=1 << 40).contains(&device.max_coll_bytes.unwrap()));
    }
    if version >= 11 {
        assert!(device.max_multi_request_size.unwrap() >= 1);
    }
    if version >= 12 {
        assert_eq!(device.rail_id, Some(abi::ID_UNDEF));
        assert_eq!(device.plane_id, Some(abi::ID_UNDEF));
    }
}
