//! A message of 4 KiB: both ends together and the calling program, outside the kernel.

use std::path::{Path, PathBuf};

use anyhow::Result;
use nccl_plugin_host::{Buffer, Plugin};

use crate::callgrind::{self, Profile, batch, counted};

pub const ROLE: &str = "--counted";
const MESSAGE_BYTES: usize = 4 << 10;
const MESSAGES_IN_BATCH: u32 = 256;
const BATCHES: usize = 41;

pub fn compare(own: &Path, others: &[PathBuf]) -> Result<()> {
    let own_count = count(own)?;
    println!("{own_count:8.0}         {}", own.display());
    for other in others {
        let other_count = count(other)?;
        let ratio = own_count / other_count;
        println!("{other_count:8.0} {ratio:6.4}x {}", other.display());
    }
    Ok(())
}

fn count(plugin: &Path) -> Result<f64> {
    let profiles = callgrind::run(ROLE, plugin, BATCHES)?;
    Ok(callgrind::median(&profiles, Profile::total)? / f64::from(MESSAGES_IN_BATCH))
}

pub fn exchange(plugin: &str) -> Result<()> {
    let net = Plugin::load(plugin)?.init()?;
    let (sender, receiver) = net.connect_to_self(0, 0)?;
    let (source, target) = (Buffer::new(MESSAGE_BYTES), Buffer::new(MESSAGE_BYTES));
    let (from, to) = (sender.register(&source)?, receiver.register(&target)?);
    let message = || {
        let (mut receive, mut send) = (None, None);
        while receive.is_none() {
            receive = receiver.irecv(&[to.all()])?;
        }
        while send.is_none() {
            send = sender.isend(from.all())?;
        }
        let (mut receive, mut send) = receive.zip(send).expect("both were posted");
        while !(send.is_done() && receive.is_done()) {
            if !send.is_done() {
                sender.test(&mut send)?;
            }
            if !receive.is_done() {
                receiver.test(&mut receive)?;
            }
        }
        Ok(())
    };
    let mut messages = || (0..MESSAGES_IN_BATCH).try_for_each(|_| message());
    (0..BATCHES).try_for_each(|_| batch(&mut || counted(&mut messages)))
}
