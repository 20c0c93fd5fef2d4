//! The sequence by which `braid status` tells a whole report from one that is being written.

#[path = "../../../src/telemetry/report_file.rs"]
#[allow(dead_code)]
mod board;

mod report {
    /// Each takes a byte, and so does their count.
    pub type Report = Vec<u8>;
}

mod runtime {
    pub struct Handle;
    pub struct Watch;
    pub struct Edges;

    impl Handle {
        pub fn watch(&self, _fd: i32, _interest: u32) -> std::io::Result<(Watch, Edges)> {
            Ok((Watch, Edges))
        }
    }

    impl Edges {
        pub async fn next(&mut self) {}
    }
}

mod sys {
    pub use braid_loom::{epoll, fork};

    pub mod shared {
        use std::fs::File;
        use std::io;

        use super::fork::CloseOnFork;

        pub fn pipe_reader() -> io::Result<CloseOnFork<File>> {
            File::open("/dev/null").map(CloseOnFork::adopt)
        }

        pub fn memory_file(_: &std::ffi::CStr) -> io::Result<CloseOnFork<File>> {
            pipe_reader()
        }
    }
}

use std::{model, models, thread};

use board::{ReportFile, Header};

fn main() {
    let models = models![
        the_first_report_is_read_whole_or_not_at_all,
        a_longer_report_is_read_whole_or_not_at_all,
        a_shorter_report_is_read_whole_or_not_at_all,
    ];
    model::check(models, &[]);
}

/// Of so many words, none of which is like another report's.
fn report(words: u8) -> Vec<u8> {
    vec![words; 8 * usize::from(words) - 1]
}

fn read_while_posting(earlier: Option<u8>, later: u8) {
    model::share_files();
    let mut board = ReportFile::new(&runtime::Handle).unwrap();
    if let Some(words) = earlier {
        board.post(&report(words)).unwrap();
    }
    let rank = thread::spawn(move || board.post(&report(later)).unwrap());
    let file = sys::shared::pipe_reader().unwrap();
    let read = || Header::read(&file)?.report(&file).unwrap();
    if let Some(read) = read() {
        let is_known = read == report(later) || Some(read) == earlier.map(report);
        assert!(is_known, "a mix of two reports");
    }
    rank.join().unwrap();
    assert_eq!(read(), Some(report(later)));
}

fn the_first_report_is_read_whole_or_not_at_all() {
    read_while_posting(None, 1);
}

fn a_longer_report_is_read_whole_or_not_at_all() {
    read_while_posting(Some(1), 2);
}

fn a_shorter_report_is_read_whole_or_not_at_all() {
    read_while_posting(Some(2), 1);
}
