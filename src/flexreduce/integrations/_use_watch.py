"""Notices a `flexreduce.patch()` block that should have turned flexreduce on, and did not."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flexreduce._build import load
from flexreduce._cluster import launched_size
from flexreduce._torch import engine

_ADVICE = (
    "flexreduce.patch() wrapped nothing: no DistributedDataParallel was built inside the block, "
    "and no module was sharded, so it did not turn flexreduce on. Put the block around the call "
    "that wraps the model (Trainer.train(), Accelerator.prepare()). DeepSpeed does not use DDP, "
    "and on CPUs neither does Trainer without use_cpu=True, nor Accelerator without cpu=True. A "
    "Trainer may also wrap nothing, and average no gradients, if evaluate() came before its first "
    "train(): use eval_on_start=True."
)


def _count_rounds() -> int:
    return int(load().StepTimer.steps_ended()) if engine.is_installed() else 0


class UseWatch:
    """Frameworks wrap nothing to evaluate, or to train a model that they have wrapped before.

    So a block that steps an optimizer is excused if a round has run in it. Any other is excused if
    the process has a model of ours already, or if its first forward has grad mode off.
    """

    def __init__(self) -> None:
        self._is_excused = engine.is_installed()
        self._rounds_before = _count_rounds()
        self._step_hook = register_optimizer_step_pre_hook(self._note_optimizer_step)
        self._forward_hook = register_module_forward_pre_hook(self._note_first_forward)
        if self._is_excused:
            self._forward_hook.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_first_forward(self, *unused: Any) -> None:
        self._is_excused = not torch.is_grad_enabled()
        self._forward_hook.remove()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _note_optimizer_step(self, *unused: Any) -> None:
        self._is_excused = _count_rounds() > self._rounds_before

    def note_use(self, *unused: Any) -> None:
        self._is_excused = True
        self.stop()

    def stop(self) -> None:
        self._forward_hook.remove()
        self._step_hook.remove()

    def warn_if_unused(self) -> None:
        is_distributed = launched_size() > 1 or (
            dist.is_initialized() and dist.get_world_size() > 1
        )
        if is_distributed and not self._is_excused:
            warnings.warn(_ADVICE, RuntimeWarning, stacklevel=4)
