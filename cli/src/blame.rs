//! Finds the fewest parts of a network that explain the bad paths between its NICs.

use std::collections::{BTreeMap, BTreeSet};

/// A NIC, by the caller's numbers for its host and for the NIC on that host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Nic {
    pub host: usize,
    pub index: usize,
}

/// What is known of the path from one NIC to another.
#[derive(Clone, Copy)]
pub struct Observation {
    pub from: Nic,
    pub to: Nic,
    pub rail: usize,
    pub is_bad: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspect {
    /// Nearly every path of the rail is bad.
    Rail(usize),
    /// Each of the host's NICs is a suspect, with the same fault.
    Host(usize),
    /// The NIC is bad with several others, which are sound with the rest.
    Nic(Nic),
    /// The observations cannot tell these two NICs, or what lies between them, apart.
    Path(Nic, Nic),
}

impl Suspect {
    pub fn explains(self, path: &Observation) -> bool {
        let ends = [path.from, path.to];
        match self {
            Self::Rail(rail) => path.rail == rail,
            Self::Host(host) => ends.iter().any(|nic| nic.host == host),
            Self::Nic(nic) => ends.contains(&nic),
            Self::Path(a, b) => ends == [a, b] || ends == [b, a],
        }
    }
}

/// Returns each suspect with the positions of the bad paths that it explains. No path is there twice.
/// `fault` tells what is wrong with the path at a position, and a greater fault is a worse one.
pub fn explain<F: Ord>(
    paths: &[Observation],
    fault: impl Fn(usize) -> F,
) -> Vec<(Suspect, Vec<usize>)> {
    let mut by_nic = BTreeMap::<Nic, Vec<usize>>::new();
    for (at, path) in paths.iter().enumerate() {
        (by_nic.entry(path.from).or_default()).push(at);
        (by_nic.entry(path.to).or_default()).push(at);
    }
    let mut open: BTreeSet<_> = (0..paths.len()).filter(|&at| paths[at].is_bad).collect();
    let mut found = Vec::new();
    let mut blame = |suspect: Suspect, open: &mut BTreeSet<usize>| {
        let (explained, rest) = open.iter().partition(|&&at| suspect.explains(&paths[at]));
        *open = rest;
        found.push((suspect, Vec::from_iter::<BTreeSet<usize>>(explained)));
    };
    let rails: BTreeSet<_> = open.iter().map(|&at| paths[at].rail).collect();
    for rail in rails.into_iter().filter(|&rail| is_bad_rail(paths, rail)) {
        blame(Suspect::Rail(rail), &mut open);
    }
    loop {
        let ends: BTreeSet<_> = open
            .iter()
            .flat_map(|&at| [paths[at].from, paths[at].to])
            .collect();
        let scored = ends
            .into_iter()
            .map(|nic| (bad_partners(nic, &by_nic[&nic], paths, &open), nic));
        match scored.max() {
            Some((2.., nic)) => blame(Suspect::Nic(nic), &mut open),
            _ => break,
        }
    }
    while let Some(&at) = open.first() {
        blame(Suspect::Path(paths[at].from, paths[at].to), &mut open);
    }
    merge_hosts(found, by_nic.into_keys(), fault)
}

/// One bad NIC makes every path of a small rail bad too, so the bad paths must share none.
fn is_bad_rail(paths: &[Observation], rail: usize) -> bool {
    let (bad, sound): (Vec<&Observation>, Vec<_>) =
        (paths.iter().filter(|path| path.rail == rail)).partition(|path| path.is_bad);
    let is_shared = |nic| bad.iter().all(|path| Suspect::Nic(nic).explains(path));
    bad.len() > 9 * sound.len() && !is_shared(bad[0].from) && !is_shared(bad[0].to)
}

/// With how many NICs this one has unexplained bad paths, counting only a direction in which it is
/// mostly bad. A port can be slow or lossy in one direction alone.
fn bad_partners(nic: Nic, own: &[usize], paths: &[Observation], open: &BTreeSet<usize>) -> usize {
    let mut partners = BTreeSet::new();
    for is_sending in [true, false] {
        let own = own
            .iter()
            .filter(|&&at| (paths[at].from == nic) == is_sending);
        let sound = own.clone().filter(|&&at| !paths[at].is_bad).count();
        let bad: Vec<_> = own
            .filter(|at| open.contains(at))
            .map(|&at| paths[at])
            .collect();
        if bad.len() >= 2 * sound {
            partners.extend(
                bad.iter()
                    .map(|it| if is_sending { it.to } else { it.from }),
            );
        }
    }
    partners.len()
}

fn merge_hosts<F: Ord>(
    mut found: Vec<(Suspect, Vec<usize>)>,
    nics: impl Iterator<Item = Nic>,
    fault: impl Fn(usize) -> F,
) -> Vec<(Suspect, Vec<usize>)> {
    for own in Vec::from_iter(nics).chunk_by(|a, b| a.host == b.host) {
        let is_own =
            |it: &(Suspect, _)| matches!(it.0, Suspect::Nic(nic) if nic.host == own[0].host);
        let worst = |(_, paths): &(_, Vec<usize>)| paths.iter().map(|&at| fault(at)).max();
        let faults = Vec::from_iter(found.iter().filter(|it| is_own(it)).map(worst));
        if own.len() > 1 && faults.len() == own.len() && faults.iter().all(|it| *it == faults[0]) {
            let paths = found
                .extract_if(.., |it| is_own(it))
                .flat_map(|it| it.1)
                .collect();
            found.push((Suspect::Host(own[0].host), paths));
        }
    }
    found.sort_by_key(|(_, paths)| std::cmp::Reverse(paths.len()));
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nic(host: usize, index: usize) -> Nic {
        Nic { host, index }
    }

    fn suspects(hosts: usize, is_bad: impl Fn(Nic, Nic) -> bool) -> Vec<Suspect> {
        let found = explain(&observations(hosts, is_bad), |_| ());
        found.into_iter().map(|it| it.0).collect()
    }

    /// Each NIC of two rails sends to the hosts one and three places on.
    fn observations(hosts: usize, is_bad: impl Fn(Nic, Nic) -> bool) -> Vec<Observation> {
        let mut paths = Vec::new();
        for (rail, host) in (0..2).flat_map(|rail| (0..hosts).map(move |host| (rail, host))) {
            for distance in [1, 3].into_iter().filter(|&it| it < hosts) {
                let (from, to) = (nic(host, rail), nic((host + distance) % hosts, rail));
                let is_bad = is_bad(from, to);
                paths.push(Observation {
                    from,
                    to,
                    rail,
                    is_bad,
                });
            }
        }
        paths
    }

    #[test]
    fn nics_with_different_faults_do_not_make_their_host_a_suspect() {
        let paths = observations(8, |_, b| b.host == 2);
        let found = explain(&paths, |at| paths[at].rail);
        let found = Vec::from_iter(found.into_iter().map(|it| it.0));
        assert_eq!(found, [1, 0].map(|it| Suspect::Nic(nic(2, it))));
    }

    #[test]
    fn each_kind_of_culprit_is_named_alone() {
        assert_eq!(suspects(8, |_, _| false), []);
        for host in 0..8 {
            let bad = nic(host, 1);
            assert_eq!(
                suspects(8, |a, b| a == bad || b == bad),
                [Suspect::Nic(bad)]
            );
            assert_eq!(suspects(8, |_, b| b == bad), [Suspect::Nic(bad)]);
            assert_eq!(suspects(8, |a, _| a == bad), [Suspect::Nic(bad)]);
            assert_eq!(suspects(8, |_, b| b.host == host), [Suspect::Host(host)]);
        }
        assert_eq!(suspects(8, |a, _| a.index == 0), [Suspect::Rail(0)]);
        let ends = (nic(2, 0), nic(5, 0));
        assert_eq!(
            suspects(8, |a, b| (a, b) == ends),
            [Suspect::Path(ends.0, ends.1)]
        );
    }

    #[test]
    fn two_bad_nics_leave_their_common_partners_unblamed() {
        for other in 1..8 {
            let bad = [nic(0, 0), nic(other, 0)];
            let found = suspects(8, |a, b| bad.contains(&a) || bad.contains(&b));
            assert!(
                found.len() == 2 && bad.iter().all(|&it| found.contains(&Suspect::Nic(it))),
                "{found:?}"
            );
        }
    }

    #[test]
    fn two_hosts_cannot_tell_which_end_is_bad() {
        assert_eq!(
            suspects(2, |a, _| a.index == 1),
            [Suspect::Path(nic(0, 1), nic(1, 1))]
        );
    }
}
