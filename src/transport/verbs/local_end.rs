//! Creates the queue pairs of one end of a route, and connects them to the peer's.

use std::io;
use std::net::Ipv6Addr;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;

use super::registered::Registered;
use super::states::{AhAttr, MAX_FLOW_LABEL, Step, initialize};
use super::{Activity, Queue};
use crate::device::{Port, PortAddress};
use crate::error::{Error, Result};
use crate::protocol::handshake::Side;
use crate::protocol::info::{Fabric, gid_of};
use crate::protocol::message::{QueuePairId, RdmaEndpoint, RdmaOffer};
use crate::protocol::route::Route;
use crate::runtime::Handle;
use crate::settings::Settings;
use crate::sys::verbs::bindings::*;

/// No change of state is tried again after this time. The route is tried again later, while other
/// routes carry the traffic.
const RETRY_TIME: Duration = Duration::from_millis(1500);
/// The limit for one call into the firmware. It includes the wait behind a large job's other calls.
const FIRMWARE_TIMEOUT: Duration = Duration::from_secs(30);

/// An adapter whose firmware answers no call for this long counts as hung, so other routes are tried.
/// One that works through a long queue does not.
const HANG_TIME: Duration = Duration::from_secs(2);

/// This process's end of a route.
#[derive(Clone)]
pub struct LocalPort {
    pub runtime: Handle,
    pub settings: Arc<Settings>,
    pub port: Arc<Port>,
    pub route: Route,
    pub side: Side,
    pub activity: Arc<Activity>,
    /// Set if the queue pair is a probe's.
    pub probe: Option<ProbeHooks>,
}

/// What a probe needs to know of the queue pair that is made for it.
#[derive(Clone)]
pub struct ProbeHooks {
    /// Is told from when a wait counts as the route's silence, and `None` when that wait ends.
    pub set_silence: Arc<dyn Fn(Option<Instant>) + Send + Sync>,
    /// Is kept until the queue pair has been destroyed.
    pub permit: Option<Arc<dyn Send + Sync>>,
}

#[derive(Clone, Copy)]
pub(super) struct QueueConfig {
    pub queue_pairs: u8,
    pub sends: u32,
    pub receives: u32,
    pub out_of_order: bool,
    /// The length of memory of our own to register, and its access.
    pub pages: Option<(usize, u32)>,
}

/// The queue pairs of one end of a route, until they are connected.
pub(super) struct LocalEnd {
    pub queues: Vec<(Queue, QueuePairId)>,
    pub pages: Option<Registered>,
    pub address: PortAddress,
    /// How long the firmware took for a change of state that does not involve the network.
    command_time: Duration,
    // This comes last, so that a probe's permit outlives the queue pairs.
    pub local_port: LocalPort,
}

/// Queue pairs that the background holds. Destroying them calls the firmware, so a drop hands them
/// to the adapter's offload threads.
pub struct DeferredDrop<T: Send + 'static> {
    value: Option<T>,
    runtime: Handle,
    adapter: String,
}

const HAS_VALUE: &str = "the value is there until the wrapper ends";

impl LocalPort {
    /// Runs a call into the firmware on the adapter's offload threads. The error for a timeout is
    /// the path's, since the adapter may recover and other routes may work.
    async fn call_firmware<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let adapter = self.port.adapter.name();
        let outcome = self.runtime.offload_on(adapter, call);
        let outcome = self.runtime.within_running_time(FIRMWARE_TIMEOUT, outcome);
        outcome.await.unwrap_or_else(|| {
            Err(Error::path(format!(
                "the driver of {adapter} has not answered for {FIRMWARE_TIMEOUT:?}; look for its \
                 errors in dmesg"
            )))
        })
    }

    /// Ends once the adapter's threads have got to the calls that were made so far. That wait says
    /// nothing about the adapter, unless every thread hangs.
    pub(super) async fn await_thread(&self) {
        let empty_call = self.runtime.offload_on(self.port.adapter.name(), || ());
        let all_hang = async { while !self.answers_nothing().await {} };
        async { _ = empty_call.await }.or(all_hang).await;
    }

    /// Ends once the firmware is known to hang, and returns whether that is news. One finding serves
    /// all links, so that they do not each wait for it.
    pub async fn await_hang(&self) -> bool {
        if self.activity.is_hung(&self.port.adapter) {
            return false;
        }
        self.await_thread().await;
        while !self.answers_nothing().await {}
        self.activity.note_hang(&self.port.adapter)
    }

    /// Waits for [`HANG_TIME`], and returns whether the firmware has answered no call meanwhile.
    pub(super) async fn answers_nothing(&self) -> bool {
        let answers = self.activity.answers(&self.port.adapter);
        (self
            .runtime
            .within_running_time(HANG_TIME, std::future::pending::<()>()))
        .await;
        self.activity.answers(&self.port.adapter) == answers
    }

    /// Passes on what a call into the firmware has returned.
    fn answered<T>(&self, outcome: T) -> T {
        self.activity.note_answer(&self.port.adapter);
        if self.probe.is_none() {
            self.activity.note_set_up();
        }
        outcome
    }

    pub(super) fn set_silence(&self, since: Option<Instant>) {
        if let Some(probe) = &self.probe {
            (probe.set_silence)(since);
        }
    }

    /// This end's GID, and the peer's.
    fn gids(&self) -> (Ipv6Addr, Ipv6Addr) {
        let (from, to) = (gid_of(self.route.from.ip), gid_of(self.route.to.ip));
        match self.side {
            Side::Sending => (from, to),
            Side::Receiving => (to, from),
        }
    }
}

impl LocalEnd {
    pub async fn new(local_port: LocalPort, config: QueueConfig) -> Result<DeferredDrop<Self>> {
        let caller = local_port.clone();
        let create = move || {
            let LocalPort { settings, port, .. } = &local_port;
            let wanted = (local_port.gids().0, local_port.route.roce_v1);
            let address = port.address(settings, Some(wanted))?;
            let (sends, receives, count) = (config.sends, config.receives, config.queue_pairs);
            let queues =
                Queue::several(port, settings, sends, receives, count, config.out_of_order);
            let queues = local_port.answered(queues)?;
            let (turn, began) = (port.adapter.init_lock.lock(), Instant::now());
            let init =
                |queue| local_port.answered(initialize(queue, settings, IBV_ACCESS_REMOTE_WRITE));
            let ids = queues.iter().map(init).collect::<Result<Vec<_>>>()?;
            let command_time = began.elapsed();
            drop(turn);
            let pages = |(len, access)| Registered::new(port, len, access);
            let end = Self {
                address,
                queues: queues.into_iter().zip(ids).collect(),
                pages: local_port.answered(config.pages.map(pages).transpose())?,
                command_time,
                local_port: local_port.clone(),
            };
            Ok(DeferredDrop::new(end, &local_port))
        };
        caller.call_firmware(create).await?
    }

    pub fn offer(&self, with_ece: bool) -> RdmaOffer {
        let (settings, class) = (&self.local_port.settings, self.local_port.route.class);
        let level = settings.ib_service_level;
        RdmaOffer {
            endpoint: self.endpoint(|_| with_ece),
            service_level: level.unwrap_or(if class <= 15 { class } else { 0 }),
            traffic_class: settings.ib_traffic_class.unwrap_or(class),
            out_of_order: false,
            window: (self.pages.as_ref().map(Registered::window)).unwrap_or_default(),
        }
    }

    /// `with_ece` says for which queue pairs, by position, to state ECE options.
    pub fn endpoint(&self, with_ece: impl Fn(usize) -> bool) -> RdmaEndpoint {
        let ids = self.queues.iter().enumerate().map(|(index, (queue, id))| {
            let ece = with_ece(index).then(|| queue.pair.ece().ok()).flatten();
            QueuePairId {
                ece: ece.map(|ece| (ece.vendor_id, ece.options)),
                ..*id
            }
        });
        RdmaEndpoint {
            lid: self.address.lid,
            mtu: self.address.mtu,
            queue_pairs: ids.collect(),
        }
    }

    /// Applies the peer's ECE options. Returns `None` for each queue pair that has none to apply.
    pub fn adopt_ece(&self, peer: &RdmaEndpoint) -> Vec<Option<io::Result<()>>> {
        let adopt = |((queue, _), peer): (&(Queue, _), &QueuePairId)| {
            let (vendor_id, options) = peer.ece.filter(|_| self.local_port.settings.ib_ece)?;
            Some(queue.pair.set_ece(ibv_ece {
                vendor_id,
                options,
                comp_mask: 0,
            }))
        };
        let pairs = self.queues.iter().zip(&peer.queue_pairs);
        pairs.map(adopt).collect()
    }

    /// The service level, the traffic class and the flow labels are those of the `sender`'s offer,
    /// unless the receiver has a class of its own for grants.
    pub async fn connect(&self, peer: &RdmaEndpoint, sender: &RdmaOffer) -> Result<()> {
        let service_level = sender.service_level;
        let mtu_is_valid = (IBV_MTU_256..=IBV_MTU_4096).contains(&peer.mtu);
        if peer.queue_pairs.len() != self.queues.len() || !mtu_is_valid || service_level > 15 {
            return Err(Error::violation("impossible queue pair parameters"));
        }
        let LocalPort { settings, port, .. } = &self.local_port;
        let sends_grants = self.local_port.side == Side::Receiving && port.fabric == Fabric::RoCE;
        let grant_class = settings.ib_grant_class.filter(|_| sends_grants);
        let mut ah_attr = AhAttr {
            local: self.address,
            gid: self.local_port.gids().1,
            lid: peer.lid,
            mtu: peer.mtu.min(self.address.mtu),
            service_level,
            traffic_class: grant_class.unwrap_or(sender.traffic_class),
            flow_label: 0,
        };
        let pairs = self.queues.iter().zip(&peer.queue_pairs);
        for (((queue, id), peer_id), senders_id) in pairs.zip(&sender.endpoint.queue_pairs) {
            if self.local_port.route.has_flow_labels() {
                ah_attr.flow_label = senders_id.flow_label & MAX_FLOW_LABEL;
            }
            let steps = ah_attr.steps(port, settings, *id, *peer_id);
            self.take_steps(queue, steps).await?.map_err(|cause| {
                let (port, gid) = (port.label(), ah_attr.gid.to_canonical());
                let message = format!("{port} cannot be connected to {gid}: {cause}");
                match cause.raw_os_error() {
                    Some(libc::EINVAL | libc::ENOMEM | libc::EPERM) => Error::local(message),
                    _ => Error::path(message),
                }
            })?;
        }
        Ok(())
    }

    /// Takes out the queue pairs, which are now connected.
    pub fn take_queues(&mut self) -> Vec<Queue> {
        self.queues.drain(..).map(|(queue, _)| queue).collect()
    }

    pub fn describe(&self, peer: &RdmaEndpoint) -> String {
        format!(
            "{:?}, GID {}, MTU {}, {} queue pairs",
            self.local_port.port.fabric,
            self.address.gid_index,
            128 << self.address.mtu.min(peer.mtu),
            self.queues.len()
        )
    }

    /// The inner error is the adapter's, after the retries that the settings allow.
    async fn take_steps(&self, queue: &Queue, steps: [Step; 2]) -> Result<io::Result<()>> {
        let (runtime, settings) = (&self.local_port.runtime, &self.local_port.settings);
        let deadline = Instant::now() + RETRY_TIME;
        let (mut retry, mut taken) = (0, 0);
        loop {
            let (queue, local_port) = (queue.clone(), self.local_port.clone());
            // Only the step to RTR waits for the network, and only on RoCE, where the kernel looks
            // for the peer's address. That step waits for the firmware too.
            let is_timed = local_port.port.fabric == Fabric::RoCE && retry == 0;
            let grace = 2 * self.command_time;
            let take = move || {
                // The queue pair must be dropped before the probe's permit.
                let (local_port, queue) = (local_port, queue);
                if is_timed {
                    local_port.set_silence(Some(Instant::now() + grace));
                }
                for (at, step) in steps.into_iter().enumerate().skip(taken) {
                    (local_port.answered(step.apply(&queue))).map_err(|cause| (at, cause))?;
                    local_port.set_silence(None);
                }
                Ok(())
            };
            let Err((failed, cause)): std::result::Result<_, (_, io::Error)> =
                self.local_port.call_firmware(take).await?
            else {
                return Ok(Ok(()));
            };
            taken = failed;
            retry += 1;
            let passing =
                cause.raw_os_error() == Some(libc::ETIMEDOUT) || settings.ib_modify_retry_all;
            let again = passing && retry <= settings.ib_modify_retries;
            let sleep_ms = settings.ib_modify_sleep_ms;
            if !again || !runtime.back_off(retry, sleep_ms, deadline).await {
                return Ok(Err(cause));
            }
        }
    }
}

impl<T: Send + 'static> DeferredDrop<T> {
    pub(super) fn new(value: T, local_port: &LocalPort) -> Self {
        Self {
            value: Some(value),
            runtime: local_port.runtime.clone(),
            adapter: local_port.port.adapter.name().to_owned(),
        }
    }

    pub(super) fn into_inner(mut self) -> T {
        self.value.take().expect(HAS_VALUE)
    }
}

impl<T: Send + 'static> Deref for DeferredDrop<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.value.as_ref().expect(HAS_VALUE)
    }
}

impl<T: Send + 'static> DerefMut for DeferredDrop<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.value.as_mut().expect(HAS_VALUE)
    }
}

impl<T: Send + 'static> Drop for DeferredDrop<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            self.runtime.drop_on(&self.adapter, value);
        }
    }
}
