#include "job.h"

#include <stdio.h>
#include <sys/prctl.h>

enum { HANG_SECONDS = 180 };

braid_bootstrap_t bootstraps[RANKS];
braid_comm_t comms[RANKS];

static braid_unique_id_t id;
static void (*rank_body)(uint32_t rank);

int main(void) {
  alarm(HANG_SECONDS);
  test();
  return 0;
}

void fail(const char *file, int line, const char *what) {
  fprintf(stderr, "%s:%d: failed: %s\n", file, line, what);
  _exit(1);
}

void expect(const char *file, int line, const char *call, braid_result_t result,
            braid_result_t expected, const char *words) {
  if (result == expected && strstr(braid_last_error(), words)) return;
  fprintf(stderr, "expected %s \"%s\", got %s \"%s\"\n", braid_result_name(expected), words,
          braid_result_name(result), braid_last_error());
  fail(file, line, call);
}

pthread_t spawn(void *(*body)(void *), void *argument) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, body, argument) == 0);
  return thread;
}

void join(pthread_t thread) { CHECK(pthread_join(thread, NULL) == 0); }

static void *run_rank(void *rank) {
  rank_body((uint32_t)(uintptr_t)rank);
  return NULL;
}

void on_all_ranks(void (*body)(uint32_t rank)) {
  pthread_t threads[RANKS];
  rank_body = body;
  for (uintptr_t rank = 0; rank < RANKS; rank++) threads[rank] = spawn(run_rank, (void *)rank);
  for (int rank = 0; rank < RANKS; rank++) join(threads[rank]);
}

static pid_t fork_rank(uint32_t rank, int64_t timeout_ms, rank_body_t *body) {
  static int ends[2];
  CHECK(rank > 0 || pipe(ends) == 0);
  pid_t child = fork();
  CHECK(child >= 0);
  if (child > 0) {
    close(ends[1 - rank]);
    return child;
  }
  CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
  if (rank == 0) OK(braid_unique_id_create(&id));
  ssize_t passed = rank == 0 ? write(ends[1], &id, sizeof id) : read(ends[0], &id, sizeof id);
  CHECK(passed == (ssize_t)sizeof id);
  OK(braid_bootstrap_join(&id, rank, 2, timeout_ms, &bootstraps[rank]));
  body(bootstraps[rank], rank);
  _exit(0);
}

void fork_pair(int64_t timeout_ms, rank_body_t *body, pid_t ranks[2]) {
  for (int rank = 0; rank < 2; rank++) ranks[rank] = fork_rank(rank, timeout_ms, body);
}

void await_stop(pid_t child) {
  int status;
  CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
}

void stop_process(pid_t child) {
  CHECK(kill(child, SIGSTOP) == 0);
  await_stop(child);
}

void await_process(pid_t child) {
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

braid_result_t gather_alone(void *context, const void *data, size_t size, void *all) {
  (void)context;
  memcpy(all, data, size);
  return BRAID_OK;
}

static void start_rank(uint32_t rank) {
  OK(braid_bootstrap_join(&id, rank, RANKS, PATIENCE_MS, &bootstraps[rank]));
  OK(braid_comm_create(bootstraps[rank], 0, &comms[rank]));
}

void start_job(void) {
  OK(braid_unique_id_create(&id));
  on_all_ranks(start_rank);
}

void end_job(void) {
  for (int rank = 0; rank < RANKS; rank++) {
    OK(braid_bootstrap_destroy(bootstraps[rank]));
    OK(braid_comm_destroy(comms[rank]));
  }
}

braid_connection_t open_connection(braid_comm_t comm, uint32_t peer, uint32_t tag) {
  braid_future_t future;
  braid_connection_t connection;
  braid_transport_t transport;
  OK(braid_comm_connect(comm, peer, tag, BRAID_TRANSPORT_ANY, &future));
  OK(braid_future_wait_connection(future, PATIENCE_MS, &connection));
  OK(braid_connection_transport(connection, &transport));
  CHECK(strcmp(braid_transport_name(transport), getenv("BRAID_TRANSPORTS")) == 0);
  return connection;
}

void pair_semaphores(braid_connection_t here, braid_connection_t there, braid_semaphore_t ends[2]) {
  braid_future_t futures[2];
  OK(braid_semaphore_create(here, &futures[0]));
  OK(braid_semaphore_create(there, &futures[1]));
  OK(braid_future_wait_semaphore(futures[0], PATIENCE_MS, &ends[0]));
  OK(braid_future_wait_semaphore(futures[1], PATIENCE_MS, &ends[1]));
}

block_t filled_block(braid_comm_t comm, size_t size, braid_permissions_t permissions,
                     uint8_t value) {
  block_t block;
  void *pointer;
  OK(braid_comm_allocate(comm, size, permissions, &block.memory));
  OK(braid_memory_descriptor(block.memory, &block.descriptor));
  OK(braid_memory_pointer(block.memory, &pointer));
  CHECK(is_all(pointer, size, 0));
  block.bytes = memset(pointer, value, size);
  return block;
}

bool is_all(const uint8_t *bytes, size_t size, uint8_t value) {
  for (size_t i = 0; i < size; i++) {
    if (bytes[i] != value) return false;
  }
  return true;
}
