//! What ends a message in mid-copy. The receiver's driver holds the copy, so the moment is exact.

use testkit::memory::Kind::{self, Managed, Owned, Vmm};
use testkit::rank::{Buffer, Content, Order, Request};
use testkit::{Case, MIB, case, cases, eventually, named};

use crate::link::{Link, Message, ROOM, fresh_pattern, over};
use crate::machine::{Layout, Machine};

const LEN: usize = 3 * MIB;
/// For a call that must wait for the copy. If it does not, it is long over by then.
const RELEASE_SOON: Order = Order::ReleaseCopies(100);
const RELEASE_NOW: Order = Order::ReleaseCopies(0);
const LAUNCH_FAILED: i32 = 719;

struct MidCopy<'a> {
    machine: &'a Machine,
    link: Link,
    source: Buffer,
    target: Buffer,
    pattern: Content,
    polled: bool,
    send: Request,
    receive: Request,
}

pub fn cases() -> Vec<Case> {
    use Layout::{Apart, Together};
    type Check = fn(MidCopy);
    let in_any_layout: [(&str, Check); 3] = named![
        the_sender_frees_its_buffer,
        the_receiver_takes_its_buffer_back,
        the_buffer_is_registered_again,
    ];
    let only_apart: [(&str, Check); 5] = named![
        the_sender_takes_its_buffer_back,
        the_receiver_closes,
        the_sender_is_killed,
        the_receiver_is_killed,
        an_idle_buffer_is_deregistered,
    ];
    let apart = [&in_any_layout[..], &only_apart].concat();
    let ways = [
        ("vmm", Vmm, 0, false),
        ("vmm_polled", Vmm, 0, true),
        ("owned_polled", Owned, 0, true),
        ("between_gpus", Owned, 1, false),
        ("between_gpus_polled", Vmm, 1, true),
    ];
    let mut all = cases![a_copy_that_fails_is_an_error];
    for (way, kind, device, polled) in ways {
        all.push(case(format!("the_link_migrates_to_tcp_{way}"), move || {
            let machine = Machine::new(Apart, &[("NCCL_SHM_DISABLE", "1")]);
            link_migrates_to_tcp(MidCopy::reach(&machine, kind, device, polled));
        }));
        for (layout, checks) in [(Apart, &apart[..]), (Together, &in_any_layout)] {
            for &(name, check) in checks {
                let name = format!("{name}_{way}_{layout:?}").to_lowercase();
                all.push(case(name, move || {
                    let machine = Machine::new(layout, &[]);
                    check(MidCopy::reach(&machine, kind, device, polled));
                }));
            }
        }
    }
    all
}

impl<'a> MidCopy<'a> {
    fn reach(machine: &'a Machine, kind: Kind, device: i32, polled: bool) -> Self {
        let (link, pattern) = (machine.link(), fresh_pattern());
        let [source, target] = link.buffers_on([kind, Vmm], [0, device]);
        // Once a message has come, no wait is for setting up.
        Message::of(8).carry(&source, &target);
        assert_eq!(machine.sender_logged("over cuda-ipc (").len(), 1);
        source.write(0..LEN, pattern);
        machine.receiver().tell(Order::HoldCopies);
        let (receive, send) = (target.post(0..LEN, polled), source.post(0..LEN, false));
        eventually("a copy", || machine.receiver().ask(Order::IsCopying));
        Self {
            machine,
            link,
            source,
            target,
            pattern,
            polled,
            send,
            receive,
        }
    }

    #[track_caller]
    fn assert_delivered(&self) {
        assert_eq!([self.send.wait(), self.receive.wait()], [Ok(LEN); 2]);
        self.target.assert_holds(0..LEN, self.pattern);
    }

    #[track_caller]
    fn assert_undisturbed(self) {
        self.machine.receiver().tell(RELEASE_SOON);
        self.assert_delivered();
        self.machine.assert_no_warnings();
        assert_eq!(self.link.close(), over("cuda-ipc", LEN + 8));
    }

    #[track_caller]
    fn assert_whole_or_failed(&self) {
        if let Ok(len) = self.receive.wait() {
            assert_eq!(len, LEN);
            self.target.assert_holds(0..LEN, self.pattern);
        }
        self.assert_no_poison_is_polled();
    }

    /// A kernel reads a polled buffer without waiting for the receive.
    #[track_caller]
    fn assert_no_poison_is_polled(&self) {
        let receiver = self.machine.receiver();
        // This ends the worker, and so any copy that would land late.
        receiver.tell(Order::Finalize);
        assert!(!self.polled || !receiver.ask::<bool>(Order::HasPoison(self.target.span)));
    }
}

fn the_sender_takes_its_buffer_back(it: MidCopy) {
    let next = it.target.post(LEN..ROOM, false).posted();
    it.source.post(0..MIB, false).posted();
    it.source.take_back();
    it.machine.receiver().tell(RELEASE_NOW);
    assert!(it.receive.wait().is_err() && next.wait().is_err());
    assert!(it.send.wait().is_err());
    it.assert_no_poison_is_polled();
    let late = it.machine.copies_into(it.target.span.part(LEN..ROOM));
    assert!(late.is_empty(), "memory that was taken back was read");
}

/// Within one process the driver would report a copy from the freed memory.
fn the_sender_frees_its_buffer(it: MidCopy) {
    it.machine.receiver().tell(RELEASE_SOON);
    it.source.take_back();
    it.machine.sender().tell(Order::Free(it.source.span));
    it.assert_whole_or_failed();
}

fn the_receiver_takes_its_buffer_back(it: MidCopy) {
    let receiver = it.machine.receiver();
    receiver.tell(RELEASE_SOON);
    it.target.take_back();
    assert!(
        !receiver.ask::<bool>(Order::IsCopying),
        "deregMr left a copy under way"
    );
    // Either may have completed first, but neither may hang.
    let _ = (it.send.wait(), it.receive.wait());
    receiver.tell(Order::Finalize);
    it.target.assert_holds(0..ROOM, Content::Poison);
}

fn the_receiver_closes(it: MidCopy) {
    let receiver = it.machine.receiver();
    receiver.tell(RELEASE_SOON);
    it.link.receiver.close();
    receiver.tell(Order::Free(it.target.span));
    assert!(it.source.post(0..LEN, false).wait().is_err());
    eventually("no mapping", || receiver.census().imports == 0);
}

fn the_sender_is_killed(it: MidCopy) {
    let next = it.target.post(LEN..ROOM, it.polled).posted();
    it.machine.sender().kill();
    it.machine.receiver().tell(RELEASE_SOON);
    assert!(next.wait().is_err());
    eventually("no mapping", || it.machine.receiver().census().imports == 0);
    it.assert_whole_or_failed();
}

fn the_receiver_is_killed(it: MidCopy) {
    it.machine.receiver().kill();
    assert!(it.send.wait().is_err());
}

fn an_idle_buffer_is_deregistered(it: MidCopy) {
    it.link.sender.buffer(Vmm, 0, MIB).take_back();
    it.assert_undisturbed();
}

fn the_buffer_is_registered_again(it: MidCopy) {
    it.link.sender.register(it.source.span);
    it.assert_undisturbed();
}

/// With shm ruled out, memory that cannot be exported makes the whole link migrate.
fn link_migrates_to_tcp(it: MidCopy) {
    let managed = it.link.sender.buffer(Managed, 0, MIB);
    it.machine.receiver().tell(RELEASE_SOON);
    it.assert_delivered();
    eventually("TCP", || {
        !it.machine.sender_logged("now over tcp").is_empty()
    });
    for source in [&managed, &it.source] {
        Message::of(MIB).carry(source, &it.target);
    }
    for counts in it.link.close_after_migration() {
        assert!(counts["tcp"] >= 2 * MIB, "{counts:?}");
    }
}

fn a_copy_that_fails_is_an_error() {
    for polled in [false, true] {
        let (machine, link) = Machine::linked();
        let [source, target] = link.buffers([Vmm, Vmm]);
        Message::of(8).carry(&source, &target);
        let (call, code) = ("cuLaunchKernel".into(), LAUNCH_FAILED);
        machine.receiver().tell(Order::Fail(call, code));
        let requests = [target.post(0..LEN, polled), source.post(0..LEN, false)];
        assert!(requests.iter().all(|request| request.wait().is_err()));
        let warnings = machine.receiver().current_log().warnings().concat();
        assert!(warnings.contains(&format!("error {code}")), "{warnings}");
    }
}
