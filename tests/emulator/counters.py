"""The emulator's counters for this process."""

import ctypes
import os

import pytest

IS_EMULATED = "EMULATOR_KERNELS" in os.environ
needs_emulator = pytest.mark.skipif(not IS_EMULATED, reason="needs tests/emulator/run")


def count(what):
    read = ctypes.CDLL(None).emulator_count
    read.restype = ctypes.c_int64
    return read(what.encode())


def assert_no_faults(where=""):
    """On a real card there is nothing to check."""
    assert not (IS_EMULATED and count("faults")), f"the emulator reported a fault {where}"
