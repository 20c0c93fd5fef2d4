// Memory that crosses between processes: the label that describes it, and legacy IPC handles.
// A handle names a descriptor under /proc, so unlike a VMM export it stays in its PID namespace.
#include "driver.h"

enum { MAGIC = 0x6d677075, LAZY_PEER_ACCESS = 1, MAX_OPEN = 1024 };

// The label follows the pages in their file.
struct label {
  int magic, gpu;
  size_t size;
};

// CUipcMemHandle.
struct ipc_handle {
  int magic, pid, fd, unused;
  uint64_t inode, filesystem;
  char padding[32];
};

// A context that opens a handle again gets the same address, and has to close it as often.
static struct opening {
  struct context *context;
  struct ipc_handle handle;
  char *base;
  int count;
} openings[MAX_OPEN];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

bool label_memory(struct memory *memory, size_t size) {
  struct label label = {MAGIC, gpu_of(memory->device), size};
  return pwrite(memory->fd, &label, sizeof label, memory->size) == sizeof label;
}

// The descriptor stays the caller's.
int import_memory(int fd, struct memory **memory, size_t *size) {
  struct stat status;
  struct label label;
  if (fstat(fd, &status)) return violation("descriptor %d is not open", fd);
  off_t end = status.st_size - sizeof label;
  if (pread(fd, &label, sizeof label, end) != sizeof label || label.magic != MAGIC)
    return INVALID_VALUE;
  if (device_of(label.gpu) < 0) return INVALID_DEVICE;
  int own = fcntl(fd, F_DUPFD_CLOEXEC, 0);
  if (own < 0) return OUT_OF_MEMORY;
  *memory = adopt_memory(own, end, device_of(label.gpu));
  (*memory)->imported = true;
  *size = label.size;
  return SUCCESS;
}

// The handle is of the whole allocation, wherever in it the address is.
int cuIpcGetMemHandle(struct ipc_handle *handle, uintptr_t address) {
  ENTER_ANY(context);
  struct allocation a;
  struct stat status;
  if (!find_allocation(address, &a) || a.kind != DEVICE || a.memory->imported) return INVALID_VALUE;
  if (owner_of(&a) != context) return violation("%s: the owner's context is not current", __func__);
  if (!label_memory(a.memory, a.size) || fstat(a.memory->fd, &status)) return OUT_OF_MEMORY;
  *handle = (struct ipc_handle){MAGIC, getpid(), a.memory->fd, 0, status.st_ino, status.st_dev, {}};
  record("cuda_export by=legacy address=%lu", (uintptr_t)a.base);
  return SUCCESS;
}

static bool is_named(const struct ipc_handle *handle, const struct stat *status) {
  return status->st_ino == handle->inode && status->st_dev == handle->filesystem;
}

// This fails if the exporter has freed the memory or exited. Its fd may then name another file.
static int open_named(const struct ipc_handle *handle) {
  char path[48];
  struct stat status;
  sprintf(path, "/proc/%d/fd/%d", handle->pid, handle->fd);
  if (handle->magic != MAGIC || stat(path, &status) || !is_named(handle, &status)) return -1;
  int fd = open(path, O_RDWR | O_CLOEXEC);
  if (fd >= 0 && (fstat(fd, &status) || !is_named(handle, &status))) return close(fd), -1;
  return fd;
}

static int map_named(struct context *context, const struct ipc_handle *handle, char **base) {
  int fd = open_named(handle);
  if (fd < 0) return MAP_FAILURE;
  struct allocation a = {.kind = DEVICE, .owner = context};
  int code = handle->pid == getpid()
                 ? violation("cuIpcOpenMemHandle_v2: this process made the handle")
                 : import_memory(fd, &a.memory, &a.size);
  close(fd);
  if (code) return code;
  if (!can_reach(context->device, a.memory->device)) code = PEER_ACCESS_UNSUPPORTED;
  else if (!(*base = map_allocation(a))) code = OUT_OF_MEMORY;
  else record("cuda_map by=legacy id=%lu length=%zu", (uintptr_t)*base, a.size);
  release_memory(a.memory);
  return code;
}

int cuIpcOpenMemHandle_v2(char **base, struct ipc_handle handle, unsigned flags) {
  ENTER(context);
  if (flags != LAZY_PEER_ACCESS) return violation("%s: the flags are %#x", __func__, flags);
  LOCK(&lock);
  struct opening *unused = NULL;
  for (struct opening *o = openings; o < openings + MAX_OPEN; o++) {
    if (!o->count || !o->context->alive) unused = o;
    else if (memcmp(&o->handle, &handle, sizeof handle)) continue;
    else if (o->context == context) return o->count++, *base = o->base, SUCCESS;
    else if (o->context->device == context->device)
      return violation("cuIpcOpenMemHandle_v2: another context on this GPU has it open");
  }
  if (!unused) return OUT_OF_MEMORY;
  TRY(map_named(context, &handle, base));
  *unused = (struct opening){context, handle, *base, 1};
  return SUCCESS;
}

int cuIpcCloseMemHandle(char *base) {
  ENTER(context);
  LOCK(&lock);
  for (struct opening *o = openings; o < openings + MAX_OPEN; o++) {
    if (!o->count || o->context != context || o->base != base) continue;
    if (--o->count) return SUCCESS;
    unmap_allocation(base, false);
    record("cuda_unmap id=%lu", (uintptr_t)base);
    return SUCCESS;
  }
  return violation("%s: this context has nothing open at %p", __func__, base);
}
