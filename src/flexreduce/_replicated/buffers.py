"""Broadcasts a module's buffers, such as BatchNorm's statistics. The C++ side decides when."""

import warnings
import weakref
from typing import TYPE_CHECKING

import torch
from torch.nn.parallel import DistributedDataParallel

from flexreduce._replicated.experts import Experts
from flexreduce._replicated.replicas import copy_experts_from_first_ranks

if TYPE_CHECKING:
    from flexreduce._C import Wrapper

_Form = tuple[str, torch.dtype, torch.Size]


class ModuleBuffers:
    def __init__(self, wrapper: DistributedDataParallel, core: "Wrapper", experts: Experts) -> None:
        self._wrapper, self._core, self._experts = weakref.proxy(wrapper), core, experts
        self._positions: dict[str, str] = {}
        self._compared_forms: list[_Form] | None = None
        self._alike: list[str] = []  # The buffers that had one form on all ranks, in one order.
        self._local_names: set[str] = set()  # The buffers that have ever differed.
        self._reported: set[str] = set()

    def has_hook(self) -> bool:
        return hasattr(self._wrapper, "buffer_hook")

    def are_broadcast_between_rounds(self) -> bool:
        wrapper = self._wrapper
        return bool(wrapper.broadcast_buffers and wrapper.modules_buffers) and not self.has_hook()

    def are_wanted_by_next_forward(self) -> bool:
        return self.are_broadcast_between_rounds() and self._wrapper.require_forward_param_sync

    def note_forward(self) -> None:
        self._core.buffers.are_wanted = self.are_wanted_by_next_forward()

    def set_due(self, are_due: bool) -> None:
        self._core.buffers.are_due = self._core.buffers.are_wanted = are_due

    def match_by_position(self) -> None:
        """For the buffers that the constructor has checked, whose names may differ by rank."""
        others, _ = self._experts.split(self._wrapper.named_module_buffers.items())
        self._positions = {name: f"#{at}" for at, (name, _) in enumerate(others)}

    def have_changed(self) -> bool:
        """Whether this rank's names, types or shapes differ from those that were last compared."""
        return self._read_forms() != self._compared_forms

    def alike_on_all_ranks(self) -> list[tuple[str, torch.Tensor]]:
        """Compares the buffers, which every rank must do. A cache may have grown on only some."""
        forms = self._read_forms()
        labels = {self._label(name): name for name, _, _ in forms}
        own = {
            f"{label}\t{dtype} {list(shape)}"
            for label, (_, dtype, shape) in zip(labels, forms, strict=True)
        }
        own_groups = {"", *map(str, self._experts.groups)}
        anywhere = {line for line in self._unite(own) if line.partition("|")[0] in own_groups}
        differing = {line.partition("\t")[0] for line in self._unite(anywhere - own)}
        self._compared_forms = forms
        self._alike = [labels[label] for label in sorted(labels.keys() - differing)]
        names = {label: name for name, label in self._positions.items()}
        self._local_names |= {
            names.get(key, key) for key in (each.partition("|")[2] for each in differing)
        }
        return self._alike_buffers()

    def _label(self, name: str) -> str:
        """An expert's buffer is compared only within its group."""
        return f"{self._experts.ranks_of(name) or ''}|{self._positions.get(name, name)}"

    @torch.no_grad()
    def copy_from(self, source: int, is_in_backward: bool, may_have_changed: bool) -> None:
        """Unless they `may_have_changed`, every rank has just called `have_changed`."""
        wrapper = self._wrapper
        if self.has_hook():
            wrapper._assign_modules_buffers()
            with torch.autograd._unsafe_preserve_version_counter(tuple(wrapper.modules_buffers)):
                wrapper._sync_module_buffers(source)
            return
        named = self.alike_on_all_ranks() if may_have_changed else self._alike_buffers()
        if is_in_backward:
            named = [(name, buffer.clone()) for name, buffer in named]
        # As in DDP, an earlier forward's graph is not to complain of this write.
        with torch.autograd._unsafe_preserve_version_counter(tuple(each for _, each in named)):
            others = copy_experts_from_first_ranks(
                self._experts, named, wrapper.device, wrapper.broadcast_bucket_size
            )
            wrapper._default_broadcast_coalesced(others, authoritative_rank=source)

    def warn_of_local_buffers(self) -> None:
        """A warning may raise, so this waits until the ranks have finished the broadcast."""
        names = sorted(self._local_names - self._reported)
        self._reported.update(names)
        if names and self._wrapper.process_group.rank() == 0:
            warnings.warn(
                f"flexreduce: the buffers {', '.join(map(repr, names))} have another shape or type "
                "on some rank, or are missing there. While that is so they are not broadcast, and "
                "each rank keeps its own. Other buffers still are, even one that holds their "
                "length. To keep a buffer local for good, list it in the module's "
                "_ddp_params_and_buffers_to_ignore before wrapping.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _read_forms(self) -> list[_Form]:
        self._wrapper._assign_modules_buffers()
        named = self._wrapper.named_module_buffers
        return [(name, buffer.dtype, buffer.shape) for name, buffer in named.items()]

    def _alike_buffers(self) -> list[tuple[str, torch.Tensor]]:
        named = self._wrapper.named_module_buffers
        return [(name, named[name]) for name in self._alike]

    def _unite(self, lines: set[str]) -> set[str]:
        return set(self._core.exchange_lines("".join(f"{line}\n" for line in lines)).splitlines())
