"""Fine-tune a sharded DistilBERT with frozen layers and a loss on a hidden state.

    torchrun --standalone --nproc-per-node 2 examples/finetune_sharded.py

The model learns to embed two halves of one paragraph of Python's reference manual close together.
The embedding is the mean of a hidden state, so the layer above that state runs and gets no
gradient. The lowest layers are frozen. Each rank also drops layers by its own dice, which torch's
own fully_shard cannot train.
"""

import argparse
import os
import random
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh

from flexreduce import fully_shard  # Was: from torch.distributed.fsdp import fully_shard

FROZEN_LAYERS = 2
PAIRS_PER_BATCH = 8
WORDS_PER_HALF = 16
HELD_OUT_BATCHES = 4


class Embedder(nn.Module):
    def __init__(self, name: str, layer_drop: float) -> None:
        super().__init__()
        pretrained: Any = transformers.DistilBertModel.from_pretrained(name)
        self.embeddings, self.layers = pretrained.embeddings, pretrained.transformer.layer
        for frozen in (self.embeddings, *self.layers[:FROZEN_LAYERS]):
            frozen.requires_grad_(False)
        self.layer_drop, self.dice = layer_drop, random.Random(dist.get_rank())

    def forward(self, tokens: Tensor) -> list[Tensor]:
        """The hidden state after each layer."""
        hidden, states = self.embeddings(tokens), []
        for layer in self.layers:
            if not (self.training and self.dice.random() < self.layer_drop):
                hidden = layer(hidden)
            states.append(hidden)
        return states


def contrastive_loss(model: nn.Module, pairs: Tensor) -> Tensor:
    embeddings = nn.functional.normalize(model(pairs.flatten(0, 1))[-2].mean(dim=1))
    scores = 20 * embeddings[0::2] @ embeddings[1::2].T
    return nn.functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def load_batches(name: str) -> Tensor:
    """This rank's batches of pairs of token rows."""
    paragraphs = sorted({part for topic in topics.values() for part in topic.split("\n\n")})
    random.Random(0).shuffle(paragraphs)
    rows = transformers.AutoTokenizer.from_pretrained(name)(
        paragraphs, add_special_tokens=False, verbose=False
    )
    starts = [row[: 2 * WORDS_PER_HALF] for row in rows["input_ids"]]
    pairs = torch.tensor([row for row in starts if len(row) == 2 * WORDS_PER_HALF])
    mine = pairs[dist.get_rank() :: dist.get_world_size()]
    mine = mine[: len(mine) // PAIRS_PER_BATCH * PAIRS_PER_BATCH]
    return mine.view(-1, PAIRS_PER_BATCH, 2, WORDS_PER_HALF)


@torch.no_grad()
def held_out_loss(model: nn.Module, batches: Tensor) -> float:
    loss = torch.stack([contrastive_loss(model.eval(), pairs) for pairs in batches]).mean()
    model.train()
    dist.all_reduce(loss)
    return loss.item() / dist.get_world_size()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--model", default="distilbert/distilbert-base-uncased", help="a DistilBERT"
    )
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--layer-drop", type=float, default=0.1, help="chance to skip a layer")
    parser.add_argument("--lr", type=float, default=1e-4)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (int(os.environ["WORLD_SIZE"]),))
    model = Embedder(arguments.model, arguments.layer_drop)
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)

    batches = load_batches(arguments.model).to(device)
    held_out, training = batches[:HELD_OUT_BATCHES], batches[HELD_OUT_BATCHES:]
    before = held_out_loss(model, held_out)
    for step in range(arguments.steps):
        loss = contrastive_loss(model, training[step % len(training)])
        if loss.requires_grad:
            loss.backward()
        else:  # This rank has dropped every layer that could have learnt something.
            model.sync_gradients()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step + 1:3}/{arguments.steps}   loss {loss.item():.3f}", flush=True)
    after = held_out_loss(model, held_out)

    stepped = [
        at for at, layer in enumerate(model.layers) if next(layer.parameters()) in optimizer.state
    ]
    if dist.get_rank() == 0:
        print(f"Held-out loss: {before:.3f} -> {after:.3f}")
        print(f"Layers that the optimizer has stepped: {stepped}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
