"""A release of NCCL in a directory of its own, in place of the system's."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from .job import CheckError, Runner

Version = tuple[int, ...]


@dataclass(frozen=True)
class Nccl:
    directory: Path

    def library(self) -> Path:
        return self.directory / "lib/libnccl.so.2"

    def version(self) -> Version:
        header, library = self.directory / "include/nccl.h", self.library()
        if not header.is_file() or not library.is_file():
            raise CheckError(f"{self.directory} should hold include/nccl.h and lib/libnccl.so.2")
        parts = re.findall(r"#define NCCL_(?:MAJOR|MINOR|PATCH) +(\d+)", header.read_text())
        return tuple(map(int, parts))

    def require(self, oldest: Version) -> None:
        if self.version() < oldest:
            found = dotted(self.version())
            raise CheckError(f"{self.directory} is NCCL {found}; use {dotted(oldest)} or later")

    def compile(self, runner: Runner, source: Path, program: str, *flags: str) -> None:
        paths = [f"-I{self.directory}/include", f"-L{self.directory}/lib"]
        command = ["nvcc", "-O2", *flags, *paths, str(source), "-l:libnccl.so.2", "-o", program]
        runner.run(command, {})

    def settings(self) -> Mapping[str, str]:
        search_path = [str(self.directory / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        return {"LD_LIBRARY_PATH": ":".join(filter(None, search_path))}


def dotted(version: Version) -> str:
    return ".".join(map(str, version))
