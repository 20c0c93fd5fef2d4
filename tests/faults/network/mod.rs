//! Hosts, and the switch between them. The director lives in the switch.
//!
//! Each NIC is a veth whose other end, `to-NIC`, is a port of a bridge. So a host cannot see what
//! the switch drops, nor that a link has gone down at another host.

mod delay_line;
pub mod facilities;
mod fault;
mod flows;
pub mod meter;
mod plan;
mod queue;
mod ring;
mod routing;
mod spines;

use std::cell::RefCell;
use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, parent_id};
use std::process::Command;
use std::rc::Rc;

use testkit::namespace::{self, run};
use testkit::rank::{self, EndOptions, Mix, Order, Rank};
use testkit::{note, paths, suite, until};

use crate::target::Target;

pub use fault::{Fault, Loss};
pub use flows::Flow;
pub use meter::Reading;
pub use plan::{DECOY_SUBNET, Nic, Plan, host_of};
pub use ring::RING_SYSFS;

/// The namespaces that the director has to itself.
pub const NAMESPACES: &str = "--net --mount";

pub struct Network {
    pub target: Target,
    pub plan: Plan,
    faults: RefCell<Vec<Fault>>,
}

impl Network {
    pub fn build(target: Target, plan: Plan) -> Self {
        note(format_args!("building {:?}", plan.segments));
        // `ip netns` keeps its list of namespaces there.
        namespace::mount_privately(c"tmpfs", c"/run");
        let faults = RefCell::default();
        let network = Self {
            target,
            plan,
            faults,
        };
        set_ipv6("disable_ipv6", "1");
        let hosts = plan
            .hosts()
            .into_iter()
            .map(|host| format!("netns add {host}\n"));
        let bridges = (0..plan.segments.len())
            .map(|segment| format!("link add segment{segment} up type bridge mcast_snooping 0\n"));
        run("ip -batch -", &hosts.chain(bridges).collect::<String>());
        for host in plan.hosts() {
            network.on(host, || {
                set_ipv6("accept_dad", "0");
                set_ipv6("disable_ipv6", if plan.ipv6 { "0" } else { "1" });
            });
        }
        network.add_delay_lines();
        let nics: Vec<_> = plan.nics().collect();
        network.plug(&nics);
        match plan.layout {
            plan::Layout::Routed => network.add_router(),
            plan::Layout::Spines(_) => network.add_spines(),
            plan::Layout::Ring => network.add_ring(),
            _ => {}
        }
        if target.in_guest() {
            let ports = nics.into_iter().filter(|nic| !plan::is_on_lan(nic));
            network.add_rdma_devices(&Vec::from_iter(ports));
        }
        network
    }

    pub fn on<T>(&self, host: &str, body: impl FnOnce() -> T) -> T {
        namespace::inside(&format!("/run/netns/{host}"), body)
    }

    /// Sets a key below `/proc/sys/net` on that host.
    pub fn set_sysctl(&self, host: &str, key: &str, value: &str) {
        self.on(host, || namespace::set_sysctl(key, value).unwrap());
    }

    /// Gives the process of `command` that host name, and a `/sys` with its host's RDMA devices.
    pub fn name_host(&self, command: &mut Command, name: &[u8]) {
        let (name, in_guest) = (name.to_owned(), self.target.in_guest());
        // SAFETY: both calls may be made between fork and exec.
        unsafe {
            command.pre_exec(move || {
                namespace::take_host_name(&name);
                if in_guest {
                    namespace::mount_privately(c"sysfs", c"/sys");
                }
                Ok(())
            })
        };
    }

    pub fn start_rank(&self, host: &'static str) -> Rc<Rank> {
        let mut command = suite::this_program(rank::ROLE);
        command.env(paths::PLUGIN_VARIABLE, self.target.library().unwrap());
        // A case that poses as a Slurm job has its ranks numbered.
        if std::env::var_os("SLURM_JOB_ID").is_some() {
            let rank = self
                .plan
                .hosts()
                .into_iter()
                .take_while(|&it| it != host)
                .count();
            command.env("SLURM_PROCID", rank.to_string());
        }
        self.name_host(&mut command, host_name(host).as_bytes());
        let rank = self.on(host, || Rank::spawn(host, command));
        rank.send(Order::Init);
        rank
    }

    /// Several NICs are fused.
    pub fn end(&self, nics: &[Nic], mix: Mix) -> EndOptions {
        EndOptions {
            devices: nics.iter().map(|nic| self.device(nic)).collect(),
            mix: Some(mix),
        }
    }

    /// The plugin's name for the device on this NIC.
    pub fn device(&self, nic: Nic) -> String {
        // RDMA devices need names of their own across all namespaces.
        self.target
            .scaled(nic.to_owned(), format!("rxe{}_{nic}", std::process::id()))
    }

    /// In kbit/s. Low enough that data is always under way, and that cores are left over.
    pub fn usual_rate(&self) -> u64 {
        self.target.scaled(240_000, 32_000)
    }

    /// Limits what the switch delivers to a NIC, in kbit/s. Lower it only on an idle rail: a queued
    /// packet that is larger than the new burst would never leave.
    pub fn limit(&self, nic: Nic, rate: u64) {
        note(format_args!("limiting {nic} to {rate} kbit/s"));
        run("tc -batch -", &shaper(nic, rate, rate));
    }

    /// Like [`Network::limit`], but safe under traffic, since the burst stays that of the usual rate.
    pub fn throttle(&self, nic: Nic, rate: u64) {
        note(format_args!("throttling {nic} to {rate} kbit/s"));
        run("tc -batch -", &shaper(nic, rate, self.usual_rate()));
    }

    /// The entry of an RDMA device's GID table that holds the NIC's IPv4 address.
    pub fn gid_index(&self, nic: Nic) -> usize {
        let address: std::net::Ipv4Addr = self.plan.address(nic).parse().unwrap();
        let table = format!("/sys/class/infiniband/{}/ports/1/gids", self.device(nic));
        let files: String = (0..8).map(|index| format!(" {table}/{index}")).collect();
        until("the address to get a GID", || {
            let gids = run(&format!("ip netns exec {} cat{files}", host_of(nic)), "");
            gids.lines()
                .position(|gid| gid.parse() == Ok(address.to_ipv6_mapped()))
        })
    }

    /// How many reliable queue pairs a host has, by its kernel's count.
    pub fn queue_pairs(&self, host: &str) -> usize {
        let listing = self.on(host, || run("rdma resource show qp", ""));
        let count = listing.matches(" type RC ").count();
        assert!(count > 0, "{host} has no queue pair: {listing}");
        count
    }

    /// Gives the NIC an address in a subnet where no other host is.
    pub fn add_spare_address(&self, nic: Nic) {
        let address = plan::address_in("198.18.1", nic);
        self.ip(nic, &format!("address add {address}/32 dev {nic}"));
    }

    /// All namespaces share the kernel's table of neighbours, which by default learns only 1,024.
    pub fn fix_neighbours(&self) {
        let plan = self.plan;
        self.on_their_hosts(&Vec::from_iter(plan.nics()), "ip -batch -", |nic| {
            let add = |&other: &Nic| {
                let (address, hardware) = (plan.address(other), plan.hardware_address(other));
                format!("neighbour replace {address} lladdr {hardware} dev {nic} nud permanent\n")
            };
            plan.segments[plan.segment(nic)].iter().map(add).collect()
        });
    }

    /// Runs `ip` on the host that has the NIC.
    pub fn ip(&self, nic: Nic, command: &str) {
        self.on(host_of(nic), || run(&format!("ip {command}"), ""));
    }

    fn mtu(&self) -> usize {
        self.target.scaled(1500, 4200)
    }

    fn plug(&self, nics: &[Nic]) {
        let mtu = self.mtu();
        let cable = |&nic: &Nic| {
            let (host, segment) = (host_of(nic), self.plan.segment(nic));
            let (number, bridge) = (plan::host_number(nic), self.plan.bridge(nic));
            // The kernel reports a veth's carrier late if both its ends have the same index.
            let index = 100 + 10 * usize::from(number) + segment;
            format!(
                "link add to-{nic} index {index} mtu {mtu} master {bridge} up type veth \
                 peer name {nic} index {} address {} mtu {mtu} netns {host}\n",
                index + 100,
                self.plan.hardware_address(nic)
            )
        };
        run("ip -batch -", &nics.iter().map(cable).collect::<String>());
        // Where there are spines, they alone set the pace.
        if self.plan.spine_count() == 0 {
            let shapers = nics
                .iter()
                .map(|nic| shaper(nic, self.usual_rate(), self.usual_rate()));
            let queues = nics.iter().filter(|_| self.target.in_guest());
            let commands = shapers.chain(queues.map(|nic| detached_queue(nic)));
            run("tc -batch -", &commands.collect::<String>());
        }
        self.on_their_hosts(nics, "ip -batch -", |nic| {
            let decoy = self.plan.decoys && self.plan.segment(nic) == 0;
            let decoy = decoy.then(|| plan::address_in(DECOY_SUBNET, nic));
            let addresses = decoy.into_iter().chain([self.plan.address(nic)]);
            let prefix = self.plan.prefix();
            let add = |address| format!("address add {address}/{prefix} dev {nic}\n");
            addresses.map(add).collect::<String>() + &format!("link set lo up\nlink set {nic} up\n")
        });
        for &nic in nics {
            until("a NIC to run", || {
                let interfaces = self.on(host_of(nic), if_addrs::get_if_addrs).unwrap();
                interfaces
                    .into_iter()
                    .find(|found| found.name == nic && found.is_oper_up())
            });
        }
    }

    fn add_rdma_devices(&self, nics: &[Nic]) {
        // The `rdma` tool can miss a device if another case changes the list while it is read.
        let lock = fs::File::open(std::env::current_exe().unwrap()).unwrap();
        // SAFETY: `flock` takes no pointer, and `lock` keeps the descriptor open.
        assert_eq!(unsafe { libc::flock(lock.as_raw_fd(), libc::LOCK_EX) }, 0);
        self.on_their_hosts(nics, "rdma -b -", |nic| {
            format!("link add {} type rxe netdev {nic}\n", self.device(nic))
        });
        let assign = |&nic: &Nic| format!("dev set {} netns {}\n", self.device(nic), host_of(nic));
        let commands: String = nics.iter().map(assign).collect();
        // New RDMA devices appear in the namespace of the process that started the director.
        let outside = format!("/proc/{}/ns/net", parent_id());
        namespace::inside(&outside, || run("rdma -b -", &commands));
    }

    /// One process for each host, since the guest is slow to start them.
    fn on_their_hosts(&self, nics: &[Nic], tool: &str, commands: impl Fn(Nic) -> String) {
        for host in self.plan.hosts() {
            let mut own = self.plan.nics_of(host);
            own.retain(|nic| nics.contains(nic));
            let input: String = own.into_iter().map(&commands).collect();
            if !input.is_empty() {
                self.on(host, || run(tool, &input));
            }
        }
    }
}

/// Its queue holds all that Soft-RoCE sends ahead, which would take seconds to resend a packet.
fn shaper(nic: Nic, rate: u64, highest_rate: u64) -> String {
    let burst = (highest_rate / 2).max(8192);
    format!(
        "qdisc replace dev to-{nic} root handle 1: tbf rate {rate}kbit burst {burst} limit 2mb\n"
    )
}

/// A packet in a real switch has left its sender. Here it stays tied to its queue pair, which
/// Soft-RoCE cannot destroy meanwhile, unless netem delays it.
fn detached_queue(nic: Nic) -> String {
    format!("qdisc replace dev to-{nic} parent 1:1 netem delay 1us limit 2000\n")
}

/// For interfaces yet to be made. A kernel without IPv6 has nothing to set.
fn set_ipv6(key: &str, value: &str) {
    let _ = namespace::set_sysctl(&format!("ipv6/conf/default/{key}"), value);
}

pub fn host_name(host: &str) -> String {
    format!("host-{host}")
}
