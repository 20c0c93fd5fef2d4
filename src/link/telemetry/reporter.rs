//! Publishes the process's report: to commands that ask for one, and in `BRAID_REPORT_DIR` at each
//! event and at the end. It also carries out the commands' requests to drain a NIC.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use futures_channel::mpsc::{UnboundedSender, unbounded};
use futures_lite::{FutureExt, StreamExt};

use super::LinkContext;
use crate::runtime::{log_panic, until};
use crate::sys::sysfs;
use crate::telemetry::report::{Cause, Nic, Path, PathState, Transport};
use crate::telemetry::report_file::{Action, Answer, ReportFile, Request};
use crate::telemetry::stored;

/// The reporter pauses after each report, for a multiple of the time that the report took.
const MIN_REST: Duration = Duration::from_millis(20);
const REST_FACTOR: u32 = 4;
const MAX_REST: Duration = Duration::from_millis(500);
/// The limit for reading the ports' counters, which calls firmware that may hang.
const COUNTER_PATIENCE: Duration = Duration::from_millis(300);
/// Several commands may wait for their answers at one time.
const KEPT_ANSWERS: usize = 8;
/// One fault brings an event for each link, and thousands of ranks may share a file server.
const STORING_PAUSE: Duration = Duration::from_secs(1);
/// A report in which links wait is written again after this long.
const WAITS_LIFETIME: Duration = Duration::from_secs(10);
/// A file server that hangs holds up the process's exit for no longer than this.
const LAST_REPORT_TIME: Duration = Duration::from_secs(3);
const NAMED_OBSTACLES: usize = 3;

pub struct Reporter {
    context: Arc<LinkContext>,
    stored: Option<Arc<StoredReport>>,
}

struct StoredReport {
    path: PathBuf,
    /// Held during a write, so that an older report cannot replace a newer one.
    state: async_lock::Mutex<Storing>,
}

#[derive(Default)]
struct Storing {
    has_ended: bool,
    has_warned: bool,
}

impl Reporter {
    pub fn start(context: &Arc<LinkContext>) -> Self {
        let (base, runtime) = (&context.base, &context.base.runtime);
        match ReportFile::new(runtime) {
            Ok(report_file) => {
                let serve = serve(context.clone(), report_file);
                (runtime.spawn_guarded("reporting its status", serve, log_panic)).detach();
            }
            Err(cause) => log::info!("braid status will not see this process: {cause}"),
        }
        let stored = base.settings.report_dir.as_ref().map(|directory| {
            // The program may change its working directory later.
            let directory = std::path::absolute(directory).unwrap_or(directory.clone());
            let stored = Arc::new(StoredReport {
                path: stored::path_of(&directory, &base.identity),
                state: Default::default(),
            });
            let keep = stored.clone().keep_current(context.clone());
            (runtime.spawn_guarded("storing its report", keep, log_panic)).detach();
            stored
        });
        let context = context.clone();
        Self { context, stored }
    }

    /// Logs the summary and stores the last report. It blocks the caller, at the last `finalize` or
    /// at `exit`.
    pub fn finish(&self) {
        self.context.base.history.summarise();
        let (Some(stored), context) = (self.stored.clone(), self.context.clone()) else {
            return;
        };
        let (done, wait) = mpsc::channel::<()>();
        let store = async move {
            stored.write(&context, true).await;
            drop(done);
        };
        let runtime = &self.context.base.runtime;
        (runtime.spawn_guarded("storing its report", store, log_panic)).detach();
        let _ = wait.recv_timeout(LAST_REPORT_TIME);
    }
}

impl StoredReport {
    /// The first report shows later that the rank existed, even if it is killed.
    async fn keep_current(self: Arc<Self>, context: Arc<LinkContext>) {
        let (history, runtime) = (&context.base.history, &context.base.runtime);
        let signs_of_an_end = || (history.errors() > 0, history.has_closed_a_waiting_link());
        loop {
            let (changed, before) = (history.changed.listen(), signs_of_an_end());
            let has_waits = self.write(&context, false).await;
            // A program often aborts at its first error or once it has closed a hanging link, so
            // those wait for no pause.
            let ended = until(&history.changed, || {
                (signs_of_an_end() != before).then_some(())
            });
            runtime.within(STORING_PAUSE, ended).await;
            // No event tells that a wait is over, and a later kill would leave it on record.
            match has_waits {
                true => _ = runtime.within(WAITS_LIFETIME, changed).await,
                false => changed.await,
            }
        }
    }

    /// Returns whether the report has an open link that waits, or whose path is silent.
    async fn write(&self, context: &LinkContext, has_ended: bool) -> bool {
        let mut state = self.state.lock().await;
        if state.has_ended {
            return false;
        }
        state.has_ended = has_ended;
        let (mut report, path) = (context.report(true).await, self.path.clone());
        report.has_ended = has_ended;
        let mut stalls = report.peers.iter().flat_map(|peer| &peer.stalls);
        let mut paths = report.peers.iter().flat_map(|peer| &peer.paths);
        let is_silent =
            |it: &Path| it.links > 0 && matches!(it.state, PathState::Silent | PathState::Down);
        let has_waits = (stalls.any(|it| it.cause != Cause::Failed) || paths.any(is_silent))
            && !context.base.history.has_closed_a_waiting_link();
        let written = (context.base.runtime).offload(move || stored::write(&path, &report));
        if let Ok(Err(cause)) = written.await
            && !std::mem::replace(&mut state.has_warned, true)
        {
            log::warn!(
                "cannot keep a report in {:?} ({cause}); name a writable directory in \
                 BRAID_REPORT_DIR, or unset it",
                self.path
            );
        }
        has_waits
    }
}

async fn serve(context: Arc<LinkContext>, mut report_file: ReportFile) {
    let runtime = &context.base.runtime;
    // The first report names the process even if it stops before anybody asks.
    let (mut is_asked_for, mut counting) = (false, None);
    let (mut answers, (answered, mut new_answers)) = (VecDeque::new(), unbounded());
    loop {
        let began = Instant::now();
        let mut report = context.report(false).await;
        let rest = (began.elapsed() * REST_FACTOR).clamp(MIN_REST, MAX_REST);
        if is_asked_for && report.nics.iter().any(is_port) {
            // Only one read runs, since a hung one keeps its thread and failover needs the others.
            let task = counting.get_or_insert_with(|| {
                let nics = report.nics.clone();
                Box::pin(runtime.offload(move || port_retries(&nics)))
            });
            if let Some(counts) = runtime.within(COUNTER_PATIENCE, task).await {
                counting = None;
                for (nic, count) in report.nics.iter_mut().zip(counts.unwrap_or_default()) {
                    nic.port_retries = count;
                }
            }
        }
        if let Err(cause) = report_file.post(&report, answers.make_contiguous()) {
            log::info!("cannot post a report for braid status: {cause}");
        }
        if std::mem::replace(&mut is_asked_for, true) {
            runtime.sleep(rest).await;
        }
        let asked = async {
            for request in report_file.next_requests().await {
                let answer = answer(context.clone(), request, answered.clone());
                (runtime.spawn_guarded("draining a NIC", answer, log_panic)).detach();
            }
            None
        };
        let answer = new_answers.next().or(asked).await;
        answers.extend(answer);
        answers.drain(..answers.len().saturating_sub(KEPT_ANSWERS));
    }
}

async fn answer(context: Arc<LinkContext>, request: Request, answered: UnboundedSender<Answer>) {
    let (network, Request { id, nic, action }) = (&context.base.network, request);
    let outcome = match action {
        Action::Drain => Ok(network.drain(&nic)),
        Action::Undrain => Ok(network.undrain(&nic)),
        Action::TryDrain => match network.nics_on_cable(&nic) {
            (_, names) if names.is_empty() => Ok(names),
            (nics, names) => match &context.peer_table.peers_that_need(nics).await[..] {
                [] => Ok(names),
                all if all.len() <= NAMED_OBSTACLES => Err(all.join("; ")),
                all => Err(format!(
                    "{}; and {} more peers",
                    all[..NAMED_OBSTACLES].join("; "),
                    all.len() - NAMED_OBSTACLES
                )),
            },
        },
    };
    let _ = answered.unbounded_send(Answer { id, outcome });
}

fn is_port(nic: &Nic) -> bool {
    nic.transport == Transport::Verbs
}

fn port_retries(nics: &[Nic]) -> Vec<Option<u64>> {
    let count = |nic: &Nic| {
        let (adapter, port) = nic.name.rsplit_once(':').filter(|_| is_port(nic))?;
        sysfs::port_retries(adapter, port)
    };
    nics.iter().map(count).collect()
}
