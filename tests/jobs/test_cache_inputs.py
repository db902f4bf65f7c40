"""What only a run can show: the files that it reads, and the seeds that it draws on."""

import glob
import importlib.util
import json
import os
import random
import shutil
import subprocess
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from programs import run, save

import colsnap

pytestmark = pytest.mark.usefixtures("in_a_folder")


def spelled(backwards):
    """A path that no look at the code or the values can find."""
    return backwards[::-1]


def put(value):
    Path("data").mkdir(exist_ok=True)
    Path("data/a.txt").write_text(str(value))
    Path("index").write_text("data/a.txt")
    Path("tables").write_text("id,file\n0,data/a.parquet\n")
    pq.write_table(pa.table({"n": [value]}), "data/a.parquet")
    colsnap.write("stored", [value], mode="overwrite")


def on_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return [pool.submit(Path(spelled("txt.a/atad")).read_text).result()]


READERS = {
    "named in a file": lambda: [Path(Path(spelled("xedni")).read_text()).read_text()],
    "from pieces": lambda: [Path(spelled("txt.a/atad")).read_text()],
    "by an iterator in C": lambda: map(Path.read_text, [Path(spelled("txt.a/atad"))]),
    "with a doubled slash": lambda: [
        int(np.fromfile(os.getcwd() + spelled("txt.a/atad//"), sep=" ")[0])
    ],
    "by NumPy": lambda: [int(np.loadtxt(spelled("txt.a/atad")))],
    "on a thread": on_a_thread,
    "by a program": lambda: [subprocess.check_output(["cat", spelled("txt.a/atad")], text=True)],
    "a dataset": lambda: colsnap.open(spelled("derots")),
    "natively, named in a file": lambda: pq.read_table(
        Path(spelled("selbat")).read_text().split(",")[-1].strip()
    )["n"].to_pylist(),
    "natively, from a listing": lambda: pq.read_table(
        min(entry.path for entry in os.scandir(spelled("atad")))
    )["n"].to_pylist(),
    "natively, from a walk": lambda: pq.read_table(
        next(f"{top}/{min(files)}" for top, _, files in os.walk(".") if top.endswith("ata"))
    )["n"].to_pylist(),
    "natively, from a pattern": lambda: pq.read_table(
        next(Path(spelled("atad")).glob("*.parquet"))
    )["n"].to_pylist(),
}


@pytest.mark.parametrize("how", ["call", "stream"])
@pytest.mark.parametrize("name", READERS)
def test_a_file_that_the_run_reads_counts(name, how, caplog):
    cached = colsnap.cache("cache")(READERS[name])
    for value in 1, 22:
        put(value)
        for _ in range(2):
            assert list(map(int, cached() if how == "call" else cached.stream())) == [value]
    assert len(colsnap.list_cache("cache")) == 2 and "has changed" in caplog.text


@pytest.mark.parametrize(
    "find",
    [
        lambda: Path().glob("*.txt"),
        lambda: Path.cwd().rglob("*.txt"),
        lambda: glob.glob(spelled("txt.*"), root_dir=os.getcwd()),
    ],
)
def test_a_pattern_counts_by_what_it_matches(find):
    cached = colsnap.cache("cache")(lambda: [len(list(find()))])
    assert list(cached()) == [0]
    Path("loss.log").touch()
    assert list(cached()) == [0] and len(colsnap.list_cache("cache")) == 1
    Path("a.txt").touch()
    assert list(cached()) == [1]


def test_a_file_that_was_missing_counts():
    @colsnap.cache("cache")
    def optional():
        try:
            yield Path(spelled("artxe")).read_text()
        except FileNotFoundError:
            yield "none"

    assert list(optional()) == ["none"]
    Path("extra").write_text("some")
    assert list(optional()) == ["some"]


def test_files_that_are_no_inputs_do_not_count():
    @colsnap.cache("cache")
    def busy():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "scratch").write_text("1")
            yield Path(folder, "scratch").read_text()
        with tempfile.NamedTemporaryFile(dir=os.getcwd(), prefix="kept", delete=False) as file:
            Path(file.name).read_text()  # as TensorFlow does with the code that it generates
        with open(spelled("gol"), "a") as log:
            log.write("ran")
        yield warnings.formatwarning("reads a line of code", Warning, spelled("yp.niart"), 1)

    Path("train.py").write_text("rate = 1")
    for _ in busy.stream():
        Path("weights").write_text("1")
        Path("weights").read_text()
    for name in "train.py", "weights", "log":
        Path(name).write_text("other")
    next(Path().glob("kept*")).unlink()
    assert len(busy()) == 2 and Path("log").read_text() == "other"


def test_callers_that_find_an_entry_outdated_compute_once():
    calls = []

    @colsnap.cache("cache")
    def text():
        calls.append(1)
        yield Path(spelled("txt.a/atad")).read_text()

    for value in 1, 22:
        put(value)
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(lambda _: text()[0], range(4))) == {str(value)}
    assert len(calls) == 2


def test_a_key_stands_for_the_files_too():
    cached = colsnap.cache("cache", key="1")(READERS["from pieces"])
    for value in 1, 22:
        put(value)
        assert list(cached()) == ["1"]


def test_the_newer_entry_outlives_the_older_and_a_copy_reads_its_own_files(tmp_path, monkeypatch):
    cached = colsnap.cache("cache")(lambda: [Path(spelled("txt.a/atad")).resolve().read_text()])
    for value in 1, 22:
        put(value)
        cached()
    colsnap.remove_cache("cache", colsnap.list_cache("cache")[0])
    shutil.copytree("data", "copy/data")
    monkeypatch.chdir("copy")
    assert list(cached()) == ["22"] and len(colsnap.list_cache(tmp_path / "cache")) == 1
    put(333)
    assert list(cached()) == ["333"]


@pytest.mark.parametrize("given", [True, False])
def test_a_cached_caller_depends_on_what_a_hit_within_it_has_read(given):
    inner = colsnap.cache("inner")(
        lambda path: [Path(path if given else spelled(path)).read_text()]
    )
    outer = colsnap.cache("outer")(lambda: inner(spelled("txt.a/atad") if given else "txt.a/atad"))
    for value in 1, 22:
        put(value)
        inner("data/a.txt" if given else "txt.a/atad")
        assert list(outer()) == list(outer()) == [str(value)]
    assert len(colsnap.list_cache("outer")) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_what_workers_read_counts(workers):
    cached = colsnap.cache("cache", workers=workers)(
        lambda names: [Path(names[0][::-1]).read_text()]
    )
    for value in 1, 22:
        put(value)
        for _ in range(2):
            assert list(cached(["txt.a/atad"] * 2)) == [str(value)] * 2
    assert len(colsnap.list_cache("cache")) == 2


@pytest.mark.parametrize("given", [True, False])
def test_a_file_that_a_query_names_counts(given):
    duckdb = pytest.importorskip("duckdb")
    query = "select n\nfrom 'data/*.parquet' where 'a.b' != ''"
    cached = colsnap.cache("cache")(
        (lambda: duckdb.sql(query).fetchall()[0])
        if given
        else (lambda: duckdb.sql("select n from read_parquet('data/a.parquet')").fetchall()[0])
    )
    for value in 1, 22:
        put(value)
        assert list(cached()) == list(cached()) == [value]
    assert len(colsnap.list_cache("cache")) == 2


@pytest.mark.parametrize("files", ["*.jsonl", "a.jsonl"])
def test_hugging_faces_datasets_count_by_their_data_alone(files, tmp_path, monkeypatch):
    pytest.importorskip("datasets")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    Path("settings").write_text(files)
    program = """
        import datasets
        from pathlib import Path
        def load():
            return datasets.load_dataset("json", data_files=open("settings").read(), split="train")
        cached = colsnap.cache("cache")(lambda: load().map(lambda row: {"m": row["n"]}))
        for value in 1, 22:
            Path("a.jsonl").write_text('{"n": %d}' % value)
            for step in range(2):
                load().map(lambda row: {"other": step})
                Path("loss.log").write_text(f"{value} {step}")
                assert cached()[:]["m"].tolist() == [value]
        print(len(colsnap.list_cache("cache")))
    """
    save(tmp_path, "main.py", program)
    assert run(tmp_path, "main.py") == "2"


def test_what_a_call_leaves_in_a_tokenizer_counts_only_for_code_that_can_see_it():
    transformers = pytest.importorskip("transformers")
    import tokenizers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1}, "?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="?")
    options = {"truncation": True, "max_length": 3, "padding": "max_length"}
    cached = colsnap.cache("cache")(lambda: tokenizer("a b", **options)["input_ids"])
    assert list(cached.stream()) == [1, 0, 0] and len(colsnap.list_cache("cache")) == 1
    tokenizer("a")
    assert list(cached()) == [1, 0, 0] and len(colsnap.list_cache("cache")) == 1
    tokenizer.add_tokens("b")
    assert list(cached()) == [1, 2, 0]

    direct = colsnap.cache("cache")(lambda: tokenizer.backend_tokenizer.encode("a a").ids)
    tokenizer.backend_tokenizer.no_padding()
    for length in 1, 2:
        tokenizer.backend_tokenizer.enable_truncation(length)
        assert len(direct()) == length


def test_the_folders_that_a_tokenizer_happens_to_name_do_not_count():
    transformers = pytest.importorskip("transformers")
    words = ["logs", "a", *map(str, range(300))]
    vocabulary = {word: at for at, word in enumerate(["!", *words, *(f"{w}!" for w in words)])}
    merges = [(word, "!") for word in words]
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=merges).save_pretrained("model")
    tokenizer = transformers.GPT2Tokenizer.from_pretrained("model")
    cached = colsnap.cache("cache")(lambda: tokenizer.convert_tokens_to_ids(["a!"]))
    Path("logs").mkdir()
    for step in "12":
        Path("logs", step).touch()
        Path("model", step).touch()
        assert list(cached()) == [vocabulary["a!"]]
    assert len(colsnap.list_cache("cache")) == 1


@pytest.mark.parametrize("letters", [["a", "~"], {"a": 0, "~": 1}, [("a", 0), ("~", 1)]])
def test_a_tilde_among_letters_is_not_the_home_folder(letters, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cached = colsnap.cache("cache")(lambda: [len(letters) + "ab".count("~")])
    for step in "12":
        Path(step).touch()
        assert list(cached()) == [2]
    assert len(colsnap.list_cache("cache")) == 1


def test_an_entry_without_a_record_of_its_run_is_named_as_the_cause():
    def numbers():
        yield 1

    colsnap.cache("cache")(numbers)()
    (folder,) = Path("cache").glob("numbers-*")
    record = json.loads((folder / "key.json").read_text())
    del record["salt"]
    (folder / "key.json").write_text(json.dumps(record))
    (folder / "run.json").unlink()
    with pytest.raises(colsnap.NotFoundError, match="from an earlier colsnap"):
        colsnap.cache("cache", mode="read")(numbers)()


GENERATORS = {
    "random": ("random", "seed", "lambda: library.random()"),
    "numpy": ("numpy.random", "seed", "lambda: library.rand()"),
    "torch": ("torch", "manual_seed", "lambda: float(library.rand(()))"),
    "tensorflow": ("tensorflow", "random.set_seed", "lambda: float(library.random.uniform(()))"),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_a_global_seed_counts_if_the_run_draws_on_it(tmp_path, name):
    module, seed, draw = GENERATORS[name]
    if not importlib.util.find_spec(module):
        pytest.skip(f"needs {module}")
    program = f"""
        import {module} as library
        seed, draw = library.{seed}, {draw}
        drawn = colsnap.cache("drawn")(lambda: [draw()])
        fixed = colsnap.cache("fixed")(lambda: [0])
        own = colsnap.cache("own")(lambda: (seed(9), [draw()])[1])
        first = drawn()[0]
        assert draw() != first == drawn()[0]  # any draw will do without a seed
        for number in 1, 2, 1:
            seed(number)
            expected = draw()
            seed(number)
            assert drawn()[0] == expected
            [draw() for _ in range(700)]
            assert drawn()[0] == expected
            fixed(), own()
        print(*(len(colsnap.list_cache(root)) for root in ["drawn", "fixed", "own"]))
    """
    save(tmp_path, "main.py", program)
    assert run(tmp_path, "main.py") == "3 1 1"


@pytest.mark.parametrize("seeds", [(2**70, 2**70 + 1), ("a", "b")])
def test_any_chosen_seed_of_pythons_counts_through_a_cached_caller(seeds):
    inner = colsnap.cache("inner")(lambda: [random.random()])
    outer = colsnap.cache("outer")(lambda: inner())
    for seed in seeds:
        random.seed(seed)
        assert list(inner()) == list(outer()) == [random.Random(seed).random()]
    random.seed()
