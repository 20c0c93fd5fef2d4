// A strict libibverbs with no hardware behind it. testkit/src/mock/mod.rs says how tests use it.
//
// What a peer's adapter must reach (keys, receive queues, completion queues) lives in a file that
// all processes of a fabric map. Send queues are private: their process carries them out with
// process_vm_writev and process_vm_readv. One robust lock guards everything.
//
// With MOCK_VERBS_CUDA set, memory that libcuda knows is copied by its owner: see relay.c.
#pragma once
#include "../gpu/common.h"

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdatomic.h>

// The header wraps these exports in macros.
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_get_device_list

enum {
  MAX_DEVICES = 48,
  MAX_PORTS = 2,
  MAX_GIDS = 256,
  MAX_PKEYS = 4,
  MAX_QPS = 1 << 15,
  MAX_MRS = 1 << 16,
  MAX_CQE = 1 << 18,
  MAX_SGE = 4,
  MAX_RD_ATOMIC = 16,
  ECE_VENDOR = 0x15b3,
  RELAY_BYTES = 256 << 10,
};

struct gid {
  union ibv_gid value;  // All zero in an empty slot.
  enum ibv_gid_type type;
  bool foreign;  // It belongs to another network namespace.
};

struct port {
  struct ibv_port_attr attr;
  uint32_t speed_ex;
  uint32_t rate;  // What ibv_query_port_speed says; 0 if it is not supported.
  bool adaptive_routing;
  uint16_t pkeys[MAX_PKEYS];
  struct gid gids[MAX_GIDS];
};

// What becomes of an adapter's traffic to its process's GPU.
enum gpu_path {
  GPU_PATH_SOUND,
  GPU_PATH_REORDERS,  // The flags of a write land ahead of their lines.
  GPU_PATH_BROKEN,    // Reads fail, and writes vanish, since PCIe acknowledges none.
  GPU_PATH_LOSES_WRITES,
};

struct device {
  struct ibv_device ibv;
  char provider_private[256];  // libmlx5 looks here to see whether a device is its own.
  uint64_t guid, system_guid;
  uint32_t ece, max_inline, max_wr;
  bool dmabuf, odp, peer_memory, reliable;
  enum gpu_path gpu_path;
  bool mlx5, beside_gpu;
  char data_direct[128];  // The sysfs directory of its Data Direct function, if it has one.
  uint32_t out_of_order_receives;
  int port_count;
  struct port ports[MAX_PORTS];
};

// Objects are never freed, only marked, so that a use after destruction can be reported.
struct object {
  bool alive;
  int children;
  int unacked_events;
};

struct context {
  struct object object;
  struct device *device;
  uint32_t id, removals;
  struct verbs_context verbs;
};

struct pd {
  struct ibv_pd ibv;
  struct object object;
};

struct mr {
  struct ibv_mr ibv;
  struct object object;
  void *alias;  // Our own mapping of GPU pages: it keeps them, as pinning would.
  size_t alias_size;
};

struct owner {
  pid_t pid;
  uint64_t cookie;  // Read back before each transfer, since a pid can be reused.
  uintptr_t cookie_address;
};

// Where registered bytes are, and how they are reached.
struct place {
  uintptr_t address;  // In the owner's address space; 0 for a real GPU's memory that we skip.
  uint64_t relay;     // The offset of the owner's relay in the fabric; 0 if none is needed.
  bool on_gpu;
  enum gpu_path gpu_path;
};

static inline struct place advanced(struct place place, uint64_t bytes) {
  if (place.address) place.address += bytes;
  return place;
}

struct shared_mr {
  uint32_t number;  // 0 in a free slot. The local key is twice this, the remote key one more.
  uint32_t pd;
  unsigned access;
  uint64_t iova, length;
  struct place backing;
};

struct completion {
  struct ibv_wc wc;
  bool receive;
  uint64_t frees_below;  // Polling this frees the queue's slots up to here.
};

struct shared_cq {
  uint32_t id, context, capacity;
  _Atomic uint64_t head, tail;
  bool overrun;
  struct completion ring[];
};

struct cq {
  struct ibv_cq ibv;
  struct object object;
  struct shared_cq *shared;
  bool serves_probe;
};

struct shared_qp {
  uint32_t number;  // 0 in a free slot.
  struct owner owner;
  struct qp *local;
  uint32_t context, pd, removals;
  char device[32];
  struct ibv_qp_attr attr;
  uint32_t ece;
  bool out_of_order;  // Any write may be placed out of order.
  // The port's side of the address, fixed at RTR.
  bool adaptive_routing;
  uint8_t link_layer;
  uint16_t lid, pkey;
  struct gid source;
  // Offsets into the fabric.
  uint64_t recv_cq, recv_ring;
  uint32_t recv_depth;
  uint64_t recv_posted, recv_taken, recv_freed;
};

struct send {
  struct ibv_send_wr wr;
  struct ibv_sge sges[MAX_SGE];
  uint64_t length, moved;
  uint64_t not_before, stalled_since;
  unsigned rnr_naks;
  bool has_started, is_paced;
};

struct qp {
  struct ibv_qp ibv;
  struct object object;
  struct shared_qp *shared;
  struct ibv_qp_init_attr init;
  struct send *sends;
  char *inline_data;
  uint64_t posted, executed, freed;
  bool busy;
  struct qp *next_busy;
};

#define OUTER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))
#define PRINTF __attribute__((format(printf, 1, 2)))

static inline struct context *context_of(struct ibv_context *context) {
  return OUTER(context, struct context, verbs.context);
}

// The plugin's probes and control paths run in the background. Tests must tell them from a link's.
enum { PROBE_REGION_BYTES = 8192 };
static inline bool is_probe(const struct qp *qp) { return qp->init.cap.max_send_wr == 1; }

static inline void *fail_with(int error) {
  errno = error;
  return NULL;
}

// fabric.c
struct fabric {
  pthread_mutex_t lock;
  bool ready;
  uint32_t last_id, last_qp, last_mr;
  uint64_t used, free_blocks[32];
  struct shared_qp qps[MAX_QPS];
  struct shared_mr mrs[MAX_MRS];
};
extern struct fabric *fabric;
extern struct owner self;
int lock_fabric(void);
void unlock_fabric(int *guard);
// Holds the lock until the end of the enclosing block.
#define LOCKED int guard __attribute__((cleanup(unlock_fabric))) = lock_fabric()
void *shared_alloc(size_t size);
void shared_free(void *block, size_t size);
static inline void *shared_at(uint64_t offset) { return (char *)fabric + offset; }
static inline uint64_t shared_offset(void *block) { return (char *)block - (char *)fabric; }
struct shared_qp *find_qp(uint32_t number);
uint64_t now_ns(void);

// journal.c
extern char directory[512];
extern bool tracing;
void open_journal(void);
PRINTF void record(const char *format, ...);
PRINTF int violation(const char *format, ...);  // Returns EINVAL.
bool usable(struct object *object, const char *call);
void retire(struct object *object);
int injected(const char *call);
bool fabric_held(void);
int injected_on(const struct qp *qp, const char *call);
void *map_file(const char *name, size_t size);

// network.c
struct condition {
  char device[32];
  uint32_t cut, down, keyless, absent, removals;
  uint32_t lid;        // In place of the configured one, unless 0.
  uint32_t allowance;  // Bytes that it may send before it is cut; 0 for no limit.
  uint32_t holds_reads;
  _Atomic uint32_t firmware_hangs;
  uint32_t command_us;    // How long one firmware command takes.
  uint32_t paused;        // A bit for each priority.
  uint32_t last_lost_qp;  // Links' queue pairs up to this number lose their packets.
  uint32_t dead_spines;   // A bit for each of four spines, which RoCE flows take by their labels.
  uint32_t flow_rate;     // The KiB a second that each queue pair sends; 0 for no limit.
  uint32_t unused[8];
  _Atomic uint64_t firmware_free_at;
};
void open_network(void);
struct condition *condition_of(const char *device);
bool is_removed(struct ibv_context *context);  // Sets errno.
// Waits, or returns an errno, as the test has asked. The caller must not hold the lock.
int call_firmware(struct ibv_context *context, const char *call);
bool can_reach(const struct shared_qp *from, const struct shared_qp *to);
size_t spend_allowance(const struct qp *qp, size_t wanted);

// config.c
int configured_devices(struct device **devices);

// device.c
struct port *find_port(struct device *device, unsigned number);
bool gid_is_empty(const union ibv_gid *gid);

// events.c
int open_events(struct context *context);
void close_events(struct context *context);
void raise_event(uint32_t context, enum ibv_event_type type, uint32_t element);
void await_acks(struct object *object, const char *call);

// mappings.c
enum kind { UNMAPPED, READ_ONLY, HOST, MANAGED, MOCK_GPU, REAL_GPU };
enum kind classify(uintptr_t start, uintptr_t end);

// memory.c
enum key_check { KEY_OK, KEY_REVOKED, KEY_MISUSED };
enum key_check resolve_key(uint32_t key, bool remote, uint32_t pd, unsigned access,
                           uint64_t address, uint64_t length, struct place *backing);

// mlx5.c
int attach_dma_buf(struct ibv_pd *pd, int fd, uint64_t iova);  // Returns an errno.

// cq.c
int poll_cq(struct ibv_cq *cq, int count, struct ibv_wc *out);
void complete(struct shared_cq *cq, struct completion completion);
void purge_completions(struct shared_cq *cq, uint32_t qp_number);

// qp.c
void enter_error(struct shared_qp *qp);
void empty_queues(struct qp *qp);

// post.c
int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad);
int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad);

// address.c
int check_address(struct qp *qp, const struct ibv_qp_attr *attr);
bool path_is_right(const struct shared_qp *from, const struct shared_qp *to);

// wire.c
bool is_running(const struct owner *owner);
void run_send_queue(struct qp *qp);

// relay.c. Both need the lock.
uint64_t own_relay(void);
bool relay_copy(struct place place, void *bytes, size_t size, bool write);

// cuda.c
enum residence { UNKNOWN_TO_CUDA, PINNED, ON_GPU };
enum residence cuda_residence(uintptr_t address);  // Knows nothing without MOCK_VERBS_CUDA.
bool cuda_prepare(uintptr_t address);              // Too slow to call under the lock.
bool cuda_copy(uintptr_t gpu, void *bytes, size_t size, bool write);

// adapter.c
pthread_t start_thread(void *(*body)(void *), void *argument);
void adapter_retain(void);
void adapter_release(void);
void adapter_schedule(struct qp *qp);
void adapter_forget(struct qp *qp);
void adapter_step(void);
void adapter_after_fork(void);
