"""Transformers' Trainer on FlexDDP. ESM-2's contact head never gets a gradient.

torchrun --standalone --nproc-per-node 2 examples/with_trainer.py
"""

import torch
from transformers import EsmConfig, EsmForMaskedLM, Trainer, TrainingArguments

import flexreduce

config = EsmConfig(
    vocab_size=33,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    position_embedding_type="rotary",
    pad_token_id=1,
)
proteins = [{"input_ids": row, "labels": row} for row in torch.randint(4, 24, (64, 16))]
arguments = TrainingArguments(
    max_steps=10,
    activation_checkpointing=True,
    activation_checkpointing_kwargs={"use_reentrant": True},
    use_cpu=not torch.cuda.is_available(),
    save_strategy="no",
)

trainer = Trainer(EsmForMaskedLM(config), arguments, train_dataset=proteins)
with flexreduce.patch():
    trainer.train()

trainer.model_wrapped.check_replicas()
print(type(trainer.model_wrapped).__name__, "kept the replicas identical")
