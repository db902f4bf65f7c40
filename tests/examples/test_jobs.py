"""The four whole jobs, from tiny raw files to trained weights, with and without a break."""

import gzip
import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from isolation import isolation

import colsnap

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("in_a_folder")

EXAMPLES = Path(__file__).parents[2] / "examples"
PARAGRAPHS = sorted({one for text in topics.values() for one in text.split("\n\n") if one.strip()})
TEMPLATE = """\
{% if tools %}<tools>{{ tools | tojson }}{% endif %}{% for m in messages %}<{{ m.role }}>
{%- if m.role == "assistant" %}{% generation %}{{ m.content or "" }}
{%- if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}</s>{% endgeneration %}
{%- else %}{{ m.content }}{% endif %}{% endfor %}"""


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command line in this process, which spares it the imports, and gives its output."""

    def run(line):
        name, *args = line.split()
        monkeypatch.setattr(sys, "argv", [name, *args])
        capsys.readouterr()
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.fixture
def tokenizer():
    """A token for each byte. It is saved in the folder `model`, with a tiny Llama."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="</s>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained("model")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    sizes |= {"vocab_size": len(letters), "num_hidden_layers": 1}
    config = transformers.LlamaConfig(tie_word_embeddings=True, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained("model")
    return tokenizer


def save_lines(name, rows):
    with gzip.open(name, "wt") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def vector(state):
    return torch.cat([weight.ravel() for weight in state.values()])


def prepare_text(run, root):
    """Two sources, in which each text comes twice. Gives the texts that should be kept."""
    sources = {"web": PARAGRAPHS[::40], "code": PARAGRAPHS[1::80]}
    for name, texts in sources.items():
        for part in range(2):
            save_lines(f"{name}-{part}.jsonl.gz", ({"text": text, "part": part} for text in texts))
        run(f"pretrain_text.py model prepare {name}-*.jsonl.gz {root}/{name} --shortest 60")
    return {name: [text for text in texts if len(text) >= 60] for name, texts in sources.items()}


@pytest.mark.parametrize("place", ["disk", pytest.param("bucket", marks=pytest.mark.slow)])
def test_text_is_curated_and_training_resumes_exactly(run, tokenizer, place, request):
    pytest.importorskip("accelerate")
    root = "data" if place == "disk" else request.getfixturevalue("bucket").url.split()[0]
    for name, texts in prepare_text(run, root).items():
        rows = colsnap.open(f"{root}/{name}")[:]["input_ids"]
        assert [tokenizer.decode(row) for row in rows] == [f"{text}</s>" for text in texts]

    options = f"{root}/web {root}/code --weights 3 1 --length 128 --batch 4 --steps"
    assert "each: [18, 6]" in run(f"pretrain_text.py model train whole {options} 6")
    run(f"pretrain_text.py model train broken {options} 2")
    assert "each: [18, 6]" in run(f"pretrain_text.py model train broken {options} 6")
    assert weights("broken/6") == weights("whole/6") != weights("broken/2")


@pytest.mark.slow
def test_text_training_goes_on_from_two_ranks_to_one(run, tokenizer):
    pytest.importorskip("accelerate")
    prepare_text(run, "data")
    line = "model train run data/web data/code --weights 3 1 --length 128"
    ranks = (
        "-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port 29500"
    )
    program = [sys.executable, *ranks.split(), EXAMPLES / "pretrain_text.py"]
    command = [*isolation(), "env", "ACCELERATE_USE_CPU=true", *program, *line.split()]
    command += ["--batch", "2", "--steps", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert "each: [6, 2]" in done.stdout, done.stderr
    assert "each: [9, 3]" in run(f"pretrain_text.py {line} --batch 4 --steps 3")


def test_only_the_assistant_is_learned_and_tuning_resumes_exactly(run, tokenizer):
    pytest.importorskip("trl")
    chats, said = [], []
    for number in range(12):
        calls = [{"function": {"name": "look", "arguments": {f"key{number}": number}}}]
        messages = [
            {"role": "user", "content": "?" * 5 * number},
            {"role": "assistant", "content": None, "tool_calls": calls},
            {"role": "tool", "name": "look", "content": "found"},
            {"role": "assistant", "content": f"It is {number}."},
        ]
        tools = {"tools": [{"type": "function", "function": {"name": "look"}}]}
        chats.append({"messages": messages} | (tools if number % 2 else {}))
        said.append(f"{json.dumps(calls)}</s>It is {number}.</s>")
    save_lines("chats.jsonl.gz", chats)

    line = "finetune_chat.py model chats.jsonl.gz run --length 400 --batch 2 --save-every 1"
    run(line)
    rows = colsnap.open("run/tokens")[:]
    assert [tokenizer.decode(row[row != -100]) for row in rows["labels"]] == said
    assert ["<tools>" in tokenizer.decode(row) for row in rows["input_ids"]] == [False, True] * 6
    whole = weights("run/model")
    for later in {*Path("run").iterdir()} - {Path("run/tokens"), Path("run/checkpoint-1")}:
        shutil.rmtree(later)
    Path("chats.jsonl.gz").unlink()  # nothing is prepared again
    run(line)
    assert weights("run/model") == whole != weights("run/checkpoint-1")


def test_photographs_are_balanced_and_their_crops_resume_exactly(run, monkeypatch):
    pytest.importorskip("lightning")
    Image, random = pytest.importorskip("PIL.Image"), np.random.default_rng(0)
    for number in range(40):
        (folder := Path("photos", "common" if number > 3 else "rare")).mkdir(
            exist_ok=True, parents=True
        )
        Image.fromarray(random.integers(0, 256, (40, 50, 3), np.uint8)).save(
            folder / f"{number}.jpg"
        )
    drawn, loss = [], torch.nn.functional.cross_entropy

    def noting(scores, labels):
        drawn.extend(labels.tolist())
        return loss(scores, labels)

    def model(folder):
        run(f"classify_photos.py photos {folder} --size 16 --batch 8 --epochs 3 --save-every 4")
        return vector(torch.load(f"{folder}/model.ckpt")["state_dict"])

    monkeypatch.setattr("torch.nn.functional.cross_entropy", noting)
    whole = model("run")
    assert len(drawn) == 120 and 0.35 < np.mean(drawn) < 0.65
    Path("run/model.ckpt").unlink()
    shutil.copy(next(Path("run").glob("*step=12.ckpt")), "run/last.ckpt")
    assert torch.equal(model("run"), whole)
    assert drawn[120:] == drawn[96:120]


def test_clips_of_episodes_resume_exactly_across_epochs(run):
    Path("episodes").mkdir()
    random = np.random.default_rng(0)
    for number, steps in enumerate([9, 2, 14]):  # 6 + 0 + 11 clips, so 5 batches an epoch
        frames = random.integers(0, 256, (steps, 16, 16, 3), np.uint8)
        np.savez(f"episodes/{number}", frames=frames, actions=random.random((steps, 2)))

    def policy(folder, steps):
        said = run(f"imitate_episodes.py episodes {folder} --length 4 --batch 4 --steps {steps}")
        assert f"Step {steps}, epoch {steps // 5}:" in said
        return vector(torch.load(f"{folder}/checkpoint.pt")["policy"])

    whole = policy("whole", 12)
    assert [torch.equal(policy("broken", steps), whole) for steps in (3, 5, 12)] == [0, 0, 1]
