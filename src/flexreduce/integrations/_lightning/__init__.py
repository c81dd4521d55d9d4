"""What the integrations with `lightning` and with `pytorch_lightning` share.

The two packages hold separate copies of the same classes, and neither accepts the other's.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from flexreduce._replicated.options import given, read_options
from flexreduce.integrations import _figures
from flexreduce.integrations._lightning.idle_ranks import IdleRanks
from flexreduce.integrations.patching import patch


class Strategy:
    """Goes before a DDPStrategy among a class's bases."""

    # A strategy that an earlier release pickled has no options of its own.
    _flex_options: Mapping[str, Any] = {}

    # Lightning's command line reads this signature, to know what a YAML file may set.
    def __init__(
        self,
        *args: Any,
        reduce_dtype: str | torch.dtype | None = None,
        stall_seconds: float | None = None,
        unused_rounds: int | None = None,
        **kwargs: Any,
    ) -> None:
        read_options({}, reduce_dtype, stall_seconds, unused_rounds)  # To raise early.
        self._flex_options = given(
            reduce_dtype=reduce_dtype, stall_seconds=stall_seconds, unused_rounds=unused_rounds
        )
        super().__init__(*args, **kwargs)


class TrainerStrategy(Strategy, IdleRanks):
    def _setup_model(self, model: nn.Module) -> Any:
        with patch(**self._flex_options):
            return super()._setup_model(model)  # type: ignore[misc]


class FabricStrategy(Strategy):
    def setup_module(self, module: nn.Module) -> Any:
        with patch(**self._flex_options):
            return super().setup_module(module)  # type: ignore[misc]


def register(registry: Any, strategy: type) -> None:
    for name, start_method in (("flexddp", "popen"), ("flexddp_spawn", "spawn")):
        description = f"DDP on flexreduce, with the start method {start_method!r}"
        registry.register(name, strategy, description, override=True, start_method=start_method)


class Callback:
    """Goes before Lightning's Callback among a class's bases."""

    def on_train_batch_end(self, trainer: Any, *unused: Any, **ignored: Any) -> None:
        # This is the count by which Lightning logs. `global_step` counts each optimizer's steps.
        step, period = trainer.fit_loop.epoch_loop._batches_that_stepped, trainer.log_every_n_steps
        if period == 0 or (step + 1) % period != 0 or trainer.fit_loop._should_accumulate():
            return
        if figures := _figures.figures(trainer.model):  # Ranks with no logger take part too.
            for logger in trainer.loggers:  # They write on rank 0 only.
                logger.log_metrics(figures, step=step)

    def on_train_end(self, trainer: Any, *unused: Any) -> None:
        _figures.log_diagnosis(trainer.model, 'pass strategy="flexddp" to the Trainer')
