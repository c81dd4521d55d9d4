"""Fine-tune DistilGPT2 under a token budget, and compare its weights with those of one process.

    torchrun --standalone --nproc-per-node 2 examples/token_budget.py [--sharded]

The text is Python's reference manual. Each step deals some paragraphs to the ranks, and each rank
packs its own into micro-batches that fit the budget. So the ranks have different numbers of tokens
and of micro-batches, and at times none.
"""

import argparse
import copy
import os
import random
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

import flexreduce

PARAGRAPHS_PER_STEP = 6
PADDING = -100


def pack(paragraphs: list[Tensor], budget: int) -> list[Tensor]:
    """Micro-batches of at most `budget` tokens, counting their padding."""
    batches: list[list[Tensor]] = []
    for paragraph in sorted(paragraphs, key=len, reverse=True):
        if not batches or len(batches[-1][0]) * (len(batches[-1]) + 1) > budget:
            batches.append([])
        batches[-1].append(paragraph)
    return [nn.utils.rnn.pad_sequence(each, True, PADDING) for each in batches]


def count_tokens(batch: Tensor) -> int:
    """Those that the loss predicts. The batch is still on the CPU, so this waits for no GPU."""
    return int((batch[:, 1:] != PADDING).sum())


def summed_loss(model: nn.Module, batch: Tensor) -> Tensor:
    logits = model(batch.clamp(min=0)).logits[:, :-1]
    return nn.functional.cross_entropy(
        logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="sum"
    )


def load_steps(name: str, budget: int, count: int) -> list[list[Tensor]]:
    texts = sorted({part for topic in topics.values() for part in topic.split("\n\n")})
    rows = transformers.AutoTokenizer.from_pretrained(name)(texts, verbose=False)["input_ids"]
    paragraphs, dice = (
        [torch.tensor(row[:budget]) for row in rows if len(row) > 8],
        random.Random(0),
    )
    return [dice.sample(paragraphs, PARAGRAPHS_PER_STEP) for _ in range(count)]


def train_in_one_process(
    model: nn.Module, steps: list[list[Tensor]], lr: float, device: str
) -> None:
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    for paragraphs in steps:
        whole = nn.utils.rnn.pad_sequence(paragraphs, True, PADDING)
        (summed_loss(model, whole.to(device)) / count_tokens(whole)).backward()
        optimizer.step()
        optimizer.zero_grad()


def flatten(module: nn.Module) -> Tensor:
    wholes = (p.full_tensor() if isinstance(p, DTensor) else p for p in module.parameters())
    return torch.cat([each.detach().flatten() for each in wholes])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2")
    parser.add_argument("--sharded", action="store_true", help="use fully_shard, and not FlexDDP")
    parser.add_argument("--budget", type=int, default=96, help="tokens in a micro-batch")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lr", type=float, default=1e-3)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    device, world = "cuda" if torch.cuda.is_available() else "cpu", int(os.environ["WORLD_SIZE"])
    mesh, rank = init_device_mesh(device, (world,)), dist.get_rank()
    # Dropout stays off, since no other process could draw the same masks.
    module: Any = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    reference = copy.deepcopy(module.eval().to(device))
    if arguments.sharded:
        for block in module.transformer.h:
            flexreduce.fully_shard(block, mesh=mesh)
    model = (
        flexreduce.fully_shard(module, mesh=mesh)
        if arguments.sharded
        else flexreduce.FlexDDP(module)
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=arguments.lr, momentum=0.9)

    steps, dice = load_steps(arguments.model, arguments.budget, arguments.steps), random.Random(1)
    for number, paragraphs in enumerate(steps, start=1):
        owners = [dice.randrange(world) for _ in paragraphs]
        dealt = list(zip(paragraphs, owners, strict=True))
        everyones = [
            pack([p for p, owner in dealt if owner == at], arguments.budget) for at in range(world)
        ]
        total_loss = torch.zeros((), device=device)

        step = flexreduce.accumulate(model, everyones[rank], weight=count_tokens)
        for batch in step:
            loss = summed_loss(model, batch.to(device))
            loss.backward()
            total_loss += loss.detach()
        optimizer.step()
        optimizer.zero_grad()

        dist.all_reduce(total_loss)
        if rank == 0:
            mean, counts = total_loss.item() / step.total_weight, [len(own) for own in everyones]
            tokens = f"{step.total_weight:.0f} tokens"
            print(
                f"step {number}   loss {mean:.3f}   {tokens} in {counts} micro-batches", flush=True
            )

    weights, before = flatten(module), flatten(reference)
    dist.destroy_process_group()
    if rank == 0:
        train_in_one_process(reference, steps, arguments.lr, device)
        expected = flatten(reference)
        share = (weights - expected).norm() / (expected - before).norm()
        print(f"The weights differ from those of one process by {share:.1e} of how far they moved.")


if __name__ == "__main__":
    main()
