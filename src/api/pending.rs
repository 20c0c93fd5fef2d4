//! Results that are yet to come.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use super::{Error, ErrorKind, Result};
use crate::rma::Timeout;

/// A result that arrives in the background, whether or not it is polled. Block for the result with
/// [`Pending::wait`], or `.await` it on any executor.
#[must_use]
pub struct Pending<T> {
    what: String,
    future: Option<Pin<Box<dyn Future<Output = Result<T>> + Send>>>,
}

struct Unparker(Thread);

impl<T> Pending<T> {
    pub(super) fn new(
        what: String,
        future: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Self {
        let future = Some(Box::pin(future) as _);
        Self { what, future }
    }

    /// Blocks for the result. After [`ErrorKind::Timeout`] the call may be repeated. A timeout of
    /// zero only polls, and [`Duration::MAX`] waits for ever.
    pub fn wait(&mut self, timeout: Duration) -> Result<T> {
        self.wait_within(&mut Timeout::new(timeout))
    }

    pub(super) fn wait_within(&mut self, timeout: &mut Timeout) -> Result<T> {
        let waker = Waker::from(Arc::new(Unparker(thread::current())));
        let context = &mut Context::from_waker(&waker);
        loop {
            if let Poll::Ready(outcome) = Pin::new(&mut *self).poll(context) {
                return outcome;
            }
            match timeout.next_sleep() {
                Some(sleep) => thread::park_timeout(sleep),
                None => return Err(Error::timeout(&self.what, timeout)),
            }
        }
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        let Some(future) = &mut self.future else {
            let message = format!("{} has been taken already; ask anew", self.what);
            return Poll::Ready(Err(Error::new(ErrorKind::InvalidUsage, message)));
        };
        let outcome = future.as_mut().poll(context);
        if outcome.is_ready() {
            self.future = None;
        }
        outcome
    }
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}
