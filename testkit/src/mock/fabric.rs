//! One mock network: its processes' environment, its faults, and the record of what they did.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use super::build::{OLD_VERBS, VERBS, library_dir};
use super::host::Host;
use super::network::Network;

// The layout of `struct control` in verbs/journal.c: a header, then faults, all of one size.
const CONTROL_ROW: u64 = 64;
const CONTROL_ROWS: u64 = 16;

pub struct Fabric {
    dir: tempfile::TempDir,
    control: File,
    pub(super) network: Network,
    hosts: AtomicU64,
    faults: AtomicU64,
}

/// One line of the record: a verb without its `ibv_`, and the values that matter.
#[derive(Clone, Debug)]
pub struct Call {
    pub pid: u32,
    pub verb: String,
    fields: BTreeMap<String, String>,
}

/// Values of `ibv_event_type`.
#[derive(Clone, Copy, Debug)]
pub enum Event {
    CqError = 0,
    QpFatal = 1,
    QpRequestError = 2,
    QpAccessError = 3,
    Established = 4,
    DeviceFatal = 8,
    PortActive = 9,
    PortError = 10,
    LidChange = 11,
    ClientReregister = 17,
    GidChange = 18,
}

impl Fabric {
    #[allow(clippy::new_without_default, reason = "it creates files")]
    pub fn new() -> Self {
        let dir = tempfile::TempDir::with_prefix("mock-verbs-").unwrap();
        let control = File::create(dir.path().join("control")).unwrap();
        control.set_len(CONTROL_ROW * CONTROL_ROWS).unwrap();
        Self {
            network: Network::new(dir.path()),
            dir,
            control,
            hosts: AtomicU64::new(0),
            faults: AtomicU64::new(0),
        }
    }

    /// The variables that put this process, or a descendant, on the fabric as `host`.
    pub fn environment(&self, host: &Host) -> Vec<(String, String)> {
        let number = self.hosts.fetch_add(1, Ordering::Relaxed);
        let sysfs = self.dir.path().join(format!("sys{number}"));
        host.write_sysfs(&sysfs);
        let library = library_dir().join(if host.old_library { OLD_VERBS } else { VERBS });
        let text = |path: &Path| path.to_str().unwrap().to_owned();
        let mut variables = vec![
            ("NCCL_IBVERBS_LIB", text(&library)),
            ("SYSFS_PATH", text(&sysfs)),
            ("MOCK_VERBS_FABRIC", text(self.dir.path())),
            ("MOCK_VERBS_DEVICES", host.describe()),
            ("MOCK_VERBS_RUNNER", std::process::id().to_string()),
        ];
        if host.trace {
            variables.push(("MOCK_VERBS_TRACE", "1".into()));
        }
        if host.through_cuda {
            variables.push(("MOCK_VERBS_CUDA", "1".into()));
        }
        if !host.makes_trials {
            variables.push(("BRAID_STEERING", "off".into()));
        }
        let owned = |(name, value): (&str, String)| (name.to_owned(), value);
        variables.into_iter().map(owned).collect()
    }

    /// Makes a fabric, and puts this process on it as `host`.
    pub fn enter(host: &Host) -> Self {
        let fabric = Self::new();
        crate::process::set_env(fabric.environment(host));
        fabric
    }

    pub fn violations(&self) -> Vec<String> {
        self.lines("violations")
    }

    /// Returns the violations so far and forgets them, for tests that cause them on purpose.
    pub fn take_violations(&self) -> Vec<String> {
        let violations = self.violations();
        File::create(self.dir.path().join("violations")).unwrap();
        violations
    }

    pub fn assert_no_violations(&self) {
        let violations = self.violations();
        assert!(violations.is_empty(), "verbs misused: {violations:#?}");
    }

    /// Every recorded call of every process, oldest first.
    pub fn record(&self) -> Vec<Call> {
        let lines = self.lines("calls");
        lines.iter().map(|line| Call::parse(line)).collect()
    }

    pub fn calls(&self, verb: &str) -> Vec<Call> {
        let mut lines = self.lines("calls");
        lines.retain(|line| line.split(' ').nth(1) == Some(verb));
        lines.iter().map(|line| Call::parse(line)).collect()
    }

    pub fn has_called(&self, verb: &str) -> bool {
        !self.calls(verb).is_empty()
    }

    /// The calls of `create` (such as `reg_mr`) whose object no call of `destroy` has ended.
    pub fn live(&self, create: &str, destroy: &str) -> Vec<Call> {
        let ended = self.calls(destroy);
        let ended: HashSet<_> = ended.iter().map(|call| call.number("id")).collect();
        let mut calls = self.calls(create);
        calls.retain(|call| !ended.contains(&call.number("id")));
        calls
    }

    /// The queue pairs, completion queues and regions that still exist, a killed process's included.
    pub fn leaks(&self) -> Vec<Call> {
        [
            self.live("create_qp", "destroy_qp"),
            self.live("create_cq", "destroy_cq"),
            self.live("reg_mr", "dereg_mr"),
        ]
        .concat()
    }

    /// While the fabric is held, work is accepted but none is carried out.
    pub fn hold(&self, held: bool) {
        let flag = u32::from(held).to_ne_bytes();
        self.control.write_all_at(&flag, 0).unwrap();
    }

    /// After `skip` more calls of `verb`, makes the next `count` fail with the errno `code`.
    ///
    /// Besides plain verbs there are `modify_qp_rtr`, `modify_qp_rts`, and three that fail a work
    /// request with `code` as its status: `read`, `completion` before a write moves a byte, and
    /// `acknowledgement` after its immediate has arrived. With `placement`, the receiving adapter
    /// acknowledges a write with an immediate, and neither places nor reports it. Calls for the
    /// plugin's probes count
    /// apart, as `probe_post_send` and so on; only `create_cq` cannot tell.
    pub fn fail(&self, verb: &str, skip: u32, count: u32, code: i32) {
        let row = 1 + self.faults.fetch_add(1, Ordering::Relaxed) % (CONTROL_ROWS - 1);
        let mut fault = verb.as_bytes().to_vec();
        fault.resize(52, 0);
        fault.extend([skip, count, code as u32].map(u32::to_ne_bytes).concat());
        let offset = row * CONTROL_ROW;
        self.control.write_all_at(&fault, offset).unwrap();
    }

    /// Takes back every [`Fabric::fail`].
    pub fn cease_failing(&self) {
        let blank = [0; (CONTROL_ROW * (CONTROL_ROWS - 1)) as usize];
        self.control.write_all_at(&blank, CONTROL_ROW).unwrap();
    }

    /// Raises an event in every open context of `device`. The element is a port, or the number of
    /// a queue pair (for `CqError`, of one that uses the queue).
    pub fn raise(&self, device: &str, event: Event, element: u64) {
        let message = [event as u32, element as u32].map(u32::to_ne_bytes);
        for context in self.live("open_device", "close_device") {
            if context.text("device") == device {
                let path = format!("events-{}", context.number("id"));
                let mut options = File::options();
                let pipe = options.read(true).write(true);
                match pipe.open(self.dir.path().join(path)) {
                    // It has just been closed.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    pipe => pipe.unwrap().write_all(&message.concat()).unwrap(),
                }
            }
        }
    }

    fn lines(&self, file: &str) -> Vec<String> {
        let text = fs::read_to_string(self.dir.path().join(file)).unwrap_or_default();
        // A line may be half written.
        let whole = &text[..text.rfind('\n').unwrap_or(0)];
        whole.lines().map(String::from).collect()
    }
}

impl Drop for Fabric {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return self.assert_no_violations();
        }
        for violation in self.violations() {
            eprintln!("verbs misused: {violation}");
        }
    }
}

impl Call {
    fn parse(line: &str) -> Self {
        let mut words = line.split(' ');
        let pid = words.next().unwrap().parse().unwrap();
        let verb = words.next().unwrap().into();
        let fields = words
            .filter_map(|word| word.split_once('='))
            .map(|(key, value)| (key.into(), value.into()))
            .collect();
        Self { pid, verb, fields }
    }

    pub fn text(&self, key: &str) -> &str {
        let value = self.fields.get(key);
        value.unwrap_or_else(|| panic!("no {key} in {self:?}"))
    }

    pub fn number(&self, key: &str) -> u64 {
        self.text(key).parse().unwrap()
    }

    pub fn flag(&self, key: &str) -> bool {
        self.number(key) != 0
    }
}
