"""What earlier releases stored opens whole. stored/store.py wrote each folder, on torch 2.13."""

import pickle
from pathlib import Path

import pytest
import torch

from flexreduce import FlexDDP, Stats
from support.oracle import Subject
from support.ranks import run_ranks

pytestmark = pytest.mark.torch_internals

FORMATS = sorted(Path(__file__).with_name("stored").glob("format-*"))
every_format = pytest.mark.parametrize("folder", FORMATS, ids=lambda path: path.name)


def open_wrapper(folder):
    return torch.load(folder / "wrapper.pt", weights_only=False)


@every_format
@pytest.mark.skipif(torch.__version__ < "2.13", reason="DDP does not open a later torch's pickle")
def test_a_wrapper_keeps_its_weights_and_options_and_trains(folder, transport):
    def body(rank, world):
        subject = Subject(rank, world, lambda: open_wrapper(folder).module)
        subject.model = open_wrapper(folder)
        subject.raw = subject.model.module
        stored = torch.load(folder / "state_dict.pt")
        torch.testing.assert_close(subject.model.state_dict(), stored, rtol=0, atol=0)
        FlexDDP(open_wrapper(folder).module).load_state_dict(stored)
        subject.check_steps()
        assert subject.model.reducer._options.stall_seconds == 7
        return subject.model.stats().last.buckets_launched

    assert all(buckets > 2 for buckets in run_ranks(body))


@every_format
def test_stats_open_with_every_field(folder):
    stats = pickle.loads((folder / "stats.pickle").read_bytes())
    assert isinstance(stats, Stats) and "overlap_off=None" in repr(stats)
    assert (stats.rounds, stats.last.bytes_sent, stats.total.buckets_launched) == (3, 1280, 12)
