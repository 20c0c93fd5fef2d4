//! Reads an `nccl.conf` as NCCL does, and points out where that is not what its author meant.
//!
//! NCCL splits a line at its first `=` and takes both halves as they are. Where releases differ,
//! this follows those before 2.30, which keep a carriage return.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

/// NCCL truncates a value to this many bytes.
const LONGEST_VALUE: usize = 1023;
const BYTE_ORDER_MARK: char = '\u{feff}';

#[derive(Default)]
pub struct Conf {
    pub assignments: Vec<Assignment>,
    /// Each warning has its line number.
    pub warnings: Vec<(usize, String)>,
}

pub struct Assignment {
    pub line: usize,
    pub name: String,
    pub value: OsString,
}

impl Conf {
    pub fn parse(file: &[u8]) -> Self {
        let mut conf = Self::default();
        let lines = || (1..).zip(file.split(|&byte| byte == b'\n'));
        let first_with = |byte| lines().find(|(_, line)| line.contains(&byte));
        let encoding = match (first_with(0), first_with(b'\r')) {
            (Some((line, _)), _) => Some((
                line,
                "NCCL stops reading a line at a NUL byte, of which UTF-16 is full; save the file \
                 as UTF-8",
            )),
            (_, Some((line, _))) => Some((
                line,
                "lines end in a carriage return, which NCCL before 2.30 takes for part of the \
                 value; save the file with Unix line ends",
            )),
            _ => None,
        };
        for (number, line) in lines() {
            let line = line.split(|&byte| byte == 0).next().unwrap_or_default();
            conf.read_line(number, line);
        }
        if file.contains(&0) {
            // Every line would have a warning of its own, and none would name the cause.
            conf.warnings.clear();
        }
        let encoding = encoding.map(|(line, warning)| (line, warning.into()));
        conf.warnings.splice(..0, encoding);
        conf
    }

    fn read_line(&mut self, line: usize, bytes: &[u8]) {
        let text = String::from_utf8_lossy(bytes);
        // NCCL treats only a `#` in the first column as a comment, but the other forms set no
        // variable that is ever read.
        let content = text.trim_start_matches(BYTE_ORDER_MARK).trim();
        if content.is_empty() || content.starts_with(['#', ';']) || content.starts_with("//") {
            return;
        }
        let Some(at) = bytes.iter().position(|&byte| byte == b'=') else {
            let warning = "NCCL skips a line with no `=`; write NAME=value, or begin it with #";
            return self.warnings.push((line, warning.into()));
        };
        let (name, value) = (String::from_utf8_lossy(&bytes[..at]), &bytes[at + 1..]);
        if let Some(fix) = fix_for_name(&name) {
            let shown: String = name.chars().take(80).collect();
            let warning = format!("NCCL takes {shown:?} for the name, so nothing is set; {fix}");
            return self.warnings.push((line, warning));
        }
        let mut note = |warning| self.warnings.push((line, warning));
        let kept = OsStr::from_bytes(&value[..value.len().min(LONGEST_VALUE)]);
        if let Some(first) = self.assignments.iter().find(|it| it.name == name) {
            if first.value != kept {
                let first = first.line;
                note(format!(
                    "NCCL keeps the first value of {name}, from line {first}; remove one of the two"
                ));
            }
            return;
        }
        let text = String::from_utf8_lossy(value);
        if value.len() > LONGEST_VALUE {
            note(format!(
                "NCCL cuts the value of {name} after {LONGEST_VALUE} bytes; shorten it, or set it \
                 in the environment"
            ));
        } else if name == "NCCL_CONF_FILE" {
            note(format!(
                "NCCL has chosen its files before it reads this; set {name} in the environment"
            ));
        } else if let Some(fix) = fix_for_value(text.trim_end_matches('\r')) {
            note(format!("NCCL sets {name} to all of {text:?}; {fix}"));
        }
        self.assignments.push(Assignment {
            line,
            name: name.into(),
            value: kept.into(),
        });
    }
}

fn fix_for_name(name: &str) -> Option<&'static str> {
    let is_plain = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    Some(match name {
        _ if is_plain(name) => return None,
        _ if name.starts_with(BYTE_ORDER_MARK) => "save the file without a byte order mark",
        _ if is_plain(name.trim()) => "remove the spaces around the name",
        _ if name.split_whitespace().next() == Some("export") => "remove `export`",
        _ => "write NAME=value and nothing else",
    })
}

fn fix_for_value(value: &str) -> Option<&'static str> {
    const QUOTES: [char; 6] = ['"', '\'', '\u{2018}', '\u{2019}', '\u{201c}', '\u{201d}'];
    let is_assignment = |word: &str| word.find('=').is_some_and(|at| at > 1);
    Some(match value {
        _ if value.contains('#') => "put the comment on a line of its own",
        _ if value.trim().starts_with(QUOTES) => "remove the quotes",
        _ if value.trim() != value => "remove the spaces around the value",
        _ if value.contains(['$', '`']) || value.starts_with('~') => {
            "it expands nothing, so write the value out"
        }
        _ if value.ends_with('\\') => "it joins no lines, so write the value on one",
        _ if value.split_whitespace().skip(1).any(is_assignment) => "give each setting a line",
        _ if value.ends_with(';') => "remove the semicolon",
        _ if value.contains(", ") => "remove the spaces from the list",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the assignments and the warnings.
    fn read(file: impl AsRef<[u8]>) -> (Vec<String>, Vec<String>) {
        let conf = Conf::parse(file.as_ref());
        let assignment = |it: &Assignment| format!("{}={}", it.name, it.value.display());
        let warning = |(line, warning): &(_, _)| format!("{line}: {warning}");
        (
            conf.assignments.iter().map(assignment).collect(),
            conf.warnings.iter().map(warning).collect(),
        )
    }

    #[track_caller]
    fn assert_misread(file: impl AsRef<[u8]>, set: &[&str], line: usize, fix: &str) {
        let (assignments, warnings) = read(file);
        assert_eq!(assignments, set);
        let is_expected = |it: &str| it.starts_with(&format!("{line}: ")) && it.contains(fix);
        assert!(
            matches!(&warnings[..], [only] if is_expected(only)),
            "{warnings:?}"
        );
    }

    #[test]
    fn a_valid_file_draws_no_warning() {
        let file = "\u{feff}# a=b\n\n  \n  # c=d\nA==mlx5_0,mlx5_1\nB=\nC=^lo\nC=^lo\nD=a;b";
        let (assignments, warnings) = read(file);
        assert_eq!(assignments, ["A==mlx5_0,mlx5_1", "B=", "C=^lo", "D=a;b"]);
        assert_eq!(warnings, [""; 0]);
        assert_eq!(read(b"# caf\xe9\nA=1\n"), (vec!["A=1".into()], vec![]));
    }

    #[test]
    fn a_malformed_name_sets_nothing() {
        for (line, fix) in [
            ("export A=1", "remove `export`"),
            ("A = 1", "spaces around the name"),
            ("\tA=1", "spaces around the name"),
            ("\u{feff}A=1", "byte order mark"),
            ("\"A\"=1", "write NAME=value"),
            ("=1", "write NAME=value"),
            ("A: 1", "no `=`"),
            ("[nccl]", "no `=`"),
        ] {
            assert_misread(format!("{line}\nB=2\n"), &["B=2"], 1, fix);
        }
    }

    #[test]
    fn a_value_is_taken_whole() {
        for (line, fix) in [
            ("A=\"lo\"", "quotes"),
            ("A='lo'", "quotes"),
            ("A=\u{201c}lo\u{201d}", "quotes"),
            ("A=lo # why", "comment"),
            ("A= lo", "spaces around the value"),
            ("A=lo\u{a0}", "spaces around the value"),
            ("A=$HOME/x", "expands nothing"),
            ("A=~/x", "expands nothing"),
            ("A=lo,\\", "joins no lines"),
            ("A=1 BB=2", "each setting a line"),
            ("A=1;", "semicolon"),
            ("A=eth0, eth1", "spaces from the list"),
            ("NCCL_CONF_FILE=/x", "in the environment"),
        ] {
            assert_misread(format!("#\n{line}\n"), &[line], 2, fix);
        }
    }

    #[test]
    fn the_first_of_two_values_holds() {
        assert_misread("A=1\nA=2\n", &["A=1"], 2, "from line 1");
    }

    #[test]
    fn a_long_value_is_cut() {
        let longest = format!("A={}", "x".repeat(1023));
        assert_eq!(read(&longest), (vec![longest.clone()], vec![]));
        assert_misread(format!("{longest}y"), &[&longest], 1, "after 1023 bytes");
    }

    #[test]
    fn a_wrong_encoding_is_named_once() {
        assert_misread("A=1\r\n\r\nB=2\r\n", &["A=1\r", "B=2\r"], 1, "Unix line");
        assert_misread("# site\rA=1\r", &[], 1, "Unix line");
        let utf16 = "\u{feff}A=1\r\nB=2\r\n".encode_utf16();
        let utf16: Vec<_> = utf16.flat_map(u16::to_le_bytes).collect();
        assert_misread(utf16, &[], 1, "UTF-16");
    }
}
