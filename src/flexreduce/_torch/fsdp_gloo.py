"""A reduce-scatter for Gloo, whose own is a whole all-reduce of which most is thrown away."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultReduceScatter


class AllToAllReduceScatter(DefaultReduceScatter):
    def __call__(
        self,
        output_tensor: torch.Tensor,
        input_tensor: torch.Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> Any:
        if async_op or op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            return super().__call__(output_tensor, input_tensor, group, op, async_op)
        received = torch.empty_like(input_tensor)
        dist.all_to_all_single(received, input_tensor, group=group)
        combine = torch.mean if op == dist.ReduceOp.AVG else torch.sum
        combine(received.view(group.size(), -1), dim=0, out=output_tensor)
        return None
