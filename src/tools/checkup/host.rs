//! This host, as discovery sees it.

use serde::{Deserialize, Serialize};

use super::{Finding, Port, Severity, Topic, interfaces, ports};
use crate::device::rdma::{self, Survey};
use crate::device::{interface, skipped};
use crate::error::Result;
use crate::protocol::info::is_link_local;
use crate::settings::{GpuDirect, Profile, Settings};
use crate::sys::{memlock, netdev, process, staging, sysfs};
use crate::telemetry::report::Transport;

/// NCCL's buffers take several MiB on each connection, and a rank has hundreds of those.
const ENOUGH_LOCKED_BYTES: u64 = 1 << 30;

#[derive(Serialize)]
pub struct Host {
    pub host: String,
    /// Whether `init` would succeed.
    pub plugin_starts: bool,
    /// The RDMA ports, which are NCCL's devices in this order. With none, the interfaces are.
    pub ports: Vec<Port>,
    pub interfaces: Vec<Interface>,
    pub passed_over: Vec<PassedOver>,
    /// The NICs that a job would use, if they had a link.
    pub unplugged: Vec<Unplugged>,
    pub locked_memory: LockedMemory,
}

#[derive(Serialize)]
pub struct Interface {
    pub name: String,
    pub addresses: Vec<String>,
    pub mtu: Option<u32>,
    pub megabits: Option<i32>,
}

#[derive(Serialize)]
pub struct PassedOver {
    pub name: String,
    pub reason: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Unplugged {
    pub name: String,
    pub transport: Transport,
}

#[derive(Serialize)]
pub struct LockedMemory {
    pub limit_bytes: Option<u64>,
    /// Whether `CAP_IPC_LOCK` lifts the limit.
    pub exempt: bool,
}

impl Host {
    pub(super) fn examine(settings: &Settings, findings: &mut Vec<Finding>) -> Self {
        let mut host = Self {
            host: process::host_name(),
            plugin_starts: true,
            ports: Vec::new(),
            interfaces: Vec::new(),
            passed_over: Vec::new(),
            unplugged: Vec::new(),
            locked_memory: LockedMemory {
                limit_bytes: memlock::limit(),
                exempt: memlock::is_exempt(),
            },
        };
        let outcomes = [
            (Topic::Rdma, host.find_ports(settings, findings)),
            (Topic::Interfaces, host.find_interfaces(settings, findings)),
        ];
        for (topic, outcome) in outcomes {
            if let Err(error) = outcome {
                host.plugin_starts = false;
                findings.push(topic.failure(error));
            }
        }
        if !host.ports.is_empty() {
            findings.extend(host.locked_memory.shortage());
        }
        findings.extend(host.cost_of_exclusive_gpus(settings));
        host
    }

    pub(super) fn fitting_profile(&self, settings: &Settings) -> Profile {
        let is_on_loopback = interface::discover(settings)
            .is_ok_and(|(chosen, _)| chosen.iter().all(|it| it.address().is_loopback()));
        let is_on_one_machine = is_on_loopback || settings.local_dir.is_some();
        let allowed = settings.allowed_transports();
        if !self.ports.is_empty() {
            Profile::None
        } else if is_on_one_machine && allowed.cuda_ipc && settings.gpu_direct == GpuDirect::On {
            Profile::CudaIpc
        } else if is_on_one_machine && allowed.shm {
            Profile::Shm
        } else {
            Profile::Tcp
        }
    }

    fn cost_of_exclusive_gpus(&self, settings: &Settings) -> Option<Finding> {
        if settings.gpu_direct == GpuDirect::Off {
            return None;
        }
        staging::initialise_driver();
        let gpus: Vec<_> = staging::exclusive_gpus()
            .iter()
            .map(i32::to_string)
            .collect();
        let cost = match self.ports.is_empty() {
            true => {
                "BRAID_GPU_DIRECT=on has no effect, and a library call on GPU memory may wait \
                 for a kernel that waits for it"
            }
            false => "GPU buffers fail over between RDMA ports but never to TCP",
        };
        (!gpus.is_empty()).then(|| {
            Topic::GpuDirect.warning(format!(
                "exclusive-process compute mode allows Braid no CUDA context of its own on GPU {}, \
                 so {cost}; run under MPS, or in the default mode",
                gpus.join(", ")
            ))
        })
    }

    fn find_ports(&mut self, settings: &Settings, findings: &mut Vec<Finding>) -> Result<()> {
        let adapters = sysfs::devices("infiniband");
        if !settings.allowed_transports().verbs {
            let reason = if settings.ib_disable {
                "NCCL_IB_DISABLE turns RDMA off"
            } else {
                "BRAID_TRANSPORTS does not list verbs"
            };
            self.pass_over(adapters.into_iter().map(|name| (name, reason)));
            return Ok(());
        }
        let survey = rdma::survey(settings)?;
        findings.extend((survey.library_warning.iter()).map(|it| Topic::Settings.warning(it)));
        self.pass_over((survey.passed_over.iter()).map(|it| (it.name.clone(), &it.reason)));
        let down = (survey.passed_over.iter()).filter(|it| it.reason == skipped::Reason::Down);
        self.note_unplugged(down.map(|it| it.name.clone()), Transport::Verbs);
        if let Some(fallback) = survey.fallback(settings)? {
            findings.push(Topic::Rdma.finding(severity_of_fallback(&survey), fallback));
        }
        if survey.devices.is_empty() {
            return Ok(());
        }
        let unexpected = (survey.passed_over.iter()).filter(|it| !it.reason.is_filter());
        let losses = skipped::explain(unexpected).into_iter();
        findings.extend(losses.map(|loss| Topic::Rdma.warning(format!("passing over {loss}"))));
        findings.extend(unmatched_entries(&adapters, settings));
        self.ports = ports::examine(&survey.devices, settings, findings);
        Ok(())
    }

    fn find_interfaces(&mut self, settings: &Settings, findings: &mut Vec<Finding>) -> Result<()> {
        let discovered = interface::discover(settings);
        if let Ok((_, selection)) = &discovered {
            let unplugged = interface::without_carrier(selection, settings)?;
            findings.extend(
                unplugged
                    .iter()
                    .map(|name| interfaces::lack_of_carrier(name)),
            );
            self.note_unplugged(unplugged, Transport::Tcp);
        }
        let chosen = discovered.map(|(chosen, _)| chosen);
        let taken = chosen.as_deref().unwrap_or_default();
        self.pass_over(interface::passed_over(taken, settings)?);
        let (chosen, running, netdevs) = (chosen?, interface::running()?, netdev::list());
        let describe = |chosen: &interface::Interface| {
            let addresses = interface::addresses_of(&chosen.name, &running, settings);
            let netdev = netdevs.iter().find(|netdev| netdev.index == chosen.index);
            Interface {
                name: chosen.name.clone(),
                addresses: addresses.iter().map(|it| it.subnet.to_string()).collect(),
                mtu: netdev.and_then(|netdev| netdev.mtu),
                megabits: chosen.megabits(),
            }
        };
        self.interfaces = chosen.iter().map(describe).collect();
        let trouble = chosen.iter().find_map(|chosen| {
            let addresses = interface::addresses_of(&chosen.name, &running, settings);
            // Peers in the subnet reach the NIC by its link-local address instead.
            if addresses.iter().any(|it| is_link_local(it.address())) {
                return None;
            }
            let can_bind = settings.ports.is_none() || !self.ports.is_empty();
            (addresses.iter()).find_map(|it| it.shared?.trouble(&it.name, it.address(), can_bind))
        });
        findings.extend(trouble.map(|trouble| Topic::Interfaces.warning(trouble)));
        findings.extend(chosen.iter().filter_map(interfaces::damaged_packets));
        findings.extend(interfaces::exposed_sockets(&chosen, &self.ports));
        let is_cut_off = chosen.iter().all(|it| it.address().is_loopback());
        if is_cut_off && settings.socket_interfaces.is_none() {
            findings.push(Topic::Interfaces.warning(
                "only loopback is usable, so no other host can be reached; bring up an interface \
                 with an address, or say NCCL_SOCKET_IFNAME=lo",
            ));
        }
        Ok(())
    }

    fn note_unplugged(&mut self, names: impl IntoIterator<Item = String>, transport: Transport) {
        (self.unplugged).extend(names.into_iter().map(|name| Unplugged { name, transport }));
    }

    fn pass_over(&mut self, nics: impl IntoIterator<Item = (String, impl ToString)>) {
        for (name, reason) in nics {
            let reason = reason.to_string();
            self.passed_over.push(PassedOver { name, reason });
        }
    }
}

impl LockedMemory {
    fn shortage(&self) -> Option<Finding> {
        let is_low = |&limit: &u64| limit < ENOUGH_LOCKED_BYTES && !self.exempt;
        Some(Topic::Memlock.failure(format!(
            "only {} KiB may be locked, and RDMA pins every buffer; {}",
            self.limit_bytes.filter(is_low)? >> 10,
            memlock::ADVICE
        )))
    }
}

/// Hardware that Braid cannot drive leads to TCP only where the user has allowed that by name.
fn severity_of_fallback(survey: &Survey) -> Severity {
    match &survey.passed_over[..] {
        all @ [_, ..] if all.iter().all(|it| it.reason.is_foreign()) => Severity::Warning,
        _ => Severity::Failure,
    }
}

/// Warns of filter entries that match no adapter, since one typo would silently cost a rail.
fn unmatched_entries(adapters: &[String], settings: &Settings) -> Option<Finding> {
    let filter = settings.ib_hca.as_ref().filter(|it| !it.excludes())?;
    let unmatched = filter.unmatched_names(adapters);
    (!unmatched.is_empty()).then(|| {
        Topic::Rdma.warning(format!(
            "NCCL_IB_HCA lists {unmatched:?}, which this host lacks; choose among: {}",
            adapters.join(", ")
        ))
    })
}
