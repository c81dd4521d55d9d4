"""As `flexreduce.integrations.lightning`, for the `pytorch_lightning` package."""

import lightning_fabric.strategies
import pytorch_lightning

from flexreduce.integrations import _lightning

__all__ = ["FlexDDPCallback", "FlexDDPFabricStrategy", "FlexDDPStrategy"]


class FlexDDPStrategy(_lightning.TrainerStrategy, pytorch_lightning.strategies.DDPStrategy):
    """For ``pytorch_lightning.Trainer(strategy=FlexDDPStrategy())``."""

    _combined_loader_class = pytorch_lightning.utilities.CombinedLoader


class FlexDDPFabricStrategy(_lightning.FabricStrategy, lightning_fabric.strategies.DDPStrategy):
    """For ``lightning_fabric.Fabric(strategy=FlexDDPFabricStrategy())``."""


class FlexDDPCallback(_lightning.Callback, pytorch_lightning.Callback):
    """Sends the figures of ``diagnose()`` to the Trainer's loggers, and logs it at the end."""


_lightning.register(pytorch_lightning.strategies.StrategyRegistry, FlexDDPStrategy)
_lightning.register(lightning_fabric.strategies.STRATEGY_REGISTRY, FlexDDPFabricStrategy)
