"""nccl-tests through Braid's verbs code, on the in-memory libibverbs."""

import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from .cuts import prove_buffers
from .job import BRAID, VERBS, CheckError, Runner
from .mock_fabric import Fabric
from .nccl_tests import PROTOCOLS, Sweep, run_sweep
from .parallel import run_in_parallel

LARGEST = 8 << 20
SWEEP = Sweep("", 8, LARGEST, factor=32, checks=2)
# An operation sends 16 MiB, and the first two are not checked. So the cut falls into one that is,
# whether the adapter carries half of the data or all.
CUT_SWEEP, CUT_AFTER = Sweep("", LARGEST, LARGEST, checks=4), (35 << 20) + 4096
# At this many KiB a second for each queue pair, the links spread during the first operations.
SLOW_FLOW, SPREAD_SWEEP = 16 << 10, replace(CUT_SWEEP, checks=20)
RUN_SECONDS = 30

BUFFERS = {
    "host": {"BRAID_GPU_DIRECT": "off"},
    "gpu": {"BRAID_GPU_DIRECT": "auto", "NCCL_NET_GDR_LEVEL": "SYS"},
}


@dataclass(frozen=True)
class Case:
    collective: str
    buffers: str
    protocol: str
    remark: str = ""
    largest: int = LARGEST
    # Whether the adapters use peer memory in place of dma-bufs.
    peer_memory: bool = False
    registered: bool = False
    # From Hopper on, NCCL does not flush unless it is told to.
    flushed: bool = False
    # One of two adapters loses its cable.
    cut: bool = False
    # The adapter is on RoCE, and each of its queue pairs is slow.
    spread: bool = False
    settings: Mapping[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        parts = [self.collective, f"{self.buffers} buffers", self.protocol, self.remark]
        return ", ".join(filter(None, parts))

    def sweep(self, fabric_settings: Mapping[str, str]) -> Sweep:
        settings = {
            **fabric_settings,
            **BUFFERS[self.buffers],
            **PROTOCOLS[self.protocol],
            **self.settings,
            "NCCL_NET_FORCE_FLUSH": str(int(self.flushed)),
            "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV" + ",REG" * self.registered,
        }
        sweep = CUT_SWEEP if self.cut else replace(SWEEP, largest=self.largest)
        if self.spread:
            sweep = SPREAD_SWEEP
        return replace(
            sweep, collective=self.collective, registered=self.registered, settings=settings
        )


ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
CUDA_MALLOC = {"NCCL_CUMEM_ENABLE": "0"}
# Each step of a channel waits for a time slice, and LL's steps are small.
MANY_CHANNELS = {"NCCL_MIN_NCHANNELS": "8"}


# NCCL keeps LL in host memory. Send and receive have no LL128, and in host memory it would need
# whole lines to land at once, which a processor's stores do not promise.
CASES = (
    Case("all_reduce", "host", "Simple"),
    Case("all_reduce", "gpu", "Simple", "flushed", flushed=True),
    Case("all_reduce", "gpu", "LL128", "one queue", settings=ONE_QUEUE),
    Case("sendrecv", "gpu", "Simple", "registered", registered=True),
    Case("alltoall", "gpu", "Simple", "peer memory", peer_memory=True),
    Case("sendrecv", "host", "LL"),
    Case("alltoall", "host", "Simple"),
    Case("all_reduce", "host", "LL", settings=MANY_CHANNELS),
    Case("all_reduce", "host", "Simple", "cut, fused", cut=True),
    Case("all_reduce", "gpu", "Simple", "registered", registered=True),
    Case("all_reduce", "gpu", "Simple", "spread, flushed", spread=True, flushed=True),
    Case("all_reduce", "gpu", "LL128", "spread", spread=True),
    # A kernel copies such memory, and waits for a time slice at each copy.
    Case("all_reduce", "gpu", "Simple", "cudaMalloc", largest=256 << 10, settings=CUDA_MALLOC),
)


def check_verbs(runner: Runner, nccl_tests: Path, bundle: Path, jobs: int) -> Iterator[str]:
    checks = {case.name: partial(run_case, nccl_tests, bundle, case) for case in CASES}
    return run_in_parallel(replace(runner, transport=VERBS, time_limit=RUN_SECONDS), checks, jobs)


def run_case(nccl_tests: Path, bundle: Path, case: Case, runner: Runner) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        fabric = Fabric(Path(scratch), is_roce=case.spread)
        settings = fabric.create(bundle, 2 if case.cut else 1, case.peer_memory)
        if case.cut:
            fabric.cut_first_adapter_after(CUT_AFTER)
        if case.spread:
            fabric.limit_first_adapters_flows(SLOW_FLOW)
        try:
            timings = run_sweep(runner, nccl_tests, case.sweep(settings), BRAID)
            if fabric.violations():
                raise CheckError("no wrong element, but the mock objects")
            prove_buffers(timings.logs, case.buffers)
            proofs = [timings.transports, *prove_case(case, fabric, timings.logs)]
        except CheckError as error:
            print("--- the mock's last calls", *fabric.record()[-60:], sep="\n", file=runner.log)
            objections = [f"mock verbs: process {line}" for line in fabric.violations()[:5]]
            raise CheckError("\n".join([*objections, str(error), traffic(fabric)])) from None
        return f"no wrong element ({'; '.join(proofs)})"


def prove_case(case: Case, fabric: Fabric, logs: Sequence[str]) -> Iterator[str]:
    """NCCL quietly does without what it cannot have, so each part of a case needs its evidence."""
    memory = "gpu" if case.buffers == "gpu" else "pinned"
    if fabric.written(memory) < case.largest:
        raise CheckError(f"the adapter should have written the data to {memory} memory")
    yield traffic(fabric)
    if case.buffers == "gpu":
        ways = {call["memory"] for call in fabric.calls("reg_mr")} - {"host"}
        if len(ways) != 1 or ("peer" in ways) != case.peer_memory:
            raise CheckError(f"GPU memory was registered as {' and '.join(sorted(ways))}")
        yield f"/GDRDMA, registered as {ways.pop()}"
    if case.registered and not all(" - NET register userbuff" in log for log in logs):
        raise CheckError("NCCL did not register the program's buffers with the plugin")
    if case.flushed:
        # A flush reads one byte, and no message is that short.
        flushes = sum(copy["length"] == "1" for copy in fabric.calls("relay"))
        if not flushes:
            raise CheckError("no flush read the GPU's memory")
        yield f"{flushes} flushes"
    if case.spread:
        kept = re.findall(r"in 8 flows\) with \S+ has paid", "".join(logs))
        if not kept:
            raise CheckError("no link stayed spread")
        yield f"{len(kept)} links spread"
    failovers = "".join(logs).count("failover with ")
    if case.cut and not (fabric.calls("cut") and failovers):
        raise CheckError(f"{len(fabric.calls('cut'))} cuts caused {failovers} failovers")
    if failovers:
        yield f"{failovers} failovers"


def traffic(fabric: Fabric) -> str:
    gpu, pinned = (fabric.written(memory) / (1 << 20) for memory in ("gpu", "pinned"))
    return f"{gpu:.1f} MiB written to the GPU and {pinned:.1f} to pinned memory"
