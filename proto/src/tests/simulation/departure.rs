//! When each process leaves, and how it closes its link, exits or dies.

use super::Rare;
use super::plan::{Departure, Ending, Moment, Scenario};
use super::process::{Host, Life};
use super::world::{RX, TX, World};
use crate::error::Error;
use crate::linger::Linger;
use crate::link::{Event, Machine};
use crate::route::Route;

impl World {
    pub fn is_done(&self, side: usize) -> bool {
        [self.tx.done.len(), self.rx.done][side] == self.plan.messages.len()
    }

    pub fn has_left(&self, side: usize) -> bool {
        self.processes[side].departure.is_some()
    }

    pub fn has_vanished(&self) -> bool {
        self.processes.iter().any(|it| it.life == Life::Vanished)
    }

    pub fn is_over(&self) -> bool {
        self.processes.iter().all(|it| match it.departure {
            Some((Departure::Close | Departure::Abort, _)) => it.host == Host::Closed,
            _ => it.is_gone(),
        })
    }

    /// Each host leaves when its plan says so, when its link has failed, or when nothing is left to do.
    pub fn leave(&mut self) {
        for side in [TX, RX] {
            self.go_on_leaving(side);
            if !self.works(side) {
                continue;
            }
            let ending = self.plan.ending.filter(|it| it.side == side);
            if self.failure(side).is_some() {
                self.collect_what_arrived(side);
                self.depart(side, Departure::Close);
            } else if let Some(ending) = ending.filter(|it| self.is_due(it)) {
                if ending.when == Moment::DoneInFault {
                    let when = Moment::Done;
                    self.plan.ending = Some(Ending { when, ..ending });
                    return self.strike_at_random();
                }
                self.depart(side, ending.how);
            } else if self.has_nothing_to_wait_for(side) {
                self.depart(side, Departure::Close);
            }
        }
    }

    fn is_due(&mut self, ending: &Ending) -> bool {
        match ending.when {
            Moment::Done | Moment::DoneInFault => self.is_done(ending.side),
            Moment::Sudden => false,
            Moment::Migration => self.is_between_paths() && self.random.one_in(3),
        }
    }

    fn has_nothing_to_wait_for(&self, side: usize) -> bool {
        if self.has_left(1 - side) {
            // The time limit on `accept` is not the link's.
            let is_accepting = side == RX && self.rx.machine.link().epoch() == 0;
            let is_silent =
                self.processes[TX].life == Life::Vanished || !self.network.connects(self.now);
            return self.is_done(side) || is_accepting && is_silent;
        }
        self.is_done(TX) && self.is_done(RX) && self.has_settled()
    }

    /// Whether an idle link has come to where its faults have to lead.
    fn has_settled(&self) -> bool {
        let routes = &self.oracle.routes;
        match (self.faults.are_fatal, self.plan.scenario) {
            // A link finds its way back to the best routes, and leaves no proposal behind.
            (false, _) => {
                self.has_ended_trials()
                    && self.rx.next.is_none()
                    && self.network.best.iter().all(|it| routes.contains(it))
            }
            // An idle link does not notice that its routes have gone silent.
            (true, Scenario::RdmaLost) => routes.iter().any(Route::is_rdma),
            (true, Scenario::Blackout) => true,
            (true, _) => false,
        }
    }

    fn collect_what_arrived(&mut self, side: usize) {
        if side == TX {
            return self.test_sends();
        }
        // A receive may still be posted for a message that has arrived ahead of it.
        self.test_receives();
        while self.post() {
            self.test_receives();
        }
    }

    /// Starts to leave in that way.
    pub fn depart(&mut self, side: usize, how: Departure) {
        self.log(format_args!("side {side} leaves: {how:?}"));
        self.processes[side].departure = Some((how, self.now));
        self.progress += 1;
        match how {
            Departure::Close | Departure::CloseAndExit | Departure::CloseAndKill => {
                self.processes[side].host = Host::Closing;
                let paths = [Self::senders_paths, Self::receivers_paths][side](self);
                self.tell_link(side, Event::Close(paths));
            }
            Departure::Abort => {
                self.processes[side].host = Host::Closing;
                self.tell_link(side, Event::Abort);
            }
            Departure::Exit => self.processes[side].host = Host::Exiting,
            Departure::Kill => self.die(side, Life::Dead),
            Departure::Vanish => {
                self.faults.first.get_or_insert(self.now);
                self.die(side, Life::Vanished);
            }
        }
    }

    fn go_on_leaving(&mut self, side: usize) {
        let Some((how, _)) = self.processes[side].departure.filter(|_| self.runs(side)) else {
            return;
        };
        match (self.processes[side].host, how) {
            (Host::Closing, _) if self.failure(side).is_some() => {
                self.processes[side].host = Host::Closed;
                self.take_buffers_back(side);
                self.progress += 1;
            }
            (Host::Closed, Departure::CloseAndKill) => self.die(side, Life::Dead),
            (Host::Closed, Departure::CloseAndExit) | (Host::Exiting, _) => self.linger(side),
            _ => {}
        }
    }

    fn linger(&mut self, side: usize) {
        let is_link_ready = self.processes[side].link_is_ready_to_exit || self.prepare_exit(side);
        let (now, connects) = (self.now, self.network.connects(self.now));
        let (process, channel) = (&mut self.processes[side], &self.control.channels[side]);
        process.link_is_ready_to_exit = is_link_ready;
        let (owed, liveness) = (&process.owed, &self.liveness[side]);
        let mut asked_kernel = false;
        let kernel_has_all = || {
            asked_kernel = true;
            connects
        };
        let owes_messages =
            !process.has_lost_peer && owed.holds_up_exit(now, channel, liveness, kernel_has_all);
        let linger = (process.linger).get_or_insert_with(|| Linger::new(now, None, liveness));
        if is_link_ready && !owes_messages {
            process.has_exited_in_order = true;
            process.kernel_delivers = asked_kernel;
            self.die(side, Life::Dead);
        } else if linger.has_expired(now, channel.acknowledged()) {
            self.check_exit_timeout(side);
            self.die(side, Life::Dead);
        } else {
            self.reached.note(Rare::ExitWaitedForLink, !is_link_ready);
            self.reached.note(Rare::ExitWaitedForMessage, owes_messages);
        }
    }

    fn prepare_exit(&mut self, side: usize) -> bool {
        if side == TX {
            let paths = self.senders_paths();
            return self.tx.machine.prepare_exit(&paths);
        }
        let paths = self.receivers_paths();
        let is_ready = self.rx.machine.prepare_exit(&paths);
        self.drive_receiver();
        is_ready
    }

    fn die(&mut self, side: usize, life: Life) {
        self.log(format_args!("side {side} is {life:?}"));
        // An adapter's last acknowledgements may be lost, or merely late like a kernel's last packets.
        let is_late = life == Life::Dead && self.random.one_in(2);
        let process = &mut self.processes[side];
        process.life = life;
        process.keeps_acks = is_late;
        process.kernel_delivers |= life == Life::Dead && self.random.one_in(2);
        for path_set in &mut self.path_sets {
            if life == Life::Vanished {
                path_set.cut(&mut self.random);
            }
            if is_late {
                path_set.delay_last_packets(self.now);
            }
            match side {
                TX => path_set.end_sending(true, &mut self.random),
                _ if is_late => path_set.stop_receiving(),
                _ => path_set.end_receiving(&mut self.random),
            }
        }
        let uses_streams = (self.tx.active).is_some_and(|it| self.path_sets[it].is_stream());
        if side == RX && life == Life::Dead && uses_streams && self.random.one_in(2) {
            self.fail_path(TX, Error::path("a reset of the inline stream"));
        }
        self.take_buffers_back(side);
        self.progress += 1;
    }

    fn take_buffers_back(&mut self, side: usize) {
        let mut memory = self.memory.borrow_mut();
        match side {
            RX => memory.sinks.take_all_back(),
            _ => memory.sources.take_all_back(),
        }
    }
}
