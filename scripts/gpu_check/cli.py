"""Runs real NCCL through Braid on one GPU, with each rank posing as a host.

stages, in running order:
  smoke        two short runs without MPS; if they fail, nothing runs under MPS
  memory       GPU pointers, dma-bufs, and GPU memory over TCP; a skipped test is a failure
  library      the one-sided library with GPU memory, from kernels and on a stream
  ddp          PyTorch training, whose losses must equal those on NCCL's Socket transport
  cuts         nccl-tests and that training, while their connections are reset from outside
  rma          NCCL's one-sided calls and windows; needs nvcc, and is skipped without --rma-nccl
  gin          a kernel's puts, also on the in-memory libibverbs; is skipped without --gin-nccl
  releases     each --release of NCCL under `braid run`: communicators made, split and aborted
  verbs        nccl-tests through the verbs code, on the in-memory libibverbs; host and GPU buffers
  standbys     the same under each protocol, with a failover to a far standby and hung firmware
  mixed        nccl-tests under the profiles, where only one of two ranks has an adapter
  collectives  six collectives, 8 B to 256 MiB, 2 and 4 ranks, Simple and LL (under MPS)
  modes        registered buffers, graphs, cudaMalloc, one queue; each protocol (under MPS)
  sizes        every size against default Socket, on 2 and 4 ranks; writes sizes-RELEASE.csv
  tuned        256 MiB and processor time against the best Socket of a sweep
  distance     round trips of 2 and 20 ms, with nothing set and with the wan profile
  local        shared memory and CUDA IPC between two containers
  pace         the steps per second of PyTorch's DDP, FSDP and an expert all-to-all
  throttle     all_reduce between two network namespaces, with a rail throttled (under MPS)

The stages from sizes to pace each make a table, under MPS and under each --release of NCCL. They
fail on a wrong result, or on a fall from the ratios in recorded.json.

Needs Open MPI, nvidia-cuda-mps-control, nvcc and PyTorch, but no Rust. The stages from sizes on are
skipped unless ip and tc are in PATH.
"""

import argparse
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from .cuts import Cuts, choose_runs
from .gin import Gin
from .hosts import PROGRAMS
from .job import TRANSPORTS, CheckError, Runner, StuckError
from .library import COMPILER, SOURCE
from .mps import CONTROL, private_mps
from .nccl import Nccl
from .nccl_tests import COLLECTIVES, find_program
from .releases import FIRST_WITH_SPLIT
from .rma import Rma
from .stages import STAGES, TIMED, Inputs


def main() -> int:
    options = parse_arguments()
    options.out.mkdir(parents=True, exist_ok=True)
    with (options.out / "summary.txt").open("w") as summary:

        def say(line: str) -> None:
            print(line, flush=True)
            print(line, file=summary, flush=True)

        say(describe_machine())
        passed = run_stages(options, say)
        rest = [name for name in options.stages if name not in passed]
        for name, option in options.skipped.items():
            say(f"SKIPPED: {name}, which needs {option}")
        say(f"NOT PASSED: {', '.join(rest)}" if rest else f"passed: {', '.join(passed)}")
    return 1 if rest else 0


def run_stages(options: argparse.Namespace, say: Callable[[str], None]) -> list[str]:
    cuts = Cuts(options.cuts, options.jobs, options.cycles, options.nccl_tests, options.out)
    inputs = Inputs(
        options.nccl_tests,
        options.bundle,
        options.out,
        options.factor,
        options.rounds,
        options.jobs,
        cuts,
        options.rma,
        options.gin,
        options.release,
    )
    passed: list[str] = []
    for name in options.stages:
        stage = STAGES[name]
        if stage.under_mps and "smoke" in options.stages and "smoke" not in passed:
            say(f"{name}: not run, because smoke failed")
            continue
        say(f"{name}:")
        started = time.monotonic()
        try:
            with (options.out / f"{name}.log").open("w") as log, ExitStack() as stack:
                mps = stack.enter_context(private_mps(log)) if stage.under_mps else {}
                runner = Runner(options.library, log, mps, options.transport)
                for line in stage.check(runner, inputs):
                    say(f"  {line}")
        except (CheckError, OSError, subprocess.SubprocessError) as error:
            say(f"  FAILED after {time.monotonic() - started:.0f} s (see {name}.log): {error}")
            if isinstance(error, StuckError):
                break
        else:
            say(f"  ok in {time.monotonic() - started:.0f} s")
            passed.append(name)
    return passed


def describe_machine() -> str:
    gpu = "unknown GPU"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        gpu = subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()
    # Inherited settings reach both networks, so a figure means little without them.
    inherited = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(("NCCL_", "BRAID_"))]
    cores = len(os.sched_getaffinity(0))
    return f"{gpu}; {cores} cores; inherited settings: {' '.join(sorted(inherited)) or 'none'}"


def parse_arguments() -> argparse.Namespace:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(
        prog="gpu-check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--nccl-tests", type=path, required=True, metavar="DIR", help="nccl-tests, built with MPI")
    add("--bundle", type=path, required=True, metavar="DIR", help="made by scripts/gpu-bundle")
    add("--library", type=path, metavar="LIB", help="the plugin (default: the bundle's)")
    add("--out", type=path, required=True, metavar="DIR", help="for a summary and a log per stage")
    add("--stages", metavar="A,B", help="default: all that apply to the transport")
    add("--transport", choices=TRANSPORTS, default="tcp", help="to check (default: tcp)")
    add("--rma-nccl", type=path, metavar="DIR", help="NCCL 2.30.7 or later: include/ and lib/")
    add("--rma-tests", type=path, metavar="DIR", help="built on that NCCL (default: --nccl-tests)")
    add("--gin-nccl", type=path, metavar="DIR", help="NCCL 2.28.7 to 2.29.3, likewise")
    add(
        "--release", type=path, action="append", default=[], metavar="DIR", help="an NCCL, likewise"
    )
    add("--factor", type=int, choices=(2, 32), default=2, help="between sizes (default: 2)")
    add("--rounds", type=int, default=3, metavar="N", help="turns per speed figure (default: 3)")
    add("--cuts", default="", metavar="A,B", help="only the cut runs with A or B in their name")
    add("--jobs", type=int, default=2, metavar="N", help="untimed runs at once (default: 2)")
    add("--cycles", type=int, default=4, metavar="N", help="sweeps per cut run (default: 4)")
    options = parser.parse_args()

    options.library = options.library or options.bundle / "libbraid.so"
    about_tcp = {"cuts", "mixed", "throttle", *TIMED}
    applicable = set(STAGES) - (set() if options.transport == "tcp" else about_tcp)
    wanted = set(options.stages.split(",")) if options.stages else applicable
    if unknown := wanted - set(STAGES):
        parser.error(f"no stage {', '.join(sorted(unknown))}: choose from {', '.join(STAGES)}")
    if wanted - applicable:
        parser.error(f"{', '.join(sorted(wanted - applicable))} cannot take another --transport")
    rma_tests = options.rma_tests or options.nccl_tests
    options.rma = Rma(Nccl(options.rma_nccl), rma_tests) if options.rma_nccl else None
    options.gin = Gin(Nccl(options.gin_nccl), options.bundle) if options.gin_nccl else None
    has_tools, tools = all(map(shutil.which, PROGRAMS)), f"{', '.join(PROGRAMS)} in PATH"
    needs = {
        "rma": (options.rma, "--rma-nccl"),
        "gin": (options.gin, "--gin-nccl"),
        "releases": (options.release, "--release"),
        "throttle": (has_tools, tools),
        **dict.fromkeys(TIMED, (has_tools and options.release, f"--release, and {tools}")),
    }
    options.skipped = {
        name: option for name, (given, option) in needs.items() if name in wanted and not given
    }
    wanted = wanted - set(options.skipped)
    if not wanted:
        parser.error(f"nothing is left to run without {' or '.join(options.skipped.values())}")
    options.stages = [name for name in STAGES if name in wanted]
    if min(options.rounds, options.jobs, options.cycles) < 1:
        parser.error("--rounds, --jobs and --cycles must be at least 1")
    try:
        options.cuts = choose_runs(options.cuts)
        check_prerequisites(options)
    except CheckError as error:
        parser.error(str(error))
    return options


def check_prerequisites(options: argparse.Namespace) -> None:
    """Fails before any time is spent on the GPU."""
    if not options.library.is_file():
        raise CheckError(f"{options.library} does not exist")
    stages = set(options.stages)
    programs = []
    if "library" in stages:
        if not (options.bundle / SOURCE).is_file():
            raise CheckError(f"{options.bundle / SOURCE} does not exist; run gpu-bundle again")
        programs.append(COMPILER)
    if stages - {"memory", "library", *TIMED}:
        programs.append("mpirun")
    if "memory" in stages:
        programs.append(str(options.bundle / "gpu-test"))
    if any(STAGES[name].under_mps for name in stages):
        programs.append(CONTROL)
    untimed = {"smoke", "cuts", "verbs", "standbys", "mixed", "collectives", "modes"}
    if stages & {*untimed, "throttle"}:
        needs_all = stages & {"collectives", "mixed", "verbs"}
        needed = COLLECTIVES if needs_all else ("all_reduce", "sendrecv")
        programs += [str(find_program(options.nccl_tests, name)) for name in needed]
    if "rma" in stages:
        programs += options.rma.programs()
    if "gin" in stages:
        programs += options.gin.programs()
    if stages & {"releases", *TIMED}:
        programs += [COMPILER, str(options.bundle / "braid")]
        for nccl in options.release:
            Nccl(nccl).require(FIRST_WITH_SPLIT)
    for program in programs:
        if not shutil.which(program):
            raise CheckError(f"{program} is missing or not executable")
