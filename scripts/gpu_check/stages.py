"""The checks. Each yields lines for the summary and raises CheckError if it fails."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .benchmark import Benchmark, for_each_release
from .cuts import Cuts
from .distance import distance_table
from .gin import Gin
from .job import BRAID, SOCKET, CheckError, Runner
from .library import check_library
from .local import local_table
from .mixed import check_mixed
from .nccl_tests import SMALLEST, Sweep, run_sweep
from .pace import pace_table
from .releases import check_releases
from .rma import Rma
from .sizes import sizes_table
from .standbys import check_standbys
from .sweeps import check_sweeps, collective_sweeps, mode_sweeps
from .throttle import check_throttle
from .training import compare_losses, train
from .tuned import tuned_table
from .verbs import check_verbs


@dataclass(frozen=True)
class Inputs:
    nccl_tests: Path
    bundle: Path
    out: Path
    factor: int
    rounds: int
    jobs: int
    cuts: Cuts
    rma: Rma | None
    gin: Gin | None
    releases: Sequence[Path]


@dataclass(frozen=True)
class Stage:
    check: Callable[[Runner, Inputs], Iterator[str]]
    under_mps: bool


def smoke(runner: Runner, inputs: Inputs) -> Iterator[str]:
    """Exposes a hang here, where the ranks may be killed, rather than under MPS."""
    for collective in ("all_reduce", "sendrecv"):
        sweep = Sweep(collective, SMALLEST, 8 << 20, factor=32)
        timings = run_sweep(runner, inputs.nccl_tests, sweep, BRAID)
        yield f"{collective}, 8 B to 8 MiB: no wrong element ({timings.transports})"


def releases(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_releases(runner, inputs.bundle / "braid", inputs.releases, inputs.jobs)


def standbys(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_standbys(runner, inputs.nccl_tests, inputs.bundle, inputs.jobs)


def verbs(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_verbs(runner, inputs.nccl_tests, inputs.bundle, inputs.jobs)


def mixed(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_mixed(runner, inputs.nccl_tests, inputs.bundle, inputs.jobs)


def memory(runner: Runner, inputs: Inputs) -> Iterator[str]:
    settings = {
        "BRAID_TEST_LIBRARY": str(runner.library),
        "BRAID_TEST_MOCK_DIR": str(inputs.bundle / "mocks"),
        "NCCL_SOCKET_IFNAME": "lo",
    }
    output = runner.run([str(inputs.bundle / "gpu-test"), "--color", "never"], settings)
    yield from re.findall(r"^test (?!result:).*", output, re.MULTILINE)
    result = re.search(r"test result: ok\. (\d+) passed; 0 failed; (\d+) ignored", output)
    if not result or int(result[1]) == 0:
        raise CheckError("no test passed")
    if int(result[2]) != 0:
        raise CheckError(f"{result[2]} skipped, though this machine should be able to run all")


def library(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_library(runner, inputs.bundle)


def ddp(runner: Runner, inputs: Inputs) -> Iterator[str]:
    ours, outcome = train(runner, BRAID, {})
    compare_losses(ours, train(runner, SOCKET, {})[0])
    for rank, losses in enumerate(ours):
        yield (
            f"rank {rank}: {len(losses)} losses, {losses[0]:.6f} to {losses[-1]:.6f},"
            f" equal to those on Socket ({outcome.transports})"
        )


def cuts(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return inputs.cuts.check(runner)


def rma(runner: Runner, inputs: Inputs) -> Iterator[str]:
    assert inputs.rma, "the stage is skipped without its NCCL"
    return inputs.rma.check(runner)


def gin(runner: Runner, inputs: Inputs) -> Iterator[str]:
    assert inputs.gin, "the stage is skipped without its NCCL"
    return inputs.gin.check(runner)


def collectives(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_sweeps(runner, inputs.nccl_tests, collective_sweeps(inputs.factor), inputs.jobs)


def modes(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_sweeps(runner, inputs.nccl_tests, mode_sweeps(), inputs.jobs)


def timed(table: Callable[[Benchmark], Iterator[str]]) -> Stage:
    def check(runner: Runner, inputs: Inputs) -> Iterator[str]:
        places = (inputs.releases, inputs.bundle, inputs.out)
        return for_each_release(table, runner, *places, inputs.rounds)

    return Stage(check, under_mps=True)


def throttle(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_throttle(runner, inputs.nccl_tests)


TIMED = {
    "sizes": timed(sizes_table),
    "tuned": timed(tuned_table),
    "distance": timed(distance_table),
    "local": timed(local_table),
    "pace": timed(pace_table),
}
# In running order: whatever may be killed comes before MPS.
STAGES = {
    "smoke": Stage(smoke, under_mps=False),
    "memory": Stage(memory, under_mps=False),
    "library": Stage(library, under_mps=False),
    "ddp": Stage(ddp, under_mps=False),
    "cuts": Stage(cuts, under_mps=False),
    "rma": Stage(rma, under_mps=False),
    "gin": Stage(gin, under_mps=False),
    "releases": Stage(releases, under_mps=False),
    "verbs": Stage(verbs, under_mps=False),
    "standbys": Stage(standbys, under_mps=False),
    "mixed": Stage(mixed, under_mps=False),
    "collectives": Stage(collectives, under_mps=True),
    "modes": Stage(modes, under_mps=True),
    **TIMED,
    "throttle": Stage(throttle, under_mps=True),
}
