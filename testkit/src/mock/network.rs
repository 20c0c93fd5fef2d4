//! Faults of adapters and cables. A name stands for the devices of that name on every host.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;

use super::{Event, Fabric};

// The layout of `struct network` in verbs/network.c.
const ROW: u64 = 64;
const NAME: usize = 32;
const CONDITION_ROW: u64 = 128;
const CONDITIONS: usize = 32;
const GAPS: usize = 64;
const FIRMWARE_FAULTS: usize = 32;
const GAPS_AT: u64 = CONDITION_ROW * CONDITIONS as u64;
const FIRMWARE_FAULTS_AT: u64 = GAPS_AT + ROW * GAPS as u64;
const COMMANDS_AT: u64 = FIRMWARE_FAULTS_AT + ROW * FIRMWARE_FAULTS as u64;

/// The members of `struct condition`, after the name.
#[derive(Clone, Copy)]
enum Field {
    Cut,
    Down,
    Keyless,
    Absent,
    Removals,
    Lid,
    Allowance,
    HoldsReads,
    FirmwareHangs,
    CommandMicros,
    Paused,
    LastLostQp,
    DeadSpines,
    FlowRate,
}

pub(super) struct Network {
    file: File,
    devices: Mutex<Vec<String>>,
    gaps: Mutex<usize>,
    /// The device and the verb of each row.
    firmware_faults: Mutex<Vec<[String; 2]>>,
}

impl Network {
    pub(super) fn new(dir: &Path) -> Self {
        let file = File::create_new(dir.join("network")).unwrap();
        file.set_len(COMMANDS_AT + 8).unwrap();
        Self {
            file,
            devices: Mutex::default(),
            gaps: Mutex::default(),
            firmware_faults: Mutex::default(),
        }
    }

    fn change(&self, device: &str, field: Field, change: impl FnOnce(u32) -> u32) {
        let mut devices = self.devices.lock().unwrap();
        let row = devices.iter().position(|name| name == device);
        let row = row.unwrap_or_else(|| {
            assert!(devices.len() < CONDITIONS);
            self.write_name(device, devices.len() as u64 * CONDITION_ROW);
            devices.push(device.into());
            devices.len() - 1
        });
        let offset = row as u64 * CONDITION_ROW + NAME as u64 + 4 * field as u64;
        let mut bytes = [0; 4];
        self.file.read_exact_at(&mut bytes, offset).unwrap();
        let value = change(u32::from_ne_bytes(bytes)).to_ne_bytes();
        self.file.write_all_at(&value, offset).unwrap();
    }

    fn set(&self, device: &str, field: Field, value: u32) {
        self.change(device, field, |_| value);
    }

    fn set_firmware_fault(&self, device: &str, verb: &str, delay_ms: u32, code: i32) {
        let mut faults = self.firmware_faults.lock().unwrap();
        let row = faults.iter().position(|names| *names == [device, verb]);
        let row = row.unwrap_or_else(|| {
            faults.push([device.into(), verb.into()]);
            faults.len() - 1
        });
        assert!(row < FIRMWARE_FAULTS);
        let offset = FIRMWARE_FAULTS_AT + row as u64 * ROW;
        let values = [delay_ms.to_ne_bytes(), code.to_ne_bytes()].concat();
        self.file.write_all_at(&values, offset + ROW - 8).unwrap();
        self.write_name(verb, offset + NAME as u64);
        self.write_name(device, offset);
    }

    fn write_name(&self, name: &str, offset: u64) {
        assert!(name.len() < NAME);
        self.file.write_all_at(name.as_bytes(), offset).unwrap();
    }
}

impl Fabric {
    /// Loses every packet, with no event, while the port stays active.
    pub fn cut(&self, device: &str) {
        self.network.set(device, Field::Cut, 1);
    }

    /// Cuts the device once it has sent `bytes` more, not counting probes, and records a `cut`.
    pub fn cut_after(&self, device: &str, bytes: u32) {
        self.network.set(device, Field::Allowance, bytes);
    }

    /// Also calls off a cut that is still to come.
    pub fn mend(&self, device: &str) {
        self.network.set(device, Field::Allowance, 0);
        self.network.set(device, Field::Cut, 0);
    }

    /// Holds up the packets of one priority, to and from the device, as flow control does. The
    /// priority is the service level on InfiniBand, and the traffic class divided by 32 on RoCE.
    pub fn pause(&self, device: &str, priority: u8) {
        (self.network).change(device, Field::Paused, |paused| paused | 1 << priority);
    }

    /// Ends the pauses of all priorities.
    pub fn resume(&self, device: &str) {
        self.network.set(device, Field::Paused, 0);
    }

    /// Loses the packets of the queue pairs that links now have on the device, as a switch does
    /// that hashes them to a dead cable. Probes and later queue pairs get through.
    pub fn lose_queue_pairs(&self, device: &str) {
        let numbers = self
            .calls("create_qp")
            .into_iter()
            .map(|qp| qp.number("id"));
        let last = numbers.max().expect("a queue pair");
        self.network.set(device, Field::LastLostQp, last as u32);
    }

    /// Loses the packets of the device's flows that hash to that spine of four, probes included.
    /// `None` repairs it.
    pub fn kill_spine(&self, device: &str, spine: Option<u8>) {
        let spines = spine.map_or(0, |spine| 1 << spine);
        self.network.set(device, Field::DeadSpines, spines);
    }

    /// Limits what each of the device's queue pairs sends, in KiB a second. 0 lifts the limit.
    pub fn limit_flows(&self, device: &str, rate: u32) {
        self.network.set(device, Field::FlowRate, rate);
    }

    /// Keeps the device's reads, which are flushes, waiting.
    pub fn hold_reads(&self, device: &str, held: bool) {
        self.network.set(device, Field::HoldsReads, held.into());
    }

    /// From now on these two cannot reach each other.
    pub fn separate(&self, one: &str, other: &str) {
        let mut gaps = self.network.gaps.lock().unwrap();
        assert!(*gaps < GAPS);
        let offset = GAPS_AT + *gaps as u64 * ROW;
        self.network.write_name(one, offset);
        self.network.write_name(other, offset + NAME as u64);
        *gaps += 1;
    }

    /// Takes down the port of a device that has only one.
    pub fn take_down(&self, device: &str) {
        self.network.set(device, Field::Down, 1);
        self.raise(device, Event::PortError, 1);
    }

    pub fn bring_up(&self, device: &str) {
        self.network.set(device, Field::Down, 0);
        self.raise(device, Event::PortActive, 1);
    }

    /// Queue pairs that were connected under the old LID fall silent.
    pub fn change_lid(&self, device: &str, lid: u16) {
        self.network.set(device, Field::Lid, lid.into());
        self.raise(device, Event::LidChange, 1);
    }

    /// The kernel's first step in removing a device: work that needs a key of its fails.
    pub fn revoke_keys(&self, device: &str) {
        self.network.set(device, Field::Keyless, 1);
    }

    /// Removes the device. Its open contexts can then only destroy what they hold.
    pub fn remove(&self, device: &str) {
        self.network.set(device, Field::Absent, 1);
        self.network.change(device, Field::Removals, |n| n + 1);
        self.network.set(device, Field::Keyless, 0);
        self.raise(device, Event::DeviceFatal, 0);
    }

    /// Lists a removed device again.
    pub fn restore(&self, device: &str) {
        self.network.set(device, Field::Absent, 0);
    }
}

/// The calls that an adapter's firmware answers, those for probes included: `create_qp`,
/// `modify_qp`, `query_qp`, `destroy_qp`, `create_cq`, `destroy_cq`, `reg_mr`, `dereg_mr`,
/// `alloc_pd`, `dealloc_pd`, `query_port`, `query_port_speed`, `query_device` and `close_device`.
/// Traffic and other devices go on during a fault. Each call that meets a fault first records a
/// `firmware_fault` with its `call` and `device`. A new fault replaces the last one for that device
/// and verb.
impl Fabric {
    /// How many commands mlx5 would have issued so far, for all devices and processes.
    pub fn firmware_commands(&self) -> u64 {
        let (file, mut bytes) = (&self.network.file, [0; 8]);
        file.read_exact_at(&mut bytes, COMMANDS_AT).unwrap();
        u64::from_ne_bytes(bytes)
    }

    /// Each command takes `time`, and waits for the earlier commands of all processes.
    pub fn time_commands(&self, device: &str, time: Duration) {
        let micros = time.as_micros().try_into().unwrap();
        self.network.set(device, Field::CommandMicros, micros);
    }

    /// While the firmware hangs, all its calls wait.
    pub fn hang_firmware(&self, device: &str, hangs: bool) {
        self.network.set(device, Field::FirmwareHangs, hangs.into());
    }

    /// The calls fail with the errno `code`, and change nothing.
    pub fn fail_calls(&self, device: &str, verb: &str, code: i32) {
        self.network.set_firmware_fault(device, verb, 0, code);
    }

    /// The calls take effect after `delay`.
    pub fn delay_calls(&self, device: &str, verb: &str, delay: Duration) {
        let delay_ms = delay.as_millis().try_into().unwrap_or(u32::MAX);
        self.network.set_firmware_fault(device, verb, delay_ms, 0);
    }

    /// The calls wait until [`Fabric::repair_calls`].
    pub fn hang_calls(&self, device: &str, verb: &str) {
        self.delay_calls(device, verb, Duration::MAX);
    }

    /// Ends the fault, and lets the calls that wait go on.
    pub fn repair_calls(&self, device: &str, verb: &str) {
        self.delay_calls(device, verb, Duration::ZERO);
    }
}
