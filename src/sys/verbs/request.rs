//! Work requests for a send queue.

use std::ptr;

use super::bindings::*;

/// An RDMA write or read of one range.
pub struct Rdma {
    pub id: u64,
    pub opcode: ibv_wr_opcode,
    pub flags: u32,
    /// The immediate value, in network byte order.
    pub immediate: u32,
    pub local: ibv_sge,
    pub remote_address: u64,
    pub remote_key: u32,
}

/// A reusable send request. Most of its fields stay zero, so the data calls keep one and refill it.
#[derive(Default)]
pub struct WorkRequest {
    raw: ibv_send_wr,
    local: ibv_sge,
}

// SAFETY: the request's pointers are set and used only within one post.
unsafe impl Send for WorkRequest {}

impl WorkRequest {
    #[inline(always)]
    pub fn set(&mut self, rdma: Rdma) {
        let raw = &mut self.raw;
        raw.wr_id = rdma.id;
        raw.opcode = rdma.opcode;
        raw.send_flags = rdma.flags;
        raw.__bindgen_anon_1.imm_data = rdma.immediate;
        raw.wr.rdma.remote_addr = rdma.remote_address;
        raw.wr.rdma.rkey = rdma.remote_key;
        // Some adapters read a length of 0 as 2 GiB.
        raw.num_sge = (rdma.local.length > 0).into();
        self.local = rdma.local;
    }

    /// Sets the immediate value, which is in network byte order.
    #[inline(always)]
    pub fn set_immediate(&mut self, immediate: u32) {
        self.raw.__bindgen_anon_1.imm_data = immediate;
    }

    /// Asks for a completion with that id.
    #[inline(always)]
    pub fn signal(&mut self, id: u64) {
        self.raw.send_flags |= IBV_SEND_SIGNALED;
        self.raw.wr_id = id;
    }

    /// Links the requests in order, and returns the first.
    #[inline(always)]
    pub(super) fn chain(requests: &mut [Self]) -> *mut ibv_send_wr {
        let link = |next, request: &mut Self| {
            request.raw.next = next;
            request.raw.sg_list = &raw mut request.local;
            &raw mut request.raw
        };
        requests.iter_mut().rev().fold(ptr::null_mut(), link)
    }
}

impl From<Rdma> for WorkRequest {
    fn from(rdma: Rdma) -> Self {
        let mut request = Self::default();
        request.set(rdma);
        request
    }
}
