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

// cbindgen generates this file from src/api/c. To change it, see CONTRIBUTING.md.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// The version of this header, which grows with each release that adds to the API.
#define BRAID_API_VERSION 2

// The size of an id.
#define BRAID_UNIQUE_ID_BYTES 128

// The size of an id as text, with its NUL.
#define BRAID_UNIQUE_ID_TEXT_BYTES 257

// A bootstrap's tags from this one upwards are reserved for Braid.
#define BRAID_FIRST_RESERVED_TAG 4294967040

// The size of a descriptor.
#define BRAID_DESCRIPTOR_BYTES 32

// The `timeout_ms` that waits without end. A timeout of 0 only polls, and a negative one is an
// error.
#define BRAID_FOREVER INT64_MAX

// A queue as kernels see it. braid_device.h defines the struct.
typedef struct braid_device_queue_t braid_device_queue_t;

// A semaphore as kernels see it. braid_device.h defines the struct.
typedef struct braid_device_semaphore_t braid_device_semaphore_t;

// BRAID_OK or a BRAID_ERROR_ code. Later releases may add codes.
typedef int32_t braid_result_t;

// Names the place where a job meets. One rank makes the id, and the application carries it to the
// other ranks as these bytes or as text. Any process that has the id can join the job.
typedef struct {
  uint8_t bytes[BRAID_UNIQUE_ID_BYTES];
} braid_unique_id_t;

// Carries small blocking messages among the ranks of a job. All ranks make a bootstrap's
// collective calls, which include braid_comm_create, in the same order and from one thread at a
// time.
typedef struct {
  uint64_t id;
} braid_bootstrap_t;

// An application's own bootstrap, such as MPI or a key-value store. Zero the struct, then set
// `struct_size` and either `all_gather`, or `send` and `recv`, or all three.
//
// A callback runs on the thread whose call needs it, and may call Braid. A callback must return
// normally, with no exception and no longjmp. It returns BRAID_OK or an error code, which becomes
// the result of that call. An invalid handle, an internal error or an unknown code becomes
// BRAID_ERROR_SYSTEM.
typedef struct {
  // Set this to sizeof(braid_bootstrap_callbacks_t), because later releases may add fields.
  size_t struct_size;
  // The first argument of each callback.
  void *context;
  // Works like braid_bootstrap_send, and also takes the reserved tags.
  braid_result_t (*send)(void *context, uint32_t peer, uint32_t tag, const void *data, size_t size);
  // Works like braid_bootstrap_recv, including for a message that does not fit.
  braid_result_t (*recv)(void *context,
                         uint32_t peer,
                         uint32_t tag,
                         void *buffer,
                         size_t capacity,
                         size_t *size);
  // Works like braid_bootstrap_all_gather. `size` is above 0, and `data` lies outside `all`.
  // This callback alone is enough for everything but messages and barriers among some ranks.
  braid_result_t (*all_gather)(void *context, const void *data, size_t size, void *all);
  // This callback is optional. It runs last, once the bootstrap is destroyed and no call uses
  // it.
  void (*release)(void *context);
} braid_bootstrap_callbacks_t;

// One rank's end of a group of ranks that may reach each other's memory.
typedef struct {
  uint64_t id;
} braid_comm_t;

// What peers may do with memory, as BRAID_PERMISSION_ flags joined by `|`. The owner may always
// use its memory as the local side of an operation.
typedef uint32_t braid_permissions_t;

// Registered memory of this rank.
typedef struct {
  uint64_t id;
} braid_memory_t;

// A BRAID_LOCATION_ constant.
typedef int32_t braid_location_t;

// What a peer needs to reach registered memory. A descriptor is a plain value that holds its own
// version, so copy it or send its bytes by any means. It is valid within its communicator, until
// the owner destroys the memory.
typedef struct {
  uint8_t bytes[BRAID_DESCRIPTOR_BYTES];
} braid_descriptor_t;

// A result that arrives in the background, so that a rank can ask for many results before it waits
// for any. The call that makes a future names the function to wait with. Only one thread may wait
// for a future at a time.
//
// Only a wait that returns BRAID_OK destroys the future. After a timeout, wait again or call
// braid_future_destroy. A future that has failed repeats its error.
typedef struct {
  uint64_t id;
} braid_future_t;

// A BRAID_TRANSPORT_ constant. Later releases may add constants.
typedef int32_t braid_transport_t;

// A connection to one peer's memory. The peer makes no call for the operations on its memory.
//
// A call only starts its operation, whose memory is in use until a flush. A fault that this rank
// can detect is returned by the call, and a fault that only the memory's owner can detect is
// returned by the next flush. Neither kind changes any memory, and the connection goes on.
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

// The objects that a queue's entries can name by index. The local memory cannot be destroyed
// before the queue is.
typedef struct {
  const braid_memory_t *local;
  size_t local_count;
  const braid_descriptor_t *remote;
  size_t remote_count;
  // The semaphores must belong to the queue's connection.
  const braid_semaphore_t *semaphores;
  size_t semaphore_count;
} braid_queue_tables_t;

// Lets the kernels of one GPU start writes, atomic adds and signals on a connection. A host thread
// polls the queue for as long as the queue lives. The first fault ends the queue: no later entry
// is started, and waiting kernels are released. Any operation on the connection that the owner
// refuses counts as such a fault.
typedef struct {
  uint64_t id;
} braid_queue_t;

// A BRAID_STAGING_ constant, which says where an end keeps the chunks that are in flight.
typedef int32_t braid_staging_t;

// The options of braid_channel_join. Zero selects each field's default.
typedef struct {
  // The size of a chunk, which must be the same at both ends. The default is 1 MiB, and each end
  // stages four chunks.
  size_t chunk_bytes;
  braid_staging_t staging;
  // The only transport that the channel may use. Both ends must name the same.
  braid_transport_t transport;
  // The NIC, as in braid_comm_create.
  uint32_t device;
} braid_channel_options_t;

// One end of a channel, for buffers that were never registered. The nth send at one end matches
// the nth receive at the other, and both must have the same size. A send is complete once the
// peer's process has all of its bytes. For more than two chunks, that requires the peer's receive.
// Any failure, including a timeout, ends the channel and releases its streams.
typedef struct {
  uint64_t id;
} braid_channel_t;

// One message of a batch. A receive must not overlap another message of its batch.
typedef struct {
  void *address;
  size_t size;
} braid_buffer_t;

// The call succeeded.
#define BRAID_OK 0

// The bytes lie outside the local or the remote memory, or do not fit the caller's buffer.
#define BRAID_ERROR_OUT_OF_BOUNDS 1

// The owner did not register its memory for this kind of access.
#define BRAID_ERROR_PERMISSION_DENIED 2

// This rank's own memory was given as a peer's.
#define BRAID_ERROR_LOCAL_AS_REMOTE 3

// The remote memory belongs to another rank than the connection's peer.
#define BRAID_ERROR_WRONG_OWNER 4

// The owner has deregistered the memory.
#define BRAID_ERROR_STALE_DESCRIPTOR 5

// A wait ran out of time. The awaited work goes on, and may be waited for again.
#define BRAID_ERROR_TIMEOUT 6

// An atomic add or a signal was skipped, because an operation before it had failed.
#define BRAID_ERROR_CANCELLED 7

// One argument is invalid, such as a NULL pointer, an unknown constant or a rank that does not
// exist.
#define BRAID_ERROR_INVALID_ARGUMENT 8

// The settings are wrong, or calls do not fit together.
#define BRAID_ERROR_INVALID_USAGE 9

// The peer has failed, or the network on the way to it has.
#define BRAID_ERROR_REMOTE 10

// A system call, an adapter or a limit of this machine caused the failure.
#define BRAID_ERROR_SYSTEM 11

// A handle is null, destroyed, made up, of another type or of another process.
#define BRAID_ERROR_INVALID_HANDLE 12

// Braid has a bug. Please report it.
#define BRAID_ERROR_INTERNAL 13

#define BRAID_PERMISSION_NONE 0

#define BRAID_PERMISSION_READ 1

#define BRAID_PERMISSION_WRITE 2

#define BRAID_PERMISSION_ATOMIC 4

// Allows reads, writes and atomic adds. Flags that later releases add will not be included.
#define BRAID_PERMISSION_ALL 7

#define BRAID_LOCATION_HOST 0

#define BRAID_LOCATION_GPU 1

// Braid chooses the best transport, and another one in a failover.
#define BRAID_TRANSPORT_ANY 0

// RDMA, on InfiniBand or RoCE.
#define BRAID_TRANSPORT_VERBS 1

// TCP, over any IP network.
#define BRAID_TRANSPORT_TCP 2

// Shared memory, within one machine.
#define BRAID_TRANSPORT_SHM 3

// Copies between the GPUs of one machine, and shared memory for host buffers.
#define BRAID_TRANSPORT_CUDA_IPC 4

// Plain host memory, for the blocking calls, which need no CUDA. The other two kinds are for
// streams.
#define BRAID_STAGING_HOST 0

// Host memory that the GPU can reach.
#define BRAID_STAGING_PINNED 1

// GPU memory, for GPUDirect RDMA and cuda-ipc.
#define BRAID_STAGING_GPU 2

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Returns the loaded library's BRAID_API_VERSION. If that is at least this header's, the library
// has everything that the header declares.
uint32_t braid_api_version(void);

// Returns the loaded library's release, such as "0.1.0". The text is never freed.
const char *braid_version(void);

// Returns the name of a code's constant, or "unknown". The text is never freed.
const char *braid_result_name(braid_result_t result);

// Returns why the latest failed call of this thread failed, with the fix where one is known, or ""
// if no call has failed. The text is valid until the thread fails again or exits. Its wording may
// change.
const char *braid_last_error(void);

// Returns once the lines that Braid has logged so far have been printed. A background thread
// otherwise prints them a moment later, so call this before _exit or abort.
void braid_flush_log(void);

// Makes an id and listens for ranks. This process must then join as one of the ranks.
braid_result_t braid_unique_id_create(braid_unique_id_t *id);

// Writes the id in hexadecimal. `capacity` must be at least BRAID_UNIQUE_ID_TEXT_BYTES.
braid_result_t braid_unique_id_to_text(const braid_unique_id_t *id, char *text, size_t capacity);

// Parses the text of an id. White space around the text is ignored.
braid_result_t braid_unique_id_from_text(const char *text, braid_unique_id_t *id);

// Joins Braid's own bootstrap, and returns once all `size` ranks have joined. `timeout_ms` bounds
// the join and each later wait for a message, though a send gets at least 30 s. An id serves one
// join, so after a timeout here, start again with a new id.
braid_result_t braid_bootstrap_join(const braid_unique_id_t *id,
                                    uint32_t rank,
                                    uint32_t size,
                                    int64_t timeout_ms,
                                    braid_bootstrap_t *bootstrap);

// Gives this process's rank.
braid_result_t braid_bootstrap_rank(braid_bootstrap_t bootstrap, uint32_t *rank);

// Gives the number of ranks.
braid_result_t braid_bootstrap_size(braid_bootstrap_t bootstrap, uint32_t *size);

// Sends a message, and does not wait for the peer to receive it. Messages of one tag arrive in
// order. With Braid's own bootstrap, a message whose send has returned arrives even if this
// process exits at once, and so do the messages of a barrier or an all-gather.
braid_result_t braid_bootstrap_send(braid_bootstrap_t bootstrap,
                                    uint32_t peer,
                                    uint32_t tag,
                                    const void *data,
                                    size_t size);

// Waits for the next message of that peer and tag, and stores its length in `size`. If the length
// is more than `capacity`, the result is BRAID_ERROR_OUT_OF_BOUNDS, `size` is still set, and the
// message is kept for the next call.
braid_result_t braid_bootstrap_recv(braid_bootstrap_t bootstrap,
                                    uint32_t peer,
                                    uint32_t tag,
                                    void *buffer,
                                    size_t capacity,
                                    size_t *size);

// Every rank gives `size` bytes, and gets the bytes of all ranks in `all`, in the order of the
// ranks. `data` may lie within `all`.
braid_result_t braid_bootstrap_all_gather(braid_bootstrap_t bootstrap,
                                          const void *data,
                                          size_t size,
                                          void *all);

// Like braid_bootstrap_all_gather, but rank r gives `sizes[r]` bytes. The parts follow each other
// in `all` with no gaps. All ranks pass the same `sizes`.
braid_result_t braid_bootstrap_all_gather_varying(braid_bootstrap_t bootstrap,
                                                  const void *data,
                                                  const size_t *sizes,
                                                  void *all);

// Returns once all ranks have called it.
braid_result_t braid_bootstrap_barrier(braid_bootstrap_t bootstrap);

// Returns once the `count` listed ranks have called it. Each of them lists the same ranks, in any
// order, and ranks that share several barriers enter those in the same order.
braid_result_t braid_bootstrap_barrier_among(braid_bootstrap_t bootstrap,
                                             const uint32_t *ranks,
                                             size_t count);

// Destroys the bootstrap. Communicators that were made with it go on working.
braid_result_t braid_bootstrap_destroy(braid_bootstrap_t bootstrap);

// Makes a bootstrap from a copy of the callbacks, and calls none of them yet.
braid_result_t braid_bootstrap_create(const braid_bootstrap_callbacks_t *callbacks,
                                      uint32_t rank,
                                      uint32_t size,
                                      braid_bootstrap_t *bootstrap);

// Gives the number of NICs that a communicator can be made on. The NICs are numbered from 0.
braid_result_t braid_device_count(uint32_t *count);

// Gives a NIC's name, such as "mlx5_0" or "eth0". The text is never freed.
braid_result_t braid_device_name(uint32_t device, const char **name);

// Makes a communicator, and all ranks must call this. Data takes `device` while it works, and the
// other NICs are standbys. The call connects to no peer yet, and the bootstrap is not needed
// afterwards.
braid_result_t braid_comm_create(braid_bootstrap_t bootstrap, uint32_t device, braid_comm_t *comm);

// Gives this process's rank.
braid_result_t braid_comm_rank(braid_comm_t comm, uint32_t *rank);

// Gives the number of ranks.
braid_result_t braid_comm_size(braid_comm_t comm, uint32_t *size);

// Destroys the handle. The communicator stays open until everything that was made from it is
// destroyed too. The last of those calls waits up to 3 s for operations that are in flight.
braid_result_t braid_comm_destroy(braid_comm_t comm);

// Allocates and registers zeroed host memory.
braid_result_t braid_comm_allocate(braid_comm_t comm,
                                   size_t size,
                                   braid_permissions_t permissions,
                                   braid_memory_t *memory);

// Registers the application's own memory, which must stay allocated until braid_memory_destroy has
// returned. For GPU memory the thread needs a current CUDA context. Under CUDA, what the driver
// reports for the address overrides `location`.
braid_result_t braid_comm_register(braid_comm_t comm,
                                   void *address,
                                   size_t size,
                                   braid_location_t location,
                                   braid_permissions_t permissions,
                                   braid_memory_t *memory);

// Gives the address of the memory's first byte.
braid_result_t braid_memory_pointer(braid_memory_t memory, void **pointer);

// Gives the memory's size.
braid_result_t braid_memory_size(braid_memory_t memory, size_t *size);

// Gives whether the memory is on the host or on a GPU.
braid_result_t braid_memory_location(braid_memory_t memory, braid_location_t *location);

// Copies from a host buffer into the memory, which may be on a GPU. The two must not overlap.
braid_result_t braid_memory_store(braid_memory_t memory,
                                  size_t offset,
                                  const void *data,
                                  size_t size);

// Copies from the memory, which may be on a GPU, into a host buffer. The two must not overlap.
braid_result_t braid_memory_load(braid_memory_t memory, size_t offset, void *buffer, size_t size);

// Deregisters the memory, and frees it if Braid allocated it. The call ends other threads' calls
// on the memory, waits up to 3 s for operations on it, and ends any connection that still has such
// an operation. Nothing touches the memory afterwards. While the memory is in a queue's table, the
// result is BRAID_ERROR_INVALID_USAGE.
braid_result_t braid_memory_destroy(braid_memory_t memory);

// Gives the descriptor with which peers reach the memory.
braid_result_t braid_memory_descriptor(braid_memory_t memory, braid_descriptor_t *descriptor);

// Sends the memory's descriptor to `peer`, and does not wait.
braid_result_t braid_comm_send_memory(braid_comm_t comm,
                                      braid_memory_t memory,
                                      uint32_t peer,
                                      uint32_t tag);

// Receives a descriptor; see braid_future_wait_descriptor. The nth call for a peer and a tag gets
// the nth descriptor that the peer sent with that tag.
braid_result_t braid_comm_recv_memory(braid_comm_t comm,
                                      uint32_t peer,
                                      uint32_t tag,
                                      braid_future_t *future);

// Gives the rank that owns the memory.
braid_result_t braid_descriptor_rank(const braid_descriptor_t *descriptor, uint32_t *rank);

// Gives the size of the memory.
braid_result_t braid_descriptor_size(const braid_descriptor_t *descriptor, size_t *size);

// Gives what the owner lets peers do with the memory.
braid_result_t braid_descriptor_permissions(const braid_descriptor_t *descriptor,
                                            braid_permissions_t *permissions);

// Gives whether the memory is on the host or on a GPU.
braid_result_t braid_descriptor_location(const braid_descriptor_t *descriptor,
                                         braid_location_t *location);

// Returns the transport's name in BRAID_TRANSPORTS, or "any" or "unknown". The text is never
// freed.
const char *braid_transport_name(braid_transport_t transport);

// Opens the connection with that tag to `peer`, which may be this rank; see
// braid_future_wait_connection. Asking twice gives two handles of the same connection. The peer
// has to ask only if it wants to use the connection too, and must then name the same transport.
// Unless `transport` is BRAID_TRANSPORT_ANY, no other one carries the data, even in a failover.
braid_result_t braid_comm_connect(braid_comm_t comm,
                                  uint32_t peer,
                                  uint32_t tag,
                                  braid_transport_t transport,
                                  braid_future_t *future);

// Gives the peer's rank.
braid_result_t braid_connection_remote_rank(braid_connection_t connection, uint32_t *rank);

// Gives the tag that the connection was opened with.
braid_result_t braid_connection_tag(braid_connection_t connection, uint32_t *tag);

// Gives the transport that carries the data which this end sends. A failover may change the
// transport. During a migration and after the connection's end, the last answer is repeated.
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

// Starts to read `count` parts of one remote memory into local ones, on the host or a GPU. If one
// piece is invalid, no piece is read.
braid_result_t braid_connection_read_scattered(braid_connection_t connection,
                                               const braid_descriptor_t *src,
                                               const braid_piece_t *pieces,
                                               size_t count);

// Starts a wrapping add to an aligned 64-bit word, after all earlier writes. On a GPU the add is
// atomic only with respect to Braid's other adds.
braid_result_t braid_connection_atomic_add(braid_connection_t connection,
                                           const braid_descriptor_t *dst,
                                           size_t offset,
                                           uint64_t amount);

// Waits until every operation that was started before has taken effect, at both ends.
braid_result_t braid_connection_flush(braid_connection_t connection, int64_t timeout_ms);

// Returns the error that a flush would give, or the error that has ended the connection. The call
// does not wait.
braid_result_t braid_connection_check(braid_connection_t connection);

// Ends the connection at both ranks, for all its handles and semaphores, and releases the calls
// that wait on it. Unfinished operations may or may not have taken effect. The handle must still
// be destroyed.
braid_result_t braid_connection_abandon(braid_connection_t connection);

// Destroys the handle. Operations that were started go on, and so do the connection's semaphores.
braid_result_t braid_connection_destroy(braid_connection_t connection);

// Makes this end of a pair, and both ends must call this; see braid_future_wait_semaphore. The nth
// semaphore that is made on a connection is paired with the peer's nth.
braid_result_t braid_semaphore_create(braid_connection_t connection, braid_future_t *future);

// Makes a new handle of the semaphore's connection. The caller must destroy that handle.
braid_result_t braid_semaphore_connection(braid_semaphore_t semaphore,
                                          braid_connection_t *connection);

// Signals the other end. The call waits only for room on the connection. Destroying the semaphore
// ends that wait, and so does braid_connection_abandon.
braid_result_t braid_semaphore_signal(braid_semaphore_t semaphore);

// Blocks until it can take one signal. A wait that times out takes none.
braid_result_t braid_semaphore_wait(braid_semaphore_t semaphore, int64_t timeout_ms);

// Takes one signal if there is one, and says whether it did.
braid_result_t braid_semaphore_try_wait(braid_semaphore_t semaphore, bool *taken);

// Destroys this end. If the peer signals afterwards, its next flush returns
// BRAID_ERROR_STALE_DESCRIPTOR.
braid_result_t braid_semaphore_destroy(braid_semaphore_t semaphore);

// Waits for a future from braid_comm_connect.
braid_result_t braid_future_wait_connection(braid_future_t future,
                                            int64_t timeout_ms,
                                            braid_connection_t *connection);

// Waits for a future from braid_comm_recv_memory.
braid_result_t braid_future_wait_descriptor(braid_future_t future,
                                            int64_t timeout_ms,
                                            braid_descriptor_t *descriptor);

// Waits for a future from braid_semaphore_create.
braid_result_t braid_future_wait_semaphore(braid_future_t future,
                                           int64_t timeout_ms,
                                           braid_semaphore_t *semaphore);

// Cancels a future that no wait has finished.
braid_result_t braid_future_destroy(braid_future_t future);

// Gives a pointer on which the kernels of one GPU can wait, until the semaphore is destroyed. The
// first call needs that GPU's CUDA context to be current.
braid_result_t braid_semaphore_device_handle(braid_semaphore_t semaphore,
                                             braid_device_semaphore_t **handle);

// Makes a queue with `capacity` entries, which must be a power of two. The GPU's CUDA context must
// be current.
braid_result_t braid_queue_create(braid_connection_t connection,
                                  const braid_queue_tables_t *tables,
                                  size_t capacity,
                                  braid_queue_t *queue);

// Gives the pointer that kernels use, which is valid until the queue is destroyed.
braid_result_t braid_queue_device_handle(braid_queue_t queue, braid_device_queue_t **handle);

// Waits until every operation that kernels have started so far has taken effect.
braid_result_t braid_queue_flush(braid_queue_t queue, int64_t timeout_ms);

// Returns the fault that has ended the queue. The call does not wait, so the latest entries may
// not have been checked yet.
braid_result_t braid_queue_check(braid_queue_t queue);

// Destroys the queue, after waiting up to 3 s for the operations that have been started. No kernel
// may still be using the queue.
braid_result_t braid_queue_destroy(braid_queue_t queue);

// Returns once ranks 0 and 1 have both joined. One of the two must have made the id. Unless the
// staging is BRAID_STAGING_HOST, the CUDA context of the streams must be current.
braid_result_t braid_channel_join(const braid_unique_id_t *id,
                                  uint32_t rank,
                                  const braid_channel_options_t *options,
                                  int64_t timeout_ms,
                                  braid_channel_t *channel);

// Gives the channel's transport, as braid_connection_transport does.
braid_result_t braid_channel_transport(braid_channel_t channel, braid_transport_t *transport);

// Sends host memory, and blocks until the send is complete.
braid_result_t braid_channel_send(braid_channel_t channel,
                                  const void *data,
                                  size_t size,
                                  int64_t timeout_ms);

// Receives into host memory. A failure may leave a part of the message there.
braid_result_t braid_channel_recv(braid_channel_t channel,
                                  void *buffer,
                                  size_t size,
                                  int64_t timeout_ms);

// Runs a batch of sends and receives, and blocks until all are complete. The two directions
// advance in step, so if the batch has both, the peer must match them in one batch too.
braid_result_t braid_channel_exchange(braid_channel_t channel,
                                      const braid_buffer_t *sends,
                                      size_t send_count,
                                      const braid_buffer_t *receives,
                                      size_t receive_count,
                                      int64_t timeout_ms);

// Queues a send of GPU or pinned memory on a cudaStream_t, which may be NULL. The memory is in use
// until the stream has passed the send.
braid_result_t braid_channel_send_on(braid_channel_t channel,
                                     void *stream,
                                     const void *data,
                                     size_t size);

// Queues a receive on a stream. A stream cannot report a failure, so call braid_channel_check
// after the stream has passed the receive, before trusting the data.
braid_result_t braid_channel_recv_on(braid_channel_t channel,
                                     void *stream,
                                     void *buffer,
                                     size_t size);

// Queues a batch like that of braid_channel_exchange on a stream.
braid_result_t braid_channel_exchange_on(braid_channel_t channel,
                                         void *stream,
                                         const braid_buffer_t *sends,
                                         size_t send_count,
                                         const braid_buffer_t *receives,
                                         size_t receive_count);

// Returns the error that has ended the channel, without waiting. A peer that has left counts as an
// error only if a transfer needs that peer.
braid_result_t braid_channel_check(braid_channel_t channel);

// Destroys the channel. That abandons the transfers that are not complete, and releases the
// streams and the calls of other threads.
braid_result_t braid_channel_destroy(braid_channel_t channel);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* BRAID_H */
