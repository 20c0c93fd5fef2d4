//! Taking a signal for which the host and a GPU may both be waiting.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// No atomic spans the bus. So each side claims in a word of its own, and then looks whether the
/// other has claimed the same signal. The last to step back finds it free again.
pub fn take_signal(arrived: &AtomicU64, ours: &AtomicU64, theirs: &AtomicU64) -> bool {
    let is_covered = |ours: u64| ours + theirs.load(SeqCst) <= arrived.load(SeqCst);
    let claim = |taken| is_covered(taken + 1).then_some(taken + 1);
    while ours.fetch_update(SeqCst, SeqCst, claim).is_ok() {
        if is_covered(ours.load(SeqCst)) {
            return true;
        }
        ours.fetch_sub(1, SeqCst);
    }
    false
}
