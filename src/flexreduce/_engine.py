"""Routes the process's backward calls through csrc/python/run_backward.h, which says why."""

import functools
import threading

import torch
from torch.autograd import Variable

from flexreduce._build import load


@functools.cache
def wrap_run_backward() -> None:
    """The object that this replaces has no state: it only forwards to torch's one C++ engine."""
    original = Variable._execution_engine.run_backward
    wrapped = load().wrap_run_backward(original, threading.main_thread().ident)

    class Engine(torch._C._ImperativeEngine):
        run_backward = staticmethod(wrapped)

    Variable._execution_engine = Engine()
