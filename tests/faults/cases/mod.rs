//! The cases, by topic.

mod afterwards;
pub mod bootstrap;
mod check;
mod cluster;
mod control;
mod distance;
mod doctor;
mod drain;
mod eager_window;
mod endings;
mod failback;
mod failover;
mod job_view;
mod late_nics;
mod one_sided;
mod one_subnet;
mod outage;
mod readings;
mod routed;
mod settings;
mod setup;
mod slow_paths;
pub mod slow_rails;
mod soak;
pub mod spines;
pub mod spreading;
mod status;
mod stops;
mod strangers;
mod streams;
mod striping;
mod switchless;
mod trace;

use crate::case::Case;

/// The longest come first, so that the rest run beside them. A greedy one comes last.
pub fn all() -> Vec<Case> {
    let topics = [
        outage::cases(),
        check::cases(),
        slow_rails::cases(),
        spreading::cases(),
        readings::cases(),
        soak::cases(),
        job_view::cases(),
        slow_paths::cases(),
        drain::cases(),
        distance::cases(),
        endings::cases(),
        bootstrap::cases(),
        stops::cases(),
        failback::cases(),
        control::cases(),
        setup::cases(),
        striping::cases(),
        failover::cases(),
        one_subnet::cases(),
        routed::cases(),
        switchless::cases(),
        spines::cases(),
        late_nics::cases(),
        one_sided::cases(),
        streams::cases(),
        status::cases(),
        afterwards::cases(),
        trace::cases(),
        settings::cases(),
        strangers::cases(),
        doctor::cases(),
        eager_window::cases(),
        cluster::cases(),
    ];
    let cases = topics.into_iter().flatten();
    cases.map(Case::allow_for_emulation).collect()
}
