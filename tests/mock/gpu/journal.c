// Records libcuda's calls and violations in the mock fabric's files, and injects faults.
#include "driver.h"

bool shut_down;
static const char *_Atomic failing_call = "";
static _Atomic int failing_code;
static const char *_Atomic slow_call = "";
static _Atomic unsigned slow_ms;
static _Atomic int delayed_calls;

static bool append(const char *file, const char *format, va_list arguments) {
  const char *directory = getenv("MOCK_VERBS_FABRIC");
  if (!directory) return false;
  char path[600], line[512];
  int length = sprintf(line, "%d ", getpid());
  vsnprintf(line + length, sizeof line - length - 1, format, arguments);
  strcat(line, "\n");
  snprintf(path, sizeof path, "%s/%s", directory, file);
  int fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
  if (fd < 0) return false;
  bool written = write(fd, line, strlen(line)) > 0;
  close(fd);
  return written;
}

bool tracing(void) { return getenv("MOCK_VERBS_TRACE"); }

void record(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  append("calls", format, arguments);
  va_end(arguments);
}

int violation(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  bool noted = append("violations", format, arguments);
  va_end(arguments);
  if (!noted) {
    va_start(arguments, format);
    dprintf(2, "mock CUDA: "), vdprintf(2, format, arguments), dprintf(2, "\n");
    abort();
  }
  return INVALID_VALUE;
}

int injected(const char *call) {
  if (shut_down) return DEINITIALIZED;
  if (slow_ms && !strcmp(call, slow_call)) {
    delayed_calls++;
    record("cuda_delayed call=%s", call);
    for (unsigned ms = 0; ms < slow_ms; ms++) usleep(1000);
    delayed_calls--;
  }
  int code = strcmp(call, failing_call) ? SUCCESS : failing_code;
  if (code) record("cuda_injected call=%s code=%d", call, code);
  return code;
}

void mock_gpu_fail(const char *call, int code) {
  failing_call = call;
  failing_code = code;
}

void mock_gpu_delay(const char *call, unsigned milliseconds) {
  slow_call = call;
  slow_ms = milliseconds;
}

int mock_gpu_delayed_calls(void) { return delayed_calls; }

void mock_gpu_shut_down(void) { shut_down = true; }

int cuGetErrorName(int code, const char **name) {
#define NAMED(error) \
  case error: return *name = "CUDA_ERROR_" #error, SUCCESS
  switch (code) {
    NAMED(INVALID_VALUE);
    NAMED(OUT_OF_MEMORY);
    NAMED(DEINITIALIZED);
    NAMED(NO_DEVICE);
    NAMED(INVALID_DEVICE);
    NAMED(PEER_ACCESS_UNSUPPORTED);
    NAMED(NOT_FOUND);
    NAMED(PEER_ACCESS_ALREADY_ENABLED);
    NAMED(NOT_SUPPORTED);
    case MAP_FAILURE: return *name = "CUDA_ERROR_MAP_FAILED", SUCCESS;
    case SUCCESS: return *name = "CUDA_SUCCESS", SUCCESS;
    default: return *name = NULL, INVALID_VALUE;
  }
}
