//! Sends `log` records through the host's logger, and warnings to stderr if the host is silent.
//!
//! Both may block, and records are often made under a link's lock or on the events thread. So
//! logging only queues the lines.

mod queue;
mod stderr;

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::Once;
use std::time::SystemTime;

use log::{Level, LevelFilter, Metadata, Record};
use nccl_plugin_abi::{self as abi, Logger};
use parking_lot::RwLock;
pub use queue::{flush, flush_and_join, on_this_thread};

use crate::sys::fork::PerProcess;
use crate::sys::process;
use crate::telemetry::SUMMARY;

static HOST: PerProcess<RwLock<Option<Host>>> = PerProcess::new();

#[derive(Clone, Copy)]
struct Host {
    logger: Option<Logger>,
    /// The launcher's number for this process.
    rank: Option<u32>,
    renumbered: bool,
    prints_warnings: bool,
    /// `NCCL_DEBUG` asks for every line, and there is no logger to print them.
    is_verbose: bool,
}

struct Line {
    /// The host's logger at the time when the line was made.
    host: Host,
    time: SystemTime,
    text: String,
    is_warning: bool,
    is_for_stderr: bool,
    file: &'static str,
    number: u32,
}

pub fn attach(logger: Option<Logger>) {
    let address = |logger: Option<Logger>| logger.map(|logger| logger as usize);
    let previous = *HOST.get().read();
    let known = previous.filter(|host| address(host.logger) == address(logger));
    let mut level = std::env::var("NCCL_DEBUG").unwrap_or_default();
    level.make_ascii_uppercase();
    *HOST.get().write() = Some(Host {
        logger,
        rank: process::launcher_rank(),
        renumbered: known.map_or_else(
            || address(logger).is_some_and(is_renumbered),
            |host| host.renumbered,
        ),
        prints_warnings: logger.is_some()
            && matches!(&*level, "WARN" | "ATTN" | "INFO" | "ABORT" | "TRACE"),
        is_verbose: logger.is_none() && matches!(&*level, "INFO" | "TRACE"),
    });
    // A Rust program that links us may have a logger of its own, which then stays.
    if log::set_logger(&Forwarder).is_ok() {
        log::set_max_level(LevelFilter::Info);
    }
    static AT_EXIT: Once = Once::new();
    // SAFETY: the function stays mapped, since the library is linked with `nodelete`.
    AT_EXIT.call_once(|| _ = unsafe { libc::atexit(flush_at_exit) });
}

extern "C" fn flush_at_exit() {
    flush();
}

/// Sets up logging for the library API, which may run without a host.
pub fn attach_stderr() {
    if HOST.get().read().is_none() {
        attach(None);
    }
}

struct Forwarder;

impl log::Log for Forwarder {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    fn log(&self, record: &Record) {
        let Some(host) = *HOST.get().read() else {
            return;
        };
        let is_warning = record.level() <= Level::Warn;
        let text = record.args().to_string().replace(char::is_control, "?");
        let mut rest = text.as_str();
        let mut lead = "";
        while !rest.is_empty() {
            let line;
            (line, rest) = rest.split_at(line_end(rest));
            let has_budget = || record.target() == SUMMARY || stderr::take_budget();
            let is_for_stderr =
                host.is_verbose || is_warning && !host.prints_warnings && has_budget();
            if is_for_stderr || host.logger.is_some() {
                queue::push(Line {
                    host,
                    time: SystemTime::now(),
                    text: format!("NET/Braid : {lead}{line}"),
                    is_warning,
                    is_for_stderr,
                    file: record.file_static().unwrap_or_default(),
                    number: record.line().unwrap_or(0),
                });
            }
            lead = "... ";
        }
    }

    fn flush(&self) {
        flush();
    }
}

/// Returns where to break a long text. The host cuts a line near 1 KiB, so a long list is broken
/// after one of its items.
fn line_end(text: &str) -> usize {
    const MAX_BYTES: usize = 800;
    if text.len() <= MAX_BYTES {
        return text.len();
    }
    let boundary = (0..=MAX_BYTES).rfind(|&at| text.is_char_boundary(at));
    let limit = boundary.unwrap_or(0);
    text[..limit].rfind("; ").map_or(limit, |at| at + 2)
}

impl Line {
    /// The time, the rank, the host and the process. The time is that of the event, which a blocked
    /// logger would print much later.
    fn origin(&self) -> String {
        let time = humantime::format_rfc3339_millis(self.time.max(SystemTime::UNIX_EPOCH));
        let rank = self.host.rank.map(|rank| format!(" rank {rank}"));
        let host = process::host_name().replace(char::is_control, "?");
        format!(
            "{time}{} {host}:{}",
            rank.unwrap_or_default(),
            std::process::id()
        )
    }

    /// Prints the line, and blocks for as long as the host's logger does.
    fn print(&self) {
        if self.is_for_stderr {
            stderr::write(&self.origin(), &self.text, queue::PRINT_TIMEOUT);
        }
        let Some(logger) = self.host.logger else {
            return;
        };
        let (level, subsystems) = match (self.is_warning, self.host.renumbered) {
            (true, false) => (abi::LOG_WARN, abi::SUBSYS_ALL),
            (true, true) => (abi::RCCL_LOG_WARN, abi::SUBSYS_ALL),
            (false, false) => (abi::LOG_INFO, abi::SUBSYS_INIT | abi::SUBSYS_NET),
            (false, true) => (abi::RCCL_LOG_INFO, abi::SUBSYS_INIT | abi::SUBSYS_NET),
        };
        // NCCL's own prefix has no rank, and in most releases no time.
        let text = match self.is_warning {
            true => format!("{} {}", self.origin(), self.text),
            false => self.text.clone(),
        };
        let [file, text] = [self.file, &text].map(|text| CString::new(text).unwrap_or_default());
        let (file, number, text) = (file.as_ptr(), self.number as c_int, text.as_ptr());
        // SAFETY: the format takes one string, so no text of ours or a peer's is read as a format.
        unsafe { logger(level, subsystems, file, number, c"%s".as_ptr(), text) };
    }
}

/// RCCL added an ERROR level before the others without changing its version number. Such a build is
/// recognised by the text that it prints for that level, in the library that holds its logger.
fn is_renumbered(logger: usize) -> bool {
    const MARKER: &[u8] = b"[FATAL ERROR]";
    /// Strings come before the GPU code, which is too large to page in.
    const SEARCHED_BYTES: usize = 64 << 20;

    unsafe extern "C" fn visit(
        object: *mut libc::dl_phdr_info,
        _: usize,
        logger: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes an object that it keeps mapped during the call.
        unsafe {
            let object = &*object;
            let segments = std::slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into());
            let mut readable = (segments.iter())
                .filter(|it| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_R != 0)
                .map(|it| (object.dlpi_addr + it.p_vaddr, it.p_memsz));
            let has_logger =
                |(start, len): (u64, u64)| (start..start + len).contains(&(logger as u64));
            if !readable.clone().any(has_logger) {
                return 0;
            }
            let path = CStr::from_ptr(object.dlpi_name).to_string_lossy();
            let is_rccl = path.rsplit('/').next().unwrap_or("").contains("rccl");
            let has_marker = |(start, len): (u64, u64)| {
                let len = SEARCHED_BYTES.min(len as usize);
                !libc::memmem(start as _, len, MARKER.as_ptr().cast(), MARKER.len()).is_null()
            };
            if is_rccl && readable.any(has_marker) {
                1
            } else {
                -1
            }
        }
    }
    // SAFETY: `visit` only compares its last argument.
    unsafe { libc::dl_iterate_phdr(Some(visit), logger as *mut c_void) == 1 }
}
