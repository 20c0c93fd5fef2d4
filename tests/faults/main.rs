//! Breaks the network under the built library, and checks every byte that arrives.
//!
//! A test is named `TARGET::TOPIC::CASE`. It runs in a process of its own, the director, which
//! builds hosts and a switch out of namespaces, starts a rank on each host and gives it orders.
//! `scripts/test-soft-roce` runs the targets that need an RDMA stack, and `scripts/fault-table`
//! measures instead of asserting.

mod case;
mod cases;
mod crowd;
mod descriptors;
mod differential;
#[path = "../sanitizer/heap.rs"]
mod heap;
mod job;
mod journal;
mod launch;
mod network;
mod operator;
mod random;
mod rank;
mod stream;
mod table;
mod target;
#[path = "../doctor/visit.rs"]
mod visit;
mod wait;

use std::env;
use std::process::ExitCode;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::case::Run;
use crate::network::facilities;
use crate::target::Target;

/// Cases mostly wait, so more of them run at once than a small machine has cores.
const CASES_AT_ONCE: usize = 10;

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [rank::ROLE, host, target] => rank::serve(host, Target::named(target)),
        [launch::ROLE, name] => {
            let mut runs = [cases::all(), differential::cases(), table::cases()]
                .into_iter()
                .flat_map(Run::all);
            let run = runs.find(|run| run.name() == name);
            run.expect("the launcher names a known run").direct();
        }
        [cases::bootstrap::ROLE, id, exit] => cases::bootstrap::serve(id, exit),
        [facilities::ROLE] => facilities::try_all(),
        ["--table", ref options @ ..] => return table::print(options),
        _ => return test(),
    }
    ExitCode::SUCCESS
}

fn test() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(CASES_AT_ONCE);
    let show = arguments.nocapture;
    let trials = Run::all(cases::all()).map(|run| {
        Trial::ignorable_test(run.name(), move || match run.obstacle() {
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None => {
                let output = launch::launch(run)?;
                if show {
                    println!("{output}");
                }
                Ok(Completion::Completed)
            }
        })
    });
    let trials = trials.chain(differential::trials(show));
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
