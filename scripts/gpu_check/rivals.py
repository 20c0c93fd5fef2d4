"""Braid and its peers take turns, so that a machine's changing moods reach all alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from .job import BRAID, SOCKET, Runner
from .nccl_tests import Sweep, Timings, run_sweep

Figure = TypeVar("Figure")


@dataclass(frozen=True)
class Rival:
    name: str
    runner: Runner
    net: str
    settings: Mapping[str, str] = field(default_factory=dict)

    def run(self, nccl_tests: Path, sweep: Sweep) -> Timings:
        return run_sweep(self.runner, nccl_tests, replace(sweep, settings=self.settings), self.net)


def braid_and_peer(runner: Runner, other_build: Path | None = None) -> tuple[Rival, Rival]:
    """The peer is default Socket, unless another build of Braid is given."""
    ours = Rival(BRAID, runner, BRAID)
    if other_build:
        return ours, Rival(other_build.name, replace(runner, library=other_build), BRAID)
    return ours, Rival(SOCKET, runner, SOCKET)


def in_turns(
    rivals: Sequence[Rival], rounds: int, measure: Callable[[Rival], Figure]
) -> list[list[Figure]]:
    """Returns each rival's figures."""
    by_round = [[measure(rival) for rival in rivals] for _ in range(rounds)]
    return [list(figures) for figures in zip(*by_round, strict=True)]


def list_runs(rivals: Sequence[Rival], figures: Sequence[Sequence[float]], unit: str) -> str:
    runs = (" ".join(f"{figure:.2f}" for figure in own) for own in figures)
    return "; ".join(f"{it.name} {text} {unit}" for it, text in zip(rivals, runs, strict=True))
