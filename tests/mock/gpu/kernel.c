// The plugin's two kernels. A launch is checked, and becomes steps on its stream.
#include "driver.h"

enum { BATCH_ENTRIES = 64, BATCH_BLOCK = 16384 };

// A module has one function, and is also that function's handle. It is never freed.
struct module {
  struct context *context;
  enum mover kernel;
};

struct entry {
  uint64_t to, from, length;
};

static const char *const names[] = {[ROWS_KERNEL] = "copy_rows", [BATCH_KERNEL] = "copy_batch"};

int cuModuleLoadData(struct module **module, const char *source) {
  ENTER(context);
  bool rows = strstr(source, ".entry copy_rows("), batch = strstr(source, ".entry copy_batch(");
  if (rows == batch) return violation("%s: an unknown kernel", __func__);
  keep(*module = malloc(sizeof **module));
  **module = (struct module){context, rows ? ROWS_KERNEL : BATCH_KERNEL};
  record("cuda_load kernel=%s", names[(*module)->kernel]);
  return SUCCESS;
}

int cuModuleGetFunction(struct module **function, struct module *module, const char *name) {
  ENTER(context);
  if (module->context != context || strcmp(name, names[module->kernel]))
    return violation("no kernel %s", name);
  *function = module;
  return SUCCESS;
}

static int copy_rows(struct context *context, struct stream *stream, uint64_t threads,
                     void **parameters) {
  uintptr_t to = *(uintptr_t *)parameters[0], from = *(uintptr_t *)parameters[1];
  uint32_t width = *(uint32_t *)parameters[2], length = *(uint32_t *)parameters[3];
  uint32_t unit = *(uint32_t *)parameters[4];
  if (unit != ((to | from | width | length) % 8 ? 1 : 8))
    return violation("%s: units of %u are misaligned, or tear words", __func__, unit);
  if (threads * unit < length) return violation("%s: too few threads", __func__);
  struct step step = {ROWS_KERNEL, to, from, length, width, LINE};
  return queue(__func__, context, stream, step);
}

// Blocks run in no set order, so the last entry goes first.
static int copy_batch(struct context *context, struct stream *stream, uint64_t blocks,
                      unsigned count, const struct entry *entries) {
  if (count > BATCH_ENTRIES) return violation("%s: %u entries are too many", __func__, count);
  for (const struct entry *e = entries + count; e-- > entries;) {
    if (blocks * BATCH_BLOCK < e->length) return violation("%s: too few blocks", __func__);
    struct step step = {BATCH_KERNEL, e->to, e->from, e->length, LINE, LINE};
    if (e->length) TRY(queue(__func__, context, stream, step));
  }
  if (tracing()) record("cuda_batch entries=%u", count);
  return SUCCESS;
}

int cuLaunchKernel(struct module *function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                   unsigned threads, unsigned threads_y, unsigned threads_z, unsigned shared,
                   struct stream *stream, void **parameters, void **extra) {
  ENTER(context);
  if (function->context != context)
    return violation("%s: the kernel is another context's", __func__);
  bool rows = function->kernel == ROWS_KERNEL;
  if (!blocks || !blocks_y || !threads) return violation("%s: the grid is empty", __func__);
  if ((rows ? blocks_y : 1) * blocks_z * threads_y * threads_z != 1 || threads > 1024 || shared ||
      extra)
    return violation("%s: the kernel has another shape", __func__);
  return rows ? copy_rows(context, stream, (uint64_t)blocks * threads, parameters)
              : copy_batch(context, stream, blocks, blocks_y, parameters[0]);
}
