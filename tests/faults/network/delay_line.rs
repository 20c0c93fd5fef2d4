//! Rails with a long round trip, for which the kernel needs no netem.
//!
//! Such a rail is two bridges, with host a on the first and the other hosts on the second. Each
//! bridge has a TAP device as a further port, and threads of the director pass the frames between
//! those two after a delay. The NICs and their ports stay as they are, so every fault still applies.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use testkit::namespace::run;

use super::Network;

const TUN: &str = "/dev/net/tun";
/// A frame has up to 64 KiB of TCP, since the devices take segments uncut, and then its headers.
const MAX_FRAME: usize = (64 + 1) * 1024;

/// Says why this machine cannot make a TAP device.
pub fn missing() -> Option<String> {
    let error = open_tun().err()?;
    Some(format!("a long round trip needs {TUN}: {error}"))
}

impl Network {
    /// Adds the second bridge of each rail that has a round trip, and joins it to the first.
    pub(super) fn add_delay_lines(&self) {
        for (segment, round_trip) in self.plan.distant_segments() {
            let [near, far] = ["near", "far"].map(|end| open_tap(&format!("to-{end}{segment}")));
            let mtu = self.mtu();
            let commands = format!(
                "link add far{segment} up type bridge mcast_snooping 0\n\
                 link set to-near{segment} mtu {mtu} txqueuelen 10000 master far{segment} up\n\
                 link set to-far{segment} mtu {mtu} txqueuelen 10000 master segment{segment} up\n"
            );
            run("ip -batch -", &commands);
            let [near_again, far_again] = [&near, &far].map(|tap| tap.try_clone().unwrap());
            forward(near, far_again, round_trip / 2);
            forward(far, near_again, round_trip / 2);
        }
    }
}

/// The two threads end with the director.
fn forward(mut from: File, mut to: File, delay: Duration) {
    let (queue, frames) = mpsc::channel();
    thread::spawn(move || {
        let mut buffer = vec![0; MAX_FRAME];
        loop {
            let length = from.read(&mut buffer).unwrap();
            let due = Instant::now() + delay;
            queue.send((due, buffer[..length].to_vec())).unwrap();
        }
    });
    thread::spawn(move || {
        for (due, frame) in frames {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            // A device that is down refuses the frame, which is then lost as on a cable.
            let _ = to.write(&frame);
        }
    });
}

fn open_tun() -> io::Result<File> {
    File::options().read(true).write(true).open(TUN)
}

/// Each frame carries a virtio header, so that the kernel neither cuts it nor computes its checksum.
fn open_tap(name: &str) -> File {
    let tap = open_tun().unwrap();
    // SAFETY: `ifreq` holds only integers and raw pointers, for which all zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    assert!(name.len() < request.ifr_name.len());
    for (place, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *place = byte as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as _;
    let offloads = libc::c_ulong::from(libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6);
    // SAFETY: `TUNSETIFF` takes an `ifreq`, which outlives the call, and `TUNSETOFFLOAD` takes no
    // pointer. `tap` keeps the descriptor open.
    let is_made = unsafe {
        libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) == 0
            && libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, offloads) == 0
    };
    assert!(is_made, "making {name}: {}", io::Error::last_os_error());
    tap
}
