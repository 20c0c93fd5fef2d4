//! Where a process posts its report: a memory file with no name, beside a pipe that asks for a new
//! one. Readers open both through `/proc`, which reaches into containers and leaves it to the kernel
//! to keep other users out. Nothing outlasts the process, and a stopped one can still be read.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::fence;

use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::report::Report;
use crate::runtime::{Edges, Handle, Watch};
use crate::sys::epoll::READABLE;
use crate::sys::fork::CloseOnFork;
use crate::sys::shared;

pub const FILE_NAME: &CStr = c"braid-report";
/// Changes with [`Report`].
const VERSION: u32 = 1;
const HEADER_BYTES: u64 = size_of::<Header>() as u64;
const MAX_REPORT_BYTES: u64 = 64 << 20;

pub struct ReportFile {
    // Before the pipe, so that it is dropped first.
    _watch: Watch,
    edges: Edges,
    doorbell: CloseOnFork<File>,
    file: CloseOnFork<File>,
    header: Header,
}

/// Its layout never changes, so that any two releases can name their mismatch.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Header {
    version: u32,
    /// The pipe's descriptor.
    pub doorbell: u32,
    /// Grows by two with each report, and is odd while one is written.
    pub sequence: u64,
    len: u64,
}

impl ReportFile {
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

    /// Returns once somebody has asked since the last call.
    pub async fn next_request(&mut self) {
        let mut requests = [0; 4096];
        while !matches!((&*self.doorbell).read(&mut requests), Ok(1..)) {
            self.edges.next().await;
        }
    }

    pub fn post(&mut self, report: &Report) -> io::Result<()> {
        let body = postcard::to_stdvec(report).map_err(io::Error::other)?;
        self.header.sequence |= 1;
        self.write_header()?;
        // The kernel copies with no lock against readers, and in no set order. So the length, like
        // the body, changes only while the sequence is odd.
        fence(Release);
        self.header.len = body.len() as u64;
        self.write_header()?;
        self.file.write_all_at(&body, HEADER_BYTES)?;
        fence(Release);
        self.header.sequence += 1;
        self.write_header()
    }

    fn write_header(&self) -> io::Result<()> {
        self.file.write_all_at(self.header.as_bytes(), 0)
    }
}

/// The device that all memory files lie on, and no file with a path.
pub fn device() -> io::Result<u64> {
    Ok(shared::memory_file(c"braid")?.metadata()?.dev())
}

impl Header {
    /// `None` until the first report is begun.
    pub fn read(report_file: &File) -> Option<Self> {
        let mut header = Self::new_zeroed();
        report_file.read_exact_at(header.as_mut_bytes(), 0).ok()?;
        Some(header)
    }

    /// `None` if that report is not whole, or has been replaced.
    pub fn report(&self, report_file: &File) -> Result<Option<Report>, &'static str> {
        const DAMAGED: &str = "its report is damaged";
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
        let report = postcard::from_bytes(&body).ok().filter(|_| was_read);
        report.map(Some).ok_or(DAMAGED)
    }
}
