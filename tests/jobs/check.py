"""Runs a drawn job in real ranks, and compares it with a replay that never sees a wrapper.

As a program, which `make jobs` runs, it takes the first seed, the number of jobs, and "sharded",
"meshes" or "steps" for the jobs of that file. It runs them on cards if there are any.
"""

import copy
import os
import sys
import warnings
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join

from emulator.counters import allow_faults_from_now_on
from flexreduce import FlexDDP, SyncError
from flexreduce._build import load
from gpu.devices import CARDS, Setup, on_devices
from jobs import meshes, sharded, steps
from jobs.draw import draw_job
from jobs.program import Program, Stack
from support.cases import WIDTH
from support.faults import our_warnings
from support.joinable import StepCounter
from support.oracle import ROUNDING_NOISE, gradients_of, mean_of, set_gradients, with_lazy_buckets
from support.ranks import run_ranks

EXPECTED_WARNINGS = ("could not connect", "are now averaged too", "the buffers 'cache'")
JOBS_AT_ONCE = 100


class JobLost(Exception):
    pass


def build(job):
    torch.manual_seed(0)
    stacks = [Stack(each in job.with_buffers, job.has_caches) for each in range(job.wrappers)]
    freeze(stacks, job.frozen_at_first)
    return stacks


def freeze(stacks, frozen):
    for wrapper, stack in enumerate(stacks):
        for at, layer in enumerate(stack.layers):
            layer.requires_grad_((wrapper, at) not in frozen)


def gradients(models, step):
    parameters = [p for wrapper in step.wrappers for p in models[wrapper].parameters()]
    return [None if p.grad is None else p.grad.cpu().numpy().copy() for p in parameters]


def place_gradients(job, models):
    """Returns the flat buffer, if the job has one."""
    if not job.has_flat_gradients:
        return None
    parameters = [parameter for model in models for parameter in model.parameters()]
    flat = torch.zeros(sum(parameter.numel() for parameter in parameters))
    for parameter, part in zip(
        parameters, flat.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.grad = part.view_as(parameter)
    return flat


def zero_grad(job, models, step, previous):
    """Only a step that cannot raise leaves gradients that the replay knows."""
    keeps = step.keeps_gradients and previous is not None and previous.ending == "exact"
    for model in models:
        model.zero_grad(set_to_none=not (keeps or job.has_flat_gradients))


def replay(job):
    """By phase and step, the gradients after each round."""
    replicas, expected = [build(job) for _ in range(job.world)], {}
    for at, phase in enumerate(job.phases):
        for stacks in replicas:
            freeze(stacks, phase.frozen)
            place_gradients(job, stacks)
        for number, step in enumerate(phase.steps):
            if not step.ending.startswith("exact"):
                continue
            active = [replicas[rank] for rank in step.work]
            for stacks in active:
                zero_grad(job, stacks, step, phase.steps[number - 1] if number else None)
            programs = [Program(job, replicas[rank], step, rank).run() for rank in step.work]
            divisor = len(active) if phase.join == "active" else job.world
            for new, *_ in zip(*programs, strict=True):
                for wrapper in step.wrappers:
                    own = [stacks[wrapper] for stacks in active]
                    average(own if new == "all" else [each.probe for each in own], divisor)
                expected.setdefault((at, number), []).append(gradients(active[0], step))
    return expected


def average(stacks, divisor):
    mean = mean_of([gradients_of(stack) for stack in stacks], divisor)
    for stack in stacks:
        set_gradients(stack, mean)


def register_hooks(job, models):
    for wrapper in job.with_hook:
        models[wrapper].register_comm_hook(None, allreduce_hook)


def check_buffers(models):
    """After a plain step, the next forward must bring rank 0's."""
    for model in models:
        model(torch.randn(4, WIDTH, requires_grad=True) + dist.get_rank(), []).sum().backward()
        theirs = [buffer.clone() for buffer in model.module.norm.buffers()]
        for buffer in theirs:
            dist.broadcast(buffer, 0)
        with torch.no_grad():
            model.eval()(torch.ones(4, WIDTH), [])
        assert all(map(torch.equal, model.train().module.norm.buffers(), theirs))


def check_diagnoses(job, models):
    """Whatever the phase held, all ranks get one answer, and none still counts as blocked."""
    for model in models:
        found = model.diagnose()
        dist.all_gather_object(everyones := [None] * dist.get_world_size(), found)
        assert everyones == [found] * len(everyones) and found.steps <= model.stats().rounds
        assert found.steps or model.stats().rounds <= 1 or any(each.join for each in job.phases)
        assert min(found.compute_seconds, found.waiting_seconds, found.communication_seconds) >= 0
    assert not load().StepTimer.is_blocked()


def run_phase(job, phase, models, rank, results):
    counter = StepCounter() if phase.has_other_joinable else None
    joinables = [*models, counter] if counter else models
    by_initial, flat = phase.join == "initial", place_gradients(job, models)
    with Join(joinables, divide_by_initial_world_size=by_initial) if phase.join else nullcontext():
        for number, step in enumerate(phase.steps):
            if rank not in step.work:
                break
            zero_grad(job, models, step, phase.steps[number - 1] if number else None)
            if step.ending == "lost":  # The failed rank's buckets may meet the model's collective.
                allow_faults_from_now_on()
            try:
                rounds = Program(job, models, step, rank).run()
                results.append([gradients(models, step) for _ in rounds])
                if flat is not None:
                    parts = [p.grad.flatten() for model in models for p in model.parameters()]
                    assert torch.equal(flat, torch.cat(parts)), "the flat buffer is stale"
                if counter:
                    counter.step()
            except (SyncError, torch.OutOfMemoryError) as error:
                results.append(f"{type(error).__name__}: {error}")
                if step.ending == "lost":
                    raise JobLost from None


def train(job, rank, world):
    """By phase and step, the gradients after each round, or the error."""
    torch.set_default_dtype(torch.float64)
    os.environ["FLEXREDUCE_SHM"] = str(int(job.uses_shared_memory))
    if not job.has_sockets:
        warnings.filterwarnings("ignore", "flexreduce could not connect")
        os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    wrap = with_lazy_buckets if job.has_lazy_buckets else FlexDDP
    models, results = [wrap(stack, **job.options) for stack in build(job)], []
    register_hooks(job, models)
    with our_warnings() as warned, suppress(JobLost):
        for phase in job.phases:
            if phase.begins_with_copy:
                models = copy.deepcopy(models)
                register_hooks(job, models)
            freeze([model.module for model in models], phase.frozen)
            results.append([])
            run_phase(job, phase, models, rank, results[-1])
            check_diagnoses(job, models)
        check_buffers(models)
    assert all(any(words in text for words in EXPECTED_WARNINGS) for text in warned), warned
    return results, replay(job) if rank == 0 else None


def check_step(step, got, expected):
    """`got` is by active rank. Returns how the step ended."""
    errors = {rank: result for rank, result in got.items() if isinstance(result, str)}
    if not errors:
        assert step.ending.startswith("exact"), "no rank raised"
        first = next(iter(got.values()))
        for result in got.values():
            rounds = chain(*result), chain(*first), chain(*expected)
            for own, first_ranks, mean in zip(*rounds, strict=True):
                assert (own is None) == (mean is None), "a gradient is wrongly None, or wrongly not"
                if own is not None:
                    assert np.array_equal(own, first_ranks), "the ranks' bits differ"
                    allowed = max(1e-9 * abs(mean).max(), ROUNDING_NOISE)
                    assert np.allclose(own, mean, 0, allowed), "it is not the mean"
        return "exact"
    wanted = {
        "exact": ("no error",),
        "late": ("SyncError", "after its bucket had gone to the comm hook"),
        "refused": ("SyncError", "in the same order"),
        "failed": ("PeerBackwardError", f"backward raised on rank {step.culprit}"),
        "lost": ("RankLostError", f"backward raised on rank {step.culprit}"),
    }
    for ending in step.ending.split(" or "):
        words = dict.fromkeys(got, wanted[ending]) | {step.culprit: ("OutOfMemoryError: scripted",)}
        if all(word in errors.get(rank, "") for rank in got for word in words[rank]):
            return ending
    raise AssertionError(f"the ranks raised {errors}")


def on_cpus(body, world, jobs=1):
    return run_ranks(body, world, timeout=20, deadline=50 + 10 * jobs)


def on_cards(body, world, jobs=1):
    return on_devices(body, Setup("nccl", world), timeout=40, deadline=70 + 20 * jobs)


def check_sharded_jobs(seeds, run=on_cpus, train=sharded.train):
    """They share their ranks, whose start takes longer than a job. Returns how many ran."""
    for world in (2, 3, 4):
        if own := [seed for seed in seeds if 2 + seed % 3 == world]:
            run(partial(train, own), world, len(own))
    return Counter({"jobs passed": len(seeds)})


check_step_jobs = partial(check_sharded_jobs, train=steps.train)


def check_mesh_jobs(seeds, run=on_cpus):
    """The same for jobs on meshes. Only 8 ranks can have replicas of experts and of shards too."""
    for world in (4, 8):
        if own := [seed for seed in seeds if (8 if seed % 10 == 9 else 4) == world]:
            run(partial(meshes.train, own), world, 2 * len(own))
    return Counter({"jobs passed": len(seeds)})


def check_job(seed, run=on_cpus):
    """Returns how many of its steps ended in each way."""
    job, endings = draw_job(seed), Counter()
    results, (expected, *_) = zip(*run(partial(train, job), job.world), strict=True)
    for at, phase in enumerate(job.phases):
        for number, step in enumerate(phase.steps):
            got = {rank: results[rank][at][number] for rank in step.work}
            try:
                endings[check_step(step, got, expected.get((at, number)))] += 1
            except AssertionError as error:
                raise AssertionError(f"phase {at}, step {number}: {error}\n{step}") from None
            if step.ending == "lost":
                return endings
    return endings


if __name__ == "__main__":
    import conftest  # noqa: F401  It loads, before any fork, what every rank needs.

    first_seed, count = map(int, sys.argv[1:3])
    kinds = {"sharded": check_sharded_jobs, "meshes": check_mesh_jobs, "steps": check_step_jobs}
    check_many = kinds[sys.argv[3]] if sys.argv[3:] else None
    run = on_cards if CARDS else on_cpus
    seeds, total = range(first_seed, first_seed + count), Counter()
    size = JOBS_AT_ONCE if check_many else 1
    for start in range(0, count, size):
        try:
            if check_many:
                total += check_many(seeds[start : start + size], run)
            else:
                total += check_job(seeds[start], run) + Counter(["jobs passed"])
        except AssertionError as error:
            total["JOBS FAILED"] += 1
            print(f"from seed {seeds[start]}: {error}", flush=True)
    print(dict(total))
    sys.exit(total["JOBS FAILED"] > 0)
