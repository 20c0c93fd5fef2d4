//! The calls that start and end the plugin and its connections.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ptr;
use std::time::{Duration, Instant};

use nccl_plugin_abi::{CommConfig, DeviceHandle, HANDLE_SIZE, Logger, NcclResult, Profiler};

use super::comm::{Comm, End};
use super::session::{self, Context, LEGACY, Owned};
use super::{guard, guard_and_flush, guard_and_join, null, output};
use crate::error::{Error, Result};
use crate::link::ConnectParams;
use crate::logger;
use crate::protocol::handshake;
use crate::settings::{Settings, Transports};

/// The host's handle holds a `ConnectHandle`, and at this offset the id of the sender's attempt.
const ATTEMPT_AT: usize = HANDLE_SIZE - size_of::<usize>();

pub unsafe extern "C" fn init(
    context: *mut *mut c_void,
    comm_id: u64,
    config: *mut CommConfig,
    log: Option<Logger>,
    profiler: Option<Profiler>,
) -> NcclResult {
    guard_and_join(|| {
        logger::attach(log);
        // SAFETY: `context` is NULL or writable, and `config` is NULL or readable.
        let (context, class) =
            unsafe { (output(context, ptr::null_mut())?, traffic_class(config)?) };
        *context = session::lock().open_new(comm_id, class, profiler)?;
        Ok(())
    })
}

/// `has_force_flush` is false for the tables that cannot ask for the flush that Data Direct needs.
pub fn init_legacy(
    log: Option<Logger>,
    profiler: Option<Profiler>,
    has_force_flush: bool,
) -> NcclResult {
    guard_and_join(|| {
        logger::attach(log);
        let mut settings = Settings::from_environment()?;
        if !has_force_flush {
            settings.ib_data_direct = 0;
        }
        session::lock().open(LEGACY, None, profiler, settings)
    })
}

pub extern "C" fn finalize(context: *mut c_void) -> NcclResult {
    guard_and_join(|| {
        session::lock().close(context.addr());
        Ok(())
    })
}

pub unsafe extern "C" fn listen(
    context: *mut c_void,
    device: c_int,
    handle: *mut c_void,
    listen_comm: *mut *mut c_void,
) -> NcclResult {
    guard_and_flush(|| {
        // SAFETY: each pointer is NULL or writable, and the handle has `HANDLE_SIZE` bytes.
        let (listen_comm, handle) = unsafe {
            (
                output(listen_comm, ptr::null_mut())?,
                output(handle.cast(), [0u8; HANDLE_SIZE])?,
            )
        };
        let context = context.addr();
        let engine = session::lock().context(context)?.engine;
        let listener = engine.endpoint(device)?.listen()?;
        let connect_handle = listener.connect_handle().encode_within(ATTEMPT_AT);
        handle[..ATTEMPT_AT][..connect_handle.len()].copy_from_slice(&connect_handle);

        let mut session = session::lock();
        let id = session::new_id();
        session.listeners.insert(id, Owned::new(listener, context));
        *listen_comm = ptr::without_provenance_mut(id);
        Ok(())
    })
}

/// The last parameter is not a device handle on every host, and is never touched.
pub unsafe extern "C" fn connect(
    context: *mut c_void,
    device: c_int,
    handle: *mut c_void,
    send_comm: *mut *mut c_void,
    _: *mut *mut DeviceHandle,
) -> NcclResult {
    // SAFETY: `handle` has `HANDLE_SIZE` writable bytes, and `send_comm` is writable, or they are
    // NULL.
    guard(|| unsafe { poll_connect(context.addr(), device, ptr::null_mut(), handle, send_comm) })
}

/// A `config` here, as in v10, overrides the context's.
pub unsafe fn poll_connect(
    context_id: usize,
    device: c_int,
    config: *mut CommConfig,
    handle: *mut c_void,
    send_comm: *mut *mut c_void,
) -> Result<()> {
    // SAFETY: each pointer is NULL or valid, and the handle is the host's private, writable copy.
    let (send_comm, handle, class) = unsafe {
        (
            output(send_comm, ptr::null_mut())?,
            handle.cast::<[u8; HANDLE_SIZE]>().as_mut(),
            traffic_class(config)?,
        )
    };
    let handle = handle.ok_or_else(|| null("the handle"))?;
    let (connect_handle, attempt) = handle.split_at_mut(ATTEMPT_AT);
    let id = attempt.try_into().map_or(0, usize::from_ne_bytes);
    let mut session = session::lock();
    let context = session.context(context_id)?;
    match session.attempts.remove(&id) {
        Some(done) if done.value.is_finished() => {
            attempt.fill(0);
            drop(session);
            let end = End::Send(done.value.finish()?);
            *send_comm = Comm::new(end, context.engine, context.profiler).into_handle();
            logger::flush();
            return Ok(());
        }
        Some(pending) => _ = session.attempts.insert(id, pending),
        None => {
            let connecting = context.engine.endpoint(device)?.dial(ConnectParams {
                connect_handle: handshake::decode(connect_handle)?,
                traffic_class: class.or(context.traffic_class),
                transports: Transports::ALL,
                carries_collectives: true,
                is_pinned: false,
            });
            let id = session::new_id();
            attempt.copy_from_slice(&id.to_ne_bytes());
            let pending = Owned::new(connecting, context_id);
            session.attempts.insert(id, pending);
        }
    }
    drop(session);
    yield_to_background();
    Ok(())
}

pub unsafe extern "C" fn accept(
    listen_comm: *mut c_void,
    recv_comm: *mut *mut c_void,
    _: *mut *mut DeviceHandle,
) -> NcclResult {
    guard(|| {
        // SAFETY: `recv_comm` is NULL or writable.
        let recv_comm = unsafe { output(recv_comm, ptr::null_mut()) }?;
        let mut session = session::lock();
        let listener = session.listeners.get_mut(&listen_comm.addr());
        let listener = listener
            .ok_or_else(|| Error::argument("accept was given a listen comm that is not open"))?;
        match listener.value.poll()? {
            Some(link) => {
                let context = listener.context;
                let Context {
                    engine, profiler, ..
                } = session.context(context)?;
                drop(session);
                *recv_comm = Comm::new(End::Recv(link), engine, profiler).into_handle();
                logger::flush();
            }
            None => {
                drop(session);
                yield_to_background();
            }
        }
        Ok(())
    })
}

/// Yields the core, which the events thread may need while the host polls. The yields are spaced
/// out, so that a host with thousands of set-ups to poll does not lose a time slice for each.
fn yield_to_background() {
    const INTERVAL: Duration = Duration::from_micros(50);
    thread_local!(static LAST: Cell<Option<Instant>> = const { Cell::new(None) });
    if LAST.get().is_none_or(|last| last.elapsed() >= INTERVAL) {
        std::thread::yield_now();
        LAST.set(Some(Instant::now()));
    }
}

pub extern "C" fn close_listen(listen_comm: *mut c_void) -> NcclResult {
    guard(|| {
        session::lock().listeners.remove(&listen_comm.addr());
        Ok(())
    })
}

unsafe fn traffic_class(config: *const CommConfig) -> Result<Option<u8>> {
    // SAFETY: `config` is NULL or valid for the call.
    unsafe { config.as_ref() }.map_or(Ok(None), |config| checked_class(config.traffic_class))
}

pub fn checked_class(class: c_int) -> Result<Option<u8>> {
    match class {
        ..0 => Ok(None),
        _ => u8::try_from(class).map(Some).map_err(|_| {
            Error::usage(format!(
                "the communicator's traffic class is {class}; it may be 0 to 255"
            ))
        }),
    }
}
