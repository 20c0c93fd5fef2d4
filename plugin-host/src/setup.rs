//! Making connections: listen, connect and accept.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use nccl_plugin_abi::{CommConfig, DeviceHandle, HANDLE_SIZE, NcclResult};

use crate::error::{check, require};
use crate::slots::{Accept, Connect, Listen};
use crate::{Comm, Net, POISON, POISON_POINTER, RecvComm, Result, SendComm};

/// What the receiver's `listen` has to tell the sender's `connect`.
pub type Handle = [u8; HANDLE_SIZE];

/// A listen comm.
pub struct Listener {
    net: Net,
    raw: *mut c_void,
}

/// A `connect` in progress, with its private copy of the handle.
pub struct Connecting {
    net: Net,
    device: c_int,
    handle: Box<UnalignedHandle>,
    has_ended: bool,
}

// SAFETY: plugins tie no object to a thread.
unsafe impl Send for Listener {}

impl Net {
    /// Calls `listen`, and returns the handle to give the sender.
    pub fn listen(&self, device: c_int) -> Result<(Listener, Handle)> {
        let mut handle = UnalignedHandle::new([POISON; HANDLE_SIZE]);
        let mut raw = null_mut();
        // SAFETY: the arguments are those of this version, and outlive the call.
        let code = unsafe {
            match self.slots.listen {
                Listen::V6(listen) => listen(device, handle.pointer(), &mut raw),
                Listen::V11(listen) => listen(self.context, device, handle.pointer(), &mut raw),
            }
        };
        handle.check_guards("listen")?;
        check("listen", code)?;
        require(!raw.is_null(), "listen", "gave no comm")?;
        let net = Net { ..*self };
        Ok((Listener { net, raw }, handle.bytes))
    }

    /// Prepares a connection. The plugin is not called until [`Connecting::poll`].
    pub fn connect(&self, device: c_int, handle: &Handle) -> Connecting {
        Connecting {
            net: Net { ..*self },
            device,
            handle: Box::new(UnalignedHandle::new(*handle)),
            has_ended: false,
        }
    }

    /// Makes both ends of a connection on this thread, with no time limit but the plugin's.
    pub fn connect_to_self(&self, from: c_int, to: c_int) -> Result<(SendComm, RecvComm)> {
        let (listener, handle) = self.listen(to)?;
        self.connect(from, &handle).finish_with(listener)
    }
}

impl Listener {
    /// One call of `accept`. `None` means "call again".
    pub fn accept(&mut self) -> Result<Option<RecvComm>> {
        let comm = attempt("accept", &self.net, |comm, device_handle| {
            // SAFETY: the arguments are those of this version, and outlive the call.
            unsafe {
                match self.net.slots.accept {
                    Accept::V6(accept) => accept(self.raw, comm),
                    Accept::V7(accept) => accept(self.raw, comm, device_handle),
                }
            }
        })?;
        Ok(comm.map(RecvComm))
    }

    /// Calls `closeListen`.
    pub fn close(self) -> Result<()> {
        // SAFETY: the comm is live, and is given up here.
        let code = unsafe { (self.net.slots.close_listen)(self.raw) };
        check("closeListen", code)
    }
}

impl Connecting {
    /// One call of `connect`. `None` means "call again"; anything else is final.
    pub fn poll(&mut self) -> Result<Option<SendComm>> {
        assert!(!self.has_ended, "this connect has already ended");
        let (context, device, handle) = (self.net.context, self.device, self.handle.pointer());
        let mut config = CommConfig {
            traffic_class: self.net.options.traffic_class,
        };
        let outcome = attempt("connect", &self.net, |comm, offload| {
            // SAFETY: the arguments are those of this version, and outlive the call.
            unsafe {
                match self.net.slots.connect {
                    Connect::V6(connect) => connect(device, handle, comm),
                    Connect::V7(connect) => connect(device, handle, comm, offload),
                    Connect::V10(connect) => connect(device, &mut config, handle, comm, offload),
                    Connect::V11(connect) => connect(context, device, handle, comm, offload),
                }
            }
        });
        self.has_ended = !matches!(outcome, Ok(None));
        if self.has_ended {
            self.handle.bytes.fill(POISON);
        }
        self.handle.check_guards("connect")?;
        Ok(outcome?.map(SendComm))
    }

    /// Alternates `connect` and `accept` until both are done, as NCCL's service thread does, and
    /// then closes the listener.
    pub fn finish_with(mut self, mut listener: Listener) -> Result<(SendComm, RecvComm)> {
        let (mut sender, mut receiver) = (None, None);
        loop {
            (sender, receiver) = match (sender, receiver) {
                (Some(sender), Some(receiver)) => {
                    return listener.close().map(|()| (sender, receiver));
                }
                (connected, accepted) => (
                    connected.map_or_else(|| self.poll(), |end| Ok(Some(end)))?,
                    accepted.map_or_else(|| listener.accept(), |end| Ok(Some(end)))?,
                ),
            };
            std::thread::yield_now();
        }
    }

    /// Starts another connection from the same address, as NCCL does when it reuses the memory.
    pub fn restart(&mut self, handle: &Handle) {
        self.handle.bytes = *handle;
        self.has_ended = false;
    }
}

fn attempt(
    name: &'static str,
    net: &Net,
    call: impl FnOnce(*mut *mut c_void, *mut *mut DeviceHandle) -> NcclResult,
) -> Result<Option<Comm>> {
    let (slots, bootstrap) = (net.slots, net.options.bootstrap);
    let mut raw = null_mut();
    let mut device_handle = POISON_POINTER;
    let code = if bootstrap {
        call(&mut raw, null_mut())
    } else {
        call(&mut raw, (&raw mut device_handle).cast())
    };
    let untouched = device_handle == POISON_POINTER;
    require(untouched, name, "wrote the device handle")?;
    let outcome = check(name, code);
    let consistent = outcome.is_ok() || raw.is_null();
    require(consistent, name, "gave a comm along with an error")?;
    let comm = Comm {
        slots,
        raw,
        bootstrap,
    };
    outcome.map(|()| (!raw.is_null()).then_some(comm))
}

/// A handle at an odd address, between guard bytes.
#[repr(C, align(8))]
pub(crate) struct UnalignedHandle {
    before: [u8; 9],
    pub bytes: Handle,
    after: [u8; 63],
}

impl UnalignedHandle {
    pub fn new(bytes: Handle) -> Self {
        Self {
            before: [POISON; 9],
            bytes,
            after: [POISON; 63],
        }
    }

    pub fn pointer(&mut self) -> *mut c_void {
        let whole = (&raw mut *self).cast::<c_void>();
        whole.wrapping_byte_add(std::mem::offset_of!(Self, bytes))
    }

    pub fn check_guards(&self, call: &'static str) -> Result<()> {
        let intact = self.before == [POISON; 9] && self.after == [POISON; 63];
        require(intact, call, "wrote outside the handle")
    }
}
