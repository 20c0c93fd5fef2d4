"""Where a test's commands run: on this host, or in a container of buildah's."""

import json
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

CHECKOUT = Path(__file__).resolve().parents[2]
DIST = CHECKOUT / "dist"
LOOPBACK = "NCCL_SOCKET_IFNAME=lo"
# Long enough for a release build on a busy machine.
PATIENCE_S = 1200

Word = str | Path


class Failed(Exception):
    """A command's status was not 0. The message has all that it printed."""


def run(*command: Word, cwd: Word = "/") -> str:
    done = subprocess.run(
        command,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
        check=False,
    )
    if done.returncode != 0:
        raise Failed(f"status {done.returncode} from {command}\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


class Machine(Protocol):
    @property
    def work(self) -> Path:
        """A directory that this host and the machine both see at this path."""

    def run(self, *command: Word) -> str: ...


@dataclass(frozen=True)
class Host:
    """Runs commands with none of the caller's settings, no cargo, and no home directory."""

    work: Path

    def run(self, *command: Word) -> str:
        return run("env", "-i", "PATH=/usr/bin:/bin", LOOPBACK, *command, cwd=self.work)


@dataclass(frozen=True)
class Store:
    """Images and containers, apart from any that the machine has."""

    directory: Path

    def command(self) -> list[Word]:
        return ["buildah", "--root", self.directory / "root", "--runroot", self.directory / "run"]

    def buildah(self, *arguments: Word) -> str:
        return run(*self.command(), *arguments)

    def from_files(self, name: str, source: Path, destination: str) -> str:
        container = self.buildah("from", "scratch")
        self.buildah("add", container, source, destination)
        self.buildah("config", "--env", f"PATH=/usr/local/bin:{os.defpath}:/sbin", container)
        self.buildah("commit", "--rm", container, name)
        return name

    def build(self, dockerfile: Path, **arguments: str) -> str:
        """Returns the image's id."""
        options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        options += ["--isolation=chroot", "--pull-never", f"--file={dockerfile}"]
        return self.buildah("build", *options, CHECKOUT).splitlines()[-1]

    def derive(self, base: str, *lines: str) -> str:
        dockerfile = self.directory / "Dockerfile"
        dockerfile.write_text("\n".join([f"FROM {base}", *lines, ""]))
        return self.build(dockerfile)

    def configuration(self, image: str) -> Any:
        return json.loads(self.buildah("inspect", "--type=image", image))["OCIv1"]["config"]

    def start(self, image: str, work: Path) -> "Container":
        container = Container(self, self.buildah("from", "--pull-never", image), work)
        return container.using(f"--volume={work}:{work}", f"--env={LOOPBACK}")


@dataclass(frozen=True)
class Container:
    store: Store
    name: str
    work: Path
    options: Sequence[str] = ()
    launcher: Sequence[str] = ()

    def using(self, *options: str) -> "Container":
        """The same container, with further options of `buildah run`."""
        return replace(self, options=[*self.options, *options])

    def within(self, namespace: str) -> "Container":
        return replace(self, launcher=["ip", "netns", "exec", namespace])

    def run(self, *command: Word) -> str:
        buildah = [*self.launcher, *self.store.command(), "run", "--isolation=chroot"]
        return run(*buildah, *self.options, self.name, "--", *command)
