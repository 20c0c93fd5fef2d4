// The file that the processes of one fabric share, with its lock and allocator.
#include "mock.h"

#include <linux/futex.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>

enum { FABRIC_SIZE = 1 << 30 };  // Sparse.

struct fabric *fabric;
struct owner self;

uint64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static void identify(void) {
  self = (struct owner){getpid(), now_ns(), (uintptr_t)&self.cookie};
  // Under Yama, siblings may reach our memory only if we name their common ancestor.
  const char *runner = getenv("MOCK_VERBS_RUNNER");
  if (runner) prctl(PR_SET_PTRACER, strtoul(runner, NULL, 10));
}

static void after_fork(void) {
  identify();
  adapter_after_fork();
}

static bool has_robust_lists;

static void attach(void) {
  size_t head, length;
  has_robust_lists = !syscall(SYS_get_robust_list, 0, &head, &length) || errno != ENOSYS;
  open_journal();
  open_network();
  char path[600];
  snprintf(path, sizeof path, "%s/fabric", directory);
  int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  if (fd < 0 || flock(fd, LOCK_EX) || ftruncate(fd, FABRIC_SIZE)) perror(path), abort();
  fabric = mmap(NULL, FABRIC_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (fabric == MAP_FAILED) perror(path), abort();
  madvise(fabric, FABRIC_SIZE, MADV_RANDOM);
  madvise(fabric, FABRIC_SIZE, MADV_DONTDUMP);
  if (!fabric->ready) {
    pthread_mutexattr_t attr;
    pthread_mutexattr_init(&attr);
    pthread_mutexattr_setpshared(&attr, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attr, PTHREAD_MUTEX_ROBUST);
    pthread_mutex_init(&fabric->lock, &attr);
    fabric->used = (sizeof *fabric + 63) & ~63ul;
    fabric->last_qp = fabric->last_mr = 0x100;
    fabric->ready = true;
  }
  flock(fd, LOCK_UN);  // The mapping would keep the lock past close.
  close(fd);
  identify();
  pthread_atfork(NULL, NULL, after_fork);
}

// Does what the kernel does for a holder that has exited, since qemu-user does not.
static int lock_without_robust_lists(pthread_mutex_t *lock) {
  int outcome, *word = &lock->__data.__lock;
  for (;;) {
    struct timespec deadline;
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_nsec += 20000000;
    deadline.tv_sec += deadline.tv_nsec / 1000000000, deadline.tv_nsec %= 1000000000;
    if ((outcome = pthread_mutex_timedlock(lock, &deadline)) != ETIMEDOUT) return outcome;
    int held = __atomic_load_n(word, __ATOMIC_SEQ_CST), holder = held & FUTEX_TID_MASK;
    if (holder && kill(holder, 0) && errno == ESRCH)
      __sync_bool_compare_and_swap(word, held, FUTEX_OWNER_DIED | FUTEX_WAITERS);
  }
}

int lock_fabric(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, attach);
  // Entries are published by their last store, so a killed holder leaves nothing to repair.
  int (*take)(pthread_mutex_t *) = has_robust_lists ? pthread_mutex_lock : lock_without_robust_lists;
  if (take(&fabric->lock) == EOWNERDEAD) pthread_mutex_consistent(&fabric->lock);
  return 0;
}

void unlock_fabric(int *guard) {
  (void)guard;
  pthread_mutex_unlock(&fabric->lock);
}

static int size_class(size_t size) {
  int class = 6;
  while ((1ul << class) < size) class++;
  return class;
}

void *shared_alloc(size_t size) {
  int class = size_class(size);
  uint64_t offset = fabric->free_blocks[class];
  if (offset) {
    fabric->free_blocks[class] = *(uint64_t *)shared_at(offset);
    return shared_at(offset);
  }
  if (fabric->used + (1ul << class) > FABRIC_SIZE) return NULL;
  offset = fabric->used;
  fabric->used += 1ul << class;
  return shared_at(offset);
}

void shared_free(void *block, size_t size) {
  int class = size_class(size);
  *(uint64_t *)block = fabric->free_blocks[class];
  fabric->free_blocks[class] = shared_offset(block);
}

struct shared_qp *find_qp(uint32_t number) {
  struct shared_qp *qp = &fabric->qps[number % MAX_QPS];
  return number && qp->number == number ? qp : NULL;
}
