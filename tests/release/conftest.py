"""Machines to install on."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from machine import CHECKOUT, Container, Host, Store, run

pytest.register_assert_rewrite("usage")

BASE_PACKAGES = "gcc,libc6-dev,make,pkgconf,python3-pip"


@pytest.fixture
def work() -> Iterator[Path]:
    """Unlike tmp_path, it is open to the other users of a container."""
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o1777)
        yield Path(directory).resolve()


@pytest.fixture
def host(work: Path) -> Host:
    return Host(work)


@pytest.fixture(scope="session")
def clone(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """Clones the last commit, so that a build fails if it needs a file that git lacks."""
    directory = tmp_path_factory.mktemp("clone")
    run("git", "clone", CHECKOUT, directory)
    return directory


@pytest.fixture(scope="session")
def clone_target() -> Path:
    """The clone has its own target directory, or cargo would confuse the two builds."""
    return CHECKOUT / "target/clone"


@pytest.fixture(scope="session")
def store(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Store]:
    if os.geteuid() != 0 or not shutil.which("buildah"):
        pytest.skip("containers need root and buildah")
    store = Store(tmp_path_factory.mktemp("store"))
    yield store
    store.buildah("rm", "--all")
    store.buildah("rmi", "--all", "--force")


@pytest.fixture(scope="session")
def base(store: Store) -> str:
    """Debian with a C compiler and pip, and with neither Rust nor libibverbs."""
    archive = CHECKOUT / "target/debian-base.tar"
    if not archive.exists():
        partial = archive.with_suffix(".partial.tar")
        run("mmdebstrap", "--variant=apt", f"--include={BASE_PACKAGES}", "bookworm", partial)
        partial.rename(archive)
    return store.from_files("debian-base", archive, "/")


@pytest.fixture
def debian(store: Store, base: str, work: Path) -> Container:
    return store.start(base, work)
