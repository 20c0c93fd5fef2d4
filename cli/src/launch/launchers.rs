//! Launchers that would start ranks on other hosts without our variables, and so without Braid.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;

use super::environment::current;
use super::notice;

type Variables = Vec<(&'static str, OsString)>;

/// Open MPI's other way to forward variables, which cannot be combined with `-x`.
const LIST_PARAMETER: &str = "mca_base_env_list";
const LIST_VARIABLE: &str = "OMPI_MCA_mca_base_env_list";

pub fn reach_other_hosts(
    program: &OsStr,
    arguments: &mut Vec<OsString>,
    variables: &mut Variables,
) {
    // Debian has names such as mpirun.openmpi.
    match Path::new(program).file_stem().and_then(OsStr::to_str) {
        Some("mpirun" | "mpiexec" | "orterun") if is_open_mpi(program) => {
            forward_through_open_mpi(arguments, variables);
        }
        Some("srun") if !srun_exports_all(arguments) => notice(
            "srun will not pass Braid's settings on: give it --export=ALL, \
             or use `srun braid run -- PROGRAM`",
        ),
        _ => {}
    }
}

/// MPICH and its descendants use the same names, forward everything, and have no `-x`.
fn is_open_mpi(program: &OsStr) -> bool {
    let answer = Command::new(program).arg("--version").output();
    answer.is_ok_and(|answer| {
        let text = [answer.stdout, answer.stderr].concat();
        let text = String::from_utf8_lossy(&text);
        ["Open MPI", "OpenRTE"].iter().any(|it| text.contains(it))
    })
}

fn forward_through_open_mpi(arguments: &mut Vec<OsString>, variables: &mut Variables) {
    let names: Vec<_> = variables.iter().map(|variable| variable.0).collect();
    report_overrides(arguments, variables);
    if let Some(list) = value_after(arguments, LIST_PARAMETER) {
        arguments[list] = extended(&arguments[list], &names);
    } else if let Some(list) = std::env::var_os(LIST_VARIABLE) {
        variables.push((LIST_VARIABLE, extended(&list, &names)));
    } else {
        let exports = names.iter().flat_map(|name| ["-x", name]);
        let exports: Vec<_> = exports.map(OsString::from).collect();
        // A colon starts another program, with options of its own.
        let programs = arguments.split(|argument| argument == ":");
        let programs: Vec<_> = programs.map(|own| [&exports, own].concat()).collect();
        *arguments = programs.join(&OsString::from(":"));
    }
}

/// Only warns, since mpirun's own options cannot be told from those of its program.
fn report_overrides(arguments: &[OsString], variables: &Variables) {
    for pair in arguments.windows(2).filter(|pair| pair[0] == "-x") {
        let export = pair[1].to_string_lossy();
        let Some((name, value)) = export.split_once('=') else {
            continue;
        };
        let differs = |(ours, our_value): &(&str, OsString)| *ours == name && our_value != value;
        if variables.iter().any(differs) {
            notice(&format!(
                "`-x {export}` may override Braid's {name}: drop it, \
                 or use `mpirun OPTIONS braid run -- PROGRAM`"
            ));
        }
    }
}

fn extended(list: &OsStr, names: &[&str]) -> OsString {
    let delimiter = current(&format!("{LIST_VARIABLE}_delimiter")).unwrap_or(";".into());
    let (mut list, listed) = (list.to_owned(), list.to_string_lossy());
    for name in names {
        if !listed.split(&delimiter).any(|entry| entry == *name) {
            if !list.is_empty() {
                list.push(&delimiter);
            }
            list.push(name);
        }
    }
    list
}

/// `sbatch --export` reaches srun through the environment.
fn srun_exports_all(arguments: &[OsString]) -> bool {
    let joined = arguments
        .iter()
        .find_map(|argument| argument.to_str()?.strip_prefix("--export="));
    let apart = value_after(arguments, "--export").and_then(|index| arguments[index].to_str());
    let list = joined.or(apart).map(String::from);
    let list = list.or_else(|| current("SLURM_EXPORT_ENV"));
    list.is_none_or(|list| list.split(',').any(|it| it.eq_ignore_ascii_case("ALL")))
}

fn value_after(arguments: &[OsString], word: &str) -> Option<usize> {
    Some(arguments.windows(2).position(|pair| pair[0] == word)? + 1)
}
