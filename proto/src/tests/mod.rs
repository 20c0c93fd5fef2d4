//! The protocol's tests, which need no network and no clock.

mod congestion;
mod fuzz;
mod hosts;
mod liveness;
mod mapped;
mod matching;
mod pair;
mod random;
mod routes;
mod shared_spines;
mod simulation;
mod striping;

/// An arbitrary start for a test's own clock.
#[expect(
    clippy::disallowed_methods,
    reason = "an `Instant` has no other constructor"
)]
pub fn origin() -> std::time::Instant {
    std::time::Instant::now()
}
