//! The plugin on a mock fabric, in this process. Dropping things checks that they close cleanly.

use std::thread;

use nccl_plugin_host::abi::LOG_INFO;
use nccl_plugin_host::{
    Buffer, Comm, Listener, Net, Options, Plugin, Properties, RecvComm, Region, Request, Result,
    SendComm, Slice, log,
};

use crate::mock::{Call, Device, Fabric, Host, PeerMemory};
use crate::process::set_env;
use crate::{Settings, logged, paths, try_until};

/// The devices of [`infiniband`] and [`roce`], between which [`Rig::link`] connects.
pub const SENDER: &str = "mlx5_0";
pub const RECEIVER: &str = "mlx5_1";

pub const VERBS_ALONE: (&str, &str) = ("BRAID_TRANSPORTS", "verbs");
/// For cases that hold the fabric, or that must show that a report and not silence made a link migrate.
pub const NO_PATH_TIMEOUT: (&str, &str) = ("BRAID_PATH_TIMEOUT", "off");

pub const WRITE: u64 = 0;
pub const WRITE_WITH_IMMEDIATE: u64 = 1;
pub const READ: u64 = 4;

pub const REMOTE_WRITE: u64 = 2;
pub const REMOTE_READ: u64 = 4;
pub const REMOTE_ATOMIC: u64 = 8;
pub const ON_DEMAND: u64 = 1 << 6;
pub const RELAXED_ORDERING: u64 = 1 << 20;

const READY_TO_SEND: u64 = 3;

pub fn infiniband() -> Host {
    traced([
        Device::infiniband(SENDER, 1),
        Device::infiniband(RECEIVER, 2),
    ])
}

pub fn roce() -> Host {
    traced([Device::roce(SENDER, 1), Device::roce(RECEIVER, 2)])
}

pub fn traced(devices: impl IntoIterator<Item = Device>) -> Host {
    Host {
        trace: true,
        ..Host::new(devices)
    }
}

pub fn with_each(mut host: Host, change: impl Fn(&mut Device)) -> Host {
    host.devices.iter_mut().for_each(change);
    host
}

pub fn with_dmabuf() -> Host {
    with_each(infiniband(), |device| device.dmabuf = true)
}

pub fn with_peer_memory() -> Host {
    with_module(PeerMemory::NvidiaPeermem)
}

pub fn with_module(module: PeerMemory) -> Host {
    Host {
        peer_memory: Some(module),
        ..infiniband()
    }
}

pub struct Rig {
    pub fabric: Fabric,
    net: Option<Net>,
    may_migrate: bool,
    /// How many queue pairs an adapter may refuse to destroy.
    pub undestroyable: usize,
}

impl Rig {
    pub fn start(host: &Host, settings: Settings) -> Self {
        let mut rig = Self::prepare(host, settings);
        rig.init(Options::default()).unwrap();
        rig
    }

    /// Starts a rig, and connects its first device to its last.
    pub fn linked(host: &Host, settings: Settings) -> (Self, Link) {
        let rig = Self::start(host, settings);
        let link = rig.link();
        (rig, link)
    }

    /// Like [`Rig::linked`], for a case whose links may migrate.
    pub fn migrating(host: &Host, settings: Settings) -> (Self, Link) {
        let (rig, link) = Self::linked(host, settings);
        (rig.with_migrations(), link)
    }

    /// Lets links migrate. Otherwise a migration fails the case, since it may hide a broken path.
    pub fn with_migrations(mut self) -> Self {
        self.may_migrate = true;
        self
    }

    /// Sets up the fabric and the settings, but does not load the plugin.
    pub fn prepare(host: &Host, settings: Settings) -> Self {
        let fabric = Fabric::enter(host);
        set_env(settings.iter().copied());
        log::echo_up_to(LOG_INFO);
        Self {
            fabric,
            net: None,
            may_migrate: false,
            undestroyable: 0,
        }
    }

    pub fn init(&mut self, options: Options) -> Result<()> {
        let plugin = Plugin::load(paths::plugin()).unwrap();
        self.net = Some(plugin.init_with(options)?);
        Ok(())
    }

    pub fn net(&self) -> &Net {
        self.net.as_ref().unwrap()
    }

    pub fn devices(&self) -> Vec<Properties> {
        let indices = 0..self.net().devices().unwrap();
        indices.map(|i| self.net().properties(i).unwrap()).collect()
    }

    pub fn names(&self) -> Vec<String> {
        self.devices().into_iter().map(|found| found.name).collect()
    }

    /// Connects the first device to the last.
    pub fn try_link(&self) -> Result<Link> {
        let last = self.net().devices().unwrap() - 1;
        let ends = self.net().connect_to_self(0, last)?;
        Ok(Link(Some(ends)))
    }

    pub fn link(&self) -> Link {
        self.try_link().unwrap()
    }

    /// Fuses each list of devices, and connects the two.
    pub fn fused_link(&self, from: &[i32], to: &[i32]) -> Link {
        let [from, to] = [from, to].map(|members| self.net().make_v_device(members).unwrap());
        self.link_between(from, to)
    }

    pub fn link_between(&self, from: i32, to: i32) -> Link {
        Link(Some(self.net().connect_to_self(from, to).unwrap()))
    }

    /// The final attributes of each link's queue pair on `device`. Never empty.
    pub fn queue_pairs(&self, device: &str) -> Vec<Call> {
        let mut calls = self.fabric.calls("modify_qp");
        calls.retain(|call| {
            call.text("device") == device
                && !call.flag("probe")
                && call.number("state") == READY_TO_SEND
                && call.number("peer") != call.number("id")
        });
        assert!(!calls.is_empty(), "{device} connected no queue pair");
        calls
    }

    pub fn assert_queue_pairs(&self, device: &str, expected: &[(&str, u64)]) {
        for call in self.queue_pairs(device) {
            for &(key, value) in expected {
                assert_eq!(call.number(key), value, "{key} of {call:?}");
            }
        }
    }

    /// What links posted on `device`, flushes included. Left out is what depends on the clock:
    /// probes, and the empty writes by which a receiver asks after its grants.
    pub fn posts(&self, device: &str) -> Vec<Call> {
        let mut posts = self.fabric.calls("post_send");
        posts.retain(|post| {
            !post.flag("probe") && (post.number("opcode") != WRITE || post.flag("length"))
        });
        let mut created = self.fabric.calls("create_qp");
        created.retain(|qp| qp.text("device") == device);
        posts.retain(|post| created.iter().any(|qp| qp.text("id") == post.text("id")));
        posts
    }

    /// The sender's work requests that carry bytes of `len` at `start`.
    pub fn posts_from(&self, start: *mut u8, len: usize) -> Vec<Call> {
        let range = start as u64..start as u64 + len as u64;
        let mut posts = self.posts(SENDER);
        posts.retain(|post| post.flag("length") && range.contains(&post.number("local")));
        posts
    }

    /// The writes of any adapter that start at `address`.
    pub fn posts_into(&self, address: *mut u8) -> Vec<Call> {
        let mut posts = self.fabric.calls("post_send");
        posts.retain(|post| {
            post.number("opcode") != READ && post.number("remote") == address as u64
        });
        posts
    }

    /// Every registration ever made that covers `address`.
    pub fn registrations(&self, address: *mut u8) -> Vec<Call> {
        covering(self.fabric.calls("reg_mr"), address)
    }

    pub fn live_registrations(&self, address: *mut u8) -> Vec<Call> {
        covering(self.fabric.live("reg_mr", "dereg_mr"), address)
    }
}

fn covering(mut calls: Vec<Call>, address: *mut u8) -> Vec<Call> {
    calls.retain(|mr| (address as u64).wrapping_sub(mr.number("address")) < mr.number("length"));
    calls
}

impl Drop for Rig {
    fn drop(&mut self) {
        if thread::panicking() {
            return;
        }
        if let Some(net) = self.net.take() {
            net.finalize().unwrap();
        }
        for words in [
            "failover with",
            "reconnection with",
            "failback with",
            "using TCP with",
        ] {
            assert!(self.may_migrate || !logged(&[words]), "a link migrated");
        }
        let mut leaks = self.fabric.leaks();
        leaks.retain(|call| call.pid == std::process::id());
        // Whatever such a queue pair may still touch has to stay as well.
        let queue_pairs = self.fabric.live("create_qp", "destroy_qp").len();
        let is_excused = (1..=self.undestroyable).contains(&queue_pairs);
        assert!(
            leaks.is_empty() || is_excused,
            "left after finalize: {leaks:#?}"
        );
    }
}

/// Both ends of a connection.
pub struct Link(Option<(SendComm, RecvComm)>);

impl Link {
    /// Accepts the connection that `sender` has made.
    pub fn accept(sender: SendComm, mut listener: Listener) -> Self {
        let receiver = try_until("accept", || listener.accept()).unwrap();
        listener.close().unwrap();
        Self(Some((sender, receiver)))
    }

    pub fn sender(&self) -> &SendComm {
        &self.0.as_ref().unwrap().0
    }

    pub fn receiver(&self) -> &RecvComm {
        &self.0.as_ref().unwrap().1
    }

    /// Moves one message and returns its length at the receiver.
    pub fn carry(&self, from: Slice, to: Slice) -> Result<usize> {
        carry(self.sender(), self.receiver(), from, to, false)
    }

    /// Moves and checks messages of these sizes, one at a time. Returns their source.
    pub fn try_transfer(&self, sizes: &[usize]) -> Result<Buffer> {
        let room = sizes.iter().max().unwrap() + 1;
        let (source, target) = (Buffer::new(room), Buffer::new(room));
        let from = self.sender().register(&source)?;
        let to = self.receiver().register(&target)?;
        let outcome = sizes.iter().zip(0..).try_for_each(|(&size, seed)| {
            source.fill_pattern(0..room, seed);
            target.fill(0..room, 0);
            assert_eq!(self.carry(from.slice(0..size), to.all())?, size);
            assert_eq!(target.pattern_mismatch(0..size, seed), None);
            assert_eq!(target.to_vec(size..size + 1), [0], "wrote past the end");
            Ok(())
        });
        self.deregister(from, to);
        outcome.map(|()| source)
    }

    pub fn transfer(&self, sizes: &[usize]) -> Buffer {
        self.try_transfer(sizes).unwrap()
    }

    pub fn deregister(&self, from: Region, to: Region) {
        self.sender().dereg_mr(from).unwrap();
        self.receiver().dereg_mr(to).unwrap();
    }

    pub fn exercise(&self) {
        self.transfer(&[0, 1, 100, 4096, 300_001]);
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        let (sender, receiver) = self.0.take().unwrap();
        if !thread::panicking() {
            sender.close().unwrap();
            receiver.close().unwrap();
        }
    }
}

/// Moves one message between two ends in this process, and returns its length at the receiver. A
/// `polled` receive is marked as those of LL and LL128 are.
#[track_caller]
pub fn carry(
    sender: &SendComm,
    receiver: &RecvComm,
    from: Slice,
    to: Slice,
    polled: bool,
) -> Result<usize> {
    let mut receive = try_until("irecv", || match polled {
        true => receiver.irecv_optional(to),
        false => receiver.irecv(&[to]),
    })?;
    let (mut send, mut received) = (None::<Request>, None);
    try_until("a message", || {
        if received.is_none() {
            received = receiver.test(&mut receive)?;
        }
        match &mut send {
            None => send = sender.isend(from)?,
            Some(send) if !send.is_done() => drop(sender.test(send)?),
            Some(_) => return Ok(received.map(|sizes| sizes[0])),
        }
        Ok(None)
    })
}

#[track_caller]
pub fn finish(comm: &Comm, request: &mut Request) -> Result<Vec<usize>> {
    try_until("a request", || comm.test(request)).map(|sizes| sizes.to_vec())
}

#[track_caller]
pub fn code<T>(outcome: Result<T>) -> i32 {
    let error = outcome.err().expect("the call should have failed");
    error.code().unwrap_or_else(|| panic!("{error}"))
}
