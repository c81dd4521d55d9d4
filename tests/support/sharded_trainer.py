"""Transformers' Trainer with FSDP2, whose every step is compared with an unsharded model's."""

import torch
from transformers import OPTConfig, OPTForCausalLM, Trainer, TrainerCallback, TrainingArguments

import flexreduce
from sharded import oracle
from support.frameworks import assert_mean_of_local, clean_copy


class CheckedTrainer(Trainer, TrainerCallback):
    """OPT with LayerDrop, tied embeddings and reentrant checkpoints, beside a bare twin."""

    def __init__(self, folder, device):
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 8, "vocab_size": 20}
        config = OPTConfig(num_hidden_layers=4, num_attention_heads=2, layerdrop=0.5, **sizes)
        raw, rows = OPTForCausalLM(config), torch.randint(4, 20, (64, 6))
        self.twin, self.checked_steps = clean_copy(raw).to(device), 0
        arguments = TrainingArguments(
            folder,
            use_cpu=device == "cpu",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": True},
            max_grad_norm=0,
            max_steps=4,
            save_steps=2,
            disable_tqdm=True,
            fsdp=True,
            fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"},
        )
        super().__init__(
            raw, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows]
        )
        self.add_callback(self)

    def whole_weights(self):
        return {name: p.full_tensor() for name, p in self.model.state_dict().items()}

    def on_step_begin(self, *_, **__):
        self.twin.load_state_dict(self.whole_weights())
        self.twin.zero_grad()

    def training_step(self, model, inputs, num_items_in_batch=None):
        seed = int(inputs["input_ids"].sum())  # Trainer would give all ranks the same LayerDrop.
        torch.manual_seed(seed)
        super().training_step(self.twin, dict(inputs), num_items_in_batch)
        torch.manual_seed(seed)
        return super().training_step(model, inputs, num_items_in_batch)

    def on_pre_optimizer_step(self, *_, **__):
        assert_mean_of_local(self.model, self.twin)
        self.checked_steps += 1


def train_and_resume(folder, device):
    def trained(checkpoint):
        trainer = CheckedTrainer(folder, device)
        with flexreduce.patch():
            trainer.train(checkpoint)
        assert hasattr(trainer.model, "sync_gradients") and oracle.is_sharded(trainer.model)
        return trainer.checked_steps, trainer.whole_weights()

    whole, resumed = trained(None), trained(str(folder / "checkpoint-2"))
    assert (whole[0], resumed[0]) == (4, 2)
    torch.testing.assert_close(whole[1], resumed[1])
