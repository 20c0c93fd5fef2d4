//! A job and its faults, as a list of timed events that a seed repeats.

use std::time::Duration;

use testkit::rank::{Exit, Mix};
use testkit::{KIB, MIB, Random};

use crate::network::{Fault, Loss, Nic};

/// In milliseconds: when the ranks connect, when traffic starts, and when its last messages go.
const SET_UP: usize = 100;
const TRAFFIC: usize = 300;
const LAST_MESSAGES: usize = 900;

#[derive(Debug)]
pub struct Schedule {
    pub rails: usize,
    /// Host b also sends to host a.
    pub is_two_way: bool,
    /// The rank that is short of descriptors, so that each link gets a single socket.
    pub short_rank: Option<usize>,
    pub mix: Mix,
    /// How many groups of messages each link carries.
    pub groups: u64,
    /// In the order of their times. Every fault is repaired, and every stopped rank resumed.
    pub events: Vec<(Duration, Action)>,
}

/// Ranks are 0 for host a, and 1 for host b.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Connect,
    Allow(usize, u64),
    /// The rank does the last groups, pauses, and leaves.
    Leave(usize, Duration, Exit),
    Inject(Fault),
    Repair(Fault),
    Signal(usize, libc::c_int),
    /// All connections of that NIC's host.
    Reset(Nic),
}

impl Schedule {
    pub fn new(seed: u64, has_resets: bool) -> Self {
        let random = &mut Random(2 * seed + u64::from(has_resets));
        let mut schedule = Self {
            rails: random.pick(&[1, 2]),
            is_two_way: random.below(3) == 0,
            short_rank: Some(random.below(10)).filter(|&rank| rank < 2),
            mix: random.pick(&[
                Mix::Only(KIB),
                Mix::Only(20 * KIB),
                Mix::Only(100 * KIB),
                Mix::UpTo(64 * KIB),
                Mix::UpTo(MIB),
            ]),
            groups: 10 + random.below(30) as u64,
            events: Vec::new(),
        };
        schedule.at(SET_UP, Action::Connect);
        // `_exit` leaves the only copy of a message with the kernel, where a reset destroys it.
        let exits: &[Exit] = if has_resets {
            &Exit::ORDERLY
        } else {
            &Exit::ALL
        };
        let early_groups = schedule.groups - random.pick(&[1, 1, 2, 8]);
        let mut moments = vec![SET_UP, SET_UP, TRAFFIC];
        for rank in 0..2 {
            schedule.at(
                random.pick(&[SET_UP, TRAFFIC]),
                Action::Allow(rank, early_groups),
            );
            // One rank is often ahead of the other, and may be gone before that one has posted.
            let last = LAST_MESSAGES - 100 + random.pick(&[0, 100, 100, 400]);
            let pause = random.pick(&[0, 0, 0, 20, 600]);
            let leave = Action::Leave(rank, milliseconds(pause), random.pick(exits));
            schedule.at(last, leave);
            moments.extend([last, last + pause]);
        }
        for _ in 0..1 + random.below(4) {
            let start = near(random, &moments);
            schedule.add_fault(random, start);
        }
        for _ in 0..usize::from(has_resets) * (1 + random.below(3)) {
            let (start, nic) = (near(random, &moments), schedule.any_nic(random));
            match random.below(4) {
                0 => schedule.during(random, start, Fault::ResetAfter(nic, 0)),
                1 => {
                    let packets = random.below(40) as u32;
                    schedule.during(random, start, Fault::ResetAfter(nic, packets));
                }
                _ => schedule.at(start, Action::Reset(nic)),
            }
        }
        schedule.events.sort_by_key(|event| event.0);
        schedule
    }

    fn add_fault(&mut self, random: &mut Random, start: usize) {
        let nic = self.any_nic(random);
        let loss = Loss {
            percent: random.pick(&[5, 20, 50]),
            after: 0,
        };
        // A count of packets reaches into the middle of an exchange, which a time cannot.
        let late_silence = Loss {
            percent: 100,
            after: random.below(40),
        };
        let faults = match random.below(13) {
            0 => vec![Fault::Silent(nic)],
            1 => vec![Fault::Deaf(nic)],
            2 => vec![Fault::Mute(nic)],
            3 => vec![Fault::LossTo(nic, late_silence)],
            4 => vec![Fault::LossFrom(nic, late_silence)],
            5 => vec![Fault::LossTo(nic, loss), Fault::LossFrom(nic, loss)],
            6 => vec![Fault::Down(nic)],
            7 => vec![Fault::Unplugged(nic)],
            8..11 => {
                let fault = random.pick(&[Fault::Silent, Fault::Deaf, Fault::Mute]);
                ["b0", "b1"][..self.rails]
                    .iter()
                    .map(|nic| fault(nic))
                    .collect()
            }
            _ => {
                let rank = random.below(2);
                self.at(start, Action::Signal(rank, libc::SIGSTOP));
                return self.at(start + length(random), Action::Signal(rank, libc::SIGCONT));
            }
        };
        for fault in faults {
            self.during(random, start, fault);
        }
    }

    /// Mostly one on the rail that NCCL has chosen.
    fn any_nic(&self, random: &mut Random) -> Nic {
        random.pick(&["a0", "b0", "a0", "b0", "a1", "b1"][..2 + 2 * self.rails])
    }

    fn during(&mut self, random: &mut Random, start: usize, fault: Fault) {
        self.at(start, Action::Inject(fault));
        self.at(start + length(random), Action::Repair(fault));
    }

    fn at(&mut self, time: usize, action: Action) {
        self.events.push((milliseconds(time), action));
    }
}

/// Mostly just before or after one of the moments, and otherwise any time.
fn near(random: &mut Random, moments: &[usize]) -> usize {
    match random.below(5) {
        0 => random.below(3000),
        1 => random.pick(moments) + random.below(20),
        _ => random.pick(moments) - random.below(50),
    }
}

fn length(random: &mut Random) -> usize {
    let longest = random.pick(&[200, 1000, 1000, 3000, 3000, 8000]);
    20 + random.below(longest)
}

fn milliseconds(count: usize) -> Duration {
    Duration::from_millis(count as u64)
}
