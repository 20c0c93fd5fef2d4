//! Breaks the network under the built library, and checks every byte that arrives.
//!
//! A test is named `TARGET::TOPIC::CASE`. It runs in a process of its own, the director, which
//! builds hosts and a switch out of namespaces, starts a rank on each host and gives it orders.
//! `scripts/test-soft-roce` runs the targets that need an RDMA stack, and `scripts/fault-table`
//! measures instead of asserting.

mod case;
mod cases;
mod crowd;
mod culprit;
mod differential;
mod job;
mod network;
mod operator;
mod stream;
mod table;
mod target;

use testkit::{Case, poll_slowly, rank, suite};

use crate::case::Run;
use crate::network::facilities;

/// Cases mostly wait, so more of them run at once than a small machine has cores.
const CASES_AT_ONCE: usize = 10;

fn main() {
    poll_slowly();
    match suite::requested_case().as_deref() {
        Some(rank::ROLE) => rank::serve(),
        Some(cases::bootstrap::ROLE) => cases::bootstrap::serve(),
        Some(facilities::ROLE) => facilities::try_all(),
        Some(name) => {
            let all = [cases::all(), differential::cases(), table::cases()];
            let mut runs = all.into_iter().flat_map(Run::all);
            runs.find(|run| run.name() == name).unwrap().direct();
        }
        None => match &Vec::from_iter(std::env::args())[1..] {
            [flag, rounds, filter] if flag == "--table" => table::print(rounds, filter),
            _ => test(),
        },
    }
}

fn test() {
    let case = |run: Run| {
        let launch = move || run.launch().map(|output| vec![output]);
        Case::launched(run.name(), launch).needs(move || run.obstacle())
    };
    let cases = Run::all(cases::all()).map(case);
    suite::run_cases(
        cases.chain(differential::comparisons()),
        Some(CASES_AT_ONCE),
    );
}
