//! Counts instructions with callgrind. That shows differences between plugins which are far below
//! the noise of any clock.
//!
//!     BRAID_TRANSPORTS=shm cargo bench --bench instructions -- [OTHER_PLUGIN...]
//!     cargo bench --bench instructions -- --verbs [OTHER_PLUGIN...]

mod callgrind;
mod verbs;
mod whole;

use std::env;
use std::path::PathBuf;
use testkit::paths;

use anyhow::Result;

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).filter(|it| it != "--bench").collect();
    let own = paths::plugin();
    let paths = |others: &[String]| others.iter().map(PathBuf::from).collect::<Vec<_>>();
    if let [role, plugin] = &arguments[..]
        && let Some(setup) = verbs::setup_of(role)
    {
        return verbs::exchange(setup, plugin);
    }
    match &arguments[..] {
        [role, plugin] if role == whole::ROLE => whole::exchange(plugin),
        [flag, others @ ..] if flag == "--verbs" => verbs::compare(&own, &paths(others)),
        others => whole::compare(&own, &paths(others)),
    }
}
