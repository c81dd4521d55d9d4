"""Lets NCCL run more ranks than the machine has GPUs."""

import os

import torch


def take_card(local_rank: int, local_ranks: int) -> torch.device:
    """Call it before the process group is made. Ranks that share a card take turns on it."""
    cards = torch.cuda.device_count()
    if local_ranks > cards:
        # NCCL refuses two ranks of one host on one card. As separate hosts, they use its sockets.
        os.environ["NCCL_HOSTID"] = f"rank-{local_rank}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["NCCL_NET"] = "Socket"
    device = torch.device("cuda", local_rank % cards)
    torch.cuda.set_device(device)
    return device
