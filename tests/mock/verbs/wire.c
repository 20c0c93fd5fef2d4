// Carrying out work requests, as the two adapters and the network between them would.
#include "mock.h"

#include <sys/uio.h>

enum {
  AGAIN = -1,       // In place of a completion status: not finished yet.
  BURST = 1 << 20,  // Bytes moved in one turn, so that a large message is seen half done.
  RETRY_NS = 200000,
  MAX_RETRY_NS = 50000000,
  FLAG = 8,
  SHORT_LINE = 64,
  TEAR_US = 200,  // How long a reordered write stays torn.
  PACKET = 4096,
};

bool is_running(const struct owner *owner) {
  if (owner->pid == self.pid && owner->cookie == self.cookie) return true;
  uint64_t cookie = 0;
  struct iovec here = {&cookie, sizeof cookie},
               there = {(void *)owner->cookie_address, sizeof cookie};
  if (process_vm_readv(owner->pid, &here, 1, &there, 1, 0) < 0 &&
      (errno == EPERM || errno == ENOSYS))
    violation("this system forbids process_vm_readv on process %d, which the mock needs",
              owner->pid);
  return cookie == owner->cookie;
}

// As on hardware, a missing response becomes an error only after every retry has timed out.
static int no_response(struct qp *qp, struct send *send, uint64_t now) {
  const struct ibv_qp_attr *attr = &qp->shared->attr;
  if (!send->stalled_since) send->stalled_since = now;
  if (attr->timeout &&
      now - send->stalled_since >= (4096ull << attr->timeout) * (attr->retry_cnt + 1))
    return IBV_WC_RETRY_EXC_ERR;
  // The retries slow down, or a hundred stalled processes would take every core.
  uint64_t pause = RETRY_NS + (now - send->stalled_since) / 2;
  send->not_before = now + (pause < MAX_RETRY_NS ? pause : MAX_RETRY_NS);
  return AGAIN;
}

static int receiver_not_ready(struct qp *qp, struct send *send, uint64_t now) {
  unsigned limit = qp->shared->attr.rnr_retry;
  if (!send->rnr_naks++) record("receiver_not_ready id=%u", qp->ibv.qp_num);
  if (limit != 7 && send->rnr_naks > limit) return IBV_WC_RNR_RETRY_EXC_ERR;
  send->not_before = now + RETRY_NS;
  return AGAIN;
}

static int remote_access_error(struct shared_qp *peer) {
  enter_error(peer);
  raise_event(peer->context, IBV_EVENT_QP_ACCESS_ERR, peer->number);
  return IBV_WC_REM_ACCESS_ERR;
}

static bool copy_remote(pid_t pid, struct place place, void *bytes, size_t size, bool write) {
  if (place.relay) return relay_copy(place, bytes, size, write);
  struct iovec here = {bytes, size}, there = {(void *)place.address, size};
  return (write ? process_vm_writev : process_vm_readv)(pid, &here, 1, &there, 1, 0) ==
         (ssize_t)size;
}

// Lets the last word of every 64 bytes land first, which is the flag of an LL128 line of either
// length.
static bool write_flags_first(pid_t peer, struct place remote, const char *bytes, size_t size) {
  static char torn[BURST];
  if (!copy_remote(peer, remote, torn, size, false)) return false;
  for (size_t end = SHORT_LINE - remote.address % SHORT_LINE; end <= size; end += SHORT_LINE)
    if (end >= FLAG) memcpy(torn + end - FLAG, bytes + end - FLAG, FLAG);
  if (!copy_remote(peer, remote, torn, size, true)) return false;
  usleep(TEAR_US);
  return true;
}

static bool write_remote(pid_t peer, struct place remote, void *bytes, size_t size) {
  if (remote.gpu_path == GPU_PATH_BROKEN || remote.gpu_path == GPU_PATH_LOSES_WRITES) return true;
  return (remote.gpu_path != GPU_PATH_REORDERS || write_flags_first(peer, remote, bytes, size)) &&
         copy_remote(peer, remote, bytes, size, true);
}

static bool move(struct place local, pid_t peer, struct place remote, size_t size, bool read) {
  if (!local.address || !remote.address) return true;
  if (!local.relay)
    return read ? copy_remote(peer, remote, (void *)local.address, size, false)
                : write_remote(peer, remote, (void *)local.address, size);
  static char packets[RELAY_BYTES];
  if (read)
    return copy_remote(peer, remote, packets, size, false) &&
           relay_copy(local, packets, size, true);
  return relay_copy(local, packets, size, false) && write_remote(peer, remote, packets, size);
}

// Adaptive routing reorders the packets of plain writes. A write with an immediate keeps its place,
// unless the queue pairs were made for out-of-order placement.
static bool may_reorder(const struct qp *qp, const struct send *send) {
  if (!qp->shared->adaptive_routing || send->wr.num_sge != 1) return false;
  return send->wr.opcode == IBV_WR_RDMA_WRITE ||
         (send->wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM && qp->shared->out_of_order);
}

static int move_burst(struct qp *qp, struct shared_qp *peer, struct send *send, uint64_t now) {
  const struct ibv_send_wr *wr = &send->wr;
  bool read = wr->opcode == IBV_WR_RDMA_READ;
  const struct ibv_sge *sge = send->sges;
  uint64_t within = send->moved;
  while (within >= sge->length) within -= sge++->length;

  struct place local = {.address = sge->addr}, remote;
  if (!(wr->send_flags & IBV_SEND_INLINE) &&
      (condition_of(qp->shared->device)->keyless ||
       resolve_key(sge->lkey, false, qp->shared->pd, 0, sge->addr, sge->length, &local)))
    return IBV_WC_LOC_PROT_ERR;
  if (local.gpu_path == GPU_PATH_BROKEN) return IBV_WC_LOC_PROT_ERR;
  unsigned access = read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
  if (condition_of(peer->device)->keyless ||
      resolve_key(wr->wr.rdma.rkey, true, peer->pd, access, wr->wr.rdma.remote_addr, send->length,
                  &remote))
    return remote_access_error(peer);

  if (read && remote.gpu_path == GPU_PATH_BROKEN) return remote_access_error(peer);

  bool relayed = local.relay || remote.relay;
  size_t burst = relayed ? RELAY_BYTES : BURST, left = sge->length - within;
  size_t size = spend_allowance(qp, left < burst ? left : burst);
  uint64_t at = send->moved;
  if (may_reorder(qp, send)) {
    // The last packets land first, and each lands whole.
    at = within = (left - size + PACKET - 1) / PACKET * PACKET;
    size = at < left ? left - at : 0;
    if (tracing && at && size) record("reordered id=%u offset=%lu", qp->ibv.qp_num, at);
  }
  if (!move(advanced(local, within), peer->owner.pid, advanced(remote, at), size, read)) {
    if (!is_running(&peer->owner)) return no_response(qp, send, now);
    // A relay reports its own violations.
    if (!relayed)
      violation("queue pair %u touched memory that was unmapped while registered", qp->ibv.qp_num);
    return remote_access_error(peer);
  }
  send->moved += size;
  // One step for each burst is enough to show that packets arrive.
  peer->attr.rq_psn = qp->shared->attr.sq_psn = (peer->attr.rq_psn + 1) & 0xffffff;
  return send->moved < send->length ? AGAIN : IBV_WC_SUCCESS;
}

// Lets the next write that has bytes land ahead of the oldest request. Completions stay in order.
static int overtake(struct qp *qp, struct shared_qp *peer, uint64_t now) {
  for (uint64_t i = qp->executed + 1; i < qp->posted; i++) {
    struct send *send = &qp->sends[i % qp->init.cap.max_send_wr];
    if (!send->length) continue;
    if (!may_reorder(qp, send) || send->moved == send->length || now < send->not_before) break;
    if (tracing && !send->moved) record("overtaken id=%u", qp->ibv.qp_num);
    return move_burst(qp, peer, send, now) ?: AGAIN;
  }
  return IBV_WC_SUCCESS;
}

static void deliver_immediate(struct qp *qp, struct shared_qp *peer, const struct send *send) {
  struct ibv_wc wc = {
      .wr_id = ((uint64_t *)shared_at(peer->recv_ring))[peer->recv_taken++ % peer->recv_depth],
      .opcode = IBV_WC_RECV_RDMA_WITH_IMM,
      .byte_len = send->length,
      .imm_data = send->wr.imm_data,
      .qp_num = peer->number,
      .src_qp = qp->ibv.qp_num,
      .wc_flags = IBV_WC_WITH_IMM,
  };
  complete(shared_at(peer->recv_cq), (struct completion){wc, true, peer->recv_taken});
}

static int transmit(struct qp *qp, struct send *send, uint64_t now) {
  struct shared_qp *peer = find_qp(qp->shared->attr.dest_qp_num);
  if (!peer || peer->attr.qp_state == IBV_QPS_RESET || peer->attr.qp_state == IBV_QPS_ERR ||
      !can_reach(qp->shared, peer) || !is_running(&peer->owner))
    return no_response(qp, send, now);
  send->stalled_since = 0;
  if (!path_is_right(qp->shared, peer)) return IBV_WC_RETRY_EXC_ERR;

  bool read = send->wr.opcode == IBV_WR_RDMA_READ,
       immediate = send->wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  if (!(peer->attr.qp_access_flags & (read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE)) ||
      (read && !peer->attr.max_dest_rd_atomic)) {
    violation("queue pair %u does not allow remote %s", peer->number, read ? "reads" : "writes");
    return remote_access_error(peer);
  }
  if (immediate && peer->recv_taken == peer->recv_posted) return receiver_not_ready(qp, send, now);
  if (immediate && !send->has_started && injected_on(qp, "placement")) {
    // The adapter has acknowledged the write, and dies with it and its completion still inside.
    peer->attr.qp_state = IBV_QPS_ERR;
    return IBV_WC_SUCCESS;
  }
  int status = send->has_started ? 0 : injected_on(qp, read ? "read" : "completion");
  send->has_started = true;
  if (!status && !read) status = overtake(qp, peer, now);
  if (!status && send->moved < send->length) status = move_burst(qp, peer, send, now);
  if (!status && immediate) deliver_immediate(qp, peer, send);
  return status ?: immediate ? injected_on(qp, "acknowledgement") : IBV_WC_SUCCESS;
}

static bool is_held(const struct qp *qp, const struct send *send) {
  return fabric_held() ||
         (send->wr.opcode == IBV_WR_RDMA_READ && condition_of(qp->shared->device)->holds_reads);
}

// A request that has come to the head of its queue waits for as long as its bytes would take.
static void pace(const struct qp *qp, struct send *send, uint64_t now) {
  uint64_t rate = condition_of(qp->shared->device)->flow_rate;
  if (!rate || send->is_paced) return;
  send->is_paced = true;
  send->not_before = now + send->length * 1000000000 / (rate << 10);
}

void run_send_queue(struct qp *qp) {
  uint64_t now = now_ns();
  while (qp->executed < qp->posted) {
    struct send *send = &qp->sends[qp->executed % qp->init.cap.max_send_wr];
    int status = IBV_WC_WR_FLUSH_ERR;
    if (qp->shared->attr.qp_state != IBV_QPS_ERR) {
      pace(qp, send, now);
      if (is_held(qp, send)) send->not_before = now + RETRY_NS;
      if (now < send->not_before || (status = transmit(qp, send, now)) == AGAIN) return;
      if (status) record("failed_completion id=%u status=%d", qp->ibv.qp_num, status);
    }
    qp->executed++;
    if (status || send->wr.send_flags & IBV_SEND_SIGNALED) {
      struct ibv_wc wc = {.wr_id = send->wr.wr_id,
                          .status = status,
                          .qp_num = qp->ibv.qp_num,
                          .opcode = IBV_WC_RDMA_WRITE};
      if (send->wr.opcode == IBV_WR_RDMA_READ)
        wc.opcode = IBV_WC_RDMA_READ, wc.byte_len = send->length;
      complete(((struct cq *)qp->ibv.send_cq)->shared,
               (struct completion){wc, false, qp->executed});
    }
    if (status) enter_error(qp->shared);
  }
}
