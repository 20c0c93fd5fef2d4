//! GPU memory with the real CUDA driver. Skipped without a GPU.
//!
//! To run on a machine without Rust or the verbs headers, take along the plugin and the output of
//! `--build-mocks DIR`, and name them in `BRAID_TEST_LIBRARY` and `BRAID_TEST_MOCK_DIR`.

macro_rules! cases {
    ($($function:ident),* $(,)?) => { [$((stringify!($function), $function as fn())),*] };
}

/// Calls the driver and insists on success.
macro_rules! cuda {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: outputs are live variables, and addresses and handles come from the driver.
        let result = unsafe { cu::$function($($argument),*) };
        assert_eq!(result, cu::CUresult::CUDA_SUCCESS, stringify!($function));
    }};
}

#[path = "../mock/mod.rs"]
mod mock;
#[allow(dead_code, reason = "tests/verbs uses the rest")]
#[path = "../verbs/rig.rs"]
mod rig;

mod crossing;
mod memory;
mod registration;
mod watcher;

use cudarc::driver::sys as cu;
use libtest_mimic::{Arguments, Completion, Trial};
use mock::isolate;

type Case = (&'static str, fn());

fn main() {
    let cases = [registration::CASES, crossing::CASES].concat();
    let arguments: Vec<String> = std::env::args().collect();
    if let [_, flag, dir] = &arguments[..]
        && flag == "--build-mocks"
    {
        return mock::build_into(dir.as_ref());
    }
    if let Some(requested) = isolate::requested_case() {
        let (_, run) = cases.iter().find(|case| case.0 == requested).unwrap();
        return run();
    }
    let lack = missing_hardware();
    let trials = cases.into_iter().map(|(name, _)| {
        Trial::ignorable_test(name, move || match lack {
            Some(reason) => Ok(Completion::ignored_with(reason)),
            None => isolate::run(isolate::command(name)).map(|()| Completion::Completed),
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}

fn missing_hardware() -> Option<&'static str> {
    // SAFETY: `cuInit` has this type. Its result is a number: a stub's or a newer driver's codes
    // need not be in cudarc's enum.
    unsafe {
        if !cu::is_culib_present() {
            return Some("no CUDA driver");
        }
        let init = cu::culib().get::<unsafe extern "C" fn(u32) -> u32>("cuInit");
        (!init.is_ok_and(|init| init(0) == 0)).then_some("no usable GPU")
    }
}
