//! A rank in another process, with its own adapters and settings, that obeys lines on its stdin.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};

use nccl_plugin_host::abi::LOG_INFO;
use nccl_plugin_host::{Buffer, Handle, Net, Plugin, RecvComm, Result, SendComm, log};

use crate::mock::{Host, isolate};
use crate::rig::{Rig, Settings, eventually, finish, until};
use crate::route;

pub const CASE: &str = "peer";

const SIZES: [usize; 5] = [0, 1, 4096, 70_000, 3_000_001];
const ROOM: usize = 4 << 20;

pub struct Peer {
    child: Child,
    replies: Lines<BufReader<ChildStdout>>,
}

impl Peer {
    pub fn spawn(rig: &Rig, host: &Host, settings: Settings) -> Self {
        let mut command = isolate::command(CASE);
        command.envs(rig.fabric.environment(host));
        command.envs(settings.iter().copied());
        let piped = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = piped.spawn().unwrap();
        let replies = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { child, replies }
    }

    /// Connects our first device to the peer's.
    pub fn connect_to(&mut self, rig: &Rig) -> Result<SendComm> {
        self.order("listen");
        let handle = decode(&self.reply());
        let mut connecting = rig.net().connect(0, &handle);
        let sender = until("connect", || connecting.poll())?;
        assert_eq!(self.reply(), "done");
        Ok(sender)
    }

    pub fn accept_from(&mut self, rig: &Rig) -> Result<RecvComm> {
        let (mut listener, handle) = rig.net().listen(0)?;
        self.order(&encode(&handle));
        let receiver = until("accept", || listener.accept());
        listener.close()?;
        let receiver = receiver?;
        assert_eq!(self.reply(), "done");
        Ok(receiver)
    }

    /// Connects in each direction, moves checked messages and closes.
    pub fn exchange(&mut self, rig: &Rig) {
        let sender = self.connect_to(rig).unwrap();
        self.carry(&sender);
        sender.close().unwrap();

        let receiver = self.accept_from(rig).unwrap();
        self.order("send");
        receive_all(&receiver);
        assert_eq!(self.reply(), "done");
        receiver.close().unwrap();
    }

    /// Sends checked messages to the peer.
    pub fn carry(&mut self, sender: &SendComm) {
        self.order("receive");
        send_all(sender);
        assert_eq!(self.reply(), "done");
    }

    /// Keeps sending until the link has that route, and then sends once more.
    pub fn carry_over(&mut self, sender: &SendComm, wanted: &str) {
        eventually(wanted, || {
            self.carry(sender);
            route::current() == wanted
        });
        self.carry(sender);
    }

    /// Has the peer post one receive and then do nothing.
    pub fn post_receive(&mut self) {
        self.order("post");
        assert_eq!(self.reply(), "done");
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    fn order(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    fn reply(&mut self) -> String {
        self.replies.next().expect("the peer failed").unwrap()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
    }
}

pub fn serve() {
    log::echo_up_to(LOG_INFO);
    let plugin = Plugin::load(isolate::plugin_path()).unwrap();
    let net = plugin.init().unwrap();
    let (mut sender, mut receiver) = (None, None);
    for line in std::io::stdin().lines() {
        match line.unwrap().as_str() {
            "listen" => receiver = Some(listen(&net)),
            "send" => send_all(sender.as_ref().unwrap()),
            "receive" => receive_all(receiver.as_ref().unwrap()),
            "post" => {
                let receiver = receiver.as_ref().unwrap();
                let region = receiver.register(&Buffer::new(ROOM)).unwrap();
                until("irecv", || receiver.irecv(&[region.all()])).unwrap();
            }
            handle => {
                let mut connecting = net.connect(0, &decode(handle));
                sender = Some(until("connect", || connecting.poll()).unwrap());
            }
        }
        println!("done");
    }
}

fn listen(net: &Net) -> RecvComm {
    let (mut listener, handle) = net.listen(0).unwrap();
    println!("{}", encode(&handle));
    let receiver = until("accept", || listener.accept()).unwrap();
    listener.close().unwrap();
    receiver
}

fn send_all(sender: &SendComm) {
    let buffer = Buffer::new(ROOM);
    let region = sender.register(&buffer).unwrap();
    for size in SIZES {
        buffer.fill_pattern(0..size, size as u64);
        let mut request = until("isend", || sender.isend(region.slice(0..size))).unwrap();
        finish(sender, &mut request).unwrap();
    }
    sender.dereg_mr(region).unwrap();
}

fn receive_all(receiver: &RecvComm) {
    let buffer = Buffer::new(ROOM);
    let region = receiver.register(&buffer).unwrap();
    for size in SIZES {
        let mut request = until("irecv", || receiver.irecv(&[region.all()])).unwrap();
        assert_eq!(finish(receiver, &mut request).unwrap(), [size]);
        assert_eq!(buffer.pattern_mismatch(0..size, size as u64), None);
    }
    receiver.dereg_mr(region).unwrap();
}

fn encode(handle: &Handle) -> String {
    handle.map(|byte| format!("{byte:02x}")).concat()
}

fn decode(text: &str) -> Handle {
    std::array::from_fn(|i| u8::from_str_radix(&text[2 * i..2 * i + 2], 16).unwrap())
}
