//! How the plugin speaks, and that a listener which blocks holds nothing up.

use std::ffi::c_int;
use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use nccl_plugin_host::abi::{self, Logger};
use nccl_plugin_host::{Options, log};
use testkit::c::{Binary, Library, cc};
use testkit::procfs::threads_named;
use testkit::{A_WHILE, KIB, MIB, eventually, paths, until};

use super::life_cycle::use_once;
use super::misuse::expect_code;
use crate::case::Case;
use crate::endpoint::Loopback;
use crate::process::{limit_descriptors, set_variable};
use crate::rank::{Rank, logged};
use crate::target::Target;

/// What only the RCCL builds with an ERROR level print.
const RENUMBERED: &str = "[FATAL ERROR]";

pub fn cases() -> Vec<Case> {
    let of_nccl = [abi::LOG_WARN, abi::LOG_INFO];
    let of_rccl = [abi::RCCL_LOG_WARN, abi::RCCL_LOG_INFO];
    let levels = |file: &'static str, text: &'static str, levels| {
        Case::alone(move |rank| expect_levels(rank, logger_in(file, text, None), levels))
    };
    let cases = [
        Case::alone(errors_reach_stderr_only_where_nccl_is_silent),
        Case::alone(a_blocked_logger_holds_up_no_link_and_loses_no_line),
        Case::alone(a_full_stderr_holds_up_no_link_and_no_error).with("NCCL_SOCKET_NTHREADS", "2"),
        // The text alone does not make a library RCCL.
        levels("libnccl.so.2", RENUMBERED, of_nccl)
            .named("nccl_gets_its_own_levels")
            .every_version(),
        levels("librccl.so.1", "NCCL WARN", of_nccl).named("an_older_rccl_gets_nccls_levels"),
        levels("librccl.so.1", RENUMBERED, of_rccl)
            .named("a_newer_rccl_gets_its_own_levels")
            .every_version(),
    ];
    Vec::from(cases.map(|case| case.on([Target::Tcp])))
}

fn errors_reach_stderr_only_where_nccl_is_silent(rank: &Rank) {
    let plugin = rank.load();
    log::echo_up_to(0);
    set_variable("BRAID_GPU_DIRECT", Some("maybe"));
    assert_eq!(stderr_of(|| drop(plugin.init())), "");
    set_variable("NCCL_DEBUG", None);
    let printed = stderr_of(|| drop(plugin.init()));
    assert!(printed.contains("BRAID_GPU_DIRECT"), "{printed}");
    set_variable("BRAID_GPU_DIRECT", None);
    assert_eq!(stderr_of(|| use_once(rank.net(), 1)), "");
}

fn a_blocked_logger_holds_up_no_link_and_loses_no_line(rank: &Rank) {
    static BLOCKS: AtomicBool = AtomicBool::new(true);
    static HAS_BLOCKED: AtomicBool = AtomicBool::new(false);
    extern "C" fn block_the_plugins_threads() {
        // SAFETY: the call takes no argument.
        let is_ours = unsafe { libc::syscall(libc::SYS_gettid) } == i64::from(std::process::id());
        while !is_ours && BLOCKS.load(SeqCst) {
            HAS_BLOCKED.store(true, SeqCst);
            thread::sleep(A_WHILE / 10);
        }
    }
    let logger = logger_in("libnccl.so.2", "", Some(block_the_plugins_threads));
    let options = Options {
        logger: Some(logger),
        ..Options::default()
    };
    let net = rank.load().init_with(options).unwrap();
    // This thread prints the lines of a set-up itself if it comes to them first.
    let mut links = Vec::new();
    eventually("the logger to block", || {
        let (listener, handle) = net.listen(0).unwrap();
        let mut connecting = net.connect(0, &handle);
        assert!(connecting.poll().unwrap().is_none());
        thread::sleep(A_WHILE);
        links.push(Loopback::join(&mut connecting, listener, MIB));
        HAS_BLOCKED.load(SeqCst)
    });
    links.push(Loopback::new(&net, MIB));
    let count = links.len();
    for link in links {
        link.finish(MIB, 1);
    }
    expect_code(net.properties(99), abi::INVALID_ARGUMENT);
    assert_eq!(logged("there is no device 99").len(), 1);

    BLOCKS.store(false, SeqCst);
    eventually("the logger to go on", || {
        logged("sending to ").len() == count
    });
    net.finalize().unwrap();
    assert_eq!(logged("receiving from ").len(), count);
    assert!(threads_named("braid-").is_empty());
}

fn a_full_stderr_holds_up_no_link_and_no_error(rank: &Rank) {
    log::echo_up_to(0);
    set_variable("NCCL_DEBUG", None);
    let (mut reader, mut writer) = std::io::pipe().unwrap();
    // SAFETY: the descriptor is open, and the call takes no pointer.
    let room: c_int = unsafe { libc::fcntl(writer.as_raw_fd(), libc::F_GETPIPE_SZ) };
    let mut filler = vec![b'x'; room as usize];
    writer.write_all(&filler).unwrap();
    with_stderr(&writer, || {
        let net = rank.net();
        // The background warns when a link finds too few descriptors for all its streams.
        limit_descriptors(96, Some(96));
        let links = [(); 5].map(|()| Loopback::new(net, MIB));
        links.iter().for_each(|link| link.carry(MIB, 1));
        until("a warning", || {
            logged("fewer streams")
                .into_iter()
                .find(|it| it.level == abi::LOG_WARN)
        });
        let last = Loopback::new(net, KIB);
        last.carry(KIB, 2);
        expect_code(net.properties(99), abi::INVALID_ARGUMENT);
        assert_eq!(logged("there is no device 99").len(), 1);

        reader.read_exact(&mut filler).unwrap();
        expect_code(net.properties(98), abi::INVALID_ARGUMENT);
        links.into_iter().chain([last]).for_each(Loopback::close);
    });
    drop(writer);
    let printed = std::io::read_to_string(reader).unwrap();
    assert!(
        printed.contains("2 lines were lost") && printed.contains("no device 98"),
        "{printed}"
    );
}

fn with_stderr(file: &dyn AsRawFd, action: impl FnOnce()) {
    let redirect = |to: &dyn AsRawFd| {
        // SAFETY: both descriptors are open, and nothing owns the number of stderr.
        assert!(unsafe { libc::dup2(to.as_raw_fd(), libc::STDERR_FILENO) } >= 0);
    };
    let usual = std::io::stderr().as_fd().try_clone_to_owned().unwrap();
    redirect(file);
    action();
    redirect(&usual);
}

fn stderr_of(action: impl FnOnce()) -> String {
    let mut file = tempfile::tempfile().unwrap();
    with_stderr(&file, action);
    file.rewind().unwrap();
    std::io::read_to_string(file).unwrap()
}

fn expect_levels(rank: &Rank, logger: Logger, [warn, info]: [i32; 2]) {
    let options = Options {
        logger: Some(logger),
        ..Options::default()
    };
    let plugin = rank.load();
    set_variable("BRAID_PORTS", Some("none"));
    expect_code(plugin.init_with(options), abi::INVALID_USAGE);
    assert_eq!(logged("BRAID_PORTS").last().unwrap().level, warn);

    set_variable("BRAID_PORTS", None);
    let net = plugin.init_with(options).unwrap();
    use_once(&net, 1);
    net.finalize().unwrap();
    let line = &logged("NET/Braid : sending to ")[0];
    assert_eq!(line.level, info);
    assert_ne!(line.subsystems & abi::SUBSYS_NET, 0);
}

/// A logger that lives in a library called `file` which holds `text`. It calls `hook` before each
/// line, and passes the line on to ours.
fn logger_in(file: &str, text: &str, hook: Option<extern "C" fn()>) -> Logger {
    let mut compiler = cc();
    compiler.args(["-shared", "-fPIC", &format!("-DLABEL=\"{text}\"")]);
    let built = Binary::build(compiler.arg(paths::source("tests/conformance/cases/host_logger.c")));
    let path = built.path.with_file_name(file);
    std::fs::rename(&built.path, &path).unwrap();
    type Wrap = extern "C" fn(Logger, Option<extern "C" fn()>) -> Logger;
    // SAFETY: `wrap` in host_logger.c has this type.
    unsafe { Library::load(&path).function::<Wrap>(c"wrap")(log::logger(), hook) }
}
