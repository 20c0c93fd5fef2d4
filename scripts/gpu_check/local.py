"""Two containers on one machine: shared memory and CUDA IPC, against Socket over veth."""

import itertools
from collections.abc import Iterator

from .benchmark import MIB, Benchmark, row
from .hosts import RAILS, make_hosts
from .job import BRAID
from .sizes import SIZES
from .timed_jobs import DEFAULT_SOCKET, Contender, connect, take_turns

SMALL, LARGE = 2 * MIB, 128 * MIB


def local_table(benchmark: Benchmark) -> Iterator[str]:
    shared = {"BRAID_LOCAL_DIR": str(benchmark.scratch)}
    contenders = [
        Contender("shm", BRAID, shared, "shm"),
        Contender("shm profile", BRAID, {**shared, **benchmark.profile("shm")}, "shm"),
        Contender("cuda-ipc", BRAID, {**shared, **benchmark.profile("cuda-ipc")}, "cuda-ipc"),
        DEFAULT_SOCKET,
    ]
    with make_hosts() as hosts:
        hosts.plug(RAILS[0])
        with benchmark.collectives(hosts, contenders) as jobs:

            def seconds(operation: str, size: int) -> list[float]:
                return [it.seconds for it in take_turns(jobs, operation, size, benchmark.rounds)]

            for operation in ("all_reduce", "sendrecv"):
                connect(jobs, operation, LARGE)
            times = {size: seconds("all_reduce", size) for size in SIZES if size <= LARGE}
            sendrecv = seconds("sendrecv", LARGE)
    yield row("all_reduce, us", *(it.name for it in contenders))
    for size, own in times.items():
        yield row(size, *(f"{it * 1e6:.1f}" for it in own))
    yield row(
        "Braid",
        "Speed ratio up to 2 MiB, at its worst",
        "Greatest fall in time as the size doubles",
        "all_reduce, 128 MiB, GB/s",
        "Ratio",
        "sendrecv, 128 MiB, GB/s",
        "Ratio",
    )
    for index, contender in enumerate(contenders[:-1]):
        worst = min(own[-1] / own[index] for size, own in times.items() if size <= SMALL)
        steps = itertools.pairwise(own[index] for own in times.values())
        fall = max(1 - after / before for before, after in steps)
        cells = [benchmark.ratio(f"{contender.name}, worst size", worst), f"{max(fall, 0):.0%}"]
        for operation, own in (("all_reduce", times[LARGE]), ("sendrecv", sendrecv)):
            ratio = benchmark.ratio(f"{contender.name}, {operation}", own[-1] / own[index])
            cells += [f"{LARGE / own[index] / 1e9:.1f}", ratio]
        yield row(contender.name, *cells)
