"""Steps that go wrong on purpose."""

import logging
import warnings
from contextlib import contextmanager

from torch import nn

from support.cases import Net, batch, mse


def step_that_calls(action, on_rank=1):
    """Halfway through that rank's backward, when its first buckets have left."""

    def hook(_):
        action()

    def step_of(model, raw, rank, step):
        def run(layer, x):
            if rank == on_rank and layer is raw.layers[1]:
                x.register_hook(hook)
            return layer(x)

        mse(model(batch(), run=run)).backward()

    return step_of


def net_with_buffers():
    net = Net()
    net.stem.append(nn.BatchNorm1d(8))
    return net


@contextmanager
def our_warnings():
    """Yields a list that holds, afterwards, the texts of flexreduce's warnings."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if "flexreduce" in str(each.message)]


def listen_to_log():
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("flexreduce").addHandler(handler)
    return lines
