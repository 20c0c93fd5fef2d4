"""What the timed stages share: their programs, Braid's profiles, and the ratios on record."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from .hosts import Hosts
from .job import BRAID, SOCKET, CheckError, Runner
from .nccl import Nccl, dotted
from .profiles import profile_variables
from .timed_jobs import Contender, Job, start_jobs

HERE = Path(__file__).parent
# For each release of NCCL, the lowest ratios of Braid's speed to its peer's that have been seen.
RECORDED: Mapping[str, Mapping[str, float]] = json.loads((HERE / "recorded.json").read_text())
# Ratios vary between hosts of one kind, so only a fall below this share of the record counts.
TOLERANCE = 0.75
MIB = 1 << 20


@dataclass
class Benchmark:
    """One timed stage, under one release of NCCL."""

    runner: Runner
    nccl: Nccl
    bundle: Path
    out: Path
    rounds: int
    scratch: Path
    falls: list[str] = field(default_factory=list)

    def collectives(
        self, hosts: Hosts, contenders: Sequence[Contender]
    ) -> AbstractContextManager[list[Job]]:
        program = self.scratch / "timed_collectives"
        if not program.exists():
            source = HERE / "timed_collectives.cu"
            self.nccl.compile(self.runner, source, str(program), "-arch=native")
        return start_jobs(self.runner, self.nccl, [str(program)], hosts, contenders)

    def training(
        self, hosts: Hosts, contenders: Sequence[Contender]
    ) -> AbstractContextManager[list[Job]]:
        program = [sys.executable, str(HERE / "timed_training.py")]
        return start_jobs(self.runner, self.nccl, program, hosts, contenders)

    def delay_line(self) -> Path:
        program = self.scratch / "delay_line"
        self.runner.run(["cc", "-O2", "-pthread", f"{HERE}/delay_line.c", "-o", str(program)], {})
        return program

    def profile(self, name: str) -> dict[str, str]:
        return profile_variables(self.runner, self.bundle, name)

    def with_profile(self, name: str) -> Contender:
        return Contender(f"Braid, {name} profile", BRAID, self.profile(name))

    def ratio(self, name: str, ratio: float) -> str:
        """Returns a ratio as text, and notes it if it has fallen from its record."""
        print(f"ratio: {json.dumps(name)}: {ratio:.2f}", file=self.runner.log, flush=True)
        records = {release: own[name] for release, own in RECORDED.items() if name in own}
        # A release that is not on record is held to the lowest of the others.
        record = records.get(dotted(self.nccl.version()), min(records.values(), default=None))
        if record is None:
            self.falls.append(f"{name} is not in recorded.json")
        elif ratio < TOLERANCE * record:
            self.falls.append(f"{name} is {ratio:.2f}, and was {record:.2f}")
        return f"{ratio:.2f}"


def tuned_socket(threads: int, sockets: int, settings: Mapping[str, str], note: str) -> Contender:
    """Socket with that many threads for each connection and sockets for each thread."""
    shape = {"NCCL_SOCKET_NTHREADS": str(threads), "NCCL_NSOCKS_PERTHREAD": str(sockets)}
    return Contender(f"{SOCKET} {threads}x{sockets}{note}", SOCKET, {**settings, **shape})


def row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def for_each_release(
    table: Callable[[Benchmark], Iterator[str]],
    runner: Runner,
    releases: Sequence[Path],
    bundle: Path,
    out: Path,
    rounds: int,
) -> Iterator[str]:
    falls = []
    for nccl in map(Nccl, releases):
        yield f"NCCL {dotted(nccl.version())}:"
        with tempfile.TemporaryDirectory() as scratch:
            benchmark = Benchmark(runner, nccl, bundle, out, rounds, Path(scratch))
            yield from table(benchmark)
        falls += benchmark.falls
    if falls:
        raise CheckError("; ".join(falls))
