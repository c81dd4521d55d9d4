"""``diagnose()``: the ranks share their steps' times, and each works out the same answer."""

import json
import socket
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from flexreduce._diagnose.advice import Remedies, choose_advice
from flexreduce._diagnose.analysis import RankRecord, Step, analyse
from flexreduce.diagnosis import Diagnosis
from flexreduce.errors import RankLostError

if TYPE_CHECKING:
    from flexreduce._C import StepTimer

DIAGNOSE_CALL = "diagnose(), which every rank must call"  # For the message about a stall.


def _encode(rank: int, timer: "StepTimer", remedies: Remedies) -> str:
    """Times travel as whole microseconds, which keeps a rank's line near 2 kB."""
    steps = [
        [step.round, step.bytes_sent, step.bytes_skipped]
        + [round(1e6 * seconds) for seconds in (*step.computing, *step.blocked)]
        for step in timer.recent_steps()
    ]
    return json.dumps([rank, socket.gethostname(), steps, remedies], separators=(",", ":"))


def _decode(line: str) -> tuple[RankRecord, Remedies]:
    rank, host, rows, remedies = json.loads(line)
    steps = {}
    for round_, sent, skipped, *microseconds in rows:
        seconds = [each / 1e6 for each in microseconds]
        steps[round_] = Step(seconds[:3], seconds[3:], sent, skipped)
    return RankRecord(rank, host, steps), Remedies(*remedies)


def diagnose(
    rank: int, timer: "StepTimer", remedies: Remedies, exchange: Callable[[str], Sequence[str]]
) -> Diagnosis:
    """`exchange` takes this rank's line, and returns those of all ranks."""
    try:
        lines = exchange(_encode(rank, timer, remedies))
    except RankLostError as error:
        hint = "Every rank must call diagnose(), even if only one prints its result"
        raise RankLostError(f"{error}. {hint}") from None
    records, everyones_remedies = zip(*sorted(map(_decode, lines)), strict=True)
    diagnosis, communication_by_phase = analyse(records)
    advice = choose_advice(diagnosis, communication_by_phase, everyones_remedies)
    return replace(diagnosis, advice=advice)
