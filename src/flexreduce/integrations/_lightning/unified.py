"""The classes for the `lightning` package. `flexreduce.integrations.lightning` exports them."""

from lightning import fabric, pytorch

from flexreduce.integrations import _lightning


class FlexDDPStrategy(_lightning.TrainerStrategy, pytorch.strategies.DDPStrategy):
    """For ``lightning.Trainer(strategy=FlexDDPStrategy())``."""

    _combined_loader_class = pytorch.utilities.CombinedLoader


class FlexDDPFabricStrategy(_lightning.FabricStrategy, fabric.strategies.DDPStrategy):
    """For ``lightning.Fabric(strategy=FlexDDPFabricStrategy())``."""


class FlexDDPCallback(_lightning.Callback, pytorch.Callback):
    """Sends the figures of ``diagnose()`` to the Trainer's loggers, and logs it at the end."""


# This is the name that Lightning's command line writes into the configurations that it saves.
for each in (FlexDDPStrategy, FlexDDPFabricStrategy, FlexDDPCallback):
    each.__module__ = "flexreduce.integrations.lightning"

_lightning.register(pytorch.strategies.StrategyRegistry, FlexDDPStrategy)
_lightning.register(fabric.strategies.STRATEGY_REGISTRY, FlexDDPFabricStrategy)
