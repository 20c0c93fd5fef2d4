//! What a schedule sets out to do: its messages, its hosts, its faults and its ending.

use super::steering::Congestion;
use super::world::{RX, TX, ms};
use crate::link::{Config, NegotiatedParams};
use crate::tests::pair::INLINE;
use crate::tests::random::Random;
use crate::{EAGER_LIMIT, EagerBudget, MAX_GROUP, MAX_RECEIVES, SLOTS};

const ALWAYS_EAGER: usize = INLINE.message as usize;
pub const LONGEST: usize = 600_000;
/// The two ends share one budget, as on a link within one process.
pub const EAGER_MEMORY: usize = 6 << 20;

pub struct Plan {
    /// The messages are in the order of their receives, so that a message's number is its slot.
    pub messages: Vec<Message>,
    pub tags: usize,
    pub max_group: usize,
    pub max_receives: usize,
    /// The receiver posts nothing until the sender has to wait for it.
    pub receiver_is_late: bool,
    pub receiver_stages: bool,
    pub sender_has_gpu: bool,
    pub has_single_socket: bool,
    /// TCP reports a round trip that calls for an eager window.
    pub is_long: bool,
    /// The side whose memory cannot travel over streams.
    pub needs_rdma: Option<usize>,
    /// The side that can open no paths at all.
    pub lacks_resources: Option<usize>,
    /// Many other links are migrating, so the permit for an idle link is slow to come.
    pub is_crowded: bool,
    pub rdma_nics: u8,
    pub tcp_nics: u8,
    /// The device is this many of the first NICs.
    pub rails: u8,
    pub config: Config,
    pub scenario: Scenario,
    /// With `None`, the paths give no samples.
    pub congestion: Option<Congestion>,
    /// A fault, or a sudden ending, is due when this many messages have been sent. The last is first.
    pub faults: Vec<usize>,
    pub ending: Option<Ending>,
    /// Only the test that removes the fence sets this to false.
    pub fences: bool,
}

#[derive(Clone, Copy)]
pub struct Message {
    pub tag: i32,
    pub len: u32,
    pub capacity: u32,
    pub from_gpu: bool,
    pub to_gpu: bool,
}

/// The kind of faults that a schedule has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scenario {
    /// Faults of every kind that a link outlives, often in the middle of a migration.
    Mixed,
    /// One such fault, from which the link has to recover quickly.
    OneFault,
    /// Processes are stopped for longer than the peer timeout, on a sound network.
    Stops,
    /// The link starts on shared memory, which may turn out to be of no use.
    SameMachine,
    /// Every route goes down for good.
    Blackout,
    /// Every RDMA route is lost for good, with a limit on the fallback to TCP.
    RdmaLost,
    /// A path gets an access error, and its adapter stays.
    AccessError,
    /// A path fails, and so does a fence.
    FenceFails,
    /// One end can open no paths at all.
    NoResources,
}

/// One process leaves before the other.
#[derive(Clone, Copy, Debug)]
pub struct Ending {
    pub side: usize,
    pub how: Departure,
    pub when: Moment,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Moment {
    /// The process's requests are done.
    Done,
    /// The process's requests are done, and one of the faults strikes just then.
    DoneInFault,
    /// The process leaves in place of one of the faults.
    Sudden,
    /// The sender has left its old paths, and has no new ones yet.
    Migration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Departure {
    Close,
    CloseAndExit,
    /// `_exit` or a signal, after the close.
    CloseAndKill,
    Exit,
    Kill,
    /// Memory is deregistered with a request in flight.
    Abort,
    /// The host loses its power.
    Vanish,
}

#[derive(Clone, Copy)]
enum Size {
    Empty,
    Tiny,
    Around(usize),
    Middling,
    Large,
}

impl Plan {
    pub fn new(random: &mut Random) -> Self {
        use Scenario::*;
        use Size::*;
        let all = [
            Empty,
            Tiny,
            Tiny,
            Tiny,
            Around(ALWAYS_EAGER),
            Around(EAGER_LIMIT),
            Large,
            Large,
        ];
        let mut mostly_tiny = [Tiny; 24];
        mostly_tiny[..2].copy_from_slice(&[Empty, Large]);
        let (sizes, count): (&[Size], _) = match random.below(40) {
            0 | 1 => (&mostly_tiny, SLOTS..=3 * SLOTS),
            2 => (&[Tiny], SLOTS..=2 * SLOTS),
            3 => (&[Middling, Middling, Tiny], 20..=60),
            4..12 => (&mostly_tiny, 20..=80),
            12..22 => (&[Large], 1..=12),
            _ => (&all, 1..=24),
        };
        let (count, tags) = (random.within(count), random.pick(&[1, 1, 2, 3, MAX_GROUP]));
        let (sender_has_gpu, receiver_stages) = (random.one_in(5), random.one_in(5));
        let messages = (0..count).map(|_| {
            let len = match random.pick(sizes) {
                Empty => 0,
                Tiny => random.within(1..=300),
                Around(limit) => random.within(limit - 1..=limit + 1),
                Middling => random.within(ALWAYS_EAGER..=EAGER_LIMIT),
                Large => random.within(EAGER_LIMIT + 1..=LONGEST),
            } as u32;
            Message {
                tag: random.below(tags) as i32,
                len,
                capacity: len + random.pick(&[0, 0, 1, 1 << 20]),
                from_gpu: sender_has_gpu && random.one_in(2),
                to_gpu: receiver_stages && random.one_in(2),
            }
        });
        let messages = messages.collect();
        let scenario = match random.below(64) {
            0..32 => Mixed,
            32..48 => OneFault,
            48..54 => Stops,
            54..56 => SameMachine,
            56..59 => Blackout,
            59..61 => RdmaLost,
            61 => AccessError,
            62 => FenceFails,
            _ => NoResources,
        };
        let may_end = matches!(scenario, Mixed | OneFault | Stops | SameMachine | Blackout);
        let ending = (may_end && !random.one_in(3)).then(|| Ending::new(random));
        let fault_count = match scenario {
            Mixed => random.below(7),
            Stops => random.within(1..=3),
            SameMachine => random.below(3),
            _ => 1,
        };
        let fault_count = match ending.map(|it| it.when) {
            Some(Moment::Sudden) => fault_count + 1,
            Some(Moment::DoneInFault) => fault_count.saturating_sub(1),
            _ => fault_count,
        };
        let mut faults: Vec<_> = (0..fault_count).map(|_| random.within(0..=count)).collect();
        faults.sort_unstable_by(|a, b| b.cmp(a));
        let (rdma_nics, tcp_nics) = match scenario {
            RdmaLost | AccessError => (2, 1),
            SameMachine => (0, 1),
            Mixed => random.pick(&[(0, 1), (0, 2), (0, 3), (1, 1), (1, 2), (3, 1), (2, 0)]),
            _ => random.pick(&[(0, 2), (0, 3), (1, 1), (2, 1), (3, 0)]),
        };
        let devices = if rdma_nics > 0 { rdma_nics } else { tcp_nics };
        let may_need_rdma = scenario == Mixed && rdma_nics > 0;
        let needs_rdma = (may_need_rdma && random.one_in(6)).then(|| random.pick(&[TX, RX]));
        // The peer infos do not tell of a NIC that is down, so a set-up without TCP would give up.
        let may_be_congested = scenario == Mixed && needs_rdma.is_none();
        Self {
            messages,
            tags,
            max_group: random.pick(&[1, 1, 3, MAX_GROUP]),
            max_receives: random.pick(&[1, 2, 8, MAX_RECEIVES, MAX_RECEIVES]),
            receiver_is_late: random.one_in(4),
            receiver_stages,
            sender_has_gpu,
            has_single_socket: random.one_in(10),
            is_long: random.one_in(2),
            needs_rdma,
            lacks_resources: (scenario == NoResources).then(|| random.pick(&[TX, RX])),
            is_crowded: scenario != RdmaLost && random.one_in(4),
            rdma_nics,
            tcp_nics,
            rails: random.pick(&[1, 1, 2, 3]).min(devices),
            config: config(scenario, rdma_nics > 0),
            scenario,
            congestion: (may_be_congested && random.one_in(if ending.is_some() { 5 } else { 2 }))
                .then(|| Congestion::new(random)),
            faults,
            ending,
            fences: true,
        }
    }

    /// A plan with no messages, no faults and no ending.
    pub fn quiet(rdma_nics: u8, tcp_nics: u8) -> Self {
        Self {
            messages: Vec::new(),
            tags: 1,
            max_group: 1,
            max_receives: 1,
            receiver_is_late: false,
            receiver_stages: false,
            sender_has_gpu: false,
            has_single_socket: false,
            is_long: false,
            needs_rdma: None,
            lacks_resources: None,
            is_crowded: false,
            rdma_nics,
            tcp_nics,
            rails: 1,
            config: config(Scenario::OneFault, rdma_nics > 0),
            scenario: Scenario::OneFault,
            congestion: None,
            faults: Vec::new(),
            ending: None,
            fences: true,
        }
    }
}

impl Ending {
    fn new(random: &mut Random) -> Self {
        use Departure::*;
        use Moment::*;
        let how = random.pick(&[
            Close,
            CloseAndExit,
            CloseAndExit,
            CloseAndKill,
            Exit,
            Exit,
            Exit,
            Kill,
            Kill,
            Abort,
            Vanish,
        ]);
        let moments: &[Moment] = match how {
            Abort | Vanish => &[Sudden, Sudden, Migration],
            _ => &[Done, Done, DoneInFault, DoneInFault, Sudden, Migration],
        };
        Self {
            side: random.pick(&[TX, RX]),
            how,
            when: random.pick(moments),
        }
    }
}

fn config(scenario: Scenario, has_rdma: bool) -> Config {
    let peer_timeout = match scenario {
        Scenario::Mixed => ms(40_000),
        Scenario::Stops | Scenario::Blackout => ms(4000),
        _ => ms(10_000),
    };
    Config {
        host: "the peer".into(),
        peer_timeout,
        path_timeout: ms(500),
        leaves_silent_paths: true,
        eager_budget: EagerBudget::new(EAGER_MEMORY as u64).into(),
        params: NegotiatedParams {
            may_use_rdma: has_rdma,
            may_use_tcp: true,
            may_use_shm: scenario == Scenario::SameMachine,
            may_use_cuda_ipc: false,
            is_one_process: false,
            tcp_is_fallback: has_rdma,
            fallback_limit: (scenario == Scenario::RdmaLost).then_some(ms(3000)),
            queue_pairs: 1,
            bulk_streams: 1,
        },
    }
}
