//! Reads how much a link's NICs have carried for the whole host, which tells a slow route from a NIC
//! that other processes or peers fill.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant, UNIX_EPOCH};

use parking_lot::Mutex;

use super::shell::{Core, Role, State};
use crate::protocol::handshake::Side;
use crate::protocol::message::{NicCounts, NicTraffic};
use crate::protocol::route::Route;
use crate::runtime::Handle;
use crate::sys::{netdev, sysfs};

/// Links that ask within this time share one reading, since an adapter's is a firmware command.
const FRESHNESS: Duration = Duration::from_millis(10);
const PATIENCE: Duration = Duration::from_millis(100);

/// The latest reading of each NIC, by its name.
#[derive(Default)]
pub struct NicCounters(Mutex<HashMap<String, Arc<Latest>>>);

/// The lock is held for the length of a read, so that one which hangs keeps only one thread.
type Latest = async_lock::Mutex<Option<(Instant, Option<NicTraffic>)>>;

impl NicCounters {
    async fn read(&self, runtime: &Handle, name: String, is_port: bool) -> Option<NicTraffic> {
        let latest = self.0.lock().entry(name.clone()).or_default().clone();
        let mut latest = latest.lock_arc().await;
        if let Some((_, traffic)) = latest.filter(|(time, _)| time.elapsed() < FRESHNESS) {
            return traffic;
        }
        let read = move || {
            let traffic = match name.rsplit_once(':') {
                Some((adapter, port)) if is_port => sysfs::port_traffic(adapter, port),
                _ => netdev::traffic(name.split(':').next()?),
            };
            latest.insert((Instant::now(), traffic)).1
        };
        runtime.offload(read).await.ok()?
    }
}

impl<R: Role> Core<R> {
    /// Reads what this end's NICs have carried, and calls `answer` without the link's lock.
    pub(super) fn count_nics(
        self: &Arc<Self>,
        state: &State<R>,
        answer: impl FnOnce(&Arc<Self>, NicCounts) + Send + 'static,
    ) {
        let (core, routes) = (self.clone(), state.stats.routes.clone());
        let asked = Instant::now();
        let count = async move {
            let (runtime, mut rails) = (&core.context.base.runtime, Vec::new());
            for route in &routes {
                let traffic = match routes[..rails.len()].iter().position(|it| it == route) {
                    Some(earlier) => rails[earlier],
                    None => (runtime.within(PATIENCE, core.count_nic(route)).await).flatten(),
                };
                rails.push(traffic);
            }
            let counts = NicCounts {
                time: UNIX_EPOCH.elapsed().unwrap_or_default(),
                counting_time: asked.elapsed(),
                rails,
            };
            answer(&core, counts);
        };
        self.spawn("reading the counters of NICs", count).detach();
    }

    async fn count_nic(&self, route: &Route) -> Option<NicTraffic> {
        let (sender, receiver) = self.session.infos()?;
        let nic = match R::SIDE {
            Side::Sending => sender.nic(route.from.nic?)?,
            Side::Receiving => receiver.nic(route.to.nic?)?,
        };
        let (counters, runtime) = (&self.context.nic_counters, &self.context.base.runtime);
        counters
            .read(runtime, nic.name.clone(), route.is_rdma())
            .await
    }
}
