"""Runs ddp.py on two ranks and compares its losses."""

import json
import math
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .job import CheckError, Outcome, Runner

STEPS = 20

# Each rank's loss at each step.
Losses = list[list[float]]


def train(runner: Runner, net: str, settings: Mapping[str, str]) -> tuple[Losses, Outcome]:
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, str(Path(__file__).with_name("ddp.py")), scratch, str(STEPS)]
        # cuBLAS is deterministic only with a fixed workspace.
        settings = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", **settings}
        outcome = runner.run_ranks(command, 2, net, settings)
        files = [Path(scratch, f"losses-{rank}.json") for rank in range(2)]
        return [json.loads(file.read_text()) for file in files], outcome


def compare_losses(ours: Losses, on_socket: Losses) -> None:
    for rank, (losses, expected) in enumerate(zip(ours, on_socket, strict=True)):
        if losses != expected:
            raise CheckError(f"rank {rank} has losses {losses}, but on Socket {expected}")
        if not all(map(math.isfinite, losses)) or losses[-1] >= losses[0]:
            raise CheckError(f"rank {rank} learned nothing: {losses}")
