//! Ranks in this process, on one transport.

use std::collections::{HashMap, VecDeque};
use std::sync::{Condvar, Mutex};
use std::thread;

use braid::{
    Bootstrap, Communicator, Connection, ErrorKind, Memory, Permissions, Result, Semaphore,
    Transport,
};
use testkit::mock::{Device, Fabric, Host};
use testkit::process::set_env;
use testkit::{Case, PATIENCE, assert_same, case};

pub const ADAPTERS: [&str; 2] = ["mlx5_0", "mlx5_1"];

/// Each function on each transport.
#[macro_export]
macro_rules! everywhere {
    ($($function:ident),* $(,)?) => {
        [$($crate::rig::on_each_transport(stringify!($function), $function)),*]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
    };
}

/// Two ranks and their connection.
pub struct Pair {
    pub a: Communicator,
    pub b: Communicator,
    /// From `a` to `b`.
    pub forth: Connection,
    pub back: Connection,
}

/// A bootstrap of the application's own, with only the required methods.
pub struct LocalBootstrap<'a> {
    pub rank: u32,
    size: u32,
    queues: &'a Queues,
}

type Queues = (Mutex<HashMap<[u32; 3], VecDeque<Vec<u8>>>>, Condvar);

pub fn on_each_transport(name: &str, body: fn(&Pair)) -> [Case; 3] {
    [Transport::Tcp, Transport::Shm, Transport::Verbs].map(|transport| {
        case(format!("{name}::{transport}"), move || {
            let _fabric = (transport == Transport::Verbs).then(|| Fabric::enter(&infiniband()));
            set_env([("BRAID_TRANSPORTS", &transport.to_string())]);
            let pair = Pair::new();
            assert_eq!(pair.transports(), [transport; 2]);
            body(&pair);
        })
    })
}

pub fn infiniband() -> Host {
    Host::new([1, 2].map(|number| Device::infiniband(ADAPTERS[number as usize - 1], number)))
}

/// Puts this process on a mock fabric as `host`, with verbs as its only transport.
pub fn verbs_alone(host: &Host) -> Fabric {
    set_env([("BRAID_TRANSPORTS", "verbs")]);
    Fabric::enter(host)
}

/// Runs `body` for each rank, on a thread of its own.
pub fn on_threads<T: Send>(size: u32, body: impl Fn(u32) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let body = &body;
        let threads: Vec<_> = (0..size)
            .map(|rank| scope.spawn(move || body(rank)))
            .collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    })
}

pub fn with_bootstraps<T: Send>(size: u32, body: impl Fn(&LocalBootstrap) -> T + Sync) -> Vec<T> {
    let queues = &Queues::default();
    on_threads(size, |rank| body(&LocalBootstrap { rank, size, queues }))
}

pub fn communicators<const N: usize>() -> [Communicator; N] {
    let all = with_bootstraps(N as u32, |bootstrap| Communicator::new(bootstrap).unwrap());
    all.try_into().ok().unwrap()
}

impl Pair {
    pub fn new() -> Self {
        let [a, b] = communicators();
        let [forth, back] =
            [a.connect(1, 0), b.connect(0, 0)].map(|mut it| it.wait(PATIENCE).unwrap());
        Self { a, b, forth, back }
    }

    pub fn semaphores(&self) -> [Semaphore; 2] {
        [&self.forth, &self.back]
            .map(Semaphore::new)
            .map(|mut it| it.wait(PATIENCE).unwrap())
    }

    pub fn transports(&self) -> [Transport; 2] {
        [self.forth.transport(), self.back.transport()]
    }

    pub fn flush(&self) {
        self.forth.flush(PATIENCE).unwrap();
    }
}

impl Bootstrap for LocalBootstrap<'_> {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn send(&self, peer: u32, tag: u32, bytes: &[u8]) -> Result<()> {
        let mut queues = self.queues.0.lock().unwrap();
        let queue = queues.entry([self.rank, peer, tag]).or_default();
        queue.push_back(bytes.to_vec());
        self.queues.1.notify_all();
        Ok(())
    }

    fn recv(&self, peer: u32, tag: u32) -> Result<Vec<u8>> {
        let mut queues = self.queues.0.lock().unwrap();
        loop {
            let queue = queues.entry([peer, self.rank, tag]).or_default();
            match queue.pop_front() {
                Some(bytes) => return Ok(bytes),
                None => queues = self.queues.1.wait(queues).unwrap(),
            }
        }
    }
}

/// Allocates memory with every permission, and stores `bytes` in it.
pub fn holding(owner: &Communicator, bytes: &[u8]) -> Memory {
    let memory = zeroed(owner, bytes.len());
    memory.store(0, bytes).unwrap();
    memory
}

pub fn zeroed(owner: &Communicator, len: usize) -> Memory {
    owner.allocate(len, Permissions::ALL).unwrap()
}

/// Starts a write of the first `len` bytes.
#[track_caller]
pub fn write(connection: &Connection, target: &Memory, source: &Memory, len: usize) {
    let remote = target.descriptor();
    connection.write(&remote, 0, source, 0, len).unwrap();
}

/// Starts a read of the first `len` bytes.
#[track_caller]
pub fn read(connection: &Connection, target: &Memory, source: &Memory, len: usize) {
    let remote = source.descriptor();
    connection.read(target, 0, &remote, 0, len).unwrap();
}

pub fn connect_over(own: &Communicator, peer: u32, tag: u32, transport: Transport) -> Connection {
    let mut connecting = own.connect_over(peer, tag, transport);
    connecting.wait(PATIENCE).unwrap()
}

pub fn contents(memory: &Memory) -> Vec<u8> {
    let mut bytes = vec![0; memory.size()];
    memory.load(0, &mut bytes).unwrap();
    bytes
}

pub fn word(memory: &Memory) -> u64 {
    u64::from_le_bytes(*contents(memory).first_chunk().unwrap())
}

#[track_caller]
pub fn assert_holds(memory: &Memory, expected: &[u8]) {
    assert_same(&contents(memory), expected);
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, kind: ErrorKind, part: &str) {
    let error = outcome.err().expect("the call should have failed");
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(part), "{error}");
}

#[track_caller]
pub fn assert_invalid<T>(outcome: Result<T>, part: &str) {
    assert_fails(outcome, ErrorKind::InvalidArgument, part);
}

/// For an error whose kind depends on which end meets it first.
#[track_caller]
pub fn assert_says<T>(outcome: Result<T>, part: &str) {
    let error = outcome.err().expect("the call should have failed");
    assert!(error.to_string().contains(part), "{error}");
}
