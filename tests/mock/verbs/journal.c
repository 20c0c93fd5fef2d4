// Records calls and violations for the test, and injects the faults that it asks for.
#include "mock.h"

// testkit/src/mock/fabric.rs writes this, and knows its layout.
struct control {
  uint32_t held;
  char unused[60];
  struct fault {
    char call[52];
    uint32_t skip, count, code;
  } faults[15];
};

char directory[512];
bool tracing;
static struct control *control;

void *map_file(const char *name, size_t size) {
  char path[600];
  snprintf(path, sizeof path, "%s/%s", directory, name);
  int fd = open(path, O_RDWR | O_CLOEXEC);
  void *mapped = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (mapped == MAP_FAILED) perror(path), abort();
  close(fd);
  return mapped;
}

void open_journal(void) {
  const char *given = getenv("MOCK_VERBS_FABRIC");
  if (!given) fputs("mock verbs: MOCK_VERBS_FABRIC is not set\n", stderr), abort();
  snprintf(directory, sizeof directory, "%s", given);
  tracing = getenv("MOCK_VERBS_TRACE");
  control = map_file("control", sizeof *control);
}

// Keeps no descriptor open, because tests count the plugin's.
static void append(const char *file, const char *format, va_list arguments) {
  int saved = errno;
  char path[600], line[1024];
  int length = sprintf(line, "%d ", self.pid);
  vsnprintf(line + length, sizeof line - length - 1, format, arguments);
  strcat(line, "\n");
  snprintf(path, sizeof path, "%s/%s", directory, file);
  int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (fd < 0 || write(fd, line, strlen(line)) < 0) dprintf(2, "mock verbs: %s: %s", file, line);
  if (fd >= 0) close(fd);
  errno = saved;
}

void record(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  append("calls", format, arguments);
  va_end(arguments);
}

int violation(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  append("violations", format, arguments);
  va_end(arguments);
  return errno = EINVAL;
}

bool usable(struct object *object, const char *call) {
  if (!object->alive) violation("%s: the object was already destroyed", call);
  return object->alive;
}

void retire(struct object *object) {
  object->alive = false;
  keep(object);
}

static int inject(const char *call, uint32_t qp_number) {
  for (size_t i = 0; i < sizeof control->faults / sizeof *control->faults; i++) {
    struct fault *fault = &control->faults[i];
    if (!fault->count || strcmp(fault->call, call)) continue;
    if (fault->skip) {
      fault->skip--;
      continue;
    }
    fault->count--;
    record("injected call=%s code=%u at=%lu id=%u", call, fault->code, now_ns(), qp_number);
    return errno = fault->code;
  }
  return 0;
}

int injected(const char *call) { return inject(call, 0); }

int injected_on(const struct qp *qp, const char *call) {
  if (!is_probe(qp)) return inject(call, qp->ibv.qp_num);
  char name[52];
  snprintf(name, sizeof name, "probe_%s", call);
  return inject(name, qp->ibv.qp_num);
}

bool fabric_held(void) { return *(volatile uint32_t *)&control->held; }
