"""Untuned Braid against the best Socket that a sweep finds: bandwidth, and processor time."""

import itertools
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median

from .comparison import Contender, interleave, list_runs
from .job import BRAID, SOCKET, CheckError, Runner
from .nccl_tests import LARGEST, Sweep

# The least bandwidth and the most processor time, as ratios to Socket's. The limits leave room
# below the figures of docs/performance.md, since hosts of one kind differ by a fifth.
LIMITS = {"all_reduce": (1.08, 1.02), "sendrecv": (1.05, 1.25)}
# Threads for each connection, and sockets for each thread.
SHAPES = ((1, 1), (2, 1), (2, 2))
CHANNELS = (2, 4, 8)


def check_tuned(runner: Runner, nccl_tests: Path, rounds: int) -> Iterator[str]:
    missed = []
    for collective, (min_rate, max_cost) in LIMITS.items():
        sweep = Sweep(collective, LARGEST, LARGEST, warmups=1, iterations=3)
        found = [(bandwidth(it, nccl_tests, sweep), it) for it in tuned_sockets(runner)]
        yield f"{collective}, GB/s: " + "; ".join(f"{it.name} {rate:.2f}" for rate, it in found)

        # The best setting is measured again, since the best of many runs is also the luckiest.
        contenders = Contender(BRAID, runner, BRAID), max(found, key=lambda pair: pair[0])[1]
        figures = interleave(
            contenders, rounds, partial(measure, nccl_tests, replace(sweep, iterations=12))
        )
        rates, costs = ([[run[column] for run in own] for own in figures] for column in (0, 1))
        rate_ratio, cost_ratio = (median(ours) / median(theirs) for ours, theirs in (rates, costs))
        yield (
            f"{collective}: {rate_ratio:.2f}x the bandwidth (limit: at least {min_rate}x)"
            f"\n  {list_runs(contenders, rates, 'GB/s')}"
        )
        yield (
            f"{collective}: {cost_ratio:.2f}x the processor time (limit: at most"
            f" {max_cost}x)\n  {list_runs(contenders, costs, 's/GB')}"
        )
        missed += [f"{collective}'s bandwidth"] * (rate_ratio < min_rate)
        missed += [f"{collective}'s processor time"] * (cost_ratio > max_cost)
    if missed:
        raise CheckError(f"beyond the limit for {' and '.join(missed)}")


def tuned_sockets(runner: Runner) -> Iterator[Contender]:
    for (threads, sockets), channels in itertools.product(SHAPES, CHANNELS):
        settings = {
            "NCCL_SOCKET_NTHREADS": str(threads),
            "NCCL_NSOCKS_PERTHREAD": str(sockets),
            "NCCL_MIN_NCHANNELS": str(channels),
            # Send and receive have a count of their own.
            "NCCL_NCHANNELS_PER_NET_PEER": str(channels),
        }
        yield Contender(f"{SOCKET} {threads}x{sockets}x{channels}", runner, SOCKET, settings)


def bandwidth(contender: Contender, nccl_tests: Path, sweep: Sweep) -> float:
    return sweep.largest / contender.run(nccl_tests, sweep).microseconds[0] / 1e3


def measure(nccl_tests: Path, sweep: Sweep, contender: Contender) -> tuple[float, float]:
    """Returns GB/s, and seconds of processor time for each GB."""
    meter = CpuMeter()
    watched = replace(contender, runner=replace(contender.runner, on_tick=lambda _: meter.sample()))
    return bandwidth(watched, nccl_tests, sweep), meter.seconds_per_gigabyte()


@dataclass
class CpuMeter:
    """Measures the whole machine, since much of the kernel's TCP work is charged to no process."""

    # The time, the processors' busy seconds, and the bytes that loopback has carried.
    samples: list[tuple[float, float, int]] = field(default_factory=list)

    def sample(self) -> None:
        with open("/proc/stat") as stat:
            user, nice, system, _, _, irq, softirq = map(int, stat.readline().split()[1:8])
        busy = (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
        devices = Path("/proc/net/dev").read_text()
        self.samples.append((time.monotonic(), busy, int(devices.split(" lo:")[1].split()[0])))

    def seconds_per_gigabyte(self) -> float:
        """Leaves out start-up and checks: the intervals with under 70% of the highest rate."""
        intervals = [
            (after[1] - before[1], moved := after[2] - before[2], moved / (after[0] - before[0]))
            for before, after in itertools.pairwise(self.samples)
        ]
        highest = max((rate for _, _, rate in intervals), default=0)
        if not highest:
            raise CheckError("loopback carried nothing")
        full = [(busy, moved) for busy, moved, rate in intervals if rate >= 0.7 * highest]
        return sum(busy for busy, _ in full) / sum(moved for _, moved in full) * 1e9
