//! The rank's process, which loads the plugin and drives it as it is told.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::time::{Duration, Instant};
use std::{env, mem, thread};

use nccl_plugin_host::{Net, Plugin, VERSIONS, abi, log};
use serde_json::{Value, json};

use super::TABLE_VERSION;
use super::end::{End, Stage};
use super::orders::*;
use crate::memory::Heap;
use crate::mock::Gpu;
use crate::process::{exit_at_once, set_descriptor_limits};
use crate::procfs::{self, Footprint};
use crate::{Channel, mismatch, namespace, paths};

struct Server {
    plugin: Plugin,
    net: Option<Net>,
    /// The devices that the rank has used, by the names of their members.
    devices: HashMap<Vec<String>, i32>,
    ends: Vec<End>,
    heap: Heap,
    polls: bool,
    /// Whether the rank has made the mock libcuda's context current, as an application does.
    has_gpu: bool,
    departure: Option<(u64, Duration, Exit)>,
    /// See [`Order::Forward`].
    forwarding: Option<(usize, usize, u64)>,
}

/// Answers each order on the socket that is the standard input.
pub fn serve() {
    let channel = Channel::from_stdin();
    let version = env::var(TABLE_VERSION).map_or(*VERSIONS.end(), |text| text.parse().unwrap());
    let mut server = Server {
        plugin: Plugin::load_version(paths::plugin(), version).unwrap(),
        net: None,
        devices: HashMap::new(),
        ends: Vec::new(),
        heap: Heap::default(),
        polls: true,
        has_gpu: false,
        departure: None,
        forwarding: None,
    };
    let shortest_nap = Duration::from_micros(if namespace::in_guest() { 1500 } else { 200 });
    let mut last_progress = Instant::now();
    while !server.is_done() {
        let mut nap = Duration::from_millis(50);
        if server.polls && server.advance() {
            last_progress = Instant::now();
            nap = Duration::ZERO;
        } else if server.polls && server.ends.iter().any(End::has_work) {
            nap = (last_progress.elapsed() / 50).clamp(shortest_nap, 8 * shortest_nap);
        }
        let mut answer = None;
        if channel.is_readable(nap) {
            let Some(order) = channel.recv() else { return };
            answer = Some(server.obey(order));
            assert!(!server.has_gpu || Gpu::cuda().thread_is_undisturbed());
        }
        forward_log(&channel);
        if let Some(answer) = answer {
            channel.send(&Report::Answer(answer));
        }
    }
    server.leave(&channel);
}

impl Server {
    /// Says whether any end got further.
    fn advance(&mut self) -> bool {
        if let Some((from, to, lead)) = self.forwarding {
            self.ends[to].allowed = self.ends[from].status.groups + lead;
        }
        self.ends
            .iter_mut()
            .fold(false, |any, end| end.advance() | any)
    }

    fn is_done(&self) -> bool {
        let Some((groups, ..)) = self.departure else {
            return false;
        };
        if let Some(error) = self.ends.iter().find_map(|end| end.status.error.as_ref()) {
            eprintln!("{error}");
            exit_at_once(FAILED);
        }
        self.ends.iter().all(|end| end.status.groups == groups)
    }

    fn leave(mut self, channel: &Channel) -> ! {
        let (_, pause, exit) = self.departure.unwrap();
        thread::sleep(pause);
        match exit {
            Exit::Finalize => self.finalize(),
            Exit::Close | Exit::CloseAndAbrupt => self.ends.iter_mut().for_each(End::close),
            Exit::Plain | Exit::Abrupt => {}
        }
        forward_log(channel);
        if matches!(exit, Exit::Close | Exit::Plain) {
            std::process::exit(0);
        }
        exit_at_once(0)
    }

    fn obey(&mut self, order: Order) -> Value {
        let heap = &self.heap;
        match order {
            Order::Init => _ = self.net(),
            Order::Poll(polls) => self.polls = polls,
            Order::Listen(options) => {
                let device = self.device(&options.devices);
                let (listener, handle) = self.net().listen(device).unwrap();
                let end = self.add(Stage::Listening(listener), device, options);
                return json!((end, handle.to_vec()));
            }
            Order::Connect(options, handle) => {
                let device = self.device(&options.devices);
                let connecting = self.net().connect(device, &handle.try_into().unwrap());
                return json!(self.add(Stage::Connecting(connecting), device, options));
            }
            Order::End(end, order) => return self.ends[end].obey(order, heap),
            Order::AllowEach(groups) => self.ends.iter_mut().for_each(|end| end.allowed = groups),
            Order::Forward(from, to, lead) => self.forwarding = Some((from, to, lead)),
            Order::Statuses => return self.ends.iter().map(|end| json!(end.status)).collect(),
            Order::Leave(groups, pause, exit) => {
                self.departure = Some((groups, pause, exit));
                self.obey(Order::AllowEach(groups));
            }
            Order::Finalize => self.finalize(),

            Order::Allocate(kind, device, len) => return json!(heap.allocate(kind, device, len)),
            Order::Free(span) => heap.free(span.address),
            Order::Reallocate(span) => heap.reallocate(span),
            Order::Write(span, content) => heap.write(span, &content.bytes(span.len)),
            Order::Compare(span, content) => {
                return json!(mismatch(&heap.read(span), &content.bytes(span.len)));
            }
            Order::HasPoison(span) => return json!(heap.read(span).contains(&POISON)),

            Order::HoldCopies => Gpu::cuda().hold_copies(true),
            Order::IsCopying => return json!(Gpu::cuda().held_waits() > 0),
            Order::ReleaseCopies(milliseconds) => {
                thread::spawn(move || {
                    thread::sleep(Duration::from_millis(milliseconds));
                    Gpu::cuda().hold_copies(false);
                });
            }
            Order::Fail(call, code) => {
                let call = Box::leak(CString::new(call).unwrap().into_boxed_c_str());
                Gpu::cuda().fail(call, code);
            }
            Order::Census => return json!(Gpu::cuda().census()),

            Order::Footprint => return json!(Footprint::of_this_process()),
            Order::Leftovers => return json!(self.leftovers()),
            Order::RunShortOfDescriptors => {
                set_descriptor_limits(0, 1024, 1024);
                (0..340).for_each(|_| mem::forget(File::open("/dev/null").unwrap()));
            }
        }
        Value::Null
    }

    fn net(&mut self) -> &Net {
        self.net.get_or_insert_with(|| {
            let net = self.plugin.init();
            let net = net.unwrap_or_else(|error| panic!("{error}: {:#?}", log::lines()));
            let entry = |index| (vec![net.properties(index).unwrap().name], index);
            self.devices = (0..net.devices().unwrap()).map(entry).collect();
            self.devices.insert(Vec::new(), 0);
            net
        })
    }

    fn finalize(&mut self) {
        self.ends.iter_mut().for_each(End::close);
        if let Some(net) = self.net.take() {
            net.finalize().unwrap();
        }
    }

    fn add(&mut self, stage: Stage, device: i32, options: EndOptions) -> usize {
        let max_group = self.net().properties(device).unwrap().max_recvs as usize;
        self.ends.push(End::new(stage, options.mix, max_group));
        self.ends.len() - 1
    }

    fn device(&mut self, names: &[String]) -> i32 {
        self.net();
        if let Some(&index) = self.devices.get(names) {
            return index;
        }
        let member = |name: &String| match self.devices.get(std::slice::from_ref(name)) {
            Some(&index) => index,
            None => panic!("{name} is not among {:?}", self.devices),
        };
        let members: Vec<_> = names.iter().map(member).collect();
        let fused = self.net().make_v_device(&members).unwrap();
        self.devices.insert(names.to_vec(), fused);
        fused
    }

    fn leftovers(&mut self) -> Leftovers {
        assert!(self.net.is_none());
        if !mem::replace(&mut self.has_gpu, true) {
            Gpu::cuda().enter();
        }
        self.heap.free_all();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let memory_files = maps.lines().filter(|line| line.contains("/memfd:"));
        Leftovers {
            descriptors: procfs::descriptors("self"),
            memory_files: memory_files.map(String::from).collect(),
            census: Gpu::cuda().census(),
        }
    }
}

fn forward_log(channel: &Channel) {
    for line in log::take() {
        channel.send(&Report::Logged(line.text, line.level == abi::LOG_WARN));
    }
}
