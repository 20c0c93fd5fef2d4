//! The profile of a job, and those of NCCL's variables that it sets.

use std::ffi::{OsStr, OsString};

use anyhow::Result;
use braid::tools::profile::{self, Profile};
use clap::builder::{PossibleValue, TypedValueParser};

use super::environment::{Setting, current};
use super::notice;
use crate::doctor::Sources;

pub const VARIABLE: &str = "BRAID_PROFILE";

/// Takes every spelling that the variable takes, and lists the usual ones in the help.
#[derive(Clone)]
pub struct Parser;

impl TypedValueParser for Parser {
    type Value = Profile;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &OsStr,
    ) -> Result<Profile, clap::Error> {
        let names = Profile::ALL.map(Profile::name).join(", ");
        let parse = move |text: &str| {
            profile::parse(text.as_ref()).map_err(|_| format!("expected one of {names}"))
        };
        parse.parse_ref(command, argument, value)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(
            Profile::ALL.into_iter().map(|it| it.name().into()),
        ))
    }
}

/// The profile that the user's variables name, if any.
pub fn inherited(sources: &Sources) -> Result<Option<Profile>> {
    let text = given(sources, VARIABLE);
    Ok(text.map(|text| profile::parse(&text)).transpose()?)
}

/// Returns the variables to set. The user's own value takes the place of the profile's. A value from
/// the environment is listed, so that launchers forward it, and one from a file is left to NCCL.
pub fn settings(chosen: Profile, sources: &Sources) -> Vec<Setting> {
    let variables_of = |profile| profile::variables(profile, |name| sources.value(name));
    let variables = variables_of(chosen);
    // An earlier `braid env` may have set another profile, whose values are not the user's own.
    let replaced = inherited(sources).ok().flatten().filter(|&it| it != chosen);
    let mut stale = replaced.map(variables_of).unwrap_or_default();
    stale.retain(|(name, value)| current(name) == Some(value.to_string()));
    let has = |list: &[(&str, usize)], name| list.iter().any(|it| it.0 == name);
    for (name, value) in stale.iter().filter(|it| !has(&variables, it.0)) {
        notice(&format!(
            "{name}={value} remains from the profile that {chosen} replaces; unset it"
        ));
    }
    let resolve = |&(name, value): &(&'static str, usize)| match given(sources, name) {
        Some(_) if !has(&stale, name) => Some((name, current(name)?)),
        _ => Some((name, value.to_string())),
    };
    let own = [(VARIABLE, chosen.to_string())].into_iter();
    own.chain(variables.iter().filter_map(resolve)).collect()
}

/// As in NCCL, an empty value is the same as none.
fn given(sources: &Sources, name: &str) -> Option<OsString> {
    sources.value(name).filter(|value| !value.is_empty())
}
