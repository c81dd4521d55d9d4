"""The parameters and buffers that `expert_groups` gives a group of their own."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Set
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from flexreduce._build import load
from flexreduce._ranks.peers import global_ranks
from flexreduce._replicated import expert_agreement
from flexreduce._replicated.expert_agreement import Entry, Place, Ranks
from flexreduce._replicated.parameters import ParameterScan
from flexreduce._torch import dtensors

if TYPE_CHECKING:
    from flexreduce._C import ExpertSetup

ExpertGroups = Mapping[Any, dist.ProcessGroup | DeviceMesh]
_MOST_NAMED = 6


class Indices(NamedTuple):
    """The reducer's parameters, in an order that all ranks share."""

    named: list[tuple[str, Tensor]]  # One that stands for another group's expert has no name.
    slotted: list[int]
    setup: "ExpertSetup"


def describe_form(tensor: Tensor) -> str:
    shape = list(dtensors.local_shard(tensor).shape)
    return f"{tensor.dtype} {shape}{dtensors.describe_shard(tensor)}"


class Experts:
    def __init__(self, module: nn.Module, ignored: Set[str], given: ExpertGroups) -> None:
        """It keeps what is wrong with `given` for `agree`, which raises that on every rank."""
        self.example = ""  # The name of some rank's expert, once the ranks have agreed.
        self.groups: dict[Ranks, dist.ProcessGroup] = {}  # This rank's, in order of partition.
        self._complaint = ""
        self._by_name: dict[str, Ranks] = {}
        self._by_prefix: dict[str, Ranks] = {}
        self._tensors: dict[str, Tensor] = {}  # Until the ranks have agreed.
        if given:
            self._read(module, ignored, given)

    def _read(self, module: nn.Module, ignored: Set[str], given: ExpertGroups) -> None:
        everything = chain(
            module.named_modules(), module.named_parameters(), module.named_buffers()
        )
        names = {id(each): name for name, each in everything}
        for key, value in given.items():
            if id(key) not in names:
                return self._complain(
                    f"has a key of type {type(key).__name__} that is no part of the module. Its "
                    "keys are the module's own submodules or parameters"
                )
            is_module = isinstance(key, nn.Module)
            own = chain(key.parameters(), key.buffers()) if is_module else [key]
            tensors = {names[id(each)]: each for each in own if names[id(each)] not in ignored}
            group = (
                value.get_group() if isinstance(value, DeviceMesh) and value.ndim == 1 else value
            )
            if not isinstance(group, dist.ProcessGroup):  # `new_group` gives others a number.
                return self._complain(
                    f"gives {next(iter(tensors), names[id(key)])!r} the value {value!r}. Pass the "
                    "process group or 1-D device mesh of this rank and those with the same experts"
                )
            ranks = tuple(global_ranks(group))
            self.groups.setdefault(ranks, group)
            self._tensors |= tensors
            if is_module:
                self._by_prefix[f"{names[id(key)]}.".lstrip(".")] = ranks
            for name in tensors:
                if (earlier := self._by_name.setdefault(name, ranks)) != ranks:
                    return self._complain(
                        f"gives {name!r} two groups, {list(earlier)} and {list(ranks)}. Keep one"
                    )

    def _complain(self, text: str) -> None:
        self._complaint = f"expert_groups on rank {dist.get_rank()} {text}"

    def ranks_of(self, name: str) -> Ranks | None:
        """None for a parameter or buffer that all of the wrapper's ranks hold."""
        if not self._by_prefix or name in self._by_name:
            return self._by_name.get(name)
        prefixes = (name[: at + 1] for at in range(-1, len(name)) if at < 0 or name[at] == ".")
        return next(filter(None, map(self._by_prefix.get, prefixes)), None)

    def agree(
        self,
        exchange: Callable[[str], str],
        rank: int,
        scan: ParameterScan,
        group: dist.ProcessGroup,
        comm_device: torch.device,
    ) -> Indices:
        """An exchange. `group` is the wrapper's."""
        others, mine = self._sort(scan)
        experts = expert_agreement.exchange_experts(exchange, rank, mine, self._complaint)
        self.example = next((entries[0].name for entries in experts.values()), "")
        partitions = expert_agreement.into_partitions(experts)
        own = [next((ranks for ranks in groups if rank in ranks), ()) for groups in partitions]
        self.groups = {ranks: self.groups[ranks] for ranks in own if ranks}
        places = expert_agreement.find_places(experts, partitions)

        named: list[tuple[str, Tensor]] = []
        slotted, by_index = [], {}
        has_slot = {scan.named[at][0] for at in scan.dense_trainable}
        # Another parameter comes after the experts that have as many others before them.
        of_others = [Place(at, len(partitions) + 1, "", 0) for at in range(len(others))]
        for place in sorted([*places, *of_others]):
            if place not in places:
                slotted += [len(named)] if others[place.others_before][0] in has_slot else []
                named.append(others[place.others_before])
                continue
            entries, ranks = places[place], own[place.partition - 1]
            slotted += [len(named)] if any(each.has_slot for each in entries.values()) else []
            number = [(), *partitions[place.partition - 1]].index(ranks)
            most = max(each.elements for each in entries.values())
            by_index[len(named)] = load().Expert(place.partition, number, most)
            name = entries[ranks].name if ranks in entries else ""
            named.append((name, self._tensors[name] if name else _empty(place.kind, comm_device)))
        self._tensors = {}
        # A rank that is in no group of a partition has number 0 there, and nothing to sum.
        groups = [self.groups.get(ranks, group) for ranks in own]
        most_groups = max(map(len, partitions), default=0) + 1
        return Indices(named, slotted, load().ExpertSetup(by_index, most_groups, groups))

    def _sort(
        self, scan: ParameterScan
    ) -> tuple[list[tuple[str, Tensor]], dict[Ranks, list[Entry]]]:
        """Returns the parameters that are no experts, and this rank's experts by group."""
        others: list[tuple[str, Tensor]] = []
        entries, slotted = {}, set(scan.dense_trainable)
        for at, (name, tensor) in enumerate(scan.named):
            if name not in self._by_name:
                others.append((name, tensor))
                continue
            shard, dtype = dtensors.local_shard(tensor), tensor.grad_dtype or tensor.dtype
            kind = f"{str(dtype).removeprefix('torch.')} {tensor.device.type}"
            form = f"{describe_form(tensor)} on {tensor.device.type}"
            form += "" if shard.is_contiguous() else f", with strides {list(shard.stride())}"
            form += "" if at in slotted else ", frozen or sparse"
            elements = shard.numel() * (1 + dtype.is_complex)
            entries[name] = Entry(name, form, kind, len(others), elements, at in slotted)
        mine: dict[Ranks, list[Entry]] = {}
        for name in [*entries, *sorted(self._by_name.keys() - entries.keys())]:
            entry = entries.get(name) or Entry(name, describe_form(self._tensors[name]))
            mine.setdefault(self._by_name[name], []).append(entry)
        return others, mine

    def split(
        self, named: Iterable[tuple[str, Tensor]]
    ) -> tuple[list[tuple[str, Tensor]], dict[Ranks, list[tuple[str, Tensor]]]]:
        """Returns those that are no experts, and the experts by group, in order of partition."""
        others: list[tuple[str, Tensor]] = []
        by_group: dict[Ranks, list[tuple[str, Tensor]]] = {ranks: [] for ranks in self.groups}
        for name, tensor in named:
            by_group.get(self.ranks_of(name) or (), others).append((name, tensor))
        return others, by_group

    def refuse_added(self, scan: ParameterScan) -> None:
        for name, _ in scan.named if self._by_prefix else ():
            if name not in self._by_name and self.ranks_of(name):
                raise ValueError(
                    f"parameter {name!r} on rank {dist.get_rank()} was added to a module of "
                    "expert_groups after wrapping. Add it before, or wrap the model again"
                )

    def refuse(self, what: str, why_and_cure: str) -> None:
        if self.example:
            raise ValueError(
                f"FlexDDP on rank {dist.get_rank()} does not support {what} with expert_groups, "
                f"which is set for {self.example!r}: {why_and_cure}"
            )


def _empty(kind: str, comm_device: torch.device) -> Tensor:
    dtype, device_type = kind.split()
    device = comm_device if device_type == comm_device.type else torch.device(device_type)
    return torch.empty(0, dtype=getattr(torch, dtype), device=device)


def warn_of_marked_parameters(named: Iterable[tuple[str, Tensor]]) -> None:
    """`named` have no group. Megatron and DeepSpeed mark their experts in this way."""
    if marked := [repr(name) for name, each in named if getattr(each, "allreduce", True) is False]:
        more = f" and {len(marked) - _MOST_NAMED} more" if len(marked) > _MOST_NAMED else ""
        warnings.warn(
            f"flexreduce: on rank {dist.get_rank()}, {', '.join(marked[:_MOST_NAMED])}{more} are "
            "marked allreduce = False, but are not in expert_groups. So they start from the first "
            "rank's values, and are averaged over all ranks. If they are experts, pass "
            "expert_groups={experts: group of the ranks that hold the same ones}.",
            RuntimeWarning,
            stacklevel=2,
        )
