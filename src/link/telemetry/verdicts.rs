//! Combines what the links on one route have found it to be.

use std::time::{Duration, Instant};

use crate::protocol::link::RouteReading;
use crate::protocol::shared_meter::READING_LIFETIME;
use crate::telemetry::reading_of;
use crate::telemetry::report::{Condition, Path};

/// A link's verdict no longer counts once another link on the route has one that is this much later.
const OUTDATED: Duration = Duration::from_secs(5);
/// A report lists as many flows as one spread link has.
const LISTED_FLOWS: usize = 8;

/// Gives the path the worst of the current verdicts, and their slowest flows.
pub fn add_to(path: &mut Path, verdicts: &[&RouteReading], now: Instant) {
    let latest = verdicts.iter().filter_map(|it| it.renewed).max();
    let is_current = |time| now < time + READING_LIFETIME && Some(time + OUTDATED) > latest;
    let current = || (verdicts.iter()).filter(|it| it.renewed.is_some_and(is_current));
    path.condition = current().map(|it| Condition::from(it.condition)).max();
    let mut flows: Vec<_> = current().flat_map(|it| &it.flows).collect();
    flows.retain(|(time, _)| is_current(*time));
    flows.sort_by(|a, b| a.1.rate.total_cmp(&b.1.rate));
    path.measured_flows = flows.len() as u32;
    let slowest = flows.into_iter().take(LISTED_FLOWS);
    path.slowest_flows = slowest.copied().map(reading_of).collect();
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::info::Fabric;
    use crate::protocol::link::Condition::{Slow, Sound};
    use crate::protocol::meter::Reading;
    use crate::protocol::route::{Route, RouteEnd};
    use crate::telemetry::report::{Direction, Transport};

    /// Each link is its condition, its rate, and the second at which it was last measured.
    fn path_at(second: u64, links: &[(crate::protocol::link::Condition, u32, u64)]) -> Path {
        let start = Instant::now();
        let at = |second| start + Duration::from_secs(second);
        let ip = std::net::Ipv4Addr::LOCALHOST.into();
        let end = RouteEnd { nic: None, ip };
        let verdict = |&(condition, rate, second): &(_, u32, _)| {
            let reading = Reading {
                rate: rate.into(),
                delay: Duration::ZERO,
                loss: None,
            };
            RouteReading {
                route: Route {
                    fabric: Fabric::Ip,
                    roce_v1: false,
                    class: 0,
                    from: end,
                    to: end,
                },
                condition,

                renewed: Some(at(second)),
                flows: vec![(at(second), reading)],
            }
        };
        let verdicts: Vec<_> = links.iter().map(verdict).collect();
        let mut path = Path::new(Direction::Send, Transport::Tcp, Default::default());
        add_to(&mut path, &Vec::from_iter(&verdicts), at(second));
        path
    }

    #[test]
    fn a_link_that_has_long_been_idle_says_nothing() {
        assert_eq!(
            path_at(59, &[(Slow, 1, 0)]).condition,
            Some(Condition::Slow)
        );
        let path = path_at(61, &[(Slow, 1, 0)]);
        assert_eq!((path.condition, path.measured_flows), (None, 0));
    }

    #[test]
    fn a_later_verdict_replaces_an_idle_links() {
        let condition = |links| path_at(20, links).condition.unwrap();
        assert_eq!(condition(&[(Slow, 1, 19), (Sound, 9, 20)]), Condition::Slow);
        assert_eq!(condition(&[(Slow, 1, 9), (Sound, 9, 20)]), Condition::Sound);
    }

    #[test]
    fn only_the_slowest_flows_are_listed() {
        let links: Vec<_> = (1..=1000).rev().map(|rate| (Sound, rate, 0)).collect();
        let path = path_at(0, &links);
        let rates = path.slowest_flows.iter().map(|it| it.bytes_per_second);
        assert!(rates.eq((1..=8).map(f64::from)) && path.measured_flows == 1000);
    }
}
