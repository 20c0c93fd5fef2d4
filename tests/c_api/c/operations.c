// Memory, descriptors, connections, futures and semaphores, rightly used. Rank 1 acts on rank 2.

#include "job.h"

enum { BYTES = 1 << 16, TAG = 5 };

static braid_connection_t connection;
static block_t local, remote;
static braid_future_t contested;

static void fill_with_a_pattern(block_t block) {
  for (size_t i = 0; i < BYTES; i++) block.bytes[i] = (uint8_t)(i % 251 + 1);
}

static void handles_tell_what_they_are(void) {
  uint32_t rank, size, tag;
  OK(braid_comm_rank(comms[1], &rank));
  OK(braid_comm_size(comms[1], &size));
  CHECK(rank == 1 && size == RANKS);
  OK(braid_connection_remote_rank(connection, &rank));
  OK(braid_connection_tag(connection, &tag));
  CHECK(rank == 2 && tag == TAG);
}

static void own_memory_is_registered_and_described(braid_permissions_t permissions) {
  char buffer[16] = "", copy[4] = "";
  braid_memory_t memory;
  braid_location_t location = -1;
  void *pointer;
  size_t size;
  OK(braid_comm_register(comms[2], buffer, sizeof buffer, BRAID_LOCATION_HOST, permissions,
                         &memory));
  OK(braid_memory_pointer(memory, &pointer));
  OK(braid_memory_size(memory, &size));
  OK(braid_memory_location(memory, &location));
  CHECK(pointer == buffer && size == sizeof buffer && location == BRAID_LOCATION_HOST);
  OK(braid_memory_store(memory, 4, "braid", 5));
  OK(braid_memory_load(memory, 5, copy, 3));
  CHECK(strcmp(buffer + 4, "braid") == 0 && strcmp(copy, "rai") == 0);

  braid_future_t future;
  braid_descriptor_t sent, received;
  OK(braid_comm_recv_memory(comms[1], 2, TAG, &future));
  FAILS(braid_future_wait_descriptor(future, 0, &received), TIMEOUT, "memory from rank 2");
  FAILS(braid_future_wait_descriptor(future, 1, &received), TIMEOUT, "memory from rank 2");
  OK(braid_comm_send_memory(comms[2], memory, 1, TAG));
  OK(braid_future_wait_descriptor(future, BRAID_FOREVER, &received));
  FAILS(braid_future_destroy(future), INVALID_HANDLE, "destroyed");
  OK(braid_memory_descriptor(memory, &sent));
  CHECK(memcmp(&sent, &received, sizeof sent) == 0);

  uint32_t rank;
  braid_permissions_t granted;
  size = 0, location = -1;
  OK(braid_descriptor_rank(&received, &rank));
  OK(braid_descriptor_size(&received, &size));
  OK(braid_descriptor_permissions(&received, &granted));
  OK(braid_descriptor_location(&received, &location));
  CHECK(rank == 2 && size == sizeof buffer && granted == permissions);
  CHECK(location == BRAID_LOCATION_HOST);
  OK(braid_memory_destroy(memory));
}

static void a_destroyed_future_takes_no_descriptor(void) {
  braid_future_t future;
  braid_descriptor_t received;
  OK(braid_comm_recv_memory(comms[1], 2, TAG, &future));
  OK(braid_future_destroy(future));
  OK(braid_comm_send_memory(comms[2], remote.memory, 1, TAG));
  OK(braid_comm_recv_memory(comms[1], 2, TAG, &future));
  OK(braid_future_wait_descriptor(future, PATIENCE_MS, &received));
  CHECK(memcmp(&received, &remote.descriptor, sizeof received) == 0);
}

// No descriptor is sent until the wait of one of the two threads has been refused.
static void *contest(void *unused) {
  braid_descriptor_t received;
  braid_result_t result = braid_future_wait_descriptor(contested, PATIENCE_MS, &received);
  if (result != BRAID_OK) {
    FAILS(result, INVALID_USAGE, "another thread");
    OK(braid_comm_send_memory(comms[2], remote.memory, 1, TAG));
  }
  return unused;
}

static void one_thread_waits_for_a_future(void) {
  OK(braid_comm_recv_memory(comms[1], 2, TAG, &contested));
  pthread_t other = spawn(contest, NULL);
  contest(NULL);
  join(other);
}

static void a_write_and_a_read_move_just_their_bytes(void) {
  fill_with_a_pattern(local);
  OK(braid_connection_write(connection, &remote.descriptor, 100, local.memory, 7, 50000));
  OK(braid_connection_flush(connection, PATIENCE_MS));
  CHECK(is_all(remote.bytes, 100, 0) && memcmp(remote.bytes + 100, local.bytes + 7, 50000) == 0);
  CHECK(is_all(remote.bytes + 50100, BYTES - 50100, 0));

  memset(local.bytes, 0, BYTES);
  OK(braid_connection_read(connection, local.memory, 3, &remote.descriptor, 200, 40000));
  OK(braid_connection_flush(connection, PATIENCE_MS));
  CHECK(is_all(local.bytes, 3, 0) && memcmp(local.bytes + 3, remote.bytes + 200, 40000) == 0);
  CHECK(is_all(local.bytes + 40003, BYTES - 40003, 0));
}

static void a_scattered_read_fills_several_memories(void) {
  block_t other = filled_block(comms[1], 64, BRAID_PERMISSION_NONE, 0);
  braid_piece_t pieces[] = {{local.memory, 9, 1000, 3000}, {other.memory, 4, 17, 60}};
  fill_with_a_pattern(remote);
  OK(braid_connection_read_scattered(connection, &remote.descriptor, pieces, 2));
  OK(braid_connection_read_scattered(connection, &remote.descriptor, NULL, 0));
  OK(braid_connection_flush(connection, PATIENCE_MS));
  CHECK(memcmp(local.bytes + 9, remote.bytes + 1000, 3000) == 0);
  CHECK(is_all(other.bytes, 4, 0) && memcmp(other.bytes + 4, remote.bytes + 17, 60) == 0);
  OK(braid_memory_destroy(other.memory));
}

static void adds_wrap(void) {
  uint64_t word = 40;
  OK(braid_memory_store(remote.memory, 16, &word, sizeof word));
  OK(braid_connection_atomic_add(connection, &remote.descriptor, 16, 3));
  OK(braid_connection_atomic_add(connection, &remote.descriptor, 16, UINT64_MAX));
  OK(braid_connection_flush(connection, BRAID_FOREVER));
  OK(braid_connection_check(connection));
  OK(braid_memory_load(remote.memory, 16, &word, sizeof word));
  CHECK(word == 42);
}

static void a_semaphore_counts_and_follows_writes(void) {
  braid_semaphore_t ends[2];
  braid_connection_t back = open_connection(comms[2], 1, TAG), same;
  bool taken = true;
  pair_semaphores(connection, back, ends);
  OK(braid_connection_destroy(back));
  OK(braid_semaphore_try_wait(ends[1], &taken));
  CHECK(!taken);

  memset(local.bytes, 9, BYTES);
  OK(braid_semaphore_connection(ends[0], &same));
  OK(braid_connection_write(same, &remote.descriptor, 0, local.memory, 0, BYTES));
  OK(braid_connection_destroy(same));
  OK(braid_semaphore_signal(ends[0]));
  OK(braid_semaphore_signal(ends[0]));
  OK(braid_semaphore_wait(ends[1], PATIENCE_MS));
  CHECK(is_all(remote.bytes, BYTES, 9));
  OK(braid_connection_flush(connection, PATIENCE_MS));
  FAILS(braid_semaphore_try_wait(ends[1], NULL), INVALID_ARGUMENT, "`taken`");
  OK(braid_semaphore_try_wait(ends[1], &taken));
  CHECK(taken);
  FAILS(braid_semaphore_wait(ends[1], 1), TIMEOUT, "a signal from rank 1");

  OK(braid_semaphore_destroy(ends[1]));
  OK(braid_semaphore_signal(ends[0]));
  FAILS(braid_connection_flush(connection, PATIENCE_MS), STALE_DESCRIPTOR, "");
  OK(braid_semaphore_destroy(ends[0]));
}

void test(void) {
  start_job();
  connection = open_connection(comms[1], 2, TAG);
  local = filled_block(comms[1], BYTES, BRAID_PERMISSION_NONE, 0);
  remote = filled_block(comms[2], BYTES, BRAID_PERMISSION_ALL, 0);

  handles_tell_what_they_are();
  for (braid_permissions_t flags = 0; flags <= BRAID_PERMISSION_ALL; flags++) {
    own_memory_is_registered_and_described(flags);
  }
  a_destroyed_future_takes_no_descriptor();
  one_thread_waits_for_a_future();
  a_semaphore_counts_and_follows_writes();
  memset(remote.bytes, 0, BYTES);

  // What was made from a communicator keeps it open.
  OK(braid_comm_destroy(comms[2]));
  a_write_and_a_read_move_just_their_bytes();
  a_scattered_read_fills_several_memories();
  adds_wrap();
}
