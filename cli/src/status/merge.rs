//! Reads the reports of many hosts into one view: what `braid status --json` has printed, and what
//! ranks have stored.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use braid::tools::report::Report;
use braid::tools::stored::{Document, FORMAT};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::interleaving;
use super::view::{Rates, View};
use crate::ranks::Rank;
use crate::style::{self, counted, listed};

/// This is enough for a thousand ranks that each have a few hundred peers.
const MAX_INPUT_BYTES: u64 = 512 << 20;

/// What `braid status --json` adds to a rank's report. The text is parsed once for this and once for
/// the report, which is quicker than to buffer it for both.
#[derive(Deserialize)]
struct Additions {
    pid: Option<u32>,
    problem: Option<String>,
    peers: Vec<PeerAdditions>,
}

#[derive(Deserialize)]
struct PeerAdditions {
    paths: Vec<PathAdditions>,
}

#[derive(Deserialize)]
struct PathAdditions {
    bytes_per_second: Option<f64>,
}

/// The one key that every format has.
#[derive(Deserialize)]
struct Head {
    #[serde(default)]
    format: u32,
}

#[derive(Default)]
struct Merge {
    ranks: Vec<(Rank, Rates)>,
    /// One host's damaged report must not hide the others'.
    damage: Vec<String>,
}

pub fn read(sources: &[PathBuf], job: Option<&str>) -> Result<View> {
    let mut merge = Merge::default();
    for source in sources {
        if source.as_os_str() == "-" {
            merge.add(io::stdin().lock(), "stdin");
            continue;
        }
        for path in files_of(source).with_context(|| format!("cannot read {}", source.display()))? {
            match File::open(&path) {
                Ok(file) => merge.add(file, &path.display().to_string()),
                Err(cause) => merge.damage.push(format!("{}: {cause}", path.display())),
            }
        }
    }
    if let Some(first) = merge.damage.first() {
        ensure!(!merge.ranks.is_empty(), "{first}");
        let count = counted(merge.damage.len(), "input");
        eprintln!(
            "braid: leaving out {count}, such as {}",
            style::sanitize(first)
        );
    }
    let mut ranks = latest_of_each(merge.ranks);
    keep_one_job(&mut ranks, job)?;
    keep_latest_run(&mut ranks);
    ranks.sort_by_cached_key(|(it, _)| {
        (
            it.report.process.rank,
            it.report.process.host.clone(),
            it.pid,
        )
    });
    Ok(View::merged(ranks))
}

/// A directory may hold traces too, whose names begin with `braid-`.
fn files_of(source: &Path) -> io::Result<Vec<PathBuf>> {
    if !fs::metadata(source)?.is_dir() {
        return Ok(vec![source.into()]);
    }
    let is_trace = |path: &Path| {
        let mut first = [0];
        let is_named_so = path
            .file_name()
            .is_some_and(|it| it.as_encoded_bytes().starts_with(b"braid-"));
        is_named_so
            && File::open(path)
                .and_then(|mut it| it.read(&mut first))
                .is_ok()
            && first == *b"["
    };
    let mut files =
        (fs::read_dir(source)?.map(|entry| Ok(entry?.path()))).collect::<io::Result<Vec<_>>>()?;
    files.retain(|it| {
        it.extension().is_some_and(|it| it == "json") && it.is_file() && !is_trace(it)
    });
    files.sort();
    Ok(files)
}

impl Merge {
    fn add(&mut self, input: impl Read, name: &str) {
        let mut bytes = Vec::new();
        match input.take(MAX_INPUT_BYTES + 1).read_to_end(&mut bytes) {
            Err(cause) => return self.damage.push(format!("{name}: {cause}")),
            Ok(len) if len as u64 > MAX_INPUT_BYTES => {
                return (self.damage)
                    .push(format!("{name}: it is over 512 MiB; give each host a file"));
            }
            Ok(_) => {}
        }
        let text = String::from_utf8_lossy(&bytes);
        for text in interleaving::separate(text.trim_start_matches('\u{feff}')) {
            if let Err(error) = self.add_documents(&text) {
                self.damage.push(format!("{name}: {error:#}"));
            }
        }
    }

    fn add_documents(&mut self, text: &str) -> Result<()> {
        for document in serde_json::Deserializer::from_str(text).into_iter::<&RawValue>() {
            let text = document.context(NO_REPORT)?.get();
            // `jq -s` joins documents into a list.
            if text.starts_with('[') {
                let all: Vec<&RawValue> = serde_json::from_str(text)?;
                ensure!(all.iter().all(|it| it.get().starts_with('{')), NO_REPORT);
                all.iter().try_for_each(|it| self.add_documents(it.get()))?;
                continue;
            }
            let (reports, additions) = match serde_json::from_str::<Document<Report>>(text) {
                Ok(reports) if reports.format <= FORMAT => {
                    (reports, parse::<Document<Additions>>(text)?)
                }
                Err(cause) if parse::<Head>(text)?.format <= FORMAT => {
                    return Err(cause).context(NO_REPORT);
                }
                _ => bail!(
                    "it has format {}, and this release reads up to {FORMAT}; use a later release",
                    parse::<Head>(text)?.format
                ),
            };
            for (mut report, more) in reports.ranks.into_iter().zip(additions.ranks) {
                if report.unix_time == 0.0 {
                    report.unix_time = reports.unix_time;
                }
                let paths = more.peers.iter().flat_map(|peer| &peer.paths);
                let rates = Rates::given(&report, paths.map(|path| path.bytes_per_second));
                let rank = Rank {
                    pid: more.pid.unwrap_or(report.process.pid),
                    command: report.command.clone(),
                    problem: more.problem,
                    answer: None,
                    report,
                };
                self.ranks.push((rank, rates));
            }
        }
        Ok(())
    }
}

const NO_REPORT: &str = "it is not what `braid status --json` prints or BRAID_REPORT_DIR holds. If \
    a launcher has mixed the hosts' lines, as srun --unbuffered does, have each host write a file";

fn parse<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).context(NO_REPORT)
}

/// A launcher may have run the command several times on one host.
fn latest_of_each(ranks: Vec<(Rank, Rates)>) -> Vec<(Rank, Rates)> {
    let mut latest = HashMap::<_, (Rank, Rates)>::new();
    for (at, (rank, rates)) in ranks.into_iter().enumerate() {
        let id = &rank.report.process.id;
        // A rank whose report could not be read has no id.
        let key = (id.clone(), id.is_empty().then_some(at));
        if latest
            .get(&key)
            .is_none_or(|it| it.0.report.unix_time <= rank.report.unix_time)
        {
            latest.insert(key, (rank, rates));
        }
    }
    latest.into_values().collect()
}

/// A directory collects the reports of job after job, of which the latest is the one that is meant.
fn keep_one_job(ranks: &mut Vec<(Rank, Rates)>, wanted: Option<&str>) -> Result<()> {
    let name = |rank: &Rank| rank.report.job.clone().unwrap_or("none".into());
    let jobs = BTreeSet::from_iter(ranks.iter().map(|it| name(&it.0)));
    let latest = ranks
        .iter()
        .max_by(|a, b| a.0.report.unix_time.total_cmp(&b.0.report.unix_time));
    let job = match (wanted, latest) {
        (Some(job), Some(_)) if !jobs.contains(job) => {
            bail!(
                "no report is of job {job}; the reports are of {}",
                listed(&Vec::from_iter(jobs))
            )
        }
        (Some(job), _) => job.to_owned(),
        (None, Some((latest, _)))
            if jobs.len() > 1 && ranks.iter().all(|it| it.0.report.is_stored) =>
        {
            let (job, all) = (name(latest), listed(&Vec::from_iter(&jobs)));
            eprintln!(
                "{}",
                style::sanitize(&format!(
                    "braid: showing job {job}, the latest of {all}; see --job"
                ))
            );
            job
        }
        (None, _) => return Ok(()),
    };
    ranks.retain(|(rank, _)| name(rank) == job);
    Ok(())
}

/// A job that is requeued, restarted or has several steps stores reports under one id and rank again.
fn keep_latest_run(ranks: &mut Vec<(Rank, Rates)>) {
    let place = |it: &Report| Some((it.job.clone(), it.process.rank.filter(|_| it.is_stored)?));
    let start = |report: &Report| report.unix_time - report.uptime_seconds;
    let mut latest = HashMap::new();
    for report in ranks.iter().map(|it| &it.0.report) {
        if let Some(place) = place(report) {
            let known = latest.entry(place).or_insert(f64::MIN);
            *known = start(report).max(*known);
        }
    }
    let is_earlier = |it: &mut (Rank, _)| {
        place(&it.0.report).is_some_and(|at| start(&it.0.report) < latest[&at])
    };
    if let earlier @ 1.. = ranks.extract_if(.., is_earlier).count() {
        let count = counted(earlier, "report");
        eprintln!("braid: leaving out {count} of earlier runs; to see one, give --from its files");
    }
}
