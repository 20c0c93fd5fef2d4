//! The cases, by topic.

mod cluster;
mod control;
mod doctor;
mod failback;
mod failover;
mod one_sided;
mod outage;
mod settings;
mod setup;
mod soak;
mod status;
mod strangers;
mod streams;
mod striping;
mod trace;

use crate::case::Case;

/// The longest come first, so that the rest run beside them. A greedy one comes last.
pub fn all() -> Vec<Case> {
    let topics = [
        soak::cases(),
        failback::cases(),
        control::cases(),
        setup::cases(),
        striping::cases(),
        failover::cases(),
        one_sided::cases(),
        streams::cases(),
        outage::cases(),
        status::cases(),
        trace::cases(),
        settings::cases(),
        strangers::cases(),
        doctor::cases(),
        cluster::cases(),
    ];
    topics.into_iter().flatten().collect()
}
