//! Connections, and the operations on them.

use std::ffi::c_char;
use std::time::Duration;

use super::arguments::{array, produce, timeout};
use super::communicator::braid_comm_t;
use super::descriptor::{self, braid_descriptor_t};
use super::future::{self, braid_future_t};
use super::handles::{Handle, handle, until_destroyed};
use super::memory::braid_memory_t;
use super::result::{Failure, Outcome, braid_result_t, guard};
use crate::api::{Connection, Piece, Transport, allocation, check_rank};
use crate::rma::WorkRequest;

/// A BRAID_TRANSPORT_ constant. Later releases may add constants.
pub type braid_transport_t = i32;

/// Braid chooses the best transport, and another one in a failover.
pub const BRAID_TRANSPORT_ANY: braid_transport_t = 0;
/// RDMA, on InfiniBand or RoCE.
pub const BRAID_TRANSPORT_VERBS: braid_transport_t = 1;
/// TCP, over any IP network.
pub const BRAID_TRANSPORT_TCP: braid_transport_t = 2;
/// Shared memory, within one machine.
pub const BRAID_TRANSPORT_SHM: braid_transport_t = 3;
/// Copies between the GPUs of one machine, and shared memory for host buffers.
pub const BRAID_TRANSPORT_CUDA_IPC: braid_transport_t = 4;

/// A connection to one peer's memory. The peer makes no call for the operations on its memory.
///
/// A call only starts its operation, whose memory is in use until a flush. A fault that this rank
/// can detect is returned by the call, and a fault that only the memory's owner can detect is
/// returned by the next flush. Neither kind changes any memory, and the connection goes on.
///
/// With 65,536 operations unfinished, a call that starts another waits for room. Destroying the
/// connection or the call's memory ends that wait, and the operation is then not started.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_connection_t {
    id: u64,
}
handle!(braid_connection_t, Connection);

/// One part of a scattered read.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_piece_t {
    dst: braid_memory_t,
    dst_offset: usize,
    src_offset: usize,
    size: usize,
}

/// Returns the transport's name in BRAID_TRANSPORTS, or "any" or "unknown". The text is never
/// freed.
#[unsafe(no_mangle)]
pub extern "C" fn braid_transport_name(transport: braid_transport_t) -> *const c_char {
    let name = match transport {
        BRAID_TRANSPORT_ANY => c"any",
        BRAID_TRANSPORT_VERBS => c"verbs",
        BRAID_TRANSPORT_TCP => c"tcp",
        BRAID_TRANSPORT_SHM => c"shm",
        BRAID_TRANSPORT_CUDA_IPC => c"cuda-ipc",
        _ => c"unknown",
    };
    name.as_ptr()
}

/// Opens the connection with that tag to `peer`, which may be this rank; see
/// braid_future_wait_connection. Asking twice gives two handles of the same connection. The peer
/// has to ask only if it wants to use the connection too, and must then name the same transport.
/// Unless `transport` is BRAID_TRANSPORT_ANY, no other one carries the data, even in a failover.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_comm_connect(
    comm: braid_comm_t,
    peer: u32,
    tag: u32,
    transport: braid_transport_t,
    future: *mut braid_future_t,
) -> braid_result_t {
    let ask = || {
        let comm = comm.get()?;
        check_rank(peer, comm.size() as usize)?;
        let only = parse_transport(transport)?;
        Ok(future::start(comm.open(peer, tag, only)))
    };
    // SAFETY: `future` is NULL or writable.
    unsafe { produce(future, "future", ask) }
}

/// Gives the peer's rank.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_connection_remote_rank(
    connection: braid_connection_t,
    rank: *mut u32,
) -> braid_result_t {
    // SAFETY: `rank` is NULL or writable.
    unsafe { produce(rank, "rank", || Ok(connection.get()?.remote_rank())) }
}

/// Gives the tag that the connection was opened with.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_connection_tag(
    connection: braid_connection_t,
    tag: *mut u32,
) -> braid_result_t {
    // SAFETY: `tag` is NULL or writable.
    unsafe { produce(tag, "tag", || Ok(connection.get()?.tag())) }
}

/// Gives the transport that carries the data which this end sends. A failover may change the
/// transport. During a migration and after the connection's end, the last answer is repeated.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_connection_transport(
    connection: braid_connection_t,
    transport: *mut braid_transport_t,
) -> braid_result_t {
    let look_up = || Ok(transport_code(connection.get()?.transport()));
    // SAFETY: `transport` is NULL or writable.
    unsafe { produce(transport, "transport", look_up) }
}

/// Starts to copy `size` bytes of local memory into the peer's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_connection_write(
    connection: braid_connection_t,
    dst: *const braid_descriptor_t,
    dst_offset: usize,
    src: braid_memory_t,
    src_offset: usize,
    size: usize,
) -> braid_result_t {
    guard(|| {
        let (object, memory) = (connection.get()?, src.get()?);
        // SAFETY: `dst` is NULL or readable.
        let dst = unsafe { descriptor::parse(dst, "dst") }?;
        let request = object.write_request(&dst, dst_offset, &memory, src_offset, size)?;
        start(&object, [request], || connection.check().and(src.check()))
    })
}

/// Starts to copy `size` bytes of the peer's memory into local memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_connection_read(
    connection: braid_connection_t,
    dst: braid_memory_t,
    dst_offset: usize,
    src: *const braid_descriptor_t,
    src_offset: usize,
    size: usize,
) -> braid_result_t {
    guard(|| {
        let (object, memory) = (connection.get()?, dst.get()?);
        // SAFETY: `src` is NULL or readable.
        let src = unsafe { descriptor::parse(src, "src") }?;
        let request = object.read_request(&memory, dst_offset, &src, src_offset, size)?;
        start(&object, [request], || connection.check().and(dst.check()))
    })
}

/// Starts to read `count` parts of one remote memory into local ones, on the host or a GPU. If one
/// piece is invalid, no piece is read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_connection_read_scattered(
    connection: braid_connection_t,
    src: *const braid_descriptor_t,
    pieces: *const braid_piece_t,
    count: usize,
) -> braid_result_t {
    guard(|| {
        let object = connection.get()?;
        // SAFETY: `src` is NULL or readable.
        let src = unsafe { descriptor::parse(src, "src") }?;
        // SAFETY: `pieces` is NULL or readable for `count` items.
        let pieces = unsafe { array(pieces, count, "pieces") }?;
        let memories = pieces.iter().enumerate().map(|(index, piece)| {
            (piece.dst.get()).map_err(|failure| failure.context(format_args!("piece {index}")))
        });
        let memories = memories.collect::<Outcome<Vec<_>>>()?;
        let resolved = pieces.iter().zip(&memories).map(|(piece, dst)| Piece {
            dst,
            dst_offset: piece.dst_offset,
            src_offset: piece.src_offset,
            size: piece.size,
        });
        let requests = object.read_requests(&src, &allocation::collect(resolved)?)?;
        start(&object, requests, || {
            connection.check()?;
            pieces.iter().try_for_each(|piece| piece.dst.check())
        })
    })
}

/// Starts a wrapping add to an aligned 64-bit word, after all earlier writes. On a GPU the add is
/// atomic only with respect to Braid's other adds.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_connection_atomic_add(
    connection: braid_connection_t,
    dst: *const braid_descriptor_t,
    offset: usize,
    amount: u64,
) -> braid_result_t {
    guard(|| {
        let object = connection.get()?;
        // SAFETY: `dst` is NULL or readable.
        let dst = unsafe { descriptor::parse(dst, "dst") }?;
        let request = object.add_request(&dst, offset, amount)?;
        start(&object, [request], || connection.check())
    })
}

/// Waits until every operation that was started before has taken effect, at both ends.
#[unsafe(no_mangle)]
pub extern "C" fn braid_connection_flush(
    connection: braid_connection_t,
    timeout_ms: i64,
) -> braid_result_t {
    guard(|| {
        let (object, limit) = (connection.get()?, timeout(timeout_ms)?);
        until_destroyed(|| connection.check(), limit, |it| object.flush_within(it))
    })
}

/// Returns the error that a flush would give, or the error that has ended the connection. The call
/// does not wait.
#[unsafe(no_mangle)]
pub extern "C" fn braid_connection_check(connection: braid_connection_t) -> braid_result_t {
    guard(|| Ok(connection.get()?.check()?))
}

/// Ends the connection at both ranks, for all its handles and semaphores, and releases the calls
/// that wait on it. Unfinished operations may or may not have taken effect. The handle must still
/// be destroyed.
#[unsafe(no_mangle)]
pub extern "C" fn braid_connection_abandon(connection: braid_connection_t) -> braid_result_t {
    guard(|| {
        connection.get()?.abandon();
        Ok(())
    })
}

/// Destroys the handle. Operations that were started go on, and so do the connection's semaphores.
#[unsafe(no_mangle)]
pub extern "C" fn braid_connection_destroy(connection: braid_connection_t) -> braid_result_t {
    guard(|| connection.remove().map(drop))
}

/// Waits for room on the connection for as long as the call's handles exist.
pub(super) fn start(
    connection: &Connection,
    requests: impl IntoIterator<Item = WorkRequest>,
    check_handles: impl Fn() -> Outcome<()>,
) -> Outcome<()> {
    until_destroyed(check_handles, Duration::MAX, |timeout| {
        connection.start_within(requests, timeout)
    })
}

pub(super) fn transport_code(transport: Transport) -> braid_transport_t {
    match transport {
        Transport::Verbs => BRAID_TRANSPORT_VERBS,
        Transport::Tcp => BRAID_TRANSPORT_TCP,
        Transport::Shm => BRAID_TRANSPORT_SHM,
        Transport::CudaIpc => BRAID_TRANSPORT_CUDA_IPC,
        _ => unreachable!("the C header has a constant for every transport"),
    }
}

pub(super) fn parse_transport(code: braid_transport_t) -> Outcome<Option<Transport>> {
    match code {
        BRAID_TRANSPORT_ANY => Ok(None),
        BRAID_TRANSPORT_VERBS => Ok(Some(Transport::Verbs)),
        BRAID_TRANSPORT_TCP => Ok(Some(Transport::Tcp)),
        BRAID_TRANSPORT_SHM => Ok(Some(Transport::Shm)),
        BRAID_TRANSPORT_CUDA_IPC => Ok(Some(Transport::CudaIpc)),
        _ => Err(Failure::argument(format!(
            "{code} is no transport; pass a BRAID_TRANSPORT_ constant"
        ))),
    }
}
