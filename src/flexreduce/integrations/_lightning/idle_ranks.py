"""Lets a rank of a Lightning Trainer have nothing to learn from, or run out of batches.

Lightning's own collectives need all ranks to take equally many steps. So a rank that has run out
repeats its last batch, and its loss is discarded. `training_step` still runs, since it may
communicate, as `self.log(sync_dist=True)` does.
"""

import functools
import inspect
import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from flexreduce.errors import SyncError


class _Padding:
    """Goes before Lightning's CombinedLoader among a class's bases."""

    device: torch.device
    are_repeats: deque[bool]  # For the batches that have been fetched, and have not yet begun.
    _length = math.inf  # That of the longest rank's loader.

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find a class that was made at run time, so it gets Lightning's own."""
        return object.__new__, (type(self).__bases__[1],), vars(self)

    def _greatest(self, *values: float) -> list[float]:
        tensor = torch.tensor(values, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def __iter__(self) -> Any:
        super().__iter__()  # type: ignore[misc]
        try:
            own = super().__len__()  # type: ignore[misc]
        except (TypeError, NotImplementedError):
            own = math.inf
        (self._length,) = self._greatest(own)
        self._is_short, self._fetched, self._last = own < self._length, 0, None
        self.are_repeats.clear()
        return self

    def __len__(self) -> int:
        if self._iterator is None or self._length == math.inf:  # type: ignore[attr-defined]
            raise NotImplementedError  # This is how Lightning's loaders say that they cannot tell.
        return int(self._length)

    def _read_to_last_batch(self) -> None:
        """For a job that resumed after this rank had run out. The loader ends exhausted again."""
        if self._is_short or self._length == math.inf:
            super().__iter__()  # type: ignore[misc]
            with suppress(StopIteration):
                while True:
                    self._last = super().__next__()  # type: ignore[misc]

    def __next__(self) -> Any:
        try:
            self._last, is_repeat = super().__next__(), False  # type: ignore[misc]
        except StopIteration:
            is_repeat = True
        if is_repeat and self._last is None:
            self._read_to_last_batch()
        has_nothing = self._last is None
        if self._length == math.inf:
            any_has_more, has_nothing = map(bool, self._greatest(not is_repeat, has_nothing))
        else:
            any_has_more = not is_repeat or (self._is_short and self._fetched < self._length)
        if not any_has_more:
            raise StopIteration
        if has_nothing:
            raise SyncError(
                "a rank's training loader has no batch at all in this epoch, and others have. Give "
                "every rank at least one"
            )
        self._fetched += 1
        self.are_repeats.append(is_repeat)
        return self._last


class IdleRanks:
    """Goes before a Trainer's DDPStrategy among a class's bases."""

    _combined_loader_class: type  # Each of Lightning's two packages has its own.
    _is_repeat = False
    lightning_module: Any
    precision_plugin: Any
    root_device: Any
    world_size: Any

    def setup(self, trainer: Any) -> None:
        # A `training_step` that takes the iterator fetches for itself.
        fetches = (
            "dataloader_iter" in inspect.signature(self.lightning_module.training_step).parameters
        )
        if self.world_size > 1 and not fetches:
            source = trainer.fit_loop._data_source
            source.dataloader = functools.partial(self._padded_loader, source)
        # This comes last, since `configure_optimizers` may ask for the loader's length.
        super().setup(trainer)  # type: ignore[misc]

    def _padded_loader(self, source: Any) -> Any:
        loader, combined = type(source).dataloader(source), self._combined_loader_class
        if not isinstance(loader, combined):
            loader = combined(loader, "max_size_cycle")
        kind = type(loader)
        padded: Any = object.__new__(type(kind.__name__, (_Padding, kind), {}))
        vars(padded).update(vars(loader), device=self.root_device, are_repeats=deque())
        return padded

    def on_train_batch_start(self, *args: Any, **kwargs: Any) -> None:
        loader = self.lightning_module.trainer.fit_loop._combined_loader
        self._is_repeat = isinstance(loader, _Padding) and loader.are_repeats.popleft()
        super().on_train_batch_start(*args, **kwargs)  # type: ignore[misc]

    def _zero(self) -> Tensor:
        """Its backward counts as zeros."""
        return torch.zeros((), device=self.root_device, requires_grad=True)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        output = super().training_step(*args, **kwargs)  # type: ignore[misc]
        lightning_refuses_none = (
            self.world_size > 1 and self.lightning_module.automatic_optimization
        )
        return self._zero() if output is None and lightning_refuses_none else output

    def backward(self, closure_loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self._is_repeat:
            # SyncBatchNorm communicates in backward, so there the real one has to run.
            syncs = any(
                isinstance(each, nn.SyncBatchNorm) for each in self.lightning_module.modules()
            )
            closure_loss = 0 * closure_loss if syncs else self._zero()
            if not syncs:
                kwargs.pop("inputs", None)  # With those, a zero would not count for the model.
        return super().backward(closure_loss, *args, **kwargs)  # type: ignore[misc]

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any
    ) -> Any:
        def loss_or_none() -> Any:
            """Lightning's GradScaler needs to hear of a step in which no rank had a gradient."""
            loss = closure()
            held = (
                each.grad is not None
                for group in optimizer.param_groups
                for each in group["params"]
            )
            return loss if any(held) else None

        has_scaler = getattr(self.precision_plugin, "scaler", None) is not None
        step = super().optimizer_step  # type: ignore[misc]
        return step(optimizer, loss_or_none if has_scaler else closure, *args, **kwargs)
