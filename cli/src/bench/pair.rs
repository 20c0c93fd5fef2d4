//! The two ranks of each plugin, as the coordinator drives them.

use std::path::PathBuf;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};

use super::Options;
use super::local::{LocalRanks, Placement};
use super::protocol::{Answer, Identity, Memory, Order, Pass, Reply};
use super::remote::RemoteRanks;

const LEADER: usize = 0;
const FOLLOWER: usize = 1;

/// How long to wait, after one rank has failed, for the other rank's error.
const SECOND_FAILURE_WAIT: Duration = Duration::from_millis(200);

pub struct Pairs {
    leaders: LocalRanks,
    followers: Followers,
    /// Each answer comes with the number of its rank.
    answers: Receiver<(usize, Answer)>,
    libraries: Vec<PathBuf>,
    rank_names: [String; 2],
    timeout: Duration,
}

enum Followers {
    Local(LocalRanks),
    Remote(RemoteRanks),
}

impl Pairs {
    pub fn start(libraries: &[PathBuf], options: &Options) -> Result<Self> {
        let (sender, answers) = mpsc::channel();
        let from = |rank: usize| {
            let sender = sender.clone();
            move |answer| drop(sender.send((rank, answer)))
        };
        let timeout = options.timeout() + options.sample_time();
        let placement = Placement {
            device: options.device.as_deref(),
            peer_is_local: options.peer.is_none(),
        };
        let (followers, follower_name) = match &options.peer {
            Some(peer) => {
                let ranks = RemoteRanks::connect(peer, libraries.len(), timeout, from(FOLLOWER))?;
                (Followers::Remote(ranks), format!("rank 1 at {peer}"))
            }
            None => {
                let ranks = LocalRanks::start(libraries, placement, from(FOLLOWER))?;
                (Followers::Local(ranks), "rank 1".into())
            }
        };
        Ok(Self {
            leaders: LocalRanks::start(libraries, placement, from(LEADER))?,
            followers,
            answers,
            libraries: libraries.to_vec(),
            rank_names: ["rank 0".into(), follower_name],
            timeout,
        })
    }

    /// Loads the plugin and makes a connection each way, for messages up to `largest`.
    /// Returns the memory that the plugin got, which may not be what was `wanted`.
    pub fn connect(
        &self,
        plugin: usize,
        largest: usize,
        wanted: Memory,
    ) -> Result<(Identity, Memory)> {
        let needs_gpu = wanted != Memory::Host;
        let listen = Order::Listen { needs_gpu };
        let [
            Reply::Listening {
                handle: leader,
                plugin: identity,
                takes_gpu_memory: leader_takes,
            },
            Reply::Listening {
                handle: follower,
                plugin: theirs,
                takes_gpu_memory: follower_takes,
            },
        ] = self.exchange(plugin, [listen.clone(), listen])?
        else {
            return Err(out_of_turn());
        };
        let (ours, server) = (&identity.name, &theirs.name);
        if ours != server {
            bail!("this host has loaded {ours}, but the server {server}");
        }
        let refuses = |rank: &usize| needs_gpu && ![leader_takes, follower_takes][*rank];
        let memory = match [LEADER, FOLLOWER].into_iter().find(refuses) {
            None => wanted,
            // NCCL would give such a plugin host buffers too, so the comparison is fair.
            Some(_) if plugin > 0 => Memory::Host,
            Some(rank) => bail!(
                "{}: device {} of {} takes no GPU pointers; for Braid set BRAID_GPU_DIRECT=on, \
                 or else use --memory host",
                self.rank_names[rank],
                [&identity, &theirs][rank].device,
                identity.name
            ),
        };
        let orders = [follower, leader].map(|handle| Order::Connect {
            handle,
            largest,
            memory,
        });
        match self.exchange(plugin, orders)? {
            [Reply::Connected, Reply::Connected] => Ok((identity, memory)),
            _ => Err(out_of_turn()),
        }
    }

    /// Returns the seconds that the leader measured.
    pub fn run(&self, plugin: usize, pass: Pass) -> Result<f64> {
        match self.exchange(plugin, [Order::Lead(pass), Order::Follow(pass)])? {
            [Reply::Passed { seconds }, Reply::Passed { .. }] => Ok(seconds),
            _ => Err(out_of_turn()),
        }
    }

    /// Returns the transports, and this host's NICs, that have carried the data. Only Braid tells.
    pub fn close(&self, plugin: usize) -> Result<(Vec<String>, Vec<String>)> {
        match self.exchange(plugin, [Order::Close, Order::Close])? {
            [Reply::Closed { transports, nics }, Reply::Closed { .. }] => Ok((transports, nics)),
            _ => Err(out_of_turn()),
        }
    }

    pub fn finish(self) {
        if let Followers::Remote(ranks) = &self.followers {
            ranks.finish();
        }
    }

    fn exchange(&self, plugin: usize, [lead, follow]: [Order; 2]) -> Result<[Reply; 2]> {
        match &self.followers {
            Followers::Local(ranks) => ranks.order(plugin, &follow)?,
            Followers::Remote(ranks) => ranks.order(plugin, follow),
        }
        self.leaders.order(plugin, &lead)?;

        let deadline = Instant::now() + self.timeout;
        let mut replies = [None, None];
        loop {
            if let [Some(leader), Some(follower)] = replies {
                return Ok([leader, follower]);
            }
            let Some((rank, answer)) = self.next_answer(deadline) else {
                let (library, seconds) = (self.libraries[plugin].display(), self.timeout.as_secs());
                bail!("{library} has not finished after {seconds} s (see --timeout)");
            };
            if let Some(failure) = self.describe_failure(rank, &answer) {
                return Err(self.with_other_failure(rank, failure));
            }
            if answer.plugin != plugin || replies[rank].replace(answer.reply).is_some() {
                return Err(out_of_turn());
            }
        }
    }

    /// The first failure to arrive may be only the effect of the other rank's.
    fn with_other_failure(&self, failed: usize, first: String) -> anyhow::Error {
        let deadline = Instant::now() + SECOND_FAILURE_WAIT;
        let second = std::iter::from_fn(|| self.next_answer(deadline))
            .filter(|(rank, _)| *rank != failed)
            .find_map(|(rank, answer)| self.describe_failure(rank, &answer));
        match second {
            Some(second) => anyhow!("\n  {first}\n  {second}"),
            None => anyhow!(first),
        }
    }

    fn describe_failure(&self, rank: usize, answer: &Answer) -> Option<String> {
        let Reply::Failed(reason) = &answer.reply else {
            return None;
        };
        let rank = &self.rank_names[rank];
        let library = self.libraries.get(answer.plugin);
        Some(match library.and_then(|path| path.file_name()) {
            Some(file) => format!("{rank} of {}: {reason}", file.display()),
            None => format!("{rank}: {reason}"),
        })
    }

    fn next_answer(&self, deadline: Instant) -> Option<(usize, Answer)> {
        let left = deadline.saturating_duration_since(Instant::now());
        self.answers.recv_timeout(left).ok()
    }
}

fn out_of_turn() -> anyhow::Error {
    anyhow!("a rank answered out of turn")
}
