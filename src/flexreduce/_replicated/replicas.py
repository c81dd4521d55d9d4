"""Makes the ranks' models equal, and checks that they are."""

import ctypes
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from flexreduce._replicated.experts import Experts, Indices
from flexreduce._replicated.options import Options
from flexreduce._replicated.parameters import is_dispatch_subclass
from flexreduce._torch.dtensors import local_shard
from flexreduce.errors import SyncError

if TYPE_CHECKING:
    from flexreduce._C import Wrapper

Descriptions = Sequence[Sequence[str]]  # A label and a description for each tensor.


def _first_difference(core: "Wrapper", rank: int, mine: Descriptions) -> list[str] | None:
    """The earliest entry that differs between the first rank and another, the same on all ranks.

    It is the first rank's name, label and description, followed by the other's.
    """
    me = core.rank_name
    first, theirs = json.loads(core.exchange_least(json.dumps([me, mine]) if rank == 0 else ""))
    complaint = ""
    for at, (expected, own) in enumerate(zip_longest(theirs, mine, fillvalue=("", ""))):
        if list(expected) != list(own):
            complaint = json.dumps([f"{at:09} {rank:09}", first, *expected, me, *own])
            break
    heard = core.exchange_least(complaint)
    return json.loads(heard)[1:] if heard else None


def describe_model(
    core: "Wrapper", indices: Indices, experts: Experts, options: Options
) -> Descriptions:
    """All that the first layout of the buckets depends on."""
    slotted, signatures = set(indices.slotted), core.signatures()
    forms = [
        ("the argument bucket_cap_mb", f"{list(options.bucket_bytes) or None} bytes"),
        ("the argument reduce_dtype", str(options.reduce_dtype)),
    ]
    for at, (name, _) in enumerate(indices.named):
        if name and not experts.ranks_of(name):
            form = signatures[at] + ("" if at in slotted else ", frozen or sparse")
        else:  # Each group has compared the rest of its own experts.
            form = f"an expert on {signatures[at].partition(' on ')[2]}"
        forms.append((f"parameter {name!r}", form))
    return forms


def check_same_model(core: "Wrapper", rank: int, mine: Descriptions) -> None:
    """Like DDP, this matches tensors by position, so the ranks' names for them may differ."""
    if not _first_difference(core, rank, [("", form) for _, form in mine]):
        return
    difference = _first_difference(core, rank, mine)
    assert difference is not None
    first, label, form, other, other_label, other_form = difference
    if label == other_label:
        detail = f"{label} appears not to match: {form} on {first}, and {other_form} on {other}"
    else:
        theirs = f"{label} ({form})" if label else "nothing"
        ours = f"{other_label} ({other_form})" if other_label else "nothing"
        detail = f"{first} has {theirs} where {other} has {ours}"
    cure = (
        "Build the model alike on every rank, and put experts in expert_groups. Other tensors that "
        "differ belong in its _ddp_params_and_buffers_to_ignore"
    )
    if "(shard " in form and label == other_label:
        cure = (
            "Pass the data-parallel ranks, which hold the same shard, as process_group, or for an "
            "expert in expert_groups. To shard over those ranks, use flexreduce.fully_shard"
        )
    raise SyncError(f"FlexDDP expects same model across all ranks, but {detail}. {cure}")


def check_same_copy(core: "Wrapper", rank: int, position: int, count: int) -> None:
    """Copies of one wrapper look alike, so only their order can show that ranks have mixed them up.

    A rank may have copies of its own, and then its order says nothing.
    """
    if _first_difference(core, rank, [("", str(count))]):
        return
    if difference := _first_difference(core, rank, [("", str(position + 1))]):
        first, _, theirs, other, _, ours = difference
        raise SyncError(
            f"of {count} copies of one wrapper, {first} is using number {theirs} and {other} "
            f"number {ours}. Every rank must use them for the first time in the same order"
        )


def _digest(tensor: torch.Tensor) -> str:
    tensor = local_shard(tensor)
    if is_dispatch_subclass(tensor):
        plain = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
        tensor = plain.copy_(tensor.detach())
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    memory = (ctypes.c_char * plain.nbytes).from_address(plain.data_ptr())
    return hashlib.sha256(memory).hexdigest()[:32]


def check_same_values(
    core: "Wrapper", rank: int, parameters: Iterable[tuple[str, torch.Tensor]], experts: Experts
) -> None:
    others, by_group = experts.split(parameters)
    drifted = ""
    if difference := _first_difference(core, rank, [(name, _digest(t)) for name, t in others]):
        first, name, _, other, other_name, _ = difference
        drifted = f"parameter {name or other_name!r} differs between {first} and {other}"
    elif experts.example:
        mine = (
            f"parameter {name!r} differs within the expert group {list(ranks)}\t{_digest(tensor)}\n"
            for ranks, named in by_group.items()
            for name, tensor in named
        )
        heard = Counter(
            line.split("\t")[0] for line in core.exchange_lines("".join(mine)).splitlines()
        )
        drifted = next((text for text, digests in heard.items() if digests > 1), "")
    if drifted:
        raise SyncError(
            f"the replicas have drifted: {drifted}. Look for a backward that bypassed the wrapper "
            "or ran under no_sync(), and for an update that only some ranks made"
        )


def copy_experts_from_first_ranks(
    experts: Experts,
    named: Iterable[tuple[str, torch.Tensor]],
    comm_device: torch.device,
    bucket_bytes: int,
) -> list[torch.Tensor]:
    """A collective on each expert group. Returns the tensors that are no experts."""
    others, by_group = experts.split(named)
    for ranks, own in by_group.items():
        if len(ranks) > 1:
            tensors = [tensor.detach() for _, tensor in own]
            copy_from_rank(experts.groups[ranks], comm_device, tensors, bucket_bytes, 0)
    return [tensor for _, tensor in others]


# pybind11 skips a Python group's own `broadcast` while a function of that name has the group as its
# first argument, so this one has another name.
def copy_from_rank(
    group: dist.ProcessGroup,
    comm_device: torch.device,
    tensors: Sequence[torch.Tensor],
    bucket_bytes: int,
    source: int,
) -> None:
    """NCCL carries no CPU tensor, and a bound group serves one GPU, so some are copied first."""
    tensors = [local_shard(each) for each in tensors]
    serves_every_card = group.bound_device_id is None
    carried = [
        each if serves_every_card and each.device.type == comm_device.type else each.to(comm_device)
        for each in tensors
    ]
    if carried:
        dist._broadcast_coalesced(group, carried, bucket_bytes, source)
    for tensor, copy in zip(tensors, carried, strict=True):
        if copy is not tensor:
            tensor.detach().copy_(copy)
