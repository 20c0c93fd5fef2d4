//! Lists the interfaces of this network namespace, even those without an address. Sysfs may show
//! another namespace's.

use std::ffi::CStr;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use crate::protocol::message::NicTraffic;

pub struct Netdev {
    pub name: String,
    pub index: u32,
    pub mtu: Option<u32>,
    /// The interface has been brought up, whether or not it has a carrier.
    pub is_up: bool,
    pub is_running: bool,
}

pub fn traffic(interface: &str) -> Option<NicTraffic> {
    /// Eight columns of received traffic come before those of sent traffic.
    const SENT_BYTES: usize = 8;
    let [received, sent] = counters(interface, [0, SENT_BYTES])?;
    Some(NicTraffic { received, sent })
}

/// The packets that the interface has received, and those that were damaged.
pub fn receive_errors(interface: &str) -> Option<[u64; 2]> {
    counters(interface, [1, 2])
}

fn counters(interface: &str, columns: [usize; 2]) -> Option<[u64; 2]> {
    let table = std::fs::read_to_string("/proc/thread-self/net/dev").ok()?;
    let mut rows = table.lines().filter_map(|line| line.split_once(':'));
    let (_, row) = rows.find(|(name, _)| name.trim() == interface)?;
    let column = |index| row.split_whitespace().nth(index)?.parse().ok();
    Some([column(columns[0])?, column(columns[1])?])
}

/// Returns no interface if the kernel cannot be asked.
pub fn list() -> Vec<Netdev> {
    let mut found = Vec::new();
    // SAFETY: the array ends with an index of 0, and it and its names last until it is freed.
    unsafe {
        let first = libc::if_nameindex();
        if first.is_null() {
            return found;
        }
        let mut entry = first;
        while (*entry).if_index != 0 {
            let name = CStr::from_ptr((*entry).if_name);
            found.push(describe(name, (*entry).if_index));
            entry = entry.add(1);
        }
        libc::if_freenameindex(first);
    }
    found
}

fn describe(name: &CStr, index: u32) -> Netdev {
    let ioctl = |command| {
        let socket = UnixDatagram::unbound().ok()?;
        // SAFETY: zeros are a valid request.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        for (slot, &byte) in request.ifr_name.iter_mut().zip(name.to_bytes()) {
            *slot = byte as _;
        }
        // SAFETY: both commands write only into the request.
        let result = unsafe { libc::ioctl(socket.as_raw_fd(), command as _, &mut request) };
        (result == 0).then_some(request.ifr_ifru)
    };
    // SAFETY: this command fills that member of the union.
    let mtu = ioctl(libc::SIOCGIFMTU).map(|answer| unsafe { answer.ifru_mtu });
    // SAFETY: this command fills that member of the union.
    let flags = ioctl(libc::SIOCGIFFLAGS).map(|answer| unsafe { answer.ifru_flags });
    Netdev {
        name: name.to_string_lossy().into_owned(),
        index,
        mtu: mtu.and_then(|mtu| mtu.try_into().ok()),
        is_up: flags.is_some_and(|flags| i32::from(flags) & libc::IFF_UP != 0),
        is_running: flags.is_some_and(|flags| i32::from(flags) & libc::IFF_RUNNING != 0),
    }
}
