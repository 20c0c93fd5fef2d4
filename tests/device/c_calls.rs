//! The C functions for channels, queues and semaphores.

use testkit::c::Binary;
use testkit::mock::Gpu;
use testkit::paths::source;
use testkit::process::run;
use testkit::{Case, cases};

pub fn cases() -> Vec<Case> {
    cases![without_cuda, with_streams_and_kernels]
}

fn without_cuda() {
    let sources = ["tests/device/c/blocking.c", "tests/c_api/c/job.c"].map(source);
    run(&mut Binary::with_braid(&sources).over("tcp"));
}

fn with_streams_and_kernels() {
    let [test, job] = ["tests/device/c/cuda.c", "tests/c_api/c/job.c"].map(source);
    let driver = Gpu::cuda_search_path();
    let program = Binary::with_braid(&[test, job, driver.join("libcuda.so.1")]);
    run(program.over("shm").env("LD_LIBRARY_PATH", driver));
}
