"""The smallest and the largest message, against default Socket or another build of Braid."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median

from .comparison import Contender, braid_and_baseline, interleave, list_runs
from .job import CheckError, Runner
from .nccl_tests import LARGEST, SMALLEST, Sweep

# The least bandwidth and the most time, against Socket's; and against another build of Braid's.
TARGETS = {
    ("tcp", "all_reduce"): (4.0, 1.2),
    ("tcp", "sendrecv"): (4.0, None),
    ("shm", "all_reduce"): (5.0, 0.6),
    ("cuda-ipc", "all_reduce"): (40.0, None),
    ("cuda-ipc", "sendrecv"): (15.0, None),
}
PARITY = (0.97, 1.03)


def check_speed(
    runner: Runner, nccl_tests: Path, rounds: int, other_build: Path | None
) -> Iterator[str]:
    missed = []
    contenders = braid_and_baseline(runner, other_build)
    baseline = contenders[1].name
    for collective in ("all_reduce", "sendrecv"):
        targets = TARGETS.get((runner.transport, collective), (None, None))
        least_bandwidth, most_time = PARITY if other_build else targets

        if most_time:
            small = Sweep(collective, SMALLEST, SMALLEST, warmups=100, iterations=200, cycles=7)
            ours, theirs, runs = compare(contenders, nccl_tests, rounds, small)
            yield (
                f"{collective} 8 B: {ours:.1f} us, {baseline} {theirs:.1f} us:"
                f" {ours / theirs:.2f}x the time (target: at most {most_time}x)\n  {runs}"
            )
            if ours / theirs > most_time:
                missed.append(f"{collective}'s latency")

        if least_bandwidth:
            large = Sweep(collective, LARGEST, LARGEST, warmups=1, iterations=4)
            ours, theirs, runs = compare(contenders, nccl_tests, rounds, large)
            yield (
                f"{collective} 256 MiB: {LARGEST / ours / 1e3:.2f} GB/s,"
                f" {baseline} {LARGEST / theirs / 1e3:.2f} GB/s:"
                f" {theirs / ours:.2f}x the bandwidth"
                f" (target: at least {least_bandwidth}x)\n  {runs}"
            )
            if theirs / ours < least_bandwidth:
                missed.append(f"{collective}'s bandwidth")
    if missed:
        raise CheckError(f"missed the target for {' and '.join(missed)}")


def compare(
    contenders: Sequence[Contender], nccl_tests: Path, rounds: int, sweep: Sweep
) -> tuple[float, float, str]:
    """Returns the median microseconds of Braid and of the baseline, and each run's as text."""
    times = interleave(
        contenders, rounds, lambda it: median(it.run(nccl_tests, sweep).microseconds)
    )
    ours, theirs = map(median, times)
    return ours, theirs, list_runs(contenders, times, "us")
