//! Both NICs of each host are in one subnet, on one switch.

use testkit::{eventually, seconds};

use crate::case::{Case, VERBS};
use crate::job::{Job, LIGHT, expect_warning};
use crate::network::{Fault, Network, Plan};
use crate::operator::Seen;
use crate::stream::Stream;
use crate::target::Target;

const PLAIN_TCP: &[Target] = &[Target::Tcp];
const BESIDE_NCCL: &[Target] = &[Target::Tcp, Target::NcclSocket];
const ADVICE: &str = "shares its subnet with another NIC";

/// How both hosts are configured.
#[derive(Clone, Copy)]
struct Hosts {
    rp_filter: u8,
    /// The sysctls that keep one NIC from answering ARP for another, if any.
    arp: &'static [(&'static str, u8)],
    has_source_rules: bool,
}

impl Hosts {
    const fn with_rp_filter(rp_filter: u8) -> Self {
        Self {
            rp_filter,
            arp: &[],
            has_source_rules: false,
        }
    }

    fn arp_ignore(self) -> Self {
        let arp = &[("arp_ignore", 1), ("arp_announce", 2)];
        Self { arp, ..self }
    }

    fn arp_filter(self) -> Self {
        let arp = &[("arp_filter", 1)];
        Self { arp, ..self }
    }

    fn source_rules(mut self) -> Self {
        self.has_source_rules = true;
        self
    }

    fn apply(self, network: &Network) {
        // A new namespace inherits this machine's values.
        network.configure_ipv4(&[("arp_ignore", 0), ("arp_announce", 0), ("arp_filter", 0)]);
        network.configure_ipv4(&[("rp_filter", self.rp_filter)]);
        network.configure_ipv4(self.arp);
        if self.has_source_rules {
            (network.plan.nics()).for_each(|nic| network.add_source_rule(nic));
        }
    }
}

pub fn cases() -> Vec<Case> {
    let (dual_stack, ipv4) = (Plan::one_subnet(), Plan::one_subnet().without_ipv6());
    let [off, strict, loose] = [0, 1, 2].map(Hosts::with_rp_filter);
    let mut cases = Vec::new();
    for (name, hosts) in [("off", off), ("strict", strict), ("loose", loose)] {
        let case = |what| {
            let name = format!("one_subnet::{what}_with_rp_filter_{name}");
            let case = Case::named(&name, move |network| does_no_harm(network, hosts));
            case.cabled(ipv4).on(BESIDE_NCCL)
        };
        cases.extend([
            case("a_job_does_no_harm"),
            case("a_job_on_the_second_nic_alone_does_no_harm").with("NCCL_SOCKET_IFNAME", "a1,b1"),
        ]);
    }
    for (name, hosts, plan) in [
        ("arp_ignore", off.arp_ignore(), ipv4),
        ("arp_ignore_and_loose_rp_filter", loose.arp_ignore(), ipv4),
        ("rules_and_strict_rp_filter", strict.source_rules(), ipv4),
        (
            "rules_and_arp_filter",
            off.arp_filter().source_rules(),
            ipv4,
        ),
        (
            "rules_and_arp_ignore",
            loose.arp_ignore().source_rules(),
            ipv4,
        ),
        ("ipv6_and_strict_rp_filter", strict, dual_stack),
    ] {
        let name = format!("one_subnet::each_nic_serves_with_{name}");
        let case = Case::named(&name, move |network| each_nic_serves(network, hosts));
        cases.push(case.cabled(plan).on(PLAIN_TCP));
    }
    for (name, hosts) in [("default_arp", off), ("arp_filter", loose.arp_filter())] {
        let name = format!("one_subnet::a_silent_first_nic_is_left_with_{name}");
        let case = Case::named(&name, move |network| leaves_a_silent_nic(network, hosts));
        cases.push(case.cabled(ipv4).on(PLAIN_TCP));
    }
    cases.extend([
        Case::plain(link_local_addresses_get_round_arp_flux).cabled(dual_stack),
        Case::plain(the_second_nic_takes_over_once_the_first_is_down).cabled(ipv4),
        Case::plain(a_nic_that_is_taken_down_causes_no_warning).cabled(ipv4),
        Case::plain(an_address_on_both_nics_is_no_shared_subnet)
            .cabled(Plan::rails(2).without_ipv6()),
        Case::plain(one_port_for_each_rank_is_enough)
            .with("BRAID_PORTS", "41000-41001")
            .cabled(ipv4),
        Case::new(a_roce_job_does_no_harm)
            .cabled(dual_stack)
            .on(VERBS),
        Case::named(
            "one_subnet::a_roce_job_without_ipv6_does_no_harm",
            a_roce_job_does_no_harm,
        )
        .cabled(ipv4)
        .on(VERBS),
    ]);
    cases
}

/// Under a strict `rp_filter` the link is where NCCL's Socket would put it, so it is not degraded.
fn does_no_harm(network: &Network, hosts: Hosts) {
    hosts.apply(network);
    assert_eq!(network.reachable_nics().len(), 4);
    let job = Job::start(network);
    let stream = job.flow("a1", "b1");
    stream.stays_healthy_for(seconds(1));
    stream.expect_progress();
    stream.drain();
    assert_eq!(network.reachable_nics().len(), 4);
    if network.target.is_braid() {
        job.expect_migrations(&[]);
        assert_eq!(job.a.log().containing(ADVICE).len(), 1);
        if hosts.rp_filter == 1 {
            assert_eq!(Seen::of(&job.a, "0").peer()["state"], "ok");
            assert_eq!(job.a.log().warnings().len(), 1);
        }
    }
    stream.close();
}

fn each_nic_serves(network: &Network, hosts: Hosts) {
    hosts.apply(network);
    assert_eq!(network.reachable_nics().len(), 4);
    let job = Job::start(network);
    let second = job.flow("a1", "b1");
    network.expect_through(&second, "a1", "b1");
    second.finish();
    job.expect_no_warning();

    let first = job.flow("a0", "b0");
    network.expect_through(&first, "a0", "b0");
    let faults = [Fault::Silent("a0"), Fault::Silent("b0")];
    faults.iter().for_each(|&fault| network.inject(fault));
    network.expect_through(&first, "a1", "b1");
    first.finish();

    // New processes have only the handle to go by.
    let later = Job::start(network);
    let stream = later.flow("a0", "b0");
    network.expect_through(&stream, "a1", "b1");
    stream.finish();
    faults.iter().for_each(|&fault| network.repair(fault));
    eventually("every address to answer", || {
        network.reachable_nics().len() == 4
    });
}

/// ARP decides at which NIC the traffic arrives at first, so only the outcome is checked.
fn leaves_a_silent_nic(network: &Network, hosts: Hosts) {
    hosts.apply(network);
    let job = Job::start(network);
    let stream = job.flow("a0", "b0");
    stream.expect_progress();
    network.inject(Fault::Silent("b0"));
    stream.expect_on("b1");
    stream.finish();
}

/// Each host has learnt the other's first NIC for both of its addresses.
fn link_local_addresses_get_round_arp_flux(network: &Network) {
    Hosts::with_rp_filter(2).apply(network);
    network.inject(Fault::Silent("a1"));
    network.inject(Fault::Silent("b1"));
    assert_eq!(network.reachable_nics().len(), 4);
    network.repair(Fault::Silent("a1"));
    network.repair(Fault::Silent("b1"));
    let (job, stream) = Job::running_with(network, LIGHT);
    job.expect_no_warning_but_of_standbys();
    network.inject(Fault::Silent("b0"));
    stream.expect_on("b1");
    stream.finish();
    let pause = job.migrations()[0].pause_ms;
    assert!(pause < 4000.0, "the failover waited {pause} ms for ARP");
}

fn the_second_nic_takes_over_once_the_first_is_down(network: &Network) {
    Hosts::with_rp_filter(1).apply(network);
    assert_eq!(network.reachable_nics().len(), 4);
    let (job, stream) = Job::running_with(network, LIGHT);
    expect_warning(&job.a, &[ADVICE, "rp_filter=1", "rule for its source"]);
    network.inject(Fault::Down("b0"));
    network.expect_through(&stream, "a0", "b1");
    network.inject(Fault::Down("a0"));
    network.expect_through(&stream, "a1", "b1");
    stream.finish();
}

fn a_nic_that_is_taken_down_causes_no_warning(network: &Network) {
    Hosts::with_rp_filter(2).apply(network);
    network.inject(Fault::Down("a1"));
    network.inject(Fault::Down("b1"));
    let (job, stream) = Job::running_with(network, LIGHT);
    stream.finish();
    job.expect_no_warning_but_of_standbys();
}

fn an_address_on_both_nics_is_no_shared_subnet(network: &Network) {
    Hosts::with_rp_filter(2).apply(network);
    for nic in ["a0", "a1"] {
        network.add_spare_address(nic);
    }
    let (job, stream) = Job::running_with(network, LIGHT);
    stream.finish();
    job.expect_no_warning();
}

fn one_port_for_each_rank_is_enough(network: &Network) {
    Hosts::with_rp_filter(2).arp_ignore().apply(network);
    let (job, first) = Job::linked(network, LIGHT);
    expect_warning(&job.a, &[ADVICE, "BRAID_PORTS"]);
    let neighbour = network.start_rank("b");
    let second = Stream::dial(network, (&job.a, &["a1"]), (&neighbour, &["b1"]), LIGHT);
    second.connected();
    assert_eq!(network.listeners("b").len(), 4);
    assert_eq!(neighbour.log().warnings(), [""; 0]);
    for stream in [first, second] {
        stream.carry_up_to(4);
        stream.finish();
    }
}

/// Soft-RoCE's packets pass `rp_filter` too, so the second ports work only by IPv6.
fn a_roce_job_does_no_harm(network: &Network) {
    Hosts::with_rp_filter(1).apply(network);
    assert_eq!(network.reachable_nics().len(), 4);
    let job = Job::start(network);
    for (from, to) in [("a0", "b0"), ("a1", "b1")] {
        let stream = job.open(&[from], &[to], LIGHT);
        stream.carry_up_to(8);
        stream.finish();
        assert_eq!(job.a.log().first_path("host-b").transport, "verbs");
    }
    assert_eq!(network.reachable_nics().len(), 4);
    if network.plan.ipv6 {
        let path = job.a.log().first_path("host-b");
        assert!(path.uses("a1") && path.uses("b1"), "{path:?}");
        job.expect_no_warning();
    } else {
        expect_warning(&job.a, &["which NCCL chose", "rp_filter"]);
        expect_warning(&job.a, &[ADVICE, "rp_filter=1"]);
    }
}
