"""Chooses the address on which this rank's peers reach its host channel."""

import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from flexreduce._torch import groups

_SIOCGIFFLAGS, _SIOCGIFADDR = 0x8913, 0x8915
_IFF_RUNNING = 0x40


def _ask_interface(name: str, request: int) -> bytes:
    with socket.socket() as probe:
        return fcntl.ioctl(probe, request, struct.pack("256s", name.encode()))[16:]


def _is_running(name: str) -> bool:
    return bool(struct.unpack_from("H", _ask_interface(name, _SIOCGIFFLAGS))[0] & _IFF_RUNNING)


def _ipv4_address(name: str) -> str | None:
    with suppress(OSError):
        return socket.inet_ntoa(_ask_interface(name, _SIOCGIFADDR)[4:8])
    return None


def _ipv6_address(name: str) -> str | None:
    with suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            address = ipaddress.IPv6Address(int(line.split()[0], 16))
            if line.split()[-1] == name and not address.is_link_local:
                return str(address)
    return None


def _interface_address(name: str) -> str:
    if address := _ipv4_address(name) or _ipv6_address(name):
        return address
    raise OSError(f"no address on interface {name}")


def select_interfaces(choice: str, names: Iterable[str]) -> list[str]:
    """`choice` is NCCL_SOCKET_IFNAME: prefixes, after ^ to exclude them, or = for whole names."""
    excludes, choice = choice.startswith("^"), choice.removeprefix("^")
    is_exact, choice = choice.startswith("="), choice.removeprefix("=")
    entries = tuple(entry.partition(":")[0] for entry in choice.split(",") if entry)
    return [
        name
        for name in names
        if (name in entries if is_exact else name.startswith(entries)) != excludes
    ]


def _address_chosen_for_nccl() -> str | None:
    choice, family = os.environ.get("NCCL_SOCKET_IFNAME"), os.environ.get("NCCL_SOCKET_FAMILY")
    if not choice:
        return None
    names = select_interfaces(choice, (name for _, name in sorted(socket.if_nameindex())))
    readers = {"AF_INET": [_ipv4_address], "AF_INET6": [_ipv6_address]}
    for read in readers.get(family or "", [_ipv4_address, _ipv6_address]):
        for address in map(read, filter(_is_running, names)):
            # A list of exclusions often lets loopback through, and no other host can reach that.
            if address and not ipaddress.ip_address(address).is_loopback:
                return address
    return None


def _address_towards(host: str) -> str:
    family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # Only looks up the route: nothing is sent.
        return str(probe.getsockname()[0])


def _store_host() -> str | None:
    server = groups.tcp_store_under(groups.default_store())
    return server.host if server else os.environ.get("MASTER_ADDR")


def own_address(is_one_host: bool) -> str:
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        return _interface_address(chosen.split(",")[0])
    if is_one_host:
        return "127.0.0.1"
    # A job on Gloo may inherit a cluster's setting for NCCL, and then it may match nothing.
    if chosen := _address_chosen_for_nccl():
        return chosen
    for host in filter(None, [_store_host(), socket.gethostname()]):
        with suppress(OSError):
            if not ipaddress.ip_address(address := _address_towards(host)).is_loopback:
                return address
    for route in Path("/proc/net/route").read_text().splitlines():
        if route.split()[1] == "00000000":
            return _interface_address(route.split()[0])
    raise OSError("no address but loopback")
