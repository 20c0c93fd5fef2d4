"""Runs untimed checks in parallel, each with a log of its own."""

import io
import subprocess
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from .job import CheckError, Runner, StuckError

# A check returns a description of what it has proved.
Check = Callable[[Runner], str]


def run_in_parallel(runner: Runner, checks: Mapping[str, Check], jobs: int) -> Iterator[str]:
    """Yields a line for each check. Under MPS a failure ends the rest, since they may hang."""

    def run(check: Check) -> tuple[str | Exception, str]:
        log = io.StringIO()
        try:
            return check(replace(runner, log=log)), log.getvalue()
        except (CheckError, OSError, subprocess.SubprocessError) as error:
            return error, log.getvalue()

    failed = []
    with ThreadPoolExecutor(jobs) as pool:
        for name, (outcome, log) in zip(checks, pool.map(run, checks.values()), strict=True):
            print(f"\n=== {name}{log}", file=runner.log, flush=True)
            if isinstance(outcome, str):
                yield f"{name}: {outcome}"
            elif runner.mps:
                pool.shutdown(cancel_futures=True)
                kind = StuckError if isinstance(outcome, StuckError) else CheckError
                raise kind(f"{name}: {outcome}")
            else:
                failed.append(name)
                yield f"{name}: FAILED: {outcome}"
    if failed:
        raise CheckError(f"{len(failed)} of {len(checks)}: {'; '.join(failed)}")
