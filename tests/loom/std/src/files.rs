//! A memory file that one process reads while another writes it. The kernel takes no lock for a
//! read, and copies in no set order: so each word is a relaxed atomic.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt as Real;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};

use crate::atomic::{AtomicU64, AtomicUsize};
use crate::execution;

#[derive(Clone, Default)]
pub struct Content {
    len: Arc<AtomicUsize>,
    /// What the writer knows. To load it would hide the reader's loads from loom's search.
    written: Arc<Mutex<Vec<u64>>>,
    words: Arc<[AtomicU64; 8]>,
}

/// From now on, all files are one such file, which starts empty.
pub fn share_files() {
    execution::with(|execution| execution.shared_file = Some(Content::default()));
}

pub trait FileExt {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()>;
    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
}

impl FileExt for File {
    fn read_exact_at(&self, bytes: &mut [u8], offset: u64) -> io::Result<()> {
        let Some(file) = execution::with(|execution| execution.shared_file.clone()) else {
            return Real::read_exact_at(self, bytes, offset);
        };
        if offset as usize + bytes.len() > file.len.load(Acquire) {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        for (part, word) in bytes.chunks_mut(8).zip(file.words_from(offset)) {
            part.copy_from_slice(&word.load(Relaxed).to_ne_bytes()[..part.len()]);
        }
        Ok(())
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        let Some(file) = execution::with(|execution| execution.shared_file.clone()) else {
            return Real::write_all_at(self, bytes, offset);
        };
        let (parts, []) = bytes.as_chunks() else {
            panic!("only whole words are modelled");
        };
        let before = file.written.lock().unwrap().clone();
        let (mut after, first) = (before.clone(), offset as usize / 8);
        after.resize(before.len().max(first + parts.len()), 0);
        for (index, part) in (first..).zip(parts) {
            let value = u64::from_ne_bytes(*part);
            // A store that changes nothing would only multiply the schedules.
            if std::mem::replace(&mut after[index], value) != value {
                file.words[index].store(value, Relaxed);
            }
        }
        // A file grows once the bytes are in place.
        if after.len() > before.len() {
            file.len.store(8 * after.len(), Release);
        }
        *file.written.lock().unwrap() = after;
        Ok(())
    }
}

impl Content {
    fn words_from(&self, offset: u64) -> &[AtomicU64] {
        assert!(offset.is_multiple_of(8), "only whole words are modelled");
        &self.words[offset as usize / 8..]
    }
}
