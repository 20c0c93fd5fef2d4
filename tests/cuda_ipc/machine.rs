//! One machine's ranks, and the record of what their driver did.

use std::ops::Deref;
use std::rc::Rc;

use testkit::memory::Span;
use testkit::mock::{Call, Fabric};
use testkit::rank::{self, Rank};
use testkit::rig::traced;
use testkit::{Settings, suite};

use crate::link::Link;

/// Whether a link's ends are in two processes or in one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Layout {
    Apart,
    Together,
}

/// The ranks are dropped first, so that the fabric sees how they end.
pub struct Machine {
    sender: Rc<Rank>,
    receiver: Option<Rc<Rank>>,
    fabric: Fabric,
}

impl Machine {
    pub fn new(layout: Layout, settings: Settings) -> Self {
        Self::start(settings, (layout == Layout::Apart).then_some(settings))
    }

    /// Two ranks with the default settings, and a link between them.
    pub fn linked() -> (Self, Link) {
        Self::linked_with(Layout::Apart, &[])
    }

    pub fn linked_with(layout: Layout, settings: Settings) -> (Self, Link) {
        let machine = Self::new(layout, settings);
        let link = machine.link();
        (machine, link)
    }

    pub fn of_two(sender: Settings, receiver: Settings) -> Self {
        Self::start(sender, Some(receiver))
    }

    fn start(sender: Settings, receiver: Option<Settings>) -> Self {
        let fabric = Fabric::new();
        Self {
            sender: spawn("sender", &fabric, sender),
            receiver: receiver.map(|settings| spawn("receiver", &fabric, settings)),
            fabric,
        }
    }

    pub fn add_rank(&self) -> Rc<Rank> {
        spawn("third", &self.fabric, &[])
    }

    pub fn sender(&self) -> &Rc<Rank> {
        &self.sender
    }

    pub fn receiver(&self) -> &Rc<Rank> {
        self.receiver.as_ref().unwrap_or(&self.sender)
    }

    pub fn link(&self) -> Link {
        Link::new(self.sender(), self.receiver())
    }

    pub fn sender_logged(&self, part: &str) -> Vec<String> {
        self.sender.current_log().containing(part)
    }

    pub fn sender_warnings(&self) -> Vec<String> {
        self.sender.current_log().warnings()
    }

    /// The receiver's steps that wrote into `span`, in order.
    pub fn copies_into(&self, span: Span) -> Vec<Call> {
        let mut copies = self.calls("cuda_copy");
        copies.retain(|copy| {
            let offset = (copy.number("to") as usize).wrapping_sub(span.address);
            copy.pid == self.receiver().pid() && offset < span.len
        });
        copies
    }

    #[track_caller]
    pub fn assert_no_warnings(&self) {
        let mut warnings = self.sender_warnings();
        warnings.extend(self.receiver().current_log().warnings());
        assert!(warnings.is_empty(), "{warnings:#?}");
    }
}

impl Deref for Machine {
    type Target = Fabric;

    fn deref(&self) -> &Fabric {
        &self.fabric
    }
}

fn spawn(name: &'static str, fabric: &Fabric, settings: Settings) -> Rc<Rank> {
    let mut command = suite::on_loopback(rank::ROLE);
    command.envs(fabric.environment(&traced([])));
    command.env_remove("NCCL_SHM_DISABLE");
    command.env_remove("NCCL_P2P_DISABLE");
    command.env("BRAID_GPU_DIRECT", "on");
    command.envs(settings.iter().copied());
    let rank = Rank::spawn(name, command);
    rank.check_leaks_on_drop();
    rank
}
