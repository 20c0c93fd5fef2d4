"""Compares Braid with default Socket at every message size."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass, fields, replace
from functools import partial
from pathlib import Path
from statistics import median

from .comparison import Contender, braid_and_baseline, interleave
from .job import CheckError, Runner
from .nccl_tests import LARGEST, SMALLEST, Sweep

# Small messages need many iterations, and large ones cannot afford them.
RANGES = (
    Sweep("", SMALLEST, 1 << 20, warmups=5, iterations=20, cycles=3),
    Sweep("", 2 << 20, LARGEST, warmups=0, iterations=2),
)

# The limits leave room for noise above the figures of docs/performance.md. There Braid is slower
# than Socket at a fifth of the sizes, by up to 1.7x, and at no size from 4 MiB on.
MAX_SLOWER_SHARE, MAX_RATIO, NEVER_SLOWER_FROM = 0.3, 2.3, 4 << 20


@dataclass(frozen=True)
class Row:
    collective: str
    ranks: int
    bytes: int
    braid_us: float
    socket_us: float
    # Socket's slowest sample serves as the measure of noise.
    slowest_socket_us: float

    @property
    def ratio(self) -> float:
        return self.braid_us / self.socket_us

    @property
    def is_slower(self) -> bool:
        return self.braid_us > self.slowest_socket_us


def check_sizes(runner: Runner, nccl_tests: Path, rounds: int, table: Path) -> Iterator[str]:
    contenders = braid_and_baseline(runner)
    all_rows: list[Row] = []
    with table.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(it.name for it in fields(Row))
        for ranks, collective in itertools.product((2, 4), ("all_reduce", "sendrecv", "alltoall")):
            sweeps = (replace(it, collective=collective, ranks=ranks) for it in RANGES)
            rows = [row for it in sweeps for row in measure(contenders, nccl_tests, rounds, it)]
            writer.writerows(map(astuple, rows))
            all_rows += rows
            yield f"{collective}, {ranks} ranks: {describe(rows)}"
    if problems := list(regressions(all_rows)):
        raise CheckError(f"{'; '.join(problems)}; see {table.name}")


def regressions(rows: Sequence[Row]) -> Iterator[str]:
    slower = [row for row in rows if row.is_slower]
    if len(slower) > MAX_SLOWER_SHARE * len(rows):
        yield f"slower than Socket at {len(slower)} of {len(rows)} sizes"
    for row in slower:
        if row.bytes >= NEVER_SLOWER_FROM or row.ratio > MAX_RATIO:
            yield f"{row.collective} of {row.bytes} B on {row.ranks} ranks takes {row.ratio:.2f}x"


def measure(
    contenders: Sequence[Contender], nccl_tests: Path, rounds: int, sweep: Sweep
) -> Iterator[Row]:
    runs = interleave(
        contenders, rounds, partial(Contender.run, nccl_tests=nccl_tests, sweep=sweep)
    )
    count = sweep.rows() // sweep.cycles
    for index in range(count):
        size = sweep.smallest * sweep.factor**index
        # A share of less than 16 bytes for each rank is rounded down to nothing.
        if sweep.collective == "alltoall" and size < 16 * sweep.ranks:
            continue
        ours, theirs = ([t for run in own for t in run.microseconds[index::count]] for own in runs)
        times = (round(time, 1) for time in (median(ours), median(theirs), max(theirs)))
        yield Row(sweep.collective, sweep.ranks, size, *times)


def describe(rows: Sequence[Row]) -> str:
    ratios = [row.ratio for row in rows]
    noise = median(row.slowest_socket_us / row.socket_us for row in rows) - 1
    slower = ", ".join(f"{row.bytes} B ({row.ratio:.2f}x)" for row in rows if row.is_slower)
    return (
        f"{min(ratios):.2f}x to {max(ratios):.2f}x Socket's time, median {median(ratios):.2f}x;"
        f" noise {noise:.0%}; slower beyond it: {slower or 'no size'}"
    )
