//! Which NICs are cabled together, and their addresses.

use std::time::Duration;

/// A host's letters and a digit, such as `a0`. After `z` comes `aa`.
pub type Nic = &'static str;

pub const SUBNETS: [&str; 3] = ["192.0.2", "198.51.100", "203.0.113"];
pub const DECOY_SUBNET: &str = "198.18.0";

#[derive(Clone, Copy)]
pub struct Plan {
    pub segments: &'static [&'static [Nic]],
    pub ipv6: bool,
    /// The NICs of the first segment get another address ahead of their own.
    pub decoys: bool,
    pub layout: Layout,
    /// For each rail, the delay between host a and the others, there and back.
    pub round_trips: [Duration; SUBNETS.len()],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layout {
    /// Each segment is a bridge with a subnet of its own. Nothing routes between them.
    Rails,
    /// All segments are one bridge, with one subnet.
    OneSubnet,
    /// Each segment is a bridge, on which each NIC has a /31 to the one router.
    Routed,
    /// Each of two segments is a subnet behind a leaf router, and this many spines join the leaves.
    Spines(usize),
    /// The first four segments are the cables of a ring, and a fifth is a LAN without RDMA.
    Ring,
}

impl Plan {
    pub const TRIANGLE: Self = Self::of(&[&["a0", "b0"], &["b1", "c0"], &["c1", "a1"]]);
    pub const THREE_HOSTS: Self = Self::of(&[&["a0", "b0", "c0"], &["a1", "b1", "c1"]]);

    /// Hosts a to d are on the first leaf, and e to h on the second.
    pub const FOUR_PAIRS_ON_FOUR_SPINES: Self =
        Self::leaves(&[&["a0", "b0", "c0", "d0"], &["e0", "f0", "g0", "h0"]], 4);

    /// Host a is on the first leaf, and b on the second.
    pub fn spines(count: usize) -> Self {
        Self::leaves(&[&["a0"], &["b0"]], count)
    }

    pub fn rails(count: usize) -> Self {
        const RAILS: &[&[Nic]] = &[&["a0", "b0"], &["a1", "b1"], &["a2", "b2"]];
        Self::of(&RAILS[..count])
    }

    pub fn one_subnet() -> Self {
        Self {
            layout: Layout::OneSubnet,
            ..Self::rails(2)
        }
    }

    /// Each host's port 1 leads to the next host's port 0.
    pub fn ring_and_lan() -> Self {
        const SEGMENTS: &[&[Nic]] = &[
            &["a1", "b0"],
            &["b1", "c0"],
            &["c1", "d0"],
            &["d1", "a0"],
            &["a9", "b9", "c9", "d9"],
        ];
        Self {
            layout: Layout::Ring,
            ..Self::of(SEGMENTS)
        }
    }

    pub fn ring() -> Self {
        let plan = Self::ring_and_lan();
        let segments = &plan.segments[..4];
        Self { segments, ..plan }
    }

    pub fn routed() -> Self {
        Self {
            layout: Layout::Routed,
            ..Self::rails(2)
        }
    }

    /// Each of the hosts is on both of two rails.
    pub fn cluster(hosts: u8) -> Self {
        Self::of_hosts(hosts, &[0, 1])
    }

    /// A cluster whose third segment is a management network without RDMA.
    pub fn managed_cluster(hosts: u8) -> Self {
        Self::of_hosts(hosts, &[0, 1, 9])
    }

    fn of_hosts(hosts: u8, rails: &[u8]) -> Self {
        let letter = |index: u8| char::from(b'a' + index);
        let nic = |host: u8, rail| -> Nic {
            let letters = (host / 26).checked_sub(1).into_iter().chain([host % 26]);
            format!("{}{rail}", String::from_iter(letters.map(letter))).leak()
        };
        let rail = |rail| &*Vec::from_iter((0..hosts).map(|host| nic(host, rail))).leak();
        Self::of(Vec::from_iter(rails.iter().map(rail)).leak()).without_ipv6()
    }

    /// Leaves each NIC one address, and no link-local one to fall back on.
    pub fn without_ipv6(self) -> Self {
        Self {
            ipv6: false,
            ..self
        }
    }

    pub fn with_decoys(self) -> Self {
        Self {
            decoys: true,
            ..self
        }
    }

    /// Puts host a at that distance from the others, on every rail.
    pub fn with_round_trip(self, round_trip: Duration) -> Self {
        (0..self.segments.len()).fold(self, |plan, rail| plan.with_round_trip_on(rail, round_trip))
    }

    pub fn with_round_trip_on(mut self, rail: usize, round_trip: Duration) -> Self {
        assert!(self.layout == Layout::Rails, "only rails can be distant");
        self.round_trips[rail] = round_trip;
        self
    }

    const fn of(segments: &'static [&'static [Nic]]) -> Self {
        Self {
            segments,
            ipv6: true,
            decoys: false,
            layout: Layout::Rails,
            round_trips: [Duration::ZERO; SUBNETS.len()],
        }
    }

    const fn leaves(segments: &'static [&'static [Nic]], spines: usize) -> Self {
        Self {
            ipv6: false,
            layout: Layout::Spines(spines),
            ..Self::of(segments)
        }
    }

    pub fn spine_count(self) -> usize {
        match self.layout {
            Layout::Spines(count) => count,
            _ => 0,
        }
    }

    /// The segments that have a delay, each with its round trip.
    pub fn distant_segments(self) -> impl Iterator<Item = (usize, Duration)> {
        let round_trips = self.round_trips.into_iter().enumerate();
        round_trips.filter(|(_, round_trip)| !round_trip.is_zero())
    }

    pub fn nics(self) -> impl Iterator<Item = Nic> {
        self.segments.iter().copied().flatten().copied()
    }

    pub fn nics_of(self, host: &str) -> Vec<Nic> {
        let mut nics: Vec<_> = self.nics().filter(|nic| host_of(nic) == host).collect();
        nics.sort();
        nics
    }

    pub fn hosts(self) -> Vec<&'static str> {
        let mut hosts: Vec<_> = self.nics().map(host_of).collect();
        hosts.sort();
        hosts.dedup();
        hosts
    }

    pub fn segment(self, nic: Nic) -> usize {
        self.segments
            .iter()
            .position(|nics| nics.contains(&nic))
            .unwrap()
    }

    pub fn address(self, nic: Nic) -> String {
        let (segment, host) = (self.segment(nic), usize::from(host_number(nic)));
        match self.layout {
            Layout::Rails | Layout::Spines(_) => address_in(SUBNETS[segment], nic),
            Layout::Ring if is_on_lan(nic) => address_in(SUBNETS[0], nic),
            Layout::Ring => address_in(&format!("10.10.{}", segment + 1), nic),
            Layout::OneSubnet => format!("{}.{}", SUBNETS[0], 100 * segment + host),
            Layout::Routed => format!("{}.{}", SUBNETS[segment], 2 * host + 1),
        }
    }

    pub fn prefix(self) -> u8 {
        match self.layout {
            Layout::Rails | Layout::OneSubnet | Layout::Spines(_) | Layout::Ring => 24,
            Layout::Routed => 31,
        }
    }

    pub fn gateway(self, nic: Nic) -> Option<String> {
        let subnet = SUBNETS[self.segment(nic)];
        match self.layout {
            Layout::Routed => Some(format!("{subnet}.{}", 2 * host_number(nic))),
            Layout::Spines(_) => Some(format!("{subnet}.254")),
            _ => None,
        }
    }

    /// The name of the bridge that the NIC is plugged into.
    pub fn bridge(self, nic: Nic) -> String {
        let segment = self.segment(nic);
        let is_distant = self.distant_segments().any(|(it, _)| it == segment);
        match self.layout {
            Layout::OneSubnet => "segment0".into(),
            _ if is_distant && host_of(nic) != "a" => format!("far{segment}"),
            _ => format!("segment{segment}"),
        }
    }

    pub fn hardware_address(self, nic: Nic) -> String {
        let (segment, host) = (self.segment(nic), host_number(nic));
        format!("02:00:00:00:{segment:02x}:{host:02x}")
    }
}

pub fn host_of(nic: Nic) -> &'static str {
    &nic[..nic.len() - 1]
}

/// Whether the NIC is on a LAN without RDMA.
pub fn is_on_lan(nic: Nic) -> bool {
    nic.ends_with('9')
}

pub fn address_in(subnet: &str, nic: Nic) -> String {
    format!("{subnet}.{}", host_number(nic))
}

pub fn host_number(nic: Nic) -> u8 {
    let letters = host_of(nic).bytes();
    letters.fold(0, |number, letter| 26 * number + (letter - b'a' + 1))
}
