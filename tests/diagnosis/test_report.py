"""`report()`, its rows, and the counts behind them."""

import dataclasses
import io
import re

import pytest
import torch
from torch import nn

from flexreduce import FlexDDP
from support import cases
from support.launch import ROOT
from support.oracle import Subject
from support.ranks import run_ranks


class Deep(nn.Module):
    def __init__(self, layers, heads):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.ModuleDict(
                {"up": nn.Linear(4, 4), "experts": nn.ModuleList(nn.Linear(4, 4) for _ in "ab")}
            )
            for _ in range(layers)
        )
        for at in range(heads):
            self.add_module(f"head{at}", nn.Linear(4, 1 + at))

    def forward(self):
        x = torch.ones(4)
        for layer in self.layers:
            x = layer["experts"][0](layer["up"](x))
        return sum(head(x).sum() for head in list(self.children())[1:])


@pytest.mark.parametrize(
    ("layers", "heads", "names"),
    [
        (1, 1, ["layers.0.up", "layers.0.experts.0", "layers.0.experts.1", "head0"]),
        (12, 1, [*(f"layers.{at}" for at in range(12)), "head0"]),
        (100, 1, ["layers.*.up", "layers.*.experts", "head0"]),
        (100, 30, ["layers", *(f"head{at}" for at in range(14, 30)), "(14 others)"]),
    ],
)
def test_a_model_of_any_depth_fits_one_screen_and_loses_no_bytes(layers, heads, names):
    def body(rank, world):
        model = FlexDDP(Deep(layers, heads))
        assert model.report_rows() == []
        model().backward()
        model.report(file=(short := io.StringIO()))
        model.report(file=(long := io.StringIO()), max_rows=None)
        with pytest.raises(ValueError, match="max_rows"):
            model.report(max_rows=0)
        rows = model.report_rows(max_rows=18), model.report_rows()
        return short.getvalue(), long.getvalue(), *rows, model.stats().total

    short, long, rolled, whole, total = run_ranks(body)[0]
    assert [row.module for row in rolled] == names and len(whole) == 3 * layers + heads
    assert len(short.splitlines()) <= 24 and all(f"\n{name} " in short for name in names)
    assert ("rolled up" in short) == (rolled != whole) and "rolled up" not in long
    assert rolled == whole or f"of which {layers} were never used" in short
    assert f"layers.{layers - 1}.experts.1 " in long
    for rows in (rolled, whole):
        assert sum(row.bytes_sent for row in rows) == total.bytes_sent
        assert sum(row.bytes_skipped for row in rows) == total.bytes_skipped == 80 * layers
    by_name = {row.module: dataclasses.asdict(row) for row in rolled}
    assert "layers.*.experts" not in names or by_name["layers.*.experts"]["used_here"] == 0.5


def test_marks_count_the_backwards_under_no_sync(transport):
    def step_of(model, raw, rank, step):
        with cases.no_sync(model, raw):
            for path in ([0, 1], [0]):
                cases.mse(model(cases.batch(), path=path)).backward()
        cases.mse(model(cases.batch(), path=[0, 2])).backward()

    def body(rank, world):
        subject = Subject(rank, world)
        subject.check_steps(3, step_of)
        with subject.model.no_sync():  # It belongs to a round that is still to come.
            cases.mse(subject.model(cases.batch())).backward()
        return {row.module: row.marks_per_round for row in subject.model.report_rows()}

    marks = run_ranks(body)[0]
    assert [marks[f"layers.{at}.0"] for at in range(4)] == [3, 1, 1, 0]


@pytest.mark.parametrize("layers", [1, 3])
def test_the_last_layers_buckets_are_not_counted_as_overlapped(layers, transport):
    def body(rank, world):
        module = nn.Sequential(*(nn.Linear(8, 8) for _ in range(layers)))
        model = FlexDDP(module, bucket_cap_mb=1e-6)  # Each tensor has a bucket of its own.
        for _ in range(5):
            model(torch.ones(8)).sum().backward()
        last = model.stats().last
        return last.buckets_launched, last.buckets_launched_early

    assert run_ranks(body) == [(2 * layers, 2 * layers - 2)] * 2


def test_every_reason_to_hold_buckets_says_what_to_do():
    source = (ROOT / "csrc/schedule/hold_reason.h").read_text()
    texts = [re.sub(r'"\s+"', "", text) for text in re.findall(r'return "(.*?)";', source, re.S)]
    # Two reasons may share a text, and the first reason has none.
    assert len(texts) == len(re.findall(r"case HoldReason::\w+:\s+return", source)) > 10
    assert len(re.findall("case HoldReason", source)) == len(re.findall(r"^  k\w+,", source, re.M))
    for text in texts:
        assert re.search(
            r" \((do nothing|pass|replace|set|wrap|checkpoint|add|run|shard|turn)\b.*\)$", text
        )
