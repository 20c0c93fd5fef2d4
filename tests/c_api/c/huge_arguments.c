// Sizes, counts and timeouts at the ends of their ranges are errors or work, and never abort.

#include "job.h"

// No address space has room for it, so its allocation fails under any overcommit setting.
#define HUGE ((size_t)1 << 58)

static braid_result_t refuse_gather(void *context, const void *data, size_t size, void *all) {
  (void)context, (void)data, (void)size, (void)all;
  return BRAID_ERROR_REMOTE;
}

static void to_bootstraps(void) {
  static uint32_t words[RANKS];
  const size_t terabyte = (size_t)1 << 40, sizes[RANKS] = {terabyte, 1, 1};
  braid_bootstrap_t own = bootstraps[0];
  FAILS(braid_bootstrap_all_gather(own, words, terabyte, words), INVALID_ARGUMENT, "64 MiB");
  FAILS(braid_bootstrap_all_gather_varying(own, words, sizes, words), INVALID_ARGUMENT, "64 MiB");
  FAILS(braid_bootstrap_send(own, 1, 0, words, terabyte), INVALID_ARGUMENT, "64 MiB");
  FAILS(braid_bootstrap_barrier_among(own, words, HUGE), SYSTEM, "cannot allocate");

  braid_bootstrap_callbacks_t callbacks = {sizeof callbacks, .all_gather = refuse_gather};
  FAILS(braid_bootstrap_create(&callbacks, 0, UINT32_MAX, &own), INVALID_ARGUMENT, "may have");
  callbacks.all_gather = gather_alone;
  OK(braid_bootstrap_create(&callbacks, 0, 1, &own));
  FAILS(braid_bootstrap_all_gather(own, words, HUGE, words), SYSTEM, "cannot allocate");
  OK(braid_bootstrap_destroy(own));
}

static void to_connections(void) {
  const size_t extremes[] = {HUGE, SIZE_MAX / 2, SIZE_MAX - 7, SIZE_MAX};
  block_t here = filled_block(comms[0], 8, BRAID_PERMISSION_NONE, 1);
  block_t block = filled_block(comms[1], 8, BRAID_PERMISSION_ALL, 2);
  const braid_descriptor_t *there = &block.descriptor;
  braid_connection_t it = open_connection(comms[0], 1, 0);
  braid_memory_t memory;
  braid_queue_t queue;
  braid_queue_tables_t tables = {0};
  for (size_t i = 0; i < sizeof extremes / sizeof *extremes; i++) {
    size_t n = extremes[i];
    FAILS(braid_comm_allocate(comms[0], n, 0, &memory), SYSTEM, "allocate");
    FAILS(braid_memory_store(here.memory, n, here.bytes, n), OUT_OF_BOUNDS, "outside");
    FAILS(braid_connection_write(it, there, n, here.memory, 0, 8), OUT_OF_BOUNDS, "outside");
    FAILS(braid_connection_read(it, here.memory, 8, there, 8, n), OUT_OF_BOUNDS, "outside");
    FAILS(braid_connection_atomic_add(it, there, n, 1), OUT_OF_BOUNDS, "outside");
    FAILS(braid_queue_create(it, &tables, n, &queue), INVALID_ARGUMENT, "capacity");
  }
  OK(braid_connection_write(it, there, 0, here.memory, 0, 8));
  OK(braid_connection_flush(it, BRAID_FOREVER - 1));
  CHECK(is_all(block.bytes, 8, 1));
}

static braid_unique_id_t channel_id;
static braid_channel_t channels[2];

static void *join_channel(void *rank) {
  braid_channel_options_t options = {0};
  uintptr_t index = (uintptr_t)rank;
  OK(braid_channel_join(&channel_id, index, &options, BRAID_FOREVER - 1, &channels[index]));
  return NULL;
}

static void to_channels(void) {
  braid_channel_options_t options = {.chunk_bytes = SIZE_MAX};
  braid_buffer_t buffer = {NULL, 0};
  OK(braid_unique_id_create(&channel_id));
  FAILS(braid_channel_join(&channel_id, 0, &options, 0, channels), INVALID_ARGUMENT, "chunks");
  pthread_t other = spawn(join_channel, (void *)1);
  join_channel(NULL);
  join(other);
  FAILS(braid_channel_exchange_on(channels[0], NULL, &buffer, HUGE, NULL, 0), SYSTEM, "allocate");
}

void test(void) {
  start_job();
  to_bootstraps();
  to_connections();
  to_channels();
}
