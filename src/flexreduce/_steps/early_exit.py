"""Tells a generator why its loop has dropped it, which Python does not."""

import dis
import gc
import inspect
from types import FrameType, TracebackType


def _instruction(frame: FrameType) -> str:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]]


def _is_raising(frame: FrameType) -> bool:
    """The traceback has only just been made, so it is among the collector's young objects."""
    young = (each for generation in (0, 1) for each in gc.get_objects(generation))
    tracebacks = (each for each in young if type(each) is TracebackType)
    return any(each.tb_frame is frame and each.tb_lasti == frame.f_lasti for each in tracebacks)


def is_left_normally(frame: FrameType | None) -> bool:
    """Whether `frame`, which is closing the generator, is at `break`, `return` or a loop's end.

    Anything else counts as an exception, which is the safe answer.
    """
    # A generator in between, such as tqdm's, is being closed as well.
    while (
        frame
        and frame.f_code.co_flags & inspect.CO_GENERATOR
        and _instruction(frame) in ("YIELD_VALUE", "RESUME")
    ):
        frame = frame.f_back
    if frame is None:
        return False
    if _instruction(frame) == "FOR_ITER":  # `zip` or `islice` has ended, unless it has raised.
        return not _is_raising(frame)
    return _instruction(frame) in ("POP_TOP", "POP_ITER", "END_FOR")
