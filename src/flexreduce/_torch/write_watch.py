"""Notices a write to some tensors, without reading them."""

import contextlib
from collections.abc import Sequence

import torch

_is_copy_on_write = vars(torch._C)["_is_cow_tensor"]


class WriteWatch:
    """Version counters miss a write through `.data`, and on a CPU `_foreach_*` on DTensors.

    So the storages are also made copy-on-write, which torch ends when an operator asks to write
    them. Nothing is copied, since the clone that shared each storage is gone by then. CUDA's
    `_foreach_*` kernels do not ask, but they raise the version of a DTensor's local tensor.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._versions = [tensor._version for tensor in self._counted]
        plain = [tensor for tensor in tensors if type(tensor) is torch.Tensor]
        for tensor in plain:
            with contextlib.suppress(RuntimeError):  # Pinned and mapped memory cannot be cloned so.
                torch._lazy_clone(tensor)
        self._shared = list(filter(_is_copy_on_write, plain))

    def has_seen_write(self) -> bool:
        versions = [tensor._version for tensor in self._counted]
        return versions != self._versions or not all(map(_is_copy_on_write, self._shared))

    def end(self) -> None:
        for tensor in self._shared:
            tensor.data_ptr()  # It asks to write, which makes the storage an ordinary one again.
