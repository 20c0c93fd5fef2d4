"""docker/Dockerfile and docker/Dockerfile.minimal."""

import json
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from machine import CHECKOUT, Container, Failed, Store, run
from usage import SHORT_BENCH, check_install, check_loading, check_prefix, check_report

DOCKERFILE = CHECKOUT / "docker/Dockerfile"
PREFIX = Path("/opt/braid")
PLUGINS = PREFIX / "lib/nccl-braid"
ADDRESSES = ["192.0.2.1", "192.0.2.2"]


@pytest.fixture(scope="module")
def image(store: Store, base: str) -> str:
    return store.build(DOCKERFILE, BASE=base)


@pytest.fixture(scope="module")
def minimal(store: Store) -> str:
    (program,) = CHECKOUT.glob("target/busybox/**/bin/busybox")
    busybox = store.from_files("static-busybox", program, "/bin/busybox")
    return store.build(DOCKERFILE.with_suffix(".minimal"), BUSYBOX=busybox)


@pytest.fixture
def namespaces() -> Iterator[list[str]]:
    """Two network namespaces, joined only by a veth pair."""
    names = [f"braid-image-{os.getpid()}-{side}" for side in "ab"]
    with ExitStack() as stack:
        for name in names:
            run("ip", "netns", "add", name)
            stack.callback(run, "ip", "netns", "delete", name)
        cable = ["eth0", "type", "veth", "peer", "name", "eth0", "netns", names[1]]
        run("ip", "-n", names[0], "link", "add", *cable)
        for name, address in zip(names, ADDRESSES, strict=True):
            run("ip", "-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            for interface in ("lo", "eth0"):
                run("ip", "-n", name, "link", "set", interface, "up")
        # The kernel may take a second to report an interface as running.
        deadline = time.monotonic() + 30
        while not all("state UP" in run("ip", "-n", it, "link", "show", "eth0") for it in names):
            assert time.monotonic() < deadline, "the cable did not come up"
            time.sleep(0.05)
        yield names


def test_the_image_needs_no_braid_run(store: Store, image: str, work: Path) -> None:
    container = store.start(image, work)
    check_prefix(container, PREFIX)
    check_loading(container, [], PLUGINS)
    as_by_sshd = ["env", "-i", "PATH=/usr/local/bin:/usr/bin"]
    wanted = json.loads(container.run(*as_by_sshd, "braid", "env", "--json"))["environment"]
    assert {f"{name}={value}" for name, value in wanted.items()} <= set(
        store.configuration(image)["Env"]
    )
    container.run("python3", "-c", "import ctypes; ctypes.CDLL('libibverbs.so.1')")
    container.run("test", "-e", "/etc/libibverbs.d/mlx5.driver")


@pytest.mark.parametrize("transport", ["tcp", "shm"])
def test_two_containers_pass_the_bench(
    store: Store, image: str, work: Path, namespaces: list[str], transport: str
) -> None:
    options = ["--env=NCCL_SOCKET_IFNAME=eth0"]
    if transport == "shm":
        options.append(f"--env=BRAID_LOCAL_DIR={work}")
    server, client = (store.start(image, work).using(*options).within(it) for it in namespaces)
    address = f"{ADDRESSES[0]}:7000"
    with ThreadPoolExecutor() as pool:
        served = pool.submit(server.run, "timeout", "90", "braid", "bench", "--listen", address)
        report = client.run("braid", "bench", "--peer", address, *SHORT_BENCH)
        served.result()
    check_report(report, transport, PREFIX / "lib")


def test_a_vendors_base_keeps_its_user_path_and_verbs(store: Store, base: str, work: Path) -> None:
    vendor = store.derive(
        base,
        "RUN mkdir /vendor && touch /vendor/libibverbs.so.1 && /usr/sbin/useradd trainer",
        "ENV LD_LIBRARY_PATH=/vendor:/usr/local/cuda/lib64",
        "USER trainer",
    )
    with pytest.raises(Failed, match="add --build-arg BASE_USER=trainer"):
        store.build(DOCKERFILE, BASE=vendor)
    container = store.start(store.build(DOCKERFILE, BASE=vendor, BASE_USER="trainer"), work)
    assert container.run("id", "-un") == "trainer"
    search_path = container.run("printenv", "LD_LIBRARY_PATH")
    assert search_path == f"{PLUGINS}:/vendor:/usr/local/cuda/lib64"
    assert container.run("find", "/usr", "-name", "libibverbs*") == ""
    check_prefix(container, PREFIX)


@pytest.mark.parametrize("user", ["0", "1000:1000"])
def test_the_minimal_image_fills_a_volume(
    store: Store, minimal: str, debian: Container, work: Path, user: str
) -> None:
    volume = work / "volume"
    volume.mkdir()
    # As Kubernetes makes an emptyDir.
    volume.chmod(0o777)
    init = store.start(minimal, work).using(f"--user={user}")
    command = store.configuration(minimal)["Cmd"]
    with pytest.raises(Failed, match="can't change directory to '/mnt/braid"):
        init.run(*command)
    init = init.using(f"--volume={volume}:/mnt/braid")
    init.run(*command)
    with (volume / "lib/libnccl-net-braid.so").open("rb") as in_use:
        init.run(*command)
        assert os.fstat(in_use.fileno()).st_nlink == 0

    job = debian.using(f"--volume={volume}:/braid:ro", "--user=2000:2000")
    libraries = Path("/braid/lib")
    flags = ["-I/braid/include", f"-L{libraries}", "-lnccl-net-braid"]
    check_install(job, "/braid/bin/braid", libraries, libraries / "nccl-braid", flags)


def test_copying_from_the_minimal_image(store: Store, minimal: str, base: str, work: Path) -> None:
    copied = store.derive(base, f"COPY --from={minimal} {PREFIX} {PREFIX}")
    check_prefix(store.start(copied, work), PREFIX)
