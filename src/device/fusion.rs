//! Virtual devices: several NICs that the host treats as one.

use super::Device;
use crate::error::{Error, Result};
use crate::protocol::RAILS;
use crate::protocol::info::Fabric;
use crate::settings::Settings;

/// A longer name is replaced, since the host's limit is 255 bytes.
const MAX_NAME_BYTES: usize = 240;

/// Makes a virtual device, which will have the number `index`.
pub fn fuse(members: &[&Device], index: usize, settings: &Settings) -> Result<Device> {
    let indexes: Vec<_> = members.iter().flat_map(|it| it.members.clone()).collect();
    let is_repeated = |(at, index): (usize, _)| indexes[..at].contains(index);
    if !(1..=RAILS).contains(&members.len())
        || members.iter().any(|member| member.is_virtual)
        || indexes.iter().enumerate().any(is_repeated)
    {
        return Err(Error::usage(format!(
            "a fused device takes 1 to {RAILS} different physical devices; correct \
             NCCL_NET_FORCE_MERGE"
        )));
    }
    let first = members[0];
    let names: Vec<_> = members.iter().map(|member| member.name.as_str()).collect();
    let mut name = names.join("+");
    if members.len() > 1 && first.fabric != Fabric::Ip && !settings.ib_merge_nics {
        return Err(Error::usage(format!(
            "{name} is not fused, since NCCL_IB_MERGE_NICS=0"
        )));
    }
    if members.iter().any(|member| member.fabric != first.fabric) {
        return Err(Error::usage(format!(
            "{name} would fuse InfiniBand with RoCE; choose one with NCCL_IB_HCA, or set \
             NCCL_NET_MERGE_LEVEL=LOC"
        )));
    }
    if name.len() > MAX_NAME_BYTES {
        name = format!("fused{index}");
    }
    let speeds = members.iter().map(|member| member.megabits);
    // If the members have no PCI path, NCCL drops a new name from its topology and then finds no
    // network. Under a member's name, the device takes that member's place.
    let is_off_the_bus = members.iter().any(|member| member.pci_path.is_none());
    Ok(Device {
        name,
        alias: is_off_the_bus.then(|| first.name.clone()),
        pci_path: first.pci_path.clone(),
        megabits: speeds.fold(0, i32::saturating_add),
        max_links: members.iter().map(|it| it.max_links).min().unwrap_or(0),
        takes_gpu_pointers: members.iter().all(|member| member.takes_gpu_pointers),
        takes_dma_bufs: members.iter().all(|member| member.takes_dma_bufs),
        members: indexes,
        is_virtual: true,
        ..*first
    })
}
