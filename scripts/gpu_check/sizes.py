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


def check_sizes(runner: Runner, nccl_tests: Path, rounds: int, table: Path) -> Iterator[str]:
    contenders, slower = braid_and_baseline(runner), 0
    with table.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(it.name for it in fields(Row))
        for ranks, collective in itertools.product((2, 4), ("all_reduce", "sendrecv", "alltoall")):
            sweeps = (replace(it, collective=collective, ranks=ranks) for it in RANGES)
            rows = [row for it in sweeps for row in measure(contenders, nccl_tests, rounds, it)]
            writer.writerows(map(astuple, rows))
            beyond_noise = [row for row in rows if row.braid_us > row.slowest_socket_us]
            slower += len(beyond_noise)
            yield f"{collective}, {ranks} ranks: {describe(rows, beyond_noise)}"
    if slower:
        raise CheckError(f"slower than Socket's slowest sample at {slower} sizes; see {table.name}")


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


def describe(rows: Sequence[Row], beyond_noise: Sequence[Row]) -> str:
    ratios = [row.ratio for row in rows]
    noise = median(row.slowest_socket_us / row.socket_us for row in rows) - 1
    slower = ", ".join(f"{row.bytes} B ({row.ratio:.2f}x)" for row in beyond_noise)
    return (
        f"{min(ratios):.2f}x to {max(ratios):.2f}x Socket's time, median {median(ratios):.2f}x;"
        f" noise {noise:.0%}; slower beyond it: {slower or 'no size'}"
    )
