"""The files that count: those of `inputs=` and of the arguments, and those that a run opens."""

import glob
import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from programs import run, save
from proxy import serving

import colsnap

pytestmark = pytest.mark.usefixtures("in_a_folder")


def put(value):
    Path("data").mkdir(exist_ok=True)
    Path("data/a.txt").write_text(str(value))
    Path("index").write_text("data/a.txt")
    pq.write_table(pa.table({"n": [value]}), "data/a.parquet")
    colsnap.write("stored", [value], mode="overwrite")


def on_a_thread():
    with ThreadPoolExecutor(1) as pool:
        return [pool.submit(Path("data/a.txt").read_text).result()]


READERS = {
    "named in a file": lambda: [Path(Path("index").read_text()).read_text()],
    "from pieces": lambda: [Path("data/a.txt").read_text()],
    "by an iterator in C": lambda: map(Path.read_text, [Path("data/a.txt")]),
    "with a doubled slash": lambda: [int(np.fromfile(os.getcwd() + "//data/a.txt", sep=" ")[0])],
    "by NumPy": lambda: [int(np.loadtxt("data/a.txt"))],
    "on a thread": on_a_thread,
    "a dataset": lambda: colsnap.open("stored"),
    "natively, from a listing": lambda: pq.read_table(
        min(entry.path for entry in os.scandir("data"))
    )["n"].to_pylist(),
    "natively, from a walk": lambda: pq.read_table(
        next(f"{top}/{min(files)}" for top, _, files in os.walk(".") if top.endswith("ata"))
    )["n"].to_pylist(),
    "natively, from a pattern": lambda: pq.read_table(next(Path("data").glob("*.parquet")))[
        "n"
    ].to_pylist(),
}


@pytest.mark.parametrize("how", ["call", "stream"])
@pytest.mark.parametrize("name", READERS)
def test_a_file_that_the_run_reads_counts(name, how, caplog):
    cached = colsnap.cache("cache", inputs=[])(READERS[name])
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
        lambda: [name for name in os.listdir() if name.endswith(".txt")],
        lambda: glob.glob("*.txt", root_dir=os.getcwd()),
    ],
)
def test_a_pattern_counts_by_what_it_matches(find):
    cached = colsnap.cache("cache", inputs="**/*.txt")(lambda: [len(list(find()))])
    assert list(cached()) == [0]
    Path("loss.log").touch()
    assert list(cached()) == [0] and len(colsnap.list_cache("cache")) == 1
    Path("a.txt").touch()
    assert list(cached()) == [1]


def test_a_file_that_was_missing_counts():
    @colsnap.cache("cache", inputs=[])
    def optional():
        try:
            yield Path("extra").read_text()
        except FileNotFoundError:
            yield "none"

    assert list(optional()) == ["none"]
    Path("extra").write_text("some")
    assert list(optional()) == ["some"]


def test_files_that_are_no_inputs_do_not_count():
    @colsnap.cache("cache", inputs=[])
    def busy():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "scratch").write_text("1")
            yield Path(folder, "scratch").read_text()
        with tempfile.NamedTemporaryFile(dir=os.getcwd(), prefix="kept", delete=False) as file:
            Path(file.name).read_text()  # as TensorFlow does with the code that it generates
        with open("log", "a") as log:
            log.write("ran")
        yield "done"

    for _ in busy.stream():
        Path("weights").write_text("1")
        Path("weights").read_text()
    for name in "weights", "log":
        Path(name).write_text("other")
    next(Path().glob("kept*")).unlink()
    assert len(busy()) == 2 and Path("log").read_text() == "other"


def test_callers_that_find_an_entry_outdated_compute_once():
    calls = []

    @colsnap.cache("cache", inputs=[])
    def text():
        calls.append(1)
        yield Path("data/a.txt").read_text()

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
    cached = colsnap.cache("cache", inputs=[])(lambda: [Path("data/a.txt").resolve().read_text()])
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
    inner = colsnap.cache("inner", inputs=[])(
        lambda path: [Path(path if given else path[::-1]).read_text()]
    )
    outer = colsnap.cache("outer", inputs=[])(
        lambda: inner("data/a.txt" if given else "txt.a/atad")
    )
    for value in 1, 22:
        put(value)
        inner("data/a.txt" if given else "txt.a/atad")
        assert list(outer()) == list(outer()) == [str(value)]
    assert len(colsnap.list_cache("outer")) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_what_workers_read_counts(workers):
    cached = colsnap.cache("cache", workers=workers, inputs=[])(
        lambda names: [Path(names[0][::-1]).read_text()]
    )
    for value in 1, 22:
        put(value)
        for _ in range(2):
            assert list(cached(["txt.a/atad"] * 2)) == [str(value)] * 2
    assert len(colsnap.list_cache("cache")) == 2


def test_code_that_a_run_imports_or_quotes_is_no_input(tmp_path):
    program = """
        import warnings
        @colsnap.cache("cache", inputs=[])
        def busy():
            import wave
            yield warnings.formatwarning("quotes a line of this file", Warning, __file__, 1)
        print(len(busy()), len(colsnap.list_cache("cache")))
    """
    for step in "12":
        save(tmp_path, "main.py", program + f"    rate = {step}")
        Path(f"loss{step}.log").touch()
        assert run(tmp_path, "main.py") == "1 1"


def table(split, suffix="parquet"):
    return pq.read_table(f"{split}.{suffix}")["n"].to_pylist()


@pytest.mark.parametrize("key", [None, "1"])
@pytest.mark.parametrize(
    "inputs",
    [
        "train.parquet",
        [Path("train.parquet")],
        ["*.parquet"],
        ".",
        lambda split, suffix: f"{split}.{suffix}",
        lambda split: Path().glob(f"{split}.*"),
        lambda suffix: f"train.{suffix}",
    ],
)
def test_a_declared_file_counts_though_native_code_reads_it(inputs, key):
    cached = colsnap.cache("cache", inputs=inputs, key=key)(table)
    for value in 1, 22:
        pq.write_table(pa.table({"n": [value] * value}), "train.parquet")
        assert list(cached("train")) == list(cached.stream("train")) == [value] * value
    assert len(colsnap.list_cache("cache")) == 2


def test_a_cache_that_declares_nothing_is_refused_with_the_line_to_write():
    with pytest.raises(colsnap.UsageError, match=r"@colsnap.cache\('here', inputs=\[.*inputs=\[\]"):
        colsnap.cache("here")


@pytest.mark.parametrize(
    ("inputs", "error", "cause"),
    [
        ([1], colsnap.UsageError, "inputs must be.*a int"),
        ({"a": "b"}, colsnap.UsageError, "inputs must be.*a dict"),
        (lambda: None, colsnap.UsageError, "inputs must be.*None"),
        ([""], colsnap.UsageError, "expected a path"),
        ("dta/*.txt", colsnap.NotFoundError, "folder dta/ of the input"),
        (Path().glob("*.txt"), colsnap.UsageError, "iterator.*give a pattern"),
        (lambda other: [], colsnap.UsageError, r"takes \(other\).*function's arguments"),
        (["trian.parquet"], colsnap.NotFoundError, "trian.parquet does not exist"),
    ],
)
def test_bad_inputs_are_refused(inputs, error, cause):
    with pytest.raises(error, match=cause):
        colsnap.cache("cache", inputs=inputs)(lambda: [1])()


def test_a_dataset_is_an_input_and_a_method_declares_by_its_instance():
    class Source:
        @colsnap.cache("cache", key=lambda self: "1", inputs=lambda self: self.ds)
        def numbers(self):
            return self.ds

    source = Source()
    for value in 1, 22, 22:
        source.ds = colsnap.write("stored", [value], mode="overwrite")
        assert list(source.numbers()) == [value]
    assert len(colsnap.list_cache("cache")) == 2


@pytest.mark.parametrize("mode", ["auto", "passthrough"])
def test_a_cached_caller_depends_on_the_inputs_of_a_call_within_it(mode):
    inner = colsnap.cache("inner", inputs=lambda split: f"{split}.parquet", mode=mode)(table)
    outer = colsnap.cache("outer", inputs=[])(lambda: inner("data/a"))
    for value in 1, 22:
        put(value)
        assert list(outer()) == [value]
        colsnap.cache("inner", key=str(value))(lambda: [0])()
        assert list(outer()) == [value]
    assert len(colsnap.list_cache("outer")) == 2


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
        @colsnap.cache("cache", inputs=open("settings").read())
        def cached():
            return load().map(lambda row: {"m": row["n"]})
        for value in 1, 22:
            Path("a.jsonl").write_text('{"n": %d}' % value)
            for step in range(2):
                load()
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
    cached = colsnap.cache("cache", inputs=[])(lambda: tokenizer("a b", **options)["input_ids"])
    assert list(cached.stream()) == [1, 0, 0] and len(colsnap.list_cache("cache")) == 1
    tokenizer("a")
    assert list(cached()) == [1, 0, 0] and len(colsnap.list_cache("cache")) == 1
    tokenizer.add_tokens("b")
    assert list(cached()) == [1, 2, 0]

    direct = colsnap.cache("cache", inputs=[])(
        lambda: tokenizer.backend_tokenizer.encode("a a").ids
    )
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
    cached = colsnap.cache("cache", inputs=[])(lambda given: given.convert_tokens_to_ids(["a!"]))
    Path("logs").mkdir()
    for step in "12":
        Path("logs", step).touch()
        Path("model", step).touch()
        assert list(cached(tokenizer)) == [vocabulary["a!"]]
    assert len(colsnap.list_cache("cache")) == 1


@pytest.mark.parametrize("letters", [["a", "~"], {"a": 0, "~": 1}, [("a", 0), ("~", 1)]])
def test_a_tilde_among_letters_is_not_the_home_folder(letters, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cached = colsnap.cache("cache", inputs=[])(lambda letters: [len(letters)])
    for step in "12":
        Path(step).touch()
        assert list(cached(letters)) == [2]
    assert len(colsnap.list_cache("cache")) == 1


@pytest.mark.parametrize("workers", [None, 0])
@pytest.mark.parametrize(
    ("inputs", "argument", "function"),
    [
        ("data", 0, lambda _: table("data/a")),
        ("data/**", 0, lambda _: table("data/a")),
        ("**/*.*", 0, lambda _: table("data/a")),
        ([], Path("data"), lambda folders: table(folders[0] / "a")),
        ([], 0, lambda _: [int(Path("data/a.txt").read_text())]),
        ([], 0, lambda _: table(glob.glob("data/*.parquet")[0][:-8])),
    ],
)
def test_the_users_files_count_in_the_caches_own_folder(inputs, argument, function, workers):
    cached = colsnap.cache("data", inputs=inputs, workers=workers)(function)
    for value in 1, 22:
        put(value)
        assert list(cached([argument])) == list(cached([argument])) == [value]
    assert len(colsnap.list_cache("data")) == 2


def test_a_file_beside_the_entries_that_nothing_reads_does_not_count():
    inner = colsnap.cache(".", inputs=[])(lambda: [1])
    outer = colsnap.cache(".", inputs=[])(lambda: inner())
    for step in "12":
        Path(step).touch()
        assert list(outer()) == [1]
    assert len(colsnap.list_cache(".")) == 2


@pytest.mark.parametrize("changes", [False, True])
def test_the_users_files_count_in_a_builds_own_folder(changes):
    calls = []

    def make(split):
        calls.append(split)
        assert not split or os.path.exists("mended")
        return table("data/shards/a")

    Path("data/shards").mkdir(parents=True)
    pq.write_table(pa.table({"n": [1]}), "data/shards/a.parquet")
    with pytest.raises(colsnap.SplitError):
        colsnap.build("data", make, [0, 1], workers=0, inputs="data")
    Path("mended").touch()
    if changes:
        pq.write_table(pa.table({"n": [2, 2]}), "data/shards/a.parquet")
    ds = colsnap.build("data", make, [0, 1], workers=0, inputs="data")
    assert (list(ds), calls[2:]) == (([2] * 4, [0, 1]) if changes else ([1] * 2, [1]))


@pytest.mark.parametrize("workers", [None, 0])
def test_a_cached_caller_depends_on_the_addresses_of_a_call_within_it(bucket, workers, caplog):
    url, remote = f"{bucket.url}/numbers", {"storage_options": bucket.options}
    inner = colsnap.cache("inner", inputs=url, key="1", **remote)(
        lambda: colsnap.open(url, **remote)
    )
    outer = colsnap.cache("outer", inputs=[], workers=workers, **remote)(lambda _: inner())
    for value in 1, 22:
        colsnap.write(url, [value], mode="overwrite", **remote)
        inner()
        assert list(outer([0])) == list(outer([0])) == [value]
    assert len(colsnap.list_cache("outer")) == 2 and "storage_options" not in caplog.text
    colsnap.cache("other", inputs=[])(lambda: inner())()
    assert "the same storage_options" in caplog.text


@pytest.mark.parametrize("key", [None, "1"])
@pytest.mark.parametrize(
    ("given", "entries"),
    [
        (["."], 2),
        ({"dir": "./", "sep": ","}, 2),
        (SimpleNamespace(dir=".", sizes=[1]), 2),
        ([{"dir": "."}] * 300, 2),
        (list("ab."), 1),
        (dict.fromkeys([".", "..", "./", *map(str, range(300))]), 1),
    ],
)
def test_a_dot_in_a_collection_is_a_folder_but_in_a_vocabulary(given, entries, key):
    cached = colsnap.cache("cache", inputs=[], key=key)(lambda **_: [1])
    for step in "12":
        Path(step).touch()
        assert list(cached(given=given)) == list(cached(given=given)) == [1]
    assert len(colsnap.list_cache("cache")) == entries


@pytest.mark.parametrize("workers", [None, 0])
def test_a_cached_caller_depends_on_the_url_of_a_call_within_it(workers, caplog):
    pytest.importorskip("obstore")
    with serving(HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)) as server:
        url = f"http://127.0.0.1:{server.server_port}/served"
        inner = colsnap.cache("inner", inputs=url)(lambda: table("data/a"))
        outer = colsnap.cache("outer", inputs=[], workers=workers)(lambda _: inner())
        for value in 1, 22:
            put(value)
            Path("served").write_text(str(value))
            assert list(outer([0])) == list(outer([0])) == [value]
        assert len(colsnap.list_cache("outer")) == 2
        assert f"files {url}" in next(Path("outer").glob("*/run.json")).read_text()
        colsnap.cache("other", inputs=[], storage_options={"timeout": "5s"})(lambda: inner())()
        assert "the same storage_options" in caplog.text
