"""Fine-tune DistilGPT2 on Python's reference manual, on a graph that native DDP cannot run.

    torchrun --standalone --nproc-per-node 2 examples/finetune.py
    torchrun --standalone --nproc-per-node 2 examples/finetune.py --wrapper ddp   # fails

Each rank drops its own random layers on each step (LayerDrop), and the layers that run are under
reentrant checkpointing. Native DDP needs find_unused_parameters=True for the first, and cannot
have it with the second.
"""

import argparse
import os
import random
import time
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from flexreduce import FlexDDP, Stats

HELD_OUT_ROWS = 8
STEPS_PER_EVALUATION = 10


class LayerDrop(nn.Module):
    """Skips a transformer block at random while training."""

    def __init__(self, block: nn.Module, probability: float, dice: random.Random) -> None:
        super().__init__()
        self.block, self.probability, self.dice = block, probability, dice
        self.dropped = False

    def forward(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        self.dropped = self.training and self.dice.random() < self.probability
        return hidden if self.dropped else self.block(hidden, *args, **kwargs)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--wrapper", choices=["flexddp", "ddp"], default="flexddp")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2: name or folder")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--tokens", type=int, default=128, help="per rank and step")
    parser.add_argument("--layer-drop", type=float, default=0.15, help="chance to skip a layer")
    parser.add_argument("--lr", type=float, default=1e-4)
    arguments = parser.parse_args()
    if arguments.steps < 1 or arguments.tokens < 2:
        parser.error("--steps must be at least 1, and --tokens at least 2")
    if not 0 <= arguments.layer_drop <= 1:
        parser.error("--layer-drop must be between 0 and 1")
    if "RANK" not in os.environ:
        parser.error("start this script with torchrun --standalone --nproc-per-node 2")
    return arguments


def join_ranks() -> torch.device:
    """GPUs and NCCL if there are any GPUs, and otherwise CPUs and Gloo."""
    cards, local_rank = torch.cuda.device_count(), int(os.environ["LOCAL_RANK"])
    if cards == 0:
        dist.init_process_group("gloo")
        return torch.device("cpu")
    if cards < int(os.environ["LOCAL_WORLD_SIZE"]):
        # NCCL lets ranks share a card only if it takes them for separate hosts. That is slow.
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
        os.environ["NCCL_NET"] = "Socket"
    device = torch.device("cuda", local_rank % cards)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def load_model(name: str, layer_drop: float) -> nn.Module:
    model: Any = transformers.GPT2LMHeadModel.from_pretrained(name, use_cache=False)
    model.loss_type = "ForCausalLM"
    model.activation_checkpointing_enable({"use_reentrant": True})
    blocks, dice = model.transformer.h, random.Random(dist.get_rank())
    for index in range(1, len(blocks)):  # A pretrained GPT-2 is lost without its first block.
        blocks[index] = LayerDrop(blocks[index], layer_drop, dice)
    return model.train()


def load_text(name: str, tokens_per_row: int) -> tuple[Tensor, Tensor]:
    """This rank's rows of tokens: those to train on, shuffled, and those held out."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    unique = dict.fromkeys(" ".join(paragraph.split()) for paragraph in paragraphs)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = torch.tensor(tokenizer("\n".join(unique), verbose=False)["input_ids"])
    rows = tokens.unfold(0, tokens_per_row, tokens_per_row)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    mine = rows[dist.get_rank() :: dist.get_world_size()]
    return mine[HELD_OUT_ROWS:], mine[:HELD_OUT_ROWS]


@torch.no_grad()
def held_out_loss(model: nn.Module, rows: Tensor) -> float:
    model.eval()
    loss = torch.stack([model(row[None], labels=row[None]).loss for row in rows]).mean()
    model.train()
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def describe_step(model: nn.Module, loss: Tensor) -> str:
    """The mean loss, and each rank's layers: '#' ran, '.' was dropped."""
    layers = (".#"[not m.dropped] for m in model.modules() if isinstance(m, LayerDrop))
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (loss.item(), "#" + "".join(layers)))
    losses, patterns = zip(*ranks, strict=True)
    return f"loss {sum(losses) / len(losses):6.3f}   layers by rank: {' '.join(patterns)}"


def train(model: nn.Module, rows: Tensor, held_out: Tensor, steps: int, lr: float) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=steps)
    started = time.monotonic()
    for step in range(steps):
        batch = rows[step % len(rows)][None]
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        seconds = time.monotonic() - started
        say(f"step {step + 1:3}/{steps}  {seconds:4.0f} s   {describe_step(model, loss)}")
        if (step + 1) % STEPS_PER_EVALUATION == 0:  # Dropped layers make a step's own loss noisy.
            say(f"Held-out loss after {step + 1} steps: {held_out_loss(model, held_out):.3f}")


def describe_skipping(stats: Stats) -> str:
    total = stats.total
    everything = total.bytes_sent + total.bytes_skipped
    return (
        f"Skipped {total.bytes_skipped / 1e6:,.0f} MB of gradients "
        f"({total.bytes_skipped / everything:.1%}): those of layers that every rank had dropped."
    )


def main() -> None:
    arguments = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = join_ranks()
    torch.manual_seed(dist.get_rank())

    ranks = f"{dist.get_world_size()} {device.type} ranks ({dist.get_backend()})"
    say(f"Loading {arguments.model} on {ranks}")
    module = load_model(arguments.model, arguments.layer_drop).to(device)
    rows, held_out = (part.to(device) for part in load_text(arguments.model, arguments.tokens))

    model: nn.Module
    if arguments.wrapper == "ddp":
        say("Native DDP with find_unused_parameters=True: expect an error in the first backward")
        model = DistributedDataParallel(module, find_unused_parameters=True)
    else:
        model = FlexDDP(module)

    before = held_out_loss(module, held_out)
    say(f"Held-out loss before training: {before:.3f}")
    train(model, rows, held_out, arguments.steps, arguments.lr)
    say(f"\nHeld-out loss: {before:.3f} -> {held_out_loss(module, held_out):.3f}")
    if isinstance(model, FlexDDP):
        model.check_replicas()
        say("The replicas are identical, bit for bit, although each rank dropped its own layers.")
        say(describe_skipping(model.stats()))
        say(f"Buckets were packed by the {model.stats().kernels!r} kernels.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
