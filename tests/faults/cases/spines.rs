//! Two leaves are joined by equal-cost spines, of which one dies while the routes stay.

use testkit::rank::Mix;
use testkit::{KIB, eventually};

use crate::case::Case;
use crate::job::Job;
use crate::network::{Fault, Network, Plan, host_of};
use crate::stream::Stream;
use crate::target::Target;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new(a_link_leaves_a_dead_spine).cabled(Plan::spines(4)),
        Case::new(the_seed_decides_which_spines_carry_four_links)
            .cabled(Plan::FOUR_PAIRS_ON_FOUR_SPINES)
            .on(&[
                Target::Tcp,
                Target::NcclSocket,
                Target::Verbs,
                Target::NcclIb,
            ]),
    ]
}

const STEADY: Mix = Mix::Only(32 * KIB);

/// The spine that carries most of the traffic from now on.
fn busiest_spine(stream: &Stream) -> usize {
    let before = stream.network.spine_bytes();
    stream.expect_progress();
    let after = stream.network.spine_bytes();
    let spines = 0..after.len();
    spines.max_by_key(|&it| after[it] - before[it]).unwrap()
}

fn a_link_leaves_a_dead_spine(network: &Network) {
    let (_job, stream) = Job::running_with(network, STEADY);
    let spine = busiest_spine(&stream);
    network.limit_spine(spine, network.spine_rate() / 2);
    network.inject(Fault::DeadSpine(spine));
    stream.expect_progress();
    assert_ne!(busiest_spine(&stream), spine);
    stream.finish();
}

/// This checks the network itself, on which the other cases and the fault table rely.
fn the_seed_decides_which_spines_carry_four_links(network: &Network) {
    let [from, to] = [0, 1].map(|leaf| network.plan.segments[leaf]);
    let dial = |(&from, &to)| {
        let [a, b] = [from, to].map(|nic| network.start_rank(host_of(nic)));
        Stream::dial(network, (&a, &[from]), (&b, &[to]), STEADY)
    };
    let streams: Vec<_> = from.iter().zip(to).map(dial).collect();
    for stream in &streams {
        stream.connected();
        stream.flow();
    }
    let mut seed = 0;
    eventually("every spine to carry data", || {
        seed += 1;
        network.set_hash_seed(seed);
        streams.iter().for_each(Stream::expect_progress);
        network.spine_bytes().iter().all(|&bytes| bytes > 200_000)
    });
    streams.iter().for_each(|stream| _ = stream.finish());
}
