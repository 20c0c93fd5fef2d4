// What the test has done to adapters, to their firmware, and to the cables between them.
#include "mock.h"

// testkit/src/mock/network.rs writes this, and knows its layout. All processes name devices alike.
struct network {
  struct condition conditions[32];
  struct gap {
    char from[32], to[32];
  } gaps[64];
  struct firmware_fault {
    char device[32], call[24];
    _Atomic uint32_t delay_ms, code;
  } firmware_faults[32];
  _Atomic uint64_t commands;  // The firmware commands of all devices and processes.
};
_Static_assert(sizeof(struct condition) == 128, "testkit and gpu_check write rows of this size");

static struct network *network;

void open_network(void) { network = map_file("network", sizeof *network); }

struct condition *condition_of(const char *device) {
  static struct condition healthy;
  for (size_t i = 0; i < sizeof network->conditions / sizeof *network->conditions; i++) {
    if (!network->conditions[i].device[0]) break;
    if (!strcmp(network->conditions[i].device, device)) return &network->conditions[i];
  }
  return &healthy;
}

bool is_removed(struct ibv_context *context) {
  if (context_of(context)->removals == condition_of(context->device->name)->removals) return false;
  errno = EIO;
  return true;
}

// The commands that Linux's mlx5 driver issues for a verb.
static unsigned commands_for(struct ibv_context *context, const char *call) {
  const struct port *port = context_of(context)->device->ports;
  if (!strcmp(call, "query_port")) return port->attr.link_layer == IBV_LINK_LAYER_ETHERNET ? 2 : 5;
  // The driver resets a queue pair before it destroys it.
  return !strcmp(call, "destroy_qp") ? 2 : 1;
}

// A PCI function has one queue of commands for all processes, and runs them one after another.
static void run_commands(struct condition *condition, unsigned count) {
  network->commands += count;
  uint64_t time = 1000ull * condition->command_us * count, free_at = condition->firmware_free_at;
  if (!time) return;
  uint64_t now, end;
  do {
    now = now_ns();
    end = (free_at > now ? free_at : now) + time;
  } while (!atomic_compare_exchange_weak(&condition->firmware_free_at, &free_at, end));
  while ((now = now_ns()) < end) usleep((end - now) / 1000);
}

int call_firmware(struct ibv_context *context, const char *call) {
  const char *device = context->device->name;
  struct condition *condition = condition_of(device);
  if (condition->firmware_hangs) record("firmware_fault call=%s device=%s", call, device);
  while (condition->firmware_hangs) usleep(2000);
  run_commands(condition, commands_for(context, call));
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

// RoCE takes the priority from the top three bits of the DSCP, as mlx5 does by default.
static unsigned priority_of(const struct shared_qp *qp) {
  const struct ibv_ah_attr *av = &qp->attr.ah_attr;
  return qp->link_layer == IBV_LINK_LAYER_ETHERNET ? av->grh.traffic_class >> 5 : av->sl;
}

static bool lets_through(const struct shared_qp *end, unsigned priority) {
  const struct condition *condition = condition_of(end->device);
  // Without a label, a driver derives one from the queue pair numbers.
  uint32_t label = end->attr.ah_attr.grh.flow_label ?: end->number * end->attr.dest_qp_num;
  if (condition->dead_spines >> label % 4 & 1) return false;
  return !condition->cut && !(condition->paused >> priority & 1);
}

bool can_reach(const struct shared_qp *from, const struct shared_qp *to) {
  if (!can_transmit(from) || !can_transmit(to)) return false;
  // A queue pair that leads to itself needs no cable.
  if (from == to) return true;
  if (from->number <= condition_of(from->device)->last_lost_qp && !is_probe(from->local))
    return false;
  return lets_through(from, priority_of(from)) && lets_through(to, priority_of(from)) &&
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
