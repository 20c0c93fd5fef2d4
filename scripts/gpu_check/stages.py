"""The checks. Each yields lines for the summary and raises CheckError if it fails."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .cuts import Cuts
from .gin import Gin
from .job import BRAID, SOCKET, CheckError, Runner
from .library import check_library
from .nccl_tests import SMALLEST, Sweep, run_sweep
from .releases import check_releases
from .rma import Rma
from .sizes import check_sizes
from .speed import check_speed
from .standbys import check_standbys
from .sweeps import check_sweeps, collective_sweeps, mode_sweeps
from .throttle import check_throttle
from .training import check_pace, compare_losses, train
from .tuned import check_tuned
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
    against: Path | None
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


def speed(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_speed(runner, inputs.nccl_tests, inputs.rounds, inputs.against)


def tuned(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_tuned(runner, inputs.nccl_tests, inputs.rounds)


def sizes(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_sizes(runner, inputs.nccl_tests, inputs.rounds, inputs.out / "sizes.csv")


def pace(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_pace(runner, inputs.rounds)


def throttle(runner: Runner, inputs: Inputs) -> Iterator[str]:
    return check_throttle(runner, inputs.nccl_tests)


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
    "collectives": Stage(collectives, under_mps=True),
    "modes": Stage(modes, under_mps=True),
    "speed": Stage(speed, under_mps=True),
    "tuned": Stage(tuned, under_mps=True),
    "sizes": Stage(sizes, under_mps=True),
    "pace": Stage(pace, under_mps=True),
    "throttle": Stage(throttle, under_mps=True),
}
