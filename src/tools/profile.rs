//! The profiles, as `braid run` and `braid doctor` use them.

use std::ffi::OsString;

use crate::settings::{Parameters, Settings};
pub use crate::settings::{Profile, Tuning, parse_profile as parse};

/// Returns NCCL's variables for a profile. `lookup` reads the user's own variables.
pub fn variables(
    profile: Profile,
    lookup: impl Fn(&str) -> Option<OsString>,
) -> Vec<(&'static str, usize)> {
    let Some(parameters) = Parameters::of(profile) else {
        return Vec::new();
    };
    // NCCL applies its minimum last, so a higher minimum would override the user's limit.
    let limit = Settings::review(lookup).0.channel_limit();
    let channels = parameters.channels.min(limit.unwrap_or(usize::MAX));
    [&[("NCCL_MIN_NCHANNELS", channels)], parameters.variables].concat()
}
