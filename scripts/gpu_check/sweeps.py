"""Sweeps that must find no wrong element: the collectives, and the ways to allocate and launch."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from .job import BRAID, Runner
from .nccl_tests import COLLECTIVES, LARGEST, PROTOCOLS, SMALLEST, Sweep, run_sweep
from .parallel import run_in_parallel

PLAIN = Sweep("", SMALLEST, 8 << 20, factor=32, iterations=2, checks=2)
MODES = {
    "registered buffers": replace(PLAIN, registered=True),
    "graph capture": replace(PLAIN, graph=True),
    "cudaMalloc": replace(PLAIN, registered=True, settings={"NCCL_CUMEM_ENABLE": "0"}),
    "one queue": replace(PLAIN, settings={"CUDA_DEVICE_MAX_CONNECTIONS": "1"}),
}


def collective_sweeps(factor: int) -> dict[str, Sweep]:
    return {
        f"{collective}, {ranks} ranks, {protocol}, 8 B to 256 MiB": Sweep(
            collective, SMALLEST, LARGEST, factor, ranks, settings=PROTOCOLS[protocol]
        )
        for ranks, protocol, collective in itertools.product((2, 4), ("Simple", "LL"), COLLECTIVES)
    }


def mode_sweeps() -> dict[str, Sweep]:
    cases = itertools.product(MODES.items(), PROTOCOLS, ("all_reduce", "sendrecv"))
    return {
        f"{collective}, {mode}, {protocol}": replace(
            sweep, collective=collective, settings={**sweep.settings, **PROTOCOLS[protocol]}
        )
        for (mode, sweep), protocol, collective in cases
    }


def check_sweeps(
    runner: Runner, programs: Path, sweeps: Mapping[str, Sweep], jobs: int
) -> Iterator[str]:
    def check(sweep: Sweep, runner: Runner) -> str:
        return f"no wrong element ({run_sweep(runner, programs, sweep, BRAID).transports})"

    checks = {name: partial(check, sweep) for name, sweep in sweeps.items()}
    return run_in_parallel(runner, checks, jobs)
