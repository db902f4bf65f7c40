"""What a step of each job's model takes on this machine's processor, which the races leave out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import colsnap
from bench import system
from bench.harness import Bench
from bench.report import Row
from bench.timing import seconds

WORK = "left out: the model, one step"
_VOCABULARY = 50_257  # GPT-2's

Losses = Callable[[], Iterator[Any]]  # of the parts of one batch


def step(
    bench: Bench, job: str, model: Callable[..., tuple[Any, Losses]], *args: Any
) -> Iterator[Row]:
    """The row for a job, if the libraries of the examples are there."""
    if all(map(find_spec, ("lightning", "transformers"))) and not bench.quick:
        yield Row(WORK, job, {"colsnap": system.in_child(_timed, model, *args)})


def _timed(make: Callable[..., tuple[Any, Losses]], *args: Any) -> float:
    import torch

    model, losses = make(*args)
    optimizer = torch.optim.AdamW(model.parameters())

    def train() -> None:
        optimizer.zero_grad()
        for loss in losses():
            loss.backward()
        optimizer.step()

    next(losses()).backward()  # the first use of each kernel is slow
    return seconds(train)


def language(batch: int, length: int) -> tuple[Any, Losses]:
    """A Llama of two layers of width 128. It takes a pack at a time, as logits are large."""
    import torch
    import transformers

    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=_VOCABULARY, num_hidden_layers=2, **sizes)
    model, packs = (
        transformers.LlamaForCausalLM(config),
        torch.randint(_VOCABULARY, (batch, 1, length)),
    )
    return model, lambda: (model(one, labels=one, use_cache=False).loss for one in packs)


def classifier(batch: int, size: int, scratch: Any) -> tuple[Any, Losses]:
    import torch

    from examples.classify_photos import Classifier

    colsnap.write(
        scratch, [{"label": 0}], spec={"label": colsnap.Column("int64", classes=["a", "b"])}
    )
    layers, pixels = Classifier(scratch, batch, size).layers, torch.rand(batch, 3, size, size)
    return layers, lambda: iter([layers(pixels).mean()])


def policy(batch: int, length: int, side: int, actions: int) -> tuple[Any, Losses]:
    import torch

    from examples.imitate_episodes import new_policy

    model, frames = new_policy(length, actions), torch.rand(batch, 3 * length, side, side)
    return model, lambda: iter([model(frames).mean()])
