//! The exchange between two `braid doctor` processes: they swap handles, probe each other at the
//! same time, and swap their results.

use std::io::{self, BufReader, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use braid::tools::checkup::{Checkup, Finding, Nic, Probe, Severity};
use braid::tools::profile::{Profile, Tuning};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Address, Options};
use crate::rendezvous::{self, TimedStream};

const COMMAND: &str = "doctor";
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Exchange {
    stream: BufReader<TimedStream>,
    timeout: Duration,
}

/// One host's results.
#[derive(Serialize, Deserialize)]
pub struct HostReport {
    pub host: String,
    /// The failures that the host found by itself.
    pub failures: Vec<Finding>,
    /// The host's NICs, or why its engine did not start.
    pub nics: Result<Vec<Nic>, String>,
    /// The host's probes, or why it could not reach the other engine. Empty if either did not
    /// start.
    pub probes: Result<Vec<Probe>, String>,
    /// The shortest round trip to the other host.
    pub round_trip: Option<Duration>,
    pub tuning: Tuning,
    /// The profile that suits the host by itself.
    pub fitting_profile: Profile,
}

/// The greeting never changes, so that any two releases can detect a mismatch.
#[derive(Serialize, Deserialize)]
struct Greeting {
    braid_doctor: String,
}

#[derive(Serialize, Deserialize)]
struct Offer {
    handle: Option<Vec<u8>>,
    probing_seconds: u16,
}

impl Exchange {
    /// Returns `None` if the options name no peer.
    pub fn connect(options: &Options) -> Result<Option<Self>> {
        let timeout = options.timeout();
        let stream = match (&options.listen, &options.peer) {
            (Some(address), _) => accept_peer(address, timeout)?,
            (_, Some(address)) => connect_to_peer(address, timeout)?,
            _ => return Ok(None),
        };
        stream.set_nodelay(true)?;
        let stream = BufReader::new(TimedStream::new(stream, timeout));
        Ok(Some(Self { stream, timeout }))
    }

    /// Returns our report and the peer's.
    pub fn run(
        mut self,
        checkup: &Checkup,
        findings: &[Finding],
    ) -> Result<(HostReport, HostReport)> {
        let peer = self.stream.get_ref().stream.peer_addr()?;
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let sides = self.probe_and_swap(checkup, findings);
        sides.with_context(|| format!("the meeting with {peer} failed"))
    }

    fn probe_and_swap(
        &mut self,
        checkup: &Checkup,
        findings: &[Finding],
    ) -> Result<(HostReport, HostReport)> {
        let braid_doctor = VERSION.into();
        let Greeting { braid_doctor } = self.swap(&Greeting { braid_doctor }, self.timeout)?;
        ensure!(
            braid_doctor == VERSION,
            "the other end is version {braid_doctor} and this one {VERSION}; run the same Braid \
             release on both hosts"
        );
        // The prober answers the peer's probes, so it must live until the peer has reported.
        let prober = checkup.prober();
        let offer = Offer {
            handle: prober.as_ref().ok().map(|prober| prober.handle()),
            probing_seconds: self.timeout.as_secs().try_into()?,
        };
        let offer: Offer = self.swap(&offer, self.timeout)?;
        let failures = findings
            .iter()
            .filter(|it| it.severity == Severity::Failure);
        let probed = match (&prober, &offer.handle) {
            (Ok(prober), Some(handle)) => prober.probe(handle, self.timeout),
            _ => Ok(Default::default()),
        };
        let ours = HostReport {
            host: checkup.host.host.clone(),
            failures: failures.cloned().collect(),
            nics: (prober.as_ref().map(|prober| prober.nics())).map_err(String::clone),
            round_trip: probed.as_ref().ok().and_then(|(_, round_trip)| *round_trip),
            probes: probed.map(|(probes, _)| probes),
            tuning: checkup.tuning,
            fitting_profile: checkup.fitting_profile,
        };
        let probing = Duration::from_secs(offer.probing_seconds.into());
        let theirs = self.swap(&ours, probing + self.timeout)?;
        Ok((ours, theirs))
    }

    fn swap<T: Serialize + DeserializeOwned + Sync>(
        &mut self,
        ours: &T,
        wait: Duration,
    ) -> Result<T> {
        let writer = TimedStream::new(self.stream.get_ref().stream.try_clone()?, wait);
        self.stream.get_mut().deadline = writer.deadline;
        // Both ends write first, and may write more than the sockets hold. A failed write shows up
        // as a failed read.
        let theirs = thread::scope(|scope| {
            scope.spawn(|| rendezvous::write(writer, ours));
            rendezvous::read(&mut self.stream, COMMAND)
        });
        const FIX: &str = "check that `braid doctor` is what runs there";
        match theirs {
            Ok(Some(theirs)) => Ok(theirs),
            Ok(None) => bail!("the other end hung up; {FIX}"),
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {
                bail!("the other end was silent for {wait:?}; {FIX}")
            }
            Err(cause) => bail!("{cause}; {FIX}"),
        }
    }
}

fn connect_to_peer(address: &Address, timeout: Duration) -> Result<TcpStream> {
    rendezvous::connect((&*address.host, address.port), COMMAND, timeout).map_err(|cause| {
        anyhow!(
            "cannot reach {address}: {cause}; start `braid doctor --listen` there, and check the \
             name and any firewall"
        )
    })
}

fn accept_peer(address: &Address, timeout: Duration) -> Result<TcpStream> {
    // The IPv6 socket accepts IPv4 too. The second address is for a kernel without IPv6.
    let everywhere: [IpAddr; 2] = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let everywhere = everywhere.map(|ip| SocketAddr::new(ip, address.port));
    let listener = match &*address.host {
        "" => rendezvous::listen(&everywhere[..]),
        host => rendezvous::listen((host, address.port)),
    };
    let listener = listener.map_err(|cause: io::Error| {
        anyhow!("cannot listen on {address}: {cause}; give --listen another address or port")
    })?;
    let deadline = Some(Instant::now() + timeout);
    let caller = rendezvous::accept(listener, COMMAND, deadline, |_: Greeting| true);
    caller.context("cannot take a call")?.ok_or_else(|| {
        anyhow!(
            "nobody called within {timeout:?}; run `braid doctor --peer` on the other host \
             meanwhile, or raise --timeout"
        )
    })
}
