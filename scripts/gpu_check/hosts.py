"""Two network namespaces that pose as hosts, joined by two rails and by a cable for MPI."""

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
        return [*self._enter(0), *MPIRUN_ANYWHERE, *options.split(), agent]

    def plug(self, cable: str) -> None:
        peer = f"peer name {cable} netns {self.holders[1]}"
        self._run(0, f"ip link add {cable} type veth {peer}")
        for host in (0, 1):
            self._run(host, f"ip address add {SUBNETS[cable]}.{host + 1}/24 dev {cable}")
            self._run(host, f"ip link set {cable} up")
        # The kernel may report the carrier a second late, and NCCL ignores the interface till then.
        deadline = time.monotonic() + 5
        while not all("state UP" in self._run(host, f"ip link show {cable}") for host in (0, 1)):
            if time.monotonic() > deadline:
                raise CheckError(f"{cable} has no carrier")
            time.sleep(TICK)
        for host in (0, 1):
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

    def _enter(self, host: int) -> list[str]:
        return ["nsenter", f"--target={self.holders[host]}", *self.as_user, "--net", "--uts"]

    def _run(self, host: int, line: str) -> str:
        command = [*self._enter(host), *shlex.split(line)]
        outcome = subprocess.run(command, capture_output=True, text=True, check=False)
        if outcome.returncode != 0:
            raise CheckError(f"{line}: {outcome.stderr.strip()}")
        return outcome.stdout


@contextmanager
def two_hosts() -> Iterator[Hosts]:
    """Yields hosts that have no rails yet."""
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
        second = hold("host-b", "nsenter", f"--target={first}", *as_user, "--net", "unshare")
        hosts = Hosts([first, second], as_user)
        hosts.plug("mpi")
        yield hosts
