//! The memory that a channel's executors share with its proxy.

use std::ffi::c_void;

use super::counters::{Counter, Counters};
use super::{ChannelOptions, Staging};
use crate::api::{Communicator, Connection, Location, Memory, Permissions, Result};
use crate::sys::application::{AppContext, Block, Pin};

/// The number of chunks that each direction stages at each end.
pub const DEPTH: u64 = 2;

pub struct Buffers {
    // This field is dropped first, so that the counters are unpinned before they are freed.
    for_streams: Option<(AppContext, Pin)>,
    pub counters: Counters,
    pub outbound: Slots,
    pub inbound: Slots,
    pub chunk_bytes: usize,
}

/// Room for [`DEPTH`] chunks. The fields are dropped in order: unpin, deregister, free.
pub struct Slots {
    pin: Option<Pin>,
    pub memory: Memory,
    _block: Option<Block>,
}

impl Buffers {
    pub fn new(
        communicator: &Communicator,
        connection: &Connection,
        options: &ChannelOptions,
    ) -> Result<Self> {
        let context = (options.staging != Staging::Host).then(AppContext::current);
        let (context, len) = (context.transpose()?, DEPTH as usize * options.chunk_bytes);
        let slots = |permissions| match context {
            Some(context) if options.staging == Staging::Gpu => {
                Slots::on_gpu(communicator, context, len, permissions)
            }
            _ => Slots::on_host(communicator.allocate(len, permissions)?, context),
        };
        let (outbound, inbound) = (slots(Permissions::NONE)?, slots(Permissions::WRITE)?);
        let counters = Counters::new(connection)?;
        let pinned = pin(context, &counters.0)?;
        Ok(Self {
            for_streams: context.zip(pinned),
            counters,
            outbound,
            inbound,
            chunk_bytes: options.chunk_bytes,
        })
    }

    /// Returns the CUDA context of the streams, if streams can reach the buffers.
    pub fn context(&self) -> Option<AppContext> {
        self.for_streams.as_ref().map(|(context, _)| *context)
    }

    pub fn device_address(&self, counter: Counter) -> u64 {
        let (_, pin) = self.for_streams.as_ref().expect("there is a context");
        pin.device_address() + counter.offset() as u64
    }

    /// Returns the offset at which both ends stage that chunk.
    pub fn offset_of(&self, chunk: u64) -> usize {
        (chunk % DEPTH) as usize * self.chunk_bytes
    }
}

impl Slots {
    fn on_host(memory: Memory, context: Option<AppContext>) -> Result<Self> {
        Ok(Self {
            pin: pin(context, &memory)?,
            memory,
            _block: None,
        })
    }

    fn on_gpu(
        communicator: &Communicator,
        context: AppContext,
        len: usize,
        permissions: Permissions,
    ) -> Result<Self> {
        let block = Block::new(context, len)?;
        let address = block.address() as *mut c_void;
        // SAFETY: the block is dropped after the registration, which is never cloned.
        let memory = unsafe { communicator.register(address, len, Location::Gpu, permissions) }?;
        Ok(Self {
            pin: None,
            memory,
            _block: Some(block),
        })
    }

    /// Returns the address that a stream's copies use.
    pub fn device_address(&self) -> u64 {
        (self.pin.as_ref()).map_or(self.memory.as_ptr() as u64, Pin::device_address)
    }
}

fn pin(context: Option<AppContext>, memory: &Memory) -> Result<Option<Pin>> {
    let pin = context.map(|context| Pin::new(context, memory.as_ptr() as u64, memory.size()));
    Ok(pin.transpose()?)
}
