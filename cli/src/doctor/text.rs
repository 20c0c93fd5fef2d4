//! The diagnosis as text.

use anstyle::Style;
use braid::tools::checkup::{FIRMWARE_THREADS, Finding, FirmwareCall, Gid, Host, Port, Severity};
use braid::tools::report::Transport;
use unicode_width::UnicodeWidthStr;

use super::Diagnosis;
use super::advice::Advice;
use super::gpus::{GpuPair, Transfer};
use super::matrix::{Matrix, Pair, State};
use super::sources::Setting;
use crate::style::{self, BAD, FAINT, GOOD, HEADING, PLAIN, WARNING, counted};

const NOTHING: &str = "-";

pub fn render(diagnosis: &Diagnosis, all: bool) -> String {
    let host = &diagnosis.host;
    let mut tables = vec![ports(host)];
    if all {
        tables.push(gids(host));
    }
    tables.extend([interfaces(host), passed_over(host)]);
    tables.push(settings(&diagnosis.settings, all));
    tables.push(profile(&diagnosis.profile));
    // Whoever asks for a measurement has seen the plain report.
    if !all && (diagnosis.firmware.is_some() || diagnosis.gpu_pairs.is_some()) {
        tables.clear();
    }
    tables.extend(diagnosis.peer.iter().flat_map(matrices));
    tables.extend(diagnosis.firmware.as_deref().map(firmware));
    let pairs = diagnosis.gpu_pairs.as_deref().unwrap_or_default();
    tables.extend(pairs.chunk_by(|a, b| a.gpu == b.gpu).map(ports_of_gpu));
    let tables: String = tables.iter().map(Table::render).collect();
    summary(diagnosis) + &tables + &verdict(diagnosis)
}

fn summary(Diagnosis { version, host, .. }: &Diagnosis) -> String {
    let devices = match host.ports.len() {
        _ if !host.plugin_starts => "none, since the plugin would not start".into(),
        0 => counted(host.interfaces.len(), "IP interface"),
        ports => counted(ports, "RDMA port"),
    };
    let locked = match host.locked_memory.limit_bytes {
        None => "unlimited".into(),
        Some(_) if host.locked_memory.exempt => "unlimited, by CAP_IPC_LOCK".into(),
        Some(bytes) => format!("{} KiB", bytes >> 10),
    };
    let title = style::paint(HEADING, &format!("Braid {version} on {}", host.host));
    format!("{title}\n  NCCL's devices: {devices}\n  Locked memory:  {locked}\n\n")
}

fn ports(host: &Host) -> Table {
    let headings = [
        "port",
        "fabric",
        "speed",
        "MTU",
        "PCI",
        "GPU-direct",
        "address",
    ];
    let mut table = Table::new("RDMA ports", &headings);
    for port in &host.ports {
        table.add([
            port.name.clone(),
            port.fabric.into(),
            speed(Some(port.megabits)),
            or_nothing(port.mtu),
            or_nothing(port.pci.as_ref()),
            gpu_direct(port),
            address(port),
        ]);
    }
    table
}

fn gpu_direct(Port { gpu_direct, .. }: &Port) -> String {
    let ways = match (gpu_direct.peer_memory, gpu_direct.dma_buf) {
        (false, false) => "no",
        _ if !gpu_direct.offered => "turned off",
        (true, true) => "peer memory, dma-buf",
        (true, false) => "peer memory",
        (false, true) => "dma-buf",
    };
    match gpu_direct.data_direct_pci {
        Some(_) if gpu_direct.uses_data_direct => format!("{ways}, Data Direct"),
        Some(_) => format!("{ways}, Data Direct off"),
        None => ways.to_owned(),
    }
}

fn address(port: &Port) -> String {
    let mut usable = port.gids.iter().filter(|gid| gid.passed_over.is_none());
    let Some(best) = usable.next() else {
        return "none".into();
    };
    let lid = port.lid.map_or(String::new(), |lid| format!("LID {lid}, "));
    let rest = match usable.count() {
        0 => String::new(),
        more => format!(", and {more} more"),
    };
    format!("{lid}GID {}: {}{rest}", best.index, gid_address(best))
}

fn gid_address(gid: &Gid) -> String {
    match gid.roce_version {
        Some(version) => format!("{} (v{version})", gid.address),
        None => gid.address.to_string(),
    }
}

fn gids(host: &Host) -> Table {
    let mut table = Table::new("GIDs, the best first", &["port", "index", "address", "use"]);
    for port in &host.ports {
        for gid in &port.gids {
            let usage = gid
                .passed_over
                .map_or("yes".into(), |why| format!("no: {why}"));
            let index = gid.index.to_string();
            table.add([port.name.clone(), index, gid_address(gid), usage]);
        }
    }
    table
}

fn interfaces(host: &Host) -> Table {
    let title = if host.ports.is_empty() {
        "IP interfaces"
    } else {
        "IP interfaces, for set-up and fallback"
    };
    let mut table = Table::new(title, &["interface", "speed", "MTU", "addresses"]);
    for it in &host.interfaces {
        let (speed, mtu) = (speed(it.megabits), or_nothing(it.mtu));
        table.add([it.name.clone(), speed, mtu, it.addresses.join(" ")]);
    }
    table
}

fn passed_over(host: &Host) -> Table {
    let mut table = Table::new("Passed over", &[]);
    for nic in &host.passed_over {
        table.add([nic.name.clone(), nic.reason.clone()]);
    }
    table
}

fn settings(settings: &[Setting], all: bool) -> Table {
    let mut table = Table::new("Settings", &[]);
    for setting in settings.iter().filter(|it| all || it.source.is_some()) {
        let mut source = setting.source.clone().unwrap_or("default".into());
        if !setting.overrides.is_empty() {
            source += &format!(", overriding {}", setting.overrides.join(" and "));
        }
        let assignment = format!("{}={}", setting.name, setting.value);
        table.add_styled([(PLAIN, assignment), (FAINT, source)]);
    }
    table
}

fn profile(advice: &Advice) -> Table {
    let mut table = Table::new("Profile", &[]);
    for sentence in advice.message.split_inclusive(". ") {
        table.add([sentence.into()]);
    }
    table
}

/// For each transport, a grid of the pairs and then a table of causes.
fn matrices(matrix: &Matrix) -> Vec<Table> {
    let mut tables = Vec::new();
    for pairs in matrix.pairs.chunk_by(|a, b| a.transport == b.transport) {
        let kind = match pairs[0].transport {
            Transport::Verbs => "RDMA",
            Transport::Tcp => "TCP",
            _ => "Shared memory",
        };
        let rows: Vec<_> = pairs.chunk_by(|a, b| a.local == b.local).collect();
        let remotes = rows[0].iter().map(|pair| pair.remote.as_str());
        let headings: Vec<_> = [""].into_iter().chain(remotes).collect();
        let title = format!("{kind} between this host (rows) and {}", matrix.host);
        let mut grid = Table::new(title, &headings);
        for row in rows {
            let name = (FAINT, row[0].local.as_str());
            grid.add_styled([name].into_iter().chain(row.iter().map(cell)));
        }
        let title = format!("{kind} pairs that do not work (normal between separate rails)");
        let mut causes = Table::new(title, &[]);
        let (unrouted, routed): (Vec<_>, Vec<_>) =
            pairs.iter().partition(|pair| pair.state == State::NoRoute);
        for pair in routed {
            if let Some(cause) = &pair.cause {
                causes.add([format!("{} - {}", pair.local, pair.remote), cause.clone()]);
            }
        }
        if let Some(cause) = unrouted.first().and_then(|pair| pair.cause.clone()) {
            causes.add(["no route".into(), cause]);
        }
        tables.push(grid);
        // Shared memory has a single pair, which gets a warning of its own.
        if pairs[0].transport != Transport::Shm {
            tables.push(causes);
        }
    }
    tables
}

fn cell(pair: &Pair) -> (Style, &str) {
    match pair.state {
        State::Works => (GOOD, "ok"),
        State::OneWay => (WARNING, "one way"),
        State::Fails => (WARNING, "fails"),
        State::NoRoute => (FAINT, "no route"),
        State::Unknown => (WARNING, "unknown"),
    }
}

fn firmware(calls: &[FirmwareCall]) -> Table {
    let together = format!("median of {FIRMWARE_THREADS} threads");
    let headings = ["adapter", "call", "median alone", "max", &together, "max"];
    let mut table = Table::new("Firmware times, in microseconds", &headings);
    for it in calls {
        let times = [&it.alone, &it.together].map(|it| [it.median_us, it.max_us]);
        let times = times.as_flattened().iter().map(u128::to_string);
        table.add(
            [it.adapter.clone(), it.call.into()]
                .into_iter()
                .chain(times),
        );
    }
    table
}

fn ports_of_gpu(pairs: &[GpuPair]) -> Table {
    let headings = [
        "port",
        "distance",
        "standby",
        "polled buffers",
        "reads",
        "writes",
    ];
    let mut table = Table::new(format!("GPU {}", pairs[0].gpu), &headings);
    let outcome = |transfer: &Transfer| match transfer {
        Transfer::Works { gb_s } => (GOOD, format!("{gb_s:.1} GB/s")),
        Transfer::Fails { .. } => (WARNING, "fails".into()),
        Transfer::WrongData => (BAD, "wrong data".into()),
        Transfer::NotTried => (FAINT, "not tried".into()),
    };
    for GpuPair {
        port,
        reads,
        writes,
        ..
    } in pairs
    {
        let order = match port.standby_order {
            0 => "own".into(),
            order => order.to_string(),
        };
        let polled = if port.bounces { "bounced" } else { "direct" };
        let place = [
            port.port.clone(),
            port.distance.into(),
            order,
            polled.into(),
        ];
        let place = place.into_iter().map(|cell| (PLAIN, cell));
        table.add_styled(place.chain([reads, writes].map(outcome)));
    }
    table
}

fn verdict(Diagnosis { findings, peer, .. }: &Diagnosis) -> String {
    if findings.is_empty() {
        let limit = match peer {
            Some(_) => "",
            None => " No cable was tried; braid check finds dead, slow and lossy ones.",
        };
        return style::paint(GOOD, "No problem found.") + limit + "\n";
    }
    let mut text = String::new();
    for finding in findings {
        let label = match finding.severity {
            Severity::Failure => style::paint(BAD, "FAILURE"),
            Severity::Warning => style::paint(WARNING, "warning"),
        };
        text += &format!("{label}  {}\n", style::sanitize(&finding.message));
    }
    let is_failure = |it: &&Finding| it.severity == Severity::Failure;
    let failures = findings.iter().filter(is_failure).count();
    let warnings = counted(findings.len() - failures, "warning");
    format!("{text}\n{}, {warnings}.\n", counted(failures, "failure"))
}

fn speed(megabits: Option<i32>) -> String {
    or_nothing(megabits.map(|megabits| format!("{} Gb/s", f64::from(megabits) / 1e3)))
}

fn or_nothing(value: Option<impl ToString>) -> String {
    value.map_or(NOTHING.into(), |value| value.to_string())
}

/// A longer cell shifts only the rest of its own row, rather than widening the column.
const WIDEST_COLUMN: usize = 48;

/// Aligned columns of untrusted text.
struct Table {
    title: String,
    rows: Vec<Vec<(Style, String)>>,
    headings: usize,
}

impl Table {
    fn new(title: impl Into<String>, headings: &[&str]) -> Self {
        let mut table = Self {
            title: title.into(),
            rows: Vec::new(),
            headings: usize::from(!headings.is_empty()),
        };
        if !headings.is_empty() {
            table.add_styled(headings.iter().map(|&heading| (FAINT, heading)));
        }
        table
    }

    fn add(&mut self, cells: impl IntoIterator<Item = String>) {
        self.add_styled(cells.into_iter().map(|cell| (PLAIN, cell)));
    }

    fn add_styled(&mut self, cells: impl IntoIterator<Item = (Style, impl AsRef<str>)>) {
        let cells = cells.into_iter();
        let cells = cells.map(|(style, text)| (style, style::sanitize(text.as_ref())));
        self.rows.push(cells.collect());
    }

    /// Renders the table and an empty line, or nothing if the table has no rows.
    fn render(&self) -> String {
        if self.rows.len() == self.headings {
            return String::new();
        }
        let width = |column: usize| {
            let widths = self.rows.iter().filter_map(|row| row.get(column));
            let widths = widths.map(|(_, text)| text.width());
            widths.filter(|&it| it <= WIDEST_COLUMN).max().unwrap_or(0)
        };
        let columns = self.rows.iter().map(Vec::len).max().unwrap_or(0);
        let widths: Vec<_> = (0..columns).map(width).collect();
        let mut text = style::paint(HEADING, &self.title) + "\n";
        for row in &self.rows {
            let mut line = String::new();
            for ((style, cell), width) in row.iter().zip(&widths) {
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                line += &format!("  {}{padding}", style::paint(*style, cell));
            }
            text += line.trim_end();
            text += "\n";
        }
        text + "\n"
    }
}
