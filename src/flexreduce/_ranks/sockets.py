"""Opens the host channel: for each hop k, a TCP connection to the rank 2^k after this one."""

import hmac
import selectors
import socket
import struct
import time
from contextlib import ExitStack, suppress

from flexreduce._ranks.address import own_address
from flexreduce._ranks.peers import Peers

_PATIENCE_SECONDS = 10.0
# A host that loses power closes no socket. The kernel probes an idle link, and gives it up after
# a minute without an answer. A peer's kernel answers even while its process is busy or stopped.
_IDLE_SECONDS, _PROBE_SECONDS, _PROBES = 20, 5, 8


def _accept(
    listener: socket.socket, greetings: list[bytes], stack: ExitStack
) -> list[socket.socket]:
    """The connections that send these greetings. Any other connection is ignored."""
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
        link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE_SECONDS)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, _PROBES)
    return [link.detach() for link in links]


def open_links(peers: Peers, secret: bytes, is_one_host: bool) -> tuple[list[int], list[int]] | str:
    """The outgoing and incoming descriptors by hop or, on every rank, why one rank has none."""
    strides = [1 << hop for hop in range((peers.size - 1).bit_length())]

    def greeting(sender: int, stride: int) -> bytes:
        return secret + struct.pack("!II", sender % peers.size, stride)

    with ExitStack() as stack:
        problem, endpoint = None, None
        try:
            address = own_address(is_one_host)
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
