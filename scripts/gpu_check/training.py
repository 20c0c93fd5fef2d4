"""Runs ddp.py on two ranks and compares its losses and its pace."""

import json
import math
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from statistics import median

from .comparison import Contender, braid_and_baseline, interleave, list_runs
from .job import CheckError, Outcome, Runner

CHECKED_STEPS, TIMED_STEPS = 20, 50
LEAST_PACE = 2.0

# Each rank's loss at each step.
Losses = list[list[float]]


def train(runner: Runner, net: str, settings: Mapping[str, str]) -> tuple[Losses, Outcome]:
    records, outcome = run_steps(runner, net, settings, CHECKED_STEPS)
    return [record["losses"] for record in records], outcome


def check_pace(runner: Runner, rounds: int) -> Iterator[str]:
    def steps_per_second(contender: Contender) -> float:
        records, _ = run_steps(contender.runner, contender.net, contender.settings, TIMED_STEPS)
        return 1 / median(records[0]["seconds"])

    contenders = braid_and_baseline(runner)
    paces = interleave(contenders, rounds, steps_per_second)
    ratio = median(paces[0]) / median(paces[1])
    runs = list_runs(contenders, paces, "steps/s")
    yield f"{ratio:.2f}x the steps per second (target: at least {LEAST_PACE}x)\n  {runs}"
    if ratio < LEAST_PACE:
        raise CheckError("missed the target")


def run_steps(
    runner: Runner, net: str, settings: Mapping[str, str], steps: int
) -> tuple[list[dict[str, list[float]]], Outcome]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, str(Path(__file__).with_name("ddp.py")), scratch, str(steps)]
        # cuBLAS is deterministic only with a fixed workspace.
        settings = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", **settings}
        outcome = runner.run_ranks(command, 2, net, settings)
        files = [Path(scratch, f"steps-{rank}.json") for rank in range(2)]
        return [json.loads(file.read_text()) for file in files], outcome


def compare_losses(ours: Losses, on_socket: Losses) -> None:
    for rank, (losses, expected) in enumerate(zip(ours, on_socket, strict=True)):
        if losses != expected:
            raise CheckError(f"rank {rank} has losses {losses}, but on Socket {expected}")
        if not all(map(math.isfinite, losses)) or losses[-1] >= losses[0]:
            raise CheckError(f"rank {rank} learned nothing: {losses}")
