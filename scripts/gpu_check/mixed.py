"""A job in which one host has RDMA and the other has not. Its ranks must still plan alike."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from .job import BRAID, CheckError, Runner
from .mock_fabric import Fabric
from .nccl_tests import Sweep, run_sweep
from .parallel import run_in_parallel
from .profiles import profile_variables

RUNS = (("all_reduce", "none"), ("all_reduce", "tcp"), ("broadcast", "wan"), ("sendrecv", "tcp"))
RUN_SECONDS = 30


def check_mixed(runner: Runner, nccl_tests: Path, bundle: Path, jobs: int) -> Iterator[str]:
    checks = {
        f"{collective}, profile {profile}": partial(run, nccl_tests, bundle, collective, profile)
        for collective, profile in RUNS
    }
    return run_in_parallel(replace(runner, time_limit=RUN_SECONDS), checks, jobs)


def run(nccl_tests: Path, bundle: Path, collective: str, profile: str, runner: Runner) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        settings = {
            **Fabric(Path(scratch)).create(bundle, 1, peer_memory=False),
            **profile_variables(runner, bundle, profile),
            "BRAID_TRANSPORTS": "verbs,tcp",
            "ON_FIRST_RANK": "NCCL_IB_DISABLE=1",
        }
        # The sizes lie on both sides of each of the tuner's thresholds.
        sweep = Sweep(collective, 8, 8 << 20, factor=4, settings=settings)
        timings = run_sweep(runner, nccl_tests, sweep, BRAID)
    if ["using [0]mlx5_0" in log for log in timings.logs] != [False, True]:
        raise CheckError("only the second rank should have the adapter")
    tuned = sum("tuning 2 ranks on 2 nodes" in log for log in timings.logs)
    if tuned != (0 if profile == "none" else 2):
        raise CheckError(f"{tuned} ranks were tuned")
    return f"no wrong element ({timings.transports}; {tuned} ranks tuned)"
