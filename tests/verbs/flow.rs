//! Checked messages between memory of any kind, several at a time, a step at a time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use nccl_plugin_host::{Buffer, Comm, Region, Request, Result};
use testkit::mock::{Gpu, Memory};
use testkit::rig::{Link, Rig, SENDER, finish};
use testkit::{MIB, eventually, pattern, try_until};

use crate::gpu_memory::{register, register_dma_buf};
use crate::route;

/// Either side of a line, a page, an eager message, a bounce buffer and a chunk.
pub const SIZES: [usize; 10] = [
    0,
    1,
    8,
    127,
    128,
    4096,
    70_001,
    (256 << 10) + 128,
    MIB,
    5 * MIB + 3,
];

const WINDOW: usize = 4;
const SLOT: usize = 17 * MIB;
const ROOM: usize = WINDOW * SLOT;
const SPOILT: u8 = 0xEE;

#[derive(Clone, Copy)]
pub enum Kind<'a> {
    Host,
    /// Registered by its address.
    Gpu(&'a Gpu, Memory),
    DmaBuf(&'a Gpu),
}

/// One end's memory.
pub struct Store<'a> {
    comm: &'a Comm,
    backing: Backing<'a>,
    region: Option<Region>,
}

enum Backing<'a> {
    Host(Buffer),
    Gpu(&'a Gpu, usize),
}

pub struct Flow<'a> {
    pub link: &'a Link,
    pub source: Store<'a>,
    pub target: Store<'a>,
    /// Receives are marked as those of LL and LL128 are.
    pub polled: bool,
    sizes: Vec<usize>,
    sends: Requests,
    receives: Requests,
}

#[derive(Default)]
struct Requests {
    open: VecDeque<Request>,
    done: usize,
    /// How many sends have had their bytes written.
    prepared: usize,
}

impl<'a> Kind<'a> {
    /// `None` is the host's memory.
    pub fn of(gpu: &'a Gpu, memory: Option<Memory>) -> Self {
        memory.map_or(Self::Host, |memory| Self::Gpu(gpu, memory))
    }
}

impl<'a> Store<'a> {
    fn new(comm: &'a Comm, kind: Kind<'a>) -> Self {
        let on_gpu = |gpu: &'a Gpu, memory| Backing::Gpu(gpu, gpu.alloc(memory, ROOM) as usize);
        let backing = match kind {
            Kind::Host => Backing::Host(Buffer::new(ROOM)),
            Kind::Gpu(gpu, memory) => on_gpu(gpu, memory),
            Kind::DmaBuf(gpu) => on_gpu(gpu, Memory::Mapped),
        };
        let region = Some(match (&backing, kind) {
            (Backing::Host(buffer), _) => comm.register(buffer).unwrap(),
            (&Backing::Gpu(_, base), Kind::Gpu(..)) => register(comm, base as _, ROOM).unwrap(),
            (&Backing::Gpu(gpu, base), _) => register_dma_buf(gpu, comm, base as _, ROOM),
        });
        Self {
            comm,
            backing,
            region,
        }
    }

    /// Where the first message lies.
    pub fn address(&self) -> *mut u8 {
        match &self.backing {
            Backing::Host(buffer) => buffer.as_ptr(),
            Backing::Gpu(_, base) => *base as *mut u8,
        }
    }

    pub fn region(&self) -> &Region {
        self.region.as_ref().unwrap()
    }

    pub fn deregister(&mut self) {
        self.try_deregister().unwrap();
    }

    pub fn try_deregister(&mut self) -> nccl_plugin_host::Result<()> {
        let region = self.region.take();
        region.map_or(Ok(()), |region| self.comm.dereg_mr(region))
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        match &self.backing {
            Backing::Host(buffer) => buffer.write(offset, bytes),
            Backing::Gpu(gpu, _) => gpu.write(self.address().wrapping_add(offset), bytes),
        }
    }

    pub fn read(&self, offset: usize, len: usize) -> Vec<u8> {
        match &self.backing {
            Backing::Host(buffer) => buffer.to_vec(offset..offset + len),
            Backing::Gpu(gpu, _) => gpu.read(self.address().wrapping_add(offset), len),
        }
    }
}

impl Drop for Store<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.deregister();
            if let Backing::Gpu(gpu, _) = self.backing {
                gpu.free(self.address());
            }
        }
    }
}

impl<'a> Flow<'a> {
    pub fn new(link: &'a Link, from: Kind<'a>, to: Kind<'a>) -> Self {
        Self {
            link,
            source: Store::new(link.sender(), from),
            target: Store::new(link.receiver(), to),
            polled: false,
            sizes: Vec::new(),
            sends: Requests::default(),
            receives: Requests::default(),
        }
    }

    pub fn of_host_memory(link: &'a Link) -> Self {
        Self::new(link, Kind::Host, Kind::Host)
    }

    pub fn from_host_to(link: &'a Link, gpu: &'a Gpu) -> Self {
        Self::new(link, Kind::Host, Kind::DmaBuf(gpu))
    }

    /// Starts a flush of the first `len` bytes of the target.
    pub fn start_flush(&self, len: usize) -> Result<Request> {
        let received = [self.target.region().slice(0..len)];
        Ok(self.link.receiver().iflush(&received)?.expect("a request"))
    }

    pub fn flush(&self, len: usize) -> Result<()> {
        finish(self.link.receiver(), &mut self.start_flush(len)?).map(drop)
    }

    pub fn queue(&mut self, sizes: &[usize]) {
        self.sizes.extend(sizes);
    }

    /// Returns whether all that was queued has arrived. An end that is deregistered rests.
    pub fn step(&mut self) -> Result<bool> {
        if self.target.region.is_some() {
            self.receive()?;
        }
        if self.source.region.is_some() {
            self.send()?;
        }
        Ok(self.unsent() + self.unreceived() == 0)
    }

    pub fn unsent(&self) -> usize {
        self.sizes.len() - self.sends.done
    }

    pub fn unreceived(&self) -> usize {
        self.sizes.len() - self.receives.done
    }

    pub fn step_until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) {
        eventually(what, || {
            self.step().unwrap();
            holds(self)
        });
    }

    /// Steps for long enough that anything which must not happen would show.
    pub fn step_a_while(&mut self) {
        let start = Instant::now();
        self.step_until("a while", |_| start.elapsed() > Duration::from_millis(100));
    }

    /// Starts a message, and cuts the sender's cable inside its second chunk.
    pub fn stall_in_mid_message(&mut self, rig: &Rig, size: usize) {
        rig.fabric.cut_after(SENDER, 3_000_000);
        self.queue(&[size]);
        self.step_until("the cut", |_| rig.fabric.has_called("cut"));
    }

    pub fn drain(&mut self) -> Result<()> {
        try_until("the messages", || Ok(self.step()?.then_some(())))
    }

    pub fn carry(&mut self, sizes: &[usize]) {
        self.queue(sizes);
        self.drain().unwrap();
    }

    /// Keeps messages coming until the link has that route, and then carries every size on it.
    pub fn carry_over(&mut self, wanted: &str) {
        eventually(wanted, || {
            self.carry(&[100, 70_000]);
            route::current() == wanted
        });
        self.carry(&SIZES);
    }

    fn receive(&mut self) -> Result<()> {
        let (receiver, next) = (self.link.receiver(), self.receives.next());
        if next < self.sizes.len() && self.receives.open.len() < WINDOW {
            self.assert_untouched_since(next.checked_sub(WINDOW));
            let slot = self.target.region().slice(start(next)..start(next) + SLOT);
            self.receives.open.extend(match self.polled {
                true => receiver.irecv_optional(slot)?,
                false => receiver.irecv(&[slot])?,
            });
        }
        if let Some((index, size)) = self.receives.test(receiver)? {
            assert_eq!(size, self.sizes[index], "the size of message {index}");
            let mut found = self.target.read(start(index), size + 1);
            assert_eq!(found.pop(), Some(0), "wrote past message {index}");
            assert!(found == pattern(index, size), "message {index} is wrong");
            self.target.write(start(index), &vec![0; size]);
        }
        Ok(())
    }

    fn send(&mut self) -> Result<()> {
        let (sender, next) = (self.link.sender(), self.sends.next());
        if next < self.receives.next() && self.sends.open.len() < WINDOW {
            let size = self.sizes[next];
            if self.sends.prepared <= next {
                self.source.write(start(next), &pattern(next, size));
                self.sends.prepared = next + 1;
            }
            let message = self.source.region().slice(start(next)..start(next) + size);
            self.sends.open.extend(sender.isend(message)?);
        }
        // A replay of a send that is done would deliver this.
        if let Some((index, size)) = self.sends.test(sender)? {
            self.source.write(start(index), &vec![SPOILT; size]);
        }
        Ok(())
    }

    /// A message is wiped once it is checked, so a late write shows.
    fn assert_untouched_since(&self, index: Option<usize>) {
        if let Some(index) = index {
            let size = self.sizes[index];
            let is_blank = self.target.read(start(index), size) == vec![0; size];
            assert!(is_blank, "message {index} was written after it was done");
        }
    }
}

impl Requests {
    fn next(&self) -> usize {
        self.done + self.open.len()
    }

    /// The number and size of the oldest, once it is done.
    fn test(&mut self, comm: &Comm) -> Result<Option<(usize, usize)>> {
        let oldest = self.open.front_mut().map(|oldest| comm.test(oldest));
        Ok(oldest.transpose()?.flatten().map(|sizes| {
            self.open.pop_front();
            self.done += 1;
            (self.done - 1, sizes[0])
        }))
    }
}

fn start(index: usize) -> usize {
    index % WINDOW * SLOT
}
