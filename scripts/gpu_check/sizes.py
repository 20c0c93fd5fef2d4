"""TCP with nothing set, against default Socket at every message size."""

import csv
import math
from collections.abc import Iterator
from statistics import median

from .benchmark import Benchmark, row
from .hosts import RAILS, make_hosts
from .nccl import dotted
from .nccl_tests import LARGEST, SMALLEST
from .timed_jobs import DEFAULT_BRAID, DEFAULT_SOCKET, connect, take_turns

SIZES = [SMALLEST << shift for shift in range((LARGEST // SMALLEST).bit_length())]
# A size at which Braid takes more than this many times Socket's time is named.
TIE = 1.05
# Two equal jobs differ by up to a tenth at small sizes, so a figure is the median of several jobs.
JOBS = 5


def sizes_table(benchmark: Benchmark) -> Iterator[str]:
    yield row("Test", "Ranks", "Speed ratio at its worst", "At 256 MiB", f"Over {TIE}x the time")
    path = benchmark.out / f"sizes-{dotted(benchmark.nccl.version())}.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("collective", "ranks", "bytes", "braid_us", "socket_us"))
        for ranks in (2, 4):
            for operation, times in measure(benchmark, ranks):
                for size, pair in times.items():
                    writer.writerow((operation, ranks, size, *(f"{it * 1e6:.1f}" for it in pair)))
                ratios = {size: theirs / ours for size, (ours, theirs) in times.items()}
                name = f"{operation}, {ranks} ranks"
                slower = (f"{size} B ({1 / it:.2f})" for size, it in ratios.items() if it < 1 / TIE)
                yield row(
                    operation,
                    ranks,
                    benchmark.ratio(f"{name}, worst size", min(ratios.values())),
                    benchmark.ratio(f"{name}, 256 MiB", ratios[LARGEST]),
                    ", ".join(slower) or "no size",
                )


def measure(benchmark: Benchmark, ranks: int) -> Iterator[tuple[str, dict[int, list[float]]]]:
    """Yields each operation, with Braid's and Socket's seconds at each size."""
    with make_hosts(ranks) as hosts:
        hosts.plug(RAILS[0])
        with benchmark.collectives(hosts, [DEFAULT_BRAID, DEFAULT_SOCKET] * JOBS) as jobs:

            def medians(operation: str, size: int) -> list[float]:
                turns = take_turns(jobs, operation, size, math.ceil(benchmark.rounds / JOBS))
                return [median(it.seconds for it in turns[first::2]) for first in (0, 1)]

            for operation in ("all_reduce", "sendrecv", "alltoall"):
                connect(jobs, operation, LARGEST // 8)
                # Each rank's share of an alltoall needs an element.
                sizes = (it for it in SIZES if operation != "alltoall" or it >= 4 * ranks)
                yield operation, {size: medians(operation, size) for size in sizes}
