//! Pairs one link's steps into spans, and writes them in the Trace Event format.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Instant;

use super::Step;
use super::file::{Ring, TraceFile, escape};
use crate::protocol::RequestId;

const MAX_DETAIL_CHARS: usize = 2000;
const REQUEST: &str = "request";
const CHUNK: &str = "chunk";

pub struct Spans {
    /// The link's escaped name. It is part of every span's name, as a viewer gives each name a row.
    link: String,
    /// The ids of the spans that are open.
    requests: HashMap<RequestId, u64>,
    chunks: BTreeMap<(u16, u64), u64>,
}

pub struct Milestone {
    name: &'static str,
    time: Range<Instant>,
    detail: String,
}

impl Milestone {
    pub fn new(name: &'static str, time: Range<Instant>, detail: &str) -> Self {
        let detail = detail.chars().take(MAX_DETAIL_CHARS).collect();
        Self { name, time, detail }
    }
}

impl Spans {
    pub fn new(link: &str) -> Self {
        Self {
            link: escape(link),
            requests: HashMap::new(),
            chunks: BTreeMap::new(),
        }
    }

    pub fn write_milestone(&self, milestone: &Milestone, file: &mut TraceFile) {
        let (Milestone { name, time, detail }, id) = (milestone, file.next_id());
        let detail = format!(r#""detail":"{}""#, escape(detail));
        for (phase, time, args) in [('b', time.start, &*detail), ('e', time.end, "")] {
            file.write(Ring::Milestones, phase, name, &self.link, id, time, args);
        }
    }

    pub fn write_step(&mut self, time: Instant, step: Step, file: &mut TraceFile) {
        let link = &self.link;
        let write = |file: &mut TraceFile, phase, kind, id, args: &str| {
            file.write(Ring::Steps, phase, kind, link, id, time, args)
        };
        match step {
            Step::Posted(request, bytes) => {
                let id = file.next_id();
                self.requests.insert(request, id);
                write(file, 'b', REQUEST, id, &format!(r#""posted":{bytes}"#));
            }
            Step::Done(request, bytes) => {
                if let Some(id) = self.requests.remove(&request) {
                    write(file, 'e', REQUEST, id, &format!(r#""bytes":{bytes}"#));
                }
            }
            Step::Chunk {
                path,
                rail,
                transport,
                number,
                bytes,
            } => {
                let (id, transport) = (file.next_id(), transport.name());
                self.chunks.insert((path, number), id);
                let args = format!(
                    r#""bytes":{bytes},"transport":"{transport}","lane":{rail},"path":{path}"#
                );
                write(file, 'b', CHUNK, id, &args);
            }
            Step::Confirmed(path, chunks) => {
                while let Some((&key, &id)) = self.chunks.range((path, 0)..=(path, chunks)).next() {
                    self.chunks.remove(&key);
                    write(file, 'e', CHUNK, id, "");
                }
            }
            Step::PathsLeft | Step::Closed | Step::Lost(_) => {
                let outcome = match step {
                    Step::PathsLeft => r#""outcome":"left unconfirmed""#,
                    Step::Closed => r#""outcome":"closed""#,
                    _ => r#""outcome":"unknown""#,
                };
                for id in std::mem::take(&mut self.chunks).into_values() {
                    write(file, 'e', CHUNK, id, outcome);
                }
                if !matches!(step, Step::PathsLeft) {
                    for (_, id) in self.requests.drain() {
                        write(file, 'e', REQUEST, id, outcome);
                    }
                }
                if let Step::Lost(steps) = step {
                    let id = file.next_id();
                    write(file, 'n', "gap", id, &format!(r#""steps_lost":{steps}"#));
                }
            }
        }
    }
}
