//! Ranks on another host: the server that starts them, and the coordinator's connection to it.

use std::io::{BufReader, ErrorKind};
use std::net::{Shutdown, TcpStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;

use super::Options;
use super::local::{LocalRanks, Placement};
use super::protocol::{self, Answer, Call, Order, Reply};
use crate::rendezvous::{self, TimedStream};

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub struct RemoteRanks(TcpStream);

impl RemoteRanks {
    /// `timeout` is how long the coordinator waits for one step.
    pub fn connect(
        address: &str,
        plugins: usize,
        timeout: Duration,
        deliver: impl Fn(Answer) + Send + 'static,
    ) -> Result<Self> {
        let stream = rendezvous::connect(address, protocol::COMMAND, timeout)
            .with_context(|| format!("cannot reach {address}"))?;
        stream.set_nodelay(true)?;
        let hello = Call::Hello {
            version: VERSION.into(),
            plugins,
            patience_ms: timeout.as_millis().try_into()?,
        };
        protocol::write(&stream, &hello)?;
        let mut answers = BufReader::new(stream.try_clone()?);
        thread::spawn(move || {
            let cause = loop {
                match protocol::read(&mut answers) {
                    Ok(Some(answer)) => deliver(answer),
                    Ok(None) => break "it closed the connection".into(),
                    Err(error) => break error.to_string(),
                }
            };
            deliver(failure(format!("lost the server: {cause}")));
        });
        Ok(Self(stream))
    }

    pub fn order(&self, plugin: usize, order: Order) {
        self.call(&Call::Order { plugin, order });
    }

    /// Tells the server that the run succeeded.
    pub fn finish(&self) {
        self.call(&Call::Goodbye);
    }

    fn call(&self, call: &Call) {
        // If the server is gone, the reader says so, after whatever reason the server gave.
        let _ = protocol::write(&self.0, call);
    }
}

impl Drop for RemoteRanks {
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// Serves one run.
pub fn serve(address: &str, libraries: &[PathBuf], options: &Options) -> Result<()> {
    let listener =
        rendezvous::listen(address).with_context(|| format!("cannot listen on {address}"))?;
    let is_hello = |call| matches!(call, Call::Hello { .. });
    let stream = rendezvous::accept(listener, protocol::COMMAND, None, is_hello)?;
    let stream = stream.context("no client called")?;
    let client = stream.peer_addr()?;
    let outcome = relay(&stream, libraries, options);
    if let Err(error) = &outcome {
        let _ = protocol::write(&stream, &failure(format!("{error:#}")));
    }
    outcome.with_context(|| format!("the run with {client} failed"))
}

fn relay(stream: &TcpStream, libraries: &[PathBuf], options: &Options) -> Result<()> {
    stream.set_nodelay(true)?;
    let mut calls = BufReader::new(TimedStream::new(stream.try_clone()?, options.timeout()));
    let Call::Hello {
        version,
        plugins,
        patience_ms,
    } = next_call(&mut calls, options.timeout())?
    else {
        bail!("the client did not introduce itself");
    };
    ensure!(
        version == VERSION,
        "the client is version {version}, the server {VERSION}"
    );
    ensure!(
        plugins == libraries.len(),
        "give --against on both hosts or on neither"
    );
    let timeout = options.timeout() + Duration::from_millis(patience_ms);

    let writer = Arc::new(Mutex::new(stream.try_clone()?));
    let first_failure = Arc::new(Mutex::new(None));
    let failures = Arc::clone(&first_failure);
    let placement = Placement {
        device: options.device,
        peer_is_local: false,
    };
    let ranks = LocalRanks::start(libraries, placement, move |answer| {
        if let Reply::Failed(reason) = &answer.reply {
            failures.lock().get_or_insert_with(|| reason.clone());
        }
        let _ = protocol::write(&*writer.lock(), &answer);
    })?;
    loop {
        match next_call(&mut calls, timeout) {
            Ok(Call::Order { plugin, order }) => ranks.order(plugin, &order)?,
            Ok(Call::Goodbye) => return Ok(()),
            Ok(Call::Hello { .. }) => bail!("the client introduced itself twice"),
            Err(error) => {
                let reason = first_failure.lock().take();
                return Err(reason.map_or(error, anyhow::Error::msg));
            }
        }
    }
}

fn next_call(calls: &mut BufReader<TimedStream>, limit: Duration) -> Result<Call> {
    calls.get_mut().deadline = Instant::now() + limit;
    match protocol::read(calls) {
        Err(error) if error.kind() == ErrorKind::WouldBlock => bail!("the client fell silent"),
        call => call?.context("the client left before the end"),
    }
}

fn failure(reason: String) -> Answer {
    Answer {
        plugin: 0,
        reply: Reply::Failed(reason),
    }
}
