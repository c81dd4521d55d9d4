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
    if IS_EMULATED and "EMULATOR_FAULTS" in os.environ:
        assert not count("faults"), f"the emulator reported a fault {where}"


def allow_faults_from_now_on():
    assert_no_faults()
    os.environ.pop("EMULATOR_FAULTS", None)
