"""Opens the host channel: for each hop k, a TCP connection to the rank 2^k after this one."""

import fcntl
import hmac
import ipaddress
import os
import selectors
import socket
import struct
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import torch.distributed as dist

from flexreduce._connect.peers import Peers

_PATIENCE_SECONDS = 10.0
_SIOCGIFADDR = 0x8915


def _interface_address(name: str) -> str:
    with socket.socket() as probe, suppress(OSError):
        reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
        return socket.inet_ntoa(reply[20:24])
    for line in Path("/proc/net/if_inet6").read_text().splitlines():
        address = ipaddress.IPv6Address(int(line.split()[0], 16))
        if line.split()[-1] == name and not address.is_link_local:
            return str(address)
    raise OSError(f"no address on interface {name}")


def _address_towards(host: str) -> str:
    family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # Only looks up the route: nothing is sent.
        return str(probe.getsockname()[0])


def _store_host() -> str | None:
    store = dist.distributed_c10d._get_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else os.environ.get("MASTER_ADDR")


def _own_address(is_one_host: bool) -> str:
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return _interface_address(chosen.split(",")[0])
    if is_one_host:
        return "127.0.0.1"
    for host in filter(None, [_store_host(), socket.gethostname()]):
        with suppress(OSError):
            if not ipaddress.ip_address(address := _address_towards(host)).is_loopback:
                return address
    for route in Path("/proc/net/route").read_text().splitlines():
        if route.split()[1] == "00000000":
            return _interface_address(route.split()[0])
    raise OSError("no address but loopback")


def _accept(
    listener: socket.socket, greetings: list[bytes], stack: ExitStack
) -> list[socket.socket]:
    """The connections that send these greetings. A stranger's neither counts nor holds them up."""
    accepted: dict[int, socket.socket] = {}
    deadline = time.monotonic() + _PATIENCE_SECONDS
    selector = stack.enter_context(selectors.PollSelector())
    selector.register(listener, selectors.EVENT_READ)
    while len(accepted) < len(greetings):
        if (left := deadline - time.monotonic()) <= 0:
            raise OSError(f"no connection arrived at {listener.getsockname()[0]}")
        for key, _ in selector.select(left):
            if key.fileobj is listener:
                link = stack.enter_context(listener.accept()[0])
                link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, len(greetings[0]))
                selector.register(link, selectors.EVENT_READ, link)
                continue
            selector.unregister(link := key.data)
            with suppress(OSError):
                heard = link.recv(len(greetings[0]), socket.MSG_DONTWAIT)
                link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
                for hop, greeting in enumerate(greetings):
                    if hmac.compare_digest(heard, greeting):
                        accepted[hop] = link
    return [accepted[hop] for hop in range(len(greetings))]


def _hand_over(links: list[socket.socket]) -> list[int]:
    for link in links:
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return [link.detach() for link in links]


def open_links(peers: Peers, secret: bytes, is_one_host: bool) -> tuple[list[int], list[int]] | str:
    """The outgoing and incoming descriptors by hop or, on every rank, why one rank has none."""
    strides = [1 << hop for hop in range((peers.size - 1).bit_length())]

    def greeting(sender: int, stride: int) -> bytes:
        return secret + struct.pack("!II", sender % peers.size, stride)

    with ExitStack() as stack:
        problem, endpoint = None, None
        try:
            address = _own_address(is_one_host)
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = stack.enter_context(socket.create_server((address, 0), family=family))
            endpoint = listener.getsockname()[:2]
        except OSError as error:
            problem = str(error)
        endpoints = peers.gather(endpoint)
        outgoing, incoming = [], []
        if all(endpoints):
            try:
                for stride in strides:
                    host, port = endpoints[(peers.rank + stride) % peers.size]
                    link = socket.create_connection((host, port), _PATIENCE_SECONDS)
                    outgoing.append(stack.enter_context(link))
                    link.sendall(greeting(peers.rank, stride))
                awaited = [greeting(peers.rank - stride, stride) for stride in strides]
                incoming = _accept(listener, awaited, stack)
            except OSError as error:
                problem = str(error)
        return peers.first_problem(problem) or (_hand_over(outgoing), _hand_over(incoming))
