"""What a sharded model tells its step timer: where it is blocked, and what it has sent."""

from typing import TYPE_CHECKING

from flexreduce._build import load

if TYPE_CHECKING:
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    from flexreduce.sharded._state import State


class Blocked:
    """FSDP2 communicates on side streams, so what counts is where the training stream waits.

    It is a class because it is entered for every unit, and a generator would cost twice as much.
    """

    def __enter__(self) -> None:
        load().StepTimer.begin_blocked()

    def __exit__(self, *unused: object) -> None:
        load().StepTimer.end_blocked()


def gradient_size(param: "FSDPParam") -> int:
    """The bytes of the whole gradient, in the type in which it is reduced."""
    policy = param.mp_policy
    dtype = policy.reduce_dtype or policy.param_dtype or param.sharded_param.dtype
    return param._orig_size.numel() * dtype.itemsize


def count_gradient_bytes(roots: list["State"], reduced: dict[int, int]) -> tuple[int, int]:
    """Returns those sent and those skipped. `reduced` has a bit mask for each unit's number."""
    sent = skipped = 0
    for unit in (unit for root in roots for unit in root.units):
        for at, size in enumerate(unit.gradient_bytes):
            if reduced.get(unit.number, 0) >> at & 1:
                sent += size
            elif unit.fsdp_params[at].sharded_param.requires_grad:
                skipped += size
    return sent, skipped
