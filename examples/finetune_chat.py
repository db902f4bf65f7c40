"""Fine-tunes a chat model on conversations with tool calls, under Hugging Face's `Trainer`.

    python finetune_chat.py MODEL 'chats/*.jsonl' run

Each line has "messages", and may have "tools". The model learns only what the assistant says.
The tokens and checkpoints go into `run`, and the same command resumes, also under `torchrun`.
MODEL is a name or folder, of a model that tells conversations apart by their positions, as Llama
and Qwen do.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from trl.chat_template_utils import get_training_chat_template

import colsnap
from colsnap.torch.transformers import Trainer

IGNORED = -100


def prepare(files: str, path: Path, tokenizer: transformers.PreTrainedTokenizerBase) -> None:
    # The model's own template, with marks around the assistant's turns.
    template = get_training_chat_template(tokenizer, require_prefix_preservation=False)

    def tokenize(chat: dict) -> dict:
        found = tokenizer.apply_chat_template(
            chat["messages"],
            tools=chat.get("tools") or None,
            chat_template=template,
            return_assistant_tokens_mask=True,
        )
        tokens = np.array(found["input_ids"], np.int32)
        return {"input_ids": tokens, "labels": np.where(found["assistant_masks"], tokens, IGNORED)}

    with tempfile.TemporaryDirectory(dir=".") as scratch:
        # Each conversation stays as it was written, whichever keys its messages and calls have.
        chats = colsnap.convert(files, f"{scratch}/raw", spec="json")
        chats.map(tokenize, path, workers=None)  # a process for each core


def packed(tokens: colsnap.Dataset, length: int) -> colsnap.Dataset:
    return tokens.pack(length, overlong="truncate", pad={"input_ids": 0, "labels": IGNORED})


def collate(packs: list[dict]) -> dict:
    names = "input_ids", "labels", "position_ids"
    batch = {name: torch.from_numpy(np.stack([pack[name] for pack in packs])) for name in names}
    batch["labels"][batch["position_ids"] == 0] = IGNORED  # nothing predicts a conversation's start
    return {name: values.long() for name, values in batch.items()} | {"use_cache": False}


def main(args: argparse.Namespace) -> None:
    settings = transformers.TrainingArguments(
        args.run,
        per_device_train_batch_size=args.batch,
        num_train_epochs=args.epochs,
        save_steps=args.save_every,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    with settings.main_process_first(local=False):
        try:
            tokens = colsnap.open(args.run / "tokens")
        except colsnap.NotFoundError:
            prepare(args.files, args.run / "tokens", tokenizer)
            tokens = colsnap.open(args.run / "tokens")
    packs = packed(tokens, args.length)

    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    trainer = Trainer(model, settings, collate, train_dataset=packs, processing_class=tokenizer)
    trainer.train(resume_from_checkpoint=any(args.run.glob("checkpoint-*")))
    trainer.save_model(args.run / "model")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("files", help="a file, a folder or a pattern")
    parser.add_argument("run", type=Path)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--batch", type=int, default=4, help="packs for each rank")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--save-every", type=int, default=500)
    main(parser.parse_args())
