"""Checks that this torch has the private parts of FSDP2 that the other modules lean on."""

import importlib

import torch

_OLDEST = "2.13"
_PACKAGE = "torch.distributed.fsdp._fully_shard"
# A method that FSDP2 had renamed would be overridden in vain, and gradients could then be wrong.
_NEEDED = {
    "_fsdp_collectives": [
        "DefaultAllGather",
        "DefaultReduceScatter",
        "SymmMemAllGather",
        "SymmMemReduceScatter",
        "foreach_all_gather",
    ],
    "_fsdp_param_group": [
        "FSDPParamGroup._to_sharded",
        "FSDPParamGroup.post_backward",
        "FSDPParamGroup.pre_forward",
        "FSDPParamGroup.unshard",
        "FSDPParamGroup.use_training_state",
        "FSDPParamGroup.wait_for_unshard",
    ],
    "_fsdp_state": [
        "FSDPState._force_complete_incomplete_states",
        "FSDPState._lazy_init",
        "FSDPState._register_root_post_backward_final_callback",
        "FSDPState._reset_iter_state",
        "FSDPState._root_post_backward_final_callback",
        "FSDPState._root_pre_forward",
    ],
    "_fully_shard": ["_init_param_group"],
}


def reason_to_refuse() -> str | None:
    if torch.__version__ < _OLDEST and not torch.__version__.startswith(_OLDEST):
        return (
            f"flexreduce.fully_shard needs torch {_OLDEST} or newer, and this is "
            f"{torch.__version__}. Upgrade torch. FlexDDP does not need the upgrade"
        )
    for module, names in _NEEDED.items():
        for name in names:
            try:
                found = importlib.import_module(f"{_PACKAGE}.{module}")
                for part in name.split("."):
                    found = getattr(found, part)
            except (ImportError, AttributeError):
                return (
                    f"flexreduce.fully_shard does not support torch {torch.__version__}, whose "
                    f"FSDP2 has no {name}. Upgrade flexreduce, or use an earlier torch"
                )
    return None
