//! A JSON array of trace events that is valid after every write, and never outgrows its limit.
//!
//! Viewers sort events by time. So the array consists of blocks of one size, padded with spaces,
//! and a new block can replace the oldest.

use std::collections::VecDeque;
use std::fmt::Write as _;
use std::fs::{self, File};
use std::io::{self, Write as _};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use crate::error::{Error, Result};
use crate::sys::fork::CloseOnFork;
use crate::telemetry::file_stem;
use crate::telemetry::report::Process;

/// A block holds several events of the greatest length.
const BLOCK_BYTES: usize = 64 << 10;
const HEADER: &str = "[\n";
/// One block in this many is set aside for milestones.
const MILESTONE_SHARE: usize = 8;

/// Each ring overwrites only its own blocks, so that a failover outlasts the traffic after it.
#[derive(Clone, Copy)]
pub enum Ring {
    Steps,
    Milestones,
}

pub struct TraceFile {
    path: PathBuf,
    /// `None` once a write has failed.
    file: Option<CloseOnFork<File>>,
    rings: [Blocks; 2],
    /// The last event, which names the process, and the end of the array.
    trailer: String,
    /// One moment on the monotonic and the wall clock. Wall time lets ranks' traces be compared.
    origin: (Instant, Duration),
    pid: u32,
    last_id: u64,
    event: Vec<u8>,
}

#[derive(Default)]
struct Blocks {
    limit: usize,
    /// The positions of the ring's blocks in the file, the oldest first.
    written: VecDeque<usize>,
    /// The contents of the block that is being filled.
    text: Vec<u8>,
    /// Whether that block has been written before, as the last of `written`.
    is_placed: bool,
    is_changed: bool,
}

impl TraceFile {
    pub fn create(directory: &Path, limit: u64, process: &Process) -> Result<Self> {
        let pid = &process.pid;
        let path = directory.join(format!("braid-{}.json", file_stem(process)));
        let trailer = format!(
            r#"{{"ph":"M","name":"process_name","pid":{pid},"tid":{pid},"args":{{"name":"{}"}}}}]"#,
            escape(&process.to_string())
        ) + "\n";
        let create = || {
            fs::create_dir_all(directory)?;
            let file = CloseOnFork::adopt(File::create_new(&path)?);
            file.write_all_at(format!("{HEADER}{trailer}").as_bytes(), 0)?;
            io::Result::Ok(file)
        };
        let file = create().map_err(|cause| {
            Error::usage(format!(
                "cannot write a trace in BRAID_TRACE={directory:?} ({cause}); name a writable \
                 directory, or unset it"
            ))
        })?;
        log::info!("tracing to {path:?}");
        let blocks = (limit as usize - HEADER.len() - trailer.len()) / BLOCK_BYTES;
        let milestones = blocks.div_ceil(MILESTONE_SHARE);
        let ring = |limit| Blocks {
            limit,
            ..Blocks::default()
        };
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Ok(Self {
            path,
            file: Some(file),
            rings: [blocks - milestones, milestones].map(ring),
            trailer,
            origin: (Instant::now(), wall),
            pid: *pid,
            last_id: 0,
            event: Vec::new(),
        })
    }

    pub fn is_in(&self, directory: &Path) -> bool {
        self.path.parent() == Some(directory)
    }

    pub fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    /// Writes one end of an asynchronous span. `link` is escaped, and `args` are JSON members.
    #[expect(clippy::too_many_arguments, reason = "the fields of an event")]
    pub fn write(
        &mut self,
        ring: Ring,
        phase: char,
        kind: &str,
        link: &str,
        id: u64,
        time: Instant,
        args: &str,
    ) {
        let (pid, time) = (self.pid, self.origin.1 + (time - self.origin.0));
        let (micros, nanos) = (time.as_micros(), time.subsec_nanos() % 1000);
        self.event.clear();
        let _ = writeln!(
            self.event,
            r#"{{"ph":"{phase}","cat":"{kind}","name":"{link}: {kind}","ts":{micros}.{nanos:03},"pid":{pid},"tid":{pid},"id2":{{"local":"{id:#x}"}},"args":{{{args}}}}},"#
        );
        let ring = ring as usize;
        if self.rings[ring].text.len() + self.event.len() > BLOCK_BYTES {
            self.save(ring);
            self.rings[ring].text.clear();
            self.rings[ring].is_placed = false;
        }
        self.rings[ring].text.extend(&self.event);
        self.rings[ring].is_changed = true;
    }

    pub fn flush(&mut self) {
        (0..self.rings.len()).for_each(|ring| self.save(ring));
    }

    fn save(&mut self, ring: usize) {
        let count = self.rings.iter().map(|ring| ring.written.len()).sum();
        let (blocks, Some(file)) = (&mut self.rings[ring], &self.file) else {
            return;
        };
        if !std::mem::take(&mut blocks.is_changed) {
            return;
        }
        let position = if std::mem::replace(&mut blocks.is_placed, true) {
            blocks.written.pop_back()
        } else if blocks.written.len() == blocks.limit {
            blocks.written.pop_front()
        } else {
            None
        };
        let mut bytes = blocks.text.clone();
        bytes.resize(BLOCK_BYTES, b' ');
        if position.is_none() {
            bytes.extend(self.trailer.bytes());
        }
        blocks.written.push_back(position.unwrap_or(count));
        let offset = (HEADER.len() + position.unwrap_or(count) * BLOCK_BYTES) as u64;
        if let Err(cause) = file.write_all_at(&bytes, offset) {
            log::warn!("the trace in {:?} ends here: {cause}", self.path);
            if position.is_none() {
                let _ = file.set_len(offset + self.trailer.len() as u64);
                let _ = file.write_all_at(self.trailer.as_bytes(), offset);
            }
            self.file = None;
        }
    }
}

/// Escapes text for use inside a JSON string.
pub fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        if c.is_control() || matches!(c, '"' | '\\') {
            let _ = write!(escaped, "\\u{:04x}", u32::from(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}
