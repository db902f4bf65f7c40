"""Pretrains a language model on gzipped JSON Lines, from a disk or a bucket, under Accelerate.

Prepare each source once. It is filtered, deduplicated and tokenized:

    python pretrain_text.py MODEL prepare web/*.jsonl.gz s3://data/web
    python pretrain_text.py MODEL prepare code/*.jsonl.gz s3://data/code

Then train on a mix of them. The same command resumes, on any number of machines that share `run`:

    accelerate launch pretrain_text.py MODEL train run s3://data/web s3://data/code --weights 3 1

Each line needs a "text". MODEL is a name or folder that has a tokenizer and a configuration, of a
model that tells documents apart by their positions, as Llama does.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import torch
import transformers
from accelerate import Accelerator

import colsnap
from colsnap.torch import Loader


def curate(files: list[str], path: str, tokenize: Callable, shortest: int) -> None:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        raw = colsnap.convert(files, f"{scratch}/raw", columns=["text"])
        kept = raw.filter(pc.utf8_length(pc.field("text")) >= shortest).unique("text")
        kept.map(lambda batch: {"input_ids": tokenize(batch["text"])}, path, batch_size=1000)
        print(f"Kept {len(kept):,} of {len(raw):,} documents.")


def prepare(args: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    dtype, end = np.min_scalar_type(len(tokenizer)), tokenizer.eos_token_id

    def tokenize(texts: list[str]) -> list[np.ndarray]:
        rows = tokenizer(texts, add_special_tokens=False)["input_ids"]
        return [np.array([*row, end], dtype) for row in rows]

    curate(args.files, args.dataset, tokenize, args.shortest)


def train(args: argparse.Namespace) -> None:
    accelerator = Accelerator()
    # Packs have one length, so the weights are shares of the tokens.
    packs = [colsnap.open(path).pack(args.length) for path in args.datasets]
    mixed = colsnap.mix(packs, args.weights or [len(one) for one in packs])
    loader = Loader(mixed, args.batch, shuffle="lanes")  # each machine fetches only its own part

    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-4))
    accelerator.register_for_checkpointing(loader)
    done = max((int(saved.name) for saved in args.run.glob("[0-9]*")), default=0)
    if done:
        accelerator.load_state(args.run / str(done))

    for step, batch in zip(range(done + 1, args.steps + 1), loader, strict=False):
        tokens = batch["input_ids"].long().to(accelerator.device)
        positions = batch["position_ids"].long().to(accelerator.device)
        labels = tokens.masked_fill(positions == 0, -100)  # each document's start, and the padding
        loss = model(tokens, position_ids=positions, labels=labels, use_cache=False).loss
        optimizer.zero_grad()
        accelerator.backward(loss)
        optimizer.step()
        if step % args.save_every == 0 or step == args.steps:
            draft = accelerator.save_state(args.run / "draft")
            accelerator.wait_for_everyone()
            if accelerator.is_main_process:
                Path(draft).rename(args.run / str(step))  # so a kill leaves no half checkpoint
                print(f"Step {step}: loss {loss:.3f}, packs from each: {mixed.given(loader)}")
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    commands = parser.add_subparsers(required=True, prog="pretrain_text.py MODEL")
    command = commands.add_parser("prepare")
    command.set_defaults(command=prepare)
    command.add_argument("files", nargs="+", help="files, folders or patterns")
    command.add_argument("dataset", help="a new folder or address")
    command.add_argument("--shortest", type=int, default=200, help="in characters")
    command = commands.add_parser("train")
    command.set_defaults(command=train)
    command.add_argument("run", type=Path, help="the folder for checkpoints")
    command.add_argument("datasets", nargs="+")
    command.add_argument("--weights", type=float, nargs="+", help="default: their sizes")
    command.add_argument("--length", type=int, default=2048)
    command.add_argument("--batch", type=int, default=8, help="packs for each rank")
    command.add_argument("--steps", type=int, default=10_000)
    command.add_argument("--save-every", type=int, default=1000)
    args = parser.parse_args()
    args.command(args)
