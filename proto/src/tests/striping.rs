//! How the schedule shares messages among rails of unequal speed, in simulated time.

use std::collections::VecDeque;

use super::pair::INLINE;
use crate::schedule::{Remainder, Schedule};
use crate::{CHUNK_ALIGNMENT, PathId, Striping};

/// The transports' real striping, with the default settings.
const TCP: Striping = Striping {
    inline: Some(INLINE),
    min_chunk: 256 << 10,
    max_chunk: 1 << 20,
    chunks_per_path: 1,
    window: 8 << 20,
    maps: false,
};
const VERBS: Striping = Striping {
    inline: None,
    min_chunk: 2 << 20,
    max_chunk: 2 << 20,
    chunks_per_path: 1,
    window: 32 << 20,
    maps: false,
};
/// From a chunk's last byte to its acknowledgement, in microseconds.
const LATENCY: f64 = 20.0;
const LOADS: [(usize, u32); 3] = [(8, 512 << 10), (8, 1 << 20), (1, 16 << 20)];

struct Link {
    schedule: Schedule,
    /// For each path: when each chunk in flight will be acknowledged, and how many have been.
    paths: Vec<(VecDeque<f64>, u64)>,
    /// For each rail: when it has sent all that it was given.
    free_at: [f64; 2],
    now: f64,
    /// With `Some`, each message is striped at once, in this many parts for each rail.
    parts: Option<u32>,
}

fn remainder(request: u8, offset: u32, len: u32) -> Remainder {
    Remainder {
        request,
        offset,
        len,
        on_gpu: false,
        is_mapped: false,
        is_bulk: len > INLINE.message,
    }
}

impl Link {
    fn new(striping: Striping, paths_per_rail: usize) -> Self {
        let mut schedule = Schedule::new(striping.for_rails(2));
        let inline = striping.inline.map(|_| 0);
        let rails = inline
            .into_iter()
            .chain((0..2 * paths_per_rail).map(|path| path % 2));
        let paths = rails.map(|rail| schedule.add_path(rail)).count();
        Self {
            schedule,
            paths: vec![Default::default(); paths],
            free_at: [0.0; 2],
            now: 0.0,
            parts: None,
        }
    }

    fn direct(parts: u32) -> Self {
        Self {
            parts: Some(parts),
            ..Self::new(VERBS, 1)
        }
    }

    /// The paths and lengths of the next chunks, if there is room for any.
    fn book(&mut self, request: u8, offset: u32, len: u32) -> Option<Vec<(PathId, u32)>> {
        let Some(parts) = self.parts else {
            return Some(vec![self.schedule.book(remainder(request, offset, len))?]);
        };
        if !self.schedule.takes(2, parts) {
            return None;
        }
        let (mut chunks, mut end) = (Vec::new(), 0);
        (self.schedule).book_parts(request, len, (2, parts), |path, offset, len| {
            assert!(offset == end && offset.is_multiple_of(CHUNK_ALIGNMENT) && len > 0);
            end += len;
            chunks.push((path, len));
        });
        assert_eq!((end, chunks.len()), (len, 2 * parts as usize));
        Some(chunks)
    }

    /// Sends `mib` MiB, and returns the throughput as a fraction of the rails' summed speeds, which
    /// are in bytes per microsecond. As in NCCL, messages leave the window in order.
    fn efficiency(&mut self, mib: usize, speeds: [f64; 2], (window, len): (usize, u32)) -> f64 {
        let (count, began) = ((mib << 20) / len as usize, self.now);
        let (mut done, mut booking, mut offset) = (0, 0, 0);
        let mut chunks = vec![0; window];
        while done < count {
            while booking < count.min(done + window) {
                let request = (booking % window) as u8;
                let Some(booked) = self.book(request, offset, len) else {
                    break;
                };
                for (path, chunk) in booked {
                    let rail = self.schedule.rail_of(path);
                    self.free_at[rail] =
                        self.free_at[rail].max(self.now) + f64::from(chunk) / speeds[rail];
                    self.paths[path].0.push_back(self.free_at[rail] + LATENCY);
                    chunks[booking % window] += 1;
                    offset = (offset + chunk) % len;
                }
                booking += usize::from(offset == 0);
            }
            let (path, count) = self.next_acknowledgement();
            self.schedule.read(path, count, |_| ());
            let confirmed = |request| chunks[usize::from(request)] -= 1;
            self.schedule.delivered(path, count, confirmed).unwrap();
            self.schedule.end_round();
            while done < booking && chunks[done % window] == 0 {
                done += 1;
            }
        }
        count as f64 * f64::from(len) / (self.now - began) / (speeds[0] + speeds[1])
    }

    fn next_acknowledgement(&mut self) -> (PathId, u64) {
        let paths = self.paths.iter_mut().enumerate();
        let busy = paths.filter(|(_, path)| !path.0.is_empty());
        let (id, (times, count)) = busy.min_by(|a, b| a.1.0[0].total_cmp(&b.1.0[0])).unwrap();
        self.now = times.pop_front().unwrap();
        *count += 1;
        (id, *count)
    }
}

#[test]
fn unequal_rails_deliver_nine_tenths_of_their_sum() {
    for (striping, paths) in [(TCP, 1), (TCP, 2), (VERBS, 1), (VERBS, 2)] {
        for speeds in [[3e3, 3e3], [3e3, 1e3], [1e3, 3e3], [1e4, 1e3], [1e3, 1e4]] {
            for load in LOADS {
                let mut link = Link::new(striping, paths);
                // The first messages are split evenly, since nothing is known of the rails.
                link.efficiency(32, speeds, load);
                let share = link.efficiency(512, speeds, load);
                assert!(
                    share >= 0.9,
                    "{share:.3} of {speeds:?} with {load:?}, {paths} paths a rail, {striping:?}"
                );
            }
        }
    }
}

#[test]
fn one_share_of_each_message_keeps_unequal_rails_busy() {
    // With a single message in flight, the rails stand idle between two.
    for (load, least) in [
        ((8, 512 << 10), 0.9),
        ((4, 1 << 20), 0.9),
        ((8, 1 << 20), 0.9),
        ((1, 4 << 20), 0.85),
    ] {
        let mut shares = Vec::new();
        for speeds in [[3e3, 3e3], [3e3, 1e3], [1e3, 3e3], [1e4, 1e3], [1e3, 1e4]] {
            for parts in [1, 4] {
                let mut link = Link::direct(parts);
                // The second time, the rails have traded speeds.
                for (mib, speeds) in [(64, speeds), (512, [speeds[1], speeds[0]])] {
                    link.efficiency(mib, speeds, load);
                    shares.push(link.efficiency(256, speeds, load));
                }
            }
        }
        println!("{load:?}: {shares:.3?}");
        assert!(shares.iter().all(|&share| share >= least), "{load:?}");
    }
}

#[test]
fn no_part_is_empty_however_uneven_the_rails() {
    for speeds in [[1e5, 1.0], [1.0, 1e5]] {
        let mut link = Link::direct(4);
        link.efficiency(64, speeds, (8, 1 << 20));
        for len in [(64 << 10) + 1, 4 << 20, (4 << 20) - 1, 70_001] {
            assert!(link.book(0, 0, len).is_some());
        }
    }
}

#[test]
fn the_shares_follow_rails_that_trade_speeds() {
    for load in LOADS {
        let mut link = Link::new(VERBS, 1);
        link.efficiency(512, [3e3, 1e3], load);
        link.efficiency(256, [1e3, 3e3], load);
        let share = link.efficiency(256, [1e3, 3e3], load);
        assert!(share >= 0.9, "{share:.3} with {load:?}");
    }
}

#[test]
fn a_link_window_limits_what_a_wrong_estimate_costs() {
    let share_after_a_change = |window| {
        let mut link = Link::new(TCP, 1);
        link.efficiency(64, [1e4, 3e3], LOADS[0]);
        assert!(link.schedule.has_unequal_rails());
        link.schedule.link_window = window;
        link.efficiency(4, [1e4, 1e3], LOADS[0])
    };
    let shares = [None, Some(512 << 10)].map(share_after_a_change);
    assert!(shares[0] < 0.5 && shares[1] > 0.7, "{shares:?}");
}

#[test]
fn a_small_message_takes_one_path() {
    for striping in [TCP, VERBS] {
        for len in [0, 1, 4096, INLINE.message] {
            let rest = remainder(0, 0, len);
            assert_eq!(Link::new(striping, 2).schedule.book(rest), Some((0, len)));
        }
    }
}
