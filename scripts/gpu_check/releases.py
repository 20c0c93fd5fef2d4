"""The life of communicators under one release of NCCL, started as users start a job."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from .job import BRAID, CheckError, Runner
from .nccl import Nccl, dotted
from .parallel import run_in_parallel

FIRST_WITH_SPLIT = (2, 18)
SOURCE = Path(__file__).with_name("life_cycle.cu")
RANKS = 2
RUN_SECONDS = 45


def check_releases(
    runner: Runner, braid: Path, directories: Sequence[Path], jobs: int
) -> Iterator[str]:
    checks = {
        f"NCCL {dotted(nccl.version())}": partial(check_release, braid, nccl)
        for nccl in map(Nccl, directories)
    }
    return run_in_parallel(replace(runner, time_limit=RUN_SECONDS), checks, jobs)


def check_release(braid: Path, nccl: Nccl, runner: Runner) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        program = f"{scratch}/life_cycle"
        nccl.compile(runner, SOURCE, program)
        # The plugin is given by name, since the older releases take no path.
        settings = {**nccl.settings(), "NCCL_NET_PLUGIN": BRAID}
        command = [str(braid), "run", "--", program, f"{scratch}/id"]
        outcome = runner.run_ranks(command, RANKS, BRAID, settings)
    reports = re.findall(r"rank \d+: (\d+) communicators, all right", outcome.stdout)
    if len(reports) != RANKS:
        raise CheckError(f"{len(reports)} of {RANKS} ranks found their data right")
    # The older releases do not name the newest table that they know.
    table = re.search(rf"Loaded net plugin {BRAID} \((v\d+)\)", outcome.logs[0])
    return (
        f"all_reduce and sendrecv right on {reports[0]} communicators, with a split and an abort"
        f" ({outcome.transports}{f', table {table[1]}' if table else ''})"
    )
