"""Keeps the C++ side's hooks on a module's parameters while layers are added, frozen or swapped."""

from collections.abc import Callable, Set
from typing import TYPE_CHECKING

import torch

from flexreduce._replicated.parameters import ParameterScan
from flexreduce._torch.engine import is_capturing, is_in_backward

if TYPE_CHECKING:
    from flexreduce._C import Wrapper


class ParameterTracker:
    def __init__(
        self,
        core: "Wrapper",
        comm_device: torch.device,
        scan_module: Callable[..., ParameterScan],
        first_scan: ParameterScan,
    ) -> None:
        self._core, self._comm_device, self.scan_module = core, comm_device, scan_module
        self.scan = first_scan  # What the latest forward used.
        self._hooked_scan = first_scan
        # What the latest backward found, by which time `functional_call` has swapped back.
        self._confirmed_scan = first_scan

    def prepare_for_backward(self) -> None:
        """Takes in whatever has changed since the last step: layers, accumulators and streams."""
        self._update_scan()
        if self._hooked_scan is not self.scan:
            self._core.confirm_parameters_before_backward()
            # A checkpoint may be repeating a `functional_call`, while the round needs its hooks.
            if not is_in_backward():
                self._hook_parameters()
        self._core.prepare_for_backward(is_capturing(self._comm_device))

    def prepare_for_sync_gradients(self) -> None:
        if self.scan.has_doubtful_tensors or not self.scan.is_current():
            self.scan = self.scan_module()
        self.prepare_for_backward()

    def confirm(self) -> None:
        if self.scan.has_doubtful_tensors:  # Those that are still there now are the module's own.
            self.scan = self.scan_module()
        self._hook_parameters()
        self._confirmed_scan = self.scan

    def has_any_of(self, ids: Set[int]) -> bool:
        return any(id(tensor) in ids for _, tensor in self.scan.named)

    def are_frozen(self) -> bool:
        """Whether the module's own parameters are, and not just some that are swapped in."""
        return not self._confirmed_scan.has_trainable() and self._confirmed_scan.is_current()

    def _update_scan(self) -> None:
        if not self.scan.is_current():
            self.scan = self.scan_module({id(tensor) for _, tensor in self._confirmed_scan.named})

    def _hook_parameters(self) -> None:
        self._update_scan()
        if self._hooked_scan is not self.scan:
            self._hooked_scan = self.scan
            self._core.update_parameters(self.scan.named)
