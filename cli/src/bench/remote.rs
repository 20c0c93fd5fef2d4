//! Ranks on another host: the server that starts them, and the coordinator's connection to it.

use std::net::Shutdown;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use socket2::Socket;

use super::Options;
use super::local::{LocalRanks, Placement};
use super::protocol::{self, Answer, COMMAND, Call, Order, Reply};
use crate::meeting::{self, Address, Channel, Listener};

/// The coordinator limits each step itself, so the reader of its answers needs no limit.
const NO_LIMIT: Duration = Duration::from_secs(365 * 24 * 3600);

pub struct RemoteRanks(Socket);

impl RemoteRanks {
    /// `timeout` is how long the coordinator waits for one step.
    pub fn connect(
        address: &Address,
        plugins: usize,
        timeout: Duration,
        deliver: impl Fn(Answer) + Send + 'static,
    ) -> Result<Self> {
        let mut server = meeting::join(address, COMMAND, "braid bench --listen", timeout)?;
        server.send(&Call::Hello {
            plugins,
            patience_ms: timeout.as_millis().try_into()?,
        });
        let socket = server.socket().try_clone()?;
        thread::spawn(move || {
            let cause = loop {
                match server.receive(NO_LIMIT) {
                    Ok(answer) => deliver(answer),
                    Err(error) => break error,
                }
            };
            deliver(failure(format!("lost the server: {cause}")));
        });
        Ok(Self(socket))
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
pub fn serve(address: &Address, libraries: &[PathBuf], options: &Options) -> Result<()> {
    let client = Listener::open(address, COMMAND, "--listen")?.accept(None)?;
    let mut client = client.context("no client called")?;
    let outcome = relay(&mut client, libraries, options);
    if let Err(error) = &outcome {
        client.send(&failure(format!("{error:#}")));
    }
    outcome.with_context(|| format!("the run with {} failed", client.peer))
}

fn relay(client: &mut Channel, libraries: &[PathBuf], options: &Options) -> Result<()> {
    let Call::Hello {
        plugins,
        patience_ms,
    } = client.receive(options.timeout())?
    else {
        bail!("the client did not introduce itself");
    };
    ensure!(
        plugins == libraries.len(),
        "give --against on both hosts or on neither"
    );
    let timeout = options.timeout() + Duration::from_millis(patience_ms);

    let writer = Arc::new(Mutex::new(client.socket().try_clone()?));
    let first_failure = Arc::new(Mutex::new(None));
    let failures = Arc::clone(&first_failure);
    let placement = Placement {
        device: options.device.as_deref(),
        peer_is_local: false,
    };
    let ranks = LocalRanks::start(libraries, placement, move |answer| {
        if let Reply::Failed(reason) = &answer.reply {
            failures.lock().get_or_insert_with(|| reason.clone());
        }
        let _ = protocol::write(&*writer.lock(), &answer);
    })?;
    loop {
        match client.receive(timeout) {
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

fn failure(reason: String) -> Answer {
    Answer {
        plugin: 0,
        reply: Reply::Failed(reason),
    }
}
