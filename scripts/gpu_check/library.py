"""The one-sided library with GPU memory, kernels and streams: the program of examples/cuda."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .job import CheckError, Runner, share_of

COMPILER = "nvcc"
# The path within a bundle.
SOURCE = Path("cuda", "one_gpu.cu")
STEPS = 6
# With one queue, copies in the application's context would deadlock behind a waiting kernel.
QUEUES = {"default queues": {}, "one queue": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}}


def check_library(runner: Runner, bundle: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch:
        program = str(Path(scratch, SOURCE.stem))
        Path(scratch, "libnccl-net-braid.so").symlink_to(runner.library)
        flags = ["-std=c++17", "-arch=native", f"-I{bundle / 'include'}", f"-L{scratch}"]
        linking = ["-lnccl-net-braid", f"-Xlinker=-rpath={scratch}", "-o", program]
        runner.run([COMPILER, *flags, str(bundle / SOURCE), *linking], {})
        for name, queues in QUEUES.items():
            settings = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_DEBUG": "INFO", **queues}
            # Braid logs to the standard error.
            command = ["sh", "-c", 'exec "$@" 2>&1', "sh", program, runner.transport]
            yield f"{name}: {judge(runner.run(command, settings), runner.transport)}"


def judge(output: str, transport: str) -> str:
    steps = re.findall(rf"^(.*): correct over {transport}$", output, re.MULTILINE)
    if len(steps) != STEPS:
        raise CheckError(f"{len(steps)} of {STEPS} steps were correct over {transport}")
    if transport != "cuda-ipc":
        return f"{'; '.join(steps)} (over {transport})"
    if refusal := re.search("cuda-ipc cannot be used.*", output):
        raise CheckError(refusal[0])
    if not (share := share_of(transport, [output])):
        raise CheckError("the log shows no byte over cuda-ipc")
    return f"{'; '.join(steps)} ({share:.0%} over cuda-ipc)"
