// Streams of the application's. Each has a thread that takes its steps in order, and a short queue
// that blocks its caller when it is full, as the driver's longer one does.
#include "driver.h"

enum { MAX_QUEUED = 128, PAUSE_US = 50 };

struct task {
  enum { WAIT, WRITE, COPY } kind;
  // A word's address is in `to`, and its value in `from`.
  uint64_t to, from;
  size_t size;
};

struct app_stream {
  pthread_mutex_t lock;
  pthread_cond_t changed;
  struct task tasks[MAX_QUEUED];
  unsigned queued, finished;
  bool held, capturing;
};

// GPU memory is checked as it is copied, and the application's pages are counted as in use.
static int use(const char *call, uintptr_t address, size_t size, int change) {
  return is_registered(address, size) ? use_registered(call, address, size, change) : SUCCESS;
}

static char *bytes_at(uintptr_t address, size_t size) {
  return is_registered(address, size) ? (char *)address : alias_of(address, size);
}

// A word stops counting as in use before it is written: whoever sees the value may unregister it.
static void carry_out(struct task task) {
  uint64_t *word = (uint64_t *)task.to;
  if (task.kind == WAIT)
    while ((int64_t)(__atomic_load_n(word, __ATOMIC_ACQUIRE) - task.from) < 0) usleep(PAUSE_US);
  if (task.kind == COPY) {
    read_lock_heap();
    char *to = bytes_at(task.to, task.size), *from = bytes_at(task.from, task.size);
    if (to && from) memcpy(to, from, task.size);
    unlock_heap();
    if (!to || !from) violation("memory was freed before a stream had copied it");
    use(__func__, task.from, task.size, -1);
  }
  use(__func__, task.to, task.size, -1);
  if (task.kind == WRITE) __atomic_store_n(word, task.from, __ATOMIC_RELEASE);
}

static void *run(void *argument) {
  struct app_stream *stream = argument;
  pthread_mutex_lock(&stream->lock);
  for (;;) {
    while (stream->held || stream->finished == stream->queued)
      pthread_cond_wait(&stream->changed, &stream->lock);
    struct task task = stream->tasks[stream->finished % MAX_QUEUED];
    pthread_mutex_unlock(&stream->lock);
    carry_out(task);
    pthread_mutex_lock(&stream->lock);
    stream->finished++;
    pthread_cond_broadcast(&stream->changed);
  }
  return NULL;
}

static int enqueue(const char *call, struct app_stream *stream, struct task task) {
  if (!stream) return violation("%s: the default stream is not modelled", call);
  if (stream->capturing) return violation("%s: a graph would replay it", call);
  LOCK(&stream->lock);
  while (stream->queued - stream->finished == MAX_QUEUED)
    pthread_cond_wait(&stream->changed, &stream->lock);
  stream->tasks[stream->queued++ % MAX_QUEUED] = task;
  pthread_cond_broadcast(&stream->changed);
  return SUCCESS;
}

static int enter_application(const char *call, struct context **context) {
  TRY(enter_any(call, context));
  return (*context)->primary ? SUCCESS : violation("%s: the stream is another context's", call);
}

static int enqueue_on_word(const char *call, struct app_stream *stream, struct task task, unsigned flags) {
  struct context *context;
  TRY(enter_application(call, &context));
  if (flags || task.to % 8) return violation("%s: flags, or a misaligned word", call);
  TRY(use_registered(call, task.to, task.size, 1));
  return enqueue(call, stream, task);
}

int cuStreamWaitValue64_v2(struct app_stream *stream, uintptr_t word, uint64_t value, unsigned flags) {
  return enqueue_on_word(__func__, stream, (struct task){WAIT, word, value, 8}, flags);
}

int cuStreamWriteValue64_v2(struct app_stream *stream, uintptr_t word, uint64_t value, unsigned flags) {
  return enqueue_on_word(__func__, stream, (struct task){WRITE, word, value, 8}, flags);
}

// With pageable memory the call would block, so that is a violation.
int cuMemcpyAsync(uintptr_t to, uintptr_t from, size_t size, struct app_stream *stream) {
  struct context *context;
  TRY(enter_application(__func__, &context));
  if (!is_registered(to, size)) TRY(check_access(__func__, context, to, size, true));
  if (!is_registered(from, size)) TRY(check_access(__func__, context, from, size, false));
  TRY(use(__func__, to, size, 1) ?: use(__func__, from, size, 1));
  return enqueue(__func__, stream, (struct task){COPY, to, from, size});
}

int cuStreamIsCapturing(struct app_stream *stream, int *status) {
  struct context *context;
  TRY(enter_application(__func__, &context));
  *status = stream && stream->capturing;
  return SUCCESS;
}

// The stream lasts as long as the process.
struct app_stream *mock_gpu_create_stream(void) {
  struct app_stream *stream = calloc(1, sizeof *stream);
  pthread_mutex_init(&stream->lock, NULL);
  pthread_cond_init(&stream->changed, NULL);
  pthread_t thread;
  if (pthread_create(&thread, NULL, run, stream)) abort();
  pthread_detach(thread);
  return stream;
}

void mock_gpu_hold_stream(struct app_stream *stream, bool held) {
  LOCK(&stream->lock);
  stream->held = held;
  pthread_cond_broadcast(&stream->changed);
}

void mock_gpu_capture_stream(struct app_stream *stream, bool capturing) { stream->capturing = capturing; }

int mock_gpu_queued_steps(struct app_stream *stream) {
  LOCK(&stream->lock);
  return stream->queued - stream->finished;
}
