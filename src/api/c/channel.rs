//! Two-party channels.

use std::ffi::c_void;

use super::arguments::{array, array_mut, input, produce, timeout};
use super::connection::{braid_transport_t, parse_transport, transport_code};
use super::handles::{Handle, handle};
use super::result::{Failure, Outcome, braid_result_t, guard};
use super::unique_id::{self, braid_unique_id_t};
use crate::api::{Channel, ChannelOptions, Staging, StreamBuffer, allocation};

/// A BRAID_STAGING_ constant: where an end keeps the chunks that are on their way.
pub type braid_staging_t = i32;

/// For the blocking calls, which need no CUDA. The other two are for streams.
pub const BRAID_STAGING_HOST: braid_staging_t = 0;
/// Host memory that the GPU can reach.
pub const BRAID_STAGING_PINNED: braid_staging_t = 1;
/// For GPUDirect RDMA and cuda-ipc.
pub const BRAID_STAGING_GPU: braid_staging_t = 2;

/// One end of a channel, for buffers that were never registered. The nth send at one end meets the
/// nth receive at the other, and both must have the same size. A send is complete once the peer's
/// process has all of it; beyond two chunks, that takes the peer's receive. Any failure, a timeout
/// too, ends the channel and releases its streams.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_channel_t {
    id: u64,
}
handle!(braid_channel_t, Channel);

/// Zero is each field's default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_channel_options_t {
    /// The same at both ends; 0 is 1 MiB. Each end stages four chunks.
    chunk_bytes: usize,
    staging: braid_staging_t,
    /// The one to insist on, the same at both ends.
    transport: braid_transport_t,
    /// The NIC, as in braid_comm_create.
    device: u32,
}

/// One message of a batch. A receive must not overlap another of them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_buffer_t {
    address: *mut c_void,
    size: usize,
}

/// Returns once ranks 0 and 1 have both joined. One of the two made the id. Unless the staging is
/// BRAID_STAGING_HOST, the CUDA context of the streams must be current.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_join(
    id: *const braid_unique_id_t,
    rank: u32,
    options: *const braid_channel_options_t,
    timeout_ms: i64,
    channel: *mut braid_channel_t,
) -> braid_result_t {
    // SAFETY: the header's contract.
    unsafe {
        produce(channel, "channel", || {
            let (id, options) = (unique_id::parse(id)?, parse(input(options, "options")?)?);
            let joined = Channel::join(&id, rank, &options, timeout(timeout_ms)?)?;
            Ok(Handle::insert(joined))
        })
    }
}

/// As braid_connection_transport.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_transport(
    channel: braid_channel_t,
    transport: *mut braid_transport_t,
) -> braid_result_t {
    let look_up = || Ok(transport_code(channel.get()?.transport()));
    // SAFETY: the header's contract.
    unsafe { produce(transport, "transport", look_up) }
}

/// Sends host memory, and blocks until that is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_send(
    channel: braid_channel_t,
    data: *const c_void,
    size: usize,
    timeout_ms: i64,
) -> braid_result_t {
    guard(|| {
        // SAFETY: the header's contract.
        let bytes = unsafe { array(data.cast(), size, "data") }?;
        Ok(channel.get()?.send(bytes, timeout(timeout_ms)?)?)
    })
}

/// Receives into host memory. A failure may leave a part of the message there.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_recv(
    channel: braid_channel_t,
    buffer: *mut c_void,
    size: usize,
    timeout_ms: i64,
) -> braid_result_t {
    guard(|| {
        // SAFETY: the header's contract.
        let bytes = unsafe { array_mut(buffer.cast(), size, "buffer") }?;
        Ok(channel.get()?.recv(bytes, timeout(timeout_ms)?)?)
    })
}

/// A blocking batch. Its sends and receives advance in step, so if it has both, the peer must meet
/// them in one batch too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_exchange(
    channel: braid_channel_t,
    sends: *const braid_buffer_t,
    send_count: usize,
    receives: *const braid_buffer_t,
    receive_count: usize,
    timeout_ms: i64,
) -> braid_result_t {
    // SAFETY: the header's contract, and that of `braid_buffer_t`.
    guard(|| unsafe {
        let sends = array(sends, send_count, "sends")?.iter();
        let sends = sends.map(|it| array(it.address.cast(), it.size, "sends[].address"));
        let sends = sends.collect::<Outcome<Vec<_>>>()?;
        let receives = array(receives, receive_count, "receives")?.iter();
        let receives =
            receives.map(|it| array_mut(it.address.cast(), it.size, "receives[].address"));
        let mut receives = receives.collect::<Outcome<Vec<_>>>()?;
        Ok((channel.get()?).exchange(&sends, &mut receives, timeout(timeout_ms)?)?)
    })
}

/// Queues a send of GPU or pinned memory on a cudaStream_t, which may be NULL. The memory is in use
/// until the stream has passed it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_send_on(
    channel: braid_channel_t,
    stream: *mut c_void,
    data: *const c_void,
    size: usize,
) -> braid_result_t {
    let address = data.cast_mut();
    // SAFETY: the contract above.
    guard(|| Ok(unsafe { (channel.get()?).send_on(stream, StreamBuffer { address, size }) }?))
}

/// Queues a receive. A stream cannot fail, so call braid_channel_check after the stream has passed
/// it, before trusting the data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_recv_on(
    channel: braid_channel_t,
    stream: *mut c_void,
    buffer: *mut c_void,
    size: usize,
) -> braid_result_t {
    let address = buffer;
    // SAFETY: the contract of `braid_channel_send_on`.
    guard(|| Ok(unsafe { (channel.get()?).recv_on(stream, StreamBuffer { address, size }) }?))
}

/// Queues a batch, as braid_channel_exchange performs one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_exchange_on(
    channel: braid_channel_t,
    stream: *mut c_void,
    sends: *const braid_buffer_t,
    send_count: usize,
    receives: *const braid_buffer_t,
    receive_count: usize,
) -> braid_result_t {
    // SAFETY: the header's contract, and that of `braid_channel_send_on`.
    guard(|| unsafe {
        let sends = for_stream(array(sends, send_count, "sends")?)?;
        let receives = for_stream(array(receives, receive_count, "receives")?)?;
        Ok(channel.get()?.exchange_on(stream, &sends, &receives)?)
    })
}

/// The error that has ended the channel. It does not wait. A peer that has left is one only if a
/// transfer needs it.
#[unsafe(no_mangle)]
pub extern "C" fn braid_channel_check(channel: braid_channel_t) -> braid_result_t {
    guard(|| Ok(channel.get()?.check()?))
}

/// Abandons what is not complete, and releases the streams and other threads' calls.
#[unsafe(no_mangle)]
pub extern "C" fn braid_channel_destroy(channel: braid_channel_t) -> braid_result_t {
    guard(|| channel.remove().map(|channel| channel.abandon()))
}

fn parse(options: braid_channel_options_t) -> Outcome<ChannelOptions> {
    let staging = match options.staging {
        BRAID_STAGING_HOST => Staging::Host,
        BRAID_STAGING_PINNED => Staging::Pinned,
        BRAID_STAGING_GPU => Staging::Gpu,
        code => {
            let message = format!("{code} is no staging; pass a BRAID_STAGING_ constant");
            return Err(Failure::argument(message));
        }
    };
    Ok(ChannelOptions {
        staging,
        chunk_bytes: match options.chunk_bytes {
            0 => ChannelOptions::default().chunk_bytes,
            bytes => bytes,
        },
        transport: parse_transport(options.transport)?,
        device: options.device as usize,
    })
}

fn for_stream(buffers: &[braid_buffer_t]) -> Outcome<Vec<StreamBuffer>> {
    let convert = |&braid_buffer_t { address, size }: &_| StreamBuffer { address, size };
    Ok(allocation::collect(buffers.iter().map(convert))?)
}
