//! GPU memory with the real CUDA driver. Skipped without a GPU.
//!
//! To run on a machine without Rust or the verbs headers, take along the plugin and the output of
//! `--build-mocks DIR`, and name them in `BRAID_TEST_LIBRARY` and `BRAID_TEST_MOCK_DIR`.

/// Calls the driver and insists on success.
macro_rules! cuda {
    ($function:ident($($argument:expr),*)) => {{
        // SAFETY: outputs are live variables, and addresses and handles come from the driver.
        let result = unsafe { cu::$function($($argument),*) };
        assert_eq!(result, cu::CUresult::CUDA_SUCCESS, stringify!($function));
    }};
}

mod crossing;
mod memory;
mod registration;
mod watcher;

use cudarc::driver::sys as cu;
use testkit::suite;

fn main() {
    if let [_, flag, dir] = &Vec::from_iter(std::env::args())[..]
        && flag == "--build-mocks"
    {
        return testkit::mock::build_into(dir.as_ref());
    }
    let cases = registration::cases().into_iter().chain(crossing::cases());
    suite::run_cases(cases.map(|case| case.needs(missing_hardware)), None);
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
