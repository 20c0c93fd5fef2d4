//! Real ranks on loopback, and `braid metrics` for just those.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::layout::{Layout, place, quietly};

const PATIENCE: Duration = Duration::from_secs(60);
const UNSHARE: [&str; 4] = ["unshare", "--map-root-user", "--net", "--uts"];
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";
/// It would end a label, and the set of labels.
pub const PROGRAM: &str = r#"a"},b="\né\"#;
/// They would clear a screen, start a line, end a string, and take two columns a character.
pub const ODD_HOST: &str = "\x1b[2J節点\u{9b}\"\\</b>\r\nforged 1";
pub const ODD_NIC: &str = "<s>\"\\}\x1b[2J";

/// Ends with the test.
pub struct Process(pub Child);

pub struct Rank(Process);

pub struct Server {
    pub process: Process,
    pub address: SocketAddr,
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Rank {
    /// Rank 0 of a job of its own, once it has sent itself one message over `transport`.
    pub fn start(layout: &Layout, transport: &str) -> Self {
        Self::start_with(layout, transport, |_| {})
    }

    pub fn start_with(layout: &Layout, transport: &str, prepare: impl Fn(&mut Command)) -> Self {
        let mut command = layout.braid(&["run", "--"]);
        prepare(&mut command);
        Self::launch(layout, transport, command, "rank")
    }

    /// It has a host name and a network of its own, keeps a trace, and logs to the file `stderr`.
    pub fn start_in_odd_container(layout: &Layout) -> Self {
        let script = r#"ip link set lo name "$NCCL_SOCKET_IFNAME" up && exec "$@""#;
        let mut command = layout.braid(&["run", "--"]);
        command.args(UNSHARE).args(["sh", "-c", script, "sh"]);
        command
            .env("NCCL_SOCKET_IFNAME", ODD_NIC)
            .env("PATH", SYSTEM_PATH);
        command.env("BRAID_TRACE", "./traces");
        command.stderr(File::create(layout.root.join("stderr")).unwrap());
        Self::launch(layout, "tcp", command, "odd-rank")
    }

    fn launch(layout: &Layout, transport: &str, mut command: Command, role: &str) -> Self {
        let program = layout.root.join(transport).join(PROGRAM);
        place(&layout.root.join("job"), &program);
        command.arg(program).args(["--as", role]);
        command.env("RANK", "0").env("BRAID_TRANSPORTS", transport);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut rank = Self(Process(command.spawn().unwrap()));
        rank.order("transfer");
        rank
    }

    pub fn pid(&self) -> u32 {
        self.0.0.id()
    }

    pub fn order(&mut self, order: &str) {
        let child = &mut self.0.0;
        writeln!(child.stdin.as_mut().unwrap(), "{order}").unwrap();
        assert_eq!(line(child.stdout.as_mut().unwrap()), "done\n");
    }

    pub fn signal(&self, name: &str) {
        quietly(Command::new("kill").args(["-s", name, &self.pid().to_string()]));
    }
}

impl Server {
    pub fn start(layout: &Layout, ranks: &[&Rank]) -> Self {
        let mut command = metrics(layout, ranks);
        command.args(["--listen", "0"]).stderr(Stdio::piped());
        let mut process = Process(command.spawn().unwrap());
        let announcement = line(process.0.stderr.as_mut().unwrap());
        let address = announcement.split('/').nth(2).expect(&announcement);
        let address = address.parse().unwrap();
        Self { process, address }
    }

    pub fn scrape(&self) -> String {
        get(self.address, "/metrics")
    }
}

pub fn needs_namespaces() -> Option<&'static str> {
    let mut command = Command::new(UNSHARE[0]);
    command.args(&UNSHARE[1..]).args(["ip", "link"]);
    let works = (command.env("PATH", SYSTEM_PATH).output()).is_ok_and(|it| it.status.success());
    (!works).then_some("it needs user namespaces and iproute2")
}

pub fn metrics(layout: &Layout, ranks: &[&Rank]) -> Command {
    let mut command = layout.braid(&["metrics"]);
    command.args(ranks.iter().map(|rank| format!("--pid={}", rank.pid())));
    command
}

fn line(from: impl Read) -> String {
    let mut line = String::new();
    BufReader::new(from).read_line(&mut line).unwrap();
    line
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

pub fn until<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(outcome) = attempt() {
            return outcome;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}
