//! A rank on another host. A remote shell gives it two pipes, so a relay there makes a socket of them.

use std::ffi::OsStr;
use std::io::{self, BufRead, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::{env, thread};

/// A command that runs its last argument in a shell on the other host, such as `ssh node7`.
const SHELL_VARIABLE: &str = "CONFORMANCE_PEER_SHELL";
pub const RELAY_VARIABLE: &str = "CONFORMANCE_RELAY";

pub fn missing() -> Option<&'static str> {
    let reason = "needs two hosts with RDMA adapters: run scripts/adapter-report";
    env::var_os(SHELL_VARIABLE).is_none().then_some(reason)
}

/// The other host has the program at the same path, and gets the plugin's settings from this one.
pub fn elsewhere(local: &Command) -> Command {
    let is_setting = |name: &OsStr| {
        let prefixes = ["NCCL_", "BRAID_", "CONFORMANCE_", "RXE_VM_"];
        prefixes
            .iter()
            .any(|it| name.to_string_lossy().starts_with(it))
    };
    let inherited: Vec<_> = env::vars_os()
        .filter(|(name, _)| is_setting(name))
        .collect();
    let inherited = inherited
        .iter()
        .map(|(name, value)| (&**name, Some(&**value)));
    let variables = inherited
        .chain(local.get_envs())
        .filter_map(|(name, value)| Some(quoted(&[name, value?].join(OsStr::new("=")))));
    let variables = variables.collect::<Vec<_>>().join(" ");
    let program = quoted(local.get_program());
    let shell = env::var(SHELL_VARIABLE).unwrap();
    let mut command = Command::new("sh");
    // The standard input is the socket to the other rank, so the output goes there too.
    command.args(["-c", &format!("exec {shell} \"$1\" >&0"), "sh"]);
    command.arg(format!("exec env {variables} {RELAY_VARIABLE}=1 {program}"));
    command
}

pub fn relay() -> ! {
    let (channel, theirs) = UnixStream::pair().unwrap();
    let mut rank = (Command::new(env::current_exe().unwrap()).env_remove(RELAY_VARIABLE))
        .stdin(OwnedFd::from(theirs))
        .stdout(io::stderr())
        .spawn()
        .unwrap();
    let mut inward = channel.try_clone().unwrap();
    thread::spawn(move || {
        let _ = io::copy(&mut io::stdin(), &mut inward);
        inward.shutdown(Shutdown::Write)
    });
    for line in BufReader::new(channel).lines().map_while(Result::ok) {
        println!("{line}");
    }
    std::process::exit((!rank.wait().unwrap().success()).into())
}

fn quoted(word: &OsStr) -> String {
    format!("'{}'", word.to_string_lossy().replace('\'', r"'\''"))
}
