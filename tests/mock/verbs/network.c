// What the test has done to adapters and to the cables between them.
#include "mock.h"

// testkit/src/mock/network.rs writes this, and knows its layout. All processes name devices alike.
struct network {
  struct condition conditions[16];
  struct gap {
    char from[32], to[32];
  } gaps[64];
  struct firmware_fault {
    char device[32], call[24];
    _Atomic uint32_t delay_ms, code;
  } firmware_faults[32];
};

static struct network *network;

void open_network(void) { network = map_file("network", sizeof *network); }

struct condition *condition_of(const char *device) {
  static struct condition healthy;
  for (size_t i = 0; i < sizeof network->conditions / sizeof *network->conditions; i++)
    if (!strcmp(network->conditions[i].device, device)) return &network->conditions[i];
  return &healthy;
}

bool is_removed(struct ibv_context *context) {
  if (context_of(context)->removals == condition_of(context->device->name)->removals) return false;
  errno = EIO;
  return true;
}

int call_firmware(struct ibv_context *context, const char *call) {
  const char *device = context->device->name;
  for (size_t i = 0; i < sizeof network->firmware_faults / sizeof *network->firmware_faults; i++) {
    struct firmware_fault *fault = &network->firmware_faults[i];
    if (strcmp(fault->device, device) || strcmp(fault->call, call)) continue;
    if (fault->delay_ms || fault->code) record("firmware_fault call=%s device=%s", call, device);
    // The delay is read again each time, so that the test can end it.
    for (uint64_t start = now_ns(); (now_ns() - start) / 1000000 < fault->delay_ms;) usleep(2000);
    int code = fault->code;
    return code ? errno = code : 0;
  }
  return 0;
}

static bool can_transmit(const struct shared_qp *qp) {
  const struct condition *condition = condition_of(qp->device);
  return qp->removals == condition->removals && !condition->down &&
         (!condition->lid || condition->lid == qp->lid);
}

static bool are_apart(const char *from, const char *to) {
  for (size_t i = 0; i < sizeof network->gaps / sizeof *network->gaps; i++)
    if (!strcmp(network->gaps[i].from, from) && !strcmp(network->gaps[i].to, to)) return true;
  return false;
}

bool can_reach(const struct shared_qp *from, const struct shared_qp *to) {
  if (!can_transmit(from) || !can_transmit(to)) return false;
  // A queue pair that leads to itself needs no cable.
  if (from == to) return true;
  return !condition_of(from->device)->cut && !condition_of(to->device)->cut &&
         !are_apart(from->device, to->device) && !are_apart(to->device, from->device);
}

size_t spend_allowance(const struct qp *qp, size_t wanted) {
  struct condition *condition = condition_of(qp->shared->device);
  if (!condition->allowance || is_probe(qp)) return wanted;
  if (wanted > condition->allowance) wanted = condition->allowance;
  if (!(condition->allowance -= wanted)) {
    condition->cut = true;
    record("cut device=%s", condition->device);
  }
  return wanted;
}
