// Four processes form a ring, and each writes a block into the memory of the next. A semaphore
// tells the next that it has landed. Every rank checks what it got, and prints the transport.
//
// docs/library.md says how to build it.

#define _POSIX_C_SOURCE 200809L

#include <braid.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { RANKS = 4, WORDS = 1 << 17, TAG = 0, TIMEOUT_MS = 60000 };
static const size_t BLOCK_BYTES = WORDS * sizeof(uint64_t);

#define CHECK(call) check(call, #call)

static void check(braid_result_t result, const char *call) {
  if (result == BRAID_OK) return;
  fprintf(stderr, "%s: %s: %s\n", call, braid_result_name(result), braid_last_error());
  exit(1);
}

static void die(const char *what) {
  perror(what);
  exit(1);
}

static uint64_t word_of(uint32_t rank, size_t index) { return (uint64_t)(rank + 1) << 32 | index; }

static void run_rank(const braid_unique_id_t *id, uint32_t rank) {
  uint32_t next = (rank + 1) % RANKS, previous = (rank + RANKS - 1) % RANKS;
  braid_bootstrap_t bootstrap;
  braid_comm_t comm;
  CHECK(braid_bootstrap_join(id, rank, RANKS, TIMEOUT_MS, &bootstrap));
  CHECK(braid_comm_create(bootstrap, 0, &comm));

  // The first block is ours, and the second is for the previous rank to write.
  uint64_t *words = calloc(2, BLOCK_BYTES);
  if (!words) die("calloc");
  for (size_t i = 0; i < WORDS; i++) words[i] = word_of(rank, i);
  braid_memory_t memory;
  CHECK(braid_comm_register(comm, words, 2 * BLOCK_BYTES, BRAID_LOCATION_HOST,
                            BRAID_PERMISSION_WRITE, &memory));
  CHECK(braid_comm_send_memory(comm, memory, previous, TAG));

  // Ask for everything first and wait after, so that no rank holds up another.
  braid_future_t futures[3];
  braid_connection_t to_next, to_previous;
  braid_descriptor_t remote;
  CHECK(braid_comm_connect(comm, next, TAG, BRAID_TRANSPORT_ANY, &futures[0]));
  CHECK(braid_comm_connect(comm, previous, TAG, BRAID_TRANSPORT_ANY, &futures[1]));
  CHECK(braid_comm_recv_memory(comm, next, TAG, &futures[2]));
  CHECK(braid_future_wait_connection(futures[0], TIMEOUT_MS, &to_next));
  CHECK(braid_future_wait_connection(futures[1], TIMEOUT_MS, &to_previous));
  CHECK(braid_future_wait_descriptor(futures[2], TIMEOUT_MS, &remote));

  braid_semaphore_t written, landed;
  CHECK(braid_semaphore_create(to_next, &futures[0]));
  CHECK(braid_semaphore_create(to_previous, &futures[1]));
  CHECK(braid_future_wait_semaphore(futures[0], TIMEOUT_MS, &written));
  CHECK(braid_future_wait_semaphore(futures[1], TIMEOUT_MS, &landed));

  CHECK(braid_connection_write(to_next, &remote, BLOCK_BYTES, memory, 0, BLOCK_BYTES));
  CHECK(braid_semaphore_signal(written));
  CHECK(braid_semaphore_wait(landed, TIMEOUT_MS));
  for (size_t i = 0; i < WORDS; i++) {
    if (words[WORDS + i] != word_of(previous, i)) {
      fprintf(stderr, "rank %u: word %zu is wrong\n", rank, i);
      exit(1);
    }
  }

  braid_transport_t transport;
  CHECK(braid_connection_flush(to_next, TIMEOUT_MS));
  CHECK(braid_connection_transport(to_next, &transport));
  printf("rank %u wrote %zu bytes to rank %u over %s\n", rank, BLOCK_BYTES, next,
         braid_transport_name(transport));

  // Nobody leaves while another is still flushing.
  CHECK(braid_bootstrap_barrier(bootstrap));
  CHECK(braid_semaphore_destroy(written));
  CHECK(braid_semaphore_destroy(landed));
  CHECK(braid_connection_destroy(to_next));
  CHECK(braid_connection_destroy(to_previous));
  CHECK(braid_memory_destroy(memory));
  CHECK(braid_comm_destroy(comm));
  CHECK(braid_bootstrap_destroy(bootstrap));
  free(words);
}

int main(void) {
  if (setenv("NCCL_SOCKET_IFNAME", "lo", 0) != 0) die("setenv");

  // Rank 0 makes the id. A real job would broadcast it with MPI; here a pipe carries it.
  braid_unique_id_t id;
  int ends[2];
  if (pipe(ends) != 0) die("pipe");
  for (uint32_t rank = 1; rank < RANKS; rank++) {
    pid_t child = fork();
    if (child < 0) die("fork");
    if (child > 0) continue;
    close(ends[1]);
    // If rank 0 has failed, it has said why.
    if (read(ends[0], &id, sizeof id) != (ssize_t)sizeof id) return 1;
    run_rank(&id, rank);
    return 0;
  }
  CHECK(braid_unique_id_create(&id));
  for (uint32_t rank = 1; rank < RANKS; rank++) {
    if (write(ends[1], &id, sizeof id) != (ssize_t)sizeof id) die("write");
  }
  run_rank(&id, 0);

  for (uint32_t rank = 1; rank < RANKS; rank++) {
    int status;
    if (wait(&status) < 0) die("wait");
    if (status != 0) return 1;
  }
  puts("all data is correct");
  return 0;
}
