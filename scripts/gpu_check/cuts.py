"""Jobs that must stay right while their connections are cut again and again."""

import re
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from .cutter import Cutter
from .job import BRAID, SOCKET, CheckError, Runner
from .nccl_tests import PROTOCOLS, Sweep, run_sweep
from .training import Losses, compare_losses, train

DDP = "ddp"
# The time limits of one run, and the time after which no further run starts, in seconds.
SWEEP_LIMIT, DDP_LIMIT, LAST_START = 20, 40, 90
FEWEST_MIGRATIONS = 3

MIGRATION = re.compile(
    r"(?:reconnection|failover) with .*: left tcp .*; now over tcp .*; paused (\d+(?:\.\d+)?) ms"
)
CHANNEL = re.compile(r"Channel \d+.* \[(send|receive)\] via NET/(\S+)")

# Below the ports that the kernel hands out, so that none of NCCL's or MPI's own falls among them.
FIRST_PORT, PORTS_PER_RUN = 21000, 32


@dataclass(frozen=True)
class Run:
    program: str
    buffers: str
    # If this is empty, NCCL chooses the protocol.
    protocol: str = ""
    one_queue: bool = False
    graph: bool = False

    @property
    def name(self) -> str:
        extras = ["onequeue"] * self.one_queue + ["graph"] * self.graph
        return "-".join(filter(None, [self.program, self.buffers, self.protocol.lower(), *extras]))

    def settings(self) -> dict[str, str]:
        settings = {"BRAID_GPU_DIRECT": "off", **PROTOCOLS.get(self.protocol, {})}
        if self.buffers == "gpu":
            settings |= {"BRAID_GPU_DIRECT": "on", "NCCL_NET_GDR_LEVEL": "SYS"}
        if self.one_queue:
            settings["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
        return settings


# Each kind of buffer meets each program, each protocol, one queue and graphs. Send and receive have
# no LL128. Under capture NCCL also registers the program's buffers.
RUNS = (
    Run(DDP, "gpu", one_queue=True),
    Run(DDP, "host"),
    Run("all_reduce", "gpu", "Simple"),
    Run("all_reduce", "gpu", "LL", graph=True),
    Run("all_reduce", "gpu", "LL128", one_queue=True),
    Run("all_reduce", "gpu", "Simple", one_queue=True, graph=True),
    Run("sendrecv", "gpu", "Simple", graph=True),
    Run("sendrecv", "gpu", "LL", one_queue=True),
    Run("all_reduce", "host", "LL", one_queue=True),
    Run("all_reduce", "host", "LL128", graph=True),
    Run("sendrecv", "host", "Simple"),
)


@dataclass(frozen=True)
class Cuts:
    runs: Sequence[Run]
    jobs: int
    cycles: int
    nccl_tests: Path
    out: Path

    def check(self, runner: Runner) -> Iterator[str]:
        """Yields a line for each run, and fails only after the last."""
        last_start = time.monotonic() + LAST_START
        failed, pauses = [], []
        with ThreadPoolExecutor(self.jobs) as pool:
            # The baseline is queued first, so the runs that wait for it cannot starve it.
            wanted = any(run.program == DDP for run in self.runs)
            baseline = pool.submit(self._train_on_socket, runner) if wanted else None
            results = [pool.submit(self._run, runner, r, baseline, last_start) for r in self.runs]
            for run, result in zip(self.runs, results, strict=True):
                try:
                    line, found = result.result()
                    pauses += found
                except (CheckError, OSError, subprocess.SubprocessError) as error:
                    line = f"FAILED (see cuts-{run.name}.log): {error}"
                    failed.append(run.name)
                yield f"{run.name}: {line}"
        if pauses:
            yield f"in all: {describe(pauses)}"
        if failed:
            raise CheckError(f"{len(failed)} of {len(self.runs)} runs: {','.join(failed)}")

    def _run(
        self, runner: Runner, run: Run, baseline: Future[Losses] | None, last_start: float
    ) -> tuple[str, list[float]]:
        started = time.monotonic()
        if started > last_start:
            raise CheckError(f"not run, since the stage had taken {LAST_START} s")
        ports = ports_of(run)
        cutter = Cutter(ports, seed=run.name)
        with self._with_own_log(runner, run.name) as logged:
            settings = {**run.settings(), "BRAID_PORTS": f"{ports[0]}-{ports[-1]}"}
            if baseline and run.program == DDP:
                runner = replace(logged, time_limit=DDP_LIMIT, on_tick=cutter.cut)
                losses, outcome = train(runner, BRAID, settings)
                compare_losses(losses, baseline.result())
                verdict, logs = "losses equal to those on Socket", outcome.logs
            else:
                runner = replace(logged, time_limit=SWEEP_LIMIT, on_tick=cutter.cut)
                sweep = Sweep(run.program, 32, 1 << 20, factor=32, cycles=self.cycles)
                # Checks in a row share their data, so many of them would hide stale bytes.
                sweep = replace(sweep, checks=2, graph=run.graph, settings=settings)
                verdict = "no wrong element"
                logs = run_sweep(runner, self.nccl_tests, sweep, BRAID).logs
        prove_buffers(logs, run.buffers)
        pauses = [float(pause) for pause in MIGRATION.findall("\n".join(logs))]
        cuts = f"{cutter.cuts} cuts by {cutter.method}"
        if len(pauses) < FEWEST_MIGRATIONS:
            raise CheckError(f"{verdict}, but {cuts} caused only {len(pauses)} migrations")
        return f"{verdict}; {cuts}; {describe(pauses)} [{time.monotonic() - started:.0f} s]", pauses

    def _train_on_socket(self, runner: Runner) -> Losses:
        with self._with_own_log(runner, "ddp-socket") as logged:
            try:
                return train(replace(logged, time_limit=DDP_LIMIT), SOCKET, {})[0]
            except CheckError as error:
                raise CheckError(f"on Socket (see cuts-ddp-socket.log): {error}") from None

    @contextmanager
    def _with_own_log(self, runner: Runner, name: str) -> Iterator[Runner]:
        with (self.out / f"cuts-{name}.log").open("w") as log:
            yield replace(runner, log=log)


def choose_runs(words: str) -> list[Run]:
    """Returns the runs whose name contains one of the comma-separated words."""
    for word in words.split(","):
        if not any(word in run.name for run in RUNS):
            raise CheckError(f"no run's name contains {word}: {', '.join(r.name for r in RUNS)}")
    return [run for run in RUNS if any(word in run.name for word in words.split(","))]


def ports_of(run: Run) -> range:
    first = FIRST_PORT + RUNS.index(run) * PORTS_PER_RUN
    return range(first, first + PORTS_PER_RUN)


def prove_buffers(logs: Sequence[str], buffers: str) -> None:
    for rank, text in enumerate(logs):
        direct = {way for way, route in CHANNEL.findall(text) if "/GDRDMA" in route}
        if direct != ({"send", "receive"} if buffers == "gpu" else set()):
            found = " and ".join(sorted(direct)) or "nothing"
            raise CheckError(f"rank {rank} should use {buffers} buffers; /GDRDMA shows on {found}")


def describe(pauses: Sequence[float]) -> str:
    median, largest = statistics.median(pauses), max(pauses)
    return f"{len(pauses)} migrations, pause median {median:g} ms, largest {largest:g} ms"
