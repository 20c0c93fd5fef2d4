//! A case, and where it runs.

use std::sync::{Mutex, RwLock};

use testkit::job::Job;
use testkit::process::clear_settings;
use testkit::{PATIENCE, namespace, suite};

use crate::network::{NAMESPACES, Network, Plan, facilities};
use crate::target::Target;

pub struct Case {
    pub name: String,
    body: Box<dyn Fn(&Network) + Send + Sync>,
    pub plan: Plan,
    pub settings: Vec<(&'static str, &'static str)>,
    guest_settings: Vec<(&'static str, &'static str)>,
    pub targets: &'static [Target],
    /// It keeps every core busy, so no other case runs beside it.
    pub is_greedy: bool,
}

/// One case on one target.
#[derive(Clone, Copy)]
pub struct Run {
    pub case: &'static Case,
    pub target: Target,
}

pub const TCP: &[Target] = &[Target::Tcp, Target::TcpWorkers];
/// For what NCCL's own transport survives, which shows that the case asks no more than that.
pub const TCP_AND_SOCKET: &[Target] = &[Target::Tcp, Target::TcpWorkers, Target::NcclSocket];
pub const VERBS: &[Target] = &[Target::Verbs];
/// For what workers have no part in.
pub const EACH_TRANSPORT: &[Target] = &[Target::Tcp, Target::Verbs];

impl Case {
    /// A case named after its function, on two rails and all of Braid's targets.
    pub fn new<F: Fn(&Network) + Send + Sync + 'static>(body: F) -> Self {
        let path = std::any::type_name::<F>();
        let name = path.split_once("cases::").map_or(path, |(_, name)| name);
        Self::named(name, body)
    }

    /// Like [`Case::new`], on TCP without workers alone.
    pub fn plain<F: Fn(&Network) + Send + Sync + 'static>(body: F) -> Self {
        Self::new(body).on(&[Target::Tcp])
    }

    pub fn named(name: &str, body: impl Fn(&Network) + Send + Sync + 'static) -> Self {
        Self {
            name: name.to_owned(),
            body: Box::new(body),
            plan: Plan::rails(2),
            settings: Vec::new(),
            guest_settings: Vec::new(),
            targets: &[Target::Tcp, Target::TcpWorkers, Target::Verbs],
            is_greedy: false,
        }
    }

    /// An emulated guest can stand still for longer than the default `BRAID_PATH_TIMEOUT`, and the
    /// link then rightly gets new paths. A case that sets a timeout of its own is left as it is.
    pub fn allow_for_emulation(mut self) -> Self {
        let is_timeout =
            |(name, _): &(&str, _)| matches!(*name, "BRAID_PATH_TIMEOUT" | "BRAID_PEER_TIMEOUT");
        if !self.settings.iter().any(is_timeout) {
            self.guest_settings.push(("BRAID_PATH_TIMEOUT", "1500"));
        }
        self
    }

    /// TCP is silent for 600 ms whenever it loses the same packet twice, and the link then rightly
    /// reconnects.
    pub fn allow_for_tcp_backoff(self) -> Self {
        self.with("BRAID_PATH_TIMEOUT", "4000")
    }

    pub fn greedy(mut self) -> Self {
        self.is_greedy = true;
        self
    }

    pub fn on(self, targets: &'static [Target]) -> Self {
        Self { targets, ..self }
    }

    pub fn cabled(self, plan: Plan) -> Self {
        Self { plan, ..self }
    }

    pub fn with(mut self, variable: &'static str, value: &'static str) -> Self {
        self.settings.push((variable, value));
        self
    }
}

impl Run {
    pub fn all(cases: Vec<Case>) -> impl Iterator<Item = Self> {
        // The leaked cases are kept where a leak checker can find them.
        static KEPT: Mutex<Vec<&[Case]>> = Mutex::new(Vec::new());
        let cases: &'static [Case] = cases.leak();
        KEPT.lock().unwrap().push(cases);
        let runs = |case: &'static Case| {
            case.targets
                .iter()
                .map(move |&target| Self { case, target })
        };
        cases.iter().flat_map(runs)
    }

    pub fn name(&self) -> String {
        format!("{}::{}", self.target.name(), self.case.name)
    }

    /// Why this cannot run here.
    pub fn obstacle(&self) -> Option<String> {
        match self.target.missing() {
            Some(reason) => Some(reason.to_owned()),
            None if self.target.in_guest() => None,
            None => facilities::missing().or_else(|| facilities::missing_for(self.case.plan)),
        }
    }

    /// Starts the director in namespaces of its own, and returns what it and its ranks printed.
    pub fn launch(self) -> Result<String, String> {
        static MACHINE: RwLock<()> = RwLock::new(());
        let _whole = self.case.is_greedy.then(|| MACHINE.write());
        let _share = (!self.case.is_greedy).then(|| MACHINE.read());
        let mut command = suite::this_program_under(&namespace::unshare(NAMESPACES)?, &self.name());
        clear_settings(&mut command);
        command.envs(self.target.settings());
        command.envs(self.case.settings.iter().copied());
        if self.target.in_guest() {
            command.envs(self.case.guest_settings.iter().copied());
        }
        // The director gives up on each wait far sooner, and its message says where it was stuck.
        Ok(Job::alone(command).wait(15 * PATIENCE)?.concat())
    }

    pub fn direct(self) {
        (self.case.body)(&Network::build(self.target, self.case.plan));
    }
}
