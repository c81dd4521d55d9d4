"""The few collectives that set-up needs, on the user's group."""

import json
from typing import Any

import torch
import torch.distributed as dist

_RECORD_BYTES = 256


def global_ranks(group: dist.ProcessGroup) -> list[int]:
    try:
        return dist.get_process_group_ranks(group)
    except (KeyError, ValueError):  # A group that was made by hand.
        return list(range(group.size()))


class Peers:
    def __init__(self, group: dist.ProcessGroup, comm_device: torch.device) -> None:
        self.group, self.comm_device = group, comm_device
        self.rank, self.size = group.rank(), group.size()

    def gather(self, mine: Any) -> list[Any]:
        """Every rank's small JSON value, by way of the model's device.

        It is an all-reduce, since a group that is written in Python may have no other collective.
        """
        record = bytearray(json.dumps(mine).encode().ljust(_RECORD_BYTES))
        assert len(record) == _RECORD_BYTES
        records = torch.zeros(self.size, _RECORD_BYTES, dtype=torch.uint8, device=self.comm_device)
        records[self.rank] = torch.frombuffer(record, dtype=torch.uint8)
        dist.all_reduce(records, group=self.group)
        return [json.loads(bytes(row)) for row in records.tolist()]

    def first_problem(self, mine: str | None) -> str | None:
        """The problem of the lowest rank that has one."""
        if mine is not None:
            plain = mine.encode("ascii", "replace").decode()[: _RECORD_BYTES // 3]
            mine = f"rank {global_ranks(self.group)[self.rank]}: {plain}"
        return next(filter(None, self.gather(mine)), None)
