"""Draws a whole training job from a seed: what every rank does, and how each step must end."""

import random
from dataclasses import dataclass, field

DEPTH = 4
RUNNERS = ("direct", "narrow", "narrow", "reentrant", "non_reentrant")
TABLE_USES = (None, "lookup", "lookup", "lookup", "tied", "cast", "every row", "penalty")


@dataclass
class Pass:
    """One rank's forward through one wrapper. A stage is a layer with its runner, or an action."""

    wrapper: int
    stages: list[tuple[int, str] | str]
    is_checkpointed: bool = False  # The whole wrapper is inside a reentrant checkpoint.


@dataclass
class Work:
    """What one rank does in one step."""

    passes: list[Pass]
    by_hand: list[int] = field(default_factory=list)  # `sync_gradients()`, after any backward.
    skips: str | None = None  # "forward", "backward", or "failed backward", which raises at once.
    local_steps: int = 0  # Under `no_sync`, first.
    extra_forward: bool = False  # Under `no_grad`, between forward and backward.
    from_hook: bool = False  # The backward is started by a hook in another graph.
    attacks: int = 0  # Forwards and backwards with every wrapper frozen, before all else.
    swaps: bool = False  # Each loss has a `functional_call` with frozen copies of the parameters.
    table: str | None = None  # How each forward uses the embedding table: one of TABLE_USES.
    auxiliary: str | None = None  # Last, a backward of the "probes", or "by hand" in its place.


@dataclass
class Step:
    seed: int
    wrappers: list[int]
    work: dict[int, Work]  # By active rank.
    backwards: str = "one"  # Or "repeated", or "two forwards first".
    keeps_gradients: bool = False  # `zero_grad(set_to_none=False)`.
    # "exact", "refused", "failed", or "lost", which ends the job. "exact or late" and "failed or
    # late" also allow the error about a gradient that came too late for a comm hook.
    ending: str = "exact"
    culprit: int | None = None


@dataclass
class Phase:
    steps: list[Step]
    frozen: list[tuple[int, int]]  # Wrapper and layer.
    begins_with_copy: bool
    join: str | None  # "initial" or "active", which is the divisor.
    has_other_joinable: bool


@dataclass
class Job:
    world: int
    wrappers: int
    with_buffers: list[int]
    with_hook: list[int]
    uses_shared_memory: bool
    has_sockets: bool
    has_lazy_buckets: bool
    has_flat_gradients: bool  # Every `.grad` is a view of one tensor.
    has_caches: bool  # Modules with buffers have one more, which grows on some ranks.
    has_tables: bool
    flushes: bool  # `_delay_all_reduce()` stands in for `sync_gradients()`.
    options: dict
    frozen_at_first: list[tuple[int, int]]
    phases: list[Phase] = field(default_factory=list)


def _some(dice, items, chance):
    return [item for item in items if dice.random() < chance]


def _frozen(dice, wrappers):
    """The first layer never is, so that every wrapper has something to train."""
    return _some(dice, [(w, layer) for w in range(wrappers) for layer in range(1, DEPTH)], 0.15)


def _passes(dice, wrappers, may_reorder):
    order = dice.sample(wrappers, len(wrappers)) if may_reorder else wrappers
    return [
        Pass(
            each, [(dice.randrange(DEPTH), dice.choice(RUNNERS)) for _ in range(dice.randrange(6))]
        )
        for each in order
    ]


def _insert(dice, work, action):
    stages = dice.choice(work.passes).stages
    stages.insert(dice.randint(0, len(stages)), action)


def _add_collectives(dice, step, count, is_per_iteration):
    """Every rank must issue them, and must have reached some wrapper before the first."""
    checkpointed, from_hook = _some(dice, step.wrappers, 0.1), dice.random() < 0.1
    for work in step.work.values():
        if dice.random() < 0.1:
            checkpointed, from_hook = _some(dice, step.wrappers, 0.3), dice.random() < 0.2
        work.from_hook = from_hook
        for each in work.passes:
            each.is_checkpointed = each.wrapper in checkpointed and not is_per_iteration
        for _ in range(count):
            _insert(dice, work, dice.choice(["collective in hook", "collective in function"]))


def _add_disagreements(dice, step, is_per_iteration):
    order = dice.sample(step.wrappers, len(step.wrappers))
    for work in step.work.values():
        work.from_hook = dice.random() < 0.08
        for each in work.passes:
            each.is_checkpointed = dice.random() < 0.08 and not is_per_iteration
        if dice.random() < 0.15:
            work.skips = dice.choice(["forward", "backward", "failed backward"])
            work.by_hand = list(order)
        elif len(order) > 1 and dice.random() < 0.1 and not is_per_iteration:
            work.passes = [each for each in work.passes if each.wrapper != order[-1]]
            work.by_hand = order[-1:]


def _add_habits(dice, job, step, collectives):
    # Frozen forwards broadcast buffers, so all ranks or none must have one. A rank that is in a
    # collective of the model's may be unable to serve a peer that has more of them.
    fewest_attacks = 1 if job.with_buffers else 0
    is_plain = step.ending == "exact" and not collectives
    has_attacks = dice.random() < 0.2 and (is_plain or not job.with_buffers)
    for work in step.work.values():
        work.attacks = dice.randint(fewest_attacks, 3) if has_attacks else 0
        work.swaps = dice.random() < 0.08
    has_full_backward = any(not work.by_hand for work in step.work.values())
    if step.ending == "exact" and has_full_backward and dice.random() < 0.2:
        for work in step.work.values():
            work.auxiliary = "by hand" if dice.random() < 0.2 else "probes"
        dice.choice(list(step.work.values())).auxiliary = "probes"


def _add_failure(dice, job, step):
    candidates = [rank for rank, work in step.work.items() if not work.skips]
    if not candidates:
        return
    step.ending, step.culprit = "failed", dice.choice(candidates)
    work = step.work[step.culprit]
    _insert(dice, work, "failure")
    stages = [stage for each in work.passes for stage in each.stages]
    never_reached = stages[: stages.index("failure")]
    if any(str(stage).startswith("collective") for stage in never_reached):
        step.ending = "lost"
        # Only the host channel can end the peers' wait, and it may not be there before a round.
        has_channel = job.has_sockets and job.options["init_sync"]
        if not has_channel or dice.random() < 0.7:
            next(each for each in work.passes if "failure" in each.stages).stages.remove("failure")
            work.passes[0].stages.insert(0, "failure")
            step.ending = "failed"


def _draw_step(dice, job, phase, active, steady_seed, collectives):
    """With a `steady_seed` the graphs are the same as in the last step, so that plans stand."""
    is_per_iteration = phase.has_other_joinable  # torch's loop then wants one forward a round.
    wrappers = list(range(job.wrappers))
    if steady_seed is None and not is_per_iteration and dice.random() < 0.3:
        wrappers = sorted(dice.sample(wrappers, dice.randint(1, job.wrappers)))
    step = Step(dice.getrandbits(32), wrappers, {}, keeps_gradients=dice.random() < 0.15)
    graphs = dice if steady_seed is None else random.Random(steady_seed)
    for rank in active:
        work = step.work[rank] = Work(_passes(graphs, wrappers, graphs.random() < 0.3))
        work.table = graphs.choice(TABLE_USES) if job.has_tables else None
        if not is_per_iteration:
            work.local_steps = dice.choice([0, 0, 0, 0, 1, 2])
            work.extra_forward = dice.random() < 0.1
    if not is_per_iteration:
        step.backwards = dice.choice(["one"] * 8 + ["repeated", "two forwards first"])
    if collectives and len(active) == job.world:
        _add_collectives(graphs, step, collectives, is_per_iteration)
    elif steady_seed is None:
        _add_disagreements(dice, step, is_per_iteration)

    chance = dice.random()
    if chance < 0.1:
        _add_failure(dice, job, step)
    elif chance < 0.25:
        _insert(dice, step.work[dice.choice(active)], "inner backward")
    elif chance < 0.28 and len(wrappers) > 1 and len(active) > 1 and not collectives:
        step.ending = "refused"
        for at, work in enumerate(step.work.values()):
            work.skips, work.by_hand = "forward", wrappers[:: -1 if at == 0 else 1]
    # A comm hook's bucket cannot be repaired, and either of these can make a gradient late for it.
    is_risky = collectives or 0.1 <= chance < 0.25
    if step.ending in ("exact", "failed") and is_risky and job.with_hook:
        step.ending += " or late"
    if not is_per_iteration:
        _add_habits(dice, job, step, collectives)
    return step


def _draw_phase(dice, job):
    # A comm hook does its own dividing.
    join = dice.choice([None, None, "initial", "initial" if job.with_hook else "active"])
    has_other_joinable = join is not None and dice.random() < 0.25
    phase = Phase([], _frozen(dice, job.wrappers), dice.random() < 0.15, join, has_other_joinable)
    length = dice.randint(3, 7)
    counts = [dice.randint(0, length) if join else length for _ in range(job.world)]
    steady_seed = dice.getrandbits(32) if dice.random() < 0.5 else None
    collectives = dice.choice([0, 0, 1, 3])
    for number in range(max(counts)):
        active = [rank for rank, count in enumerate(counts) if count > number]
        is_surprise = number >= 3 and dice.random() < 0.4
        step = _draw_step(
            dice,
            job,
            phase,
            active,
            None if is_surprise else steady_seed,
            dice.randrange(4) if is_surprise else collectives,
        )
        phase.steps.append(step)
    return phase


def draw_job(seed):
    dice = random.Random(seed)
    wrappers = dice.choice([1, 1, 2, 2, 3])
    job = Job(
        world=dice.choice([2, 2, 3, 3, 4]),
        wrappers=wrappers,
        with_buffers=_some(dice, range(wrappers), 0.4),
        with_hook=_some(dice, range(wrappers), 0.15),
        uses_shared_memory=dice.random() < 0.35,
        has_sockets=dice.random() < 0.9,
        has_lazy_buckets=dice.random() < 0.15,
        has_flat_gradients=dice.random() < 0.15,
        has_caches=dice.random() < 0.3,
        has_tables=dice.random() < 0.6,
        flushes=dice.random() < 0.2,
        options={
            "bucket_cap_mb": dice.choice([0.0003, 0.001, 0.001, None]),
            "gradient_as_bucket_view": dice.random() < 0.85,
            "static_graph": dice.random() < 0.1,
            "init_sync": dice.random() < 0.85,
        },
        frozen_at_first=_frozen(dice, wrappers),
    )
    for _ in range(3):
        job.phases.append(_draw_phase(dice, job))
    return job
