//! The `main` of every suite.

use std::env;
use std::ffi::OsStr;
use std::process::Command;

use libtest_mimic::{Arguments, Completion, Trial};

use crate::job::{Job, Verdict};
use crate::mock::Gpu;
use crate::{PATIENCE, process, rank};

const CASE_VARIABLE: &str = "TESTKIT_CASE";

pub struct Case {
    name: String,
    action: Action,
    /// Each says what this machine lacks for the case, if anything.
    needs: Vec<Box<dyn FnOnce() -> Option<String> + Send>>,
    has_mock_cuda: bool,
}

enum Action {
    /// The function runs in a process of its own.
    Isolated(Box<dyn FnOnce()>),
    /// The function starts the case's processes, and judges them.
    Launcher(Box<dyn FnOnce() -> Verdict + Send>),
}

/// A module's name, its cases, and whether their processes can find the mock libcuda.
pub type Module = (&'static str, Vec<Case>, bool);

pub fn case(name: impl Into<String>, body: impl FnOnce() + 'static) -> Case {
    Case::new(name.into(), Action::Isolated(Box::new(body)))
}

/// Makes cases that are named after their functions, or written in place as `name => expression`.
/// Those after `needs` are skipped on a machine for which that function gives a reason.
#[macro_export]
macro_rules! cases {
    (@body $function:ident) => { $function };
    (@body $name:ident $body:expr) => { move || $body };
    (needs $check:expr; $($cases:tt)*) => {
        Vec::from_iter($crate::cases![$($cases)*].into_iter().map(|case| case.needs($check)))
    };
    ($($name:ident $(=> $body:expr)?),* $(,)?) => {
        vec![$($crate::case(stringify!($name), $crate::cases!(@body $name $($body)?))),*]
    };
}

/// Pairs each function with its name, for cases that run it in several set-ups.
#[macro_export]
macro_rules! named {
    ($($function:ident),* $(,)?) => { [$((stringify!($function), $function)),*] };
}

impl Case {
    /// Makes a case that starts its own processes. The suite's `main` must then answer
    /// [`requested_case`] in those.
    pub fn launched(name: String, launch: impl FnOnce() -> Verdict + Send + 'static) -> Self {
        Self::new(name, Action::Launcher(Box::new(launch)))
    }

    /// Skips the case if `check` says what hardware or kernel facility this machine lacks.
    pub fn needs<R: ToString>(
        mut self,
        check: impl FnOnce() -> Option<R> + Send + 'static,
    ) -> Self {
        (self.needs).push(Box::new(|| check().map(|reason| reason.to_string())));
        self
    }

    fn new(name: String, action: Action) -> Self {
        Self {
            name,
            action,
            needs: Vec::new(),
            has_mock_cuda: false,
        }
    }

    fn into_trial(self, shows_output: bool) -> Trial {
        let name = self.name.clone();
        let launch = match self.action {
            Action::Launcher(launch) => launch,
            Action::Isolated(_) => Box::new(move || {
                let mut command = on_loopback(&name);
                if self.has_mock_cuda {
                    command.env("LD_LIBRARY_PATH", Gpu::cuda_search_path());
                }
                // A job that the case starts gives up sooner, and says more.
                Job::alone(command).wait(3 * PATIENCE)
            }),
        };
        Trial::ignorable_test(self.name, move || {
            if let Some(reason) = self.needs.into_iter().find_map(|check| check()) {
                return Ok(Completion::ignored_with(reason));
            }
            let outputs = launch()?;
            if shows_output {
                print!("{}", outputs.concat());
            }
            Ok(Completion::Completed)
        })
    }
}

/// Runs the cases, named `MODULE::CASE`, `at_once` at a time. `None` means one for each core.
pub fn run(modules: impl IntoIterator<Item = Module>, at_once: Option<usize>) {
    let cases = modules
        .into_iter()
        .flat_map(|(module, cases, has_mock_cuda)| {
            cases.into_iter().map(move |case| Case {
                name: format!("{module}::{}", case.name),
                has_mock_cuda,
                ..case
            })
        });
    run_cases(cases, at_once);
}

/// Runs the case that this process was started for, or else each case that the arguments select.
/// A filter may list alternatives, with commas between them.
pub fn run_cases(cases: impl IntoIterator<Item = Case>, at_once: Option<usize>) {
    let mut cases = cases.into_iter();
    match requested_case().as_deref() {
        None => {}
        Some(rank::ROLE) => return rank::serve(),
        Some(name) => match cases.find(|case| case.name == name).map(|case| case.action) {
            Some(Action::Isolated(body)) => return body(),
            _ => panic!("there is no case {name}"),
        },
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads = arguments.test_threads.or(at_once);
    let filter = arguments.filter.take_if(|filter| filter.contains(','));
    let filter = filter.unwrap_or_default();
    let wanted = cases.filter(|case| filter.split(',').any(|part| case.name.contains(part)));
    let trials = wanted.map(|case| case.into_trial(arguments.nocapture));
    libtest_mimic::run(&arguments, trials.collect()).exit();
}

/// Returns the case or role that this process was started for, if a suite started it.
pub fn requested_case() -> Option<String> {
    env::var(CASE_VARIABLE).ok()
}

/// Tells `command`, which runs this program, which case or role it is to run.
pub fn request(command: &mut Command, case: &str) {
    // A backtrace would push the message out of the lines that are shown.
    command.env(CASE_VARIABLE, case).env("RUST_BACKTRACE", "0");
}

/// Returns a command that runs `case` of this program, with this process's settings.
pub fn this_program(case: &str) -> Command {
    this_program_under(&[""; 0], case)
}

pub fn this_program_under(wrapper: &[impl AsRef<OsStr>], case: &str) -> Command {
    let mut command = process::under(wrapper, env::current_exe().unwrap());
    request(&mut command, case);
    command
}

/// Like [`this_program`], but free of the caller's settings, and kept to loopback. Links between
/// such processes use the network, not shared memory.
pub fn on_loopback(case: &str) -> Command {
    let mut command = this_program(case);
    process::clear_settings(&mut command);
    command.env("NCCL_SOCKET_IFNAME", "lo");
    command.envs([("NCCL_SHM_DISABLE", "1"), ("NCCL_P2P_DISABLE", "1")]);
    command
}
