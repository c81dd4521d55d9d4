"""Two torchft replicas on loopback, one of which is restarted, against a replay with no wrapper."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import flexreduce
from combinations.steps import Stack, batch, require_mean
from support.ranks import run_ranks

pytestmark = pytest.mark.libraries

TIMEOUT = timedelta(seconds=30)


def step(model, index):
    """Its order invites a regrouping, and each replica has a layer that the other leaves out."""
    model(batch(index), (3, 5, 0, 1 + index)).square().sum().backward()


def test_replicas_get_the_mean_across_a_restart():
    def body(rank, world):
        import torchft
        from torchft._torchft import LighthouseServer

        torch.set_default_dtype(torch.float64)
        lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=2) if rank == 0 else None
        ports = [lighthouse and lighthouse.address().rpartition(":")[2]]
        dist.broadcast_object_list(ports)
        dist.destroy_process_group()
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        manager = torchft.Manager(
            pg=torchft.ProcessGroupGloo(TIMEOUT),
            load_state_dict=lambda _: None,
            state_dict=dict,
            min_replica_size=2,
            replica_id=str(rank),
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=store.port,
            lighthouse_addr=f"http://127.0.0.1:{ports[0]}",
            hostname="127.0.0.1",
            init_sync=False,
            timeout=TIMEOUT,
        )
        twin = Stack()
        replicas = [copy.deepcopy(twin) for _ in range(world)]
        for index, replica in enumerate(replicas):
            step(replica, index)
        for number in range(6):
            if number == 0 or (number == 3 and rank == 1):
                with flexreduce.patch():
                    model = torchft.DistributedDataParallel(
                        manager, copy.deepcopy(twin), bucket_cap_mb=0.001
                    )
            model.zero_grad()
            manager.start_quorum()
            step(model, rank)
            assert manager.should_commit()
            require_mean(model.module, replicas, None)
        return model.stats().transport

    assert run_ranks(body) == ["comm_hook"] * 2
