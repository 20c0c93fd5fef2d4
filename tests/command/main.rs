//! The `braid` command, used as its users do.
//!
//! This binary is also the job: with `--as ROLE` it plays a part of [`job`].

mod bench;
mod check;
mod doctor;
mod env;
mod job;
mod layout;
mod links;
mod merged;
mod metrics;
mod profiles;
mod prometheus;
mod ranks;
mod run;
mod status;
mod top;

use testkit::{poll_slowly, suite};

fn main() {
    if let [_, flag, role] = &Vec::from_iter(std::env::args())[..]
        && flag == "--as"
    {
        return job::play(role);
    }
    poll_slowly();
    // The first mostly waits, so the others run meanwhile.
    let modules = [
        ("prometheus", prometheus::cases()),
        ("status", status::cases()),
        ("merged", merged::cases()),
        ("check", check::cases()),
        ("top", top::cases()),
        ("run", run::cases()),
        ("links", links::cases()),
        ("env", env::cases()),
        ("profiles", profiles::cases()),
        ("metrics", metrics::cases()),
        ("doctor", doctor::cases()),
        ("doctor::strangers", doctor::strangers::cases()),
        ("bench", bench::cases()),
        ("bench::gpu", bench::gpu::cases()),
    ];
    suite::run(modules.map(|(name, cases)| (name, cases, false)), Some(4));
}
