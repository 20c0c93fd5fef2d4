"""Runs Braid and its baselines in turns, so that a change in the machine's load affects all."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from .job import BRAID, SOCKET, Runner
from .nccl_tests import Sweep, Timings, run_sweep

Figure = TypeVar("Figure")


@dataclass(frozen=True)
class Contender:
    name: str
    runner: Runner
    net: str
    settings: Mapping[str, str] = field(default_factory=dict)

    def run(self, nccl_tests: Path, sweep: Sweep) -> Timings:
        return run_sweep(self.runner, nccl_tests, replace(sweep, settings=self.settings), self.net)


def braid_and_baseline(
    runner: Runner, other_build: Path | None = None
) -> tuple[Contender, Contender]:
    """The baseline is default Socket, unless another build of Braid is given."""
    ours = Contender(BRAID, runner, BRAID)
    if other_build:
        return ours, Contender(other_build.name, replace(runner, library=other_build), BRAID)
    return ours, Contender(SOCKET, runner, SOCKET)


def interleave(
    contenders: Sequence[Contender], rounds: int, measure: Callable[[Contender], Figure]
) -> list[list[Figure]]:
    """Returns each contender's figures."""
    by_round = [[measure(contender) for contender in contenders] for _ in range(rounds)]
    return [list(figures) for figures in zip(*by_round, strict=True)]


def list_runs(
    contenders: Sequence[Contender], figures: Sequence[Sequence[float]], unit: str
) -> str:
    runs = (" ".join(f"{figure:.2f}" for figure in own) for own in figures)
    return "; ".join(f"{it.name} {text} {unit}" for it, text in zip(contenders, runs, strict=True))
