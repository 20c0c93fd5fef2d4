//! Wakes a task from a data call, which may neither allocate nor take a lock.

use std::io;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use super::{Edges, Handle, Watch};
use crate::sys::epoll::{EventFd, READABLE};

#[derive(Clone)]
pub struct Doorbell(Arc<EventFd>);

pub struct DoorbellListener {
    // The watch comes first, so that it is dropped before the eventfd is closed.
    _watch: Watch,
    edges: Edges,
    doorbell: Doorbell,
}

impl Doorbell {
    pub fn new(runtime: &Handle) -> io::Result<(Self, DoorbellListener)> {
        let doorbell = Self(Arc::new(EventFd::new()?));
        let (_watch, edges) = runtime.watch(doorbell.0.as_raw_fd(), READABLE)?;
        let listener = DoorbellListener {
            _watch,
            edges,
            doorbell: doorbell.clone(),
        };
        Ok((doorbell, listener))
    }

    pub fn ring(&self) {
        self.0.ring();
    }
}

impl DoorbellListener {
    pub async fn next(&mut self) {
        self.edges.next().await;
        self.doorbell.0.clear();
    }
}
