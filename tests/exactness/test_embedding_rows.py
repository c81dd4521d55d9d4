"""Only the rows that were looked up are sent, where that pays, and every use stays exact."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from flexreduce import PeerBackwardError, SyncError
from support.cases import WIDTH, Case, block, mse, no_sync, non_reentrant, reentrant
from support.marks import slow
from support.oracle import Subject, assert_gradients, check_case, with_lazy_buckets
from support.ranks import run_ranks

WORDS = 200
ROW_BYTES = WIDTH * 8
TABLE_BYTES = WORDS * ROW_BYTES
OTHER_BYTES = 3 * (WIDTH + 1) * ROW_BYTES
SETTLED = 4  # Steps after which the table has been split, and the plan stands.


@pytest.fixture(autouse=True)
def on_the_process_group(monkeypatch):
    monkeypatch.setenv("FLEXREDUCE_SHM", "0")


class Words(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.table = nn.Embedding(WORDS, WIDTH, **options)
        self.layers = nn.Sequential(*(block() for _ in range(3)))

    def forward(self, ids, is_tied=False, look_up=None, between=None):
        x = look_up(self.table, ids) if look_up else self.table(ids)
        x = self.layers(between(x) if between else x)
        return functional.linear(x, self.table.weight) if is_tied else x


def ids(count=6):
    return torch.randint(WORDS, (2, count // 2))


def untied(model, raw, rank, step):
    mse(model(ids())).backward()


def tied(model, raw, rank, step):
    mse(model(ids(), is_tied=True)).backward()


def with_hook(x, hook):
    x = x.clone()
    x.register_hook(hook)
    return x


class Product(torch.autograd.Function):
    """A loss that is one node, which gives the table a gradient before any hook has run."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x.sum() * weight.sum()

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return (grad * weight.sum()).expand_as(x), (grad * x.sum()).expand_as(weight)


def accumulated(model, raw, rank, step):
    with no_sync(model, raw):
        tied(model, raw, rank, step) if rank else untied(model, raw, rank, step)
    untied(model, raw, rank, step)


def repeated(model, raw, rank, step):
    loss = mse(model(ids(), is_tied=step % 2))
    loss.backward(retain_graph=True)
    loss.backward()


def hooked(register):
    def step_of(model, raw, rank, step):
        handle = register(raw.table.weight) if rank == 0 else None
        tied(model, raw, rank, step) if step % 2 else untied(model, raw, rank, step)
        if handle:
            handle.remove()

    return step_of


def add_one_to_grad(parameter):
    parameter.grad += 1


def hook_on_the_lookup(table, ids):
    x = table(ids)
    x.grad_fn.register_hook(lambda given, _: (given[0] + 1,))
    return x


def shares_its_gradient(model, raw, rank, step):
    def look_up(table, ids):
        return table(ids) + (table.weight + raw.layers[0][0].bias.repeat(WORDS, 1))[:2, None]

    mse(model(ids(), look_up=look_up)).backward()


def around_the_lookup(action):
    """The action runs in backward, after the table's own lookup or before it."""

    def step_of(model, raw, rank, step):
        def run(_):
            with torch.enable_grad():
                action(raw.table)

        earlier = with_hook(torch.zeros((), requires_grad=True), run)
        between = (lambda x: with_hook(x, run)) if step % 2 else None
        (mse(model(ids(), between=between)) + earlier).backward()

    return step_of


def looked_up_by(look_up, **how):
    return lambda model, raw, rank, step: mse(model(ids(), look_up=look_up, **how)).backward()


def checkpointed(run):
    return looked_up_by(
        lambda table, ids: run(lambda x: table(ids) * x, torch.ones((), requires_grad=True))
    )


def different_on_each_rank(model, raw, rank, step):
    kind = (rank + step) % 4
    look_ups = [
        None,
        lambda table, ids: torch.ones(2, WIDTH),
        lambda table, ids: table.weight[ids],
        lambda table, ids: functional.embedding(ids, table.weight, sparse=True),
    ]
    mse(model(ids(), is_tied=step % 3 == rank, look_up=look_ups[kind])).backward()


def reuses_the_ids(model, raw, rank, step):
    words = ids()
    earlier = with_hook(torch.zeros((), requires_grad=True), lambda _: words.zero_().sum() * 0.0)
    (mse(model(words)) + earlier).backward()


STEPS = {
    "untied": untied,
    "tied": tied,
    "accumulated": accumulated,
    "repeated": repeated,
    "two lookups": looked_up_by(lambda table, ids: table(ids) * table(ids.int() // 2)),
    "two lookups, tied": looked_up_by(
        lambda table, ids: table(ids) * table(ids // 2), is_tied=True
    ),
    "no ids": lambda model, *_: model(ids(0)).sum().backward(),
    "every row": lambda model, *_: mse(model(torch.arange(WORDS))).backward(),
    "tensor hook": hooked(lambda weight: weight.register_hook(lambda grad: grad.square() + 1)),
    "post-accumulate hook": hooked(lambda w: w.register_post_accumulate_grad_hook(add_one_to_grad)),
    "hook on the lookup": looked_up_by(hook_on_the_lookup),
    "penalty": lambda model, raw, *_: (mse(model(ids())) + raw.table.weight.norm()).backward(),
    "penalty first": lambda model, raw, *_: (
        raw.table.weight.norm() + mse(model(ids()))
    ).backward(),
    "fused loss": lambda model, raw, *_: Product.apply(model(ids()), raw.table.weight).backward(),
    "shares its gradient": shares_its_gradient,
    "inner backward": around_the_lookup(lambda table: table(torch.arange(9)).sum().backward()),
    "reentrant": checkpointed(reentrant),
    "non-reentrant": checkpointed(non_reentrant),
    "only the layers": lambda m, raw, *_: mse(m(ids())).backward(inputs=[*raw.layers.parameters()]),
    "different on each rank": different_on_each_rank,
    "reuses the ids": reuses_the_ids,
}


@pytest.mark.parametrize(
    "before", [slow(None), slow(untied), tied], ids=["at once", "untied", "tied"]
)
def test_every_use_of_a_table_is_exact(before):
    """Each meets a table that is only being tried, and one that is split."""

    def body(rank, world):
        for name, step_of in STEPS.items():
            subject = Subject(rank, world, Words)
            try:
                subject.check_steps(SETTLED if before else 0, before)
                subject.check_steps(6, step_of)
                subject.check_steps(2, tied)
            except AssertionError as error:
                raise AssertionError(f"{name}: {error}") from None

    run_ranks(body, 3)


@pytest.mark.parametrize("step_of", [untied, tied])
@pytest.mark.parametrize(
    "how",
    [
        {"table": {"padding_idx": 3, "scale_grad_by_freq": True}},
        {"set_to_none": False},
        {"gradient_as_bucket_view": False},
        {"wrapper": with_lazy_buckets},
        {"reduce_dtype": torch.bfloat16, "tolerance": 0.02},
        {"static_graph": True},
    ],
    ids=lambda how: next(iter(how)),
)
def test_rows_are_exact_under_every_option(how, step_of):
    how = dict(how)
    table, set_to_none = how.pop("table", {}), how.pop("set_to_none", True)
    case = Case("words", lambda: Words(**table), step_of, set_to_none=set_to_none)
    last = check_case(case, **how)[0][-1].last
    assert last.bytes_repaired == 0 and last.host_messages == 2


def test_an_edit_of_the_gradient_after_the_lookup_is_seen():
    def edit(table):
        table.weight.grad += 1

    def body(rank, world):
        subject = Subject(rank, world, Words)
        subject.check_steps(SETTLED, untied)
        subject.check_steps(1, around_the_lookup(edit))

    run_ranks(body)


def settled_round(step_of, steps=SETTLED + 2):
    return check_case(Case("words", Words, step_of), steps=steps)[0][-1].last


def overlapping_ids(rank):
    return torch.tensor([5, 5, 7, 100 + rank])


def test_an_untied_table_sends_only_the_rows_that_some_rank_looked_up():
    last = settled_round(lambda model, raw, rank, _: mse(model(overlapping_ids(rank))).backward())
    assert last.bytes_sent == OTHER_BYTES + 4 * ROW_BYTES
    assert last.bytes_skipped == TABLE_BYTES - 4 * ROW_BYTES
    assert last.bytes_repaired == last.late_gradients == 0


def test_a_tied_table_leaves_before_the_layers_have_run_and_its_rows_follow():
    def body(rank, world):
        subject = Subject(rank, world, Words)
        subject.check_steps(SETTLED, tied)
        subject.raw.zero_grad()
        with torch.profiler.profile(record_shapes=True) as profile:
            mse(subject.model(overlapping_ids(rank), is_tied=True)).backward()
        events = sorted(profile.events(), key=lambda event: event.time_range.start)
        names = [event.name for event in events]
        assert names.index("flexreduce::launch") < names.index("TanhBackward0")
        return [event.input_shapes[0] for event in events if event.name == "gloo:all_reduce"]

    sizes = run_ranks(body)[0]
    assert (sizes[0], sizes[-1]) == ([WORDS * WIDTH], [4 * WIDTH])


@pytest.mark.parametrize("name", ["every row", "tensor hook", "penalty", "fused loss"])
def test_where_rows_do_not_pay_the_table_travels_whole_and_once(name):
    def step_of(model, raw, rank, step):
        if name == "tensor hook" and rank and step >= SETTLED:
            raw.table.weight.register_hook(lambda grad: grad)
        (untied if step < SETTLED else STEPS[name])(model, raw, rank, step)

    last = settled_round(step_of, steps=SETTLED + 12)
    assert (last.bytes_sent, last.bytes_repaired) == (OTHER_BYTES + TABLE_BYTES, 0)
    assert last.host_messages == 1


def test_a_table_is_tried_again_later():
    def step_of(model, raw, rank, step):
        (STEPS["every row"] if step == 0 else untied)(model, raw, rank, step)

    history = check_case(Case("words", Words, step_of), steps=72)[0]
    assert history[60].last.bytes_skipped == 0 and history[-1].last.bytes_skipped > 0


@pytest.mark.parametrize("step_of", [untied, tied])
def test_a_rank_that_has_joined_takes_part_in_the_rows(step_of):
    def body(rank, world):
        subject = Subject(rank, world, Words)
        with subject.model.join():
            for step in range(SETTLED + 3 * rank):
                subject.raw.zero_grad()
                subject.run(step_of, step)
                active = range(step >= SETTLED, world)
                expected = subject.expected(step_of, step, ranks=active, divisor=world)
                assert_gradients(subject.raw, expected)
        assert subject.model.stats().total.bytes_repaired == 0

    run_ranks(body)


@pytest.mark.parametrize("step_of", [untied, tied])
def test_a_failure_between_the_parts_can_be_retried(step_of):
    def fail(_):
        raise torch.OutOfMemoryError("scripted")

    def body(rank, world):
        subject = Subject(rank, world, Words)
        subject.check_steps(SETTLED, step_of)
        subject.raw.zero_grad()
        between = (lambda x: with_hook(x, fail)) if rank else None
        with pytest.raises(torch.OutOfMemoryError if rank else PeerBackwardError):
            mse(subject.model(ids(), step_of is tied, between=between)).backward()
        subject.check_steps(2, step_of)

    run_ranks(body)


def test_a_hook_that_would_miss_the_dense_part_is_refused():
    def body(rank, world):
        subject = Subject(rank, world, Words)
        subject.check_steps(SETTLED, tied)

        def register(_):
            handles.append(subject.raw.table.weight.register_hook(lambda grad: grad * 2))

        handles = []
        loss = mse(subject.model(ids(), True, between=lambda x: with_hook(x, register)))
        with pytest.raises(SyncError, match=rf"'table.weight' during backward on rank {rank}"):
            loss.backward()
        handles[0].remove()
        subject.check_steps(2, tied)

    run_ranks(body)


def test_a_hook_put_on_the_lookup_during_backward_sees_its_gradient():
    def step_of(model, raw, rank, step):
        def between(x):
            return with_hook(x, lambda _: x.grad_fn.register_hook(add_one) and None)

        mse(model(ids(), between=between)).backward()

    def add_one(given, _):
        return (given[0] + 1,)

    def body(rank, world):
        subject = Subject(rank, world, Words)
        subject.check_steps(SETTLED, untied)
        subject.check_steps(2, step_of)

    run_ranks(body)


def test_a_table_whose_dense_part_comes_before_the_round_opens_is_left_to_autograd():
    def step_of(model, raw, rank, step):
        (mse(model(ids())) + raw.table.weight.norm()).backward()

    last = settled_round(step_of, steps=12)
    assert last.buckets_launched_early == last.buckets_launched - 1
    assert (last.bytes_repaired, last.host_messages) == (0, 1)
