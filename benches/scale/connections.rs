//! A rank's connections, from set-up to close.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{iter, mem, thread};

use anyhow::{Context, Result, ensure};
use nccl_plugin_host::{
    Buffer, Comm, Listener, Net, Plugin, RecvComm, Region, Request, SendComm, log,
};

/// Requests in flight, as in NCCL.
const WINDOW: usize = 8;
const LARGEST: usize = 256 << 10;
const SEED: u64 = 1;
const PATIENCE: Duration = Duration::from_secs(300);

pub struct Connections {
    net: Net,
    plugin_name: &'static str,
    source: Buffer,
    /// Has a slot for each request in flight.
    target: Buffer,
    listeners: Vec<Listener>,
    senders: Vec<(SendComm, Region)>,
    receivers: Vec<(RecvComm, Region)>,
}

/// The lengths that each connection carries: enough of every kind to go once round its queues and
/// buffers.
fn lengths() -> impl Iterator<Item = usize> {
    let runs = [(64, 300), (8 << 10, 16), (64 << 10, 10), (LARGEST, 2)];
    (runs.into_iter()).flat_map(|(len, count)| iter::repeat_n(len, count))
}

impl Connections {
    pub fn new(plugin: &Plugin) -> Result<Self> {
        let (source, target) = (Buffer::new(LARGEST), Buffer::new(WINDOW * LARGEST));
        source.fill_pattern(0..LARGEST, SEED);
        target.fill(0..target.len(), 0);
        Ok(Self {
            net: plugin.init()?,
            plugin_name: plugin.name(),
            source,
            target,
            listeners: Vec::new(),
            senders: Vec::new(),
            receivers: Vec::new(),
        })
    }

    pub fn listen(&mut self, count: usize) -> Result<Vec<Vec<u8>>> {
        let listen = |_| {
            let (listener, handle) = self.net.listen(0)?;
            self.listeners.push(listener);
            Ok(handle.to_vec())
        };
        (0..count).map(listen).collect()
    }

    /// Has all under way at once, and registers memory with each.
    pub fn connect(&mut self, handles: Vec<Vec<u8>>, pause: Duration) -> Result<()> {
        let mut pending = Vec::new();
        for (handle, listener) in handles.iter().zip(mem::take(&mut self.listeners)) {
            let connecting = self.net.connect(0, handle[..].try_into()?);
            pending.push((connecting, None, Some(listener), None));
        }
        let (began, mut left) = (Instant::now(), 2 * pending.len());
        while left > 0 {
            for (connecting, sender, listener, receiver) in &mut pending {
                if sender.is_none() {
                    *sender = connecting.poll()?;
                    left -= usize::from(sender.is_some());
                }
                if let Some(waiting) = listener {
                    *receiver = waiting.accept()?;
                }
                if let Some(used) = listener.take_if(|_| receiver.is_some()) {
                    used.close()?;
                    left -= 1;
                }
                log::take();
            }
            ensure!(began.elapsed() < PATIENCE, "{left} ends were not set up");
            thread::sleep(pause);
        }
        for (_, sender, _, receiver) in pending {
            let (sender, receiver) = sender.zip(receiver).context("an end is missing")?;
            let from = sender.register(&self.source)?;
            let to = receiver.register(&self.target)?;
            self.senders.push((sender, from));
            self.receivers.push((receiver, to));
        }
        Ok(())
    }

    pub fn carry(&self, connections: Range<usize>) -> Result<()> {
        connections.into_iter().try_for_each(|it| self.exchange(it))
    }

    /// Returns once each sender has logged a failover.
    pub fn await_failovers(&self) -> Result<()> {
        let (began, mut left) = (Instant::now(), self.senders.len());
        while left > 0 {
            ensure!(began.elapsed() < PATIENCE, "{left} links did not migrate");
            thread::sleep(Duration::from_millis(5));
            let is_failover = |line: &&log::Line| line.text.contains("failover with");
            left = left.saturating_sub(log::take().iter().filter(is_failover).count());
        }
        Ok(())
    }

    /// Returns how many ends were on that transport alone.
    pub fn close(&mut self, transport: &str) -> Result<usize> {
        let mut proven = 0;
        let mut prove = || {
            let is_proof = |line: &log::Line| {
                line.text.matches(" bytes over ").count() == 1
                    && line.text.ends_with(&format!(" bytes over {transport}"))
            };
            let is_proven = log::take().iter().any(is_proof) || self.plugin_name == transport;
            proven += usize::from(is_proven);
        };
        for (sender, region) in self.senders.drain(..) {
            sender.dereg_mr(region)?;
            sender.close()?;
            prove();
        }
        for (receiver, region) in self.receivers.drain(..) {
            receiver.dereg_mr(region)?;
            receiver.close()?;
            prove();
        }
        Ok(proven)
    }

    /// Sends on one connection and receives on another. Sends go ahead where they may.
    fn exchange(&self, index: usize) -> Result<()> {
        let ((sender, from), (receiver, to)) = (&self.senders[index], &self.receivers[index]);
        let (mut unsent, mut unposted) = (lengths().peekable(), lengths().enumerate().peekable());
        let (mut sends, mut receives) = (VecDeque::new(), VecDeque::new());
        let (began, mut left) = (Instant::now(), 2 * lengths().count());
        while left > 0 {
            let before = left;
            while sends.len() < WINDOW
                && let Some(&len) = unsent.peek()
                && let Some(request) = sender.isend(from.slice(0..len))?
            {
                sends.push_back((request, 0..len));
                unsent.next();
            }
            while receives.len() < WINDOW
                && let Some(&(number, len)) = unposted.peek()
            {
                let place = number % WINDOW * LARGEST..number % WINDOW * LARGEST + len;
                self.target.fill(place.clone(), 0);
                let Some(request) = receiver.irecv(&[to.slice(place.clone())])? else {
                    break;
                };
                receives.push_back((request, place));
                unposted.next();
            }
            while take_done(sender, &mut sends)?.is_some() {
                left -= 1;
            }
            while let Some(place) = take_done(receiver, &mut receives)? {
                let wrong = self.target.pattern_mismatch(place, SEED);
                ensure!(wrong.is_none(), "connection {index} delivered a wrong byte");
                left -= 1;
            }
            if left == before {
                ensure!(began.elapsed() < PATIENCE, "connection {index} is stuck");
                thread::sleep(Duration::from_micros(20));
            }
        }
        Ok(())
    }
}

fn take_done(
    comm: &Comm,
    open: &mut VecDeque<(Request, Range<usize>)>,
) -> Result<Option<Range<usize>>> {
    let Some((request, _)) = open.front_mut() else {
        return Ok(None);
    };
    let done = comm.test(request)?;
    Ok(done.and_then(|_| open.pop_front()).map(|(_, place)| place))
}
