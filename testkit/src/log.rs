//! Reads what Braid has logged.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{LazyLock, Mutex};
use std::time::Instant;

use nccl_plugin_host::abi::LOG_WARN;

/// The library's own lines, which go to the `log` crate and not to NCCL's logger.
static LIBRARY_LOG: Mutex<Log> = Mutex::new(Log {
    lines: Vec::new(),
    stamped: Vec::new(),
});

/// The bytes that a link carried over each transport. Those that carried none are left out.
pub type ByteCounts = BTreeMap<String, usize>;

#[derive(Clone, Default)]
pub struct Log {
    /// Each line, and whether it is a warning.
    lines: Vec<(String, bool)>,
    /// The warnings as they came, with their time, rank and host in front.
    stamped: Vec<String>,
}

/// A failover, a reconnection or a failback.
#[derive(Debug)]
pub struct Migration {
    pub back: bool,
    pub is_reconnection: bool,
    pub peer: String,
    pub left: PathSet,
    pub now: PathSet,
    pub pause_ms: f64,
}

#[derive(Debug, PartialEq)]
pub struct PathSet {
    pub transport: String,
    pub routes: String,
}

/// Prints a line with its time. The output of a case is shown if it fails.
pub fn note(text: impl Display) {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    let line = format!("{:7.3} {text}\n", START.elapsed().as_secs_f64());
    print!("{line}");
}

/// Whether a line that this process has logged holds all these words.
pub fn logged(words: &[&str]) -> bool {
    let has_all = |(text, _): &(String, bool)| words.iter().all(|word| text.contains(word));
    Log::of_this_process().lines.iter().any(has_all)
}

/// Whether a warning of this process holds all these words, in upper or lower case.
pub fn warned(words: &[&str]) -> bool {
    Log::of_this_process().warnings().iter().any(|text| {
        let text = text.to_lowercase();
        words.iter().all(|word| text.contains(&word.to_lowercase()))
    })
}

/// Reads a "closed the link" line. Any other line counts nothing.
pub fn byte_counts(line: &str) -> ByteCounts {
    let counts = line.rsplit_once(": ");
    let counts = counts.filter(|(start, _)| start.contains("closed the link "));
    let parts = counts.into_iter().flat_map(|(_, rest)| rest.split(", "));
    let counts = parts.filter_map(|part| part.split_once(" bytes over "));
    let counts = counts.map(|(bytes, name)| (name.to_owned(), bytes.parse().unwrap()));
    counts.filter(|(_, bytes)| *bytes > 0).collect()
}

impl Log {
    /// Makes [`Log::of_this_process`] show the lines of the library too.
    pub fn capture_library() {
        log::set_logger(&LibraryLogger).unwrap();
        log::set_max_level(log::LevelFilter::Info);
    }

    pub fn of_this_process() -> Self {
        let mut all = LIBRARY_LOG.lock().unwrap().clone();
        for line in nccl_plugin_host::log::lines() {
            all.push(line.text, line.level == LOG_WARN);
        }
        all
    }

    /// Joins the pieces of a line that was too long for NCCL's logger.
    pub(crate) fn push(&mut self, mut text: String, is_warning: bool) {
        if is_warning {
            self.stamped.push(text.clone());
            text.drain(..text.find("NET/Braid : ").unwrap_or(0));
        }
        match (text.strip_prefix("NET/Braid : ... "), self.lines.last_mut()) {
            (Some(rest), Some((start, _))) => *start += rest,
            _ => self.lines.push((text, is_warning)),
        }
    }

    pub fn containing(&self, part: &str) -> Vec<String> {
        let lines = self.lines.iter().filter(|(text, _)| text.contains(part));
        lines.map(|(text, _)| text.clone()).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        let lines = self.lines.iter().filter(|(_, is_warning)| *is_warning);
        lines.map(|(text, _)| text.clone()).collect()
    }

    pub fn stamped_warnings(&self) -> Vec<String> {
        self.stamped.clone()
    }

    /// Panics at a line that lacks the peer, a path set, the cause or the pause.
    pub fn migrations(&self) -> Vec<Migration> {
        let parse = |text: &String| {
            let split = |kind| Some((kind, text.split_once(&format!("{kind} with "))?.1));
            let (kind, rest) = ["failover", "reconnection", "failback"]
                .into_iter()
                .find_map(split)?;
            let migration = Migration::parse(kind, rest);
            Some(migration.unwrap_or_else(|| panic!("a malformed line: {text}")))
        };
        self.warnings().iter().filter_map(parse).collect()
    }

    /// Returns the path set that the newest link to `peer` began on.
    pub fn first_path(&self, peer: &str) -> PathSet {
        let start = format!("sending to {peer} over ");
        let path = self.containing(&start).pop().and_then(|line| {
            let (_, rest) = line.split_once(&start)?;
            PathSet::parse(rest.split_once([';', ')'])?.0)
        });
        path.unwrap_or_else(|| panic!("no line says `{start}TRANSPORT (ROUTES`"))
    }
}

impl Migration {
    fn parse(kind: &str, text: &str) -> Option<Self> {
        let (peer, rest) = text.split_once(": left ")?;
        let (left, rest) = rest.split_once(") since ")?;
        let (cause, rest) = rest.split_once("; now over ")?;
        let (now, rest) = rest.split_once("); paused ")?;
        (!cause.is_empty()).then_some(Self {
            back: kind == "failback",
            is_reconnection: kind == "reconnection",
            peer: peer.to_owned(),
            left: PathSet::parse(left)?,
            now: PathSet::parse(now)?,
            pause_ms: rest.split_once(" ms")?.0.parse().ok()?,
        })
    }
}

impl PathSet {
    fn parse(text: &str) -> Option<Self> {
        let (transport, routes) = text.split_once(" (")?;
        Some(Self {
            transport: transport.to_owned(),
            routes: routes.to_owned(),
        })
    }

    /// Whether a route names this interface, or the RDMA device on it.
    pub fn uses(&self, nic: &str) -> bool {
        let device = format!("_{nic}:1");
        let mut words = self.routes.split(' ');
        words.any(|word| word == nic || word.ends_with(&device))
    }
}

struct LibraryLogger;

impl log::Log for LibraryLogger {
    fn enabled(&self, _: &log::Metadata) -> bool {
        true
    }

    fn log(&self, record: &log::Record) {
        let (text, is_warning) = (
            record.args().to_string(),
            record.level() <= log::Level::Warn,
        );
        note(&text);
        LIBRARY_LOG.lock().unwrap().push(text, is_warning);
    }

    fn flush(&self) {}
}
