//! Runs this program again under callgrind, and reads the profiles.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// What ran inside [`counted`] during one [`batch`].
pub struct Profile(String);

/// Valgrind finds it by its name.
#[inline(never)]
#[unsafe(no_mangle)]
pub fn batch(work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    work().context("a batch failed")
}

/// Valgrind finds it by its name.
#[inline(never)]
#[unsafe(no_mangle)]
pub fn counted(work: &mut dyn FnMut() -> Result<()>) -> Result<()> {
    work().context("a counted call failed")
}

pub fn run(role: &str, plugin: &Path, batches: usize) -> Result<Vec<Profile>> {
    let dumps = tempfile::tempdir()?;
    let output = dumps.path().join("out");
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--fair-sched=yes"])
        .args(["--toggle-collect=counted", "--dump-after=batch"])
        .args(["--compress-strings=no", "--compress-pos=no"])
        .arg(format!("--callgrind-out-file={}", output.display()))
        .args([&*env::current_exe()?, role.as_ref(), plugin])
        .env("NCCL_SOCKET_IFNAME", "lo")
        .status()
        .context("cannot run valgrind; install it")?;
    ensure!(status.success(), "{plugin:?} failed");
    let read = |batch: usize| fs::read_to_string(output.with_extension(batch.to_string()));
    (1..=batches).map(|it| Ok(Profile(read(it)?))).collect()
}

/// It leaves out the first batch, and those in which the caller spun while the background ran.
pub fn median(profiles: &[Profile], count: impl Fn(&Profile) -> Result<u64>) -> Result<f64> {
    let mut counts = profiles.iter().map(count).collect::<Result<Vec<_>>>()?;
    counts.sort_unstable();
    Ok(counts[counts.len() / 2] as f64)
}

impl Profile {
    pub fn total(&self) -> Result<u64> {
        let summary = self.0.lines().find_map(|it| it.strip_prefix("summary: "));
        Ok(summary.context("a profile has no summary")?.parse()?)
    }

    /// All that ran within the calls that `is_wanted` picks by the files of caller and callee.
    pub fn within_calls(&self, is_wanted: impl Fn(&Path, &Path) -> bool) -> Result<u64> {
        let (mut caller, mut callee, mut sum) = ("", None, 0);
        let mut lines = self.0.lines();
        while let Some(line) = lines.next() {
            match line.split_once('=') {
                Some(("ob", file)) => caller = file,
                Some(("cob", file)) => callee = Some(file),
                Some(("calls", _)) => {
                    let cost = lines.next().context("a call has no cost")?;
                    let cost: u64 = cost.split(' ').nth(1).unwrap_or("0").parse()?;
                    if is_wanted(caller.as_ref(), callee.take().unwrap_or(caller).as_ref()) {
                        sum += cost;
                    }
                }
                _ => {}
            }
        }
        Ok(sum)
    }
}
