//! Checked messages from one rank to another, and the proof of which way they go.

use std::rc::Rc;
use std::time::Duration;

use testkit::rank::{End, Mix, Rank, Status, WINDOW};
use testkit::{PATIENCE, eventually, note, until, within};

use crate::network::{Network, Nic, Reading};

pub struct Stream<'a> {
    pub network: &'a Network,
    pub sender: End,
    pub receiver: End,
}

impl<'a> Stream<'a> {
    /// Begins the set-up, and does not wait for it.
    pub fn dial(
        network: &'a Network,
        from: (&Rc<Rank>, &[Nic]),
        to: (&Rc<Rank>, &[Nic]),
        mix: Mix,
    ) -> Self {
        let (receiver, handle) = to.0.listen(network.end(to.1, mix));
        let sender = from.0.connect(network.end(from.1, mix), handle);
        Self {
            network,
            sender,
            receiver,
        }
    }

    pub fn ends(&self) -> [&End; 2] {
        [&self.sender, &self.receiver]
    }

    /// Waits for the connection, and gives how long the sender waited for it.
    #[track_caller]
    pub fn connected(&self) -> Duration {
        until("the connection", || {
            let [sender, receiver] = self.ends().map(End::healthy);
            receiver.set_up.and(sender.set_up)
        })
    }

    /// Sends without end.
    pub fn flow(&self) {
        self.allow(u64::MAX);
    }

    pub fn allow(&self, groups: u64) {
        self.receiver.allow(groups);
        self.sender.allow(groups);
    }

    /// How many groups have arrived. Panics if either end has failed.
    pub fn arrived(&self) -> u64 {
        self.ends().map(End::healthy)[1].groups
    }

    /// Stops sending, and waits until all that was begun has arrived. Gives the count of groups.
    #[track_caller]
    pub fn drain(&self) -> u64 {
        let begun = self.sender.allow(0).max(self.receiver.allow(0));
        self.carry_up_to(begun);
        begun
    }

    #[track_caller]
    pub fn carry_up_to(&self, groups: u64) {
        self.allow(groups);
        let done = |status: &Status| status.groups == groups;
        eventually(&format!("both ends to finish {groups} groups"), || {
            self.ends().map(End::healthy).iter().all(done)
        });
    }

    /// Drains and closes. Gives the bytes that were carried.
    #[track_caller]
    pub fn finish(&self) -> u64 {
        let groups = self.drain();
        let bytes = self.receiver.status().bytes;
        self.close();
        note(format_args!(
            "finished after {groups} groups, {bytes} bytes"
        ));
        bytes
    }

    pub fn close(&self) {
        self.sender.close();
        self.receiver.close();
    }

    /// Waits for the arrival of a group that was not yet posted.
    #[track_caller]
    pub fn expect_progress(&self) {
        let goal = self.arrived() + WINDOW + 1;
        eventually("traffic to go on", || self.arrived() >= goal);
    }

    /// Watches for a while, and panics if either end fails.
    pub fn stays_healthy_for(&self, time: Duration) {
        within(time, || {
            self.arrived();
            None::<()>
        });
    }

    /// Waits for an error at both ends.
    #[track_caller]
    pub fn expect_failure(&self) {
        for end in self.ends() {
            let error = until(&format!("{} to fail", end.rank.host), || end.status().error);
            note(format_args!("at {}, {error}", end.rank.host));
        }
    }

    pub fn meter(&self) -> Reading {
        self.network.meter(self.receiver.rank.host)
    }

    /// Waits until messages arrive through this NIC alone, over the target's own transport.
    #[track_caller]
    pub fn expect_on(&self, nic: Nic) {
        self.expect_over(self.network.target.transport(), nic);
    }

    #[track_caller]
    pub fn expect_over(&self, transport: &str, nic: Nic) {
        self.expect_traffic(&format!("{transport} on {nic}"), 1, |traffic| {
            traffic.share(nic) > 0.95 && traffic.transport() == transport
        });
    }

    /// Waits for a spell of traffic that `fits`: `length` times more than probes amount to, with a
    /// message arriving in it.
    #[track_caller]
    pub fn expect_traffic(
        &self,
        what: &str,
        length: u64,
        fits: impl Fn(&Reading) -> bool,
    ) -> Reading {
        let enough = length * self.network.target.scaled(1_000_000, 300_000);
        let mut start = (self.arrived(), self.meter());
        let mut last = None;
        let found = within(PATIENCE, || {
            let now = (self.arrived(), self.meter());
            let traffic = now.1.since(&start.1);
            if traffic.total() < enough || now.0 == start.0 {
                return None;
            }
            (start, last) = (now, Some(traffic.clone()));
            fits(&traffic).then_some(traffic)
        });
        let Some(traffic) = found else {
            panic!(
                "gave up waiting for {what}, after {} groups; last saw {last:?}",
                start.0
            )
        };
        note(format_args!("saw {what}: {traffic:?}"));
        traffic
    }
}
