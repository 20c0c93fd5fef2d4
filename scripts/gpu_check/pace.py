"""PyTorch's steps per second over TCP, against default Socket."""

from collections.abc import Iterator

from .benchmark import Benchmark, row
from .hosts import RAILS, make_hosts
from .timed_jobs import DEFAULT_BRAID, DEFAULT_SOCKET, connect, take_turns

# The experts' sizes repeat after this many steps.
STEPS = 15


def pace_table(benchmark: Benchmark) -> Iterator[str]:
    yield row("Steps a second", "Socket", "Braid", "Ratio", "Braid, tcp profile", "Ratio")
    contenders = [DEFAULT_SOCKET, DEFAULT_BRAID, benchmark.with_profile("tcp")]
    with make_hosts() as hosts:
        hosts.plug(RAILS[0])
        with benchmark.training(hosts, contenders) as jobs:
            for operation in ("ddp", "fsdp", "experts"):
                connect(jobs, operation, 0)
                turns = take_turns(jobs, operation, 0, benchmark.rounds, (3, STEPS))
                plain, ours, profiled = (1 / it.seconds for it in turns)
                yield row(
                    operation,
                    f"{plain:.1f}",
                    f"{ours:.1f}",
                    benchmark.ratio(f"{operation}, nothing set", ours / plain),
                    f"{profiled:.1f}",
                    benchmark.ratio(f"{operation}, tcp profile", profiled / plain),
                )
