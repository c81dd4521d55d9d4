"""The pass that one backward is for the models of one set of ranks."""

import torch.distributed as dist

from flexreduce._build import load
from flexreduce.errors import PeerBackwardError
from flexreduce.sharded._mesh_models import MeshModels
from flexreduce.sharded._model import Model
from flexreduce.sharded._requests import Need, Phase, Request
from flexreduce.sharded._runner import Blocked
from flexreduce.sharded._zero_grad import extend_zero_grad_of_holders


def count_gradient_bytes(models: list[Model], reduced: dict[int, int]) -> tuple[int, int]:
    """Returns those sent and those skipped. `reduced` has a bit mask for each unit's number."""
    sent = skipped = 0
    for unit in (unit for model in models for unit in model.units):
        for at, size in enumerate(unit.gradient_bytes):
            if reduced.get(unit.number, 0) >> at & 1:
                sent += size
            elif unit.fsdp_params[at].sharded_param.requires_grad:
                skipped += size
    return sent, skipped


class BackwardPass:
    def __init__(self, models: MeshModels) -> None:
        self._mesh_models, self._negotiator = models, models.negotiator
        self.reached: dict[str, Model] = {}
        self.failures: list[str] = []  # The ranks whose backward raised, once all know of them.
        self.have_all_run_out = False

    def advance(self, phase: Phase, model_key: str = "") -> None:
        """Begins the pass, or makes it one that reduces."""
        if not self._negotiator.phase.runs_backwards:
            self._negotiator.begin_pass(phase, model_key)
        self._negotiator.phase = max(self._negotiator.phase, phase)

    def close(self, has_failed: bool, has_run_out: bool = False) -> None:
        """With `has_run_out`, this rank has no more micro-batches in its loop of `accumulate`."""
        phase, reached = self._negotiator.phase, list(self.reached.values())
        if phase is Phase.FORWARD:
            for model in reached:
                model.root.end_autograd_grad_in_forward()
        if not phase.runs_backwards:
            return
        try:
            if phase.can_reduce:
                self._close_with_peers(has_failed, has_run_out)
            else:
                self._end_backward_of(reached)
                units = (unit for model in reached for unit in model.units)
                self._negotiator.end_pass_that_reduces_nothing(units)
        finally:
            self._negotiator.leave_pass()

    def _end_backward_of(self, models: list[Model]) -> None:
        for model in models:
            model.end_backward()
        extend_zero_grad_of_holders(models)

    def _close_with_peers(self, has_failed: bool, has_run_out: bool) -> None:
        negotiator = self._negotiator
        if negotiator.phase is Phase.BACKWARD and not has_failed:
            negotiator.reduce_leftovers()
        failure = f"rank {dist.get_rank()}" if has_failed else ""
        mine = Request(negotiator.phase, Need.END, subject=failure, models=sorted(self.reached))
        requests = negotiator.meet(mine._replace(has_run_out=has_run_out))
        self.have_all_run_out = all(request.has_run_out for request in requests)
        phases = {request.phase for request in requests}
        if Phase.BACKWARD not in phases or not all(phase.can_reduce for phase in phases):
            return  # This rank stood in for a backward that no peer has run.
        reduced = set(negotiator.end_reducing(requests))
        keys = {key for request in requests for key in request.models}
        reached_anywhere = [
            model
            for key, model in self._mesh_models.by_key.items()
            if key in keys or not reduced.isdisjoint(model.units)
        ]
        self.failures = failures = [request.subject for request in requests if request.subject]
        if failures:
            for unit in (unit for model in reached_anywhere for unit in model.units):
                unit.drop_unreduced_gradients()
        with Blocked():  # On a GPU this is where backward waits for the last reduce.
            self._end_backward_of(reached_anywhere)
        if self.have_all_run_out and not negotiator.runner.reduced:
            self._mesh_models.timer.enter(load().StepPhase.BEFORE_FORWARD)
        elif not failures:
            sent, skipped = count_gradient_bytes(reached_anywhere, negotiator.runner.reduced)
            self._mesh_models.timer.end_step(negotiator.channel.waiting.round - 1, sent, skipped)
        elif not has_failed:
            raise PeerBackwardError(
                f"backward raised on {failures[0]}, so this step's gradients are incomplete. Call "
                "zero_grad() on every rank, then repeat or skip the step"
            )
