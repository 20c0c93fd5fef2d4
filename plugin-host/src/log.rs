//! The logger that plugins are given. It keeps their latest lines, for the whole process.

use std::collections::VecDeque;
use std::ffi::{CStr, c_char, c_int, c_ulong};
use std::io::Write;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use nccl_plugin_abi::Logger;

const KEPT_LINES: usize = 10_000;

static LINES: Mutex<VecDeque<Line>> = Mutex::new(VecDeque::new());
static FLUSH: OnceLock<extern "C" fn()> = OnceLock::new();
static ECHO_LEVEL: AtomicI32 = AtomicI32::new(0);

/// One call of the logger.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Line {
    /// NCCL's log level.
    pub level: c_int,
    /// NCCL's mask of subsystems.
    pub subsystems: c_ulong,
    /// The formatted message.
    pub text: String,
}

/// The lines kept so far, oldest first.
pub fn lines() -> Vec<Line> {
    flushed().iter().cloned().collect()
}

/// Like [`lines`], but also removes the lines.
pub fn take() -> Vec<Line> {
    flushed().drain(..).collect()
}

/// From now on, also prints lines of `level` and below to stderr. 0, the default, prints none.
pub fn echo_up_to(level: c_int) {
    ECHO_LEVEL.store(level, Ordering::Relaxed);
}

/// The function to hand to a plugin.
pub fn logger() -> Logger {
    // SAFETY: the shim stores the pointer atomically, and `record` has the type that it calls.
    unsafe { plugin_host_set_sink(record) };
    plugin_host_log
}

/// For a plugin that queues its lines. The function must stay loaded.
pub(crate) fn flush_with(flush: extern "C" fn()) {
    let _ = FLUSH.set(flush);
}

fn flushed() -> MutexGuard<'static, VecDeque<Line>> {
    if let Some(flush) = FLUSH.get() {
        flush();
    }
    kept()
}

fn kept() -> MutexGuard<'static, VecDeque<Line>> {
    LINES.lock().unwrap_or_else(PoisonError::into_inner)
}

unsafe extern "C" fn record(level: c_int, subsystems: c_ulong, text: *const c_char) {
    // SAFETY: the shim passes the string that it has just formatted.
    let text = unsafe { CStr::from_ptr(text) }.to_string_lossy();
    if level <= ECHO_LEVEL.load(Ordering::Relaxed) {
        let _ = std::io::stderr().write_all(format!("{text}\n").as_bytes());
    }
    let mut lines = kept();
    if lines.len() == KEPT_LINES {
        lines.pop_front();
    }
    lines.push_back(Line {
        level,
        subsystems,
        text: text.into_owned(),
    });
}

unsafe extern "C" {
    fn plugin_host_set_sink(sink: unsafe extern "C" fn(c_int, c_ulong, *const c_char));
    fn plugin_host_log(
        level: c_int,
        subsystems: c_ulong,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        ...
    );
}
