"""The pipeline cache: what is computed, by whom, and what is left on the disk."""

import json
import logging
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
from programs import finish, lines, run, save, start, wait_for

import colsnap
from colsnap.engine.storage import Location

SCALE = 1


@pytest.fixture
def root(in_a_folder, tmp_path):
    return tmp_path / "cache"


def counted(root, **options):
    """A cached function, and the list of its runs."""
    calls = []

    @colsnap.cache(root, inputs=[], **options)
    def numbers(count, step=1):
        calls.append(count)
        yield from range(0, count * step * SCALE, step * SCALE)

    return numbers, calls


def test_a_call_is_computed_once_however_its_arguments_are_spelled(root):
    numbers, calls = counted(root, compression="zstd", metadata={"a": 1})
    for ds in numbers(3), numbers(3, 1), numbers(step=1, count=3):
        assert list(ds) == [0, 1, 2] and ds.metadata == {"a": 1}
    assert list(numbers(3, 2)) == [0, 2, 4] and not len(numbers(0)) and not len(numbers(0))
    assert calls == [3, 3, 0]


def test_a_global_that_changes_between_calls_is_a_miss_that_says_so(root, monkeypatch, caplog):
    numbers, calls = counted(root)
    numbers(2)
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert list(numbers(2)) == [0, 5]
    assert "global SCALE was 1 and is 5" in caplog.text
    monkeypatch.setitem(globals(), "SCALE", 1)
    assert list(numbers(2)) == [0, 1] and len(calls) == 2


@pytest.mark.parametrize("kind", [str, Path])
def test_a_folder_counts_by_its_files_even_if_it_holds_the_cache(root, kind):
    @colsnap.cache(root, inputs=[])
    def texts(source):
        return [file.read_text() for file in sorted(Path(source).glob("*.txt"))]

    Path("a.txt").write_text("one")
    assert list(texts(kind("."))) == list(texts(kind("."))) == ["one"]
    Path("b.txt").write_text("two")
    assert list(texts(kind("."))) == ["one", "two"]
    assert len(colsnap.list_cache(root)) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has /dev/shm")
@pytest.mark.parametrize("is_named", [True, False])
def test_files_in_shared_memory_count_as_any_others(root, is_named):
    @colsnap.cache(root, inputs=[])
    def text(source):
        return [Path(source if is_named else source[::-1]).read_text()]

    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for content in ("one", "other"):
            Path(file := f"{folder}/a.txt").write_text(content)
            assert list(text(file if is_named else file[::-1])) == [content]


def test_a_method_counts_by_its_instance_even_under_a_fixed_key(root):
    class Source:
        def __init__(self, count):
            self.count = count

        @colsnap.cache(root, inputs=[])
        def plain(self):
            return range(self.count)

        @colsnap.cache(root, key="1")
        def fixed(self):
            return range(self.count)

        @colsnap.cache(root, key=lambda self: self.count)
        def chosen(self):
            return range(self.count)

    for count in 1, 2, 1:
        one = Source(count)
        assert len(one.plain()) == len(one.fixed()) == len(list(one.chosen.stream())) == count
    assert len(colsnap.list_cache(root)) == 6


def test_what_has_no_fingerprint_is_refused_until_there_is_a_key(root):
    hidden = (n for n in range(3))
    with pytest.raises(colsnap.UsageError, match=r"captured hidden.*generator.*key=, a string"):
        colsnap.cache(root, inputs=[])(lambda: hidden)()
    with pytest.raises(colsnap.UsageError, match=r"argument rows.*key=, a function"):
        colsnap.cache(root, key="1")(lambda rows: rows)(hidden)
    assert not root.exists()
    cached = colsnap.cache(root, key=lambda rows, name: name)(lambda rows, name: rows)
    assert [len(cached(hidden, name)) for name in "aab"] == [3, 3, 0]


def test_a_captured_random_id_is_named_in_a_warning(root, caplog):
    def pipeline(**options):
        tracker = {"id": uuid.uuid4()}
        return colsnap.cache(root, inputs=[], **options)(lambda: [len(tracker)])()

    pipeline(), pipeline()
    assert "captured tracker was" in caplog.text and caplog.records[-1].levelno == logging.WARNING
    pipeline(key="1"), pipeline(key="1")
    assert len(colsnap.list_cache(root)) == 3


def test_secrets_reach_neither_the_description_nor_the_log(root, caplog, monkeypatch):
    import os

    caplog.set_level(logging.DEBUG, "colsnap")

    @colsnap.cache(root, inputs=[])
    def fetch(password, a, b, c, split):
        yield len(os.environ["LOGIN"])

    secrets = ["swordfish", "sk-9f8Qz71LmX0a", "postgres://me:opensesame@db/x", "abracadabra"]
    for suffix in "xy":
        given = [secret + suffix for secret in secrets]
        monkeypatch.setenv("LOGIN", given[0])
        fetch(*given[:3], {"auth": given[3]}, "train")
    written = caplog.text + "".join(file.read_text() for file in root.glob("*/key.json"))
    fetch("other", *given[1:3], {"auth": given[3]}, "train")
    assert "argument password or environment variable LOGIN has changed" in caplog.text
    assert "'train'" in written
    one, two, three = (entry.description for entry in colsnap.list_cache(root))
    assert one["argument password"] == two["argument password"] == one["argument b"] == "<hidden>"
    assert two["argument c"] != three["argument c"]  # one value, under two salts
    assert not any(secret in written for secret in secrets)


def test_modes(root):
    with pytest.raises(colsnap.NotFoundError, match="never been computed"):
        counted(root, mode="read")[0](2)
    assert list(counted(root, mode="passthrough")[0](2)) == [0, 1] and not root.exists()
    numbers, calls = counted(root, mode="write")
    first, second = numbers(2), numbers(2)
    assert list(numbers.stream(2)) == list(first) == list(second) == [0, 1] and len(calls) == 3
    numbers, calls = counted(root, mode="read")
    assert list(numbers(2)) == list(numbers.stream(2)) == [0, 1] and not calls
    with pytest.raises(colsnap.NotFoundError, match="argument count was 2 and is 3"):
        numbers.stream(3)


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "append"},
        {"key": 1},
        {"seed": -1},
        {"seed": 2**32},
        {"seed": "a"},
        {"expiry": 0},
        {"workers": -1},
        {"size": 1},
    ],
)
def test_bad_options_are_refused(root, options):
    with pytest.raises(colsnap.UsageError, match=next(iter(options))):
        colsnap.cache(root, inputs=[], **options)


def test_a_function_that_fails_or_yields_nothing_leaves_nothing(root):
    with pytest.raises(ZeroDivisionError):
        colsnap.cache(root, shard_size=8, inputs=[])(lambda: (1 // n for n in range(9, -1, -1)))()
    with pytest.raises(colsnap.UsageError, match="returned None"):
        colsnap.cache(root, inputs=[])(lambda: None)()
    assert not list(root.iterdir())


def test_a_stream_writes_as_it_goes_and_an_abandoned_one_leaves_nothing(root):
    numbers, calls = counted(root, shard_size=16)
    assert list(islice(numbers.stream(50), 20)) == list(range(20))
    assert not list(root.iterdir())
    assert list(numbers.stream(50)) == list(numbers.stream(50)) == list(numbers(50))
    assert len(calls) == 2


def test_a_stream_passes_through_while_another_writes(root):
    numbers, calls = counted(root)
    first = numbers.stream(3)
    assert next(first) == 0 and list(numbers.stream(3)) == [0, 1, 2]
    assert [entry.state for entry in colsnap.list_cache(root)] == ["writing"]
    with pytest.raises(colsnap.ConflictError, match="being written"):
        colsnap.remove_cache(root, "numbers")
    assert list(first) == [1, 2] and len(numbers(3)) == 3 and len(calls) == 2


@pytest.mark.parametrize("same_thread", [True, False])
def test_a_stream_that_is_left_hanging_expires_and_can_still_go_on(root, same_thread):
    numbers, _ = counted(root, expiry=600 if same_thread else 0.2, shard_size=8)
    hanging = numbers.stream(9)
    assert list(islice(hanging, 5)) == [0, 1, 2, 3, 4]
    with ThreadPoolExecutor(1) as pool:
        assert len(numbers(9) if same_thread else pool.submit(numbers, 9).result()) == 9
    assert list(hanging) == [5, 6, 7, 8] and list(numbers(9)) == list(range(9))
    assert len(list(root.iterdir())) == 1 and len(list(root.glob("*/shards/*"))) == 9


def test_a_stream_is_not_kept_if_its_consumer_changes_what_it_reads(root, monkeypatch, caplog):
    scaled = colsnap.cache(root, inputs=[])(lambda: (n * SCALE for n in range(3)))
    for _ in scaled.stream():
        monkeypatch.setitem(globals(), "SCALE", 2)
    monkeypatch.setitem(globals(), "SCALE", 1)
    assert "is not cached" in caplog.text and list(scaled()) == [0, 1, 2]


def test_without_locks_a_slow_writer_keeps_its_lease_by_renewing_it(root, monkeypatch):
    monkeypatch.setattr(Location, "is_held", lambda self: False)
    calls = []

    @colsnap.cache(root, expiry=1, inputs=[])
    def slow():
        calls.append(1)
        threading.Event().wait(1.5)
        yield 1

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda _: len(slow()), range(3))) == [1, 1, 1]
    assert calls == [1]


def test_listing_and_removing_touch_only_what_colsnap_wrote(root):
    numbers, calls = counted(root)
    numbers(1), numbers(2), numbers(3)
    one, two, three = colsnap.list_cache(root)
    assert (two.state, two.elements, two.description["argument count"]) == ("finished", 2, "2")
    shutil.copytree(root / one.name, root / f"numbers-{'0' * 32}")
    colsnap.write(root / f"mine-{'1' * 32}", [1])
    for name in "notes.txt", "shards/notes.txt":
        (root / one.name / name).write_text("mine")
    (root / three.name / "versions/00000001.json").write_text("{")
    assert colsnap.list_cache(root)[2].state == "damaged"
    with pytest.raises(colsnap.NotFoundError, match="no entry"):
        colsnap.remove_cache(root, [two, "mine"])
    assert colsnap.remove_cache(root, two) == [two] and not (root / two.name).exists()
    assert len(colsnap.remove_cache(root, "numbers")) == 2 and not colsnap.list_cache(root)
    assert sorted(file.name for file in (root / one.name).rglob("*.*")) == ["notes.txt"] * 2
    assert len(colsnap.open(root / f"numbers-{'0' * 32}")) == 1
    assert len(numbers(1)) == 1 and calls == [1, 2, 3, 1]


@pytest.mark.parametrize("cleaned", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda path: colsnap.write(path, [{"n": 9}], mode="append"),
        lambda path: colsnap.write(path, [{"n": 9}], mode="overwrite"),
        lambda path: colsnap.add_columns(path, {"n": [8, 9]}, replace=True),
    ],
)
def test_what_a_user_commits_to_an_entry_is_not_served(root, change, cleaned):
    calls = []
    cached = colsnap.cache(root, inputs=[])(lambda: calls.append(1) or [{"n": 0}, {"n": 1}])
    cached()
    change(entry := next(root.iterdir()))
    if cleaned:
        colsnap.clean(entry, grace=0)
    assert list(cached()) == list(cached.stream()) == [{"n": 0}, {"n": 1}]
    assert len(calls) == 1 + cleaned


def test_a_compacted_entry_is_a_hit_and_one_without_its_run_is_not(root):
    numbers, calls = counted(root, shard_size=8)
    numbers(5)
    colsnap.compact(entry := next(root.iterdir()))
    assert colsnap.clean(entry, grace=0).versions == [1]
    assert list(numbers(5)) == [0, 1, 2, 3, 4] and len(calls) == 1
    (entry / "run.json").unlink()  # as after a kill just past the commit
    assert list(numbers(5)) == list(numbers(5)) == [0, 1, 2, 3, 4] and len(calls) == 2


def test_an_entry_of_the_first_release_is_listed_opened_and_removed(root, caplog):
    colsnap.write(entry := root / f"numbers-{'a' * 32}", [7])
    numbers, _ = counted(root)
    record = {"entry": entry.name, "function": numbers.__qualname__, "time": 1.0, "key": {"a": "1"}}
    (entry / "key.json").write_text(json.dumps(record))
    assert list(numbers(1)) == [0] and "a is no longer used" in caplog.text
    old, _ = colsnap.list_cache(root)
    assert (old.state, old.elements, list(colsnap.open(root / old.name))) == ("finished", 1, [7])
    assert len(colsnap.remove_cache(root, "numbers")) == 2 and not list(root.iterdir())


def test_an_enforced_spec_is_a_hit_the_second_time(root):
    numbers, calls = counted(root, spec=colsnap.Column("int32"))
    assert list(numbers(2)) == list(numbers(2)) == [0, 1] and calls == [2]


RANK = """
    HOLD = sys.argv[1:] == ["hold"]

    @colsnap.cache("cache", key="1", shard_size=80, expiry=EXPIRY)
    def numbers():
        print(os.getpid(), file=open("runs", "a"), flush=True)
        yield from range(100)
        Path("halfway").touch()
        while HOLD and not Path("go").exists():
            time.sleep(0.01)
        yield from range(100, 200)

    Path(f"ready{os.getpid()}").touch()
    print(list(numbers()) == list(range(200)))
"""


def test_eight_ranks_compute_once_and_one_takes_over_from_the_dead(tmp_path):
    save(tmp_path, "rank.py", RANK.replace("EXPIRY", "600"))
    first = start(tmp_path, "rank.py", "hold")
    wait_for((tmp_path / "halfway").exists)
    ranks = [start(tmp_path, "rank.py") for _ in range(8)]
    wait_for(lambda: len(list(tmp_path.glob("ready*"))) == 9)
    assert len(lines(tmp_path / "runs")) == 1
    first.kill()
    first.communicate()
    assert list(map(finish, ranks)) == ["True"] * 8 and len(lines(tmp_path / "runs")) == 2
    (entry,) = (tmp_path / "cache").iterdir()
    assert len(list(entry.glob("shards/*"))) == 20


def test_a_stopped_writer_expires_and_does_no_harm_when_it_wakes(tmp_path):
    save(tmp_path, "rank.py", RANK.replace("EXPIRY", "0.3"))
    first = start(tmp_path, "rank.py", "hold")
    wait_for((tmp_path / "halfway").exists)
    first.send_signal(signal.SIGSTOP)
    try:
        assert run(tmp_path, "rank.py") == "True"
    finally:
        (tmp_path / "go").touch()
        first.send_signal(signal.SIGCONT)
    assert finish(first) == "True" and len(list(tmp_path.glob("cache/*/shards/*"))) == 20


def entries(folder):
    return len(colsnap.list_cache(folder / "cache"))


@pytest.mark.parametrize(
    ("top", "inner", "use"),
    [
        ("from tools.text import clean", "pass", "clean()"),
        ("import tools.text", "pass", "getattr(tools.text, 'clean')()"),
        ("", "from tools import text", "text.clean()"),
    ],
)
def test_an_edit_of_another_module_rebuilds_unless_the_key_is_fixed(tmp_path, top, inner, use):
    program = f"""
        import site
        site.addsitedir("env/site-packages")
        {top}
        def words():
            {inner}
            yield {use} * len({{"a", "b", "c"}})
        plain, fixed = colsnap.cache("cache", inputs=[]), colsnap.cache("fixed", key="1")
        print(*plain(words)(), *fixed(words)())
        # train
    """
    (tmp_path / "env/site-packages").mkdir(parents=True)  # as an editable install has it
    (tmp_path / "env/site-packages/tools.pth").write_text(str(tmp_path / "src"))
    save(tmp_path, "src/tools/__init__.py", "")
    save(tmp_path, "src/tools/text.py", "from .deep import N\ndef clean(): return N")
    save(tmp_path, "src/tools/deep.py", "N = 1")
    save(tmp_path, "main.py", program)
    assert run(tmp_path, "main.py", PYTHONHASHSEED="1") == "3 3"
    save(tmp_path, "main.py", "\n" + program.replace("# train", "rate = 0.1"))
    assert run(tmp_path, "main.py", PYTHONHASHSEED="2") == "3 3" and entries(tmp_path) == 1
    save(tmp_path, "src/tools/deep.py", "N = 2")
    assert run(tmp_path, "main.py") == "6 3"


def test_a_module_edited_after_its_import_does_not_poison_the_next_run(tmp_path):
    save(tmp_path, "tools.py", "def clean(): return 1")
    program = """
        import tools
        if sys.argv[1:]:
            Path("tools.py").write_text("def clean(): return 2")
        print(*colsnap.cache("cache", inputs=[])(lambda: [tools.clean()])())
    """
    save(tmp_path, "main.py", program)
    assert [run(tmp_path, "main.py", "edit"), run(tmp_path, "main.py")] == ["1", "2"]


def test_a_library_counts_by_its_version_and_a_hit_does_not_import_it(tmp_path):
    site = tmp_path / "site-packages"
    save(site, "lib/__init__.py", "N = 1")
    (info := site / "the_lib-1.0.dist-info").mkdir()
    (info / "RECORD").write_text("lib/__init__.py,sha256=a,1\n")
    program = """
        sys.path.append(os.path.abspath("site-packages"))
        @colsnap.cache("cache", inputs=[])
        def numbers():
            import lib
            yield lib.N
        print(*numbers(), "lib" in sys.modules)
    """
    save(tmp_path, "main.py", program)
    assert [run(tmp_path, "main.py") for _ in "12"] == ["1 True", "1 False"]
    assert colsnap.list_cache(tmp_path / "cache")[0].description["library the_lib"] == "1.0"
    save(site, "lib/__init__.py", "N = 2")
    info.rename(site / "the_lib-1.1.dist-info")
    assert run(tmp_path, "main.py") == "2 True"


def test_in_a_notebook_cells_can_be_run_again_and_edited(tmp_path):
    pytest.importorskip("IPython")
    program = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        cached = "@colsnap.cache('cache', inputs=[])\\ndef f(n):\\n    yield helper(n) + Shift().by"
        for cell in [
            "import colsnap",
            "def helper(n): return n * 2",
            "class Shift: by = 0",
            cached,
            "print(*f(1))",
            "unrelated = 1\\n" + cached,
            "print(*f(1))",
            "def helper(n): return n * 3",
            "print(*f(1))",
            "Shift.by = 10",
            "print(*f(1))",
            "print(*colsnap.build('built', lambda n: [helper(n)], [1, 2], mode='overwrite'))",
        ]:
            shell.run_cell(cell, store_history=True).raise_error()
    """
    save(tmp_path, "notebook.py", program)
    for _ in "12":
        printed = run(tmp_path, "notebook.py", IPYTHONDIR=str(tmp_path / "ipython"))
        assert printed.split() == ["2", "2", "3", "13", "3", "6"] and entries(tmp_path) == 3


def test_a_cached_function_goes_to_other_processes(tmp_path):
    program = """
import multiprocessing, pickle, loky, colsnap

@colsnap.cache("cache", key=lambda n: n)
def numbers(n):
    yield from range(n) if n >= 0 else numbers(-n)

class Source:
    @colsnap.cache("cache", inputs=[])
    def numbers(self, n):
        yield from range(n)

def plain(n):
    yield from range(n)

if __name__ == "__main__":
    functions = [numbers, Source().numbers, colsnap.cache("cache", inputs=[])(plain)]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert [len(pool.apply(f, [3])) for f in functions] == [3, 3, 3]
    with loky.ProcessPoolExecutor(1) as pool:
        assert [len(pool.submit(f, 3).result()) for f in functions] == [3, 3, 3]
    assert [len(f(3)) for f in functions] == [3, 3, 3]
    assert len(colsnap.list_cache("cache")) == 3
"""
    (tmp_path / "main.py").write_text(program)
    subprocess.run([sys.executable, "main.py"], cwd=tmp_path, check=True, timeout=120)
