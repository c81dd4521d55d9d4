"""Chooses the one change that would shorten a step most."""

from collections.abc import Sequence
from statistics import fmean, mode
from typing import NamedTuple

import torch

from flexreduce._diagnose.analysis import LEAST_STEPS, PHASES
from flexreduce.diagnosis import Diagnosis
from flexreduce.stats import Stats

_WORTH_CHANGING = 0.1  # As a share of a step.
_MUCH_BEFORE_FORWARD = 1 / 3

_FOR_SLOWEST_RANK = (  # By phase.
    "speed up what rank {} does between steps: its data loading, its optimizer step, and any "
    "logging or saving that it does alone",
    "find out why the forward of rank {} is slow: it may get longer inputs or more layers, or its "
    "device may be throttled or shared",
    "find out why the backward of rank {} is slow: it may get longer inputs, more layers or more "
    "hooks, or its device may be throttled or shared",
)
_FOR_UNEVEN_WORK = (
    "even out the work of a step, since no one rank causes the waiting: give the ranks batches of "
    "similar length, and one seed for choices such as LayerDrop's"
)
_FOR_OWN_COLLECTIVES = "issue fewer collectives of your own in each step, as for logging"
_FOR_DATA_LOADING = (
    "shorten what happens between backward and the next forward, which takes {:.0%} of a step: "
    "data loading, the optimizer and logging"
)


class Remedies(NamedTuple):
    """What would lessen a model's communication, by the phase in which a rank is blocked."""

    before_forward: str
    forward: str
    backward: str


SHARDED_REMEDIES = Remedies(
    before_forward=_FOR_OWN_COLLECTIVES,
    forward="start the gathers sooner, with set_modules_to_forward_prefetch(), or if they are in "
    "fp32, halve them with MixedPrecisionPolicy(param_dtype=torch.bfloat16)",
    backward="communicate less in backward, as far as memory allows: pass "
    "reshard_after_forward=False, or accumulate under set_requires_gradient_sync(False)",
)


def wrapper_remedies(stats: Stats, wire_dtype: torch.dtype, broadcasts_buffers: bool) -> Remedies:
    before_forward = _FOR_OWN_COLLECTIVES
    if broadcasts_buffers:
        before_forward = (
            "if the model allows, pass broadcast_buffers=False (Trainer calls it "
            f"ddp_broadcast_buffers), and {before_forward}"
        )
    forward = "issue fewer collectives in the model's forward and loss, such as SyncBatchNorm's"
    backward = (
        "synchronise less often, with larger batches or by accumulating gradients under no_sync()"
    )
    if stats.overlap_off:
        backward = f"let buckets overlap backward. They do not, because {stats.overlap_off}"
    elif stats.transport == "process_group" and wire_dtype.itemsize > 2:
        backward = f"send fewer bytes, with reduce_dtype=torch.bfloat16, or else {backward}"
    return Remedies(before_forward, forward, backward)


def choose_advice(
    diagnosis: Diagnosis, communication_by_phase: Sequence[float], remedies: Sequence[Remedies]
) -> str:
    """`remedies` are by rank."""
    if diagnosis.steps < LEAST_STEPS:
        return "Call diagnose() again after a few more training steps."
    gains = {_FOR_UNEVEN_WORK: diagnosis.waiting_seconds}
    if diagnosis.slowest_phase is not None:
        change = _FOR_SLOWEST_RANK[PHASES.index(diagnosis.slowest_phase)]
        gains = {change.format(diagnosis.slowest_rank): diagnosis.slowest_extra_seconds}
    if len(diagnosis.ranks) > 1:
        phase = communication_by_phase.index(max(communication_by_phase))
        # One rank's last round may have been unlike the rest, as after `sync_gradients()`.
        gains[mode(each[phase] for each in remedies)] = diagnosis.communication_seconds
    before_forward = fmean(rank.before_forward_seconds for rank in diagnosis.ranks)
    share = before_forward / diagnosis.step_seconds
    if share >= _MUCH_BEFORE_FORWARD and diagnosis.slowest_rank is None:
        gains[_FOR_DATA_LOADING.format(share)] = before_forward
    best = max(gains, key=gains.__getitem__)
    if gains[best] < _WORTH_CHANGING * diagnosis.step_seconds:
        return "No change to the communication would help much: the time goes into the model."
    return f"What would help most: {best}."
