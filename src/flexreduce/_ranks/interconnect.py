"""Finds what connects the cards of one host. csrc/transport/prices.cpp says what that changes."""

import ctypes
from typing import TYPE_CHECKING

import torch

from flexreduce._build import load
from flexreduce._ranks.peers import Peers

if TYPE_CHECKING:
    from flexreduce._C import Interconnect

_NVLINK_CAPABILITY, _SUPPORTED = 2, 0  # Of NVML's nvmlGpuP2PCapsIndex_t and nvmlGpuP2PStatus_t.


def _has_nvlink(own: str, others: set[str]) -> bool | None:
    """Cards go by UUID, since a rank may see only its own. None means that NVML cannot say."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:  # A container need not have it.
        return None
    handles = {uuid: ctypes.c_void_p() for uuid in (own, *others)}
    failures = [nvml.nvmlInit_v2()]
    for uuid, handle in handles.items():
        failures.append(
            nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.byref(handle))
        )
    statuses = {uuid: ctypes.c_int() for uuid in others}
    for uuid, status in statuses.items() if not any(failures) else ():
        pair = handles[own], handles[uuid]
        failures.append(
            nvml.nvmlDeviceGetP2PStatus(*pair, _NVLINK_CAPABILITY, ctypes.byref(status))
        )
    return None if any(failures) else all(each.value == _SUPPORTED for each in statuses.values())


def find_on_one_host(peers: Peers) -> "Interconnect":
    """A collective on CUDA, with the same result on every rank."""
    kinds = load().Interconnect
    if peers.comm_device.type != "cuda" or not torch.version.cuda:
        return kinds.ONE_HOST  # type: ignore[no-any-return]
    own = str(torch.cuda.get_device_properties(peers.comm_device).uuid)
    cards = set(peers.gather(own))
    answers = peers.gather(_has_nvlink(own, cards - {own}) if len(cards) == peers.size else None)
    found = kinds.NVLINK if all(answers) else kinds.PCIE
    return kinds.ONE_HOST if None in answers else found  # type: ignore[no-any-return]
