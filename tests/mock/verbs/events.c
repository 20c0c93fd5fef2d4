// Asynchronous events. Each context reads a named pipe, to which peers and the test can write.
#include "mock.h"

// testkit/src/mock/fabric.rs knows this layout. The element is a port, a queue pair's number, or
// for a completion queue the number of a queue pair that receives into it.
struct message {
  uint32_t type, element;
};

static void pipe_path(char path[static 600], uint32_t context) {
  snprintf(path, 600, "%s/events-%u", directory, context);
}

int open_events(struct context *context) {
  char path[600];
  pipe_path(path, context->id);
  return mkfifo(path, 0600) ? -1 : open(path, O_RDWR | O_CLOEXEC);
}

void close_events(struct context *context) {
  char path[600];
  pipe_path(path, context->id);
  unlink(path);
  close(context->verbs.context.async_fd);
}

void raise_event(uint32_t context, enum ibv_event_type type, uint32_t element) {
  char path[600];
  pipe_path(path, context);
  // The pipe is opened for reading too, so that a dead owner cannot cause SIGPIPE.
  int fd = open(path, O_RDWR | O_NONBLOCK | O_CLOEXEC);
  if (fd < 0) return;
  struct message message = {type, element};
  if (write(fd, &message, sizeof message) < 0) violation("events are never read");
  close(fd);
}

static bool concerns_qp(enum ibv_event_type type) {
  return (type >= IBV_EVENT_QP_FATAL && type <= IBV_EVENT_PATH_MIG_ERR) ||
         type == IBV_EVENT_QP_LAST_WQE_REACHED;
}

// Returns false if the event's object is gone: the kernel withdraws such events.
static bool deliver(struct context *context, struct message message,
                    struct ibv_async_event *event) {
  LOCKED;
  *event = (struct ibv_async_event){.event_type = message.type};
  if (concerns_qp(message.type) || message.type == IBV_EVENT_CQ_ERR) {
    struct shared_qp *qp = find_qp(message.element);
    if (!qp || qp->context != context->id) return false;
    if (message.type == IBV_EVENT_CQ_ERR) {
      event->element.cq = qp->local->ibv.recv_cq;
      ((struct cq *)event->element.cq)->object.unacked_events++;
    } else {
      event->element.qp = &qp->local->ibv;
      qp->local->object.unacked_events++;
    }
  } else {
    event->element.port_num = message.element;
  }
  record("get_async_event type=%u element=%u", message.type, message.element);
  return true;
}

int ibv_get_async_event(struct ibv_context *ibv, struct ibv_async_event *event) {
  struct context *context = context_of(ibv);
  if (!usable(&context->object, "get_async_event")) return -1;
  struct message message;
  do {
    if (read(ibv->async_fd, &message, sizeof message) != sizeof message) return -1;
  } while (!deliver(context, message, event));
  return 0;
}

void ibv_ack_async_event(struct ibv_async_event *event) {
  LOCKED;
  struct object *object = NULL;
  if (concerns_qp(event->event_type)) object = &((struct qp *)event->element.qp)->object;
  if (event->event_type == IBV_EVENT_CQ_ERR) object = &((struct cq *)event->element.cq)->object;
  if (object && --object->unacked_events < 0) violation("ack_async_event: acknowledged twice");
  record("ack_async_event type=%u", event->event_type);
}

// The real library waits for ever. The caller holds the lock, which is released during the wait.
void await_acks(struct object *object, const char *call) {
  for (int waited_ms = 0; object->unacked_events > 0; waited_ms++) {
    if (waited_ms == 2000) {
      violation("%s: would hang on an event that was never acknowledged", call);
      return;
    }
    unlock_fabric(NULL);
    usleep(1000);
    lock_fabric();
  }
}

const char *ibv_event_type_str(enum ibv_event_type type) {
  switch (type) {
    case IBV_EVENT_CQ_ERR: return "CQ error";
    case IBV_EVENT_QP_FATAL: return "local work queue catastrophic error";
    case IBV_EVENT_QP_ACCESS_ERR: return "local access violation work queue error";
    case IBV_EVENT_DEVICE_FATAL: return "local catastrophic error";
    case IBV_EVENT_PORT_ACTIVE: return "port active";
    case IBV_EVENT_PORT_ERR: return "port error";
    case IBV_EVENT_GID_CHANGE: return "GID table change";
    default: return "other event";
  }
}
