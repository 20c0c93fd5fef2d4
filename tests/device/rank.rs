//! One of a case's two processes.

use std::fmt::Debug;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use braid::{
    Communicator, Connection, ErrorKind, Location, Memory, Permissions, RemoteMemory, Rendezvous,
    Semaphore, Transport, UniqueId,
};
use testkit::job::{self, Peers};
use testkit::mock::{self, Census, Gpu};
use testkit::process::exit_at_once;
use testkit::{Case, Log, PATIENCE, case, eventually, logged};

pub const TRANSPORTS: [Transport; 3] = [Transport::Tcp, Transport::Shm, Transport::CudaIpc];

pub struct Rank {
    pub number: u32,
    pub transport: Transport,
    pub gpu: Gpu,
    peers: Peers,
    has_gpu_to_gpu: AtomicBool,
}

/// A communicator, and its connection to the other rank.
pub struct Pair<'a> {
    pub rank: &'a Rank,
    pub communicator: Communicator,
    pub connection: Connection,
}

pub fn over(transport: Transport, name: &str, run: impl FnOnce(&Rank) + 'static) -> Case {
    let play = move |peers: Peers| {
        Log::capture_library();
        let rank = Rank {
            number: peers.rank,
            transport,
            gpu: Gpu::cuda(),
            peers,
            has_gpu_to_gpu: false.into(),
        };
        rank.gpu.enter();
        run(&rank);
        rank.finish();
    };
    let prepare = |_, it: &mut Command| _ = it.env("BRAID_TRANSPORTS", "tcp,shm,cuda-ipc");
    let name = format!("{name}::{transport:?}").to_lowercase();
    case(name, move || job::run(2, prepare, play))
}

impl Rank {
    fn finish(self) {
        assert!(self.gpu.thread_is_undisturbed());
        assert_eq!(self.gpu.registered(), 0);
        eventually("the driver's objects to go", || {
            self.gpu.census() == Census::default()
        });
        let shows_cuda_ipc = || logged(&["closed the link from", "bytes over cuda-ipc"]);
        if self.transport != Transport::CudaIpc {
            assert!(!shows_cuda_ipc());
        } else if self.has_gpu_to_gpu.load(Relaxed) {
            eventually("the log to show cuda-ipc", shows_cuda_ipc);
        }
    }

    pub fn peer(&self) -> u32 {
        1 - self.number
    }

    pub fn meet(&self) {
        self.peers.meet();
    }

    /// Once both ranks have called this, rank 1 ends with no clean-up, and rank 0 waits for that.
    pub fn kill_rank_1(&self) {
        self.meet();
        if self.number == 1 {
            exit_at_once(0);
        }
        self.peers.await_exit();
    }

    pub fn share_id(&self) -> UniqueId {
        if self.number == 1 {
            return self.peers.recv::<String>().parse().unwrap();
        }
        let id = UniqueId::new().unwrap();
        self.peers.send(&id.to_string());
        id
    }

    pub fn pair(&self) -> Pair<'_> {
        let rendezvous = Rendezvous::join(&self.share_id(), self.number, 2, PATIENCE).unwrap();
        let communicator = Communicator::new(&rendezvous).unwrap();
        let mut connecting = communicator.connect_over(self.peer(), 0, self.transport);
        let connection = connecting.wait(PATIENCE).unwrap();
        assert_eq!(connection.transport(), self.transport);
        self.meet();
        Pair {
            rank: self,
            communicator,
            connection,
        }
    }

    /// Bytes have come from GPU memory into GPU memory. If the transport is `cuda-ipc`, the log
    /// must show that in the end.
    pub fn note_gpu_to_gpu(&self) {
        self.has_gpu_to_gpu.store(true, Relaxed);
    }
}

impl Pair<'_> {
    /// Registered GPU memory with these bytes.
    pub fn on_gpu(&self, kind: mock::Memory, bytes: &[u8]) -> Memory {
        let address = self.rank.gpu.alloc(kind, bytes.len());
        self.rank.gpu.write(address, bytes);
        let (address, all) = (address.cast(), Permissions::ALL);
        // SAFETY: it is never freed.
        unsafe { (self.communicator).register(address, bytes.len(), Location::Gpu, all) }.unwrap()
    }

    pub fn semaphore(&self) -> Semaphore {
        Semaphore::new(&self.connection).wait(PATIENCE).unwrap()
    }

    /// Reads through the driver, and not through Braid.
    pub fn contents(&self, memory: &Memory) -> Vec<u8> {
        self.rank.gpu.read(memory.as_ptr().cast(), memory.size())
    }

    /// Sends the descriptor of `memory`, and returns the one that the other rank has sent.
    pub fn swap(&self, memory: &Memory) -> RemoteMemory {
        let (communicator, peer) = (&self.communicator, self.rank.peer());
        communicator.send_memory(memory, peer, 0).unwrap();
        communicator.recv_memory(peer, 0).wait(PATIENCE).unwrap()
    }
}

#[track_caller]
pub fn assert_fails<T: Debug>(outcome: braid::Result<T>, kind: ErrorKind, text: &str) {
    let error = outcome.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(text), "{error}");
}
