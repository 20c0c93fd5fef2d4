// A timeout does not run while its own process is stopped.

#include "job.h"

enum { TIMEOUT_MS = 2000, SETTLE_US = 100000 };

static void meet_twice(braid_bootstrap_t bootstrap, uint32_t rank) {
  OK(braid_bootstrap_barrier(bootstrap));
  if (rank == 1) raise(SIGSTOP);
  OK(braid_bootstrap_barrier(bootstrap));
}

void test(void) {
  pid_t ranks[2];
  fork_pair(TIMEOUT_MS, meet_twice, ranks);
  pid_t waiting = ranks[0], late = ranks[1];
  await_stop(late);
  usleep(SETTLE_US);
  stop_process(waiting);
  sleep(TIMEOUT_MS / 1000);
  CHECK(kill(waiting, SIGCONT) == 0);
  usleep(SETTLE_US);
  CHECK(kill(late, SIGCONT) == 0);
  await_process(waiting);
  await_process(late);
}
