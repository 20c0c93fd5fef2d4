//! The rank's process: loads the plugin, and drives it as it is told.

use std::collections::HashMap;
use std::io::{self, BufRead};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, mem, thread};

use nccl_plugin_host::{Net, Plugin, abi, log};
use serde_json::{Value, json};

use super::end::{End, Stage};
use super::orders::{EndId, Exit, Footprint, Order, Report, say};
use super::{FAILED, Mix, host_name};
use crate::network::namespace;
use crate::target::Target;

struct Server {
    net: Net,
    /// By the names of their members.
    devices: HashMap<Vec<String>, i32>,
    ends: Vec<End>,
    departure: Option<(u64, Duration, Exit)>,
}

pub fn serve(host: &str, target: Target) {
    namespace::take_host_name(host_name(host));
    if target.in_guest() {
        namespace::show_own_devices();
    }
    let channel = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().unwrap());
    let orders = read_orders();
    let plugin = Plugin::load(target.library().unwrap()).unwrap();
    let net = plugin.init();
    forward_log(&channel);
    let mut server = Server::new(net.unwrap());
    let shortest_nap = Duration::from_micros(target.scaled(200, 1500));
    let mut last_progress = Instant::now();
    let (pause, exit) = loop {
        if let Some(departure) = server.due_departure() {
            break departure;
        }
        let progress = server
            .ends
            .iter_mut()
            .map(End::advance)
            .filter(|&moved| moved)
            .count();
        let nap = if progress > 0 {
            last_progress = Instant::now();
            Duration::ZERO
        } else if server.ends.iter().any(End::has_work) {
            (last_progress.elapsed() / 50).clamp(shortest_nap, 8 * shortest_nap)
        } else {
            Duration::from_millis(50)
        };
        let answer = match orders.recv_timeout(nap) {
            Ok(order) => Some(server.obey(order)),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        forward_log(&channel);
        if let Some(answer) = answer {
            say(&channel, &Report::Answer(answer)).unwrap();
        }
    };
    thread::sleep(pause);
    if !matches!(exit, Exit::Plain | Exit::Abrupt) {
        server.ends.iter_mut().for_each(|end| end.close().unwrap());
    }
    if exit == Exit::Finalize {
        server.net.finalize().unwrap();
    }
    forward_log(&channel);
    if matches!(exit, Exit::Close | Exit::Plain) {
        std::process::exit(0);
    }
    // SAFETY: it takes no pointer, and does not return.
    unsafe { libc::_exit(0) }
}

impl Server {
    fn new(net: Net) -> Self {
        let entry = |index| (vec![net.properties(index).unwrap().name], index);
        let devices = (0..net.devices().unwrap()).map(entry).collect();
        Self {
            net,
            devices,
            ends: Vec::new(),
            departure: None,
        }
    }

    fn due_departure(&self) -> Option<(Duration, Exit)> {
        let (groups, pause, exit) = self.departure?;
        let statuses = self.ends.iter().map(|end| &end.status);
        if let Some(error) = statuses.clone().find_map(|status| status.error.as_ref()) {
            eprintln!("{error}");
            // SAFETY: it takes no pointer, and does not return.
            unsafe { libc::_exit(FAILED) }
        }
        (statuses.clone().all(|status| status.groups == groups)).then_some((pause, exit))
    }

    fn obey(&mut self, order: Order) -> Value {
        match order {
            Order::Listen { devices, mix } => {
                let device = self.device(&devices);
                let (listener, handle) = self.net.listen(device).unwrap();
                json!((
                    self.add(Stage::Listening(listener), device, mix),
                    handle.to_vec()
                ))
            }
            Order::Connect {
                devices,
                mix,
                handle,
            } => {
                let device = self.device(&devices);
                let connecting = self.net.connect(device, &handle.try_into().unwrap());
                json!(self.add(Stage::Connecting(connecting), device, mix))
            }
            Order::Allow(end, groups) => json!(self.ends[end].allow(groups)),
            Order::Status(end) => json!(self.ends[end].status),
            Order::AllowEach(groups) => {
                json!(self.ends.iter_mut().for_each(|end| _ = end.allow(groups)))
            }
            Order::Statuses => self.ends.iter().map(|end| json!(end.status)).collect(),
            Order::LongestPause(end) => json!(mem::take(&mut self.ends[end].longest_pause)),
            Order::RunShortOfDescriptors => json!(crate::descriptors::run_short()),
            Order::Footprint => json!(footprint()),
            Order::Close(end) => json!(self.ends[end].close().unwrap()),
            Order::Leave {
                groups,
                pause,
                exit,
            } => {
                self.departure = Some((groups, pause, exit));
                self.obey(Order::AllowEach(groups))
            }
        }
    }

    fn add(&mut self, stage: Stage, device: i32, mix: Mix) -> EndId {
        let widest = self.net.properties(device).unwrap().max_recvs;
        self.ends.push(End::new(stage, mix, widest as usize));
        self.ends.len() - 1
    }

    fn device(&mut self, names: &[String]) -> i32 {
        if let Some(&index) = self.devices.get(names) {
            return index;
        }
        let member = |name: &String| match self.devices.get(std::slice::from_ref(name)) {
            Some(&index) => index,
            None => panic!("{name} is not among {:?}", self.devices),
        };
        let members: Vec<_> = names.iter().map(member).collect();
        let fused = self.net.make_v_device(&members).unwrap();
        self.devices.insert(names.to_vec(), fused);
        fused
    }
}

fn read_orders() -> Receiver<Order> {
    let (forward, orders) = mpsc::sync_channel(1);
    thread::spawn(move || {
        for line in io::stdin().lock().lines().map_while(Result::ok) {
            let _ = forward.send(serde_json::from_str(&line).unwrap());
        }
    });
    orders
}

fn forward_log(channel: &UnixStream) {
    for log::Line { level, text, .. } in log::take() {
        let warning = level == abi::LOG_WARN;
        say(channel, &Report::Logged { warning, text }).unwrap();
    }
}

fn footprint() -> Footprint {
    let count = |directory| fs::read_dir(directory).unwrap().count();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let resident = status
        .split_once("RssAnon:")
        .unwrap()
        .1
        .split_whitespace()
        .next();
    Footprint {
        descriptors: count("/proc/self/fd"),
        threads: count("/proc/self/task"),
        heap: crate::heap::heap_bytes(),
        resident: resident.unwrap().parse::<usize>().unwrap() * 1024,
    }
}
