//! The variables that a job would see, and where each comes from.

use std::collections::BTreeMap;
use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use braid::tools::checkup::{Finding, SETTINGS, Topic};
use serde::Serialize;

use super::conf::Conf;

const SYSTEM_FILE: &str = "/etc/nccl.conf";
const OUR_PREFIX: &str = "BRAID_";
const LARGEST_FILE: u64 = 256 << 10;

/// Each name's values in NCCL's order of precedence.
#[derive(Default)]
pub struct Sources(BTreeMap<String, Vec<Value>>);

struct Value {
    text: OsString,
    source: String,
}

#[derive(Serialize)]
pub struct Setting {
    pub name: &'static str,
    /// The value as it was given, or else the default.
    pub value: String,
    /// `environment` or `FILE:LINE`; none for a default.
    pub source: Option<String>,
    /// The sources whose values this one overrides.
    pub overrides: Vec<String>,
}

impl Sources {
    pub fn gather() -> (Self, Vec<Finding>) {
        let (mut sources, mut findings) = (Self::default(), Vec::new());
        for (name, value) in env::vars_os() {
            sources.add(name.to_string_lossy().into(), value, "environment".into());
        }
        let named = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty());
        let named = named.map(PathBuf::from);
        let personal = (named.clone()).or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
        let mut paths: Vec<_> = personal.into_iter().chain([SYSTEM_FILE.into()]).collect();
        paths.dedup();
        for path in paths {
            let is_optional = named.as_ref() != Some(&path);
            match read(&path) {
                Ok(file) => sources.add_file(&path, Conf::parse(&file), &mut findings),
                Err(cause) if cause.kind() == ErrorKind::NotFound && is_optional => {}
                Err(cause) => findings.push(Topic::ConfFile.warning(format!(
                    "{} cannot be read ({cause}), and NCCL will not say so; check the file, or \
                     NCCL_CONF_FILE",
                    path.display()
                ))),
            }
        }
        for (name, values) in &sources.0 {
            if let Some(nearest) = nearest_setting(name) {
                let source = &values[0].source;
                findings.push(Topic::Settings.warning(format!(
                    "{name} ({source}) is not a setting, and does nothing; the nearest is {nearest}"
                )));
            }
        }
        (sources, findings)
    }

    pub fn value(&self, name: &str) -> Option<OsString> {
        Some(self.0.get(name)?[0].text.clone())
    }

    pub fn settings(&self) -> Vec<Setting> {
        let describe = |&(name, default): &(&'static str, &str)| {
            let mut values = self.0.get(name).into_iter().flatten();
            let first = values.next();
            Setting {
                name,
                value: first.map_or(default.into(), |it| it.text.to_string_lossy().into()),
                source: first.map(|it| it.source.clone()),
                overrides: values.map(|it| it.source.clone()).collect(),
            }
        };
        SETTINGS.iter().map(describe).collect()
    }

    fn add(&mut self, name: String, text: OsString, source: String) {
        self.0.entry(name).or_default().push(Value { text, source });
    }

    fn add_file(&mut self, path: &Path, conf: Conf, findings: &mut Vec<Finding>) {
        let place = |line| format!("{}:{line}", path.display());
        for (line, warning) in conf.warnings {
            findings.push(Topic::ConfFile.warning(format!("{}: {warning}", place(line))));
        }
        for assignment in conf.assignments {
            self.add(assignment.name, assignment.value, place(assignment.line));
        }
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)?
        .take(LARGEST_FILE)
        .read_to_end(&mut bytes)?;
    if bytes.len() as u64 >= LARGEST_FILE {
        return Err(io::Error::other("it is too large to be a list of settings"));
    }
    Ok(bytes)
}

/// Suggests a setting for a misspelt name. NCCL has many more variables than Braid reads, so in an
/// `NCCL_` name only the wrong case can be detected.
fn nearest_setting(name: &str) -> Option<&'static str> {
    let settings = || SETTINGS.iter().map(|(name, _)| *name);
    let upper = name.to_ascii_uppercase();
    if let Some(same) = settings().find(|setting| *setting == upper) {
        return (same != name).then_some(same);
    }
    let is_typo = |setting: &&str| {
        setting.starts_with(OUR_PREFIX) && strsim::osa_distance(setting, &upper) == 1
    };
    let Some(rest) = upper.strip_prefix(OUR_PREFIX) else {
        return settings().find(is_typo);
    };
    // The prefixes are left out, so that BRAID_IB_HCA leads to NCCL_IB_HCA.
    let similarity = |setting: &str| {
        let (_, stem) = setting.split_once('_').unwrap_or_default();
        strsim::jaro_winkler(stem, rest)
    };
    settings().max_by(|a, b| similarity(a).total_cmp(&similarity(b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_name_leads_to_the_real_one() {
        for (name, nearest) in [
            ("BRAID_TRANSPORT", "BRAID_TRANSPORTS"),
            ("BRAID_GPUDIRECT", "BRAID_GPU_DIRECT"),
            ("BRAID_PATH_TIMEOUT_MS", "BRAID_PATH_TIMEOUT"),
            ("BRAID_PORT_RANGE", "BRAID_PORTS"),
            ("BRIAD_PORTS", "BRAID_PORTS"),
            ("BRAID_IB_HCA", "NCCL_IB_HCA"),
            ("braid_ports", "BRAID_PORTS"),
            ("nccl_ib_hca", "NCCL_IB_HCA"),
        ] {
            assert_eq!(nearest_setting(name), Some(nearest), "{name}");
        }
        for name in ["BRAID_PORTS", "NCCL_IB_HCA", "NCCL_ALGO", "PORTS", "PATH"] {
            assert_eq!(nearest_setting(name), None, "{name}");
        }
    }
}
