"""Checks that all ranks' collectives have one order, which NCCL needs and Gloo does not show."""

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode


class CollectiveLog(TorchDispatchMode):
    """A step of a ring counts as one collective on its group."""

    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # Its collectives then come here one by one.
        named = dict(zip((each.name for each in operator._schema.arguments), args, strict=False))
        group = named.get("group_name")
        if isinstance(group, str):
            group = _resolve_process_group(group)
        if "process_group" in named and "recv" not in operator.name():
            group = dist.ProcessGroup.unbox(named["process_group"])
        if group is not None:
            self.entries.append((tuple(dist.get_process_group_ranks(group)), operator.name()))
        return operator(*args, **kwargs or {})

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
