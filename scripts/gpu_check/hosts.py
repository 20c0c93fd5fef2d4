"""Network namespaces that pose as hosts, and the cables between them."""

import re
import shlex
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from .job import MPIRUN_ANYWHERE, TICK, CheckError

PROGRAMS = ("ip", "tc", "unshare", "nsenter")
RAILS = ("rail0", "rail1")
SUBNETS = {"rail0": "192.0.2", "rail1": "198.51.100", "mpi": "203.0.113"}
# The burst is the same at every rate, since a queued packet that exceeds it would never leave.
# The queue holds all that NCCL has under way, since a drop there would pause a stream for 200 ms.
QUEUE = "burst 96kb limit 32mb"
# Linux's default, whatever the machine has. BBR would all but stop each stream every 10 s.
CONGESTION_CONTROL = "cubic"


@dataclass(frozen=True)
class Hosts:
    # The process that holds each host's namespaces.
    holders: Sequence[int]
    # What nsenter needs for the user namespace, if the hosts are in one.
    as_user: Sequence[str]

    def mpirun(self) -> list[str]:
        """Runs on the first host, and starts its daemon on the second as it would over ssh."""
        agent = f"sh {Path(__file__).with_name('enter.sh')} {self.holders[1]}"
        options = (
            "--host host-a:1,host-b:1 --map-by node --mca pml ob1 --mca btl self,tcp"
            " --mca btl_tcp_if_include mpi --mca oob_tcp_if_include mpi"
            " --mca plm rsh --mca plm_rsh_agent"
        )
        return [*self.enter(0), *MPIRUN_ANYWHERE, *options.split(), agent]

    def plug(self, cable: str) -> None:
        """Joins two hosts by a veth pair, and more of them through a bridge on the first."""
        if len(self.holders) == 2:
            self._run(0, f"ip link add {cable} type veth peer name {cable} netns {self.holders[1]}")
        else:
            # NCCL matches names by their start, so these must not begin with the cable's.
            self._run(0, f"ip link add br-{cable} up type bridge")
            for host, holder in enumerate(self.holders):
                port = f"p{host}-{cable} master br-{cable} up"
                self._run(0, f"ip link add {port} type veth peer name {cable} netns {holder}")
        self._configure(cable)

    @contextmanager
    def plug_long(self, cable: str, delay_line: Path, round_trip_ms: int) -> Iterator[None]:
        """Joins two hosts by the program of delay_line.c."""
        command = [*self.enter(0), str(delay_line), cable, "far", str(500 * round_trip_ms)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            if not (process.stdout and process.stdout.readline()):
                raise CheckError("cannot make TUN devices")
            self._run(0, f"ip link set far netns {self.holders[1]}")
            self._run(1, f"ip link set far name {cable}")
            # The queue holds all that the sockets can have under way, so the cable loses nothing.
            for host in (0, 1):
                self._run(host, f"tc qdisc replace dev {cable} root pfifo limit 8192")
                self._run(host, f"ip link set {cable} txqueuelen 8192")
            self._configure(cable)
            yield

    def _configure(self, cable: str) -> None:
        hosts = range(len(self.holders))
        for host in hosts:
            self._run(host, f"ip address add {SUBNETS[cable]}.{host + 1}/24 dev {cable}")
            self._run(host, f"ip link set {cable} up")
        # The kernel may report the carrier a second late, and NCCL ignores the interface till then.
        deadline, shown = time.monotonic() + 5, f"ip link show {cable}"
        while not all(re.search("state (UP|UNKNOWN)", self._run(host, shown)) for host in hosts):
            if time.monotonic() > deadline:
                raise CheckError(f"{cable} has no carrier")
            time.sleep(TICK)
        for host in hosts:
            route = f"{SUBNETS[cable]}.0/24 dev {cable} src {SUBNETS[cable]}.{host + 1}"
            self._run(host, f"ip route change {route} proto kernel congctl {CONGESTION_CONTROL}")

    def limit(self, rail: str, megabits: int) -> None:
        """Limits both directions."""
        for host in (0, 1):
            self._run(host, f"tc qdisc replace dev {rail} root tbf rate {megabits}mbit {QUEUE}")

    def carried(self, rail: str) -> int:
        """The bytes of both directions, by the interface's counters."""
        table = Path(f"/proc/{self.holders[0]}/net/dev").read_text()
        row = re.search(rf"\b{rail}: *(\d+)(?: +\d+){{7}} +(\d+)", table)
        return int(row[1]) + int(row[2]) if row else 0

    def enter(self, host: int) -> list[str]:
        return ["nsenter", f"--target={self.holders[host]}", *self.as_user, "--net", "--uts"]

    def _run(self, host: int, line: str) -> str:
        command = [*self.enter(host), *shlex.split(line)]
        outcome = subprocess.run(command, capture_output=True, text=True, check=False)
        if outcome.returncode != 0:
            raise CheckError(f"{line}: {outcome.stderr.strip()}")
        return outcome.stdout


@contextmanager
def make_hosts(count: int = 2) -> Iterator[Hosts]:
    """Yields hosts that have no cables yet."""
    trial = subprocess.run(["unshare", "--net", "true"], capture_output=True, check=False)
    is_privileged = trial.returncode == 0
    as_user = [] if is_privileged else ["--user", "--preserve-credentials"]
    with ExitStack() as stack:

        def hold(name: str, *unshare: str) -> int:
            # The shell ends when its input is closed, and the namespaces end with it.
            script = f"hostname {name} && ip link set lo up && echo ready && read -r _"
            command = [*unshare, "--net", "--uts", "sh", "-c", script]
            shell = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(shell)
            if not (shell.stdout and shell.stdout.readline()):
                raise CheckError("cannot make a network namespace")
            return shell.pid

        first = hold("host-a", "unshare", *([] if is_privileged else ["--map-root-user"]))
        beside = ["nsenter", f"--target={first}", *as_user, "--net", "unshare"]
        others = [hold(f"host-{letter}", *beside) for letter in "bcdefgh"[: count - 1]]
        yield Hosts([first, *others], as_user)
