"""A forward in which nothing is trainable, and parameters that are unfrozen after wrapping."""

import copy
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

from combinations.steps import (
    Stack,
    batch,
    in_backward,
    inserted,
    no_sync,
    plain,
    run_scenario,
    scenario,
    train,
    uneven,
)
from support.faults import our_warnings


@contextmanager
def frozen(module):
    module.requires_grad_(False)
    yield
    module.requires_grad_(True)


def attack(model, inputs, count):
    with frozen(model):
        for _ in range(count):
            model(inputs.requires_grad_()).square().sum().backward()
            inputs = (inputs + 0.1 * inputs.grad.sign()).detach()
    return inputs


@pytest.mark.parametrize("buffers", [False, True])
def test_an_attack_is_local_and_leaves_gradients_alone(buffers, transport):
    def step(model, index):
        with no_sync(model):
            plain(model, index)
        held = [parameter.grad.clone() for parameter in model.parameters()]
        inputs = attack(model, batch(index, 1), 1 + index)
        assert all(map(torch.equal, held, (each.grad for each in model.parameters())))
        model(inputs).square().sum().backward()

    def body(rank):
        model = rank.wrap(Stack(buffers))
        for _ in range(4):
            train(rank, model, step)
        assert model.stats().rounds == 4

    run_scenario(body, world=3)


@scenario(world=3)
def test_a_rank_may_leave_out_an_attack_that_begins_the_step(rank):
    model = rank.wrap(Stack(buffers=True))
    for _ in range(4):
        train(rank, model, lambda model, at: model(attack(model, batch(at), at)).sum().backward())


@scenario(world=3)
def test_attacks_of_unequal_length_meet_the_models_own_collectives(rank):
    def step(model, index, length):
        path = inserted(in_backward(lambda _: dist.all_reduce(torch.ones(3))), 3)
        model(attack(model, batch(index), length), path).square().sum().backward()

    model = rank.wrap(Stack(buffers=True))
    train(rank, model, lambda model, index: step(model, index, 1))
    for _ in range(3):
        train(rank, model, lambda model, index: step(model, index, index))


@scenario()
def test_an_attack_may_come_between_forward_and_backward(rank):
    def step(model, index):
        loss = model(batch(index)).square().sum()
        attack(model, batch(index, 1), 2 * index)
        loss.backward()

    model = rank.wrap(Stack())
    for _ in range(3):
        train(rank, model, step)


@scenario()
def test_a_generator_steps_through_a_frozen_discriminator(rank):
    generator, discriminator = rank.wrap(Stack()), rank.wrap(Stack())

    def step(model, index):
        with frozen(discriminator):
            judge = discriminator if model is generator else discriminator.module
            loss = judge(model(batch(index))).square().sum()
        loss.backward()  # The discriminator is trainable again by now.

    for _ in range(4):
        train(rank, generator, step)
        assert generator.stats().rounds == discriminator.stats().rounds + 1
        train(rank, discriminator)


@scenario()
def test_a_rank_that_merely_uses_no_parameter_takes_part(rank):
    def step(model, index):
        model(batch(index).requires_grad_(), [0] if index else [torch.tanh]).sum().backward()

    model = rank.wrap(Stack())
    for _ in range(3):
        train(rank, model, step)


def buffers_after_each(wrap, rank, program):
    """The letters are a training step, a frozen forward, and forwards without grad or sync."""
    torch.manual_seed(0)
    model, seen = wrap(Stack(buffers=True)), []
    for number, letter in enumerate(program):
        inputs = batch(rank.index, number)
        if letter == "t":
            model(inputs).sum().backward()
        elif letter == "f":
            attack(model, inputs, 1)
        else:
            with torch.no_grad() if letter == "g" else model.no_sync():
                model(inputs)
        seen.append(model.module.norm.running_mean.tolist())
    return seen


@pytest.mark.parametrize("program", ["ffff", "tftfft", "tgfffgff", "tsfftsft"])
def test_frozen_forwards_broadcast_buffers_as_under_ddp(program):
    def body(rank):
        ours = buffers_after_each(rank.wrap, rank, program)
        assert ours == buffers_after_each(DistributedDataParallel, rank, program)

    run_scenario(body)


@scenario()
def test_a_frozen_teacher_gets_buffers_and_leaves_the_student_its_overlap(rank):
    first = Stack(buffers=True)
    teacher = rank.wrap(copy.deepcopy(first)).requires_grad_(False)
    student, events = rank.wrap(Stack()), []

    def hook(group, bucket):
        events.append("bucket")
        return allreduce_hook(group, bucket)

    student.register_comm_hook(dist.group.WORLD, hook)
    path = inserted(in_backward(lambda _: events.append("first layer")), 1)
    for number in range(4):
        events.clear()
        inputs, expected = batch(rank.index, number), copy.deepcopy(first)
        (student(inputs, path) - teacher(inputs)).square().sum().backward()
        expected(inputs)
        assert torch.equal(teacher.module.norm.running_mean, expected.norm.running_mean)
        first(batch(0, number))
    assert events[0] == "bucket" and teacher.stats().rounds == 0


@scenario(world=3)
def test_a_frozen_teacher_needs_no_place_in_a_join(rank):
    teacher = rank.wrap(Stack(buffers=True)).requires_grad_(False)
    student = rank.wrap(Stack())

    def step(model, index):
        source = teacher if model is student else copy.deepcopy(teacher.module)
        (model(batch(index)) - source(batch(index))).square().sum().backward()

    with student.join():
        for active in uneven(rank, [1, 4, 2]):
            train(rank, student, step, active)


@scenario()
def test_each_parameter_that_joins_is_named_once(rank):
    module = Stack()
    with our_warnings() as texts:
        with frozen(module.layers[4:]):
            model = rank.wrap(module)
            train(rank, model)
            module.layers[5].requires_grad_(True)
            train(rank, model)
        module.layers.append(nn.Linear(8, 8))
        for _ in range(3):
            train(rank, model, lambda model, at: model(batch(at), range(7)).sum().backward())
            attack(model, batch(0), 1)
    if rank.index > 0:
        assert not texts
        return
    first, second = texts
    assert "'layers.5.weight', 'layers.5.bias'." in first
    assert "layers.4.bias" in second and "layers.6.bias" in second and "layers.5" not in second
    assert "_ddp_params_and_buffers_to_ignore" in first


@scenario()
def test_an_ignored_head_stays_local_and_is_not_named(rank):
    module = Stack()
    module._ddp_params_and_buffers_to_ignore = ["layers.5.weight", "layers.5.bias"]
    twin = copy.deepcopy(module)
    with our_warnings() as texts:
        with frozen(module.layers[5]):
            model = rank.wrap(module)
        plain(model, rank.index)
    plain(twin, rank.index)
    assert not texts and torch.equal(module.layers[5].bias.grad, twin.layers[5].bias.grad)
