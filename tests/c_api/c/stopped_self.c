// A timeout does not run while its own process is stopped.

#include "job.h"

#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

enum { TIMEOUT_MS = 2000, SETTLE_US = 100000 };

static void meet_twice(braid_bootstrap_t bootstrap, uint32_t rank) {
  OK(braid_bootstrap_barrier(bootstrap));
  if (rank == 1) raise(SIGSTOP);
  OK(braid_bootstrap_barrier(bootstrap));
}

void test(void) {
  int status;
  pid_t waiting = fork_rank(0, TIMEOUT_MS, meet_twice), late = fork_rank(1, TIMEOUT_MS, meet_twice);
  CHECK(waitpid(late, &status, WUNTRACED) == late && WIFSTOPPED(status));
  usleep(SETTLE_US);
  stop_process(waiting);
  sleep(TIMEOUT_MS / 1000);
  CHECK(kill(waiting, SIGCONT) == 0);
  usleep(SETTLE_US);
  CHECK(kill(late, SIGCONT) == 0);
  await_process(waiting);
  await_process(late);
}
