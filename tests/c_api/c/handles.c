// Every call, with every kind of bad handle and with NULL for its output; races; forks.

#include "job.h"

#include <sys/mman.h>

enum { ROUNDS = 20, MAPPED_BYTES = 4 << 20 };

typedef struct {
  braid_bootstrap_t bootstrap;
  braid_comm_t comm;
  braid_memory_t memory;
  braid_connection_t connection;
  braid_semaphore_t semaphore;
  braid_future_t future;
} handles_t;

static handles_t live;
static block_t remote;
static int loads;

static handles_t make_handles(void) {
  braid_semaphore_t ends[2];
  handles_t made;
  start_job();
  made.bootstrap = bootstraps[0];
  made.comm = comms[0];
  made.memory = filled_block(comms[0], 8, BRAID_PERMISSION_NONE, 1).memory;
  made.connection = open_connection(comms[0], 1, 0);
  pair_semaphores(made.connection, open_connection(comms[1], 0, 0), ends);
  made.semaphore = ends[0];
  OK(braid_comm_recv_memory(comms[0], 1, 0, &made.future));
  return made;
}

static handles_t destroyed_handles(void) {
  handles_t it = make_handles();
  OK(braid_bootstrap_destroy(it.bootstrap));
  OK(braid_comm_destroy(it.comm));
  OK(braid_memory_destroy(it.memory));
  OK(braid_connection_destroy(it.connection));
  OK(braid_semaphore_destroy(it.semaphore));
  OK(braid_future_destroy(it.future));
  return it;
}

static handles_t all_with_id(uint64_t id) {
  return (handles_t){{id}, {id}, {id}, {id}, {id}, {id}};
}

// `out` is NULL, or has room for any output.
static void calls_with_outputs_fail(handles_t it, void *out, braid_result_t code,
                                    const char *words) {
#define TRY(call) expect(__FILE__, __LINE__, #call, call, code, words)
  const size_t sizes[RANKS] = {1, 1, 1};
  uint8_t byte = 0;
  TRY(braid_bootstrap_rank(it.bootstrap, out));
  TRY(braid_bootstrap_size(it.bootstrap, out));
  TRY(braid_bootstrap_recv(it.bootstrap, 1, 0, &byte, 1, out));
  TRY(braid_bootstrap_all_gather(it.bootstrap, &byte, 1, out));
  TRY(braid_bootstrap_all_gather_varying(it.bootstrap, &byte, sizes, out));
  TRY(braid_comm_create(it.bootstrap, 0, out));
  TRY(braid_comm_rank(it.comm, out));
  TRY(braid_comm_size(it.comm, out));
  TRY(braid_comm_allocate(it.comm, 1, 0, out));
  TRY(braid_comm_register(it.comm, &byte, 1, BRAID_LOCATION_HOST, 0, out));
  TRY(braid_comm_recv_memory(it.comm, 1, 0, out));
  TRY(braid_comm_connect(it.comm, 1, 0, BRAID_TRANSPORT_ANY, out));
  TRY(braid_memory_pointer(it.memory, out));
  TRY(braid_memory_size(it.memory, out));
  TRY(braid_memory_location(it.memory, out));
  TRY(braid_memory_load(it.memory, 0, out, 1));
  TRY(braid_memory_descriptor(it.memory, out));
  TRY(braid_connection_remote_rank(it.connection, out));
  TRY(braid_connection_tag(it.connection, out));
  TRY(braid_connection_transport(it.connection, out));
  TRY(braid_semaphore_create(it.connection, out));
  TRY(braid_semaphore_connection(it.semaphore, out));
  TRY(braid_semaphore_try_wait(it.semaphore, out));
  TRY(braid_future_wait_connection(it.future, 0, out));
  TRY(braid_future_wait_descriptor(it.future, 0, out));
  TRY(braid_future_wait_semaphore(it.future, 0, out));
}

static void all_calls_refuse(handles_t bad, const char *words) {
  const braid_result_t code = BRAID_ERROR_INVALID_HANDLE;
  const braid_descriptor_t *there = &remote.descriptor;
  const uint32_t rank = 0;
  uint64_t out[4];
  memset(out, 7, sizeof out);
  calls_with_outputs_fail(bad, out, code, words);
  CHECK(is_all((uint8_t *)out, sizeof out, 7));

  TRY(braid_bootstrap_send(bad.bootstrap, 1, 0, "", 1));
  TRY(braid_bootstrap_barrier(bad.bootstrap));
  TRY(braid_bootstrap_barrier_among(bad.bootstrap, &rank, 1));
  TRY(braid_comm_send_memory(bad.comm, live.memory, 1, 0));
  TRY(braid_comm_send_memory(live.comm, bad.memory, 1, 0));
  TRY(braid_memory_store(bad.memory, 0, "", 1));
  TRY(braid_connection_write(bad.connection, there, 0, live.memory, 0, 8));
  TRY(braid_connection_write(live.connection, there, 0, bad.memory, 0, 8));
  TRY(braid_connection_read(bad.connection, live.memory, 0, there, 0, 8));
  TRY(braid_connection_read(live.connection, bad.memory, 0, there, 0, 8));
  TRY(braid_connection_read_scattered(bad.connection, there, NULL, 0));
  TRY(braid_connection_atomic_add(bad.connection, there, 0, 1));
  TRY(braid_connection_flush(bad.connection, 0));
  TRY(braid_connection_check(bad.connection));
  TRY(braid_semaphore_signal(bad.semaphore));
  TRY(braid_semaphore_wait(bad.semaphore, 0));

  TRY(braid_bootstrap_destroy(bad.bootstrap));
  TRY(braid_comm_destroy(bad.comm));
  TRY(braid_memory_destroy(bad.memory));
  TRY(braid_connection_destroy(bad.connection));
  TRY(braid_semaphore_destroy(bad.semaphore));
  TRY(braid_future_destroy(bad.future));
}

static void a_future_has_one_kind_of_result(void) {
  braid_connection_t connection;
  braid_descriptor_t descriptor;
  FAILS(braid_future_wait_connection(live.future, 0, &connection), INVALID_HANDLE, "yields");
  OK(braid_comm_send_memory(comms[1], remote.memory, 0, 0));
  OK(braid_future_wait_descriptor(live.future, PATIENCE_MS, &descriptor));
}

static void *load_until_destroyed(void *memory) {
  static uint8_t copy[MAPPED_BYTES];
  braid_result_t result;
  do {
    result = braid_memory_load(*(braid_memory_t *)memory, 0, copy, MAPPED_BYTES);
    __atomic_add_fetch(&loads, 1, __ATOMIC_SEQ_CST);
  } while (result == BRAID_OK);
  FAILS(result, INVALID_HANDLE, "destroyed");
  return NULL;
}

// The other thread crashes if it is still copying when the memory is unmapped.
static void memory_may_be_freed_once_it_is_destroyed(void) {
  void *pages = mmap(NULL, MAPPED_BYTES, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  braid_memory_t memory;
  CHECK(pages != MAP_FAILED);
  OK(braid_comm_register(live.comm, pages, MAPPED_BYTES, BRAID_LOCATION_HOST, 0, &memory));
  loads = 0;
  pthread_t loader = spawn(load_until_destroyed, &memory);
  while (__atomic_load_n(&loads, __ATOMIC_SEQ_CST) == 0) usleep(100);
  OK(braid_memory_destroy(memory));
  CHECK(munmap(pages, MAPPED_BYTES) == 0);
  join(loader);
}

// Keeps the table's lock busy, so that a fork may catch it held.
static void *churn_until_destroyed(void *semaphore) {
  braid_connection_t connection;
  while (braid_semaphore_connection(*(braid_semaphore_t *)semaphore, &connection) == BRAID_OK) {
    OK(braid_connection_destroy(connection));
  }
  return NULL;
}

static void a_forked_child_has_only_its_own_handles(void) {
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    braid_bootstrap_callbacks_t callbacks = {sizeof callbacks, .all_gather = gather_alone};
    braid_bootstrap_t own;
    alarm(PATIENCE_MS / 1000);
    OK(braid_bootstrap_create(&callbacks, 0, 1, &own));
    OK(braid_bootstrap_barrier(own));
    all_calls_refuse(live, "forked child");
    _exit(0);
  }
  await_process(child);
}

void test(void) {
  handles_t destroyed = destroyed_handles();
  live = make_handles();
  remote = filled_block(comms[1], 8, BRAID_PERMISSION_ALL, 2);
  handles_t mixed_up = {{live.comm.id},      {live.memory.id}, {live.connection.id},
                        {live.semaphore.id}, {live.future.id}, {live.bootstrap.id}};

  all_calls_refuse(all_with_id(0), "is null");
  all_calls_refuse(destroyed, "destroyed");
  all_calls_refuse(mixed_up, "was given as");
  all_calls_refuse(all_with_id(live.comm.id + 1), "not made");
  all_calls_refuse(all_with_id(UINT64_MAX), "not made");
  calls_with_outputs_fail(live, NULL, BRAID_ERROR_INVALID_ARGUMENT, "must not be NULL");
  OK(braid_connection_flush(live.connection, PATIENCE_MS));
  CHECK(is_all(remote.bytes, 8, 2));
  a_future_has_one_kind_of_result();

  for (int i = 0; i < ROUNDS; i++) memory_may_be_freed_once_it_is_destroyed();

  pthread_t churner = spawn(churn_until_destroyed, &live.semaphore);
  for (int i = 0; i < ROUNDS; i++) a_forked_child_has_only_its_own_handles();
  OK(braid_semaphore_destroy(live.semaphore));
  join(churner);
}
