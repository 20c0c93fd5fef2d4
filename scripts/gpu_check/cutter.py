"""Resets a job's Braid connections from outside, as a failing network would."""

import ctypes
import errno
import ipaddress
import os
import random
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY, SOCK_DESTROY = 20, 21
NLM_F_REQUEST, NLM_F_ACK, NLM_F_DUMP = 0x1, 0x4, 0x300
NLMSG_ERROR, NLMSG_DONE = 2, 3
TCP_ESTABLISHED = 1
SYS_PIDFD_GETFD = 438

HEADER = struct.Struct("=IHHII")  # nlmsghdr
REQUEST = struct.Struct("=BBxxI48s")  # inet_diag_req_v2
ANSWER = struct.Struct("=B3x48s16xI")  # inet_diag_msg
ENDS = struct.Struct("!HH16s16s")  # the start of inet_diag_sockid


@dataclass(frozen=True)
class Connection:
    family: int
    # The id ends in the kernel's cookie, so it never names a later socket with the same ports.
    identity: bytes
    inode: int

    def is_on_loopback_in(self, ports: range) -> bool:
        near_port, far_port, near, far = ENDS.unpack_from(self.identity)
        size = 4 if self.family == socket.AF_INET else 16
        on_loopback = all(ipaddress.ip_address(end[:size]).is_loopback for end in (near, far))
        return on_loopback and (near_port in ports or far_port in ports)


class Cutter:
    """Touches only established loopback sockets of one process tree, with an end in `ports`."""

    def __init__(self, ports: range, seed: str) -> None:
        self.ports = ports
        self.cuts = 0
        self.method = "reset"
        self._random = random.Random(seed)

    def cut(self, root: int) -> None:
        """Cuts one connection or all, of `root` (an unreaped child) and its descendants."""
        holders = sockets_of(root)
        ours = [c for c in established() if c.inode in holders and c.is_on_loopback_in(self.ports)]
        self._random.shuffle(ours)
        for connection in ours[: self._random.choice((1, len(ours)))]:
            try:
                self._end(connection, *holders[connection.inode])
            except OSError as error:
                # The socket has closed meanwhile, perhaps because its other end was cut.
                gone = (errno.ENOENT, errno.ESTALE, errno.ESRCH, errno.EBADF, errno.ENOTCONN)
                if error.errno not in gone:
                    raise
            else:
                self.cuts += 1

    def _end(self, connection: Connection, pid: int, descriptor: int) -> None:
        if self.method == "reset":
            try:
                ask(SOCK_DESTROY, NLM_F_ACK, connection.family, connection.identity)
                return
            except OSError as error:
                # This needs CAP_NET_ADMIN, and a kernel with CONFIG_INET_DIAG_DESTROY.
                if error.errno not in (errno.EPERM, errno.EOPNOTSUPP):
                    raise
                self.method = "shutdown"
        with open(borrow(pid, descriptor), "rb", buffering=0) as copy:
            if os.fstat(copy.fileno()).st_ino != connection.inode:
                raise OSError(errno.ESTALE, "the descriptor names something else by now")
            with socket.socket(fileno=os.dup(copy.fileno())) as stream:
                stream.shutdown(socket.SHUT_RDWR)


def established() -> Iterator[Connection]:
    for family in (socket.AF_INET, socket.AF_INET6):
        for answer in ask(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, family, b""):
            yield Connection(*ANSWER.unpack_from(answer))


def ask(kind: int, flags: int, family: int, identity: bytes) -> list[bytes]:
    """Sends one request about established TCP sockets, and returns the answers."""
    request = REQUEST.pack(family, socket.IPPROTO_TCP, 1 << TCP_ESTABLISHED, identity)
    header = HEADER.pack(HEADER.size + REQUEST.size, kind, NLM_F_REQUEST | flags, 0, 0)
    answers: list[bytes] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(5)
        kernel.send(header + request)
        while True:
            data = kernel.recv(1 << 16)
            while data:
                length, answer_kind, *_ = HEADER.unpack_from(data)
                body, data = data[HEADER.size : length], data[(length + 3) & ~3 :]
                if answer_kind in (NLMSG_ERROR, NLMSG_DONE):
                    if code := -struct.unpack_from("=i", body)[0]:
                        raise OSError(code, os.strerror(code))
                    return answers
                answers.append(body)


def sockets_of(root: int) -> dict[int, tuple[int, int]]:
    """Returns a process and its descriptor for the inode of each socket in a process tree."""
    holders = {}
    for pid in process_tree(root):
        # Processes and descriptors end while we look.
        with suppress(FileNotFoundError, ProcessLookupError, PermissionError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    if (target := os.readlink(link)).startswith("socket:["):
                        holders[int(target[len("socket:[") : -1])] = (pid, int(link.name))
    return holders


def process_tree(root: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            after_command = Path("/proc", name, "stat").read_bytes().rpartition(b")")[2]
            children.setdefault(int(after_command.split()[1]), []).append(int(name))
    tree = [root]
    for pid in tree:
        tree.extend(children.pop(pid, []))
    return tree


def borrow(pid: int, descriptor: int) -> int:
    """Returns a copy of another process's descriptor."""
    process = os.pidfd_open(pid)
    try:
        copy: int = ctypes.CDLL(None, use_errno=True).syscall(
            SYS_PIDFD_GETFD, process, descriptor, 0
        )
        if copy < 0:
            code = ctypes.get_errno()
            raise OSError(code, f"pidfd_getfd: {os.strerror(code)}")
        return copy
    finally:
        os.close(process)
