// Posting work. A slot stays taken until a completion at or after it has been polled.
#include "mock.h"

#include <sys/uio.h>

// An adapter fetches data some time after the post, so a buffer reused at once is sent corrupt.
enum { FETCH_DELAY_NS = 20000 };

static int check_send(struct qp *qp, const struct ibv_send_wr *wr) {
  const struct ibv_qp_cap *cap = &qp->init.cap;
  const struct ibv_qp_attr *attr = &qp->shared->attr;
  bool read = wr->opcode == IBV_WR_RDMA_READ;
  if (attr->qp_state != IBV_QPS_RTS && attr->qp_state != IBV_QPS_ERR)
    return violation("post_send: the queue pair is in state %d", attr->qp_state);
  if (qp->posted - qp->freed == cap->max_send_wr)
    return violation("post_send: the send queue of %u is full", cap->max_send_wr), ENOMEM;
  if (!read && wr->opcode != IBV_WR_RDMA_WRITE && wr->opcode != IBV_WR_RDMA_WRITE_WITH_IMM)
    return violation("post_send: opcode %d is not modelled", wr->opcode);
  if (wr->num_sge < 0 || (uint32_t)wr->num_sge > cap->max_send_sge)
    return violation("post_send: %d scatter entries", wr->num_sge);
  if (wr->send_flags & ~(IBV_SEND_FENCE | IBV_SEND_SIGNALED | IBV_SEND_SOLICITED | IBV_SEND_INLINE))
    return violation("post_send: flags %#x", wr->send_flags);
  if (read && wr->send_flags & IBV_SEND_INLINE)
    return violation("post_send: a read cannot be inline");
  if (read && attr->qp_state == IBV_QPS_RTS && !attr->max_rd_atomic)
    return violation("post_send: a read with max_rd_atomic 0");
  return injected_on(qp, "post_send");
}

static bool try_copy(void *to, void *from, size_t size) {
  struct iovec here = {to, size}, there = {from, size};
  if (!size || process_vm_readv(self.pid, &here, 1, &there, 1, 0) == (ssize_t)size) return true;
  // The kernel cannot follow every mapping that the driver makes of host memory.
  return cuda_residence((uintptr_t)from) == PINNED && memcpy(to, from, size);
}

static int copy_inline(struct qp *qp, struct send *send) {
  uint32_t limit = qp->init.cap.max_inline_data;
  if (send->length > limit)
    return violation("post_send: %lu inline bytes exceed the limit of %u", send->length, limit),
           ENOMEM;
  char *copy = qp->inline_data + (send - qp->sends) * limit, *to = copy;
  for (int i = 0; i < send->wr.num_sge; to += send->sges[i++].length)
    if (!try_copy(to, (void *)send->sges[i].addr, send->sges[i].length))
      return violation("post_send: the processor cannot read the inline data");
  send->sges[0] = (struct ibv_sge){(uintptr_t)copy, send->length, 0};
  return 0;
}

static int check_local_keys(struct qp *qp, const struct send *send) {
  unsigned access = send->wr.opcode == IBV_WR_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
  for (const struct ibv_sge *sge = send->sges; sge < send->sges + send->wr.num_sge; sge++) {
    struct place backing;
    if (!sge->length) continue;
    enum key_check check =
        resolve_key(sge->lkey, false, qp->shared->pd, access, sge->addr, sge->length, &backing);
    if (check == KEY_REVOKED) violation("post_send: lkey %u was deregistered", sge->lkey);
    if (check != KEY_OK) return EINVAL;
  }
  return 0;
}

static int enqueue(struct qp *qp, const struct ibv_send_wr *wr, int place_in_chain) {
  int error = check_send(qp, wr);
  if (error) return error;
  struct send *send = &qp->sends[qp->posted % qp->init.cap.max_send_wr];
  *send = (struct send){.wr = *wr};
  if (qp->init.sq_sig_all) send->wr.send_flags |= IBV_SEND_SIGNALED;
  for (int i = 0; i < wr->num_sge; i++) send->length += (send->sges[i] = wr->sg_list[i]).length;
  struct port *port = find_port(context_of(qp->ibv.context)->device, qp->shared->attr.port_num);
  if (send->length > port->attr.max_msg_sz)
    return violation("post_send: %lu bytes exceed the port's limit", send->length);

  uint64_t source = send->sges[0].addr;
  bool is_inline = wr->send_flags & IBV_SEND_INLINE,
       signalled = send->wr.send_flags & IBV_SEND_SIGNALED;
  if ((error = is_inline ? copy_inline(qp, send) : check_local_keys(qp, send))) return error;
  if (!is_inline) send->not_before = now_ns() + FETCH_DELAY_NS;
  qp->posted++;
  if (tracing)
    record(
        "post_send id=%u opcode=%d length=%lu inline=%d signalled=%d chained=%d local=%lu "
        "remote=%lu rkey=%u depth=%lu probe=%d",
        qp->ibv.qp_num, wr->opcode, send->length, is_inline, signalled, place_in_chain, source,
        (uint64_t)wr->wr.rdma.remote_addr, wr->wr.rdma.rkey, qp->posted - qp->freed, is_probe(qp));
  return 0;
}

int post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
  LOCKED;
  struct qp *qp = (struct qp *)ibv;
  if (!usable(&qp->object, "post_send")) return *bad = wr, EINVAL;
  int error = 0;
  for (int place = 0; wr && !(error = enqueue(qp, wr, place)); place++) wr = wr->next;
  if (error) *bad = wr;
  run_send_queue(qp);
  if (qp->executed < qp->posted) adapter_schedule(qp);
  return error;
}

static int enqueue_receive(struct qp *qp, const struct ibv_recv_wr *wr) {
  struct shared_qp *shared = qp->shared;
  if (!usable(&qp->object, "post_recv")) return EINVAL;
  if (shared->attr.qp_state == IBV_QPS_RESET)
    return violation("post_recv: the queue pair is in RESET");
  if (wr->num_sge < 0 || (uint32_t)wr->num_sge > qp->init.cap.max_recv_sge)
    return violation("post_recv: %d scatter entries", wr->num_sge);
  if (shared->recv_posted - shared->recv_freed == shared->recv_depth)
    return violation("post_recv: the receive queue of %u is full", shared->recv_depth), ENOMEM;
  if (injected_on(qp, "post_recv")) return errno;
  ((uint64_t *)shared_at(shared->recv_ring))[shared->recv_posted % shared->recv_depth] = wr->wr_id;
  shared->recv_posted++;
  if (shared->attr.qp_state == IBV_QPS_ERR) enter_error(shared);
  return 0;
}

int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad) {
  LOCKED;
  for (; wr; wr = wr->next) {
    int error = enqueue_receive((struct qp *)ibv, wr);
    if (error) return *bad = wr, error;
  }
  return 0;
}
