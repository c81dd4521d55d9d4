"""A *model* is a root module with the units below it."""

from enum import Enum, auto

import torch

from flexreduce._torch.engine import is_in_function_forward
from flexreduce._torch.fsdp_state import ModuleState
from flexreduce._torch.fsdp_unit import Unit


class Progress(Enum):
    """How far a model has come in the current step."""

    IDLE = auto()
    AWAITS_BACKWARD = auto()
    HAS_HAD_BACKWARD = auto()


class Model:
    def __init__(self, key: str, root: ModuleState, units: list[Unit]) -> None:
        self.key, self.root, self.units = key, root, units  # The key is the same on all ranks.
        self.progress = Progress.IDLE
        # A reentrant checkpoint around the last forward has left no node of it in the graph.
        self.is_hidden_from_graph = False
        self.is_accumulating = False  # Inside the loop of `accumulate`.

    @property
    def awaits_backward(self) -> bool:
        """Whether it has run a forward with something to train, and no backward yet."""
        shards = (shard for unit in self.units for shard in unit.shards)
        return self.progress is Progress.AWAITS_BACKWARD and any(
            each.requires_grad for each in shards
        )

    @property
    def reduces_gradients(self) -> bool:
        """Whether gradient sync is on for any parameter that can have a gradient."""
        params = (p for unit in self.units if unit.reduce_grads for p in unit.fsdp_params)
        return any(param.sharded_param.requires_grad for param in params)

    def has_any_of(self, parameters: set[torch.Tensor]) -> bool:
        return any(unit.parameters_among(parameters) for unit in self.units)

    def begin_forward(self) -> None:
        self.is_hidden_from_graph = is_in_function_forward()
        if torch.is_grad_enabled() or self.is_hidden_from_graph:
            self.progress = Progress.AWAITS_BACKWARD
        elif self.progress is Progress.HAS_HAD_BACKWARD:
            self.progress = Progress.IDLE
        # FSDP2 would use the copies that it has kept, although an EMA, say, has changed the shards.
        # All of them go, since a rank whose shard of a small unit is empty sees no write to that.
        if any(unit.is_gathered_copy_outdated for unit in self.units):
            for unit in self.units:
                if unit.has_gathered_copy:
                    unit.drop_gathered_copy()

    def end_backward(self) -> None:
        self.root.end_backward()
        if self.progress is Progress.AWAITS_BACKWARD:
            self.progress = Progress.HAS_HAD_BACKWARD

    def before_optimizer_step(self, stepped: set[torch.Tensor]) -> None:
        for unit in self.units:
            if unit.parameters_among(stepped):
                self.progress = Progress.IDLE
                if unit.has_gathered_copy:  # A forward with no backward has left it.
                    unit.drop_gathered_copy()
