"""Lightning's DDP strategies on FlexDDP, and a callback that logs where a step's time goes.

Importing this registers the strategies "flexddp" and "flexddp_spawn" with Trainer and Fabric, in
`lightning` and in `pytorch_lightning`. The classes take the arguments of the strategy that they
extend, and pass the rest on to FlexDDP. They are for `lightning`, unless only the other package is
installed: `flexreduce.integrations.pytorch_lightning` always has those for that.
"""

from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = ["FlexDDPCallback", "FlexDDPFabricStrategy", "FlexDDPStrategy"]

if TYPE_CHECKING or find_spec("lightning"):
    from flexreduce.integrations._lightning.unified import (
        FlexDDPCallback,
        FlexDDPFabricStrategy,
        FlexDDPStrategy,
    )

    with suppress(ImportError):
        import_module("flexreduce.integrations.pytorch_lightning")
elif find_spec("pytorch_lightning"):
    from flexreduce.integrations.pytorch_lightning import (
        FlexDDPCallback,
        FlexDDPFabricStrategy,
        FlexDDPStrategy,
    )
else:
    raise ModuleNotFoundError(
        "flexreduce.integrations.lightning needs Lightning: pip install lightning", name="lightning"
    )
