//! The process that loads a plugin and does what the coordinator orders.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use braid::tools::report::Transport;
use nccl_plugin_host::{Handle, Plugin, abi, gpu, log};

use super::protocol::{self, Identity, Order, Reply};
use super::traffic::Link;
use crate::ranks::{self, Selection};
use crate::style::listed;

pub const RANK_COMMAND: &str = "bench-rank";

#[derive(clap::Args)]
pub struct RankOptions {
    #[arg(long)]
    device: Option<String>,
    library: PathBuf,
}

/// The socket to the process that started this one.
struct Control(BufReader<UnixStream>);

pub fn run_rank(options: &RankOptions) -> Result<()> {
    // A rank that spins in a plugin would never notice that its parent has gone.
    // SAFETY: this option takes a signal number and touches no memory.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
    let socket = std::io::stdin().as_fd().try_clone_to_owned()?;
    let mut control = Control(BufReader::new(socket.into()));
    if let Err(error) = serve(&mut control, options) {
        control.report_failure(&error);
    }
    Ok(())
}

fn serve(control: &mut Control, options: &RankOptions) -> Result<()> {
    let Order::Listen { needs_gpu } = control.next()? else {
        bail!("expected the order to listen");
    };
    log::echo_up_to(log_level());
    if needs_gpu {
        gpu::enter()?;
    }
    let plugin = Plugin::load(&options.library)?;
    let net = plugin.init()?;
    let names = (0..net.devices()?).map(|device| Ok(net.properties(device)?.name));
    let names = names.collect::<Result<Vec<_>>>()?;
    let device = find_device(options.device.as_deref().unwrap_or("0").trim(), &names)?;
    let properties = net.properties(device)?;
    let identity = Identity {
        name: plugin.name().into(),
        abi: plugin.version(),
        device: properties.name,
    };
    let (listener, handle) = net.listen(device)?;
    control.reply(Reply::Listening {
        handle: handle.into(),
        plugin: identity.clone(),
        takes_gpu_memory: properties.ptr_support & abi::PTR_CUDA != 0,
    })?;

    let Order::Connect {
        handle,
        largest,
        memory,
    } = control.next()?
    else {
        bail!("expected the order to connect");
    };
    let handle = Handle::try_from(&handle[..]).context("the peer's handle is malformed")?;
    let (sender, receiver) = net.connect(device, &handle).finish_with(listener)?;
    let link = Link::new(sender, receiver, largest, memory)?;
    // Braid passes over a NIC that does not work, which would put another's figures under its name.
    let own_nics = || {
        let nics = nics_in_use()?;
        ensure!(
            options.device.is_none() || nics.iter().all(|nic| identity.has_nic(nic)),
            "the traffic takes {} and not only {}, which --device names; braid doctor --peer shows \
             what that NIC reaches",
            listed(&nics),
            identity.device
        );
        Ok(nics)
    };
    let passes = own_nics().and_then(|_| run_passes(control, &link));
    let nics = match passes.and_then(|()| own_nics()) {
        Ok(nics) => nics,
        Err(error) => {
            // Report first, since a plugin that has failed may also hang as it closes.
            control.report_failure(&error);
            let _ = link.close();
            return Ok(());
        }
    };
    link.close()?;
    net.finalize()?;
    let transports = logged_transports();
    control.reply(Reply::Closed { transports, nics })?;
    // Wait for the coordinator to hang up, since it takes an earlier exit for a crash.
    let _ = control.next();
    Ok(())
}

/// Runs passes until the order to close.
fn run_passes(control: &mut Control, link: &Link) -> Result<()> {
    control.reply(Reply::Connected)?;
    loop {
        let elapsed = match control.next()? {
            Order::Lead(pass) => link.lead(pass)?,
            Order::Follow(pass) => link.follow(pass)?,
            Order::Close => return Ok(()),
            _ => bail!("expected a pass or the order to close"),
        };
        let seconds = elapsed.as_secs_f64();
        control.reply(Reply::Passed { seconds })?;
    }
}

fn find_device(wanted: &str, names: &[String]) -> Result<c_int> {
    // Braid's own output names a port as ADAPTER:PORT.
    let is_named = |name: &String| {
        [name.as_str(), name.trim_end_matches("_dma")].contains(&wanted.trim_end_matches(":1"))
    };
    let by_number = wanted.parse().ok().filter(|&it: &usize| it < names.len());
    let device = by_number
        .or_else(|| names.iter().position(is_named))
        .with_context(|| {
            format!(
                "there is no device {wanted}: the plugin has {}, numbered from 0",
                names.join(", ")
            )
        })?;
    Ok(device as c_int)
}

/// The NICs that Braid's links in this process use or have used. Another plugin gives none.
fn nics_in_use() -> Result<Vec<String>> {
    let own = Selection {
        pid: vec![std::process::id()],
        all_users: false,
    };
    let mut nics = BTreeSet::new();
    for report in ranks::survey(&own)?.into_iter().map(|rank| rank.report) {
        let paths = report.peers.into_iter().flat_map(|peer| peer.paths);
        nics.extend(
            paths
                .filter(|it| it.links > 0)
                .map(|it| (it.transport, it.local.nic)),
        );
        let totals = report
            .totals
            .into_iter()
            .filter(|total| total.counts.bytes > 0);
        nics.extend(totals.map(|total| (total.transport, total.nic)));
    }
    nics.retain(|(transport, _)| matches!(transport, Transport::Verbs | Transport::Tcp));
    let name = |(_, nic): (_, String)| match nic.is_empty() {
        true => "an interface that NCCL_SOCKET_IFNAME leaves out".into(),
        false => nic,
    };
    Ok(nics.into_iter().map(name).collect())
}

fn log_level() -> c_int {
    let level = std::env::var("NCCL_DEBUG").unwrap_or_default();
    match level.to_uppercase().as_str() {
        "TRACE" => abi::LOG_TRACE,
        "INFO" => abi::LOG_INFO,
        _ => abi::LOG_WARN,
    }
}

/// The transports that carried bytes, from the line that Braid logs when it closes a link. The
/// transport that a link was set up over may have carried none.
fn logged_transports() -> Vec<String> {
    let lines = log::take();
    let closings = lines.iter().filter_map(|line| {
        let (_, event) = line.text.split_once("NET/Braid : closed the link ")?;
        Some(event.split_once(": ")?.1)
    });
    let counts = closings.flat_map(|counts| counts.split(", "));
    let used: BTreeSet<_> = counts
        .filter_map(|count| count.trim().split_once(" bytes over "))
        .filter_map(|(bytes, transport)| (bytes != "0").then_some(transport))
        .collect();
    used.into_iter().map(String::from).collect()
}

impl Control {
    fn next(&mut self) -> Result<Order> {
        protocol::read(&mut self.0)?.context("the coordinator has gone")
    }

    fn reply(&self, reply: Reply) -> Result<()> {
        Ok(protocol::write(self.0.get_ref(), &reply)?)
    }

    fn report_failure(&self, error: &anyhow::Error) {
        // If nobody listens any more, the run has already failed for another reason.
        let _ = self.reply(Reply::Failed(format!("{error:#}")));
    }
}
