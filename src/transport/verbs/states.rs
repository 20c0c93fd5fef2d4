//! The attributes that take a queue pair from reset to ready.

use std::io;
use std::net::Ipv6Addr;

use super::Queue;
use crate::device::{Port, PortAddress};
use crate::error::Result;
use crate::protocol::info::Fabric;
use crate::protocol::message::QueuePairId;
use crate::settings::Settings;
use crate::sys::process;
use crate::sys::verbs::bindings::*;

/// A flow label has 20 bits.
pub const MAX_FLOW_LABEL: u32 = (1 << 20) - 1;

/// The address handle's attributes: how a port reaches a peer's port.
pub struct AhAttr {
    pub local: PortAddress,
    pub gid: Ipv6Addr,
    pub lid: u16,
    pub mtu: ibv_mtu,
    pub service_level: u8,
    pub traffic_class: u8,
    pub flow_label: u32,
}

/// One change of state.
#[derive(Clone, Copy)]
pub struct Step {
    attributes: ibv_qp_attr,
    mask: u32,
}

impl Step {
    /// May block: on RoCE the kernel resolves the peer's MAC address.
    pub fn apply(self, queue: &Queue) -> io::Result<()> {
        queue.pair.modify(self.attributes, IBV_QP_STATE | self.mask)
    }
}

/// Gives the peer `access`, and no more.
pub fn initialize(queue: &Queue, settings: &Settings, access: u32) -> Result<QueuePairId> {
    let index = queue.port.pkey_index(settings)?;
    let attributes = ibv_qp_attr {
        qp_state: IBV_QPS_INIT,
        pkey_index: index,
        port_num: queue.port.number,
        qp_access_flags: access,
        ..Default::default()
    };
    let _turn = queue.port.adapter.init_lock.lock();
    let mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    queue.pair.modify(attributes, mask).map_err(|cause| {
        let action = format!("set up a queue pair with NCCL_IB_PKEY={index}");
        queue.refused(&action, cause)
    })?;
    // A random start keeps out the late packets of an earlier queue pair with this number.
    let first_packet = u32::from_ne_bytes(process::random()?) >> 8;
    Ok(QueuePairId {
        number: queue.pair.number(),
        first_packet,
        // With 0, the driver would derive the label from the queue pair numbers, which are reused.
        flow_label: 1 + u32::from_ne_bytes(process::random()?) % MAX_FLOW_LABEL,
        ece: None,
    })
}

impl AhAttr {
    pub fn to_itself(local: PortAddress) -> Self {
        Self {
            local,
            gid: local.gid,
            lid: local.lid,
            mtu: local.mtu,
            service_level: 0,
            traffic_class: 0,
            flow_label: 0,
        }
    }

    /// The changes to ready-to-receive, and on to ready-to-send.
    pub fn steps(
        &self,
        port: &Port,
        settings: &Settings,
        id: QueuePairId,
        peer: QueuePairId,
    ) -> [Step; 2] {
        let receive = Step {
            attributes: ibv_qp_attr {
                qp_state: IBV_QPS_RTR,
                ah_attr: self.address_vector(port),
                path_mtu: self.mtu,
                dest_qp_num: peer.number,
                rq_psn: peer.first_packet,
                max_dest_rd_atomic: 1,
                // This value encodes 0.64 ms.
                min_rnr_timer: 12,
                ..Default::default()
            },
            mask: IBV_QP_AV
                | IBV_QP_PATH_MTU
                | IBV_QP_DEST_QPN
                | IBV_QP_RQ_PSN
                | IBV_QP_MAX_DEST_RD_ATOMIC
                | IBV_QP_MIN_RNR_TIMER,
        };
        let send = Step {
            attributes: ibv_qp_attr {
                qp_state: IBV_QPS_RTS,
                sq_psn: id.first_packet,
                timeout: settings.ib_timeout,
                retry_cnt: settings.ib_retry_count.min(7),
                // Seven means for ever, since a receiver that is slow to poll is not dead.
                rnr_retry: 7,
                max_rd_atomic: 1,
                ..Default::default()
            },
            mask: IBV_QP_SQ_PSN
                | IBV_QP_TIMEOUT
                | IBV_QP_RETRY_CNT
                | IBV_QP_RNR_RETRY
                | IBV_QP_MAX_QP_RD_ATOMIC,
        };
        [receive, send]
    }

    fn address_vector(&self, port: &Port) -> ibv_ah_attr {
        let (dlid, is_global) = match port.fabric {
            Fabric::InfiniBand => self.local.route_to(self.gid, self.lid),
            _ => (0, true),
        };
        let grh = ibv_global_route {
            dgid: ibv_gid {
                raw: self.gid.octets(),
            },
            flow_label: self.flow_label,
            sgid_index: self.local.gid_index,
            hop_limit: 255,
            traffic_class: self.traffic_class,
        };
        ibv_ah_attr {
            grh: if is_global { grh } else { Default::default() },
            dlid,
            sl: self.service_level,
            is_global: is_global.into(),
            port_num: port.number,
            ..Default::default()
        }
    }
}
