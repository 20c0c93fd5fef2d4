//! Two doctors swap handles, probe each other at the same time, and swap what they found.

use std::io::{self, BufReader, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use braid::tools::checkup::{Checkup, Finding, Nic, Probe, Severity};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::options::{Address, Options};
use crate::rendezvous::{self, TimedStream};

const COMMAND: &str = "doctor";
const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct Meeting {
    stream: BufReader<TimedStream>,
    patience: Duration,
}

/// What one host has to say.
#[derive(Serialize, Deserialize)]
pub struct Side {
    pub host: String,
    /// Those of the host alone.
    pub failures: Vec<Finding>,
    /// Or why its engine did not start.
    pub nics: Result<Vec<Nic>, String>,
    /// Or why it could not reach the other's engine. Empty if either did not start.
    pub probes: Result<Vec<Probe>, String>,
}

/// It never changes, so that any two releases can name their mismatch.
#[derive(Serialize, Deserialize)]
struct Greeting {
    braid_doctor: String,
}

#[derive(Serialize, Deserialize)]
struct Offer {
    handle: Option<Vec<u8>>,
    probing_seconds: u16,
}

impl Meeting {
    /// `None` if the options ask for none.
    pub fn arrange(options: &Options) -> Result<Option<Self>> {
        let patience = options.timeout();
        let stream = match (&options.listen, &options.peer) {
            (Some(address), _) => await_caller(address, patience)?,
            (_, Some(address)) => call(address, patience)?,
            _ => return Ok(None),
        };
        stream.set_nodelay(true)?;
        let stream = BufReader::new(TimedStream::new(stream, patience));
        Ok(Some(Self { stream, patience }))
    }

    /// Returns our side and the peer's.
    pub fn hold(mut self, checkup: &Checkup, findings: &[Finding]) -> Result<(Side, Side)> {
        let peer = self.stream.get_ref().stream.peer_addr()?;
        let peer = SocketAddr::new(peer.ip().to_canonical(), peer.port());
        let sides = self.converse(checkup, findings);
        sides.with_context(|| format!("the meeting with {peer} failed"))
    }

    fn converse(&mut self, checkup: &Checkup, findings: &[Finding]) -> Result<(Side, Side)> {
        let braid_doctor = VERSION.into();
        let Greeting { braid_doctor } = self.swap(&Greeting { braid_doctor }, self.patience)?;
        ensure!(
            braid_doctor == VERSION,
            "the other end is version {braid_doctor} and this one {VERSION}; run the same Braid \
             release on both hosts"
        );
        // It answers the peer's probes until the peer has told their outcome.
        let prober = checkup.prober();
        let offer = Offer {
            handle: prober.as_ref().ok().map(|prober| prober.handle()),
            probing_seconds: self.patience.as_secs().try_into()?,
        };
        let offer: Offer = self.swap(&offer, self.patience)?;
        let failures = findings
            .iter()
            .filter(|it| it.severity == Severity::Failure);
        let ours = Side {
            host: checkup.host.host.clone(),
            failures: failures.cloned().collect(),
            nics: (prober.as_ref().map(|prober| prober.nics())).map_err(String::clone),
            probes: match (&prober, &offer.handle) {
                (Ok(prober), Some(handle)) => prober.probe(handle, self.patience),
                _ => Ok(Vec::new()),
            },
        };
        let probing = Duration::from_secs(offer.probing_seconds.into());
        let theirs = self.swap(&ours, probing + self.patience)?;
        Ok((ours, theirs))
    }

    fn swap<T: Serialize + DeserializeOwned + Sync>(
        &mut self,
        ours: &T,
        wait: Duration,
    ) -> Result<T> {
        let writer = TimedStream::new(self.stream.get_ref().stream.try_clone()?, wait);
        self.stream.get_mut().deadline = writer.deadline;
        // Both ends write first, and may have more to say than the sockets hold. A failure to
        // write shows in what is read.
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

fn call(address: &Address, patience: Duration) -> Result<TcpStream> {
    rendezvous::dial((&*address.host, address.port), COMMAND, patience).map_err(|cause| {
        anyhow!(
            "cannot reach {address}: {cause}; start `braid doctor --listen` there, and check the \
             name and any firewall"
        )
    })
}

fn await_caller(address: &Address, patience: Duration) -> Result<TcpStream> {
    // The first takes IPv4 too, and the second serves a kernel without IPv6.
    let everywhere: [IpAddr; 2] = [Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()];
    let everywhere = everywhere.map(|ip| SocketAddr::new(ip, address.port));
    let listener = match &*address.host {
        "" => rendezvous::listen(&everywhere[..]),
        host => rendezvous::listen((host, address.port)),
    };
    let listener = listener.map_err(|cause: io::Error| {
        anyhow!("cannot listen on {address}: {cause}; give --listen another address or port")
    })?;
    let deadline = Some(Instant::now() + patience);
    let caller = rendezvous::accept(listener, COMMAND, deadline, |_: Greeting| true);
    caller.context("cannot take a call")?.ok_or_else(|| {
        anyhow!(
            "nobody called within {patience:?}; run `braid doctor --peer` on the other host \
             meanwhile, or raise --timeout"
        )
    })
}
