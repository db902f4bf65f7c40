"""A fingerprint changes with whatever can change a function's elements, and with nothing else."""

import copy
import os
import sys
import textwrap
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from programs import run, save

import colsnap
from colsnap.jobs.fingerprint.parts import describe
from colsnap.jobs.fingerprint.walk import Fingerprint

PRELUDE = """
import argparse, collections, contextlib, dataclasses, enum, functools, logging, os, re
import threading, typing
from pathlib import Path
import numpy as np
import colsnap
"""


def key(value):
    found = Fingerprint(value)
    found.add("it", value, with_files=not isinstance(value, types.FunctionType))
    return found.key


@pytest.fixture
def load(monkeypatch, in_a_folder):
    """Gives the `f` of a program."""

    def load(text):
        module = types.ModuleType("program")
        monkeypatch.setitem(sys.modules, "program", module)
        exec(PRELUDE + textwrap.dedent(text), vars(module))
        return module.f

    return load


# Each program has a `$`, which is 1 before an edit and 2 after it.
MATTERS = {
    "constant": "def f(): return $",
    "global": "N = $\ndef f(): return N",
    "global in a comprehension": "N = $\ndef f(): return [lambda: N for _ in 'a']",
    "global in a class body": "N = $\ndef f():\n class C: n = N\n return C",
    "helper's helper": "def h(): return $\ndef g(): return h()\ndef f(): return g()",
    "mutual recursion": "def g(): return f() + $\ndef f(): return g()",
    "closure": "def m(n): return lambda: n\nf = m($)",
    "second closure of a kind": "def m(n): return lambda: n\na, b = m(1), m($)\nf = lambda: (a, b)",
    "default": "def f(a, n=$): return n",
    "keyword default": "def f(*, n=$): return n",
    "function attribute": "def g(): pass\ng.n = $\ndef f(): return g.n",
    "decorator": """
        def times(n):
            def decorate(g):
                return functools.wraps(g)(lambda: n * g())
            return decorate
        @times($)
        def f(): return 1""",
    "under a library's decorator": "@contextlib.contextmanager\ndef f(): yield $",
    "under lru_cache": "@functools.lru_cache\ndef g(): return $\ng()\ndef f(): return g()",
    "under vectorize": "g = np.vectorize(lambda x: $)\ndef f(): return g(1)",
    "under cache": "@colsnap.cache('c', inputs=[])\ndef g(): yield $\ndef f(): return g()",
    "singledispatch": """
        @functools.singledispatch
        def g(x): pass
        g.register(int, lambda x: $)
        def f(): return g(1)""",
    "partial": "f = functools.partial(pow, $)",
    "partial's keyword": "def g(n): return n\nf = functools.partial(g, n=$)",
    "method": "class C:\n def m(self): return $\ndef f(): return C().m()",
    "base's method": """
        class B:
            def m(self): return $
        class C(B):
            def m(self): return super().m()
        f = C().m""",
    "property": "class C:\n p = property(lambda self: $)\nc = C()\ndef f(): return c.p",
    "static method": "class C:\n @staticmethod\n def m(): return $\ndef f(): return C.m()",
    "class attribute": "class C: n = $\nc = C()\ndef f(): return c.n",
    "callable instance": "class C:\n def __call__(self): return self.n\nf = C()\nf.n = $",
    "slots": "class C: __slots__ = ['n']\nc = C()\nc.n = $\ndef f(): return c.n",
    "cycle": "class C: pass\nc = C()\nc.me, c.n = c, $\ndef f(): return c",
    "dataclass": "@dataclasses.dataclass\nclass C:\n n: int = $\ndef f(): return C()",
    "namedtuple": "class P(typing.NamedTuple):\n n: int = $\ndef f(): return P()",
    "enum": "class E(enum.Enum): A = $\nS = {E.A}\ndef f(): return S",
    "table of functions": "T = {'a': lambda: $}\ndef f(k): return T[k]()",
    "set of functions": "S = {lambda: 0, lambda: $}\ndef f(): return S",
    "defaultdict": "D = collections.defaultdict(lambda: $)\ndef f(): return D[0]",
    "option": "args = argparse.Namespace(n=$)\ndef f(): return args.n",
    "pattern": "R = re.compile('a' * $)\ndef f(): return R.match('')",
    "middle of an array": "A = np.zeros(9999)\nA[5000] = $\ndef f(): return A",
    "array's shape": "A = np.zeros(4).reshape($, -1)\ndef f(): return A",
    "array of objects": "A = np.array([None, [$]], object)\ndef f(): return A",
    "mask": "A = np.ma.array([0, 0], mask=[$ == 1, 0])\ndef f(): return A",
    "random generator": "R = np.random.default_rng($)\ndef f(): return R.random()",
    "records": "R = [{'a': (n, [0])} for n in range(999)]\nR[500]['a'][1][0] = $\nf = lambda: R",
    "code among many records": "R = [(0,)] * 999 + [(lambda: $,)]\nf = lambda: R",
    "cycle among many records": "R = [[$]] * 999\nR.append(R)\nf = lambda: R",
    "huge integer": "N = [10**5000 + $]\ndef f(): return N",
    "keys of a dict": "K = {$: 0}.keys()\ndef f(): return K",
    "order of a dict": "D = dict.fromkeys([$, 3 - $])\ndef f(): return list(D)",
    "list that is also read": "L = [$]\ndef f():\n L.append(0)\n return L[0]",
    "counter that is also read": "n = $\ndef f():\n global n\n n += 1\n return n",
    "object with an append": """
        class C:
            def append(self): return $
        c = C()
        def f(): return c.append()""",
    "library function": "g = [np.sin, np.cos][$ - 1]\ndef f(): return g(0)",
    "built-in method": "g = str($).join\ndef f(): return g('ab')",
}
DOES_NOT_MATTER = {
    "training loop": "def f(): return 0\ndef train(): return $",
    "line numbers and comments": "exec('\\n' * $ + 'def f(): return 0  # $')",
    "beside a generic class": """
        T, RATE = typing.TypeVar("T"), $
        class f(typing.Generic[T]): pass""",
    "unused global": "RATE = $\ndef f(): return 0",
    "other option": "args = argparse.Namespace(n=0, rate=$)\ndef f(): return args.n",
    "other item": "C = {'n': 0, 'rate': $}\ndef f(): return C['n']",
    "list of calls": "calls = [$]\ndef f(): calls.append(0)",
    "lock and logger": "L, G = threading.Lock(), logging.getLogger('$')\ndef f(): return L, G",
    "files that only the code names": "P = Path('.')\nPath('$').touch()\ndef f(): return P",
    "state of NumPy's own generator": "from numpy.random import rand\nrand($)\nf = lambda: rand()",
    "fixed key": "@colsnap.cache('c', key='1')\ndef g(): yield $\ndef f(): return g()",
}


@pytest.mark.parametrize("name", MATTERS)
def test_an_edit_that_matters_changes_the_key(load, name):
    before, again, after = (key(load(MATTERS[name].replace("$", n))) for n in "112")
    assert before == again != after


@pytest.mark.parametrize("name", DOES_NOT_MATTER)
def test_an_edit_that_cannot_matter_keeps_the_key(load, name):
    before, after = (key(load(DOES_NOT_MATTER[name].replace("$", n))) for n in "12")
    assert before == after


@pytest.mark.parametrize(
    "program",
    [
        "f = Path('books')",
        "f = 'books'",
        "f = 'books/**/*.txt'",
        "f = {'files': ['books/a/1.txt']}",
        "f = np.array(['books/a/1.txt'])",
        "f = ['books/a/1.txt', *map(str, range(1000))]",
        "f = [{'folder': 'books'}, *[(n, str(n)) for n in range(1000)]]",
        "f = argparse.Namespace(folder='books')",
        "f = functools.partial(print, 'books')",
    ],
)
def test_the_files_that_an_argument_names_count(load, tmp_path, program):
    (file := tmp_path / "books/a/1.txt").parent.mkdir(parents=True)
    (tmp_path / "books/loop").symlink_to(tmp_path / "books") if "*" not in program else None
    file.write_text("one")
    keys = [key(load(program)), key(load(program))]
    os.utime(file, (1, 1))
    keys.append(key(load(program)))
    file.write_text("three")
    os.utime(file, (1, 1))
    keys.append(key(load(program)))
    file.rename(file.with_name("2.txt"))
    keys.append(key(load(program)))
    assert keys[0] == keys[1] and len(set(keys)) == 4


@pytest.mark.parametrize(
    "read",
    [
        "os.environ['SIZE']",
        "os.environ.get('SIZE', N)",
        "os.environ.get('SIZE', N if N > 0 else -N)",
        "[os.getenv('SIZE', N or 2), os.getenv('SIZE', 0 if N and N else 1)]",
        "os.getenv('SIZE')",
        "'SIZE' in os.environ",
        "1 if 'SIZE' not in os.environ else 2",
    ],
)
def test_an_environment_variable_that_is_read_counts(load, monkeypatch, read):
    function = load(f"N = 1\ndef f(): return {read}")
    before = key(function)
    monkeypatch.setenv("RANK", "3")
    assert key(function) == before
    monkeypatch.setenv("SIZE", "3")
    assert key(function) != before


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("G = (n for n in 'a')\ndef f(): return G", "global G.*generator"),
        ("def f(n): return globals()[n]", "globals"),
        ("def f(n): return eval(n)", "eval"),
        ("def f(n):\n import importlib\n return importlib.import_module(n)", "import_module"),
        ("def f(n): return os.environ[n]", "environment"),
        ("def f(n): return n in os.environ", "environment.*os.getenv"),
        ("def f(n): return (n or 'A') in os.environ", "environment"),
        ("def f(n): os.environ[n] = 'A'", "environment"),
        ("def f(n): return os.getenv('A' + n)", "environment"),
        ("def f(n): return os.getenv('A' + (n if n else 'B'))", "environment"),
        ("def f(n): return os.environ['{}_SIZE'.format(n)]", "environment"),
        ("L = []\nfor _ in range(9999): L = [L]\ndef f(): return L", "nested too deeply"),
    ],
)
def test_what_cannot_be_followed_is_an_error(load, program, cause):
    with pytest.raises(colsnap.UsageError, match=cause):
        key(load(program))


def test_datasets_and_views_count_by_what_they_hold(tmp_path):
    ds = colsnap.write(tmp_path / "a", [(np.arange(4), np.arange(4) + n) for n in range(4)])
    others = [colsnap.open(tmp_path / "a", columns=[n]) for n in (0, 1)]
    views = [ds.select([0, 1]), ds.select([1, 0]), colsnap.concat([ds, ds]), ds.windows(0, 2)]
    assert key(ds) == key(colsnap.open(tmp_path / "a"))
    longer = colsnap.write(tmp_path / "a", [ds[0]], mode="append")
    assert len({key(one) for one in [ds, longer, *others, *views]}) == 8


def test_a_torch_model_counts_by_its_weights():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()).bfloat16()
    before = key(model)
    assert key(copy.deepcopy(model)) == before
    model[0].weight.data[0, 0] += 1
    assert key(model) != before


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-2, 2)
    | st.sampled_from([0.0, -0.0, 1.0, b"", b"1"])
    | st.text("1,'()", max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text("1,", max_size=2), inner, max_size=2)
    ),
    max_leaves=5,
)


@given(st.lists(VALUES, min_size=2, max_size=12))
def test_values_have_one_key_exactly_if_they_are_the_same(values):
    pairs = {(repr(value), key(value)) for value in values + copy.deepcopy(values)}
    assert len(pairs) == len(dict(pairs)) == len({found for _, found in pairs})


def test_every_key_is_the_same_under_any_hash_seed(tmp_path):
    extra = "S = {'a', 'b', ('c', frozenset('def'))}\ndef f(x): return S, x in {'p', 'q', 'r'}"
    for number, text in enumerate([extra, *MATTERS.values()]):
        save(tmp_path, f"m{number}.py", PRELUDE + textwrap.dedent(text).replace("$", "1"))
    program = f"""
        from colsnap.jobs.fingerprint.walk import Fingerprint
        for number in range({len(MATTERS) + 1}):
            (found := Fingerprint()).add("f", __import__(f"m{{number}}").f)
            print(number, found.key)"""
    save(tmp_path, "keys.py", program)
    assert len({run(tmp_path, "keys.py", PYTHONHASHSEED=seed) for seed in "123"}) == 1


def test_expandvars_is_refused(load):
    with pytest.raises(colsnap.UsageError, match="expandvars"):
        key(load("def f(): return os.path.expandvars('$DATA')"))


def test_a_name_and_password_are_not_shown():
    found = Fingerprint()
    found.add("argument account", "bob:swordfish")
    found.add("argument login", "swordfish")
    assert "swordfish" not in str(describe(found.parts, ""))


@pytest.mark.parametrize(
    "name", ["torch", "tensorflow", "tokenizers", "transformers.tokenization_utils_base"]
)
def test_a_library_that_another_thread_has_half_imported_does_no_harm(name, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    for seed in None, 1:
        cached = colsnap.cache(tmp_path, inputs=[], seed=seed)(lambda options: [options.n])
        assert list(cached(types.SimpleNamespace(n=3))) == [3]


def test_an_environment_variable_that_is_only_written_does_not_count(load, monkeypatch):
    function = load("def f(): os.environ['SIZE'] = 'false'")
    before = key(function)
    monkeypatch.setenv("SIZE", "false")
    assert key(function) == before
