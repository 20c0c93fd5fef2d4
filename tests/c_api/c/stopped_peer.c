// A peer in another process that is stopped, goes on, and dies.

#include "job.h"

#include <sys/prctl.h>

enum { BYTES = 4096 };

static braid_comm_t join_pair(const braid_unique_id_t *id, uint32_t rank) {
  OK(braid_bootstrap_join(id, rank, 2, PATIENCE_MS, &bootstraps[rank]));
  OK(braid_comm_create(bootstraps[rank], 0, &comms[rank]));
  return comms[rank];
}

static void offer_memory(int id_pipe) {
  braid_unique_id_t id;
  CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0);
  CHECK(read(id_pipe, &id, sizeof id) == (ssize_t)sizeof id);
  braid_comm_t comm = join_pair(&id, 1);
  block_t block = filled_block(comm, BYTES, BRAID_PERMISSION_READ, 2);
  OK(braid_comm_send_memory(comm, block.memory, 0, 0));
  for (;;) pause();
}

void test(void) {
  int ends[2];
  CHECK(pipe(ends) == 0);
  pid_t peer = fork();
  CHECK(peer >= 0);
  if (peer == 0) {
    close(ends[1]);
    offer_memory(ends[0]);
  }

  braid_unique_id_t id;
  braid_future_t future;
  braid_descriptor_t remote;
  OK(braid_unique_id_create(&id));
  CHECK(write(ends[1], &id, sizeof id) == (ssize_t)sizeof id);
  braid_comm_t comm = join_pair(&id, 0);
  block_t local = filled_block(comm, BYTES, BRAID_PERMISSION_NONE, 1);
  braid_connection_t connection = open_connection(comm, 1, 0);
  OK(braid_comm_recv_memory(comm, 1, 0, &future));
  OK(braid_future_wait_descriptor(future, PATIENCE_MS, &remote));

  stop_process(peer);
  OK(braid_connection_read(connection, local.memory, 0, &remote, 0, BYTES));
  FAILS(braid_connection_flush(connection, 20), TIMEOUT, "with rank 1");
  CHECK(is_all(local.bytes, BYTES, 1));
  CHECK(kill(peer, SIGCONT) == 0);
  OK(braid_connection_flush(connection, PATIENCE_MS));
  CHECK(is_all(local.bytes, BYTES, 2));

  CHECK(kill(peer, SIGKILL) == 0 && waitpid(peer, NULL, 0) == peer);
  // Either call may be the first to know.
  braid_result_t result = braid_connection_read(connection, local.memory, 0, &remote, 0, BYTES);
  FAILS(result ? result : braid_connection_flush(connection, PATIENCE_MS), REMOTE, "rank 1");
  FAILS(braid_connection_check(connection), REMOTE, "rank 1");
}
