"""Divides the ranks' steps into computing, waiting and communication, and finds the slowest rank.

A rank cannot tell whether it is blocked by the network or by a peer that has not arrived, but the
ranks together can: the last to arrive waits only for the network.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, median, stdev
from typing import NamedTuple

from flexreduce.diagnosis import Diagnosis, RankTimes

PHASES = ("before forward", "in forward", "in backward")
# A rank stands out only if it takes longer than the others by this share of a step, and this much.
_LEAST_SHARE, _LEAST_SECONDS = 0.1, 0.001
_LEAST_STANDARD_ERRORS = 4
_LEAST_DELAYS = 3
LEAST_STEPS = 3  # To tell a slow rank from chance.
_MOST_PAUSES, _PAUSE_IN_STEPS = 2, 3


class Step(NamedTuple):
    """On one rank. The times are in seconds, by phase."""

    computing: Sequence[float]
    blocked: Sequence[float]
    bytes_sent: int = 0
    bytes_skipped: int = 0


class RankRecord(NamedTuple):
    rank: int
    host: str
    steps: dict[int, Step]  # By round.


_Steps = Sequence[Sequence[Step]]  # By step, and then by rank.


def _length(ranks: Sequence[Step]) -> float:
    return fmean(sum(step.computing) + sum(step.blocked) for step in ranks)


def _shared_steps(records: Sequence[RankRecord]) -> _Steps:
    rounds = sorted(set.intersection(*(set(record.steps) for record in records)))
    return [[record.steps[each] for record in records] for each in rounds]


def _least_blocked(ranks: Sequence[Step]) -> list[float]:
    return [min(step.blocked[phase] for step in ranks) for phase in range(len(PHASES))]


def _communication(ranks: Sequence[Step]) -> float:
    """The greater of two lower bounds.

    The first is too low if a broadcast's receivers wait in one phase and its sender in the next.
    The second is too low if one rank's long forward runs beside another's long backward.
    """
    longest_work = sum(max(step.computing[phase] for step in ranks) for phase in range(len(PHASES)))
    return max(sum(_least_blocked(ranks)), _length(ranks) - longest_work)


def _leads(values: Sequence[float]) -> list[float]:
    """By how much each exceeds the mean of the others."""
    total, others = sum(values), len(values) - 1
    return [value - (total - value) / others for value in values]


def _stands_out(leads_by_step: Sequence[Sequence[float]], position: int, least: float) -> bool:
    """Ranks that draw their own graphs take turns at being last, and none of those is to blame."""
    own = [leads[position] for leads in leads_by_step]
    if len(own) < LEAST_STEPS or fmean(own) < least:
        return False
    if fmean(own) >= _LEAST_STANDARD_ERRORS * stdev(own) / math.sqrt(len(own)):
        return True
    # A rank that is slow only now and then stands out if nearly all delays are its own.
    last_ranks = [leads.index(max(leads)) for leads in leads_by_step if max(leads) >= fmean(own)]
    return last_ranks.count(position) >= max(_LEAST_DELAYS, 0.9 * len(last_ranks))


def _with_slowest_rank(diagnosis: Diagnosis, steps: _Steps) -> Diagnosis:
    leads_by_step = [_leads([sum(step.computing) for step in ranks]) for ranks in steps]
    mean_leads = [fmean(leads) for leads in zip(*leads_by_step, strict=True)]
    position = mean_leads.index(max(mean_leads))
    least = max(_LEAST_SHARE * diagnosis.step_seconds, _LEAST_SECONDS)
    if not _stands_out(leads_by_step, position, least):
        return diagnosis
    leads_by_phase = [
        sum(_leads([step.computing[phase] for step in ranks])[position] for ranks in steps)
        for phase in range(len(PHASES))
    ]
    # With several slow ranks, as on one slow host, the slowest is hardly ahead of the next.
    works = [fmean(sum(step.computing) for step in own) for own in zip(*steps, strict=True)]
    nearly_as_long = works[position] - (works[position] - min(works)) / 4
    slow = [at for at, work in enumerate(works) if work >= nearly_as_long]
    return replace(
        diagnosis,
        slowest_rank=diagnosis.ranks[position].rank,
        slowest_host=diagnosis.ranks[position].host,
        slowest_phase=PHASES[leads_by_phase.index(max(leads_by_phase))],
        slowest_extra_seconds=works[position] - fmean(w for w in works if w < nearly_as_long),
        nearly_as_slow=tuple(diagnosis.ranks[at].rank for at in slow if at != position),
    )


def _times_of(record: RankRecord, steps: Sequence[Step]) -> RankTimes:
    before, forward, backward = map(fmean, zip(*(step.computing for step in steps), strict=True))
    blocked = fmean(sum(step.blocked) for step in steps)
    return RankTimes(record.rank, record.host, before, forward, backward, blocked)


def _analyse(records: Sequence[RankRecord], steps: _Steps) -> tuple[Diagnosis, list[float]]:
    everyones = [step for ranks in steps for step in ranks]
    computing = fmean(sum(step.computing) for step in everyones)
    blocked = fmean(sum(step.blocked) for step in everyones)
    communication = min(fmean(map(_communication, steps)), blocked)
    diagnosis = Diagnosis(
        steps=len(steps),
        step_seconds=computing + blocked,
        compute_seconds=computing,
        waiting_seconds=blocked - communication,
        communication_seconds=communication,
        bytes_sent=round(fmean(step.bytes_sent for step in everyones)),
        bytes_skipped=round(fmean(step.bytes_skipped for step in everyones)),
        ranks=tuple(map(_times_of, records, zip(*steps, strict=True))),
    )
    if len(records) > 1:
        diagnosis = _with_slowest_rank(diagnosis, steps)
    return diagnosis, [fmean(each) for each in zip(*map(_least_blocked, steps), strict=True)]


def analyse(records: Sequence[RankRecord]) -> tuple[Diagnosis, list[float]]:
    """Returns a diagnosis with no advice, and an estimate of the communication in each phase."""
    steps = _shared_steps(records)
    if not steps:
        return Diagnosis(), [0.0] * len(PHASES)
    longest_usual = _PAUSE_IN_STEPS * median(map(_length, steps))
    usual = [ranks for ranks in steps if _length(ranks) <= longest_usual]
    # The odd long step is a warm-up, an evaluation or a checkpoint. More of them are part of the
    # job, but must not hide a rank that is slow in all the others.
    choices = [usual] if len(steps) - len(usual) <= _MOST_PAUSES else [steps, usual]
    results = [_analyse(records, each) for each in choices]
    return next((each for each in results if each[0].slowest_rank is not None), results[0])
