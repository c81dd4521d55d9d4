"""Checks that all ranks' collectives have one order, which NCCL needs and Gloo does not show."""

import torch
import torch.distributed as dist
from torch._C import DispatchKey, DispatchKeySet
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from flexreduce._torch import engine


class CollectiveLog(TorchDispatchMode):
    """A step of a ring counts as one collective on its group."""

    def __init__(self):
        super().__init__()
        self.entries = []
        engine.install()  # It registers the kernel to which a collective is passed on below.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # Its collectives then come here one by one.
        if operator.namespace not in ("c10d", "_c10d_functional") or "wait" in operator.name():
            return operator(*args, **kwargs or {})
        # The mode stays on, since a collective launches the buckets that are due before itself.
        device = next(each.device for each in tree_leaves(args) if isinstance(each, torch.Tensor))
        backend = DispatchKey.CUDA if device.type == "cuda" else DispatchKey.CPU
        first = DispatchKey.BackendSelect if operator.namespace == "c10d" else backend
        with self:
            keys = DispatchKeySet(first).add(backend)
            result = operator.redispatch(keys, *args, **kwargs or {})
        named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
        if "process_group" in named and "recv" not in operator.name():
            group = dist.ProcessGroup.unbox(named["process_group"])
            self.entries.append((tuple(dist.get_process_group_ranks(group)), operator.name()))
        return result

    def assert_one_order(self):
        """A collective. It plays the logs as if each call blocked until its ranks had come."""
        logs = [None] * dist.get_world_size()
        with torch.device("cpu"):
            dist.all_gather_object(logs, self.entries)
        while any(logs):
            ready = [
                log[0][0]
                for log in logs
                if log and all(logs[member][:1] == log[:1] for member in log[0][0])
            ]
            assert ready, f"the ranks would deadlock at {[log[:1] for log in logs]}"
            for member in ready[0]:
                del logs[member][0]
