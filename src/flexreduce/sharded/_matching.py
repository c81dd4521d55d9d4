"""Checks that the ranks mean the same model, and finds the ranks that hold it."""

import itertools
import json
import zlib

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from flexreduce._torch.fsdp_state import ModuleState
from flexreduce._torch.fsdp_unit import named_shards
from flexreduce.errors import SyncError
from flexreduce.sharded._channel import MeshChannel, ranks_of


def widest_mesh(root: ModuleState, root_mesh: DeviceMesh) -> DeviceMesh:
    """The mesh that holds all ranks with a part of this model."""
    shards = (each for state in root.states_of_model() for each in named_shards(state))
    names = {shard.device_mesh: name for name, shard in shards}
    widest = max([root_mesh, *names], key=DeviceMesh.size)
    for mesh, name in names.items():
        if not ranks_of(mesh) <= ranks_of(widest):
            raise SyncError(
                f"on rank {dist.get_rank()}, '{name}' is sharded over ranks "
                f"{sorted(ranks_of(mesh))} and other parameters over {sorted(ranks_of(widest))}. "
                "flexreduce.fully_shard needs one mesh that contains the others: give the root "
                "module a mesh of all those ranks"
            )
    return widest


def _describe(root: ModuleState, ranks: frozenset[int]) -> list[str]:
    """What must be the same on all ranks. Different sub-meshes may hold different experts."""
    states = enumerate(root.states_of_model())
    rows = [(number, *each) for number, state in states for each in named_shards(state)]
    meshes = {shard.device_mesh for _, _, shard in rows}
    whole_meshes = {mesh for mesh in meshes if ranks_of(mesh) == ranks}
    lines = [
        f"'{name}' of shape {tuple(shard.shape)} in unit {number}"
        if shard.device_mesh in whole_meshes
        else f"parameters on a sub-mesh in unit {number}"
        for number, name, shard in rows
    ]
    return list(dict.fromkeys(lines))


def check_same_on_every_rank(root: ModuleState | None, channel: MeshChannel) -> None:
    """An exchange. It initialises the model on the ranks that have not run it."""
    is_root = root is not None and root.states_of_model()[0] is root
    mine = _describe(root, channel.ranks) if root and is_root else ["no model"]
    if len(channel.exchange(str(zlib.crc32(repr(mine).encode())))) == 1:
        return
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
