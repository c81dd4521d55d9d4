"""Installs what the C++ side needs in the process. docs/how-it-works.md says why."""

import functools
import threading

import torch
from torch.autograd import Variable

from flexreduce._build import load
from flexreduce.errors import PeerBackwardError, RankLostError, SyncError


def is_capturing(device: torch.device) -> bool:
    """Whether the current stream is recording a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_in_function_forward() -> bool:
    """Whether a custom autograd Function's forward is running, as a reentrant checkpoint's is."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_installed() -> bool:
    """Whether this process has made a FlexDDP or sharded a module."""
    return install.cache_info().currsize > 0


@functools.cache
def install() -> None:
    extension = load()
    extension.raise_faults_as(SyncError, PeerBackwardError, RankLostError)
    extension.watch_model_collectives()
    # The object that this replaces has no state: it only forwards to torch's one C++ engine.
    original = Variable._execution_engine.run_backward
    wrapped = extension.wrap_run_backward(original, threading.main_thread().ident)

    class Engine(torch._C._ImperativeEngine):
        run_backward = staticmethod(wrapped)

    Variable._execution_engine = Engine()
