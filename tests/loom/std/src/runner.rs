//! The `main` of a part's models. They must hold; and then they must fail for each ordering of the
//! product's that is made `Relaxed`, or they would prove nothing about it.

use std::collections::BTreeSet;
use std::panic::{self, Location};
use std::process::{self, Command};
use std::sync::atomic::Ordering;
use std::sync::{LazyLock, Mutex};
use std::{env, fs};

use crate::{execution, threads};

const WEAKEN: &str = "LOOM_WEAKEN";
const PRODUCT: &str = "../../../src/";
/// Unless `LOOM_MAX_PREEMPTIONS` says otherwise.
const PREEMPTIONS: usize = 4;
const MODEL_FAILED: i32 = 3;

type Site = &'static Location<'static>;
pub type Model = (&'static str, fn());

static WEAKENED: LazyLock<Option<String>> = LazyLock::new(|| env::var(WEAKEN).ok());
static SITES: Mutex<BTreeSet<Site>> = Mutex::new(BTreeSet::new());

/// Models named after their functions.
#[macro_export]
macro_rules! models {
    ($($function:ident),* $(,)?) => { &[$((stringify!($function), $function as fn())),*] };
}

#[track_caller]
pub fn in_force(order: Ordering) -> Ordering {
    let site = Location::caller();
    if order == Ordering::Relaxed || !site.file().contains(PRODUCT) {
        return order;
    }
    SITES.lock().unwrap().insert(site);
    match WEAKENED.as_ref().is_some_and(|it| *it == name(site)) {
        true => Ordering::Relaxed,
        false => order,
    }
}

/// `spare` has the code, from the method's name on, of orderings that these models cannot miss.
pub fn check(models: &[Model], spare: &[&str]) {
    // Unwinding would run destructors that call loom, and panic again.
    panic::set_hook(Box::new(|failure| {
        let place = failure.location().map(ToString::to_string);
        let message = failure.payload_as_str().unwrap_or_default();
        eprintln!("{message}\n  at {}", place.unwrap_or_default());
        process::exit(MODEL_FAILED);
    }));
    for &(name, model) in models {
        println!("model {name}");
        println!("  holds in {} schedules", explore(model));
    }
    if WEAKENED.is_none() {
        let sites = SITES.lock().unwrap().clone();
        let unproven = sites.into_iter().filter(|site| !try_without(site, spare));
        assert_eq!(
            unproven.count(),
            0,
            "orderings that are neither needed nor listed as spare"
        );
    }
}

fn explore(model: fn()) -> u64 {
    let (mut builder, before) = (loom::model::Builder::new(), execution::number());
    builder.preemption_bound.get_or_insert(PREEMPTIONS);
    builder.check(move || {
        execution::begin();
        // Loom's first thread has a small stack.
        threads::spawn(model).join().unwrap();
    });
    execution::number() - before
}

/// Whether the outcome is the expected one.
fn try_without(site: Site, spare: &[&str]) -> bool {
    let mut again = Command::new(env::current_exe().unwrap());
    let output = again.env(WEAKEN, name(site)).output().unwrap();
    let source = fs::read_to_string(site.file()).unwrap();
    let line = source.lines().nth(site.line() as usize - 1).unwrap();
    let code = &line[site.column() as usize - 1..];
    let is_spare = spare.iter().any(|it| code.starts_with(it));
    let complaint = String::from_utf8_lossy(&output.stderr);
    let (outcome, is_expected) = match output.status.code() {
        Some(MODEL_FAILED) => (complaint.split(['\n', ';']).next().unwrap(), true),
        Some(0) if is_spare => ("holds, as listed", true),
        Some(0) => ("STILL HOLDS", false),
        _ => ("CRASHED", false),
    };
    println!("relaxed {} {code}\n  {outcome}", name(site));
    is_expected
}

fn name(site: Site) -> String {
    let file = site.file().split_once(PRODUCT).unwrap().1;
    format!("src/{file}:{}:{}", site.line(), site.column())
}
