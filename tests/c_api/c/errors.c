// Each mistake in an operation has its own error, changes no memory, and spares the connection.

#include "job.h"

enum { BYTES = 4096, OURS = 1, THEIRS = 2 };

static braid_connection_t connection;
static block_t local, open_to_all, third;
// Each lacks one permission.
static block_t unreadable, unwritable, unaddable;

static braid_result_t write_to(block_t dst, size_t dst_offset, size_t src_offset, size_t size) {
  return braid_connection_write(connection, &dst.descriptor, dst_offset, local.memory, src_offset,
                                size);
}

static braid_result_t read_from(block_t src, size_t dst_offset, size_t src_offset, size_t size) {
  return braid_connection_read(connection, local.memory, dst_offset, &src.descriptor, src_offset,
                               size);
}

static braid_result_t add_to(block_t dst, size_t offset) {
  return braid_connection_atomic_add(connection, &dst.descriptor, offset, 1);
}

static braid_result_t scatter(const braid_piece_t *pieces, size_t count) {
  return braid_connection_read_scattered(connection, &open_to_all.descriptor, pieces, count);
}

static void out_of_bounds(void) {
  uint8_t bytes[2] = {7, 7};
  FAILS(write_to(open_to_all, 1, 0, BYTES), OUT_OF_BOUNDS, "at rank 1");
  FAILS(write_to(open_to_all, 0, 1, BYTES), OUT_OF_BOUNDS, "local memory");
  FAILS(write_to(open_to_all, SIZE_MAX, 0, 2), OUT_OF_BOUNDS, "");
  FAILS(read_from(open_to_all, 0, 1, BYTES), OUT_OF_BOUNDS, "at rank 1");
  FAILS(read_from(open_to_all, 1, 0, BYTES), OUT_OF_BOUNDS, "local memory");
  FAILS(add_to(open_to_all, BYTES), OUT_OF_BOUNDS, "");
  FAILS(braid_memory_store(local.memory, BYTES - 1, bytes, 2), OUT_OF_BOUNDS, "");
  FAILS(braid_memory_store(local.memory, 0, bytes, SIZE_MAX), OUT_OF_BOUNDS, "");
  FAILS(braid_memory_load(local.memory, BYTES - 1, bytes, 2), OUT_OF_BOUNDS, "");
  FAILS(braid_memory_load(local.memory, 0, bytes, SIZE_MAX), OUT_OF_BOUNDS, "");
  CHECK(is_all(bytes, 2, 7));
}

static void missing_permission(void) {
  FAILS(read_from(unreadable, 0, 0, 8), PERMISSION_DENIED, "read permission");
  FAILS(write_to(unwritable, 0, 0, 8), PERMISSION_DENIED, "write permission");
  FAILS(add_to(unaddable, 0), PERMISSION_DENIED, "atomic permission");
}

static void another_owner(void) {
  FAILS(write_to(local, 0, 8, 8), LOCAL_AS_REMOTE, "this rank's own");
  FAILS(add_to(local, 0), LOCAL_AS_REMOTE, "this rank's own");
  FAILS(write_to(third, 0, 0, 8), WRONG_OWNER, "rank 2's");
}

static void stale_descriptor(void) {
  uint8_t bytes[8] = {0};
  block_t gone;
  OK(braid_comm_register(comms[1], bytes, 8, BRAID_LOCATION_HOST, BRAID_PERMISSION_ALL,
                         &gone.memory));
  OK(braid_memory_descriptor(gone.memory, &gone.descriptor));
  OK(braid_memory_destroy(gone.memory));

  OK(write_to(gone, 0, 0, 8));
  // This add is skipped, since it follows a failure.
  OK(add_to(open_to_all, 0));
  FAILS(braid_connection_flush(connection, PATIENCE_MS), STALE_DESCRIPTOR, "deregistered");
  CHECK(is_all(bytes, 8, 0));

  OK(read_from(gone, 0, 0, 8));
  while (braid_connection_check(connection) == BRAID_OK) sched_yield();
  FAILS(braid_connection_check(connection), STALE_DESCRIPTOR, "deregistered");
  FAILS(braid_connection_flush(connection, PATIENCE_MS), STALE_DESCRIPTOR, "deregistered");
}

static void one_bad_piece(void) {
  braid_piece_t pieces[] = {{local.memory, 0, 0, 8}, {local.memory, 8, BYTES, 8}};
  FAILS(scatter(pieces, 2), OUT_OF_BOUNDS, "piece 1");
  pieces[1] = (braid_piece_t){{0}, 0, 0, 8};
  FAILS(scatter(pieces, 2), INVALID_HANDLE, "piece 1");
  FAILS(scatter(NULL, 1), INVALID_ARGUMENT, "`pieces`");
  FAILS(scatter(pieces, SIZE_MAX), INVALID_ARGUMENT, "length");
  FAILS(scatter((void *)((char *)pieces + 1), 1), INVALID_ARGUMENT, "align");
}

static void bad_arguments(void) {
  block_t blank = {{0}, {{0}}, NULL};
  braid_memory_t memory = {0};
  braid_future_t future = {0};
  braid_comm_t comm = {0};
  uint32_t rank;
  FAILS(write_to(blank, 0, 0, 8), INVALID_ARGUMENT, "not a memory descriptor");
  FAILS(braid_descriptor_rank(&blank.descriptor, &rank), INVALID_ARGUMENT, "not a memory");
  FAILS(braid_connection_atomic_add(connection, NULL, 0, 1), INVALID_ARGUMENT, "`dst`");
  FAILS(add_to(open_to_all, 4), INVALID_ARGUMENT, "aligned");
  FAILS(braid_connection_flush(connection, -1), INVALID_ARGUMENT, "BRAID_FOREVER");
  FAILS(braid_memory_store(local.memory, 0, NULL, 1), INVALID_ARGUMENT, "`data`");
  FAILS(braid_memory_load(local.memory, 0, NULL, 1), INVALID_ARGUMENT, "`buffer`");
  FAILS(braid_comm_send_memory(comms[0], third.memory, 1, 0), INVALID_ARGUMENT, "another comm");

  FAILS(braid_comm_allocate(comms[0], 8, 8, &memory), INVALID_ARGUMENT, "unknown bits");
  FAILS(braid_comm_allocate(comms[0], SIZE_MAX, 0, &memory), SYSTEM, "cannot allocate");
  FAILS(braid_comm_register(comms[0], &rank, 4, 2, 0, &memory), INVALID_ARGUMENT, "no location");
  FAILS(braid_comm_register(comms[0], NULL, 4, 0, 0, &memory), INVALID_ARGUMENT, "not memory");
  FAILS(braid_comm_connect(comms[0], 1, 0, 99, &future), INVALID_ARGUMENT, "no transport");
  FAILS(braid_comm_connect(comms[0], RANKS, 0, 0, &future), INVALID_ARGUMENT, "no rank 3");
  FAILS(braid_comm_recv_memory(comms[0], RANKS, 0, &future), INVALID_ARGUMENT, "no rank 3");
  FAILS(braid_comm_create(bootstraps[0], UINT32_MAX, &comm), INVALID_ARGUMENT, "device");
  CHECK(memory.id == 0 && future.id == 0 && comm.id == 0);
}

static void changes_nothing(void (*mistakes)(void)) {
  block_t theirs[] = {open_to_all, third, unreadable, unwritable, unaddable};
  mistakes();
  OK(braid_connection_flush(connection, PATIENCE_MS));
  CHECK(is_all(local.bytes, BYTES, OURS));
  for (size_t i = 0; i < sizeof theirs / sizeof *theirs; i++) {
    CHECK(is_all(theirs[i].bytes, BYTES, THEIRS));
  }
}

static block_t lacking(braid_permissions_t permission) {
  return filled_block(comms[1], BYTES, BRAID_PERMISSION_ALL & ~permission, THEIRS);
}

void test(void) {
  start_job();
  connection = open_connection(comms[0], 1, 0);
  local = filled_block(comms[0], BYTES, BRAID_PERMISSION_ALL, OURS);
  third = filled_block(comms[2], BYTES, BRAID_PERMISSION_ALL, THEIRS);
  open_to_all = lacking(BRAID_PERMISSION_NONE);
  unreadable = lacking(BRAID_PERMISSION_READ);
  unwritable = lacking(BRAID_PERMISSION_WRITE);
  unaddable = lacking(BRAID_PERMISSION_ATOMIC);

  changes_nothing(out_of_bounds);
  changes_nothing(missing_permission);
  changes_nothing(another_owner);
  changes_nothing(stale_descriptor);
  changes_nothing(one_bad_piece);
  changes_nothing(bad_arguments);

  OK(write_to(open_to_all, 0, 0, BYTES));
  OK(braid_connection_flush(connection, PATIENCE_MS));
  CHECK(is_all(open_to_all.bytes, BYTES, OURS));
}
