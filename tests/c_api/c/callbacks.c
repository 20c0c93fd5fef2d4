// Callbacks that are incomplete, of another release, fail, lie or call back.

#include "job.h"

static braid_bootstrap_t bootstrap;
static braid_result_t answer;
static size_t claimed_size;
static int releases;

static braid_result_t answering_send(void *context, uint32_t peer, uint32_t tag, const void *data,
                                     size_t size) {
  (void)context, (void)peer, (void)tag, (void)data, (void)size;
  return answer;
}

static braid_result_t claiming_recv(void *context, uint32_t peer, uint32_t tag, void *buffer,
                                    size_t capacity, size_t *size) {
  (void)context, (void)peer, (void)tag, (void)buffer, (void)capacity;
  *size = claimed_size;
  return answer;
}

static braid_result_t destroying_all_gather(void *context, const void *data, size_t size,
                                            void *all) {
  (void)context;
  OK(braid_bootstrap_destroy(bootstrap));
  CHECK(releases == 0);
  memcpy(all, data, size);
  return BRAID_OK;
}

// This call would hang if the table of handles were locked meanwhile.
static void calling_release(void *context) {
  (void)context;
  FAILS(braid_bootstrap_barrier(bootstrap), INVALID_HANDLE, "destroyed");
  releases++;
}

static void the_struct_is_checked(void) {
  struct {
    braid_bootstrap_callbacks_t known;
    size_t later;
  } it = {{.release = calling_release}, 0};
  FAILS(braid_bootstrap_create(NULL, 0, 1, &bootstrap), INVALID_ARGUMENT, "`callbacks`");
  FAILS(braid_bootstrap_create(&it.known, 0, 1, &bootstrap), INVALID_ARGUMENT, "`struct_size`");
  it.known.struct_size = sizeof it;
  FAILS(braid_bootstrap_create(&it.known, 0, 1, &bootstrap), INVALID_ARGUMENT, "missing");
  it.known.send = answering_send;
  FAILS(braid_bootstrap_create(&it.known, 0, 1, &bootstrap), INVALID_ARGUMENT, "missing");
  it.known.recv = claiming_recv;
  FAILS(braid_bootstrap_create(&it.known, 1, 1, &bootstrap), INVALID_ARGUMENT, "no rank 1");
  FAILS(braid_bootstrap_create(&it.known, 0, 1, NULL), INVALID_ARGUMENT, "`bootstrap`");
  it.later = 1;
  FAILS(braid_bootstrap_create(&it.known, 0, 1, &bootstrap), INVALID_ARGUMENT, "later release");
  it.later = 0;
  OK(braid_bootstrap_create(&it.known, 0, 2, &bootstrap));
  CHECK(releases == 0);
}

static void a_callbacks_error_is_the_calls(void) {
  braid_comm_t comm;
  for (answer = BRAID_ERROR_OUT_OF_BOUNDS; answer <= BRAID_ERROR_SYSTEM; answer++) {
    CHECK(braid_bootstrap_barrier(bootstrap) == answer);
  }
  answer = -5;
  FAILS(braid_comm_create(bootstrap, 0, &comm), SYSTEM, "`send` callback returned -5");
}

static void a_wrong_length_is_an_error(void) {
  size_t size;
  claimed_size = SIZE_MAX, answer = BRAID_OK;
  FAILS(braid_bootstrap_recv(bootstrap, 1, 0, NULL, 0, &size), INVALID_USAGE, "must keep");
  answer = BRAID_ERROR_OUT_OF_BOUNDS;
  FAILS(braid_bootstrap_recv(bootstrap, 1, 0, NULL, 0, &size), SYSTEM, "cannot allocate");
}

static void the_release_follows_the_last_call(void) {
  braid_bootstrap_callbacks_t callbacks = {
      .struct_size = sizeof callbacks,
      .all_gather = destroying_all_gather,
      .release = calling_release,
  };
  releases = 0;
  OK(braid_bootstrap_create(&callbacks, 0, 1, &bootstrap));
  OK(braid_bootstrap_barrier(bootstrap));
  CHECK(releases == 1);
}

void test(void) {
  the_struct_is_checked();
  a_callbacks_error_is_the_calls();
  a_wrong_length_is_an_error();
  OK(braid_bootstrap_destroy(bootstrap));
  CHECK(releases == 1);
  the_release_follows_the_last_call();
}
