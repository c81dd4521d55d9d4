"""Gives every rank of one host the same file in /dev/shm.

The file never has a name, so nothing is left after any kind of death. Rank 0 passes its descriptor
over a Unix socket, to its own user only, and receiving it proves that a rank is on this host.
"""

import os
import socket
import struct
import warnings
from contextlib import ExitStack
from typing import TYPE_CHECKING

from flexreduce._ranks.peers import Peers

if TYPE_CHECKING:
    from flexreduce._C import Wrapper

FOLDER = "/dev/shm"
_MIB = 1 << 20
_PATIENCE_SECONDS = 10.0


def identity() -> str | None:
    try:
        return f"{os.stat(FOLDER).st_dev} {os.getuid()}"
    except OSError:
        return None


def warn_unavailable(reason: str) -> None:
    warnings.warn(
        f"flexreduce cannot use shared memory ({reason}), so gradients go through the process "
        f"group, which is slower. Enlarge {FOLDER} (docker run --shm-size), or set "
        "FLEXREDUCE_SHM=0 to choose this.",
        RuntimeWarning,
        stacklevel=2,
    )


def _create(ranks: int, bucket_bytes: int, stack: ExitStack) -> int:
    space = os.statvfs(FOLDER)
    free, needed = space.f_bavail * space.f_frsize, ranks * (bucket_bytes + _MIB)
    if space.f_blocks and free < needed:
        raise OSError(f"{FOLDER} has {free // _MIB} MB free and {needed // _MIB} MB are needed")
    descriptor = os.open(FOLDER, os.O_TMPFILE | os.O_EXCL | os.O_RDWR, 0o600)
    stack.callback(os.close, descriptor)
    # Only touched pages take memory. The rest is room for relayouts and for a growing model.
    os.ftruncate(descriptor, ranks * (8 * (bucket_bytes // _MIB) + 4096) * _MIB)
    return descriptor


def _is_same_user(link: socket.socket) -> bool:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("3I"))
    return bool(struct.unpack("3I", credentials)[1] == os.geteuid())


def _give(listener: socket.socket, descriptor: int, takers: int) -> None:
    while takers:
        with listener.accept()[0] as link:
            if _is_same_user(link):
                socket.send_fds(link, [b"!"], [descriptor])
                takers -= 1


def _take(link: socket.socket, name: str) -> int:
    link.connect(f"\0{name}")
    descriptors = socket.recv_fds(link, 1, 1)[1] if _is_same_user(link) else []
    if not descriptors:
        raise OSError("rank 0 passed no descriptor")
    os.set_inheritable(descriptors[0], False)
    return descriptors[0]


def share(core: "Wrapper", peers: Peers, bucket_bytes: int) -> None:
    """Turns shared memory on for all ranks, or warns once."""
    problem = name = None
    with ExitStack() as stack:
        link = stack.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(_PATIENCE_SECONDS)
        try:
            if peers.rank == 0:
                descriptor = _create(peers.size, bucket_bytes, stack)
                link.bind(f"\0flexreduce-{os.urandom(16).hex()}")
                link.listen(peers.size)
                name = link.getsockname()[1:].decode()
        except OSError as error:
            problem = str(error)
        if name := peers.gather(name)[0]:
            try:
                if peers.rank == 0:
                    _give(link, descriptor, peers.size - 1)
                else:
                    stack.callback(os.close, descriptor := _take(link, name))
                core.use_shared_memory(os.dup(descriptor))
            except (OSError, RuntimeError) as error:
                problem = str(error)
    if problem := peers.first_problem(problem):
        core.use_process_group()
        if peers.rank == 0:
            warn_unavailable(problem)
