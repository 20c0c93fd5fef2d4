//! The process that loads a plugin and does what the coordinator orders.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::io::BufReader;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use nccl_plugin_host::{Handle, Plugin, abi, gpu, log};

use super::protocol::{self, Identity, Order, Reply};
use super::traffic::Link;

pub const RANK_COMMAND: &str = "bench-rank";

#[derive(clap::Args)]
pub struct RankOptions {
    device: c_int,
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
    let (net, device) = (plugin.init()?, options.device);
    let devices = net.devices()?;
    ensure!(
        device < devices,
        "there is no device {device}: the plugin has {devices}"
    );
    let properties = net.properties(device)?;
    let identity = Identity {
        name: plugin.name().into(),
        abi: plugin.version(),
        device: properties.name,
    };
    let (listener, handle) = net.listen(device)?;
    control.reply(Reply::Listening {
        handle: handle.into(),
        plugin: identity,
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
    if let Err(error) = run_passes(control, &link) {
        // Report first, since a plugin that has failed may also hang as it closes.
        control.report_failure(&error);
        let _ = link.close();
        return Ok(());
    }
    link.close()?;
    net.finalize()?;
    let transports = logged_transports();
    control.reply(Reply::Closed { transports })?;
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
