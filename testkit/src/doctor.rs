//! Runs `braid doctor --json`, for the suites that have a fault to show it.

use std::env;
use std::process::Command;

use serde_json::Value;

use crate::paths;
use crate::process::{Run, under};

/// The command has this process's settings, and none from the user's file.
pub fn doctor() -> Command {
    doctor_under(&[])
}

/// `launcher` runs the arguments that follow its own.
pub fn doctor_under(launcher: &[&str]) -> Command {
    let mut command = braid_under(launcher);
    command.arg("doctor");
    command
}

/// As [`doctor_under`], for a subcommand that the caller adds.
pub fn braid_under(launcher: &[&str]) -> Command {
    let mut command = under(launcher, paths::command());
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"BRAID_TEST_") {
            command.env_remove(name);
        }
    }
    command.env("NCCL_CONF_FILE", "/dev/null");
    command
}

#[derive(Debug)]
pub struct Diagnosis(pub Value);

impl Run {
    /// Waits for a doctor that was given `--json`. Its exit status must tell of failures, and of
    /// nothing else.
    pub fn diagnosis(self) -> Diagnosis {
        let (code, stdout, stderr) = self.end();
        let json = serde_json::from_str(&stdout);
        let diagnosis = Diagnosis(json.unwrap_or_else(|error| panic!("{error}: {stdout}{stderr}")));
        let is_healthy = diagnosis.messages("failure", |_| true).is_empty();
        assert_eq!(diagnosis.0["healthy"], is_healthy);
        assert_eq!(code, Some((!is_healthy).into()));
        diagnosis
    }
}

impl Diagnosis {
    pub fn of(command: &mut Command) -> Self {
        Run::start(command.arg("--json")).diagnosis()
    }

    /// Runs two doctors on loopback, and returns the listener's diagnosis and the caller's.
    pub fn of_pair(listener: &mut Command, caller: &mut Command) -> [Self; 2] {
        let mut listener = Run::start(listener.args(["--json", "--listen", "127.0.0.1:0"]));
        let caller = Self::of(caller.args(["--peer", &listener.address()]));
        [listener.diagnosis(), caller]
    }

    /// Returns the only failure on that topic that holds all these words.
    #[track_caller]
    pub fn failure(&self, topic: &str, words: &[&str]) -> String {
        self.only("failure", topic, words)
    }

    #[track_caller]
    pub fn warning(&self, topic: &str, words: &[&str]) -> String {
        self.only("warning", topic, words)
    }

    /// Only the guest's cases control the limit on locked memory.
    #[track_caller]
    pub fn assert_counts(&self, failures: usize, warnings: usize) {
        let count = |severity| self.messages(severity, |topic| topic != "memlock").len();
        let found = (count("failure"), count("warning"));
        assert_eq!(found, (failures, warnings), "{:#}", self.0["findings"]);
    }

    pub fn messages(&self, severity: &str, topics: impl Fn(&str) -> bool) -> Vec<&str> {
        let findings = self.0["findings"].as_array().unwrap().iter();
        let findings =
            findings.filter(|it| it["severity"] == severity && topics(text(&it["topic"])));
        findings.map(|it| text(&it["message"])).collect()
    }

    pub fn names(&self, list: &str) -> Vec<&str> {
        let entries = self.0[list].as_array().unwrap().iter();
        entries.map(|entry| text(&entry["name"])).collect()
    }

    #[track_caller]
    pub fn entry(&self, list: &str, name: &str) -> &Value {
        let mut entries = self.0[list].as_array().unwrap().iter();
        let entry = entries.find(|entry| entry["name"] == name);
        entry.unwrap_or_else(|| panic!("no {name:?} in {:#}", self.0[list]))
    }

    #[track_caller]
    pub fn assert_passed_over(&self, name: &str, words: &str) {
        let reason = text(&self.entry("passed_over", name)["reason"]);
        assert!(reason.contains(words), "{name}: {reason}");
    }

    /// Returns the pairs of that transport's matrix, row by row.
    #[track_caller]
    pub fn pairs(&self, transport: &str) -> Vec<&Value> {
        let pairs = self.0["peer"]["pairs"].as_array();
        let pairs = pairs.unwrap_or_else(|| panic!("no matrix: {:#}", self.0["findings"]));
        let pairs = pairs.iter().filter(|pair| pair["transport"] == transport);
        pairs.collect()
    }

    #[track_caller]
    pub fn assert_states(&self, transport: &str, expected: &[&str]) {
        let pairs = self.pairs(transport);
        let states: Vec<_> = pairs.iter().map(|pair| text(&pair["state"])).collect();
        assert_eq!(states, expected, "{:#}", self.0["peer"]);
    }

    #[track_caller]
    fn only(&self, severity: &str, topic: &str, words: &[&str]) -> String {
        let mut messages = self.messages(severity, |other| other == topic);
        messages.retain(|message| words.iter().all(|word| message.contains(word)));
        let [message] = messages[..] else {
            panic!("not one {severity} has {words:?}: {:#}", self.0["findings"]);
        };
        message.into()
    }
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
