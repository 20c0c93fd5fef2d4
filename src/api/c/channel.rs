//! Two-party channels.

use std::ffi::c_void;

use super::arguments::{array, array_mut, input, produce, timeout};
use super::connection::{braid_transport_t, parse_transport, transport_code};
use super::handles::{Handle, handle};
use super::result::{Failure, Outcome, braid_result_t, guard};
use super::unique_id::{self, braid_unique_id_t};
use crate::api::{Channel, ChannelOptions, Staging, StreamBuffer, allocation};

/// A BRAID_STAGING_ constant, which says where an end keeps the chunks that are in flight.
pub type braid_staging_t = i32;

/// Plain host memory, for the blocking calls, which need no CUDA. The other two kinds are for
/// streams.
pub const BRAID_STAGING_HOST: braid_staging_t = 0;
/// Host memory that the GPU can reach.
pub const BRAID_STAGING_PINNED: braid_staging_t = 1;
/// GPU memory, for GPUDirect RDMA and cuda-ipc.
pub const BRAID_STAGING_GPU: braid_staging_t = 2;

/// One end of a channel, for buffers that were never registered. The nth send at one end matches
/// the nth receive at the other, and both must have the same size. A send is complete once the
/// peer's process has all of its bytes. For more than two chunks, that requires the peer's receive.
/// Any failure, including a timeout, ends the channel and releases its streams.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_channel_t {
    id: u64,
}
handle!(braid_channel_t, Channel);

/// The options of braid_channel_join. Zero selects each field's default.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_channel_options_t {
    /// The size of a chunk, which must be the same at both ends. The default is 1 MiB, and each end
    /// stages four chunks.
    chunk_bytes: usize,
    staging: braid_staging_t,
    /// The only transport that the channel may use. Both ends must name the same.
    transport: braid_transport_t,
    /// The NIC, as in braid_comm_create.
    device: u32,
}

/// One message of a batch. A receive must not overlap another message of its batch.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct braid_buffer_t {
    address: *mut c_void,
    size: usize,
}

/// Returns once ranks 0 and 1 have both joined. One of the two must have made the id. Unless the
/// staging is BRAID_STAGING_HOST, the CUDA context of the streams must be current.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_join(
    id: *const braid_unique_id_t,
    rank: u32,
    options: *const braid_channel_options_t,
    timeout_ms: i64,
    channel: *mut braid_channel_t,
) -> braid_result_t {
    // SAFETY: `id` and `options` are NULL or readable, and `channel` is NULL or writable.
    unsafe {
        produce(channel, "channel", || {
            let (id, options) = (unique_id::parse(id)?, parse(input(options, "options")?)?);
            let joined = Channel::join(&id, rank, &options, timeout(timeout_ms)?)?;
            Ok(Handle::insert(joined))
        })
    }
}

/// Gives the channel's transport, as braid_connection_transport does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_transport(
    channel: braid_channel_t,
    transport: *mut braid_transport_t,
) -> braid_result_t {
    let look_up = || Ok(transport_code(channel.get()?.transport()));
    // SAFETY: `transport` is NULL or writable.
    unsafe { produce(transport, "transport", look_up) }
}

/// Sends host memory, and blocks until the send is complete.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_send(
    channel: braid_channel_t,
    data: *const c_void,
    size: usize,
    timeout_ms: i64,
) -> braid_result_t {
    guard(|| {
        // SAFETY: `data` is NULL or readable for `size` bytes.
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
        // SAFETY: `buffer` is NULL or writable for `size` bytes.
        let bytes = unsafe { array_mut(buffer.cast(), size, "buffer") }?;
        Ok(channel.get()?.recv(bytes, timeout(timeout_ms)?)?)
    })
}

/// Runs a batch of sends and receives, and blocks until all are complete. The two directions
/// advance in step, so if the batch has both, the peer must match them in one batch too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_exchange(
    channel: braid_channel_t,
    sends: *const braid_buffer_t,
    send_count: usize,
    receives: *const braid_buffer_t,
    receive_count: usize,
    timeout_ms: i64,
) -> braid_result_t {
    // SAFETY: each array and each buffer is NULL or valid for its length, and no receive overlaps
    // another buffer.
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
/// until the stream has passed the send.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_send_on(
    channel: braid_channel_t,
    stream: *mut c_void,
    data: *const c_void,
    size: usize,
) -> braid_result_t {
    let address = data.cast_mut();
    // SAFETY: the stream belongs to the channel's context, and the buffer outlives the send.
    guard(|| Ok(unsafe { (channel.get()?).send_on(stream, StreamBuffer { address, size }) }?))
}

/// Queues a receive on a stream. A stream cannot report a failure, so call braid_channel_check
/// after the stream has passed the receive, before trusting the data.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_recv_on(
    channel: braid_channel_t,
    stream: *mut c_void,
    buffer: *mut c_void,
    size: usize,
) -> braid_result_t {
    let address = buffer;
    // SAFETY: the stream belongs to the channel's context, and the buffer outlives the receive.
    guard(|| Ok(unsafe { (channel.get()?).recv_on(stream, StreamBuffer { address, size }) }?))
}

/// Queues a batch like that of braid_channel_exchange on a stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn braid_channel_exchange_on(
    channel: braid_channel_t,
    stream: *mut c_void,
    sends: *const braid_buffer_t,
    send_count: usize,
    receives: *const braid_buffer_t,
    receive_count: usize,
) -> braid_result_t {
    // SAFETY: each array is NULL or valid for its length, the stream belongs to the channel's
    // context, and the buffers outlive the batch.
    guard(|| unsafe {
        let sends = for_stream(array(sends, send_count, "sends")?)?;
        let receives = for_stream(array(receives, receive_count, "receives")?)?;
        Ok(channel.get()?.exchange_on(stream, &sends, &receives)?)
    })
}

/// Returns the error that has ended the channel, without waiting. A peer that has left counts as an
/// error only if a transfer needs that peer.
#[unsafe(no_mangle)]
pub extern "C" fn braid_channel_check(channel: braid_channel_t) -> braid_result_t {
    guard(|| Ok(channel.get()?.check()?))
}

/// Destroys the channel. That abandons the transfers that are not complete, and releases the
/// streams and the calls of other threads.
#[unsafe(no_mangle)]
pub extern "C" fn braid_channel_destroy(channel: braid_channel_t) -> braid_result_t {
    guard(|| {
        channel.remove()?.abandon();
        Ok(())
    })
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
