// Braid's one-sided library. Link with -lnccl-net-braid.
//
// Results   A call that can fail returns a braid_result_t, and braid_last_error says why it did.
//           Outputs come last. A failure leaves them unchanged, unless the call says otherwise.
// Handles   A struct of one `id`, passed by value. All zero is the null handle. One that is null,
//           destroyed or made up is BRAID_ERROR_INVALID_HANDLE. Destroy each once, in any order.
//           They mean nothing in another process, not even in a forked child.
// Pointers  NULL is BRAID_ERROR_INVALID_ARGUMENT, except for an array of length 0. Any other must
//           be valid during the call, and is not kept unless the call says so.
// Threads   Any thread may make any call. Destroying a handle ends the calls that wait with it in
//           other threads, with BRAID_ERROR_INVALID_HANDLE or a channel's own error. It does not
//           interrupt an application's callback.
// Units     Sizes and offsets are in bytes, and timeouts in milliseconds.

#ifndef BRAID_H
#define BRAID_H

// cbindgen generates this file from src/api/c. To change it, see docs/c-api.md.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The version of this header. It grows with each release that adds something.
#define BRAID_API_VERSION 2

#define BRAID_UNIQUE_ID_BYTES 128

// The size of an id as text, with its NUL.
#define BRAID_UNIQUE_ID_TEXT_BYTES 257

// A bootstrap's tags from this one on are Braid's own.
#define BRAID_FIRST_RESERVED_TAG 4294967040

#define BRAID_DESCRIPTOR_BYTES 32

// As a `timeout_ms`, waits without end. 0 only looks, and a negative timeout is an error.
#define BRAID_FOREVER INT64_MAX

// For kernels; see braid_device.h.
typedef struct braid_device_queue_t braid_device_queue_t;

// For kernels; see braid_device.h.
typedef struct braid_device_semaphore_t braid_device_semaphore_t;

// BRAID_OK or a BRAID_ERROR_ code. Later releases may add codes.
typedef int32_t braid_result_t;

// Where a job meets. One rank makes it, and the application carries it to the others, as these
// bytes or as text. Whoever has it can join the job.
typedef struct {
  uint8_t bytes[BRAID_UNIQUE_ID_BYTES];
} braid_unique_id_t;

// Small blocking messages among the ranks of a job. Its collective calls, braid_comm_create among
// them, are made in the same order on all ranks, and by one thread at a time.
typedef struct {
  uint64_t id;
} braid_bootstrap_t;

// An application's own bootstrap, such as MPI or a key-value store. Zero it, then set
// `struct_size` and either `all_gather`, or `send` and `recv`, or all three.
//
// A callback runs on the thread whose call needs it, and may call Braid. It must return: no
// exception and no longjmp. It returns BRAID_OK or an error code, which becomes that call's
// (BRAID_ERROR_SYSTEM for an invalid handle, an internal error or an unknown code).
typedef struct {
  // sizeof(braid_bootstrap_callbacks_t), since later releases may add fields.
  size_t struct_size;
  // The first argument of each callback.
  void *context;
  // As braid_bootstrap_send, but with the reserved tags too.
  braid_result_t (*send)(void *context, uint32_t peer, uint32_t tag, const void *data, size_t size);
  // As braid_bootstrap_recv, also for a message that does not fit.
  braid_result_t (*recv)(void *context,
                         uint32_t peer,
                         uint32_t tag,
                         void *buffer,
                         size_t capacity,
                         size_t *size);
  // As braid_bootstrap_all_gather. `size` is above 0, and `data` lies outside `all`. It is
  // enough for everything but messages and barriers among some ranks.
  braid_result_t (*all_gather)(void *context, const void *data, size_t size, void *all);
  // Optional. The last callback, once the bootstrap is destroyed and no call uses it.
  void (*release)(void *context);
} braid_bootstrap_callbacks_t;

// One rank's end of a group of ranks that may reach each other's memory.
typedef struct {
  uint64_t id;
} braid_comm_t;

// What peers may do with memory: BRAID_PERMISSION_ flags, joined by `|`. Its owner may use it as
// the local side of any operation.
typedef uint32_t braid_permissions_t;

// Registered memory of this rank.
typedef struct {
  uint64_t id;
} braid_memory_t;

// A BRAID_LOCATION_ constant.
typedef int32_t braid_location_t;

// What a peer needs to reach registered memory. It is a plain value with a version inside: copy
// it, or send its bytes by any means. It is good within its communicator, until the owner destroys
// the memory.
typedef struct {
  uint8_t bytes[BRAID_DESCRIPTOR_BYTES];
} braid_descriptor_t;

// A result that comes in the background, so that a rank can ask for many before it waits for any.
// The call that makes one names the function to wait with. One thread waits at a time.
//
// A wait that returns BRAID_OK destroys the future, and no other does: after a timeout wait again,
// or call braid_future_destroy. A future that has failed repeats its error.
typedef struct {
  uint64_t id;
} braid_future_t;

// A BRAID_TRANSPORT_ constant. Later releases may add some.
typedef int32_t braid_transport_t;

// A way to one peer's memory. The peer makes no call for what is done on it.
//
// Operations only start in their calls, and their memory is in use until a flush. A fault that
// this rank can see is the call's error; one that only the owner finds is the next flush's.
// Neither changes any memory, and the connection goes on.
//
// With 65,536 operations unfinished, a call that starts another waits for room. Destroying the
// connection or the call's memory ends that wait, and the operation is then not started.
typedef struct {
  uint64_t id;
} braid_connection_t;

// One part of a scattered read.
typedef struct {
  braid_memory_t dst;
  size_t dst_offset;
  size_t src_offset;
  size_t size;
} braid_piece_t;

// One end of a pair. Each signal lets one wait at the other end return, after the writes that were
// started before it on the same connection have landed.
typedef struct {
  uint64_t id;
} braid_semaphore_t;

// What a queue's entries can name, by index. The local memory cannot be destroyed before the
// queue is.
typedef struct {
  const braid_memory_t *local;
  size_t local_count;
  const braid_descriptor_t *remote;
  size_t remote_count;
  // Of the queue's connection.
  const braid_semaphore_t *semaphores;
  size_t semaphore_count;
} braid_queue_tables_t;

// Lets the kernels of one GPU start writes, atomic adds and signals on a connection. A host thread
// polls it for as long as it lives. Its first fault ends it: nothing later is started, and waiting
// kernels are released. So does any operation on the connection that the owner refuses.
typedef struct {
  uint64_t id;
} braid_queue_t;

// A BRAID_STAGING_ constant: where an end keeps the chunks that are on their way.
typedef int32_t braid_staging_t;

// Zero is each field's default.
typedef struct {
  // The same at both ends; 0 is 1 MiB. Each end stages four chunks.
  size_t chunk_bytes;
  braid_staging_t staging;
  // The one to insist on, the same at both ends.
  braid_transport_t transport;
  // The NIC, as in braid_comm_create.
  uint32_t device;
} braid_channel_options_t;

// One end of a channel, for buffers that were never registered. The nth send at one end meets the
// nth receive at the other, and both must have the same size. A send is complete once the peer's
// process has all of it; beyond two chunks, that takes the peer's receive. Any failure, a timeout
// too, ends the channel and releases its streams.
typedef struct {
  uint64_t id;
} braid_channel_t;

// One message of a batch. A receive must not overlap another of them.
typedef struct {
  void *address;
  size_t size;
} braid_buffer_t;

#define BRAID_OK 0

// The bytes lie outside the local or the remote memory, or do not fit the caller's buffer.
#define BRAID_ERROR_OUT_OF_BOUNDS 1

// The owner did not register its memory for this kind of access.
#define BRAID_ERROR_PERMISSION_DENIED 2

// This rank's own memory was given as a peer's.
#define BRAID_ERROR_LOCAL_AS_REMOTE 3

// The remote memory is a third rank's.
#define BRAID_ERROR_WRONG_OWNER 4

// The owner has deregistered the memory.
#define BRAID_ERROR_STALE_DESCRIPTOR 5

// The time was up. What was waited for goes on, and may be waited for again.
#define BRAID_ERROR_TIMEOUT 6

// An atomic add or a signal was left out, since an operation before it had failed.
#define BRAID_ERROR_CANCELLED 7

// One argument: a NULL pointer, an unknown constant, a rank that does not exist.
#define BRAID_ERROR_INVALID_ARGUMENT 8

// The settings, or calls that do not fit together.
#define BRAID_ERROR_INVALID_USAGE 9

// The peer, or the network on the way to it.
#define BRAID_ERROR_REMOTE 10

// This machine: a system call, an adapter, a limit.
#define BRAID_ERROR_SYSTEM 11

// A handle is null, destroyed, made up, of another type or of another process.
#define BRAID_ERROR_INVALID_HANDLE 12

// A bug in Braid. Please report it.
#define BRAID_ERROR_INTERNAL 13

#define BRAID_PERMISSION_NONE 0

#define BRAID_PERMISSION_READ 1

#define BRAID_PERMISSION_WRITE 2

#define BRAID_PERMISSION_ATOMIC 4

// Read, write and atomic. It will not include flags that later releases add.
#define BRAID_PERMISSION_ALL 7

#define BRAID_LOCATION_HOST 0

#define BRAID_LOCATION_GPU 1

// Whichever is best, and another in a failover.
#define BRAID_TRANSPORT_ANY 0

// RDMA, on InfiniBand or RoCE.
#define BRAID_TRANSPORT_VERBS 1

#define BRAID_TRANSPORT_TCP 2

// Shared memory, within one machine.
#define BRAID_TRANSPORT_SHM 3

// Copies between the GPUs of one machine, and shared memory for host buffers.
#define BRAID_TRANSPORT_CUDA_IPC 4

// For the blocking calls, which need no CUDA. The other two are for streams.
#define BRAID_STAGING_HOST 0

// Host memory that the GPU can reach.
#define BRAID_STAGING_PINNED 1

// For GPUDirect RDMA and cuda-ipc.
#define BRAID_STAGING_GPU 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The loaded library's BRAID_API_VERSION. It has all of this header if that is no lower.
uint32_t braid_api_version(void);

// The loaded library's release, such as "0.1.0". The text lasts for ever.
const char *braid_version(void);

// The name of a code's constant, or "unknown". The text lasts for ever.
const char *braid_result_name(braid_result_t result);

// Why the latest call that failed on this thread did so, with the fix where one is known; "" if
// none has. The text lasts until the thread's next failure or its end. Its wording may change.
const char *braid_last_error(void);

// Returns once the lines that Braid has logged so far have been printed. A thread of Braid's
// prints them a moment later otherwise, so call it before _exit or abort.
void braid_flush_log(void);

// Listens from now on. This process must then join as one of the ranks.
braid_result_t braid_unique_id_create(braid_unique_id_t *id);

// Writes it in hexadecimal. `capacity` must be at least BRAID_UNIQUE_ID_TEXT_BYTES.
braid_result_t braid_unique_id_to_text(const braid_unique_id_t *id, char *text, size_t capacity);

// White space around the text is ignored.
braid_result_t braid_unique_id_from_text(const char *text, braid_unique_id_t *id);

// Braid's own bootstrap. Returns once all `size` ranks have joined. `timeout_ms` bounds this, and
// each later wait for a message, though a send gets at least 30 s. An id serves one join, so after
// a timeout here, start again with a new id.
braid_result_t braid_bootstrap_join(const braid_unique_id_t *id,
                                    uint32_t rank,
                                    uint32_t size,
                                    int64_t timeout_ms,
                                    braid_bootstrap_t *bootstrap);

braid_result_t braid_bootstrap_rank(braid_bootstrap_t bootstrap, uint32_t *rank);

// The number of ranks.
braid_result_t braid_bootstrap_size(braid_bootstrap_t bootstrap, uint32_t *size);

// Does not wait for the peer to receive. Messages of one tag arrive in order. With Braid's own
// bootstrap, a message whose send has returned arrives even if this process exits at once, and so
// do those of a barrier or an all-gather.
braid_result_t braid_bootstrap_send(braid_bootstrap_t bootstrap,
                                    uint32_t peer,
                                    uint32_t tag,
                                    const void *data,
                                    size_t size);

// Waits for the next message of that peer and tag, and stores its length in `size`. If that is
// more than `capacity`, the result is BRAID_ERROR_OUT_OF_BOUNDS, `size` is set all the same, and
// the message stays for the next call.
braid_result_t braid_bootstrap_recv(braid_bootstrap_t bootstrap,
                                    uint32_t peer,
                                    uint32_t tag,
                                    void *buffer,
                                    size_t capacity,
                                    size_t *size);

// Every rank gives `size` bytes, and gets those of all ranks in `all`, by rank. `data` may lie
// within `all`.
braid_result_t braid_bootstrap_all_gather(braid_bootstrap_t bootstrap,
                                          const void *data,
                                          size_t size,
                                          void *all);

// As braid_bootstrap_all_gather, but rank r gives `sizes[r]` bytes. They follow each other in
// `all` with no gaps. All ranks pass the same `sizes`.
braid_result_t braid_bootstrap_all_gather_varying(braid_bootstrap_t bootstrap,
                                                  const void *data,
                                                  const size_t *sizes,
                                                  void *all);

// Returns once all ranks have called it.
braid_result_t braid_bootstrap_barrier(braid_bootstrap_t bootstrap);

// Returns once those `count` ranks have called it. Each lists the same ones, in any order, and
// ranks that share several barriers enter them in the same order.
braid_result_t braid_bootstrap_barrier_among(braid_bootstrap_t bootstrap,
                                             const uint32_t *ranks,
                                             size_t count);

// Communicators that were made with it go on.
braid_result_t braid_bootstrap_destroy(braid_bootstrap_t bootstrap);

// Makes a bootstrap from a copy of the callbacks, and calls none of them yet.
braid_result_t braid_bootstrap_create(const braid_bootstrap_callbacks_t *callbacks,
                                      uint32_t rank,
                                      uint32_t size,
                                      braid_bootstrap_t *bootstrap);

// How many NICs a communicator can be made on. They are numbered from 0.
braid_result_t braid_device_count(uint32_t *count);

// Such as "mlx5_0" or "eth0". The text lasts for ever.
braid_result_t braid_device_name(uint32_t device, const char **name);

// All ranks call it. Data takes that device while it works; the others stand by. It connects to
// nobody yet, and does not need the bootstrap afterwards.
braid_result_t braid_comm_create(braid_bootstrap_t bootstrap, uint32_t device, braid_comm_t *comm);

braid_result_t braid_comm_rank(braid_comm_t comm, uint32_t *rank);

// The number of ranks.
braid_result_t braid_comm_size(braid_comm_t comm, uint32_t *size);

// It stays open until everything that was made from it is destroyed too. The last of those calls
// waits up to 3 s for operations that are under way.
braid_result_t braid_comm_destroy(braid_comm_t comm);

// Allocates and registers zeroed host memory.
braid_result_t braid_comm_allocate(braid_comm_t comm,
                                   size_t size,
                                   braid_permissions_t permissions,
                                   braid_memory_t *memory);

// Registers the application's own memory, which must stay allocated until braid_memory_destroy
// has returned. For GPU memory the thread needs a current CUDA context. Under CUDA the driver's
// word on the address outranks `location`.
braid_result_t braid_comm_register(braid_comm_t comm,
                                   void *address,
                                   size_t size,
                                   braid_location_t location,
                                   braid_permissions_t permissions,
                                   braid_memory_t *memory);

// The address of its first byte.
braid_result_t braid_memory_pointer(braid_memory_t memory, void **pointer);

braid_result_t braid_memory_size(braid_memory_t memory, size_t *size);

braid_result_t braid_memory_location(braid_memory_t memory, braid_location_t *location);

// Copies from a host buffer into the memory, on a GPU too. The two must not overlap.
braid_result_t braid_memory_store(braid_memory_t memory,
                                  size_t offset,
                                  const void *data,
                                  size_t size);

// Copies out, as braid_memory_store copies in.
braid_result_t braid_memory_load(braid_memory_t memory, size_t offset, void *buffer, size_t size);

// Deregisters it, and frees it if Braid allocated it. This ends other threads' calls on it,
// then waits up to 3 s for operations on it, and ends any connection that still has one. Nothing
// touches the memory afterwards. While a queue has it in a table, this is
// BRAID_ERROR_INVALID_USAGE.
braid_result_t braid_memory_destroy(braid_memory_t memory);

braid_result_t braid_memory_descriptor(braid_memory_t memory, braid_descriptor_t *descriptor);

// Sends the memory's descriptor, and does not wait.
braid_result_t braid_comm_send_memory(braid_comm_t comm,
                                      braid_memory_t memory,
                                      uint32_t peer,
                                      uint32_t tag);

// Asks for a descriptor; see braid_future_wait_descriptor. The nth call for a peer and a tag gets
// the nth that was sent with them.
braid_result_t braid_comm_recv_memory(braid_comm_t comm,
                                      uint32_t peer,
                                      uint32_t tag,
                                      braid_future_t *future);

// The rank that owns the memory.
braid_result_t braid_descriptor_rank(const braid_descriptor_t *descriptor, uint32_t *rank);

// The size of the memory that it describes.
braid_result_t braid_descriptor_size(const braid_descriptor_t *descriptor, size_t *size);

braid_result_t braid_descriptor_permissions(const braid_descriptor_t *descriptor,
                                            braid_permissions_t *permissions);

braid_result_t braid_descriptor_location(const braid_descriptor_t *descriptor,
                                         braid_location_t *location);

// Its name in BRAID_TRANSPORTS, "any" or "unknown". The text lasts for ever.
const char *braid_transport_name(braid_transport_t transport);

// Asks for the connection of that tag with a rank, which may be this one; see
// braid_future_wait_connection. Asking twice gives two handles of the same connection. The peer
// need not ask, unless it wants to use it too; then it must name the same transport. Unless that
// is BRAID_TRANSPORT_ANY, no other carries the data, even in a failover.
braid_result_t braid_comm_connect(braid_comm_t comm,
                                  uint32_t peer,
                                  uint32_t tag,
                                  braid_transport_t transport,
                                  braid_future_t *future);

braid_result_t braid_connection_remote_rank(braid_connection_t connection, uint32_t *rank);

braid_result_t braid_connection_tag(braid_connection_t connection, uint32_t *tag);

// What carries the data that this end sends: now, or else when last asked. A failover may
// change it.
braid_result_t braid_connection_transport(braid_connection_t connection,
                                          braid_transport_t *transport);

// Starts to copy `size` bytes of local memory into the peer's.
braid_result_t braid_connection_write(braid_connection_t connection,
                                      const braid_descriptor_t *dst,
                                      size_t dst_offset,
                                      braid_memory_t src,
                                      size_t src_offset,
                                      size_t size);

// Starts to copy `size` bytes of the peer's memory into local memory.
braid_result_t braid_connection_read(braid_connection_t connection,
                                     braid_memory_t dst,
                                     size_t dst_offset,
                                     const braid_descriptor_t *src,
                                     size_t src_offset,
                                     size_t size);

// Starts to read `count` parts of one remote memory into local ones, host or GPU. If one piece is
// at fault, none is read.
braid_result_t braid_connection_read_scattered(braid_connection_t connection,
                                               const braid_descriptor_t *src,
                                               const braid_piece_t *pieces,
                                               size_t count);

// Starts to add to an aligned 64-bit word, which wraps, after all earlier writes. On a GPU it is
// atomic only among Braid's adds.
braid_result_t braid_connection_atomic_add(braid_connection_t connection,
                                           const braid_descriptor_t *dst,
                                           size_t offset,
                                           uint64_t amount);

// Waits until every operation that was started before has taken effect, at both ends.
braid_result_t braid_connection_flush(braid_connection_t connection, int64_t timeout_ms);

// The error that a flush would give, or what has ended the connection. It does not wait.
braid_result_t braid_connection_check(braid_connection_t connection);

// Ends the connection at both ranks, for all its handles and semaphores, and releases the calls
// that wait on it. Unfinished operations may or may not have taken effect. The handle must still
// be destroyed.
braid_result_t braid_connection_abandon(braid_connection_t connection);

// Operations that were started go on, and so do the connection's semaphores.
braid_result_t braid_connection_destroy(braid_connection_t connection);

// Both ends call it; see braid_future_wait_semaphore. The nth that is made on a connection is
// paired with the peer's nth.
braid_result_t braid_semaphore_create(braid_connection_t connection, braid_future_t *future);

// Makes a new handle of its connection, which the caller destroys.
braid_result_t braid_semaphore_connection(braid_semaphore_t semaphore,
                                          braid_connection_t *connection);

// Waits only for room on the connection. Destroying the semaphore ends that wait, and so does
// braid_connection_abandon.
braid_result_t braid_semaphore_signal(braid_semaphore_t semaphore);

// Takes one signal. A wait that times out takes none.
braid_result_t braid_semaphore_wait(braid_semaphore_t semaphore, int64_t timeout_ms);

// Takes one signal if there is one, and says whether it did.
braid_result_t braid_semaphore_try_wait(braid_semaphore_t semaphore, bool *taken);

// A signal that the peer gives afterwards is BRAID_ERROR_STALE_DESCRIPTOR at its next flush.
braid_result_t braid_semaphore_destroy(braid_semaphore_t semaphore);

// For a future from braid_comm_connect.
braid_result_t braid_future_wait_connection(braid_future_t future,
                                            int64_t timeout_ms,
                                            braid_connection_t *connection);

// For a future from braid_comm_recv_memory.
braid_result_t braid_future_wait_descriptor(braid_future_t future,
                                            int64_t timeout_ms,
                                            braid_descriptor_t *descriptor);

// For a future from braid_semaphore_create.
braid_result_t braid_future_wait_semaphore(braid_future_t future,
                                           int64_t timeout_ms,
                                           braid_semaphore_t *semaphore);

// Gives up a future that no wait has finished.
braid_result_t braid_future_destroy(braid_future_t future);

// A pointer on which the kernels of one GPU can wait, until the semaphore is destroyed. The first
// call needs that GPU's CUDA context to be current.
braid_result_t braid_semaphore_device_handle(braid_semaphore_t semaphore,
                                             braid_device_semaphore_t **handle);

// `capacity` is in entries, and a power of two. The GPU's CUDA context must be current.
braid_result_t braid_queue_create(braid_connection_t connection,
                                  const braid_queue_tables_t *tables,
                                  size_t capacity,
                                  braid_queue_t *queue);

// A pointer for kernels, which is good until the queue is destroyed.
braid_result_t braid_queue_device_handle(braid_queue_t queue, braid_device_queue_t **handle);

// Waits until all that kernels have started so far has taken effect.
braid_result_t braid_queue_flush(braid_queue_t queue, int64_t timeout_ms);

// The fault that has ended it. It does not wait, so the latest entries may be unchecked.
braid_result_t braid_queue_check(braid_queue_t queue);

// Waits up to 3 s for what has been started. No kernel may still use it.
braid_result_t braid_queue_destroy(braid_queue_t queue);

// Returns once ranks 0 and 1 have both joined. One of the two made the id. Unless the staging is
// BRAID_STAGING_HOST, the CUDA context of the streams must be current.
braid_result_t braid_channel_join(const braid_unique_id_t *id,
                                  uint32_t rank,
                                  const braid_channel_options_t *options,
                                  int64_t timeout_ms,
                                  braid_channel_t *channel);

// As braid_connection_transport.
braid_result_t braid_channel_transport(braid_channel_t channel, braid_transport_t *transport);

// Sends host memory, and blocks until that is complete.
braid_result_t braid_channel_send(braid_channel_t channel,
                                  const void *data,
                                  size_t size,
                                  int64_t timeout_ms);

// Receives into host memory. A failure may leave a part of the message there.
braid_result_t braid_channel_recv(braid_channel_t channel,
                                  void *buffer,
                                  size_t size,
                                  int64_t timeout_ms);

// A blocking batch. Its sends and receives advance in step, so if it has both, the peer must meet
// them in one batch too.
braid_result_t braid_channel_exchange(braid_channel_t channel,
                                      const braid_buffer_t *sends,
                                      size_t send_count,
                                      const braid_buffer_t *receives,
                                      size_t receive_count,
                                      int64_t timeout_ms);

// Queues a send of GPU or pinned memory on a cudaStream_t, which may be NULL. The memory is in use
// until the stream has passed it.
braid_result_t braid_channel_send_on(braid_channel_t channel,
                                     void *stream,
                                     const void *data,
                                     size_t size);

// Queues a receive. A stream cannot fail, so call braid_channel_check after the stream has passed
// it, before trusting the data.
braid_result_t braid_channel_recv_on(braid_channel_t channel,
                                     void *stream,
                                     void *buffer,
                                     size_t size);

// Queues a batch, as braid_channel_exchange performs one.
braid_result_t braid_channel_exchange_on(braid_channel_t channel,
                                         void *stream,
                                         const braid_buffer_t *sends,
                                         size_t send_count,
                                         const braid_buffer_t *receives,
                                         size_t receive_count);

// The error that has ended the channel. It does not wait. A peer that has left is one only if a
// transfer needs it.
braid_result_t braid_channel_check(braid_channel_t channel);

// Abandons what is not complete, and releases the streams and other threads' calls.
braid_result_t braid_channel_destroy(braid_channel_t channel);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BRAID_H */
