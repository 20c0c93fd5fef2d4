//! The memfd in which a process publishes its report, and the pipe on which readers ask for a new
//! one or make a request.
//!
//! Readers open both through `/proc`, which reaches into containers and lets the kernel keep other
//! users out. Nothing outlives the process, and a stopped process can still be read.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::Ordering::{Acquire, Release};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::report::Report;
use crate::runtime::{Edges, Handle, Watch};
use crate::sync::fence;
use crate::sys::epoll::READABLE;
use crate::sys::fork::CloseOnFork;
use crate::sys::shared;

/// The memfd's name, by which readers find it among a process's descriptors.
pub const FILE_NAME: &CStr = c"braid-report";
/// This must change whenever [`Report`] does.
const VERSION: u32 = 3;
const HEADER_BYTES: u64 = size_of::<Header>() as u64;
const MAX_REPORT_BYTES: u64 = 64 << 20;
const DAMAGED: &str = "its report is damaged";

/// The most bytes that are read from the pipe at once, which is all that it holds by default.
const PIPE_BYTES: usize = 64 << 10;
/// A longer name is no NIC's. The limit keeps a request within one atomic write.
pub const MAX_NIC_NAME_BYTES: usize = 128;

/// What a command asks a process to do with a NIC.
#[derive(Clone, Serialize, Deserialize)]
pub struct Request {
    /// Pairs the request with its answer.
    pub id: u64,
    /// The name of a port, an adapter or an interface.
    pub nic: String,
    pub action: Action,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Action {
    /// Changes nothing, and finds out whether every link would have a path without the NIC.
    TryDrain,
    Drain,
    Undrain,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Answer {
    pub id: u64,
    /// The process's NICs that the request concerns, or why they are needed.
    pub outcome: Result<Vec<String>, String>,
}

/// The writer's end of the memfd, and the pipe that brings requests.
pub struct ReportFile {
    // The watch must be dropped before the pipe.
    _watch: Watch,
    edges: Edges,
    doorbell: CloseOnFork<File>,
    file: CloseOnFork<File>,
    header: Header,
}

/// The start of the file. Its layout never changes, so any two releases can detect a mismatch.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    version: u32,
    /// The pipe's descriptor.
    pub doorbell: u32,
    /// A seqlock count: it grows by two with each report, and is odd while one is being written.
    pub sequence: u64,
    len: u64,
}

impl ReportFile {
    /// Creates the memfd and the pipe.
    pub fn new(runtime: &Handle) -> io::Result<Self> {
        let (doorbell, file) = (shared::pipe_reader()?, shared::memory_file(FILE_NAME)?);
        let (_watch, edges) = runtime.watch(doorbell.as_raw_fd(), READABLE)?;
        let header = Header {
            version: VERSION,
            doorbell: doorbell.as_raw_fd() as u32,
            ..Header::new_zeroed()
        };
        Ok(Self {
            _watch,
            edges,
            doorbell,
            file,
            header,
        })
    }

    /// Returns once a reader has asked for a report since the last call. Each request ends with a
    /// zero byte, and a zero by itself asks only for the report.
    pub async fn next_requests(&mut self) -> Vec<Request> {
        let mut bytes = Vec::new();
        loop {
            // The read ends with an error while a writer has the pipe open, and keeps what it has.
            let _ = (&*self.doorbell)
                .take(PIPE_BYTES as u64)
                .read_to_end(&mut bytes);
            if !bytes.is_empty() {
                let frames = bytes.split_inclusive_mut(|&byte| byte == 0);
                return frames.flat_map(postcard::from_bytes_cobs).collect();
            }
            self.edges.next().await;
        }
    }

    /// Replaces the published report.
    pub fn post(&mut self, report: &Report, answers: &[Answer]) -> io::Result<()> {
        let body = postcard::to_stdvec(&(report, answers)).map_err(io::Error::other)?;
        self.header.write(&*self.file, &body)
    }
}

impl Request {
    /// The bytes to write to the pipe.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec_cobs(self).expect("a request is plain data")
    }
}

/// The device number that all memfds have, and that no file with a path has.
pub fn device() -> io::Result<u64> {
    Ok(shared::memory_file(c"braid")?.metadata()?.dev())
}

impl Header {
    /// Reads the header. `None` until the first report is begun.
    pub fn read(report_file: &impl FileExt) -> Option<Self> {
        let mut header = Self::new_zeroed();
        report_file.read_exact_at(header.as_mut_bytes(), 0).ok()?;
        Some(header)
    }

    /// Reads the report that this header describes, and the answers to the latest requests. `None`
    /// if it is incomplete or has been replaced.
    pub fn report(
        &self,
        report_file: &File,
    ) -> Result<Option<(Report, Vec<Answer>)>, &'static str> {
        let decode = |body: Vec<u8>| postcard::from_bytes(&body).map_err(|_| DAMAGED);
        self.read_body(report_file)?.map(decode).transpose()
    }

    fn read_body(&self, report_file: &impl FileExt) -> Result<Option<Vec<u8>>, &'static str> {
        if self.version != VERSION {
            return Err("it runs another release of Braid; use that release's command");
        }
        if self.len > MAX_REPORT_BYTES {
            return Err(DAMAGED);
        }
        let mut body = vec![0; self.len as usize];
        fence(Acquire);
        let was_read = report_file.read_exact_at(&mut body, HEADER_BYTES).is_ok();
        fence(Acquire);
        if self.sequence % 2 == 1 || Self::read(report_file) != Some(*self) {
            return Ok(None);
        }
        was_read.then_some(Some(body)).ok_or(DAMAGED)
    }

    fn write(&mut self, report_file: &impl FileExt, body: &[u8]) -> io::Result<()> {
        self.sequence |= 1;
        report_file.write_all_at(self.as_bytes(), 0)?;
        // The kernel copies with no lock against readers, and in no set order. So the length, like
        // the body, changes only while the sequence is odd.
        fence(Release);
        self.len = body.len() as u64;
        report_file.write_all_at(self.as_bytes(), 0)?;
        report_file.write_all_at(body, HEADER_BYTES)?;
        fence(Release);
        self.sequence += 1;
        report_file.write_all_at(self.as_bytes(), 0)
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use std::sync::Arc;
    use std::sync::atomic::Ordering::Relaxed;

    use super::*;
    use crate::sync::{AtomicU64, AtomicUsize, model};

    /// The kernel takes no lock and copies in no set order, so each word is a relaxed atomic.
    #[derive(Default)]
    struct RacyFile {
        words: [AtomicU64; 8],
        len: AtomicUsize,
        /// The writer's own copy. Loading `words` would hide the reader's loads from loom's search.
        written: parking_lot::Mutex<Vec<u64>>,
    }

    impl FileExt for RacyFile {
        fn read_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<usize> {
            if offset as usize + bytes.len() > self.len.load(Acquire) {
                return Ok(0);
            }
            for (part, word) in bytes.chunks_mut(8).zip(&self.words[offset as usize / 8..]) {
                part.copy_from_slice(&word.load(Relaxed).to_ne_bytes());
            }
            Ok(bytes.len())
        }

        fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<usize> {
            let (mut written, end) = (self.written.lock(), offset as usize + bytes.len());
            let old_words = written.len();
            written.resize(old_words.max(end / 8), 0);
            for (index, part) in (offset as usize / 8..).zip(bytes.as_chunks().0) {
                let value = u64::from_ne_bytes(*part);
                // A store that changes nothing would only multiply the schedules.
                if std::mem::replace(&mut written[index], value) != value {
                    self.words[index].store(value, Relaxed);
                }
            }
            if written.len() > old_words {
                self.len.store(end, Release);
            }
            Ok(bytes.len())
        }
    }

    #[test]
    fn a_report_is_read_whole_or_not_at_all() {
        let models: [fn(); 3] = [
            || replace(None, 1),
            || replace(Some(1), 2),
            || replace(Some(2), 1),
        ];
        model::check(&models, &[]);
    }

    /// Reads while a report of `later` words replaces one of `earlier` words.
    fn replace(earlier: Option<u8>, later: u8) {
        let body = |words: u8| vec![words; 8 * usize::from(words)];
        let (file, mut header) = (Arc::<RacyFile>::default(), Header::new_zeroed());
        header.version = VERSION;
        if let Some(words) = earlier {
            header.write(&*file, &body(words)).unwrap();
        }
        let shared = file.clone();
        let rank = model::spawn(move || header.write(&*shared, &body(later)).unwrap());
        let read = || Header::read(&*file)?.read_body(&*file).unwrap();
        if let Some(read) = read() {
            assert!(read == body(later) || Some(read) == earlier.map(body));
        }
        rank.join().unwrap();
        assert_eq!(read(), Some(body(later)));
    }
}
