// What needs no job: the numbers that must never change, names, ids, devices and error texts.

#include "job.h"

#define CODE(name, number) CHECK(name == number && strcmp(braid_result_name(name), #name) == 0)
#define TRANSPORT(name, number, text) \
  CHECK(BRAID_TRANSPORT_##name == number && strcmp(braid_transport_name(number), text) == 0)

static void constants_keep_their_numbers_and_names(void) {
  CODE(BRAID_OK, 0);
  CODE(BRAID_ERROR_OUT_OF_BOUNDS, 1);
  CODE(BRAID_ERROR_PERMISSION_DENIED, 2);
  CODE(BRAID_ERROR_LOCAL_AS_REMOTE, 3);
  CODE(BRAID_ERROR_WRONG_OWNER, 4);
  CODE(BRAID_ERROR_STALE_DESCRIPTOR, 5);
  CODE(BRAID_ERROR_TIMEOUT, 6);
  CODE(BRAID_ERROR_CANCELLED, 7);
  CODE(BRAID_ERROR_INVALID_ARGUMENT, 8);
  CODE(BRAID_ERROR_INVALID_USAGE, 9);
  CODE(BRAID_ERROR_REMOTE, 10);
  CODE(BRAID_ERROR_SYSTEM, 11);
  CODE(BRAID_ERROR_INVALID_HANDLE, 12);
  CODE(BRAID_ERROR_INTERNAL, 13);
  CHECK(strcmp(braid_result_name(-1), "unknown") == 0);

  TRANSPORT(ANY, 0, "any");
  TRANSPORT(VERBS, 1, "verbs");
  TRANSPORT(TCP, 2, "tcp");
  TRANSPORT(SHM, 3, "shm");
  TRANSPORT(CUDA_IPC, 4, "cuda-ipc");
  CHECK(strcmp(braid_transport_name(-1), "unknown") == 0);

  CHECK(BRAID_PERMISSION_NONE == 0 && BRAID_PERMISSION_READ == 1 && BRAID_PERMISSION_WRITE == 2);
  CHECK(BRAID_PERMISSION_ATOMIC == 4 && BRAID_PERMISSION_ALL == 7);
  CHECK(BRAID_LOCATION_HOST == 0 && BRAID_LOCATION_GPU == 1);
  CHECK(BRAID_FOREVER == INT64_MAX && BRAID_FIRST_RESERVED_TAG == 0xffffff00);
}

static void structs_keep_their_layout(void) {
  CHECK(sizeof(braid_unique_id_t) == 128 && sizeof(braid_descriptor_t) == 32);
  CHECK(sizeof(braid_piece_t) == 32 && offsetof(braid_piece_t, dst_offset) == 8);
  CHECK(offsetof(braid_piece_t, src_offset) == 16 && offsetof(braid_piece_t, size) == 24);
  typedef braid_bootstrap_callbacks_t callbacks;
  CHECK(offsetof(callbacks, context) == 8 && offsetof(callbacks, send) == 16);
  CHECK(offsetof(callbacks, recv) == 24 && offsetof(callbacks, all_gather) == 32);
  CHECK(offsetof(callbacks, release) == 40);
}

static void *fail_elsewhere(void *unused) {
  CHECK(strcmp(braid_last_error(), "") == 0);
  FAILS(braid_unique_id_create(NULL), INVALID_ARGUMENT, "`id`");
  return unused;
}

static void an_error_text_outlasts_successes_and_other_threads(void) {
  uint32_t count;
  FAILS(braid_device_count(NULL), INVALID_ARGUMENT, "`count`");
  const char *text = braid_last_error();
  join(spawn(fail_elsewhere, NULL));
  OK(braid_device_count(&count));
  CHECK(text == braid_last_error() && strcmp(text, "`count` must not be NULL") == 0);
}

static void loopback_is_the_one_device(void) {
  uint32_t count;
  const char *name, *again;
  OK(braid_device_count(&count));
  OK(braid_device_name(0, &name));
  OK(braid_device_name(0, &again));
  CHECK(count == 1 && strcmp(name, "lo") == 0 && name == again);
  FAILS(braid_device_name(1, &name), INVALID_ARGUMENT, "no device 1");
}

static void an_id_travels_as_text(void) {
  braid_unique_id_t id, copy, blank = {{0}};
  braid_bootstrap_t bootstrap;
  char text[BRAID_UNIQUE_ID_TEXT_BYTES] = "";
  OK(braid_unique_id_create(&id));
  FAILS(braid_unique_id_to_text(&id, text, sizeof text - 1), OUT_OF_BOUNDS, "does not fit");
  CHECK(text[0] == '\0');
  OK(braid_unique_id_to_text(&id, text, sizeof text));
  OK(braid_unique_id_from_text(text, &copy));
  CHECK(strlen(text) == sizeof text - 1 && memcmp(&id, &copy, sizeof id) == 0);

  FAILS(braid_unique_id_from_text("\xff", &copy), INVALID_ARGUMENT, "not a unique id");
  FAILS(braid_unique_id_from_text(NULL, &copy), INVALID_ARGUMENT, "`text`");
  FAILS(braid_bootstrap_join(&blank, 0, 1, 0, &bootstrap), INVALID_ARGUMENT, "not a unique id");
  FAILS(braid_bootstrap_join(NULL, 0, 1, 0, &bootstrap), INVALID_ARGUMENT, "`id`");
  FAILS(braid_bootstrap_join(&copy, 2, 2, 0, &bootstrap), INVALID_ARGUMENT, "no rank 2");
  FAILS(braid_bootstrap_join(&copy, 0, 2, 1, &bootstrap), TIMEOUT, "to join");
}

static void fail_while_exiting(void) { FAILS(braid_device_count(NULL), INVALID_ARGUMENT, ""); }

void test(void) {
  CHECK(braid_api_version() == BRAID_API_VERSION);
  CHECK(strcmp(braid_version(), getenv("RELEASE")) == 0);
  constants_keep_their_numbers_and_names();
  structs_keep_their_layout();
  an_error_text_outlasts_successes_and_other_threads();
  loopback_is_the_one_device();
  an_id_travels_as_text();
  // Exit handlers run after thread-local storage has been destroyed.
  CHECK(atexit(fail_while_exiting) == 0);
}
