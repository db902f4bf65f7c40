"""Conversations with tool calls: apply the template, pack, and run an epoch under `Trainer`.

Both sides learn only the assistant's turns, and cut a conversation that is longer than a pack.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

import colsnap
from bench import corpora, documents
from bench.harness import QUICK_DIVISOR, Bench
from bench.jobs import models, recorded
from bench.jobs.race import CORES, Job, Stack, Watch, race, same_marks
from bench.report import Row

CHATS, FILES, TYPICAL = 20_000, 4, 200  # the last is the characters of a message
LENGTH, BATCH = 4096, 4
END = 50256  # GPT-2's end of a text
TEMPLATE = """\
{% for tool in tools or [] %}<tool>{{ tool | tojson }}</tool>{% endfor %}
{%- for message in messages %}<{{ message.role }}>
{%- if message.role == "assistant" %}{% generation %}{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}
{{- eos_token }}{% endgeneration %}
{%- else %}{{ message.content }}{% endif %}{% endfor %}"""
TOOLS = {
    "read_file": {"path": "string", "first_line": "integer"},
    "search": {"query": "string", "limit": "integer", "whole_words": "boolean"},
    "run_tests": {"pattern": "string", "timeout": "number"},
}


def run(bench: Bench) -> Iterator[Row | str]:
    job, tokenizing = make(bench)
    yield from race(bench, job, STACKS)
    yield Row("left out: template and tokenizer", job.name, {"colsnap": tokenizing})
    yield from models.step(bench, "chat", models.language, BATCH, LENGTH)


def make(bench: Bench) -> tuple[Job, float]:
    """The job, and the seconds that the template and the tokenizer take on all cores."""
    (raw := bench.scratch()).mkdir()
    chats = list(_chats(CHATS // (QUICK_DIVISOR if bench.quick else 1)))
    for part in range(FILES):
        lines = (json.dumps(chat) + "\n" for chat in chats[part::FILES])
        (raw / f"chats-{part}.jsonl").write_text("".join(lines))
    documents.tokenizer()  # so that a missing one is reported
    with ProcessPoolExecutor(CORES, get_context("spawn")) as pool:
        list(pool.map(_answer, chats[: 2 * CORES]))
        start = perf_counter()
        answers = list(pool.map(_answer, chats, chunksize=50))
        seconds = perf_counter() - start
    recorded.record(_answers(raw), [_key(chat["messages"]) for chat in chats], answers)
    tokens, learned = np.concatenate([one[:LENGTH] for one in answers], dtype=int).T
    check = partial(same_marks, recorded.endings(np.where(learned, tokens, -100), END), 0)
    return Job("chat", raw, len(tokens) // (LENGTH * BATCH), _marks, check), seconds


def _chats(count: int) -> Iterator[dict[str, Any]]:
    """Of one to four exchanges, in half of which the assistant calls a tool."""
    random = np.random.default_rng(0)
    say = corpora.passages(random, 16 * count, np.log(TYPICAL), 4000).__next__
    values = {"string": lambda: say()[:30], "integer": lambda: int(random.integers(100))}
    values |= {"number": random.random, "boolean": lambda: random.random() < 0.5}
    for number in range(count):
        messages, names = [{"role": "system", "content": f"This is chat {number}."}], set()
        for _ in range(random.integers(1, 5)):
            messages.append({"role": "user", "content": say()})
            if random.random() < 0.5:
                names.add(name := str(random.choice(list(TOOLS))))
                arguments = {key: values[kind]() for key, kind in TOOLS[name].items()}
                call = {"type": "function", "function": {"name": name, "arguments": arguments}}
                messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
                messages.append({"role": "tool", "name": name, "content": say()})
            messages.append({"role": "assistant", "content": say()})
        yield {"messages": messages, "tools": list(map(_schema, sorted(names)))}


def _schema(name: str) -> dict[str, Any]:
    properties = {key: {"type": kind} for key, kind in TOOLS[name].items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def _answers(raw: Path) -> Path:
    return raw.with_suffix(".tokens")


def _key(messages: list[dict[str, Any]]) -> str:
    return "".join(message["content"] for message in messages)


@cache
def _tokenizer(answers: Path | None = None) -> Any:
    """GPT-2's, with a template. With `answers`, it looks conversations up there."""
    from transformers import PreTrainedTokenizerFast

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=documents.tokenizer(), eos_token="<|endoftext|>", chat_template=TEMPLATE
    )
    if answers:
        tokenizer.apply_chat_template = partial(_look_up, answers)
    return tokenizer


def _answer(chat: dict[str, Any]) -> np.ndarray:
    found = _tokenizer().apply_chat_template(
        chat["messages"], tools=chat["tools"], return_assistant_tokens_mask=True
    )
    return np.array([found["input_ids"], found["assistant_masks"]], np.uint16).T


def _look_up(answers: Path, conversation: Any, **options: Any) -> Any:
    if conversation[0]["role"] != "system":  # TRL tries the template on one of its own
        return _tokenizer().apply_chat_template(conversation, **options)
    tokens, learned = recorded.answer(answers, _key(conversation)).T.tolist()
    return {"input_ids": tokens, "assistant_masks": learned}


def _marks(batch: Any) -> np.ndarray:
    return recorded.endings(batch["labels"].numpy(), END)


class UnderTrainer(Stack):
    def settings(self) -> dict[str, Any]:
        quiet = {"logging_strategy": "no", "save_strategy": "no", "disable_tqdm": True}
        sizes = {"per_device_train_batch_size": BATCH, "num_train_epochs": 1}
        return {"output_dir": "run", "use_cpu": True, "bf16": False, **quiet, **sizes}

    def model(self) -> Any:
        """As small as can be, since it is only saved and loaded."""
        import transformers

        sizes = {"hidden_size": 2, "intermediate_size": 2, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=END + 1, num_hidden_layers=0, **sizes)
        return transformers.LlamaForCausalLM(config)

    def trainer(self) -> Any:
        raise NotImplementedError

    def train(self, watch: Watch) -> None:
        import torch

        def step(_: Any, batch: Any, *__: Any) -> Any:
            trainer.control.should_save = watch(batch)
            return torch.zeros(())

        trainer = self.trainer()
        trainer.training_step = step
        trainer.train(resume_from_checkpoint=watch.resume)

    def warm_up(self) -> None:
        _tokenizer(), _tokenizer(_answers(self.raw))
        self.model()


class Colsnap(UnderTrainer):
    name = "colsnap"
    modules = "trl", "examples.finetune_chat"

    def prepare(self) -> None:
        from examples.finetune_chat import prepare

        prepare(str(self.raw), self.folder / "tokens", _tokenizer(_answers(self.raw)))

    def trainer(self) -> Any:
        from transformers import TrainingArguments

        from colsnap.torch.transformers import Trainer
        from examples.finetune_chat import collate, packed

        packs = packed(colsnap.open("tokens"), LENGTH)
        options = {"train_dataset": packs, "processing_class": _tokenizer(_answers(self.raw))}
        return Trainer(self.model(), TrainingArguments(**self.settings()), collate, **options)


class Trl(UnderTrainer):
    """`SFTTrainer` prepares the data when it is made, and later finds it in `datasets`' cache."""

    name = "datasets + TRL"
    modules = "datasets", "trl.trainer.sft_trainer"
    processes: int | None = None

    def prepare(self) -> None:
        self.trainer()

    def trainer(self) -> Any:
        import datasets
        import trl

        options = {"cache_dir": str(self.folder / "datasets"), "num_proc": self.processes}
        ds = datasets.load_dataset("json", data_dir=str(self.raw), split="train", **options)
        packing = {"packing": True, "max_length": LENGTH, "assistant_only_loss": True}
        settings = trl.SFTConfig(**self.settings(), **packing, dataset_num_proc=self.processes)
        tokenizer = _tokenizer(_answers(self.raw))
        return trl.SFTTrainer(self.model(), settings, train_dataset=ds, processing_class=tokenizer)


class TrlOnAllCores(Trl):
    name, processes = "datasets + TRL, all cores", CORES


STACKS = Colsnap, Trl, TrlOnAllCores
