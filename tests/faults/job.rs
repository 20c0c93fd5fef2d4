//! The usual job, in which host a sends to host b, and what its log must say.

use std::rc::Rc;
use std::time::{Duration, Instant};

use testkit::rank::{Mix, Rank};
use testkit::{KIB, MIB, Migration, until};

use crate::network::{Network, Nic, host_name};
use crate::stream::Stream;

pub struct Job<'a> {
    network: &'a Network,
    pub a: Rc<Rank>,
    pub b: Rc<Rank>,
}

/// A migration in the log, by the receiver's NICs: the one that was left, and the one now in use.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Over(Nic, Nic),
    Back(Nic, Nic),
    /// A reconnection, which stays on its route.
    Again(Nic),
}

/// For a link whose set-up matters more than its traffic.
pub const LIGHT: Mix = Mix::UpTo(256 * KIB);

pub fn usual_mix(network: &Network) -> Mix {
    Mix::UpTo(network.target.scaled(8 * MIB, MIB))
}

impl<'a> Job<'a> {
    pub fn start(network: &'a Network) -> Self {
        let [a, b] = ["a", "b"].map(|host| network.start_rank(host));
        // Both have seen their devices before anything breaks.
        let _ = [&a, &b].map(|rank| rank.footprint());
        Self { network, a, b }
    }

    /// A job with the usual mix under way on the first rail.
    #[track_caller]
    pub fn running(network: &'a Network) -> (Self, Stream<'a>) {
        Self::running_with(network, usual_mix(network))
    }

    #[track_caller]
    pub fn running_with(network: &'a Network, mix: Mix) -> (Self, Stream<'a>) {
        let (job, stream) = Self::linked(network, mix);
        stream.flow();
        stream.expect_on("b0");
        (job, stream)
    }

    /// A job with an idle link on the first rail.
    #[track_caller]
    pub fn linked(network: &'a Network, mix: Mix) -> (Self, Stream<'a>) {
        let job = Self::start(network);
        let stream = job.open(&["a0"], &["b0"], mix);
        (job, stream)
    }

    /// Opens a link between these NICs, and starts light traffic on it.
    #[track_caller]
    pub fn flow(&self, from: Nic, to: Nic) -> Stream<'a> {
        let stream = self.open(&[from], &[to], LIGHT);
        stream.flow();
        stream
    }

    /// The migrations in the sender's log.
    pub fn migrations(&self) -> Vec<Migration> {
        self.a.log().migrations()
    }

    pub fn dial(&self, from: &[Nic], to: &[Nic], mix: Mix) -> Stream<'a> {
        Stream::dial(self.network, (&self.a, from), (&self.b, to), mix)
    }

    #[track_caller]
    pub fn open(&self, from: &[Nic], to: &[Nic], mix: Mix) -> Stream<'a> {
        let stream = self.dial(from, to, mix);
        stream.connected();
        stream
    }

    /// The sender has logged these migrations, one line for each, and the receiver none.
    #[track_caller]
    pub fn expect_migrations(&self, steps: &[Step]) {
        let migrations = until(&format!("the log to show {steps:?}"), || {
            Some(self.migrations()).filter(|migrations| migrations.len() >= steps.len())
        });
        let fits = migrations.iter().zip(steps).all(|(found, &step)| {
            let (Step::Over(left, now) | Step::Back(left, now) | Step::Again(left @ now)) = step;
            found.back == matches!(step, Step::Back(..))
                && found.is_reconnection == matches!(step, Step::Again(_))
                && found.peer == host_name(self.b.host)
                && found.left.uses(left)
                && found.now.uses(now)
        });
        assert!(
            fits && migrations.len() == steps.len(),
            "expected {steps:?}, and the log has {migrations:?}"
        );
        let echoes = self.b.log().migrations();
        assert!(echoes.is_empty(), "the receiver logged {echoes:?}");
    }

    /// Waits until the sender has proven a route between those NICs.
    #[track_caller]
    pub fn await_proof(&self, transport: &str, from: Nic, to: Nic) {
        let route = route(self.network, transport, from, to);
        let line = format!(
            "proved a route to {}: {transport} ({route})",
            host_name(self.b.host)
        );
        await_line(&self.a, &line);
    }

    /// For a case that cuts a standby for a moment, which is reported if a proof falls into that.
    #[track_caller]
    pub fn expect_no_warning_but_of_standbys(&self) {
        let mut warnings = [&self.a, &self.b]
            .map(|rank| rank.log().warnings())
            .concat();
        warnings.retain(|line| !line.contains("a standby to host-b is down"));
        assert_eq!(warnings, [""; 0]);
    }

    #[track_caller]
    pub fn expect_no_warning(&self) {
        for rank in [&self.a, &self.b] {
            assert_eq!(rank.log().warnings(), [""; 0], "at {}", rank.host);
        }
    }
}

#[track_caller]
pub fn await_line(rank: &Rank, text: &str) {
    until(text, || rank.log().containing(text).pop());
}

#[track_caller]
pub fn expect_longer_than(least: Duration, since: Instant) {
    let time = since.elapsed();
    assert!(time > least, "it took only {time:?}");
}

/// One warning at `rank` holds all of `parts`.
#[track_caller]
pub fn expect_warning(rank: &Rank, parts: &[&str]) {
    let log = rank.log();
    let fits = |line: &String| parts.iter().all(|part| line.contains(part));
    assert!(
        log.warnings().iter().any(fits),
        "no warning at {} has {parts:?}",
        rank.host
    );
}

/// How the log names the route between two NICs' IPv4 addresses.
pub fn route(network: &Network, transport: &str, from: Nic, to: Nic) -> String {
    let [from, to] = [from, to].map(|nic| match transport {
        "verbs" => format!("{}:1 {}", network.device(nic), network.plan.address(nic)),
        _ => format!("{nic} {}", network.plan.address(nic)),
    });
    format!("{from} to {to}")
}
