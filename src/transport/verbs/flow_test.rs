//! Tests the queue pairs of new rails with an empty write each, before a link commits to them.

use std::time::{Duration, Instant};

use super::local_end::LocalEnd;
use crate::error::Result;
use crate::protocol::liveness::next_poll_interval;
use crate::protocol::rehash::Flow;
use crate::sys::verbs::bindings::*;
use crate::sys::verbs::{Rdma, WorkRequest};

/// Returns `None` if every queue pair has answered within `limit`. Otherwise it returns the flows of
/// those that have, and the rails must not be used, since a write is still under way.
pub(super) async fn run(ends: &[&LocalEnd], limit: Duration) -> Result<Option<Vec<Flow>>> {
    let (mut count, mut answered) = (0, Vec::new());
    for (queue, id) in ends.iter().flat_map(|end| &end.queues) {
        // The write takes no receive, and an adapter checks neither its address nor its key.
        let request = WorkRequest::from(Rdma {
            id: id.flow_label.into(),
            opcode: IBV_WR_RDMA_WRITE,
            flags: IBV_SEND_SIGNALED,
            immediate: 0,
            local: ibv_sge::default(),
            remote_address: 0,
            remote_key: 0,
        });
        // SAFETY: the request names no memory.
        unsafe { queue.pair.post(&mut [request]) }
            .map_err(|cause| queue.refused("post a write", cause))?;
        count += 1;
    }
    let (deadline, mut interval) = (Instant::now() + limit, Duration::ZERO);
    loop {
        // If this process is stopped after the poll, the time that passes must not count.
        let is_late = Instant::now() >= deadline;
        for end in ends {
            let (queue, route) = (&end.queues[0].0, end.local_port.route);
            queue.poll(&mut [ibv_wc::default(); 8], |completion| {
                let label = completion.wr_id as u32;
                answered.push(Flow { route, label });
                Ok(())
            })?;
        }
        if answered.len() == count || is_late {
            return Ok((answered.len() < count).then_some(answered));
        }
        interval = next_poll_interval(interval);
        ends[0].local_port.runtime.sleep(interval).await;
    }
}
