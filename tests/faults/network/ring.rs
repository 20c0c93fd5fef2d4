//! Four hosts that are cabled as a ring, and set up by the commands in the manual.

use std::fs;
use std::os::unix::fs::symlink;

use testkit::namespace::run;

use super::{Network, Nic, plan};

/// The ranks find their NICs' speeds here, if `SYSFS_PATH` names it.
pub const RING_SYSFS: &str = "/run/sys";

const MANUAL: &str = include_str!("../../../docs/networks.md");

impl Network {
    /// The LAN has a tenth of a cable's speed. Its router is every host's default gateway, and
    /// knows nothing of the cables.
    pub(super) fn add_ring(&self) {
        let (lan, ports): (Vec<_>, Vec<_>) = self.plan.nics().partition(|nic| plan::is_on_lan(nic));
        let widen = |nic| format!("link set to-{nic} mtu 9000\n");
        run("ip -batch -", &String::from_iter(ports.iter().map(widen)));
        self.follow_manual("ip address replace");
        self.configure_ipv4(&[("rp_filter", 1)]);
        for nic in ports {
            publish_speed(nic, self.usual_rate() / 1000);
        }
        for nic in lan {
            publish_speed(nic, self.usual_rate() / 10_000);
            self.limit(nic, self.usual_rate() / 10);
            let router = format!("{}.254", plan::SUBNETS[0]);
            self.ip(nic, &format!("route add default via {router}"));
        }
        for class in ["infiniband", "infiniband_verbs"] {
            let [real, copy] = ["/sys", RING_SYSFS].map(|root| format!("{root}/class/{class}"));
            symlink(real, copy).unwrap();
        }
    }

    pub fn forward_around_the_ring(&self) {
        self.follow_manual("forwarding=1");
    }

    /// Runs on each host the block of commands that contains `mark`.
    fn follow_manual(&self, mark: &str) {
        let block = |mark| {
            let mut blocks = MANUAL.split("\n\n").filter(|it| it.starts_with("    "));
            blocks.find(|it| it.contains(mark)).unwrap()
        };
        // The first line has the values for one host.
        let (_, numbers) = block("to_next=").split_once('\n').unwrap();
        for (n, host) in (1..).zip(self.plan.hosts()) {
            let own = format!("n={n} to_previous={host}0 to_next={host}1");
            let script = [&own, numbers, block(mark)].join("\n");
            self.on(host, || run("sh -eu", &script));
        }
    }
}

/// A veth has no true speed, so it poses as a PCI device.
fn publish_speed(nic: Nic, megabits: u64) {
    let function = format!("{RING_SYSFS}/devices/0000:{nic}:00.0");
    let interface = format!("{RING_SYSFS}/class/net/{nic}");
    for directory in [&function, &interface] {
        fs::create_dir_all(directory).unwrap();
    }
    symlink(function, format!("{interface}/device")).unwrap();
    fs::write(format!("{interface}/speed"), megabits.to_string()).unwrap();
}
