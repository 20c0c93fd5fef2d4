// Memory that CUDA knows is out of process_vm_writev's reach, or is polled by a GPU and needs its
// words in order. So its owner has a thread, which copies for the holder of the fabric's lock. The
// holder waits, so no copy outlasts its key or its queue pair.
#include "mock.h"

#include <semaphore.h>
#include <time.h>

enum { LIVENESS_CHECK_NS = 50000000, PATIENCE_S = 10 };

struct relay {
  struct owner owner;
  sem_t asked, answered;
  bool unanswered, stuck;
  struct order {
    struct place place;
    size_t size;
    bool write, done;
  } order;
  char bytes[RELAY_BYTES];
};

static struct relay *own;

// Stores in rising order and by whole words, as an adapter writes.
static void store_in_order(char *to, const char *from, size_t size) {
  for (size_t at = 0; at < size;) {
    uint64_t word;
    if ((uintptr_t)(to + at) % sizeof word || size - at < sizeof word) {
      __atomic_store_n(to + at, from[at], __ATOMIC_RELEASE);
      at++;
    } else {
      memcpy(&word, from + at, sizeof word);
      __atomic_store_n((uint64_t *)(to + at), word, __ATOMIC_RELEASE);
      at += sizeof word;
    }
  }
}

static bool carry_out(const struct order *order, char *bytes) {
  uintptr_t address = order->place.address;
  record("relay memory=%s write=%d length=%zu", order->place.on_gpu ? "gpu" : "pinned",
         order->write, order->size);
  if (order->place.on_gpu) return cuda_copy(address, bytes, order->size, order->write);
  if (order->write) store_in_order((char *)address, bytes, order->size);
  else memcpy(bytes, (char *)address, order->size);
  return true;
}

static void *serve(void *argument) {
  struct relay *relay = argument;
  pthread_setname_np(pthread_self(), "mock-relay");
  for (;;) {
    if (sem_wait(&relay->asked)) continue;
    relay->order.done = carry_out(&relay->order, relay->bytes);
    sem_post(&relay->answered);
  }
  return NULL;
}

uint64_t own_relay(void) {
  if (!own || own->owner.pid != self.pid) {
    if (!(own = shared_alloc(sizeof *own))) abort();
    *own = (struct relay){.owner = self};
    sem_init(&own->asked, true, 0);
    sem_init(&own->answered, true, 0);
    pthread_detach(start_thread(serve, own));
  }
  return shared_offset(own);
}

static bool await_answer(struct relay *relay) {
  const struct order *order = &relay->order;
  for (uint64_t start = now_ns(); relay->unanswered && !relay->stuck;) {
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += LIVENESS_CHECK_NS;
    until.tv_sec += until.tv_nsec / 1000000000;
    until.tv_nsec %= 1000000000;
    if (!sem_timedwait(&relay->answered, &until)) {
      relay->unanswered = false;
    } else if (!is_running(&relay->owner)) {
      relay->stuck = true;
    } else if (now_ns() - start > PATIENCE_S * 1000000000ull) {
      relay->stuck = true;
      violation(
          "process %d took over %d s to %s %zu bytes of %s memory at %#lx; it is stopped, or "
          "the mock's copy waits for a kernel",
          relay->owner.pid, PATIENCE_S, order->write ? "write" : "read", order->size,
          order->place.on_gpu ? "GPU" : "pinned", order->place.address);
    }
  }
  return !relay->stuck;
}

bool relay_copy(struct place place, void *bytes, size_t size, bool write) {
  struct relay *relay = shared_at(place.relay);
  // Whoever asked last may have been killed while it waited.
  if (!await_answer(relay)) return false;
  relay->order = (struct order){place, size, write, false};
  if (write) memcpy(relay->bytes, bytes, size);
  relay->unanswered = true;
  sem_post(&relay->asked);
  if (!await_answer(relay)) return false;
  if (!write) memcpy(bytes, relay->bytes, size);
  return relay->order.done;
}
