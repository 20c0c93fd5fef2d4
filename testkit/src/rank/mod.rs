//! A rank in a process of its own, which a case directs with orders.
//!
//! This file has the case's side. The other files run in the rank, which keeps calling the plugin
//! for whatever is unfinished, as NCCL's proxy thread does.

mod end;
mod orders;
mod serve;
mod traffic;

use std::cell::Cell;
use std::ops::{Deref, Range};
use std::process::Command;
use std::rc::Rc;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

pub use orders::*;
use serde::de::{DeserializeOwned, IgnoredAny};
pub use serve::serve;
pub use traffic::{Mix, WINDOW};

use crate::memory::{Kind, Span};
use crate::mock::Census;
use crate::process::{self, Process};
use crate::procfs::Footprint;
use crate::{
    ByteCounts, Channel, Log, PATIENCE, byte_counts, eventually, holds_within, note, until,
};

/// The name under which a suite's program becomes a rank.
pub const ROLE: &str = "rank";
/// The variable that picks the rank's table, if that is not to be the newest.
pub const TABLE_VERSION: &str = "TESTKIT_TABLE_VERSION";

pub struct Rank {
    /// The rank's name in the case's output.
    pub host: &'static str,
    process: Process,
    channel: Arc<Channel>,
    answers: mpsc::Receiver<serde_json::Value>,
    /// How many answers to [`Rank::send`] are still to be skipped.
    unwanted: Cell<usize>,
    log: Arc<Mutex<Log>>,
    at_start: Cell<Option<Leftovers>>,
}

/// One end of a link.
#[derive(Clone)]
pub struct End {
    pub rank: Rc<Rank>,
    id: usize,
}

/// Memory that is registered on an end.
pub struct Buffer {
    end: End,
    region: usize,
    pub span: Span,
}

pub struct Request {
    end: End,
    id: usize,
}

impl Rank {
    /// `command` runs this program for [`ROLE`]. This does not wait for the process to start.
    pub fn spawn(host: &'static str, mut command: Command) -> Rc<Self> {
        let channel = Arc::new(Channel::to_child(&mut command));
        let (forward, answers) = mpsc::channel();
        let log = Arc::<Mutex<Log>>::default();
        let (reports, kept) = (channel.clone(), log.clone());
        thread::spawn(move || {
            while let Some(report) = reports.recv() {
                match report {
                    Report::Answer(answer) => _ = forward.send(answer),
                    Report::Logged(text, is_warning) => {
                        let level = if is_warning { "WARN" } else { "INFO" };
                        let line = text.split_once("NET/Braid : ").map_or(&*text, |it| it.1);
                        note(format_args!("{host} {level} {line}"));
                        kept.lock().unwrap().push(text, is_warning);
                    }
                }
            }
        });
        Rc::new(Self {
            host,
            process: Process::spawn(&mut command),
            channel,
            answers,
            unwanted: 0.into(),
            log,
            at_start: None.into(),
        })
    }

    /// Unless it is killed, the rank must end with the descriptors, mappings and objects of the
    /// mock libcuda that it has now. Call this before the first order.
    pub fn check_leaks_on_drop(&self) {
        self.at_start.set(Some(self.ask(Order::Leftovers)));
    }

    /// Gives an order without waiting, so the rank may be stopped or gone.
    pub fn send(&self, order: Order) {
        self.channel.send(&order);
        self.unwanted.set(self.unwanted.get() + 1);
    }

    /// Gives an order, and waits until it has been carried out.
    #[track_caller]
    pub fn tell(&self, order: Order) {
        self.ask::<IgnoredAny>(order);
    }

    #[track_caller]
    pub fn ask<T: DeserializeOwned>(&self, order: Order) -> T {
        self.channel.send(&order);
        let mut answers = std::iter::from_fn(|| self.answers.recv_timeout(PATIENCE).ok());
        let Some(answer) = answers.nth(self.unwanted.take()) else {
            let (host, status) = (self.host, self.exit_status());
            panic!("{host} did not answer {order:?}; its exit status is {status:?}");
        };
        serde_json::from_value(answer).unwrap()
    }

    /// Returns the end and its handle.
    pub fn listen(self: &Rc<Self>, options: EndOptions) -> (End, Vec<u8>) {
        let (id, handle) = self.ask(Order::Listen(options));
        let rank = self.clone();
        (End { rank, id }, handle)
    }

    /// Begins to connect, and does not wait for the connection.
    pub fn connect(self: &Rc<Self>, options: EndOptions, handle: Vec<u8>) -> End {
        let id = self.ask(Order::Connect(options, handle));
        let rank = self.clone();
        End { rank, id }
    }

    /// Returns the sending and the receiving end of a new link between the first devices.
    pub fn link_to(self: &Rc<Self>, receiver: &Rc<Self>) -> [End; 2] {
        let (receiver, handle) = receiver.listen(EndOptions::default());
        let ends = [self.connect(EndOptions::default(), handle), receiver];
        ends.iter().for_each(|end| _ = end.connected());
        ends
    }

    /// Has the rank leave as soon as each of its ends has carried `groups` groups.
    pub fn leave_after(&self, groups: u64, exit: Exit) {
        self.tell(Order::Leave(groups, Duration::ZERO, exit));
    }

    pub fn allocate(&self, kind: Kind, device: i32, len: usize) -> Span {
        self.ask(Order::Allocate(kind, device, len))
    }

    pub fn census(&self) -> Census {
        self.ask(Order::Census)
    }

    pub fn footprint(&self) -> Footprint {
        self.ask(Order::Footprint)
    }

    /// Returns all that the plugin had logged when the rank last answered, and maybe more.
    pub fn log(&self) -> Log {
        self.log.lock().unwrap().clone()
    }

    /// Returns all that the plugin has logged until now. The rank must be able to answer.
    pub fn current_log(&self) -> Log {
        self.tell(Order::Statuses);
        self.log()
    }

    pub fn signal(&self, signal: libc::c_int) {
        note(format_args!("signal {signal} to {}", self.host));
        process::signal(self.pid(), signal);
    }

    pub fn stop(&self) {
        process::stop(self.pid());
    }

    pub fn kill(&self) {
        self.at_start.take();
        self.process.kill();
    }
}

impl Deref for Rank {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if let Some(at_start) = self.at_start.take().filter(|_| !thread::panicking()) {
            self.tell(Order::Finalize);
            let leftovers = || self.ask::<Leftovers>(Order::Leftovers);
            holds_within(PATIENCE / 8, || leftovers() == at_start);
            assert_eq!(leftovers(), at_start);
        }
    }
}

impl End {
    #[track_caller]
    pub fn ask<T: DeserializeOwned>(&self, order: EndOrder) -> T {
        self.rank.ask(Order::End(self.id, order))
    }

    pub fn status(&self) -> Status {
        self.ask(EndOrder::Status)
    }

    /// Panics if the plugin has returned an error.
    pub fn healthy(&self) -> Status {
        let status = self.status();
        if let Some(error) = &status.error {
            panic!("at {}, {error}", self.rank.host);
        }
        status
    }

    /// Waits for the connection, and returns how long it took.
    #[track_caller]
    pub fn connected(&self) -> Duration {
        until("the connection", || self.healthy().set_up)
    }

    pub fn allow(&self, groups: u64) -> u64 {
        self.ask(EndOrder::Allow(groups))
    }

    /// Has this sending end keep at most `lead` groups ahead of a receiving end of the same rank, as
    /// in a ring.
    pub fn forward(&self, from: &Self, lead: u64) {
        self.rank.tell(Order::Forward(from.id, self.id, lead));
    }

    pub fn buffer(&self, kind: Kind, device: i32, len: usize) -> Buffer {
        self.register(self.rank.allocate(kind, device, len))
    }

    pub fn register(&self, span: Span) -> Buffer {
        let (end, region) = (self.clone(), self.ask(EndOrder::Register(span)));
        Buffer { end, region, span }
    }

    pub fn close(&self) {
        self.ask(EndOrder::Close)
    }

    /// Closes the end, and returns what the log counts for it. `direction` is `to` or `from`.
    pub fn close_and_count(&self, direction: &str) -> ByteCounts {
        self.close();
        let words = format!("closed the link {direction} ");
        byte_counts(&self.rank.log().containing(&words).pop().unwrap())
    }
}

impl Buffer {
    pub fn write(&self, range: Range<usize>, content: Content) {
        (self.end.rank).tell(Order::Write(self.span.part(range), content));
    }

    #[track_caller]
    pub fn assert_holds(&self, range: Range<usize>, content: Content) {
        let span = self.span.part(range);
        let mismatch: Option<usize> = self.end.rank.ask(Order::Compare(span, content));
        assert_eq!(mismatch, None, "{span:?} should hold {content:?}");
    }

    /// Sends or receives, as the buffer's end does.
    pub fn post(&self, range: Range<usize>, polled: bool) -> Request {
        let order = EndOrder::Post(self.region, self.span.part(range), polled);
        let (end, id) = (self.end.clone(), self.end.ask(order));
        Request { end, id }
    }

    pub fn deregister(&self) {
        self.end.ask(EndOrder::Deregister(self.region, false))
    }

    /// Deregisters the memory and at once overwrites it, as an application that reuses it would.
    pub fn take_back(&self) {
        self.end.ask(EndOrder::Deregister(self.region, true))
    }
}

impl Request {
    /// Waits until the plugin has taken the request.
    pub fn posted(self) -> Self {
        eventually("a request", || self.end.ask(EndOrder::IsPosted(self.id)));
        self
    }

    #[track_caller]
    pub fn wait(&self) -> Outcome {
        until("an outcome", || self.end.ask(EndOrder::Outcome(self.id)))
    }
}
