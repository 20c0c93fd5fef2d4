"""Runs a program of nccl-tests and reads its table."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .job import BRAID, OPERATION_TIMEOUT, CheckError, Runner, share_of

SMALLEST, LARGEST = 8, 256 << 20
COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "sendrecv", "alltoall")
# nccl-tests does not check these two in place.
OUT_OF_PLACE_ONLY = ("sendrecv", "alltoall")

PROTOCOLS = {
    "Simple": {"NCCL_PROTO": "Simple"},
    # Without these buffers, send and receive never use LL on the network.
    "LL": {"NCCL_PROTO": "LL", "NCCL_ALLOC_P2P_NET_LL_BUFFERS": "1"},
    "LL128": {"NCCL_PROTO": "LL128"},
}

# size, count, type, redop, root; then time, algbw, busbw, #wrong out of place and in place.
ROW = re.compile(r"^ *(\d+) +\d+ +\w+ +\w+ +-?\d+" + r" +(\S+) +\S+ +\S+ +(\S+)" * 2, re.MULTILINE)


@dataclass(frozen=True)
class Sweep:
    collective: str
    smallest: int
    largest: int
    factor: int = 2
    ranks: int = 2
    warmups: int = 0
    iterations: int = 1
    cycles: int = 1
    # Operations whose result is checked, for each size. The timed ones are not.
    checks: int = 1
    graph: bool = False
    registered: bool = False
    # Whether the buffers are registered as windows.
    symmetric: bool = False
    # Which of the program's own kernels stands in for NCCL's collective, if any.
    device_kernel: int = 0
    settings: Mapping[str, str] = field(default_factory=dict)

    def rows(self) -> int:
        size, count = self.smallest, 0
        while size <= self.largest:
            size, count = size * self.factor, count + 1
        return count * self.cycles


@dataclass(frozen=True)
class Timings:
    # The out-of-place time of each row.
    microseconds: list[float]
    transports: str
    logs: Sequence[str]


def find_program(directory: Path, collective: str) -> Path:
    for suffix in ("_perf_mpi", "_perf"):
        if (path := directory / f"{collective}{suffix}").is_file():
            return path
    raise CheckError(f"{directory} has no {collective}_perf")


def run_sweep(runner: Runner, directory: Path, sweep: Sweep, net: str) -> Timings:
    options = {
        "-b": sweep.smallest,
        "-e": sweep.largest,
        "-f": sweep.factor,
        "-w": sweep.warmups,
        "-n": sweep.iterations,
        "-N": sweep.cycles,
        "-c": sweep.checks,
        "-G": int(sweep.graph),
        "-R": 2 if sweep.symmetric else int(sweep.registered),
        "-T": OPERATION_TIMEOUT,
    }
    if sweep.device_kernel:
        options["-D"] = sweep.device_kernel
    command = [str(find_program(directory, sweep.collective))]
    command += [str(word) for option in options.items() for word in option]
    outcome = runner.run_ranks(command, sweep.ranks, net, sweep.settings)
    # NCCL sends LL, and so all small messages, from host memory.
    is_on_gpu = sweep.largest >= 8 << 20 and sweep.settings.get("NCCL_PROTO") != "LL"
    must_map = net == BRAID and runner.transport == "cuda-ipc" and is_on_gpu
    if must_map and share_of(runner.transport, outcome.logs) < 0.9:
        raise CheckError(f"cuda-ipc should carry the data, but the log shows {outcome.transports}")
    return Timings(read_table(outcome.stdout, sweep), outcome.transports, outcome.logs)


def read_table(text: str, sweep: Sweep) -> list[float]:
    """Returns the times, or fails unless every size was checked and found right."""
    rows = ROW.findall(text)
    if len(rows) != sweep.rows() or int(rows[-1][0]) != sweep.largest:
        raise CheckError(f"expected {sweep.rows()} rows up to {sweep.largest} B, got {len(rows)}")
    right_in_place = ("0", "N/A") if sweep.collective in OUT_OF_PLACE_ONLY else ("0",)
    for size, _, wrong, _, wrong_in_place in rows:
        if wrong != "0" or wrong_in_place not in right_in_place:
            raise CheckError(f"wrong elements at {size} B: {wrong}, in place {wrong_in_place}")
    if not re.search(r"Out of bounds values *: 0 OK", text):
        raise CheckError("nccl-tests did not report 0 values out of bounds")
    return [float(row[1]) for row in rows]
