//! The globals that are made at their first use.

#[path = "../../../src/sys/fork.rs"]
#[allow(dead_code)]
mod fork;
#[path = "../../../src/sys/limits.rs"]
#[allow(dead_code)]
mod limits;

use std::model::{self, Plain};
use std::{models, thread};

use braid_loom::error;
use fork::PerProcess;

fn main() {
    model::check(models![two_threads_get_one_finished_value], &[]);
}

fn two_threads_get_one_finished_value() {
    static GLOBAL: PerProcess<Plain> = PerProcess::new();
    let get = || {
        let value = GLOBAL.get();
        value.read();
        &raw const *value as usize
    };
    let other = thread::spawn(get);
    assert_eq!(get(), other.join().unwrap());
}
