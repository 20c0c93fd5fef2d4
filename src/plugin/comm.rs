//! The objects behind the host's comm, memory and request handles.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::Arc;

use nccl_plugin_abi::{self as abi, NcclResult, Profiler};

use super::profiler::Profile;
use super::{guard, guard_and_flush, guard_attempt, null, output};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::link::{RecvLink, SendLink};
use crate::memory::{MemorySpec, Region, Registrar};
use crate::peer::OpenHandle;
use crate::protocol::SLOTS;
use crate::sys::verbs::Source;
use crate::transport::verbs::FLUSHES;

/// A request is its comm's address plus its number, so the alignment must exceed every number.
#[repr(align(1024))]
pub struct Comm {
    // The link must be dropped before the engine.
    pub end: End,
    pub engine: Arc<Engine>,
    /// A copy of the engine's setting, which saves `irecv` a pointer chase.
    pub marks_polled_receives: bool,
    pub profile: Option<Profile>,
}

/// The first number of the sends and receives that have open profiler events.
pub const PROFILED: usize = SLOTS + FLUSHES;
const _: () = assert!(PROFILED + SLOTS <= align_of::<Comm>());

pub enum End {
    Send(SendLink),
    Recv(RecvLink),
}

impl Comm {
    pub fn new(end: End, engine: Arc<Engine>, profiler: Option<Profiler>) -> Self {
        Self {
            profile: Profile::new(profiler, engine.settings()),
            marks_polled_receives: engine.settings().marks_polled_receives,
            end,
            engine,
        }
    }

    pub fn into_handle(self) -> *mut c_void {
        Box::into_raw(Box::new(self)).cast()
    }

    pub unsafe fn from_handle<'a>(handle: *mut c_void) -> Result<&'a Self> {
        // SAFETY: a comm handle is NULL or comes from `into_handle`, and the host has not closed
        // it.
        unsafe { handle.cast::<Self>().as_ref() }.ok_or_else(|| null("a comm or request"))
    }

    /// Encodes a request handle. Sends and receives are numbered below [`SLOTS`] or from
    /// [`PROFILED`] on, and flushes in between.
    pub fn request(&self, number: Option<usize>) -> *mut c_void {
        number.map_or(ptr::null_mut(), |number| {
            ptr::from_ref(self)
                .cast_mut()
                .wrapping_byte_add(number)
                .cast()
        })
    }

    /// Decodes a request handle, or returns `None` for NULL.
    pub unsafe fn from_request<'a>(request: *mut c_void) -> Option<(&'a Self, usize)> {
        let number = request.addr() % align_of::<Self>();
        // SAFETY: a request's comm is alive.
        let comm = unsafe { request.wrapping_byte_sub(number).cast::<Self>().as_ref() };
        Some((comm?, number))
    }

    fn is_hanging(&self) -> bool {
        match &self.end {
            End::Send(link) => link.is_hanging(),
            End::Recv(link) => link.is_hanging(),
        }
    }

    pub fn registrar(&self) -> &Registrar {
        match &self.end {
            End::Send(link) => link.registrar(),
            End::Recv(link) => link.registrar(),
        }
    }
}

/// A size as some version of the tables passes it.
pub trait Size: Copy + std::fmt::Display + TryInto<usize> {
    fn bytes(self) -> Result<usize> {
        self.try_into()
            .map_err(|_| Error::argument(format!("the host passed a size of {self}")))
    }
}

impl Size for c_int {}
impl Size for usize {}

pub unsafe extern "C" fn reg_mr<S: Size>(
    comm: *mut c_void,
    data: *mut c_void,
    size: S,
    kind: c_int,
    handle: *mut *mut c_void,
) -> NcclResult {
    // SAFETY: `comm` is open, `handle` is writable, and the memory is valid until `deregMr`.
    guard_attempt(|| unsafe { register(comm, data, size, kind, Source::Address, handle) })
}

pub unsafe extern "C" fn reg_mr_dma_buf(
    comm: *mut c_void,
    data: *mut c_void,
    size: usize,
    kind: c_int,
    offset: u64,
    fd: c_int,
    handle: *mut *mut c_void,
) -> NcclResult {
    let source = dma_buf(fd, offset);
    // SAFETY: `comm` and `fd` are open, `handle` is writable, and the memory is valid until
    // `deregMr`.
    guard_attempt(|| unsafe { register(comm, data, size, kind, source, handle) })
}

unsafe fn register(
    comm: *mut c_void,
    data: *mut c_void,
    size: impl Size,
    kind: c_int,
    source: Source,
    handle: *mut *mut c_void,
) -> Result<()> {
    // SAFETY: `handle` is NULL or writable, and `comm` is NULL or open.
    let (handle, comm) = unsafe { (output(handle, ptr::null_mut())?, Comm::from_handle(comm)?) };
    let spec = memory_spec(data, size.bytes()?, kind, source)?;
    // SAFETY: the host keeps the memory valid until `deregMr`, and a dma-buf open for this call.
    let region = unsafe { comm.registrar().register(spec) }?;
    match &comm.end {
        End::Send(link) => link.prepare(&region),
        End::Recv(link) => link.prepare(&region),
    }
    *handle = Arc::into_raw(region).cast_mut().cast();
    Ok(())
}

pub fn dma_buf(fd: c_int, offset: u64) -> Source {
    match fd {
        ..0 => Source::Address,
        _ => Source::DmaBuf { fd, offset },
    }
}

pub fn memory_spec(
    data: *mut c_void,
    size: usize,
    kind: c_int,
    source: Source,
) -> Result<MemorySpec> {
    let range = MemorySpec::range_of(data as u64, size as u64)?;
    let declared_on_gpu = match kind {
        abi::PTR_HOST => false,
        abi::PTR_CUDA | abi::PTR_DMABUF => true,
        _ => {
            let message = format!("{kind} is not a pointer type; host is 1 and GPU 2");
            return Err(Error::argument(message));
        }
    };
    Ok(MemorySpec {
        range,
        declared_on_gpu,
        source,
        identity: None,
    })
}

pub unsafe extern "C" fn dereg_mr(comm: *mut c_void, handle: *mut c_void) -> NcclResult {
    guard(|| {
        // SAFETY: each is NULL or a live handle.
        let (comm, region) = unsafe {
            (
                comm.cast::<Comm>().as_ref(),
                handle.cast::<Region>().as_ref(),
            )
        };
        let Some(region) = region else { return Ok(()) };
        // In a forked child, the comm and the region belong to the parent.
        if comm.is_some_and(|comm| comm.engine.is_inherited()) {
            return Ok(());
        }
        let fenced = match comm.map(|comm| &comm.end) {
            Some(End::Send(link)) => {
                let handle = link.open_handle(region);
                let fenced = link.release(region);
                OpenHandle::await_closing(handle);
                fenced
            }
            Some(End::Recv(link)) => link.release(region),
            None => Ok(()),
        };
        // SAFETY: the handle is the reference that `register` gave the host, which now gives it up.
        unsafe { Arc::from_raw(handle.cast::<Region>()) }.deregister();
        // Other links may share the adapter's registration, so its key may still be valid. The
        // error keeps NCCL from reusing memory that an unfenced queue pair can reach.
        fenced
    })
}

pub unsafe extern "C" fn close(comm: *mut c_void) -> NcclResult {
    guard_and_flush(|| {
        // SAFETY: `comm` is NULL or a live `Comm` from `into_handle`.
        let open = unsafe { comm.cast::<Comm>().as_ref() };
        if let Some(open) = open.filter(|open| !open.engine.is_inherited()) {
            // NCCL has no call that aborts: it closes its comms with their requests still waiting.
            if open.is_hanging() {
                open.engine.context().base.note_abort();
            }
            // SAFETY: `into_handle` boxed it, and the host makes no further call with it.
            drop(unsafe { Box::from_raw(comm.cast::<Comm>()) });
        }
        Ok(())
    })
}
