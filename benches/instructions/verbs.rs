//! What runs inside a plugin on the in-memory libibverbs: from each call's entry to its return,
//! less what libibverbs does.

use std::env;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nccl_plugin_host::{Buffer, Plugin, RecvComm, Region, Request, SendComm};
use testkit::PATIENCE;
use testkit::mock::{self, Device, Fabric};
use testkit::process::set_env;
use testkit::rig::traced;

use crate::callgrind::{self, Profile, batch, counted};

/// A whole turn of either plugin's rings, so that a batch has its share of what is done rarely.
const REPEATS: usize = 256;
const BATCHES: usize = 5;
const SMALL: usize = 8;
const LARGE: usize = 1 << 20;
const HUGE: usize = 4 << 20;
/// The most messages that NCCL keeps in flight on a connection.
const PIPELINE: usize = 8;
const ROOM: usize = PIPELINE * LARGE;
/// Longer than the mock's adapter takes to fetch a request.
const FETCH_TIME: Duration = Duration::from_micros(25);

#[derive(Clone, Copy)]
enum Work {
    /// An `irecv`, an `isend`, and one `test` of each.
    Messages {
        bytes: usize,
        in_flight: usize,
        /// Messages to an `irecv`.
        group: usize,
    },
    IdleSend,
    IdleReceive,
    RefusedSend,
}

/// How both plugins are set up.
pub struct Setup {
    /// The argument that has this program make the calls.
    role: &'static str,
    title: &'static str,
    queue_pairs: &'static str,
    /// The NICs in each end's device.
    members: u8,
}

const SETUPS: [Setup; 3] = [
    Setup {
        role: "--counted-on-verbs",
        title: "one queue pair",
        queue_pairs: "1",
        members: 1,
    },
    Setup {
        role: "--counted-on-two-queue-pairs",
        title: "NCCL_IB_QPS_PER_CONNECTION=2",
        queue_pairs: "2",
        members: 1,
    },
    Setup {
        role: "--counted-on-fused-devices",
        title: "fused devices of two NICs",
        queue_pairs: "1",
        members: 2,
    },
];

const ROWS: [(&str, Work); 9] = [
    ("message of 8 B", messages(SMALL, 1)),
    ("message of 1 MiB", messages(LARGE, 1)),
    ("message of 8 B, 8 in flight", messages(SMALL, PIPELINE)),
    ("message of 1 MiB, 8 in flight", messages(LARGE, PIPELINE)),
    (
        "message of 1 MiB, groups of 8",
        Work::Messages {
            bytes: LARGE,
            in_flight: PIPELINE,
            group: PIPELINE,
        },
    ),
    ("message of 4 MiB", messages(HUGE, 1)),
    ("idle test of a send", Work::IdleSend),
    ("idle test of a receive", Work::IdleReceive),
    ("isend before its receive", Work::RefusedSend),
];

const fn messages(bytes: usize, in_flight: usize) -> Work {
    Work::Messages {
        bytes,
        in_flight,
        group: 1,
    }
}

pub fn setup_of(role: &str) -> Option<&'static Setup> {
    SETUPS.iter().find(|setup| setup.role == role)
}

pub fn compare(own: &Path, others: &[PathBuf]) -> Result<()> {
    println!("Instructions inside the plugin\n");
    for setup in &SETUPS {
        print_table(setup, own, others)?;
    }
    println!("Every message was checked, and went as RDMA writes from the caller's buffer.");
    Ok(())
}

fn print_table(setup: &Setup, own: &Path, others: &[PathBuf]) -> Result<()> {
    let own_counts = count(setup, own)?;
    let other_counts: Result<Vec<_>> = others.iter().map(|other| count(setup, other)).collect();
    let other_counts = other_counts?;
    print!("{:30} {:>6}", setup.title, "Braid");
    for other in others {
        let name = other.file_name().unwrap_or_default().to_string_lossy();
        print!(" {name:>20}  ratio");
    }
    for (row, (name, _)) in ROWS.iter().enumerate() {
        print!("\n{name:30} {:6.0}", own_counts[row]);
        for counts in &other_counts {
            let (count, ratio) = (counts[row], own_counts[row] / counts[row]);
            print!(" {count:20.0} {ratio:6.3}");
        }
    }
    println!("\n");
    Ok(())
}

fn count(setup: &Setup, plugin: &Path) -> Result<Vec<f64>> {
    let (program, mocks) = (env::current_exe()?, mock::library_dir().canonicalize()?);
    let inside = |profile: &Profile| {
        let entered = profile.within_calls(|caller, callee| {
            caller == program && callee != program && !callee.ends_with("libc.so.6")
        })?;
        let left = profile.within_calls(|caller, callee| {
            !caller.starts_with(&mocks) && callee.starts_with(&mocks)
        })?;
        ensure!(entered > left, "the profile shows no call of {plugin:?}");
        Ok(entered - left)
    };
    let profiles = callgrind::run(setup.role, plugin, ROWS.len() * BATCHES)?;
    let row = |profiles| Ok(callgrind::median(profiles, inside)? / REPEATS as f64);
    profiles.chunks(BATCHES).map(row).collect()
}

pub fn exchange(setup: &Setup, plugin: &str) -> Result<()> {
    let nic = |number| Device::infiniband(&format!("mlx5_{number}"), number);
    let fabric = Fabric::enter(&traced((1..=2 * setup.members).map(nic)));
    set_env([
        ("NCCL_SHM_DISABLE", "1"),
        ("NCCL_IB_QPS_PER_CONNECTION", setup.queue_pairs),
    ]);
    let net = Plugin::load(plugin)?.init()?;
    let device = |end: i32| match i32::from(setup.members) {
        1 => Ok(end),
        members => net.make_v_device(&Vec::from_iter(end * members..(end + 1) * members)),
    };
    let (from, to) = (device(0)?, device(1)?);
    let (sender, receiver) = net.connect_to_self(from, to)?;
    let (_silent, pacer) = net.connect_to_self(from, to)?;
    let (source, target) = (Buffer::new(ROOM), Buffer::new(ROOM));
    // The pages of an earlier probe may have lain where the source is now.
    let earlier_posts = fabric.calls("post_send").len();
    let unused = pacer.register(&target)?;
    let mut rig = Rig {
        from: sender.register(&source)?,
        to: receiver.register(&target)?,
        never_done: until(|| Ok(pacer.irecv(&[unused.all()])?))?,
        fabric,
        sender,
        receiver,
        pacer,
        source,
        target,
        sent: 0,
    };
    for (_, work) in ROWS {
        (0..BATCHES).try_for_each(|_| batch(&mut || rig.perform(work)))?;
    }
    rig.check_writes(earlier_posts)
}

struct Rig {
    fabric: Fabric,
    sender: SendComm,
    receiver: RecvComm,
    /// Testing a receive of another connection runs the mock's adapter, and is not counted.
    pacer: RecvComm,
    never_done: Request,
    source: Buffer,
    target: Buffer,
    from: Region,
    to: Region,
    sent: usize,
}

impl Rig {
    fn perform(&mut self, work: Work) -> Result<()> {
        let (bytes, in_flight, group, rounds) = match work {
            Work::Messages {
                bytes,
                in_flight,
                group,
            } => (bytes, in_flight, group, REPEATS / in_flight),
            _ => (LARGE, 1, 1, 1),
        };
        let place = |index: usize| index * bytes..(index + 1) * bytes;
        let tag = |index: usize| (index % group) as i32;
        let (whole, seed) = (0..in_flight * bytes, self.sent as u64);
        self.source.fill_pattern(whole.clone(), seed);
        let tally = |call: &mut dyn FnMut() -> Result<()>| match work {
            Work::Messages { .. } => counted(call),
            _ => call(),
        };
        let (mut receives, mut sends) = (Vec::new(), Vec::new());
        for _ in 0..rounds {
            if let Work::RefusedSend = work {
                repeat_in_vain(|| Ok(self.sender.isend(self.from.slice(0..bytes))?))?;
            }
            tally(&mut || {
                let slice = |index| self.to.slice(place(index)).tagged(tag(index));
                let slices: Vec<_> = (0..in_flight).map(slice).collect();
                let post = |group| until(|| Ok(self.receiver.irecv(group)?));
                let posted = slices.chunks(group).map(post);
                receives = posted.collect::<Result<_>>()?;
                Ok(())
            })?;
            self.settle(0)?;
            if let Work::IdleReceive = work {
                repeat_in_vain(|| Ok(self.receiver.test(&mut receives[0])?))?;
            }
            self.fabric.hold(matches!(work, Work::IdleSend));
            tally(&mut || {
                let slice = |index| self.from.slice(place(index)).tagged(tag(index));
                let post = |index| until(|| Ok(self.sender.isend(slice(index))?));
                let posted = (0..in_flight).map(post);
                sends = posted.collect::<Result<_>>()?;
                Ok(())
            })?;
            if let Work::IdleSend = work {
                repeat_in_vain(|| Ok(self.sender.test(&mut sends[0])?))?;
                self.fabric.hold(false);
            }
            self.settle(bytes)?;
            tally(&mut || {
                for (comm, requests) in
                    [(&*self.sender, &mut sends), (&self.receiver, &mut receives)]
                {
                    for request in requests {
                        let sizes = until(|| Ok(comm.test(request)?))?;
                        let are_right = sizes.iter().all(|&size| size == bytes);
                        ensure!(are_right, "a message of {bytes} came as {sizes:?}");
                    }
                }
                Ok(())
            })?;
            self.sent += whole.len();
        }
        let wrong = self.target.pattern_mismatch(whole, seed);
        ensure!(wrong.is_none(), "byte {wrong:?} of a message is wrong");
        Ok(())
    }

    /// Lets the adapter finish what is posted, so that no counted call has to be made twice.
    fn settle(&mut self, bytes: usize) -> Result<()> {
        let start = Instant::now();
        while start.elapsed() < FETCH_TIME {}
        // The mock moves 1 MiB in a turn.
        for _ in 0..=bytes >> 20 {
            self.pacer.test(&mut self.never_done)?;
        }
        Ok(())
    }

    fn check_writes(&self, earlier_posts: usize) -> Result<()> {
        let source = self.source.as_ptr() as u64..self.source.as_ptr() as u64 + ROOM as u64;
        let mut posts = self.fabric.calls("post_send").split_off(earlier_posts);
        posts.retain(|post| source.contains(&post.number("local")));
        let written: u64 = posts.iter().map(|post| post.number("length")).sum();
        ensure!(
            written == self.sent as u64,
            "verbs carried {written} of {} bytes",
            self.sent
        );
        Ok(())
    }
}

fn repeat_in_vain<T>(mut call: impl FnMut() -> Result<Option<T>>) -> Result<()> {
    counted(&mut || {
        for _ in 0..REPEATS {
            ensure!(call()?.is_none(), "a call that had to wait did not");
        }
        Ok(())
    })
}

fn until<T>(mut call: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let mut start = None;
    loop {
        if let Some(value) = call()? {
            return Ok(value);
        }
        if start.get_or_insert_with(Instant::now).elapsed() > PATIENCE {
            bail!("a request made no progress");
        }
        std::thread::yield_now();
    }
}
