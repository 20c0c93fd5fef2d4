// Ranks that leave right after a bootstrap call. What they sent must arrive all the same.

#include "job.h"

enum { BARRIER, ALL_GATHER, SEND, CALLS };
enum { DESTROY, EXIT, EXIT_AT_ONCE, WAYS };
enum { ROUNDS = 4, LONG_BYTES = 100000, IDLE_US = 20000 };

static int call, way, round_number;

static void call_and_leave(braid_bootstrap_t bootstrap, uint32_t rank) {
  static uint8_t bytes[LONG_BYTES];
  uint32_t all[2];
  size_t size;
  // In odd rounds the connection exists already, and has gone idle.
  if (round_number % 2) {
    OK(braid_bootstrap_barrier(bootstrap));
    usleep(rank * IDLE_US);
  }
  if (call == BARRIER) {
    OK(braid_bootstrap_barrier(bootstrap));
  } else if (call == ALL_GATHER) {
    OK(braid_bootstrap_all_gather(bootstrap, &rank, sizeof rank, all));
    CHECK(all[0] == 0 && all[1] == 1);
  } else if (rank == 1) {
    OK(braid_bootstrap_send(bootstrap, 0, 0, memset(bytes, 7, sizeof bytes), sizeof bytes));
  } else {
    OK(braid_bootstrap_recv(bootstrap, 1, 0, bytes, sizeof bytes, &size));
    CHECK(size == sizeof bytes && is_all(bytes, size, 7));
  }
  if (way == DESTROY) OK(braid_bootstrap_destroy(bootstrap));
  if (way == EXIT) exit(0);
}

static void send_to_a_stopped_rank(braid_bootstrap_t bootstrap, uint32_t rank) {
  char word[4];
  size_t size;
  OK(braid_bootstrap_barrier(bootstrap));
  usleep(IDLE_US);
  raise(SIGSTOP);
  if (rank == 1) {
    OK(braid_bootstrap_send(bootstrap, 0, 0, "last", 4));
    return;
  }
  // By now the exit has been noticed, with no receive posted.
  usleep(10 * IDLE_US);
  OK(braid_bootstrap_recv(bootstrap, 1, 0, word, sizeof word, &size));
  CHECK(memcmp(word, "last", 4) == 0);
  FAILS(braid_bootstrap_recv(bootstrap, 1, 0, word, sizeof word, &size), REMOTE, "rank 1");
}

void test(void) {
  pid_t ranks[2];
  for (round_number = 0; round_number < ROUNDS; round_number++) {
    for (call = 0; call < CALLS; call++) {
      for (way = 0; way < WAYS; way++) {
        fork_pair(PATIENCE_MS, call_and_leave, ranks);
        for (int rank = 0; rank < 2; rank++) await_process(ranks[rank]);
      }
    }
  }

  fork_pair(PATIENCE_MS, send_to_a_stopped_rank, ranks);
  for (int rank = 0; rank < 2; rank++) await_stop(ranks[rank]);
  for (int rank = 1; rank >= 0; rank--) {
    CHECK(kill(ranks[rank], SIGCONT) == 0);
    await_process(ranks[rank]);
  }
}
