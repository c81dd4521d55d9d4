"""How ranks refer to a sharded model, and check that they mean the same one."""

import itertools
import json
import weakref
import zlib
from collections import Counter
from typing import TYPE_CHECKING, cast

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.distributed.tensor import DTensor

from flexreduce.errors import SyncError
from flexreduce.sharded._channel import MeshChannel, ranks_of

if TYPE_CHECKING:
    from flexreduce.sharded._state import State

_calls_by_ranks: Counter[frozenset[int]] = Counter()
_STATES: weakref.WeakValueDictionary[tuple[str, frozenset[int]], "State"]
_STATES = weakref.WeakValueDictionary()


def register(state: "State", mesh: DeviceMesh) -> str:
    """Returns a key that is the same on all ranks, even if some have sharded other models too."""
    ranks = ranks_of(mesh)
    _calls_by_ranks[ranks] += 1
    key = f"{len(ranks)}.{_calls_by_ranks[ranks]}"
    _STATES[key, ranks] = state
    return key


def _parameters(root: "State") -> list[FSDPParam]:
    return [param for unit in root.units for param in unit.fsdp_params]


def _mesh_of(param: FSDPParam) -> DeviceMesh:
    """It includes the dimensions of tensor parallelism."""
    return cast(DTensor, param.sharded_param).device_mesh


def widest_mesh(root: "State") -> tuple[DeviceMesh, frozenset[int]]:
    """The mesh that holds all ranks with a part of this model, and those ranks."""
    names = {_mesh_of(param): param._param_fqn for param in _parameters(root)}
    widest = max([root.mesh, *names], key=DeviceMesh.size)
    ranks = ranks_of(widest)
    for mesh, name in names.items():
        if not ranks_of(mesh) <= ranks:
            raise SyncError(
                f"on rank {dist.get_rank()}, '{name}' is sharded over ranks "
                f"{sorted(ranks_of(mesh))} and other parameters over {sorted(ranks)}. "
                "flexreduce.fully_shard needs one mesh that contains the others: give the root "
                "module a mesh of all those ranks"
            )
    return widest, ranks


def _describe(root: "State", ranks: frozenset[int]) -> list[str]:
    """What must be the same on all ranks. Different sub-meshes may hold different experts."""
    is_everywhere = {mesh: ranks_of(mesh) == ranks for mesh in map(_mesh_of, _parameters(root))}
    return [
        f"'{p._param_fqn}' of shape {tuple(p.sharded_param.shape)} in unit {number}"
        if is_everywhere[_mesh_of(p)]
        else f"a parameter on a sub-mesh in unit {number}"
        for number, state in enumerate(root._state_ctx.all_states)
        for group in state._fsdp_param_groups
        for p in group.fsdp_params
    ]


def find_on_every_rank(key: str, channel: MeshChannel) -> "State":
    """A collective. It initialises the model on the ranks that have not run it."""
    states = (s for (k, ranks), s in _STATES.items() if k == key and ranks <= channel.ranks)
    root = next(states, None)
    if root is not None:
        root._lazy_init()
    mine = _describe(root, channel.ranks) if root is not None and root._is_root else ["no model"]
    if len(channel.exchange(str(zlib.crc32(repr(mine).encode())))) > 1:
        everyone = sorted(map(json.loads, channel.exchange(json.dumps([dist.get_rank(), mine]))))
        first_rank, first = everyone[0]
        rank, other = next(each for each in everyone if each[1] != first)
        pairs = itertools.zip_longest(first, other, fillvalue="no more parameters")
        ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
        channel.give_up(
            f"the ranks have sharded different models: where rank {first_rank} has {ours}, rank "
            f"{rank} has {theirs}. Every rank must build the same models, and call fully_shard on "
            "the same modules in the same order"
        )
    assert root is not None
    return root
