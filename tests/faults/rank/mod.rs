//! A rank, as the director sees it. The other modules here run in the rank's own process.

mod end;
mod mix;
mod orders;
mod serve;
mod traffic;

use std::cell::RefCell;
use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, ExitStatus};
use std::rc::Rc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

pub use mix::{KIB, MIB, Mix};
pub use orders::{EndId, Exit, Footprint, Order, Status};
use serde::de::DeserializeOwned;
use serde_json::Value;
pub use serve::serve;
pub use traffic::WINDOW;

use self::orders::{Report, say};
use crate::journal::{Log, note};
use crate::launch::own_program;
use crate::network::Network;
use crate::wait::{PATIENCE, until};

pub const ROLE: &str = "--rank";
/// The exit status of a rank to which the plugin returned an error. Wrong data makes it panic.
pub const FAILED: i32 = 3;

pub struct Rank {
    pub host: &'static str,
    process: RefCell<Child>,
    channel: UnixStream,
    answers: Receiver<Value>,
    log: Arc<Mutex<Log>>,
}

pub fn host_name(host: &str) -> String {
    format!("host-{host}")
}

impl Rank {
    pub fn start(network: &Network, host: &'static str) -> Rc<Self> {
        let (channel, theirs) = UnixStream::pair().unwrap();
        let mut command = own_program();
        command
            .args([ROLE, host, network.target.name()])
            .stdin(OwnedFd::from(theirs));
        let process = RefCell::new(network.on(host, || command.spawn()).unwrap());
        let (forward, answers) = mpsc::channel();
        let log = Arc::default();
        let (reports, kept) = (channel.try_clone().unwrap(), Arc::clone(&log));
        thread::spawn(move || read_reports(host, reports, &kept, &forward));
        Rc::new(Self {
            host,
            process,
            channel,
            answers,
            log,
        })
    }

    pub fn name(&self) -> String {
        host_name(self.host)
    }

    pub fn pid(&self) -> u32 {
        self.process.borrow().id()
    }

    #[track_caller]
    pub fn ask<T: DeserializeOwned>(&self, order: Order) -> T {
        self.tell(&order);
        match self.answers.recv_timeout(PATIENCE) {
            Ok(answer) => serde_json::from_value(answer).unwrap(),
            Err(error) => {
                let status = self.process.borrow_mut().try_wait();
                panic!(
                    "{} did not answer {order:?}: {error}, {status:?}",
                    self.host
                )
            }
        }
    }

    /// For a rank that may be stopped. The answer stays unread, so [`Rank::ask`] must not follow.
    pub fn tell(&self, order: &Order) {
        // A rank that is gone shows in the lack of an answer, or in its exit status.
        let _ = say(&self.channel, order);
    }

    /// Has the rank leave as soon as all its ends have done so many groups.
    pub fn leave_after(&self, groups: u64, exit: Exit) {
        let pause = Duration::ZERO;
        self.ask(Order::Leave {
            groups,
            pause,
            exit,
        })
    }

    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.process.borrow_mut().try_wait().unwrap()
    }

    pub fn footprint(&self) -> Footprint {
        self.ask(Order::Footprint)
    }

    /// All that the plugin had logged when the rank last answered, and maybe more.
    pub fn log(&self) -> Log {
        self.log.lock().unwrap().clone()
    }

    pub fn signal(&self, signal: libc::c_int) {
        note(format_args!("signal {signal} to {}", self.host));
        let child = self.pid() as libc::pid_t;
        // SAFETY: it takes no pointer.
        assert_eq!(unsafe { libc::kill(child, signal) }, 0);
    }

    pub fn wait_for_exit(&self) -> ExitStatus {
        let status = until("a rank to exit", || self.exit_status());
        note(format_args!("{} ended with {status}", self.host));
        status
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.get_mut().kill();
        let _ = self.process.get_mut().wait();
    }
}

fn read_reports(host: &str, channel: UnixStream, log: &Mutex<Log>, answers: &Sender<Value>) {
    for line in BufReader::new(channel).lines().map_while(Result::ok) {
        match serde_json::from_str(&line) {
            Ok(Report::Answer(answer)) => _ = answers.send(answer),
            Ok(Report::Logged { warning, text }) => {
                let level = if warning { "WARN" } else { "INFO" };
                note(format_args!(
                    "{host} {level} {}",
                    text.trim_start_matches("NET/Braid : ")
                ));
                log.lock().unwrap().push(warning, text);
            }
            // It was killed in mid-line.
            Err(_) => return,
        }
    }
}
