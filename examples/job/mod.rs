//! What the examples share: starting their ranks, and data that can be checked.
//!
//! Run by itself, an example starts its ranks as processes on loopback. To spread it over hosts,
//! start each rank with `RANK`, `WORLD_SIZE`, and `ID_FILE` naming a new file that all can read.

// Each example uses a different part.
#![allow(dead_code)]

use std::io::Write;
use std::iter::zip;
use std::os::unix::fs::OpenOptionsExt;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use braid::{Memory, Rendezvous, UniqueId};

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub const TIMEOUT: Duration = Duration::from_secs(60);

/// Runs `body` on each rank. There are `size` of them, unless `WORLD_SIZE` says otherwise.
pub fn run(size: u32, body: impl FnOnce(&Rendezvous) -> Result<()>) -> ExitCode {
    let outcome = number("WORLD_SIZE", size).and_then(|size| match env::var_os("RANK") {
        Some(_) => body(&join(number("RANK", 0)?, size)?),
        None => start_ranks(size),
    });
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Reads a number from the environment.
pub fn number(variable: &str, default: u32) -> Result<u32> {
    let parse = |text: String| {
        text.parse()
            .map_err(|_| format!("{variable}={text:?} is not a count"))
    };
    Ok(env::var(variable).map_or(Ok(default), parse)?)
}

/// Returns bytes that depend on the seed and on their position.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let word = |index: u64| {
        let mixed = ((seed << 32) + index + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (mixed ^ mixed >> 29).to_le_bytes()
    };
    let words: Vec<_> = (0..len.div_ceil(8) as u64).map(word).collect();
    let mut bytes = words.into_flattened();
    bytes.truncate(len);
    bytes
}

pub fn check(memory: &Memory, offset: usize, expected: &[u8]) -> Result<()> {
    let mut found = vec![0; expected.len()];
    memory.load(offset, &mut found)?;
    if found == expected {
        return Ok(());
    }
    let right = zip(&found, expected).take_while(|(a, b)| a == b).count();
    Err(format!("a wrong byte at offset {}", offset + right).into())
}

fn start_ranks(size: u32) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let interface = env::var_os("NCCL_SOCKET_IFNAME").unwrap_or("lo".into());
    let start = |rank: u32| {
        Command::new(env::current_exe()?)
            .envs([("RANK", rank.to_string()), ("WORLD_SIZE", size.to_string())])
            .env("ID_FILE", directory.path().join("id"))
            .env("NCCL_SOCKET_IFNAME", &interface)
            .spawn()
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    let mut failures = 0;
    for rank in ranks {
        failures += u32::from(!rank?.wait()?.success());
    }
    match failures {
        0 => Ok(()),
        _ => Err(format!("{failures} of {size} ranks failed").into()),
    }
}

fn join(rank: u32, size: u32) -> Result<Rendezvous> {
    let path = env::var_os("ID_FILE").ok_or("set ID_FILE to a new file that all ranks can read")?;
    if rank == 0 {
        // The file is private, because any process that has the id can join.
        let mut options = fs::File::options();
        let file = options.write(true).create_new(true).mode(0o600).open(&path);
        let mut file = file.map_err(|cause| format!("cannot create ID_FILE={path:?}: {cause}"))?;
        writeln!(file, "{}", UniqueId::new()?)?;
    }
    let began = Instant::now();
    let id = loop {
        match fs::read_to_string(&path) {
            Ok(line) if line.ends_with('\n') => break line.parse()?,
            _ if began.elapsed() < TIMEOUT => thread::sleep(Duration::from_millis(5)),
            _ => return Err(format!("rank 0 has not written ID_FILE={path:?}").into()),
        }
    };
    Ok(Rendezvous::join(&id, rank, size, TIMEOUT)?)
}
