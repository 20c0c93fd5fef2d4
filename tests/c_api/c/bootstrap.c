// The same calls on Braid's bootstrap and on an application's own, which lives in this process.

#include "job.h"

enum { LONG_BYTES = 100000 };

typedef struct message {
  struct message *next;
  uint32_t from, to, tag;
  size_t size;
  char bytes[];
} message_t;

typedef struct {
  uint32_t rank;
  int releases;
} member_t;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static message_t *messages;
static pthread_barrier_t barrier;
static const void *inputs[RANKS];

static bool has_messages, has_all_gather;
static int arrivals[2];

static braid_result_t own_send(void *context, uint32_t peer, uint32_t tag, const void *data,
                               size_t size) {
  message_t *message = malloc(sizeof *message + size), **end = &messages;
  CHECK(message);
  *message = (message_t){NULL, ((member_t *)context)->rank, peer, tag, size};
  memcpy(message->bytes, data, size);
  pthread_mutex_lock(&lock);
  while (*end) end = &(*end)->next;
  *end = message;
  pthread_cond_broadcast(&posted);
  pthread_mutex_unlock(&lock);
  return BRAID_OK;
}

static message_t **find_message(uint32_t from, uint32_t to, uint32_t tag) {
  for (message_t **it = &messages; *it; it = &(*it)->next) {
    if ((*it)->from == from && (*it)->to == to && (*it)->tag == tag) return it;
  }
  return NULL;
}

static braid_result_t own_recv(void *context, uint32_t peer, uint32_t tag, void *buffer,
                               size_t capacity, size_t *size) {
  message_t **place;
  pthread_mutex_lock(&lock);
  while (!(place = find_message(peer, ((member_t *)context)->rank, tag))) {
    pthread_cond_wait(&posted, &lock);
  }
  message_t *message = *place;
  *size = message->size;
  if (*size <= capacity) {
    memcpy(buffer, message->bytes, *size);
    *place = message->next;
    free(message);
  }
  pthread_mutex_unlock(&lock);
  return *size <= capacity ? BRAID_OK : BRAID_ERROR_OUT_OF_BOUNDS;
}

static braid_result_t own_all_gather(void *context, const void *data, size_t size, void *all) {
  CHECK(size > 0);
  inputs[((member_t *)context)->rank] = data;
  pthread_barrier_wait(&barrier);
  for (int rank = 0; rank < RANKS; rank++) memcpy((char *)all + rank * size, inputs[rank], size);
  pthread_barrier_wait(&barrier);
  return BRAID_OK;
}

static void own_release(void *context) { ((member_t *)context)->releases++; }

static void pass_messages(braid_bootstrap_t bootstrap, uint32_t rank) {
  uint32_t next = (rank + 1) % RANKS, previous = (rank + RANKS - 1) % RANKS;
  uint8_t bytes[LONG_BYTES];
  size_t size;
  memset(bytes, (int)rank, sizeof bytes);
  OK(braid_bootstrap_send(bootstrap, next, 7, bytes, sizeof bytes));
  OK(braid_bootstrap_send(bootstrap, next, 7, NULL, 0));
  OK(braid_bootstrap_send(bootstrap, next, 8, "hi", 2));

  FAILS(braid_bootstrap_recv(bootstrap, previous, 7, bytes, 10, &size), OUT_OF_BOUNDS, "larger");
  CHECK(size == LONG_BYTES && is_all(bytes, sizeof bytes, rank));
  OK(braid_bootstrap_recv(bootstrap, previous, 8, bytes, sizeof bytes, &size));
  CHECK(size == 2 && memcmp(bytes, "hi", 2) == 0);
  OK(braid_bootstrap_recv(bootstrap, previous, 7, bytes, sizeof bytes, &size));
  CHECK(size == LONG_BYTES && is_all(bytes, size, previous));
  OK(braid_bootstrap_recv(bootstrap, previous, 7, NULL, 0, &size));
  CHECK(size == 0);

  FAILS(braid_bootstrap_send(bootstrap, RANKS, 0, "", 1), INVALID_ARGUMENT, "no rank 3");
  FAILS(braid_bootstrap_send(bootstrap, next, 0, NULL, 1), INVALID_ARGUMENT, "`data`");
  FAILS(braid_bootstrap_send(bootstrap, next, BRAID_FIRST_RESERVED_TAG, "", 1), INVALID_ARGUMENT,
        "reserved");
}

static void gather(braid_bootstrap_t bootstrap, uint32_t rank) {
  uint32_t all[RANKS] = {0};
  all[rank] = 10 + rank;
  OK(braid_bootstrap_all_gather(bootstrap, &all[rank], sizeof *all, all));
  CHECK(all[0] == 10 && all[1] == 11 && all[2] == 12);
  OK(braid_bootstrap_all_gather(bootstrap, NULL, 0, NULL));

  const char *words[RANKS] = {"abc", "", "de"};
  size_t sizes[RANKS] = {3, 0, 2};
  char joined[16] = "";
  FAILS(braid_bootstrap_all_gather(bootstrap, words[rank], sizes[rank], joined), INVALID_USAGE,
        "same sizes");
  CHECK(joined[0] == '\0');
  OK(braid_bootstrap_all_gather_varying(bootstrap, words[rank], sizes, joined));
  CHECK(strcmp(joined, "abcde") == 0);
  FAILS(braid_bootstrap_all_gather(bootstrap, "", SIZE_MAX, joined), INVALID_ARGUMENT, "length");
}

static void use_barriers(braid_bootstrap_t bootstrap, uint32_t rank) {
  const uint32_t pair[] = {2, 0};
  __atomic_add_fetch(&arrivals[0], 1, __ATOMIC_SEQ_CST);
  OK(braid_bootstrap_barrier(bootstrap));
  CHECK(__atomic_load_n(&arrivals[0], __ATOMIC_SEQ_CST) == RANKS);
  if (rank == 1) {
    FAILS(braid_bootstrap_barrier_among(bootstrap, pair, 2), INVALID_ARGUMENT, "does not list");
  } else if (has_messages) {
    __atomic_add_fetch(&arrivals[1], 1, __ATOMIC_SEQ_CST);
    OK(braid_bootstrap_barrier_among(bootstrap, pair, 2));
    CHECK(__atomic_load_n(&arrivals[1], __ATOMIC_SEQ_CST) == 2);
  } else {
    FAILS(braid_bootstrap_barrier_among(bootstrap, pair, 2), INVALID_USAGE, "`send` callback");
  }
}

static void use_bootstrap(uint32_t rank) {
  uint32_t its_rank, size;
  OK(braid_bootstrap_rank(bootstraps[rank], &its_rank));
  OK(braid_bootstrap_size(bootstraps[rank], &size));
  CHECK(its_rank == rank && size == RANKS);
  if (has_messages) pass_messages(bootstraps[rank], rank);
  gather(bootstraps[rank], rank);
  use_barriers(bootstraps[rank], rank);
}

static void use_own_bootstrap(uint32_t rank) {
  member_t member = {rank, 0};
  braid_bootstrap_callbacks_t callbacks = {
      .struct_size = sizeof callbacks,
      .context = &member,
      .send = has_messages ? own_send : NULL,
      .recv = has_messages ? own_recv : NULL,
      .all_gather = has_all_gather ? own_all_gather : NULL,
      .release = own_release,
  };
  OK(braid_bootstrap_create(&callbacks, rank, RANKS, &bootstraps[rank]));
  memset(&callbacks, 0, sizeof callbacks);
  use_bootstrap(rank);
  OK(braid_comm_create(bootstraps[rank], 0, &comms[rank]));
  CHECK(member.releases == 0);
  OK(braid_bootstrap_destroy(bootstraps[rank]));
  CHECK(member.releases == 1);
}

static void own_bootstrap_serves(bool with_messages, bool with_all_gather) {
  has_messages = with_messages, has_all_gather = with_all_gather;
  memset(arrivals, 0, sizeof arrivals);
  on_all_ranks(use_own_bootstrap);

  block_t src = filled_block(comms[0], 8, BRAID_PERMISSION_NONE, 1);
  block_t dst = filled_block(comms[2], 8, BRAID_PERMISSION_WRITE, 2);
  braid_connection_t connection = open_connection(comms[0], 2, 0);
  OK(braid_connection_write(connection, &dst.descriptor, 0, src.memory, 0, 8));
  OK(braid_connection_flush(connection, PATIENCE_MS));
  CHECK(is_all(dst.bytes, 8, 1));
}

void test(void) {
  has_messages = true;
  start_job();
  on_all_ranks(use_bootstrap);
  end_job();

  CHECK(pthread_barrier_init(&barrier, NULL, RANKS) == 0);
  own_bootstrap_serves(true, false);
  own_bootstrap_serves(false, true);
  own_bootstrap_serves(true, true);
}
