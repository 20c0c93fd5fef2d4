#include "heap.h"

enum { MAX_ALLOCATIONS = 4096 };

// The lock prefers readers, so a thread may take it twice to read.
static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
// The oldest comes first.
static struct allocation allocations[MAX_ALLOCATIONS];
static int count;
static uint64_t last_id;
static bool exports = true;
static int selected;

static bool on_device(enum kind kind) { return kind == DEVICE || kind == MAPPED; }

static size_t whole_pages(size_t size) {
  return (size + getpagesize() - 1) / getpagesize() * getpagesize();
}

struct memory *adopt_memory(int fd, size_t size, int device) {
  struct memory *memory = malloc(sizeof *memory);
  *memory = (struct memory){.fd = fd, .size = size, .device = device, .users = 1};
  return memory;
}

struct memory *create_memory(enum kind kind, size_t size, int device) {
  const char *name = on_device(kind)   ? DEVICE_MEMORY_NAME
                     : kind == MANAGED ? MANAGED_MEMORY_NAME
                                       : "mock-gpu-pinned";
  int fd = memfd_create(name, MFD_CLOEXEC);
  if (fd < 0) return NULL;
  if (ftruncate(fd, whole_pages(size))) return close(fd), NULL;
  return adopt_memory(fd, whole_pages(size), device);
}

void release_memory(struct memory *memory) {
  if (--memory->users) return;
  close(memory->fd);
  keep(memory);
}

static char *map(struct memory *memory, void *at, int protection) {
  char *base = mmap(at, memory->size, protection, MAP_SHARED | (at ? MAP_FIXED : 0), memory->fd, 0);
  if (base == MAP_FAILED) perror("mock GPU: mmap"), abort();
  return base;
}

static void unmap(void *at, size_t size, bool keep_addresses) {
  if (keep_addresses) mmap(at, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  else munmap(at, size);
}

// The CPU cannot access device memory, as on a real GPU.
void *map_allocation(struct allocation a) {
  pthread_rwlock_wrlock(&lock);
  bool room = count < MAX_ALLOCATIONS;
  if (room) {
    a.base = map(a.memory, a.base, on_device(a.kind) ? PROT_NONE : PROT_READ | PROT_WRITE);
    a.alias = map(a.memory, a.alias, PROT_READ | PROT_WRITE);
    a.id = ++last_id;
    a.memory->users++;
    allocations[count++] = a;
  }
  pthread_rwlock_unlock(&lock);
  return room ? a.base : NULL;
}

static struct allocation *holder(uintptr_t address) {
  for (struct allocation *a = allocations; a < allocations + count; a++)
    if (address - (uintptr_t)a->base < a->size) return a;
  return NULL;
}

void unmap_allocation(void *base, bool keep_addresses) {
  pthread_rwlock_wrlock(&lock);
  struct allocation *a = holder((uintptr_t)base);
  if (a && a->base == base) {
    unmap(a->base, a->memory->size, keep_addresses || a->reserved);
    unmap(a->alias, a->memory->size, a->reserved);
    release_memory(a->memory);
    memmove(a, a + 1, (allocations + --count - a) * sizeof *a);
  }
  pthread_rwlock_unlock(&lock);
}

void set_access(void *base, unsigned readers, unsigned writers) {
  pthread_rwlock_wrlock(&lock);
  struct allocation *a = holder((uintptr_t)base);
  if (a) a->readers = readers, a->writers = writers;
  pthread_rwlock_unlock(&lock);
}

void read_lock_heap(void) { pthread_rwlock_rdlock(&lock); }

void unlock_heap(void) { pthread_rwlock_unlock(&lock); }

bool find_allocation(uintptr_t address, struct allocation *found) {
  read_lock_heap();
  struct allocation *a = holder(address);
  *found = a ? *a : (struct allocation){0};
  unlock_heap();
  return a;
}

bool next_allocation(uint64_t last, struct allocation *found) {
  read_lock_heap();
  int i = 0;
  while (i < count && allocations[i].id <= last) i++;
  bool exists = i < count;
  if (exists) *found = allocations[i];
  unlock_heap();
  return exists;
}

char *alias_of(uintptr_t address, size_t size) {
  struct allocation *a = holder(address);
  if (!a) return NULL;
  size_t offset = address - (uintptr_t)a->base, within = a->size - offset;
  bool whole = size <= within ||
               (a->reserved && alias_of(address + within, size - within) == a->alias + a->size);
  return whole ? a->alias + offset : NULL;
}

// `at` may name a freed address. MAPPED memory is as NCCL makes it: ready to use and to export.
void *mock_gpu_alloc(enum kind kind, size_t size, void *at) {
  struct memory *memory = create_memory(kind, size, selected);
  if (!memory) return NULL;
  memory->exportable = kind == MAPPED;
  struct allocation a = {.base = at, .size = memory->size, .kind = kind, .memory = memory};
  a.readers = a.writers = 1u << selected;
  void *base = map_allocation(a);
  release_memory(memory);
  return base;
}

// Chooses the GPU of later allocations.
void mock_gpu_select(int device) { selected = device; }

// The addresses stay reserved, so that they can be handed out again.
void mock_gpu_free(void *base) { unmap_allocation(base, true); }

void mock_gpu_allow_export(bool allowed) { exports = allowed; }

// Like the real driver, this exports only whole pages of one device allocation.
int mock_gpu_export(uintptr_t address, size_t size) {
  struct allocation a;
  if (!exports || !find_allocation(address, &a) || !on_device(a.kind)) return -1;
  struct window window = {address - (uintptr_t)a.base, size};
  if (!size || (address | size) % getpagesize() || size > a.memory->size - window.start) return -1;
  char path[32];
  sprintf(path, "/proc/self/fd/%d", a.memory->fd);
  int fd = open(path, O_RDWR | O_CLOEXEC);
  if (fd >= 0) set_exported_window(fd, window);
  return fd;
}

bool mock_gpu_copy(uintptr_t address, void *host, size_t size, bool to_gpu) {
  read_lock_heap();
  char *alias = alias_of(address, size);
  if (alias) memcpy(to_gpu ? alias : host, to_gpu ? host : alias, size);
  unlock_heap();
  return alias;
}
