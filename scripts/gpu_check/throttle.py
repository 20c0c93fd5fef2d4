"""all_reduce between two hosts, while the first of their two rails falls to a tenth of its rate."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import harmonic_mean, median

from .hosts import RAILS, Hosts, make_hosts
from .job import BRAID, SOCKET, CheckError, Runner
from .nccl_tests import ROW, Sweep, run_sweep

MEGABITS, THROTTLED_MEGABITS = 4000, 400
SIZE, CHECKS = 16 << 20, 2
# Out of place and in place, a row makes a first operation, a timed one, and the checked ones.
ROW_BYTES = 2 * (2 + CHECKS) * SIZE
UNLIMITED_ROWS = 150

# Seconds from the first row. The link may take RETURN to come back after the repair.
FAULT, REPAIR = 6, 16
REGAIN, RETURN = 3, 30
# A phase is measured over its last seconds.
MEASURED = 4
TARGET = 0.9


@dataclass(frozen=True)
class Layout:
    name: str
    # The rails that NCCL sees, and fuses if it can. The other comes up later, as a standby.
    rails: int
    # The share of the clean speed that the throttled network still allows.
    attainable: float


STANDBY = Layout("with a standby", rails=1, attainable=1)
FUSED = Layout("on both rails", rails=2, attainable=(1 + THROTTLED_MEGABITS / MEGABITS) / 2)


@dataclass
class Watch:
    """Follows one run, and throttles and repairs the first rail if the rails have a limit."""

    hosts: Hosts
    layout: Layout
    is_limited: bool
    began: float | None = None
    # When each row of the table appeared, with its speed in GB/s.
    rows: list[tuple[float, float]] = field(default_factory=list)
    # The time, and what each rail had carried by then.
    counts: list[tuple[float, list[int]]] = field(default_factory=list)
    # When the fault and the repair came.
    changes: list[float] = field(default_factory=list)

    def plug(self, rails: Sequence[str]) -> None:
        for rail in rails:
            self.hosts.plug(rail)
            if self.is_limited:
                self.hosts.limit(rail, MEGABITS)

    def tick(self, pid: int) -> None:
        try:
            rows = ROW.findall(Path(f"/proc/{pid}/fd/1").read_text(errors="replace"))
        except OSError:  # The run has just ended.
            return
        if self.began is None:
            if not rows:
                return
            self.began = time.monotonic()
            self.plug(RAILS[self.layout.rails :])
        now = time.monotonic() - self.began
        self.rows += [(now, SIZE / float(row[1]) / 1e3) for row in rows[len(self.rows) :]]
        self.counts.append((now, [self.hosts.carried(rail) for rail in RAILS]))
        due = [(FAULT, THROTTLED_MEGABITS), (REPAIR, MEGABITS)][len(self.changes) :]
        if self.is_limited and due and now >= due[0][0]:
            self.changes.append(now)
            self.hosts.limit(RAILS[0], due[0][1])

    def speed(self, end: float, average: Callable[[list[float]], float] = median) -> float:
        """The GB/s of the rows that appeared in the measured time before `end`."""
        speeds = [speed for at, speed in self.rows if end - MEASURED < at <= end]
        return average(speeds) if speeds else 0

    def share(self, start: float, end: float) -> float:
        """The first rail's share of what both carried between those times."""
        counts = [carried for at, carried in self.counts if start <= at <= end]
        first, second = (last - early for early, last in zip(counts[0], counts[-1], strict=True))
        return first / max(first + second, 1)

    def regained(self, speed: float) -> float:
        """The seconds from the fault until a row and one of the next two have that speed."""
        fault, repair = self.changes
        # The row that was under way may have been timed before the fault.
        rows = [row for row in self.rows if fault < row[0] <= repair][1:]
        for index in range(len(rows) - 2):
            first, *later = (found for _, found in rows[index : index + 3])
            if min(first, max(later)) >= speed:
                return rows[index][0] - fault
        return math.inf

    def returned(self, share: float) -> float:
        """The seconds from the repair until the first rail has that share for two seconds."""
        repair, end = self.changes[1], self.counts[-1][0]
        starts = (at for at, _ in self.counts if repair <= at <= end - 2)
        return next((at for at in starts if self.share(at, at + 2) >= share), math.inf) - repair


def check_throttle(runner: Runner, nccl_tests: Path) -> Iterator[str]:
    missed = []
    for layout in (STANDBY, FUSED):
        for net in (BRAID, SOCKET):
            line, misses = throttle(runner, nccl_tests, layout, net)
            yield f"{net} {layout.name}: {line}"
            missed += [f"{miss} {layout.name}" for miss in misses if net == BRAID]

    watch, log = run(runner, nccl_tests, STANDBY, BRAID, None)
    end = watch.counts[-1][0]
    yield (
        f"{BRAID} with no limit: {watch.speed(end):.2f} GB/s,"
        f" {watch.share(0, end):.0%} on {RAILS[0]} for {end:.0f} s; {count_moves(log)}"
    )
    if "; now over " in log or watch.share(0, end) < 0.99:
        missed.append("no move on a healthy network")
    if missed:
        raise CheckError(f"missed the target for {', '.join(missed)}")


def throttle(runner: Runner, nccl_tests: Path, layout: Layout, net: str) -> tuple[str, list[str]]:
    """Returns the figures, and the targets that they miss."""
    # Socket never leaves a rail, so it makes up for lost time only after the repair.
    seconds = REPAIR + RETURN + MEASURED if net == BRAID else FAULT + 2 * MEASURED
    watch, log = run(runner, nccl_tests, layout, net, seconds)
    if len(watch.changes) < 2:
        raise CheckError(f"{net} {layout.name} ended before the repair, so the limit does not hold")
    ends = [*watch.changes, watch.counts[-1][0]]
    clean, throttled, repaired = (watch.speed(end) for end in ends)
    shares = [watch.share(end - MEASURED, end) for end in ends]
    goal = TARGET * layout.attainable * clean
    regained, returned = watch.regained(goal), watch.returned(TARGET * shares[0])
    line = (
        f"{clean:.3f} GB/s clean, {throttled:.3f} throttled ({throttled / clean:.0%},"
        f" of {layout.attainable:.0%} attainable; mean {watch.speed(ends[1], harmonic_mean):.3f}),"
        f" {repaired:.3f} repaired\n"
        f"  {RAILS[0]} carried {', '.join(f'{share:.0%}' for share in shares)};"
        f" regained {TARGET:.0%} {after(regained)}, returned {after(returned)}; {count_moves(log)}"
    )
    holds = {
        "the clean traffic's rails": abs(shares[0] - 1 / layout.rails) < 0.1,
        "the throttled speed": throttled >= goal and shares[1] < 0.2,
        f"regaining it within {REGAIN} s": regained <= REGAIN,
        f"the return within {RETURN} s": returned <= RETURN and shares[2] >= TARGET * shares[0],
        "the repaired speed": repaired >= TARGET * clean,
    }
    return line, [target for target, is_met in holds.items() if not is_met]


def run(
    runner: Runner, nccl_tests: Path, layout: Layout, net: str, seconds: int | None
) -> tuple[Watch, str]:
    """Runs for at least that long on limited rails, or else with no limit. Also returns the log.

    An MPS client must not be killed, so the number of rows is set beforehand.
    """
    rows = UNLIMITED_ROWS
    if seconds:
        rows = math.ceil(seconds * layout.rails * MEGABITS * 125e3 / ROW_BYTES)
    settings = {"NCCL_SOCKET_IFNAME": "rail"}
    sweep = Sweep("all_reduce", SIZE, SIZE, cycles=rows, checks=CHECKS, settings=settings)
    with make_hosts() as hosts:
        hosts.plug("mpi")
        watch = Watch(hosts, layout, is_limited=seconds is not None)
        watch.plug(RAILS[: layout.rails])
        runner = replace(runner, mpirun=hosts.mpirun(), on_tick=watch.tick, time_limit=150)
        timings = run_sweep(runner, nccl_tests, sweep, net)
    print(*(f"{at:.1f} s: {speed:.3f} GB/s" for at, speed in watch.rows), sep="\n", file=runner.log)
    return watch, "".join(timings.logs)


def count_moves(log: str) -> str:
    kinds = ("trial", "failover", "failback")
    return ", ".join(f"{log.count(f': {kind} with ')} {kind}s" for kind in kinds)


def after(seconds: float) -> str:
    return "never" if seconds == math.inf else f"after {seconds:.1f} s"
