"""The largest messages over TCP, against default Socket and the best Socket that a sweep finds."""

import itertools
from collections.abc import Iterator, Mapping

from .benchmark import Benchmark, row, tuned_socket
from .hosts import RAILS, Hosts, make_hosts
from .nccl_tests import LARGEST
from .timed_jobs import DEFAULT_BRAID, DEFAULT_SOCKET, Contender, connect, take_turns

# Threads for each connection, and sockets for each thread.
SHAPES = ((1, 1), (2, 1), (2, 2))
CHANNELS = (2, 4, 8)
# The kernel counts processor time in hundredths of a second, so a sample has to be long.
COUNTS = (1, 4)


def tuned_table(benchmark: Benchmark) -> Iterator[str]:
    yield row(
        "256 MiB",
        "Braid's settings",
        "Braid, GB/s",
        "Default Socket",
        "Ratio",
        "Best Socket",
        "Ratio",
        "Braid, CPU s/GB",
        "Best Socket, CPU s/GB",
    )
    with make_hosts() as hosts:
        hosts.plug(RAILS[0])
        yield from compare(benchmark, hosts, DEFAULT_BRAID, "nothing set")
        yield from compare(benchmark, hosts, benchmark.with_profile("tcp"), "tcp profile")


def compare(benchmark: Benchmark, hosts: Hosts, braid: Contender, settings: str) -> Iterator[str]:
    contenders = [braid, DEFAULT_SOCKET, *tuned_sockets(braid.settings)]
    with benchmark.collectives(hosts, contenders) as jobs:
        for operation in ("all_reduce", "sendrecv"):
            connect(jobs, operation, LARGEST // 8)
            # The best setting is measured again, since the best of many runs is the luckiest.
            best = min(jobs[2:], key=lambda job: job.time(operation, LARGEST, 1, 2).seconds)
            finalists, name = [*jobs[:2], best], f"{operation}, {settings}"
            own, plain, tuned = take_turns(finalists, operation, LARGEST, benchmark.rounds, COUNTS)
            yield row(
                operation,
                settings,
                f"{LARGEST / own.seconds / 1e9:.2f}",
                f"{LARGEST / plain.seconds / 1e9:.2f}",
                benchmark.ratio(f"{name}, to default", plain.seconds / own.seconds),
                f"{LARGEST / tuned.seconds / 1e9:.2f} ({best.contender.name})",
                benchmark.ratio(f"{name}, to tuned", tuned.seconds / own.seconds),
                f"{own.cpu_cost:.2f}",
                f"{tuned.cpu_cost:.2f}",
            )


def tuned_sockets(settings: Mapping[str, str]) -> Iterator[Contender]:
    """Each has Braid's settings, except for the channel counts that it tries."""
    for (threads, sockets), channels in itertools.product(SHAPES, CHANNELS):
        # Send and receive have a count of their own.
        counts = dict.fromkeys(("NCCL_MIN_NCHANNELS", "NCCL_NCHANNELS_PER_NET_PEER"), str(channels))
        yield tuned_socket(threads, sockets, {**settings, **counts}, f", {channels} channels")
