"""One network of the in-memory libibverbs, as testkit makes it for the suites."""

import os
import struct
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from .job import CheckError, read

LIBRARY = "mocks/libmock-verbs.so"

# The sizes of `struct control` in tests/mock/verbs/journal.c and `struct network` in network.c.
CONTROL_BYTES, NETWORK_BYTES = 16 * 64, 160 * 64 + 8
# The size of `struct condition`, which starts with a device's name, and three of its offsets.
CONDITION_BYTES, ALLOWANCE, FIRMWARE_HANGS, FLOW_RATE = 128, 56, 64, 84


@dataclass(frozen=True)
class Fabric:
    directory: Path
    is_roce: bool = False

    def create(
        self, bundle: Path, adapters: int, peer_memory: bool, reordering: Collection[int] = ()
    ) -> dict[str, str]:
        """Returns the variables that attach a process to the fabric.

        The `reordering` adapters write the flags of LL128 lines to a GPU ahead of their data.
        """
        if not (bundle / LIBRARY).is_file():
            raise CheckError(f"{bundle / LIBRARY} does not exist; run gpu-bundle again")
        (self.directory / "control").write_bytes(bytes(CONTROL_BYTES))
        names = (f"mlx5_{n}".encode().ljust(CONDITION_BYTES, b"\0") for n in range(adapters))
        (self.directory / "network").write_bytes(b"".join(names).ljust(NETWORK_BYTES, b"\0"))
        # The InfiniBand adapters have no PCI path, which NCCL would look up in the real sysfs.
        sysfs = self.directory / "sys"
        (sysfs / "class/infiniband").mkdir(parents=True)
        if self.is_roce:
            # Within one subnet, only an adapter on a PCI bus spreads its links.
            function = sysfs / "devices/pci0000:fe/0000:fe:00.0"
            function.mkdir(parents=True)
            (sysfs / "class/infiniband/mlx5_0").mkdir()
            (sysfs / "class/infiniband/mlx5_0/device").symlink_to(function)
        if peer_memory:
            (sysfs / "module/nvidia_peermem").mkdir(parents=True)
            (sysfs / "module/nvidia_peermem/version").write_text("1.0\n")
        return {
            "NCCL_IBVERBS_LIB": str(bundle / LIBRARY),
            "SYSFS_PATH": str(sysfs),
            "MOCK_VERBS_FABRIC": str(self.directory),
            "MOCK_VERBS_DEVICES": " ".join(
                adapter(n, peer_memory, n in reordering, self.is_roce) for n in range(adapters)
            ),
            "MOCK_VERBS_RUNNER": str(os.getpid()),
            "MOCK_VERBS_CUDA": "1",
        }

    def cut_first_adapter_after(self, sent_bytes: int) -> None:
        self._store(ALLOWANCE, sent_bytes)

    def limit_first_adapters_flows(self, kib_per_second: int) -> None:
        self._store(FLOW_RATE, kib_per_second)

    def hang_firmware(self, index: int, hangs: bool) -> None:
        self._store(index * CONDITION_BYTES + FIRMWARE_HANGS, hangs)

    def _store(self, offset: int, value: int) -> None:
        with (self.directory / "network").open("r+b") as network:
            network.seek(offset)
            network.write(struct.pack("=I", value))

    def written(self, memory: str) -> int:
        """The bytes that the adapters have written to "gpu" or "pinned" memory."""
        writes = (copy for copy in self.calls("relay") if copy["write"] == "1")
        return sum(int(copy["length"]) for copy in writes if copy["memory"] == memory)

    def violations(self) -> list[str]:
        return read(self.directory / "violations").splitlines()

    def record(self) -> list[str]:
        # The last line may be half written.
        return read(self.directory / "calls").split("\n")[:-1]

    def calls(self, verb: str) -> list[dict[str, str]]:
        rows = (line.split()[1:] for line in self.record())
        return [dict(w.split("=", 1) for w in row[1:]) for row in rows if row[:1] == [verb]]


def adapter(index: int, peer_memory: bool, reorders: bool, is_roce: bool) -> str:
    """Describes a 200 Gb/s adapter with either dma-buf or peer memory support."""
    number = index + 1
    if is_roce:
        port = f"port=2 lid=0 gid_slots=8 gid=0/2/::ffff:192.0.2.{number}"
    else:
        port = f"port=1 lid={number} gid_slots=8 gid=0/0/fe80::1:{number} adaptive_routing=1"
    return (
        f"device=mlx5_{index} guid={0x100 + number} system_guid={0x200 + number} transport=0"
        f" reliable=1 dmabuf={int(not peer_memory)} peer_memory={int(peer_memory)}"
        f" max_inline=220 max_wr=32768 gpu_path={int(reorders)}"
        f" {port} state=4 mtu=4096 width=2 speed=64 max_message={1 << 30} pkey=0xffff"
    )
