// Virtual memory management: handles, reserved addresses, mappings and access. None of it needs a
// context. A handle is the address of its `struct memory`.
#include "driver.h"

enum { GRANULARITY = 2 << 20, MAX_RESERVATIONS = 4096 };
enum { TYPE_PINNED = 1, ON_DEVICE = 1, POSIX_FD = 1 };
enum { NO_ACCESS = 0, READ = 1, READ_WRITE = 3 };

// CUmemAllocationProp, as far as it is read.
struct properties {
  int type, handle_types, location, device;
};

// CUmemAccessDesc.
struct access {
  int location, device, flags;
};

// The aliases of its mappings are in a second range, so that neighbours stay neighbours.
static struct reservation {
  char *base, *alias;
  size_t size;
} reservations[MAX_RESERVATIONS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define LOCKED             \
  TRY(injected(__func__)); \
  LOCK(&lock)

static int check_properties(const char *call, const struct properties *p) {
  if (p->type != TYPE_PINNED || p->location != ON_DEVICE)
    return violation("%s: only pinned device memory is modelled", call);
  if (!is_device(p->device)) return INVALID_DEVICE;
  return p->handle_types & ~POSIX_FD ? NOT_SUPPORTED : SUCCESS;
}

static int check_handle(const char *call, const struct memory *memory) {
  return memory && memory->handles > 0 ? SUCCESS : violation("%s: the handle is not held", call);
}

// The handle takes over one of the memory's users.
static int hand_out(struct memory *memory, struct memory **handle) {
  memory->handles++;
  live_handles++;
  *handle = memory;
  return SUCCESS;
}

int cuMemGetAllocationGranularity(size_t *granularity, const struct properties *p, int option) {
  TRY(injected(__func__) ?: check_properties(__func__, p));
  *granularity = GRANULARITY;
  return option & ~1 ? INVALID_VALUE : SUCCESS;
}

int cuMemCreate(struct memory **handle, size_t size, const struct properties *p, uint64_t flags) {
  LOCKED;
  TRY(check_properties(__func__, p));
  if (flags || !size || size % GRANULARITY)
    return violation("%s: flags, or a size of %zu", __func__, size);
  struct memory *memory = create_memory(MAPPED, size, p->device);
  if (!memory) return OUT_OF_MEMORY;
  memory->exportable = p->handle_types;
  return hand_out(memory, handle);
}

int cuMemRetainAllocationHandle(struct memory **handle, uintptr_t address) {
  LOCKED;
  struct allocation a;
  if (!find_allocation(address, &a) || a.kind != MAPPED) return INVALID_VALUE;
  a.memory->users++;
  return hand_out(a.memory, handle);
}

int cuMemRelease(struct memory *memory) {
  LOCKED;
  TRY(check_handle(__func__, memory));
  memory->handles--;
  live_handles--;
  release_memory(memory);
  return SUCCESS;
}

int cuMemExportToShareableHandle(int *fd, struct memory *memory, int type, uint64_t flags) {
  LOCKED;
  TRY(check_handle(__func__, memory));
  if (type != POSIX_FD || flags) return violation("%s: a wrong type or flags", __func__);
  if (!memory->exportable) return INVALID_VALUE;
  if (!label_memory(memory, memory->size)) return OUT_OF_MEMORY;
  if ((*fd = fcntl(memory->fd, F_DUPFD_CLOEXEC, 0)) < 0) return OUT_OF_MEMORY;
  record("cuda_export by=vmm");
  return SUCCESS;
}

// The descriptor is passed as the pointer's value.
int cuMemImportFromShareableHandle(struct memory **handle, intptr_t fd, int type) {
  LOCKED;
  if (type != POSIX_FD || fd != (int)fd) return violation("%s: that is no descriptor", __func__);
  struct memory *memory;
  size_t size;
  TRY(import_memory(fd, &memory, &size));
  return hand_out(memory, handle);
}

static char *reserve(size_t size, size_t alignment) {
  char *start = mmap(NULL, size + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  size_t lead = -(uintptr_t)start % alignment;
  if (lead) munmap(start, lead);
  munmap(start + lead + size, alignment - lead);
  return start + lead;
}

// The driver may ignore the address that is asked for, and this one does.
int cuMemAddressReserve(char **base, size_t size, size_t alignment, size_t hint, uint64_t flags) {
  LOCKED;
  if (flags || !size || (size | hint) % getpagesize() || alignment & (alignment - 1))
    return violation("%s: flags, or a wrong size or alignment", __func__);
  struct reservation *r = reservations;
  while (r < reservations + MAX_RESERVATIONS && r->size) r++;
  if (r == reservations + MAX_RESERVATIONS) return OUT_OF_MEMORY;
  if (!(*base = reserve(size, alignment > GRANULARITY ? alignment : GRANULARITY)))
    return OUT_OF_MEMORY;
  char *alias = reserve(size, getpagesize());
  if (!alias) return munmap(*base, size), OUT_OF_MEMORY;
  *r = (struct reservation){*base, alias, size};
  live_reservations++;
  return SUCCESS;
}

static struct reservation *reservation_of(char *base, size_t size) {
  for (struct reservation *r = reservations; r < reservations + MAX_RESERVATIONS; r++) {
    size_t offset = (uintptr_t)base - (uintptr_t)r->base;
    if (offset < r->size && size <= r->size - offset) return r;
  }
  return NULL;
}

// Mappings start at multiples of the granularity, as `base` must.
static bool is_vacant(char *base, size_t size) {
  struct allocation a;
  for (size_t at = 0; at < size; at += GRANULARITY)
    if (find_allocation((uintptr_t)base + at, &a)) return false;
  return true;
}

int cuMemAddressFree(char *base, size_t size) {
  LOCKED;
  struct reservation *r = reservation_of(base, size);
  if (!r || r->size != size) return violation("%s: that range was not reserved", __func__);
  if (!is_vacant(base, size)) return violation("%s: the range is still mapped", __func__);
  munmap(r->base, size);
  munmap(r->alias, size);
  *r = (struct reservation){0};
  live_reservations--;
  return SUCCESS;
}

int cuMemMap(char *base, size_t size, size_t offset, struct memory *memory, uint64_t flags) {
  LOCKED;
  TRY(check_handle(__func__, memory));
  if (flags || offset || size != memory->size || (uintptr_t)base % GRANULARITY)
    return violation("%s: only a whole allocation maps, at an aligned address", __func__);
  struct reservation *r = reservation_of(base, size);
  if (!r || !is_vacant(base, size))
    return violation("%s: the range is not reserved, or is mapped already", __func__);
  struct allocation a = {base, size, MAPPED, memory, r->alias + (base - r->base), .reserved = true};
  if (!map_allocation(a)) return OUT_OF_MEMORY;
  if (memory->imported) record("cuda_map by=vmm id=%lu length=%zu", (uintptr_t)base, size);
  return SUCCESS;
}

static int check_mappings(const char *call, char *base, size_t size) {
  struct allocation a;
  size_t at = 0;
  while (at < size && find_allocation((uintptr_t)base + at, &a) && a.kind == MAPPED &&
         a.base == base + at)
    at += a.size;
  return size && at == size ? SUCCESS : violation("%s: the range is not of whole mappings", call);
}

int cuMemUnmap(char *base, size_t size) {
  LOCKED;
  TRY(check_mappings(__func__, base, size));
  struct allocation a;
  for (char *at = base; at < base + size && find_allocation((uintptr_t)at, &a); at += a.size) {
    unmap_allocation(at, true);
    if (a.memory->imported) record("cuda_unmap id=%lu", (uintptr_t)at);
  }
  return SUCCESS;
}

static int grant(const struct allocation *a, struct access access) {
  if (access.location != ON_DEVICE ||
      (access.flags != NO_ACCESS && access.flags != READ && access.flags != READ_WRITE))
    return violation("cuMemSetAccess: a wrong location or flags");
  if (!can_reach(access.device, a->memory->device)) return INVALID_DEVICE;
  unsigned bit = 1u << access.device;
  set_access(a->base, access.flags != NO_ACCESS ? a->readers | bit : a->readers & ~bit,
             access.flags == READ_WRITE ? a->writers | bit : a->writers & ~bit);
  return SUCCESS;
}

int cuMemSetAccess(char *base, size_t size, const struct access *list, size_t count) {
  LOCKED;
  TRY(check_mappings(__func__, base, size));
  struct allocation a;
  for (size_t i = 0; i < count; i++)
    for (char *at = base; at < base + size && find_allocation((uintptr_t)at, &a); at += a.size)
      TRY(grant(&a, list[i]));
  return count ? SUCCESS : INVALID_VALUE;
}
