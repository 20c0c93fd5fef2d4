// Calls that wait for a stopped peer with no timeout. Destroying their handle releases each.

#include "job.h"

enum { MAX_UNFINISHED = 65536, SETTLE_US = 50000 };

static braid_bootstrap_t bootstrap;
static braid_connection_t connection;
static braid_semaphore_t semaphore;
static braid_future_t future;
static braid_descriptor_t remote;
static block_t local;

static braid_result_t (*blocking_call)(void);
static bool has_returned;

static braid_result_t write_word(void) {
  return braid_connection_write(connection, &remote, 0, local.memory, 0, 8);
}

static braid_result_t read_word(void) {
  return braid_connection_read(connection, local.memory, 0, &remote, 0, 8);
}

static braid_result_t read_piece(void) {
  braid_piece_t piece = {local.memory, 0, 0, 8};
  return braid_connection_read_scattered(connection, &remote, &piece, 1);
}

static braid_result_t add(void) { return braid_connection_atomic_add(connection, &remote, 0, 1); }

static braid_result_t flush(void) { return braid_connection_flush(connection, BRAID_FOREVER); }

static braid_result_t give_signal(void) { return braid_semaphore_signal(semaphore); }

static braid_result_t take_signal(void) { return braid_semaphore_wait(semaphore, BRAID_FOREVER); }

static braid_result_t await_descriptor(void) {
  braid_descriptor_t descriptor;
  return braid_future_wait_descriptor(future, BRAID_FOREVER, &descriptor);
}

static braid_result_t barrier(void) { return braid_bootstrap_barrier(bootstrap); }

static void *make_call(void *unused) {
  FAILS(blocking_call(), INVALID_HANDLE, "destroyed");
  __atomic_store_n(&has_returned, true, __ATOMIC_SEQ_CST);
  return unused;
}

static void *signal_until_abandoned(void *unused) {
  FAILS(give_signal(), INVALID_USAGE, "abandoned");
  return unused;
}

static pthread_t block_in(braid_result_t (*call)(void)) {
  blocking_call = call, has_returned = false;
  pthread_t thread = spawn(make_call, NULL);
  usleep(SETTLE_US);
  CHECK(!__atomic_load_n(&has_returned, __ATOMIC_SEQ_CST));
  return thread;
}

#define RELEASED_BY(call, destroy) \
  do {                             \
    pthread_t it = block_in(call); \
    OK(destroy);                   \
    join(it);                      \
  } while (0)

static void release_each_call(braid_bootstrap_t joined, uint32_t rank) {
  braid_comm_t comm;
  braid_semaphore_t semaphores[3];
  bootstrap = joined;
  OK(braid_comm_create(bootstrap, 0, &comm));
  local = filled_block(comm, 8, BRAID_PERMISSION_ALL, 0);
  OK(braid_comm_send_memory(comm, local.memory, 1 - rank, 0));
  OK(braid_comm_recv_memory(comm, 1 - rank, 0, &future));
  OK(braid_future_wait_descriptor(future, PATIENCE_MS, &remote));
  connection = open_connection(comm, 1 - rank, 0);
  for (int i = 0; i < 3; i++) {
    OK(braid_semaphore_create(connection, &future));
    OK(braid_future_wait_semaphore(future, PATIENCE_MS, &semaphores[i]));
  }
  OK(braid_connection_flush(connection, PATIENCE_MS));
  OK(braid_bootstrap_barrier(bootstrap));
  raise(SIGSTOP);

  for (int i = 0; i < MAX_UNFINISHED; i++) OK(write_word());
  braid_result_t (*on_connection[])(void) = {write_word, read_word, read_piece, add, flush};
  for (size_t i = 0; i < sizeof on_connection / sizeof *on_connection; i++) {
    RELEASED_BY(on_connection[i], braid_connection_destroy(connection));
    connection = open_connection(comm, 1, 0);
  }
  RELEASED_BY(write_word, braid_memory_destroy(local.memory));
  semaphore = semaphores[0];
  RELEASED_BY(give_signal, braid_semaphore_destroy(semaphore));
  semaphore = semaphores[1];
  RELEASED_BY(take_signal, braid_semaphore_destroy(semaphore));
  OK(braid_comm_recv_memory(comm, 1, 0, &future));
  RELEASED_BY(await_descriptor, braid_future_destroy(future));
  RELEASED_BY(barrier, braid_bootstrap_destroy(bootstrap));
  FAILS(braid_connection_flush(connection, 0), TIMEOUT, "65536 operations");

  semaphore = semaphores[2];
  pthread_t signaller = spawn(signal_until_abandoned, NULL);
  usleep(SETTLE_US);
  OK(braid_connection_abandon(connection));
  join(signaller);
}

void test(void) {
  pid_t ranks[2];
  fork_pair(BRAID_FOREVER, release_each_call, ranks);
  for (int rank = 0; rank < 2; rank++) await_stop(ranks[rank]);
  CHECK(kill(ranks[0], SIGCONT) == 0);
  await_process(ranks[0]);
  CHECK(kill(ranks[1], SIGKILL) == 0 && waitpid(ranks[1], NULL, 0) == ranks[1]);
}
