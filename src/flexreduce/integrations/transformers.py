"""A callback for Transformers' ``Trainer``, and for those built on it, such as TRL's."""

from typing import Any

from transformers import DefaultFlowCallback, Trainer, TrainerCallback

from flexreduce.integrations import _figures

__all__ = ["FlexDDPCallback"]


class FlexDDPCallback(TrainerCallback):
    """Adds the figures of ``diagnose()`` to the Trainer's logs, and logs the diagnosis at the end.

    Call ``trainer.add_callback(FlexDDPCallback(trainer))`` on every rank. It needs the trainer
    because Transformers shows a callback neither the wrapped model nor the loggers.
    """

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._figures: dict[str, float] = {}

    def on_train_begin(self, *unused: Any, **ignored: Any) -> None:
        # It must run after the callback that decides when to log, and before those that write logs.
        handler = self._trainer.callback_handler
        handler.callbacks = sorted(
            handler.callbacks,
            key=lambda each: (not isinstance(each, DefaultFlowCallback), each is not self),
        )

    def on_step_end(self, args: Any, state: Any, control: Any, **ignored: Any) -> None:
        # `on_log` cannot do this, since one rank alone may call `trainer.log`.
        if control.should_log:
            self._figures = _figures.figures(self._wrapped())

    def on_epoch_end(self, args: Any, state: Any, control: Any, **ignored: Any) -> None:
        self.on_step_end(args, state, control)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        figures, self._figures = self._figures, {}
        given["logs"].update(figures)
        state.log_history[-1].update(figures)

    def on_train_end(self, *unused: Any, **ignored: Any) -> None:
        _figures.log_diagnosis(self._wrapped(), "put flexreduce.patch() around trainer.train()")

    def _wrapped(self) -> Any:
        return self._trainer.model_wrapped
