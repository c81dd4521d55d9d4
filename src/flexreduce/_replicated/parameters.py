"""Which of a module's parameters the reducer looks after, and whether that has changed."""

from collections.abc import Iterator, Set
from contextlib import contextmanager

import torch
from torch import nn
from torch._subclasses import FakeTensor

from flexreduce._build import load
from flexreduce._replicated.options import WIRE_DTYPES
from flexreduce._torch.dtensors import local_shard

_DTYPES = frozenset([*WIRE_DTYPES, torch.complex32, torch.complex64, torch.complex128])


def is_dispatch_subclass(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _obstacle(parameter: torch.Tensor) -> str | None:
    if isinstance(parameter, FakeTensor):
        return "a FakeTensor"
    if isinstance(parameter, nn.UninitializedParameter):
        return "uninitialized"
    if parameter.layout != torch.strided:
        return f"stored as {parameter.layout}"
    if parameter.is_meta:
        return "on the meta device"
    return None if parameter.dtype in _DTYPES else f"of type {parameter.dtype}"


class ParameterScan:
    """The parameters that take gradients or might once unfrozen, each under its first name."""

    def __init__(
        self, root: nn.Module, ignored: Set[str], rank_name: str, own_ids: Set[int] | None = None
    ) -> None:
        """`own_ids` is given during a forward, when `functional_call` may have swapped tensors in.

        A tensor that is no `nn.Parameter` then counts as the module's own only if it is listed.
        """
        self.has_doubtful_tensors = False
        self.named: list[tuple[str, torch.Tensor]] = []
        self.dense_trainable: list[int] = []  # Positions in `named`.
        self._attributes: list[dict[str, object]] = []
        self._left_out: list[tuple[str, torch.Tensor]] = []
        self._in_use: list[torch.Tensor] = []  # All that a forward uses, unless they are ignored.
        self._last_trainable = 0  # A position in that list.
        self._kept_alive: list[object] = []  # So that the fingerprint sees no address twice.
        seen: set[int] = set()
        for prefix, module in root.named_modules():
            self._attributes.append(vars(module))
            self._kept_alive.append(module)
            is_sparse = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
            for key, parameter in module._parameters.items():
                self._kept_alive.append(parameter)
                name = f"{prefix}.{key}" if prefix else key
                if not isinstance(parameter, torch.Tensor) or id(parameter) in seen:
                    continue
                if name in ignored or f"{prefix}.{key}" in ignored:  # DDP spells the root's ".key".
                    continue
                seen.add(id(parameter))
                self._in_use.append(parameter)
                is_own = own_ids is None or id(parameter) in own_ids
                if (
                    isinstance(parameter, nn.Parameter)
                    or isinstance(module, torch.jit.ScriptModule)
                    or (parameter.is_leaf and is_own)
                ):
                    self._add(name, parameter, is_sparse)
                elif parameter.is_leaf:
                    self.has_doubtful_tensors = True
        self._fingerprint = load().fingerprint(self._attributes)
        self._refuse_trainable_left_out(rank_name)

    def _add(self, name: str, parameter: torch.Tensor, is_sparse: bool) -> None:
        # A frozen subclass, such as a quantized weight, may support hardly any operator.
        is_frozen_subclass = (
            is_dispatch_subclass(local_shard(parameter)) and not parameter.requires_grad
        )
        if is_frozen_subclass or _obstacle(parameter):
            self._left_out.append((name, parameter))
            return
        if parameter.requires_grad and not is_sparse:
            self.dense_trainable.append(len(self.named))
        self.named.append((name, parameter))

    def _refuse_trainable_left_out(self, rank_name: str) -> None:
        for name, parameter in self._left_out:
            if parameter.requires_grad:
                raise ValueError(
                    f"parameter {name!r} on {rank_name} is {_obstacle(parameter)}, so "
                    "FlexDDP cannot average its gradient: make it a plain dense parameter, freeze "
                    "it, or list it in the module's _ddp_params_and_buffers_to_ignore"
                )

    def has_trainable(self) -> bool:
        in_use = self._in_use
        if in_use and in_use[self._last_trainable].requires_grad:
            return True
        for at, tensor in enumerate(in_use):
            if tensor.requires_grad:
                self._last_trainable = at
                return True
        return False

    def is_current(self) -> bool:
        is_thawed = any(parameter.requires_grad for _, parameter in self._left_out)
        return not is_thawed and load().fingerprint(self._attributes) == self._fingerprint


def names_off_device_type(module: nn.Module) -> set[str]:
    """In a module that is partly on an accelerator, the names of the parameters on the CPU."""
    named = dict(module.named_parameters())
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    on_cpu = {name for name, parameter in named.items() if parameter.is_cpu} - ignored
    return on_cpu if named.keys() - ignored - on_cpu else set()


@contextmanager
def ignoring(module: nn.Module, names: Set[str]) -> Iterator[None]:
    """Hides parameters from DDP's constructor, which refuses a mix of device types."""
    key, attributes = "_ddp_params_and_buffers_to_ignore", vars(module)
    before = {key: attributes[key]} if key in attributes else {}
    attributes[key] = [*getattr(module, key, ()), *names]
    try:
        yield
    finally:
        del attributes[key]
        attributes.update(before)
