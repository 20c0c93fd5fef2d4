//! How the schedules of four spread links share four spines, each a queue that serves in order.

use std::collections::VecDeque;

use super::random::{Random, for_each_seed};
use crate::schedule::Schedule;
use crate::{RAILS, Striping};

const SPINES: usize = 4;
/// As in NCCL, this many messages are open, and they leave the window in order.
const WINDOW: u64 = 8;
const MESSAGES: u64 = 4000;

struct Link {
    schedule: Schedule,
    spines: [usize; RAILS],
    acknowledged: [u64; RAILS],
    /// The unconfirmed chunks of each open message.
    chunks: [u32; WINDOW as usize],
    sent: u64,
    done: u64,
}

/// For each chunk in a spine's queue: when it will have passed, its link and its rail. A byte takes
/// one unit of time.
type Spine = VecDeque<(u64, usize, usize)>;

impl Link {
    /// The link has a flow on each spine.
    fn new(random: &mut Random) -> Self {
        let striping = Striping {
            min_chunk: u32::MAX,
            ..Striping::default()
        };
        let mut schedule = Schedule::new(striping.for_rails(RAILS));
        (0..RAILS).for_each(|rail| schedule.add_path(rail));
        let draws = std::iter::repeat_with(|| [(); RAILS].map(|()| random.below(SPINES)));
        let has_all = |spines: &[usize; RAILS]| (0..SPINES).all(|it| spines.contains(&it));
        Self {
            schedule,
            spines: draws.into_iter().find(has_all).unwrap(),
            acknowledged: [0; RAILS],
            chunks: Default::default(),
            sent: 0,
            done: 0,
        }
    }

    /// Fills the window as the fast path does, and returns the rail and the length of each chunk.
    fn send(&mut self, len: u32) -> Vec<(usize, u32)> {
        let mut booked = Vec::new();
        while self.sent < self.done + WINDOW {
            let (request, before) = ((self.sent % WINDOW) as u8, booked.len());
            if self.schedule.cuts(len, RAILS as u32) {
                let book = |rail, _, len| booked.push((rail, len));
                self.schedule.book_parts(request, len, (RAILS, 1), book);
            } else {
                let rail = self.schedule.soonest(RAILS, len);
                self.schedule.book_whole(rail, request, len);
                booked.push((rail, len));
            }
            self.chunks[usize::from(request)] = (booked.len() - before) as u32;
            self.sent += 1;
        }
        booked
    }

    fn acknowledge(&mut self, rail: usize) {
        self.acknowledged[rail] += 1;
        let confirmed = |request| self.chunks[usize::from(request)] -= 1;
        self.schedule
            .confirm(rail, self.acknowledged[rail], confirmed);
        self.schedule.end_round();
        while self.done < self.sent && self.chunks[(self.done % WINDOW) as usize] == 0 {
            self.done += 1;
        }
    }
}

/// What the slowest link delivers, as a share of a spine. A tick comes after each `tick` bytes of one.
fn slowest_share(len: u32, tick: u64, random: &mut Random) -> f64 {
    let mut links = [(); SPINES].map(|()| Link::new(random));
    let mut spines = [(); SPINES].map(|()| Spine::new());
    let (mut now, mut next_tick, end) = (0, tick, MESSAGES * u64::from(len));
    while now < end {
        for (index, link) in links.iter_mut().enumerate() {
            for (rail, len) in link.send(len) {
                let spine = &mut spines[link.spines[rail]];
                let start = spine.back().map_or(now, |last| last.0);
                spine.push_back((start + u64::from(len), index, rail));
            }
        }
        let busy = spines.iter_mut().filter(|spine| !spine.is_empty());
        let (time, link, rail) = busy.min_by_key(|it| it[0].0).unwrap().pop_front().unwrap();
        now = time;
        links[link].acknowledge(rail);
        if now >= next_tick {
            links.iter_mut().for_each(|link| link.schedule.age_rates());
            next_tick += tick;
        }
    }
    links.iter().map(|link| link.done).min().unwrap() as f64 / MESSAGES as f64
}

#[test]
fn each_link_gets_nine_tenths_of_a_spine() {
    for_each_seed("PROTOCOL_FABRICS", 20, |mut random| {
        // The first two sizes go whole, and the others in parts.
        for len in [16 << 10, 64 << 10, 128 << 10, 512 << 10] {
            for tick in [3 * u64::from(len), u64::MAX] {
                let share = slowest_share(len, tick, &mut random);
                assert!(
                    share >= 0.9,
                    "{share:.3} with {len} bytes, a tick of {tick}"
                );
            }
        }
    });
}
