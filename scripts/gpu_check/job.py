"""Runs one program, alone or as several ranks on one GPU, and keeps what it wrote."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

BRAID = "braid"
SOCKET = "Socket"

# Seconds after which nccl-tests aborts an operation by itself.
OPERATION_TIMEOUT = 15
JOB_TIMEOUT = 90
# Seconds between calls of a runner's `on_tick`.
TICK = 0.1

MPIRUN_ANYWHERE = shlex.split("mpirun --allow-run-as-root --oversubscribe --bind-to none")
MPIRUN = (*MPIRUN_ANYWHERE, *shlex.split("--mca btl self,vader --mca oob_tcp_if_include lo"))
ONE_GPU_SETTINGS = {
    "NCCL_TESTS_DEVICE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_MNNVL_ENABLE": "0",
    "NCCL_DEBUG": "INFO",
    "NCCL_DEBUG_SUBSYS": "INIT,NET,ENV",
}

TRANSPORTS: Mapping[str, Mapping[str, str]] = {
    "tcp": {"BRAID_TRANSPORTS": "tcp"},
    "shm": {},
    "cuda-ipc": {"BRAID_GPU_DIRECT": "on", "NCCL_NET_GDR_LEVEL": "SYS"},
}
# Only the stages that make mock adapters can use this transport.
VERBS = "verbs"


class CheckError(Exception):
    """A check did not hold."""


class StuckError(CheckError):
    """MPS clients are still running, so the GPU is of no use to later stages."""


@dataclass(frozen=True)
class Outcome:
    stdout: str
    transports: str
    logs: Sequence[str]


@dataclass(frozen=True)
class Runner:
    library: Path
    log: TextIO
    # The variables that lead to a private MPS daemon, if there is one.
    mps: Mapping[str, str]
    # The transport that Braid must choose.
    transport: str = "tcp"
    time_limit: int = JOB_TIMEOUT
    # Called every TICK with the id of the running command.
    on_tick: Callable[[int], None] | None = None
    mpirun: Sequence[str] = MPIRUN

    def run(self, command: Sequence[str], settings: Mapping[str, str]) -> str:
        """Returns the standard output of a command that has to succeed."""
        settings = {**settings, **self.mps}
        words = [f"{name}={value}" for name, value in settings.items()] + list(command)
        print(f"\n$ {shlex.join(words)}", file=self.log, flush=True)
        started = time.monotonic()
        # Output goes to files, since a process left behind would keep a pipe open.
        with tempfile.TemporaryDirectory() as scratch:
            out, err = Path(scratch, "out"), Path(scratch, "err")
            with out.open("w") as out_file, err.open("w") as err_file:
                process = subprocess.Popen(
                    command,
                    env={**os.environ, **settings},
                    stdin=subprocess.DEVNULL,
                    stdout=out_file,
                    stderr=err_file,
                    start_new_session=True,  # Ctrl-C must not reach an MPS client.
                )
            try:
                status = self._wait(process)
            finally:
                stdout, stderr = read(out), read(err)
                elapsed = time.monotonic() - started
                print(f"{stdout}{stderr}[{elapsed:.1f} s]", file=self.log, flush=True)
        if status != 0:
            raise CheckError(f"exit status {status}\n{tail(stdout, 12)}\n{tail(stderr, 12)}")
        return stdout

    def run_ranks(
        self, command: Sequence[str], ranks: int, net: str, settings: Mapping[str, str]
    ) -> Outcome:
        """Runs the ranks on the network named, and proves from their logs that they used it."""
        plugin = str(self.library) if net == BRAID else "none"
        settings = {**ONE_GPU_SETTINGS, "NCCL_NET": net, "NCCL_NET_PLUGIN": plugin, **settings}
        if net == BRAID:
            settings = {**TRANSPORTS.get(self.transport, {}), **settings}
            if self.transport == VERBS:
                settings.setdefault("BRAID_TRANSPORTS", VERBS)
        linger = OPERATION_TIMEOUT + 5 if self.mps else 0
        with tempfile.TemporaryDirectory() as scratch:
            wrapper = ["sh", str(Path(__file__).with_name("rank.sh")), scratch, str(linger)]
            # mpiruns that start together race for a shared directory.
            settings["OMPI_MCA_orte_tmpdir_base"] = scratch
            try:
                stdout = self.run([*self.mpirun, "-np", str(ranks), *wrapper, *command], settings)
            except CheckError as error:
                warnings = re.findall(r"NCCL WARN .*", "".join(rank_logs(scratch, ranks)))
                # Failovers that succeeded would crowd out the cause.
                warnings.sort(key=lambda line: "; now over " in line)
                raise type(error)("\n".join([str(error), *warnings[:8]])) from None
            finally:
                logs = rank_logs(scratch, ranks)
                for rank, text in enumerate(logs):
                    print(f"--- rank {rank}\n{text}", file=self.log, flush=True)
        return Outcome(stdout, prove_network(logs, net, self.transport), logs)

    def _wait(self, process: "subprocess.Popen[bytes]") -> int:
        deadline = time.monotonic() + self.time_limit
        try:
            while self.on_tick and process.poll() is None and time.monotonic() < deadline:
                self.on_tick(process.pid)
                time.sleep(TICK)
            return process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            if self.mps:
                raise StuckError(
                    f"no end after {self.time_limit} s; process {process.pid} was left running,"
                    " because killing an MPS client can leave the GPU unusable"
                ) from None
            raise CheckError(f"no end after {self.time_limit} s") from None
        finally:
            if process.poll() is None and not self.mps:
                stop(process)


def stop(process: "subprocess.Popen[bytes]") -> None:
    # On SIGTERM mpirun ends its ranks, which are in process groups of their own.
    os.killpg(process.pid, signal.SIGTERM)
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def prove_network(logs: Sequence[str], net: str, transport: str) -> str:
    """Returns what carried the data, or fails unless every rank's channels all use `net`."""
    for rank, text in enumerate(logs):
        used = set(re.findall(r"Channel \d+.* via (NET/\w+|\w+)", text))
        if used != {f"NET/{net}"}:
            found = ", ".join(sorted(used)) or "nothing"
            raise CheckError(f"rank {rank} should connect via NET/{net}, but its log shows {found}")
    if net != BRAID:
        return net
    pattern = r"NET/Braid : (?:sending to|receiving from) .*? over ([\w-]+)"
    transports = set(re.findall(pattern, "".join(logs)))
    # GPU buffers are copied beside a link's shared memory.
    expected = "shm" if transport == "cuda-ipc" else transport
    if transports != {expected}:
        found = ", ".join(sorted(transports)) or "nothing"
        raise CheckError(f"Braid should connect over {expected}, but its log shows {found}")
    if transport != "cuda-ipc":
        return f"{net} over {transport}"
    if refusal := re.search("cuda-ipc cannot be used.*", "".join(logs)):
        raise CheckError(refusal[0])
    methods = sorted(set(re.findall(r"over cuda-ipc \((.*)\)", "".join(logs))))
    return f"{net}, {share_of(transport, logs):.0%} over cuda-ipc by {' and '.join(methods)}"


def share_of(transport: str, logs: Sequence[str]) -> float:
    """Returns the transport's share of the bytes that the closed links received."""
    closed = "".join(re.findall(r"closed the link from .*\n", "".join(logs)))
    counts = [(int(n), name) for n, name in re.findall(r"(\d+) bytes over ([\w-]+)", closed)]
    return sum(n for n, name in counts if name == transport) / max(sum(n for n, _ in counts), 1)


def rank_logs(directory: str, ranks: int) -> list[str]:
    return [read(Path(directory, f"rank-{rank}.log")) for rank in range(ranks)]


def read(path: Path) -> str:
    return path.read_text(errors="replace") if path.exists() else ""


def tail(text: str, lines: int) -> str:
    return "\n".join(text.splitlines()[-lines:])
