"""What is in dist/, for every architecture."""

import json
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from machine import DIST, run
from usage import DEBIAN_ARCH, artifact

MACHINES = {"x86_64": "X86-64", "aarch64": "AArch64"}


def test_every_file_has_its_checksum() -> None:
    checked = run("sha256sum", "--check", "--strict", "SHA256SUMS", cwd=DIST).splitlines()
    assert set(checked) == {f"{it.name}: OK" for it in DIST.iterdir() if it.name != "SHA256SUMS"}


@pytest.mark.parametrize("arch", DEBIAN_ARCH)
def test_auditwheel_agrees_with_the_tag(arch: str) -> None:
    wheel = artifact("whl", arch)
    assert wheel.name.endswith(f"-py3-none-manylinux_2_28_{arch}.whl")
    report = json.loads(run(sys.executable, "-m", "auditwheel", "show", "--json", wheel))
    _, major, minor, tagged_arch = report["overall_tag"].split("_", 3)
    assert (int(major), int(minor)) <= (2, 28)
    assert tagged_arch == arch


@pytest.mark.parametrize("arch", DEBIAN_ARCH)
@pytest.mark.parametrize("kind", ["whl", "deb", "tar.gz"])
def test_it_has_its_architecture_and_the_notices(kind: str, arch: str, tmp_path: Path) -> None:
    file = artifact(kind, arch)
    if kind == "whl":
        zipfile.ZipFile(file).extractall(tmp_path)
    elif kind == "deb":
        run("dpkg-deb", "--extract", file, tmp_path)
    else:
        run("tar", "-xf", file, "-C", tmp_path)

    def one(name: str) -> Path:
        (found,) = (it for it in tmp_path.rglob(name) if it.is_file() and not it.is_symlink())
        return found

    library = run("env", "LC_ALL=C", "readelf", "-hd", one("libnccl-net-braid.so"))
    assert MACHINES[arch] in library
    assert "NODELETE" in library
    assert "soname: [libnccl-net-braid.so]" in library
    assert MACHINES[arch] in run("readelf", "-h", one("braid"))

    assert "The Braid authors" in one("LICENSE-MIT").read_text()
    assert "Apache License" in one("LICENSE-APACHE").read_text()
    assert "OpenIB.org" in one("NOTICE").read_text()
    crates = {it.split(" ")[0] for it in one("THIRD-PARTY-NOTICES").read_text().splitlines()}
    assert {"cudarc", "clap", "libloading"} <= crates
    assert not {"cbindgen", "proptest"} & crates


def test_the_crates_have_licences_and_no_bulk() -> None:
    crates = list(DIST.glob("*.crate"))
    packages = {it.name.rsplit("-", 1)[0] for it in crates}
    assert packages == {
        "braid-cli",
        "braid-proto",
        "nccl-braid",
        "nccl-plugin-abi",
        "nccl-plugin-host",
    }
    for crate in crates:
        with tarfile.open(crate) as archive:
            names = {it.name.split("/", 1)[1] for it in archive if it.isfile()}
        assert {"LICENSE-MIT", "LICENSE-APACHE"} <= names
        assert [it for it in names if it.startswith("tests/") or it.endswith(".png")] == []
