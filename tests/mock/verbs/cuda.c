// Copies to and from a GPU through whichever libcuda the process has, while NCCL's kernel spins.
// Work in the application's context could queue behind that kernel, so we have a context of our
// own. Whatever allocates or loads is done at registration.
#include "mock.h"

#include <dlfcn.h>

enum { FLAG = 8, THREADS = 256 };
// From cuda.h, which the build must not need.
enum { CAPTURE_RELAXED = 2, MAP_HOST = 8, DEVICE_MAP = 2, NON_BLOCKING = 1 };

#define FUNCTIONS(F)                                                                              \
  F(cuGetErrorName, int, const char **)                                                           \
  F(cuPointerGetAttributes, unsigned, const int *, void **, uintptr_t)                            \
  F(cuThreadExchangeStreamCaptureMode, int *)                                                     \
  F(cuDeviceGet, int *, int)                                                                      \
  F(cuCtxCreate_v2, void **, unsigned, int)                                                       \
  F(cuCtxPushCurrent_v2, void *)                                                                  \
  F(cuCtxPopCurrent_v2, void **)                                                                  \
  F(cuMemHostAlloc, uintptr_t *, size_t, unsigned)                                                \
  F(cuStreamCreate, void **, unsigned)                                                            \
  F(cuStreamSynchronize, void *)                                                                  \
  F(cuMemcpyHtoDAsync_v2, uintptr_t, uintptr_t, size_t, void *)                                   \
  F(cuMemcpyDtoHAsync_v2, uintptr_t, uintptr_t, size_t, void *)                                   \
  F(cuMemcpy2DAsync_v2, const struct rows *, void *)                                              \
  F(cuModuleLoadData, void **, const char *)                                                      \
  F(cuModuleGetFunction, void **, void *, const char *)                                           \
  F(cuLaunchKernel, void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, \
    void *, void **, void **)

#define DECLARE(name, ...) static int (*name)(__VA_ARGS__);
FUNCTIONS(DECLARE)

// This embeds the plugin's own copy_rows, whose path testkit/src/mock/build.rs gives.
__asm__(".pushsection .rodata\nkernel_source: .incbin \"" COPY_KERNEL "\"\n.byte 0\n.popsection");
extern const char kernel_source[] __attribute__((visibility("hidden")));

static bool enabled;
static atomic_bool ready;
static int ordinal;
static void *context, *stream, *kernel;
static uintptr_t bounce;

static void load_driver(void) {
  if (!getenv("MOCK_VERBS_CUDA")) return;
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name, ...)                            \
  if (!library || !(name = dlsym(library, #name))) \
    fprintf(stderr, "mock verbs: MOCK_VERBS_CUDA is set, but %s\n", dlerror()), abort();
  FUNCTIONS(FIND)
  enabled = true;
}

static bool succeeded(const char *call, int code) {
  const char *name = NULL;
  if (code) cuGetErrorName(code, &name);
  if (code) violation("the mock's own %s failed: %s (%d)", call, name ?: "unknown", code);
  return !code;
}
#define CALL(name, ...) succeeded(#name, name(__VA_ARGS__))

struct info {
  unsigned type, managed;
  int ordinal;
  void *owner;  // What cuMemAlloc returns belongs to a context; what cuMemMap maps, to none.
};

static struct info look_up(uintptr_t address) {
  struct info info = {0};
  int asked[] = {MEMORY_TYPE, IS_MANAGED, DEVICE_ORDINAL, CONTEXT};
  void *answers[] = {&info.type, &info.managed, &info.ordinal, &info.owner};
  // The thread may have no context.
  void *popped;
  bool pushed = ready && !cuCtxPushCurrent_v2(context);
  int code = cuPointerGetAttributes(4, asked, answers, address);
  if (pushed) cuCtxPopCurrent_v2(&popped);
  return code ? (struct info){0} : info;
}

enum residence cuda_residence(uintptr_t address) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, load_driver);
  struct info info = enabled ? look_up(address) : (struct info){0};
  if (info.managed) return UNKNOWN_TO_CUDA;
  return info.type == TYPE_DEVICE ? ON_GPU : info.type == TYPE_HOST ? PINNED : UNKNOWN_TO_CUDA;
}

// `length` bytes in all, `width` of each line.
static bool launch(uintptr_t to, uintptr_t from, uint32_t width, uint32_t length) {
  uint32_t unit = (to | from | length) % 8 ? 1 : 8;
  void *parameters[] = {&to, &from, &width, &length, &unit};
  unsigned blocks = (length / unit + THREADS - 1) / THREADS;
  return CALL(cuLaunchKernel, kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, parameters, NULL);
}

static bool open_context(void) {
  int device;
  void *module, *popped;
  if (!CALL(cuDeviceGet, &device, ordinal) || !CALL(cuCtxCreate_v2, &context, MAP_HOST, device))
    return false;
  // A first launch may allocate, so there is one here.
  bool loaded = CALL(cuMemHostAlloc, &bounce, RELAY_BYTES + LINE, DEVICE_MAP) &&
                CALL(cuStreamCreate, &stream, NON_BLOCKING) &&
                CALL(cuModuleLoadData, &module, kernel_source) &&
                CALL(cuModuleGetFunction, &kernel, module, "copy_rows") &&
                launch(bounce + LINE, bounce, LINE, LINE) && CALL(cuStreamSynchronize, stream);
  return CALL(cuCtxPopCurrent_v2, &popped) && loaded;
}

bool cuda_prepare(uintptr_t address) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static bool tried;
  int its_ordinal = look_up(address).ordinal, mode = CAPTURE_RELAXED;
  pthread_mutex_lock(&lock);
  if (!tried && CALL(cuThreadExchangeStreamCaptureMode, &mode)) {
    ordinal = its_ordinal;
    ready = open_context();
    cuThreadExchangeStreamCaptureMode(&mode);
  }
  tried = true;
  pthread_mutex_unlock(&lock);
  if (ready && its_ordinal != ordinal)
    return violation("the mock reaches only one GPU of a process"), false;
  return ready;
}

// One copy keeps no order, but a stream does. So the data of each whole LL128 line goes ahead, and
// a second step brings everything, flags included. No step splits a word, which is all LL needs.
static bool queue_write(uintptr_t gpu, uintptr_t host, size_t size, bool by_kernel) {
  size_t head = -gpu % LINE, lines = size > head ? (size - head) / LINE : 0, data = LINE - FLAG;
  if (by_kernel)
    return (!lines || launch(gpu + head, host + head, data, lines * data)) &&
           launch(gpu, host, LINE, size);
  struct rows rows = {.from = {.type = TYPE_HOST, .host = host + head, .pitch = LINE},
                      .to = {.type = TYPE_DEVICE, .device = gpu + head, .pitch = LINE},
                      .width = data,
                      .height = lines};
  return (!lines || CALL(cuMemcpy2DAsync_v2, &rows, stream)) &&
         CALL(cuMemcpyHtoDAsync_v2, gpu, host, size, stream);
}

static bool queue_read(uintptr_t gpu, uintptr_t host, size_t size, bool by_kernel) {
  return by_kernel ? launch(host, gpu, LINE, size)
                   : CALL(cuMemcpyDtoHAsync_v2, host, gpu, size, stream);
}

bool cuda_copy(uintptr_t gpu, void *bytes, size_t size, bool write) {
  struct info info = look_up(gpu);
  if (info.type != TYPE_DEVICE)
    return violation("GPU memory at %#lx was freed while it was registered", gpu), false;
  int mode = CAPTURE_RELAXED;
  if (!CALL(cuThreadExchangeStreamCaptureMode, &mode) || !CALL(cuCtxPushCurrent_v2, context))
    return false;
  uintptr_t host = bounce + gpu % LINE;
  if (write) memcpy((void *)host, bytes, size);
  // The driver's copies wait for the context that owns the memory. A kernel does not.
  bool queued = (write ? queue_write : queue_read)(gpu, host, size, info.owner);
  bool done = CALL(cuStreamSynchronize, stream) && queued;
  if (!write) memcpy(bytes, (void *)host, size);
  void *popped;
  return CALL(cuCtxPopCurrent_v2, &popped) && done;
}
