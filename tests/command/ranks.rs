//! Real ranks on loopback, and `braid metrics` for just those.

use std::fs::File;
use std::io::Write;
use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;
use std::process::Command;
use std::rc::Rc;

use testkit::memory::Kind;
use testkit::process::Run;
use testkit::rank::{self, Buffer};
use testkit::{PATIENCE, namespace, paths};

use crate::layout::{Layout, place};

pub const INSTALLED: &str = "libnccl-net-braid.so";
pub const MESSAGE: usize = 100_000;
/// It would end a label, and the set of labels.
pub const PROGRAM: &str = r#"a"},b="\né\"#;
/// They would clear a screen, start a line, end a string, and take two columns a character.
pub const ODD_HOST: &str = "\x1b[2J節点\u{9b}\"\\</b>\r\nforged 1";
pub const ODD_NIC: &str = "<s>\"\\}\x1b[2J";

/// Rank 0 of a job of its own, which has a link to itself.
pub struct Rank {
    rank: Rc<rank::Rank>,
    source: Buffer,
    target: Buffer,
}

pub struct Server {
    pub run: Run,
    pub address: SocketAddr,
}

impl Rank {
    /// Returns once the rank has sent itself one message over `transport`.
    pub fn start(layout: &Layout, transport: &str) -> Self {
        Self::start_as(layout, transport, layout.braid(&["run", "--"]), "rank")
    }

    pub fn in_checkout(transport: &str) -> (Layout, Self) {
        let layout = Layout::checkout("release");
        let rank = Self::start(&layout, transport);
        (layout, rank)
    }

    /// It has a host name and a network of its own, keeps a trace, and logs to the file `stderr`.
    pub fn start_in_odd_container(layout: &Layout) -> Self {
        let script = r#"PATH=$PATH:/usr/sbin:/sbin ip link set lo name "$NCCL_SOCKET_IFNAME" up && exec "$@""#;
        let mut command = layout.braid(&["run", "--"]);
        command.args(namespace::unshare("--net").unwrap());
        command.args(["sh", "-c", script, "sh"]);
        command.env("NCCL_SOCKET_IFNAME", ODD_NIC);
        command.env("BRAID_TRACE", "./traces");
        command.stderr(File::create(layout.root.join("stderr")).unwrap());
        Self::start_as(layout, "tcp", command, "odd-rank")
    }

    /// `command` is a `braid run --` that lacks only its program.
    pub fn start_as(layout: &Layout, transport: &str, mut command: Command, role: &str) -> Self {
        let program = layout.root.join(transport).join(PROGRAM);
        place(&layout.root.join("job"), &program);
        command.arg(program).args(["--as", role]);
        command.env("RANK", "0").env("BRAID_TRANSPORTS", transport);
        command.env(paths::PLUGIN_VARIABLE, INSTALLED);
        let rank = rank::Rank::spawn("rank", command);
        let [source, target] = (rank.link_to(&rank)).map(|end| end.buffer(Kind::Host, 0, MESSAGE));
        let rank = Self {
            rank,
            source,
            target,
        };
        rank.transfer();
        rank
    }

    pub fn transfer(&self) {
        let requests = [&self.target, &self.source].map(|it| it.post(0..MESSAGE, false));
        assert_eq!(requests.map(|it| it.wait()), [Ok(MESSAGE); 2]);
    }

    pub fn post_receive(&self) {
        self.target.post(0..MESSAGE, false).posted();
    }
}

impl Deref for Rank {
    type Target = Rc<rank::Rank>;

    fn deref(&self) -> &Self::Target {
        &self.rank
    }
}

impl Server {
    pub fn start(layout: &Layout, ranks: &[&Rank]) -> Self {
        let mut run = Run::start(metrics(layout, ranks).args(["--listen", "0"]));
        let announcement = run.await_line("");
        let address = announcement.split('/').nth(2).expect(&announcement);
        let address = address.parse().unwrap();
        Self { run, address }
    }

    pub fn scrape(&self) -> String {
        get(self.address, "/metrics")
    }
}

pub fn needs_namespaces() -> Option<String> {
    let lacks_ip = || namespace::tool("ip").arg("-V").output().is_err();
    let problem = namespace::unshare("--net").err();
    problem.or_else(|| lacks_ip().then(|| "it needs iproute2".into()))
}

pub fn metrics(layout: &Layout, ranks: &[&Rank]) -> Command {
    let mut command = layout.braid(&["metrics"]);
    command.args(ranks.iter().map(|rank| format!("--pid={}", rank.pid())));
    command
}

pub fn send(address: SocketAddr, bytes: &[u8]) -> TcpStream {
    assert!(address.ip().is_loopback(), "{address}");
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(bytes).unwrap();
    stream
}

/// The body, whatever the status.
pub fn get(address: SocketAddr, target: &str) -> String {
    let stream = send(address, format!("GET {target} HTTP/1.0\r\n\r\n").as_bytes());
    let response = std::io::read_to_string(stream).unwrap();
    response.split_once("\r\n\r\n").expect(&response).1.into()
}
