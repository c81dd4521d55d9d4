"""Checks that this torch has every private name of FSDP2's that flexreduce uses.

A method that FSDP2 had renamed would be overridden in vain, and an attribute would be set in vain.
Gradients could then be wrong. tests/sharded/test_private_names.py keeps the table complete.
"""

import importlib
from typing import Any

import torch

_OLDEST = "2.13"
_PACKAGE = "torch.distributed.fsdp._fully_shard"
NEEDED = {
    "_fsdp_collectives": """
        DefaultAllGather DefaultReduceScatter SymmMemAllGather SymmMemReduceScatter
        foreach_all_gather
    """,
    "_fsdp_common": "FSDPMeshInfo TrainingState",
    "_fsdp_init": "_init_default_mesh",
    "_fsdp_param": "ShardedState",
    "_fully_shard": "_init_param_group",
    "_fsdp_state.FSDPState": """
        _device _fsdp_param_groups _get_state_for_module _lazy_init _modules _modules_to_run_forward
        _post_forward _pre_backward _pre_forward _register_root_post_backward_final_callback
        _reset_iter_state _root_post_backward_final_callback _state_ctx _training_state
    """,
    "_fsdp_state.FSDPStateContext": """
        all_states iter_forward_root
    """,
    "_fsdp_param_group.FSDPParamGroup": """
        _all_gather_comm _all_gather_result _init_mp_dtypes _module_fqn _partial_reduce_output
        _reduce_scatter_comm _reduce_scatter_process_group _to_sharded _training_state
        _wait_for_post_backward all_reduce_grads comm_ctx device device_handle fsdp_params
        gradient_divide_factor is_sharded is_sharded_post_forward is_unsharded
        force_sum_reduction_for_comms mesh_info post_backward
        post_forward_mesh_info reduce_grads reduce_scatter_unused_params reshard
        reshard_after_backward unshard unshard_async_op unshard_in_backward use_training_state
        wait_for_unshard
    """,
    "_fsdp_param_group.FSDPCommContext": """
        all_gather_copy_in_stream all_gather_state all_gather_stream device_handle
        get_all_gather_streams reduce_scatter_max_input_buffers
    """,
    "_fsdp_param.FSDPParam": """
        _orig_size _param_fqn _sharded_local_tensor _sharded_param_data _sharded_post_forward_param
        _unsharded_param is_dtensor mp_policy sharded_param sharded_state
    """,
}


def names_in(path: str) -> set[str]:
    """Those of a module, or of a class with the attributes that its methods use."""
    module, _, class_name = path.partition(".")
    owner: Any = importlib.import_module(f"{_PACKAGE}.{module}")
    if not class_name:
        return set(vars(owner))
    members = vars(getattr(owner, class_name))
    methods = [each for each in members.values() if hasattr(each, "__code__")]
    return {*members, *(name for method in methods for name in method.__code__.co_names)}


def reason_to_refuse() -> str | None:
    if torch.__version__ < _OLDEST and not torch.__version__.startswith(_OLDEST):
        return (
            f"flexreduce.fully_shard needs torch {_OLDEST} or newer, and this is "
            f"{torch.__version__}. Upgrade torch. FlexDDP does not need the upgrade"
        )
    for path, names in NEEDED.items():
        try:
            missing = sorted(f"{path}.{name}" for name in set(names.split()) - names_in(path))
        except (ImportError, AttributeError):
            missing = [path]
        if missing:
            return (
                f"flexreduce.fully_shard does not support torch {torch.__version__}, whose FSDP2 "
                f"has no {missing[0]}. Upgrade flexreduce, or use an earlier torch"
            )
    return None
