"""Lightning's two DDP strategies, on FlexDDP.

Both take the arguments of the strategy that they extend, and pass the rest on to FlexDDP.
"""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from flexreduce.integrations.patching import patch

try:
    from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
    from lightning.pytorch.strategies import DDPStrategy
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "flexreduce.integrations.lightning needs Lightning: pip install 'flexreduce[lightning]'. "
        "With the older pytorch_lightning package, put flexreduce.patch() around Trainer.fit().",
        name=error.name,
    ) from error

__all__ = ["FlexDDPFabricStrategy", "FlexDDPStrategy"]


class FlexDDPStrategy(DDPStrategy):
    """For ``lightning.Trainer(strategy=FlexDDPStrategy())``."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        with patch():
            return super()._setup_model(model)


class FlexDDPFabricStrategy(FabricDDPStrategy):
    """For ``lightning.Fabric(strategy=FlexDDPFabricStrategy())``."""

    def setup_module(self, module: nn.Module) -> DistributedDataParallel:
        with patch():
            return super().setup_module(module)
