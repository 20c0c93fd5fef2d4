//! The hosts' routes, rules and sysctls, and the router of a routed plan.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use testkit::namespace::{self, run};

use super::{Network, Nic, host_of};

const ROUTER: &str = "router";
/// Long enough for ARP to be asked twice, and far too short for a wrong entry to expire.
const PING_TIME: Duration = Duration::from_millis(1500);

impl Network {
    /// Sets IPv4 sysctls, such as `rp_filter`, on every interface of every host.
    pub fn configure_ipv4(&self, settings: &[(&str, u8)]) {
        for host in self.plan.hosts() {
            let interfaces = ["all"].into_iter().chain(self.plan.nics_of(host));
            self.on(host, || interfaces.for_each(|it| configure(it, settings)));
        }
    }

    /// Gives the NIC a routing table of its own, and a rule that selects it by source address.
    pub fn add_source_rule(&self, nic: Nic) {
        let (address, table) = (self.plan.address(nic), 100 + self.plan.segment(nic));
        let gateway = self.plan.gateway(nic);
        let via = gateway.map_or(String::new(), |gateway| format!("via {gateway}"));
        let commands = format!(
            "route add default {via} dev {nic} table {table}\n\
             rule add from {address} table {table}\n"
        );
        self.on(host_of(nic), || run("ip -batch -", &commands));
    }

    /// The NICs whose addresses answer another host. A refused connection stands in for `ping`.
    pub fn reachable_nics(&self) -> Vec<Nic> {
        let answers = |nic: &Nic| {
            let address = SocketAddr::new(self.plan.address(nic).parse().unwrap(), 1);
            let mut others = self.plan.hosts();
            others.retain(|host| *host != host_of(nic));
            others.into_iter().all(|host| {
                let outcome = self.on(host, || TcpStream::connect_timeout(&address, PING_TIME));
                outcome.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
            })
        };
        self.plan.nics().filter(answers).collect()
    }

    /// The router has a port on each segment, with the gateways of that segment's NICs. Each host's
    /// default route leads through its first NIC.
    pub(super) fn add_router(&self) {
        let mut cables = format!("netns add {ROUTER}\n");
        let mut addresses = String::new();
        for (segment, nics) in self.plan.segments.iter().enumerate() {
            cables += &format!(
                "link add to-port{segment} index {} master segment{segment} up type veth \
                 peer name port{segment} index {} netns {ROUTER}\n",
                50 + segment,
                60 + segment
            );
            addresses += &format!("link set port{segment} up\n");
            for gateway in nics.iter().filter_map(|nic| self.plan.gateway(nic)) {
                addresses += &format!("address add {gateway}/31 dev port{segment}\n");
            }
        }
        run("ip -batch -", &cables);
        self.on(ROUTER, || {
            run("ip -batch -", &addresses);
            configure("all", &[("forwarding", 1)]);
            for name in ["all", "port0", "port1"] {
                configure(name, &[("send_redirects", 0), ("rp_filter", 0)]);
            }
        });
        self.add_default_routes();
    }

    pub(super) fn add_default_routes(&self) {
        for host in self.plan.hosts() {
            let first = self.plan.nics_of(host)[0];
            let gateway = self.plan.gateway(first).unwrap();
            self.ip(first, &format!("route add default via {gateway}"));
        }
    }
}

pub(super) fn configure(interface: &str, settings: &[(&str, u8)]) {
    for (name, value) in settings {
        namespace::set_sysctl(&format!("ipv4/conf/{interface}/{name}"), value).unwrap();
    }
}
