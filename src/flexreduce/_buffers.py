"""Broadcasts a module's buffers, such as BatchNorm's statistics. The C++ side decides when."""

import weakref

import torch
from torch.nn.parallel import DistributedDataParallel


class ModuleBuffers:
    def __init__(self, wrapper: DistributedDataParallel) -> None:
        self._wrapper = weakref.proxy(wrapper)

    def has_hook(self) -> bool:
        return hasattr(self._wrapper, "buffer_hook")

    def are_broadcast_between_rounds(self) -> bool:
        wrapper = self._wrapper
        return bool(wrapper.broadcast_buffers and wrapper.modules_buffers) and not self.has_hook()

    @torch.no_grad()
    def broadcast(self, source: int, is_in_backward: bool) -> None:
        wrapper = self._wrapper
        wrapper._assign_modules_buffers()
        buffers = tuple(wrapper.modules_buffers)
        if is_in_backward and not self.has_hook():
            copies = [buffer.clone() for buffer in buffers]
            wrapper._default_broadcast_coalesced(copies, authoritative_rank=source)
            return
        # As in DDP, an earlier forward's graph is not to complain of this write.
        with torch.autograd._unsafe_preserve_version_counter(buffers):
            wrapper._sync_module_buffers(source)
