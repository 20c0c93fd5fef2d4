//! Sends a full-size packet over an RDMA control path, and tells the network's silence from the slowness
//! of either process.

use std::time::{Duration, Instant};

use super::PeerSession;
use super::control_path::{ControlPath, ControlPathId};
use super::control_poll::PROBE_LIFE;
use crate::error::{Error, Result};
use crate::protocol::liveness::{MIN_PING_TIMEOUT, next_poll_interval};
use crate::protocol::message::Message;

impl PeerSession {
    /// Returns once the peer's process has read a control message that is sent now.
    pub(super) async fn has_run(&self) {
        self.send(&Message::Heartbeat);
        let posted = self.state.lock().control_channel.posted();
        while self.state.lock().control_channel.acknowledged() < posted {
            self.context.runtime.sleep(MIN_PING_TIMEOUT).await;
        }
    }

    /// Polls the queue pairs ever more seldom until `look` finds something, or `limit` has passed.
    async fn poll<T>(&self, limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let (deadline, mut interval) = (Instant::now() + limit, Duration::ZERO);
        loop {
            self.exchange(|path| !path.is_stream());
            let found = look();
            if found.is_some() || Instant::now() >= deadline {
                return found;
            }
            interval = next_poll_interval(interval);
            self.context.runtime.sleep(interval).await;
        }
    }

    /// `None` if the control path has broken, which says nothing about its route. `on_network` is told
    /// when a silence starts and ends, and one that lasts for `limit` is the error.
    pub(super) async fn ping_control_qp(
        &self,
        path: ControlPathId,
        limit: Duration,
        on_network: impl Fn(bool),
    ) -> Option<Result<()>> {
        self.with_path(path, |path| path.ping_is_due = true)?;
        let has_received = |path: &mut ControlPath| path.has_received;
        let mut has_crossed =
            (self.await_sign(path, ControlPath::is_answered, limit, &on_network)).await?;
        if has_crossed && !self.with_path(path, has_received)? {
            // The way back is proved by the peer's process, which owes that once it has read its mail.
            on_network(false);
            self.send(&Message::Heartbeat);
            let posted = self.state.lock().control_channel.posted();
            let is_owed = || {
                let has_run = self.state.lock().control_channel.acknowledged() >= posted;
                (has_run || self.with_path(path, has_received) != Some(false)).then_some(())
            };
            self.poll(PROBE_LIFE, is_owed).await;
            has_crossed = self
                .await_sign(path, has_received, limit, &on_network)
                .await?;
        }
        let lost =
            || Error::path("no answer to a full-size probe; check cables, MTU and firewalls");
        Some(has_crossed.then_some(()).ok_or_else(lost))
    }

    /// Returns whether it came. Silence starts at the second look in vain, since this thread may
    /// be kept from that for much longer than a packet takes.
    async fn await_sign(
        &self,
        path: ControlPathId,
        sign: fn(&mut ControlPath) -> bool,
        limit: Duration,
        on_network: &impl Fn(bool),
    ) -> Option<bool> {
        let mut vain_looks = 0;
        let look = || match self.with_path(path, sign) {
            Some(false) => {
                vain_looks += 1;
                if vain_looks == 2 {
                    on_network(true);
                }
                None
            }
            outcome => Some(outcome),
        };
        self.poll(limit, look).await.unwrap_or(Some(false))
    }
}
