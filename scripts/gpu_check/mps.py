"""A private MPS daemon, under which the ranks' kernels run side by side on one GPU."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from .job import CheckError, StuckError, read

CONTROL = "nvidia-cuda-mps-control"


@contextmanager
def private_mps(log: TextIO) -> Iterator[dict[str, str]]:
    """Yields the variables that make a process a client."""
    # TMPDIR is avoided, since the path of a socket has to be short.
    directory = Path(tempfile.mkdtemp(prefix="mps-", dir="/tmp"))
    settings = {
        "CUDA_MPS_PIPE_DIRECTORY": str(directory / "pipe"),
        "CUDA_MPS_LOG_DIRECTORY": str(directory / "log"),
    }
    for path in settings.values():
        os.mkdir(path)

    def control(arguments: list[str], request: bytes) -> int:
        return subprocess.run(
            [CONTROL, *arguments],
            input=request,
            env={**os.environ, **settings},
            stdout=log,
            stderr=log,
            timeout=30,
            check=False,
        ).returncode

    if control(["-d"], b"") != 0:
        shutil.rmtree(directory)
        raise CheckError(f"{CONTROL} -d failed")
    try:
        yield settings
    finally:
        try:
            control([], b"quit\n")
        except subprocess.TimeoutExpired:
            raise StuckError(f"the MPS daemon in {directory} still waits for clients") from None
        finally:
            for file in sorted((directory / "log").iterdir()):
                print(f"--- MPS {file.name}\n{read(file)}", file=log, flush=True)
        shutil.rmtree(directory, ignore_errors=True)
