"""Trains a GPT-2 on real text under a trainer, is killed, and resumes to the same weights.

    python train_text.py lightning|accelerate|transformers [MODEL]

The text is Python's own language reference. MODEL names a pretrained model with its tokenizer, such
as distilbert/distilgpt2. Without one, a small model learns from bytes, and nothing is downloaded.
"""

import os
import sys
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from train_common import SAVE_EVERY, Run, trial

import colsnap
from colsnap.torch import Loader

TRAINER, MODEL = [*sys.argv[1:], None, None][:2]
BATCH, LENGTH, STEPS_IN_EPOCH, EPOCHS = 4, 32, 25, 3


def prepare(path: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL) if MODEL else None
    encode = tokenizer.encode if tokenizer else lambda text: list(text.encode())
    colsnap.write(path, ({"input_ids": np.array(encode(text))} for text in topics.values()))


def new_model() -> Any:
    torch.manual_seed(0)
    # Not every trainer restores the random generators, so dropout would make the weights differ.
    no_dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    if MODEL:
        return transformers.GPT2LMHeadModel.from_pretrained(MODEL, **no_dropout).train()
    config = transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=2, n_head=2, **no_dropout)
    return transformers.GPT2LMHeadModel(config)


def under_lightning(model: Any, data: colsnap.Dataset, run: Run) -> None:
    import lightning
    from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint

    from colsnap.torch.lightning import ExactResume

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def train_dataloader(self) -> Loader:
            return Loader(data, BATCH, shuffle=True)

        def training_step(self, batch: Any) -> torch.Tensor:
            return self.model(batch["input_ids"], labels=batch["input_ids"]).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), 1e-4)

    saver = ModelCheckpoint(run.folder, every_n_train_steps=SAVE_EVERY, save_last=True)
    killer = LambdaCallback(on_train_batch_end=lambda *_: run.stepped(dict))
    callbacks = [ExactResume(), saver, killer]
    trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=callbacks, logger=False, devices=1)
    trainer.fit(Module(), ckpt_path="last" if run.saved else None)


def under_accelerate(model: Any, data: colsnap.Dataset, run: Run) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator()
    loader = Loader(data, BATCH, shuffle=True)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-4))
    accelerator.register_for_checkpointing(loader)
    if run.saved:
        accelerator.load_state(run.folder)
    while loader.epoch < EPOCHS:
        for batch in loader:
            tokens = batch["input_ids"].to(accelerator.device)
            optimizer.zero_grad()
            accelerator.backward(model(tokens, labels=tokens).loss)
            optimizer.step()
            run.stepped(lambda: {"folder": accelerator.save_state(run.folder)})


def under_transformers(model: Any, data: colsnap.Dataset, run: Run) -> None:
    from colsnap.torch.transformers import Trainer

    class Killer(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            run.stepped(dict)

    def collate(elements: list[Any]) -> dict[str, torch.Tensor]:
        tokens = torch.from_numpy(np.stack([element["input_ids"] for element in elements]))
        return {"input_ids": tokens, "labels": tokens}

    args = transformers.TrainingArguments(
        run.folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=EPOCHS,
        save_steps=SAVE_EVERY,
        save_total_limit=1,
    )
    trainer = Trainer(model, args, collate, train_dataset=data, callbacks=[Killer()])
    trainer.train(resume_from_checkpoint=bool(run.saved))


def train(ds: colsnap.Dataset, run: Run) -> bytes:
    model = new_model()
    data = ds.windows("input_ids", LENGTH).select(range(BATCH * STEPS_IN_EPOCH))
    globals()[f"under_{TRAINER}"](model, data, run)
    return b"".join(weight.detach().cpu().numpy().tobytes() for weight in model.parameters())


if __name__ == "__main__":
    if TRAINER not in ("lightning", "accelerate", "transformers"):
        sys.exit(__doc__)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the trial starts new processes
    trial(train, prepare)
