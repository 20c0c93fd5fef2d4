"""What a user must be able to do with Braid, however it was installed."""

import json
import platform
import shutil
from pathlib import Path

from machine import CHECKOUT, DIST, Machine, Word

SHORT_BENCH = ["--json", "--sizes=8,1M", "--rounds=1", "--sample-ms=10"]
DEBIAN_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}


def artifact(kind: str, arch: str = platform.machine()) -> Path:
    name = arch if kind == "whl" else DEBIAN_ARCH[arch]
    found = list(DIST.glob(f"*{name}.{kind}"))
    assert len(found) == 1, f"dist/ needs one .{kind} for {arch}: run scripts/release"
    return found[0]


def bring(machine: Machine, file: Path) -> Path:
    return Path(shutil.copy(file, machine.work))


def check_report(report: str, transport: str, libraries: Path) -> None:
    (plugin,) = json.loads(report)["plugins"]
    assert (plugin["name"], plugin["transport"]) == ("braid", transport)
    assert Path(plugin["library"]).parent == libraries
    assert [it["size"] for it in plugin["results"]] == [8, 1 << 20]
    assert all(it["bandwidth_gb_s"]["median"] > 0 for it in plugin["results"])


def check_loading(machine: Machine, launcher: list[Word], directory: Path) -> None:
    program = machine.work / "load"
    machine.run("cc", bring(machine, Path(__file__).with_name("load.c")), "-ldl", "-o", program)
    for host in ("nccl", "rccl"):
        assert machine.run(*launcher, program, host) == f"{directory}/lib{host}-net-braid.so"


def check_install(
    machine: Machine, braid: Word, libraries: Path, plugins: Path, c_flags: list[str]
) -> None:
    over_tcp = ["env", "BRAID_TRANSPORTS=tcp"]
    check_report(machine.run(*over_tcp, braid, "bench", *SHORT_BENCH), "tcp", libraries)
    check_loading(machine, [braid, "run", "--"], plugins)
    source, ring = bring(machine, CHECKOUT / "examples/c/ring.c"), machine.work / "ring"
    machine.run("cc", source, *c_flags, f"-Wl,-rpath,{libraries}", "-o", ring)
    assert machine.run(ring).endswith("all data is correct")


def check_prefix(machine: Machine, prefix: Path, lib: str = "lib") -> None:
    """Checks a prefix that has the layout of `make install`."""
    libraries = prefix / lib
    pkg_config = ["env", f"PKG_CONFIG_PATH={libraries}/pkgconfig", "pkg-config", "nccl-braid"]
    braid = prefix / "bin/braid"
    assert machine.run(braid, "--version") == "braid " + machine.run(*pkg_config, "--modversion")
    flags = machine.run(*pkg_config, "--cflags", "--libs").split()
    check_install(machine, braid, libraries, libraries / "nccl-braid", flags)
    for file in ("nccl-braid/grafana/braid.json", "doc/nccl-braid/docs/install.md"):
        machine.run("test", "-s", prefix / "share" / file)
