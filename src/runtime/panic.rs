//! Turns a panic in the background into an error, so that what the code served can be failed.

use std::future::poll_fn;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::Poll;

use crate::error::{Error, Result};

/// Runs `call`. If it panics, the error says that Braid was `doing` that.
pub fn catch_panic<T>(doing: &str, call: impl FnOnce() -> T) -> Result<T> {
    let call = AssertUnwindSafe(|| {
        fail_point(doing);
        call()
    });
    catch_unwind(call).map_err(|_| Error::panicked(doing))
}

/// Like [`catch_panic`], for a future.
pub async fn catch_panic_async<T>(doing: &str, future: impl Future<Output = T>) -> Result<T> {
    let mut future = pin!(future);
    poll_fn(|cx| match catch_panic(doing, || future.as_mut().poll(cx)) {
        Ok(poll) => poll.map(Ok),
        Err(error) => Poll::Ready(Err(error)),
    })
    .await
}

/// The panic handler for a task that nobody waits for, and that links can do without.
pub fn log_panic(error: Error) {
    log::warn!("{error}");
}

/// Lets tests cause panics in a debug build. If `BRAID_TEST_PANICS` names a directory, a file
/// there with the name `doing` makes this call remove the file and panic.
#[cfg(debug_assertions)]
pub fn fail_point(doing: &str) {
    use std::{env, fs, path::PathBuf, sync::LazyLock};

    static DIRECTORY: LazyLock<Option<PathBuf>> =
        LazyLock::new(|| env::var_os("BRAID_TEST_PANICS").map(PathBuf::from));
    if let Some(directory) = &*DIRECTORY
        && fs::remove_file(directory.join(doing)).is_ok()
    {
        panic!("a test asked for a panic while {doing}");
    }
}

#[cfg(not(debug_assertions))]
pub fn fail_point(_doing: &str) {}
