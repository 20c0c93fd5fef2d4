//! Many production [`SendMachine`](crate::link::SendMachine)s that steer at once, on a fabric with
//! rates, queues and loss. The simulation decides nothing for them.

mod cluster;
mod driver;
mod fabric;

use std::time::Duration;

use self::cluster::{Cluster, FULL_WINDOW, Layout, Report, Traffic};
use self::fabric::Transport;
use super::random::{Random, for_each_seed};
use crate::link::TRIAL_PERIOD;

/// A spine that never holds a flow back.
const AMPLE: f64 = 1e3;
/// What is left of a bad rail's rate, and its loss.
const FAULTS: [(f64, f64); 3] = [(0.33, 0.0), (0.01, 0.0), (0.6, 0.02)];

/// Runs each seed on both transports, with saturated links and with collectives.
fn for_each_job(seeds: u64, case: impl Fn(Transport, bool, &mut Random)) {
    for_each_seed("PROTOCOL_FABRICS", seeds, |mut random| {
        for transport in [Transport::Tcp, Transport::Rdma] {
            case(transport, true, &mut random);
            case(transport, false, &mut random);
        }
    });
}

/// Each rank sends to the next host over `channels` links.
fn ring(transport: Transport, hosts: usize, ranks: &[u8], channels: usize) -> Layout {
    let links = (0..hosts).flat_map(|host| vec![(host, (host + 1) % hosts); channels]);
    Layout {
        transport,
        hosts,
        nics: 2.max(ranks.len() as u8),
        ranks: ranks.into(),
        links: links.collect(),
        spines: vec![AMPLE],
    }
}

/// Each link has two hosts to itself, on different leaves.
fn pairs(transport: Transport, count: usize, spines: &[f64]) -> Layout {
    Layout {
        links: (0..count).map(|host| (host, count + host)).collect(),
        spines: spines.into(),
        ..ring(transport, 2 * count, &[0], 1)
    }
}

/// Collectives of 5 to 300 ms with computation between them, for `links` links on a NIC.
fn collectives(transport: Transport, links: usize, random: &mut Random) -> Traffic {
    let (step, steps) = random.pick(&[(0.005, 1), (0.01, 3), (0.02, 5), (0.1, 1), (0.03, 10)]);
    Traffic::Lockstep {
        bytes: step * transport.rate() / links as f64,
        steps,
        compute: step * f64::from(steps) * random.pick(&[0.1, 0.5, 1.0]),
    }
}

fn start(layout: Layout, is_saturated: bool, random: &mut Random) -> Cluster {
    let to_last = |link: &&(usize, usize)| link.1 == layout.hosts - 1;
    let traffic = match is_saturated {
        true => Traffic::Saturated,
        false => collectives(
            layout.transport,
            layout.links.iter().filter(to_last).count(),
            random,
        ),
    };
    println!(
        "{:?}, ranks on {:?}, {traffic:?}",
        layout.transport, layout.ranks
    );
    let mut cluster = Cluster::new(layout, Random::new(random.bits()));
    cluster.start(traffic, FULL_WINDOW);
    cluster
}

/// Runs a healthy job until its links know their speed, and returns that of the slowest.
fn clean_rate(cluster: &mut Cluster) -> f64 {
    let report = cluster.run(12.0);
    assert_eq!((report.moves, report.leaves), (0, 0));
    report.slowest
}

/// Runs for two trial periods. In each, a link may try one other rail and come back. A link that was
/// left alone on a bad rail, and so had more of it than before, may also try more flows, or leave late.
fn expect_settled(cluster: &mut Cluster) -> Report {
    let report = cluster.run(2.0 * TRIAL_PERIOD.as_secs_f64());
    assert!(report.moves <= 1 && report.most_migrations <= 6);
    report
}

fn expect_return(cluster: &mut Cluster, clean: f64) {
    cluster.set_rail(0, 1.0, 0.0);
    cluster.run(30.0);
    assert_eq!(cluster.links_away(), 0);
    let report = cluster.run(TRIAL_PERIOD.as_secs_f64());
    assert!(report.most_migrations == 0 && report.slowest > 0.97 * clean);
}

/// The message size, the pattern and the pace all change, at times within one window of samples.
#[test]
fn an_hour_of_healthy_traffic_makes_no_move() {
    for_each_job(1, |transport, shares_nics, random| {
        let ranks = match shares_nics {
            true => random.pick(&[&[0, 0][..], &[0, 0, 0]]),
            false => &[0, 1],
        };
        let mut layout = ring(transport, 3, ranks, 2);
        layout.links.extend([(0, 2), (1, 0), (2, 1)]);
        let mut cluster = Cluster::new(layout, Random::new(random.bits()));
        let mut spreads = 0;
        while cluster.time < 3600.0 {
            let is_ring = random.one_in(2);
            for link in &mut cluster.links {
                link.takes_part = !is_ring || link.hosts.1 == (link.hosts.0 + 1) % 3;
            }
            let traffic = match random.one_in(4) {
                true => Traffic::Saturated,
                false => collectives(transport, 2, random),
            };
            let window = random.pick(&[4e3, 64e3, 512e3, FULL_WINDOW, FULL_WINDOW]);
            cluster.start(traffic, window);
            let report = cluster.run(match cluster.time % 600.0 < 300.0 {
                true => random.pick(&[0.3, 2.0, 10.0, 30.0]),
                false => random.pick(&[0.03, 0.1, 0.1, 0.3]),
            });
            assert_eq!((report.moves, report.leaves), (0, 0));
            spreads += report.spreads as usize;
        }
        println!(
            "{spreads} trials of more flows by {} links",
            cluster.links.len()
        );
        assert!(spreads <= 2 * cluster.links.len());
    });
}

/// An adapter has all its writes on the wire. TCP's windows keep most of the bytes in the socket.
#[test]
fn a_distant_route_is_slow_only_once_it_builds_a_queue() {
    const DISTANCE: Duration = Duration::from_millis(20);
    for_each_seed("PROTOCOL_FABRICS", 1, |mut random| {
        for (transport, in_flight) in [(Transport::Rdma, 1.0), (Transport::Tcp, 0.25)] {
            let mut cluster = start(ring(transport, 2, &[0], 1), true, &mut random);
            cluster.set_distance(DISTANCE, in_flight * FULL_WINDOW);
            let report = cluster.run(30.0);
            assert_eq!((report.most_migrations, report.leaves), (0, 0));
            if transport == Transport::Tcp {
                cluster.queueing = DISTANCE;
                assert!(cluster.run(30.0).leaves > 0);
            }
        }
    });
}

#[test]
fn links_leave_a_bad_rail_for_an_idle_one_until_its_repair() {
    for (share, loss) in FAULTS {
        for_each_job(1, |transport, is_saturated, random| {
            let mut cluster = start(ring(transport, 8, &[0], 8), is_saturated, random);
            let clean = clean_rate(&mut cluster);
            cluster.set_rail(0, share, loss);
            let mut migrations = 0;
            if is_saturated {
                migrations += cluster.run(3.0).most_migrations;
                assert!(cluster.run(1.0).slowest > 0.9 * clean);
            }
            migrations += cluster.run(30.0).most_migrations;
            assert!(migrations <= 10);
            // The trials of the bad rail take the rest.
            assert!(expect_settled(&mut cluster).slowest > 0.95 * clean);
            expect_return(&mut cluster, clean);
        });
    }
}

/// On RDMA the losses show only as silence, which says nothing of the standby either.
#[test]
fn a_lossy_rail_is_not_left_for_a_far_slower_one() {
    for_each_job(1, |transport, is_saturated, random| {
        let mut cluster = start(pairs(transport, 1, &[AMPLE]), is_saturated, random);
        clean_rate(&mut cluster);
        cluster.set_rail(1, 0.0005, 0.0);
        cluster.set_rail(0, 0.6, 0.02);
        let report = cluster.run(40.0);
        assert!(report.leaves > 0 && report.moves == 0);
    });
}

/// The ranks whose NICs are taken must stay where they are, or each would push out the next.
#[test]
fn links_that_take_another_ranks_nic_set_off_no_cascade() {
    for (share, loss) in FAULTS {
        for_each_job(1, |transport, is_saturated, random| {
            let layout = match random.one_in(2) {
                true => ring(transport, 8, &[0, 1], 8),
                false => ring(transport, 4, &[0, 1, 2, 3], 4),
            };
            let mut cluster = start(layout, is_saturated, random);
            let clean = clean_rate(&mut cluster);
            cluster.set_rail(0, share, loss);
            assert!(cluster.run(40.0).most_migrations <= 12);
            // Half of a standby is about what the other faults leave, so links may go on with trials.
            if share < 0.1 {
                assert!(expect_settled(&mut cluster).slowest > 0.47 * clean);
            } else {
                let report = cluster.run(40.0);
                assert!(report.most_migrations <= 8 && report.most_moves <= 1);
            }
            let mut others = cluster.links.iter().filter(|link| link.home != 0);
            assert!(others.all(|link| !link.has_left_home));
            expect_return(&mut cluster, clean);
        });
    }
}

#[test]
fn links_stay_when_every_rail_is_congested() {
    for_each_job(3, |transport, is_saturated, random| {
        let ranks = random.pick(&[&[0][..], &[0, 1]]);
        let layout = ring(transport, 8, ranks, 8 / ranks.len());
        let mut cluster = start(layout, is_saturated, random);
        clean_rate(&mut cluster);
        (0..2).for_each(|nic| cluster.set_rail(nic, 0.25, 0.0));
        let report = cluster.run(100.0);
        assert!(report.moves == 0 && report.most_migrations <= 20);
        // The pauses between a link's trials of a standby have grown longer than this.
        let report = cluster.run(60.0);
        assert!(report.moves == 0 && report.most_migrations <= 5);
    });
}

#[test]
fn incast_causes_no_trial() {
    for_each_job(10, |transport, is_saturated, random| {
        let layout = Layout {
            links: (0..16).flat_map(|host| [(host, 16); 4]).collect(),
            ..ring(transport, 17, &[0], 1)
        };
        let mut cluster = start(layout, is_saturated, random);
        assert_eq!(cluster.run(30.0).most_migrations, 0);
    });
}

#[test]
fn a_slow_receiver_causes_no_trial() {
    for_each_job(1, |transport, is_saturated, random| {
        let mut cluster = start(ring(transport, 8, &[0], 8), is_saturated, random);
        clean_rate(&mut cluster);
        cluster.reading_rate = Some(transport.rate() / 80.0);
        cluster.start(Traffic::Saturated, FULL_WINDOW);
        let report = cluster.run(30.0);
        assert_eq!((report.moves, report.most_migrations), (0, 0));
    });
}

fn expect_no_trial_behind_a_return_queue(add_queue: fn(&mut Cluster)) {
    for_each_seed("PROTOCOL_FABRICS", 2, |mut random| {
        for transport in [Transport::Tcp, Transport::Rdma] {
            let mut cluster = start(ring(transport, 8, &[0], 1), true, &mut random);
            clean_rate(&mut cluster);
            add_queue(&mut cluster);
            cluster.set_rail(0, 0.2, 0.0);
            let report = cluster.run(30.0);
            assert_eq!((report.moves, report.leaves), (0, 0));
        }
    });
}

/// The queue holds the receiver's first answer for longer than a window lasts.
#[test]
fn a_long_queue_on_the_way_back_causes_no_trial() {
    expect_no_trial_behind_a_return_queue(|it| it.return_delay = 0.9);
}

#[test]
fn a_queue_on_the_way_back_that_runs_empty_causes_no_trial() {
    expect_no_trial_behind_a_return_queue(|it| {
        (it.return_delay, it.return_queue_runs_empty) = (0.2, true)
    });
}

#[test]
fn slow_firmware_does_not_hide_a_queue_on_the_way_back() {
    expect_no_trial_behind_a_return_queue(|it| (it.return_delay, it.counting_time) = (0.02, 0.08));
}

#[test]
fn a_pause_of_the_fabric_makes_no_move() {
    for_each_job(2, |transport, is_saturated, random| {
        let mut cluster = start(ring(transport, 8, &[0], 8), is_saturated, random);
        let clean = clean_rate(&mut cluster);
        cluster.pause(2.0);
        let report = cluster.run(10.0);
        assert_eq!((report.moves, report.leaves), (0, 0));
        assert!(report.slowest > 0.95 * clean);
    });
}

/// With one flow each, the slowest link would have half of a spine or less under nine seeds of ten.
#[test]
fn four_links_fill_four_spines() {
    for_each_job(20, |transport, is_saturated, random| {
        let mut cluster = start(pairs(transport, 4, &[0.5; 4]), is_saturated, random);
        let first = cluster.run(if is_saturated { 10.0 } else { 40.0 });
        let report = cluster.run(20.0);
        assert_eq!(first.moves + report.moves, 0);
        assert!(first.most_migrations <= 5 && report.most_migrations <= 2);
        assert!(report.slowest > 0.88 * cluster.rate_at(0.5 * transport.rate()));
    });
}

#[test]
fn many_links_settle_on_the_spines() {
    for (spines, fair_share) in [(&[8.0; 8][..], 1.0), (&[1.0; 16], 0.25)] {
        for_each_job(1, |transport, is_saturated, random| {
            let mut cluster = start(pairs(transport, 64, spines), is_saturated, random);
            let (first, last) = (cluster.run(40.0), cluster.run(20.0));
            assert!(first.most_migrations <= 10 && last.most_migrations <= 3);
            assert_eq!(last.moves, 0);
            assert!(last.slowest > 0.7 * cluster.rate_at(fair_share * transport.rate()));
        });
    }
}

#[test]
fn two_unequal_cables_deliver_their_sum() {
    for_each_job(10, |transport, is_saturated, random| {
        let mut cluster = start(pairs(transport, 1, &[0.5, 0.125]), is_saturated, random);
        cluster.run(if is_saturated { 3.0 } else { 30.0 });
        let report = cluster.run(20.0);
        assert!(report.slowest > 0.9 * cluster.rate_at(0.625 * transport.rate()));
    });
}
