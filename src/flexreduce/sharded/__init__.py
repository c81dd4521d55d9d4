"""FSDP2's `fully_shard`, with exact gradients for any graph. docs/sharded.md is its manual."""

from typing import Any

from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh

from flexreduce._torch.fsdp_names import reason_to_refuse

__all__ = ["fully_shard"]


def fully_shard(
    module: nn.Module | list[nn.Module], *, mesh: DeviceMesh | None = None, **options: Any
) -> Any:
    """Shards a module as ``torch.distributed.fsdp.fully_shard`` does, and takes its arguments.

    Ranks may then run different parts of the model, in any order and any number of times. After a
    backward, each gradient's ``full_tensor()`` is the mean over ranks, and a gradient that no rank
    had stays ``None``. A rank that has no backward to run calls ``module.sync_gradients()``.

    It raises ``RuntimeError``, before it changes the module, on a torch older than 2.13.
    """
    if reason := reason_to_refuse():
        raise RuntimeError(reason)
    # These import parts of FSDP2 that an older torch lacks.
    from flexreduce._torch.fsdp_state import default_mesh
    from flexreduce.sharded._process import install, take_over

    install()
    mesh = mesh or default_mesh()
    sharded = fsdp.fully_shard(module, mesh=mesh, **options)
    first = module if isinstance(module, nn.Module) else module[0]
    take_over(vars(fully_shard)["state"](first), mesh)
    return sharded


# torch's function has this attribute, which gives the state of a sharded module.
vars(fully_shard)["state"] = vars(fsdp.fully_shard)["state"]
