"""Jobs that wait side by side and take turns, so that a change in load affects them all."""

import os
import select
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from .hosts import RAILS, Hosts
from .job import (
    BRAID,
    ONE_GPU_SETTINGS,
    SOCKET,
    CheckError,
    Runner,
    StuckError,
    prove_network,
    rank_logs,
    read,
    tail,
)
from .nccl import Nccl

# The ranks give up by themselves before this many seconds.
ANSWER_TIME = 60
# A sample of a short operation lasts about this long, in seconds.
SAMPLE_TIME = 0.005
MAX_ITERATIONS = 100

# The warm-ups and the timed iterations of one turn.
Counts = tuple[int, int]


@dataclass(frozen=True)
class Contender:
    name: str
    net: str
    settings: Mapping[str, str] = field(default_factory=dict)
    # The transport that Braid must choose.
    transport: str = "tcp"


DEFAULT_BRAID, DEFAULT_SOCKET = Contender("Braid", BRAID), Contender(SOCKET, SOCKET)


@dataclass(frozen=True)
class Timing:
    # The seconds of one operation, on the slowest rank.
    seconds: float
    # The whole machine's processor seconds, for each GB that the first host sent or received.
    cpu_cost: float


class Job:
    """One rank on each host, running timed_collectives or timed_training.py."""

    def __init__(self, contender: Contender, hosts: Hosts, directory: Path) -> None:
        self.contender, self.hosts, self.directory = contender, hosts, directory
        self.ranks: list[subprocess.Popen[bytes]] = []

    def start(self, runner: Runner, nccl: Nccl, program: Sequence[str]) -> None:
        net, count = self.contender.net, str(len(self.hosts.holders))
        settings = {
            **ONE_GPU_SETTINGS,
            "NCCL_SOCKET_IFNAME": RAILS[0],
            "NCCL_NET": net,
            "NCCL_NET_PLUGIN": str(runner.library) if net == BRAID else "none",
            # PyTorch would find its own NCCL before any in the search path.
            "LD_PRELOAD": str(nccl.library()),
            **self.contender.settings,
            **runner.mps,
        }
        print(f"\n=== {self.contender.name}: {settings}", file=runner.log, flush=True)
        for rank in range(int(count)):
            log = self.directory / f"rank-{rank}.log"
            own = {**settings, "NCCL_HOSTID": f"h{rank}", "NCCL_DEBUG_FILE": str(log)}
            words = [f"{name}={value}" for name, value in own.items()]
            command = [*self.hosts.enter(rank), "env", *words, *program]
            with (self.directory / f"rank-{rank}.err").open("w") as errors:
                process = subprocess.Popen(
                    [*command, str(self.directory), str(rank), count],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    start_new_session=True,  # Ctrl-C must not reach an MPS client.
                )
            self.ranks.append(process)

    def request(self, operation: str, size: int, warm_ups: int, iterations: int) -> None:
        for rank in self.ranks:
            assert rank.stdin
            # The answer of a rank that has exited says why.
            with suppress(BrokenPipeError):
                rank.stdin.write(f"{operation} {size} {warm_ups} {iterations}\n".encode())

    def answer(self) -> float:
        return max(self._answer_of(rank) for rank in range(len(self.ranks)))

    def time(self, operation: str, size: int, warm_ups: int, iterations: int) -> Timing:
        busy, carried = busy_seconds(), self.hosts.carried(RAILS[0])
        self.request(operation, size, warm_ups, iterations)
        seconds = self.answer()
        gigabytes = max(self.hosts.carried(RAILS[0]) - carried, 1) / 1e9
        return Timing(seconds, (busy_seconds() - busy) / gigabytes)

    def end_input(self) -> None:
        for rank in self.ranks:
            assert rank.stdin
            rank.stdin.close()

    def wait(self, runner: Runner) -> None:
        self.end_input()
        try:
            for rank in self.ranks:
                rank.wait(ANSWER_TIME)
        except subprocess.TimeoutExpired:
            raise StuckError(f"the ranks of {self.contender.name} were left running") from None
        finally:
            first = read(self.directory / "rank-0.log") + read(self.directory / "rank-0.err")
            print(f"\n--- {self.contender.name}, rank 0\n{first}", file=runner.log, flush=True)

    def prove(self) -> None:
        if failed := [index for index, rank in enumerate(self.ranks) if rank.returncode != 0]:
            raise self._failure(failed[0])
        logs = rank_logs(str(self.directory), len(self.ranks))
        prove_network(logs, self.contender.net, self.contender.transport)

    def _answer_of(self, rank: int) -> float:
        output = self.ranks[rank].stdout
        assert output
        while select.select([output], [], [], ANSWER_TIME)[0] and (line := output.readline()):
            if line.startswith(b"took "):
                _, seconds, wrong = line.decode().split()
                if wrong != "0":
                    raise CheckError(
                        f"{self.contender.name}: rank {rank} has {wrong} wrong results"
                    )
                return float(seconds)
        raise self._failure(rank)

    def _failure(self, rank: int) -> CheckError:
        said = (tail(read(self.directory / f"rank-{rank}.{kind}"), 8) for kind in ("err", "log"))
        return CheckError("\n".join([f"rank {rank} of {self.contender.name} failed", *said]))


@contextmanager
def start_jobs(
    runner: Runner, nccl: Nccl, program: Sequence[str], hosts: Hosts, entries: Sequence[Contender]
) -> Iterator[list[Job]]:
    """Yields a job for each contender, and then proves from the logs what carried their data."""
    with ExitStack() as directories:
        paths = (Path(directories.enter_context(tempfile.TemporaryDirectory())) for _ in entries)
        jobs = [Job(entry, hosts, path) for entry, path in zip(entries, paths, strict=True)]
        try:
            for job in jobs:
                job.start(runner, nccl, program)
            yield jobs
        finally:
            for job in jobs:
                job.end_input()
            for job in jobs:
                job.wait(runner)
        for job in jobs:
            job.prove()


def connect(jobs: Sequence[Job], operation: str, size: int) -> None:
    """Has all jobs make their connections at once, which NCCL does at an operation's first use."""
    for job in jobs:
        job.request(operation, size, 0, 1)
    for job in jobs:
        job.answer()


def take_turns(
    jobs: Sequence[Job], operation: str, size: int, rounds: int, counts: Counts | None = None
) -> list[Timing]:
    """Returns each job's medians. Without `counts`, a first turn chooses them."""
    if counts is None:
        counts = (0, 1)
        if max(job.time(operation, size, *counts).seconds for job in jobs) < SAMPLE_TIME:
            slowest = max(job.time(operation, size, 2, 4).seconds for job in jobs)
            # Short operations vary more, and more samples of them cost little.
            rounds, counts = 5 * rounds, (2, min(int(SAMPLE_TIME / slowest) + 1, MAX_ITERATIONS))
    by_round = [[job.time(operation, size, *counts) for job in jobs] for _ in range(rounds)]
    return [
        Timing(median(it.seconds for it in own), median(it.cpu_cost for it in own))
        for own in zip(*by_round, strict=True)
    ]


def take_warm_turns(
    jobs: Sequence[Job], operation: str, size: int, rounds: int, warm_time: float
) -> list[float]:
    """Returns each job's median seconds, when each turn begins with about that long a warm-up."""
    times = [[job.time(operation, size, 1, 1).seconds] for job in jobs]
    for _ in range(rounds):
        for job, own in zip(jobs, times, strict=True):
            warm_ups = max(round(warm_time / min(own)), 1)
            own.append(job.time(operation, size, warm_ups, max(warm_ups // 4, 1)).seconds)
    return [median(own[1:]) for own in times]


def busy_seconds() -> float:
    """Counts the whole machine, since much of the kernel's TCP work is charged to no process."""
    with open("/proc/stat") as stat:
        user, nice, system, _, _, irq, softirq = map(int, stat.readline().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
