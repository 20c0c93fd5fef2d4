//! One end of a link inside the rank, from its set-up to its close.

use std::mem;
use std::time::{Duration, Instant};

use nccl_plugin_host::{Comm, Connecting, Listener, RecvComm, Region, Request, Result, SendComm};
use serde_json::{Value, json};

use super::traffic::Traffic;
use super::{Content, EndOrder, Mix, Outcome, Status};
use crate::memory::{Heap, Span};

pub enum Stage {
    Listening(Listener),
    Connecting(Connecting),
    Sending(SendComm),
    Receiving(RecvComm),
    Closed,
}

pub struct End {
    stage: Stage,
    mix: Option<Mix>,
    max_group: usize,
    traffic: Option<Traffic>,
    /// How many groups the traffic may begin.
    pub allowed: u64,
    /// When the end was made, and later when a group was last done.
    last_event: Instant,
    longest_pause: Duration,
    pub status: Status,
    regions: Vec<(Span, Option<Region>)>,
    posts: Vec<Post>,
}

/// A request that the case has ordered.
struct Post {
    region: usize,
    span: Span,
    polled: bool,
    request: Option<Request>,
    outcome: Option<Outcome>,
}

impl Stage {
    pub fn comm(&self) -> &Comm {
        match self {
            Self::Sending(comm) => comm,
            Self::Receiving(comm) => comm,
            _ => panic!("the end is not connected"),
        }
    }
}

impl End {
    pub fn new(stage: Stage, mix: Option<Mix>, max_group: usize) -> Self {
        Self {
            stage,
            mix,
            max_group,
            traffic: None,
            allowed: 0,
            last_event: Instant::now(),
            longest_pause: Duration::ZERO,
            status: Status::default(),
            regions: Vec::new(),
            posts: Vec::new(),
        }
    }

    pub fn obey(&mut self, order: EndOrder, heap: &Heap) -> Value {
        match order {
            EndOrder::Status => json!(self.status),
            EndOrder::Allow(groups) => {
                self.allowed = groups;
                json!(self.traffic.as_ref().map_or(0, |traffic| traffic.begun))
            }
            EndOrder::LongestPause => json!(mem::take(&mut self.longest_pause)),
            EndOrder::Register(span) => {
                let (comm, kind) = (self.stage.comm(), heap.kind_of(span).pointer_type());
                // SAFETY: cases free memory only once it is deregistered.
                let region = unsafe { comm.reg_mr(span.pointer(), span.len, kind) }.unwrap();
                self.regions.push((span, Some(region)));
                json!(self.regions.len() - 1)
            }
            EndOrder::Deregister(region, poisons) => {
                let span = self.regions[region].0;
                // The bytes are made first, so that they land as soon as the call returns.
                let poison = poisons.then(|| Content::Poison.bytes(span.len));
                self.deregister(region);
                if let Some(poison) = poison {
                    heap.write(span, &poison);
                }
                Value::Null
            }
            EndOrder::Post(region, span, polled) => {
                self.posts.push(Post {
                    region,
                    span,
                    polled,
                    request: None,
                    outcome: None,
                });
                json!(self.posts.len() - 1)
            }
            EndOrder::IsPosted(post) => {
                json!(self.posts[post].request.is_some() || self.posts[post].outcome.is_some())
            }
            EndOrder::Outcome(post) => json!(self.posts[post].outcome),
            EndOrder::Close => json!(self.close()),
        }
    }

    pub fn has_work(&self) -> bool {
        let is_busy = match (&self.stage, &self.traffic) {
            (Stage::Listening(_) | Stage::Connecting(_), _) => true,
            (Stage::Closed, _) => false,
            (_, Some(traffic)) => !traffic.is_idle() || traffic.begun < self.allowed,
            (_, None) => self.posts.iter().any(|post| post.outcome.is_none()),
        };
        is_busy && self.status.error.is_none()
    }

    /// Says whether a set-up or a group has ended. Like NCCL, the end calls nothing more after an
    /// error in either.
    pub fn advance(&mut self) -> bool {
        self.has_work()
            && self.step().unwrap_or_else(|error| {
                self.status.error = Some(error.to_string());
                true
            })
    }

    pub fn close(&mut self) {
        (0..self.regions.len()).for_each(|region| self.deregister(region));
        if let Some(traffic) = self.traffic.take() {
            traffic.close(self.stage.comm());
        }
        match mem::replace(&mut self.stage, Stage::Closed) {
            Stage::Listening(listener) => listener.close().unwrap(),
            Stage::Sending(comm) => comm.close().unwrap(),
            Stage::Receiving(comm) => comm.close().unwrap(),
            Stage::Connecting(_) | Stage::Closed => {}
        }
    }

    fn deregister(&mut self, region: usize) {
        if let Some(region) = self.regions[region].1.take() {
            self.stage.comm().dereg_mr(region).unwrap();
        }
    }

    fn step(&mut self) -> Result<bool> {
        let connected = match &mut self.stage {
            Stage::Listening(listener) => listener.accept()?.map(Stage::Receiving),
            Stage::Connecting(connecting) => connecting.poll()?.map(Stage::Sending),
            _ => return self.carry(),
        };
        let Some(stage) = connected else {
            return Ok(false);
        };
        self.status.set_up = Some(self.last_event.elapsed());
        self.close();
        self.stage = stage;
        if let Some(mix) = self.mix {
            self.traffic = Some(Traffic::new(self.stage.comm(), mix, self.max_group)?);
        }
        Ok(true)
    }

    fn carry(&mut self) -> Result<bool> {
        let Some(traffic) = &mut self.traffic else {
            self.advance_posts();
            return Ok(false);
        };
        let Some(bytes) = traffic.advance(&self.stage, self.allowed)? else {
            return Ok(false);
        };
        self.status.groups += 1;
        self.status.bytes += bytes as u64;
        self.longest_pause = self.longest_pause.max(self.last_event.elapsed());
        self.last_event = Instant::now();
        Ok(true)
    }

    /// Tests the requests that the plugin has taken, and posts the others in order.
    fn advance_posts(&mut self) {
        let mut is_full = false;
        for post in self.posts.iter_mut().filter(|post| post.outcome.is_none()) {
            if post.request.is_some() || !is_full {
                let outcome = post.advance(&self.stage, &self.regions[post.region]);
                let outcome = outcome.map_err(|error| error.code().expect("no breach"));
                post.outcome = outcome.transpose();
                is_full |= post.request.is_none();
            }
        }
    }
}

impl Post {
    fn advance(&mut self, stage: &Stage, region: &(Span, Option<Region>)) -> Result<Option<usize>> {
        if let Some(request) = &mut self.request {
            return Ok(stage.comm().test(request)?.map(|sizes| sizes[0]));
        }
        if let (whole, Some(region)) = region {
            let start = self.span.address - whole.address;
            let slice = region.slice(start..start + self.span.len);
            self.request = match stage {
                Stage::Sending(comm) => comm.isend(slice)?,
                Stage::Receiving(comm) if self.polled => comm.irecv_optional(slice)?,
                Stage::Receiving(comm) => comm.irecv(&[slice])?,
                _ => None,
            };
        }
        Ok(None)
    }
}
