"""JSON Lines and JSON arrays keep their meaning, against the standard library's parser."""

import gzip
import json

import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from text_files import converted, exactly, json_lines, small_blocks

import colsnap
from colsnap import Column
from colsnap.formats.text import blocks, json_rows

ROWS = [
    {"id": 1, "text": 'Zoë said "hi"\n', "ids": [1, 2], "meta": {"day": "2020-03-14"}},
    {"id": 2, "text": "\N{LINE SEPARATOR} ] }, {", "ids": [], "meta": {"day": "007"}},
]
SPEC = {"id": "int64", "text": "str", "ids": "int64[?]", "meta": {"day": "str"}}
CLEAN = json_lines(ROWS, ensure_ascii=False)
SAVED = {
    "clean.jsonl": CLEAN,
    "escaped.ndjson": json_lines(ROWS),
    "mark.jsonl": "\ufeff" + CLEAN,
    "crlf.JSONL": CLEAN.replace("\n", "\r\n"),
    "cr.jsonl": CLEAN.replace("\n", "\r"),
    "unended.jsonl": CLEAN.rstrip(),
    "blanks.jsonl": "\n" + CLEAN.replace("\n", " \n \t\n\n"),
    "lines.json": CLEAN,
    "no-suffix": CLEAN,
    "array.json": json.dumps(ROWS, ensure_ascii=False),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": "\ufeff" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "spread.json": json_lines(ROWS, indent=1),
    "packed.jsonl.gz": gzip.compress(CLEAN[:50].encode()) + gzip.compress(CLEAN[50:].encode()),
    "packed.json.zst": zstandard.compress(json.dumps(ROWS).encode()),
}


@pytest.mark.parametrize("size", [7, 1 << 16])
@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(name, size):
    with small_blocks(size):
        assert converted(name, SAVED[name]) == (SPEC, ROWS)


TURN = {"role": "user", "content": "a"}


@pytest.mark.parametrize(
    ("usual", "late", "column"),
    [
        (0, 2.5, "float64"),
        (2.5, 2**53 + 1, "json"),
        (2**53 + 1, 2.5, "json"),
        (0.5, 2**60, "float64"),
        (1, 2**63, "uint64"),
        (-1, 2**63, "json"),
        (1, 10**30, "json"),
        (1, True, "json"),
        (1, "1", "json"),
        (1, None, "optional int64"),
        (None, "a", "optional str"),
        (0.5, float("inf"), "float64"),
        ("2020-01-01", "2020-01-02T03:04:05", "str"),
        ("a", "\ud83d", "json"),
        ([1, 2], [3, 4], "int64[2]"),
        ([1, 2], [3], "int64[?]"),
        ([1, 2], None, "optional int64[?]"),
        ([], [0.5], "float64[?]"),
        ([1, 2], [3, 4.5], "float64[2]"),
        ([1], ["a"], "json"),
        (["a"], ["b", "c"], "str[?]"),
        ([[1, 2]], [[3, 4], [5, 6]], "int64[?, 2]"),
        ([[1, 2]], [[3]], "arrow list<item: list<item: int64>>"),
        ([1], [None], "arrow list<item: int64>"),
        ([TURN], [TURN, TURN], "arrow list<item: struct<role: string, content: string>>"),
        ([{"a": 1}], [{"a": None}, None], "arrow list<item: struct<a: int64>>"),
        ([{"a": None}, {"a": "x"}], [{"a": "y"}], "arrow list<item: struct<a: string>>"),
        ([{"a": None, "b": ""}], [{"b": '"a": null'}], "json"),
        ([{"a": None, 'x"a': 1}], [{'x"a': None}], "json"),
        ([TURN], [{"role": "user"}], "json"),
        ([TURN], [TURN | {"tool_calls": [{"id": 1}]}], "json"),
        ([TURN], [TURN | {"content": [{"type": "text"}]}], "json"),
        ([{"score": 0.5}], [{"score": 1}], "json"),
        ({"a": 1}, {"a": None}, {"a": "optional int64"}),
        ({"a": 1, "b": 1}, {"b": "x", "a": 2}, {"a": "int64", "b": "json"}),
        ({"a": 1, "b": None}, {"a": 1}, "json"),
        ({"a": 1}, None, "optional json"),
        ({}, {}, "json"),
    ],
)
@pytest.mark.parametrize("size", [64, 1 << 16])
def test_a_late_value_decides_the_column_as_an_early_one_does(usual, late, column, size):
    rows = [{"v": usual}] * 120 + [{"v": late}] + [{"v": usual}] * 20
    with small_blocks(size):
        spec, found = converted("a.jsonl", json_lines(rows))
    assert (spec, found) == ({"v": column}, rows)
    assert "float" in str(column) or exactly(found) == exactly(rows)


def test_a_nan_hides_no_integer_that_a_float_would_round():
    rows = [{"v": 0.5}] * 30 + [{"v": float("nan")}, {"v": 2**53 + 1}]
    with small_blocks(1000, first=64):
        assert exactly(converted("a.jsonl", json_lines(rows))[1]) == exactly(rows)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_fault_in_an_array_has_its_line_with_any_line_end(end):
    with small_blocks(8), pytest.raises(colsnap.CorruptError, match="line 12: this is not JSON"):
        converted("a.json", end.join(["[", *['{"a": 1},'] * 10, '{"a": x}]']))


scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-3, 3),
    st.integers(-(2**65), 2**65),
    st.floats(),
    st.text(max_size=4),
)
keys = st.sampled_from(["a", "b", "c/d", ""])
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
runs = st.lists(
    st.tuples(st.dictionaries(keys, values, min_size=1), st.integers(1, 6)), min_size=1, max_size=3
)


def as_floats(value):
    if isinstance(value, list):
        return list(map(as_floats, value))
    assert value is None or value != value or float(value) == value
    return None if value is None else float(value)


def expected(value, spec):
    """The value as a column that is `spec` in words gives it back."""
    if isinstance(spec, dict):
        assert value.keys() == spec.keys()
        return {key: expected(value[key], spec[key]) for key in spec}
    floats = ("float64" in spec or "double" in spec) and "struct" not in spec
    return as_floats(value) if floats else value


@settings(max_examples=150)
@given(runs, st.sampled_from([None, 1]), st.integers(8, 200))
def test_any_rows_read_back_equal_wherever_the_blocks_end(runs, indent, size):
    rows = [row for row, times in runs for _ in range(times)]
    text = json.dumps(rows, indent=indent, ensure_ascii=False) if indent else json_lines(rows)
    with small_blocks(size):
        spec, found = converted("a.json", text)
    assert spec == converted("a.json", text)[0]
    assert exactly(found) == exactly([expected(dict.fromkeys(spec) | row, spec) for row in rows])


@pytest.mark.parametrize("workers", [None, 2])
def test_files_share_one_spec_however_late_a_key_or_a_float_comes(workers):
    files = {
        "1.jsonl": json_lines([{"a": 0, "v": [1]}] * 2),
        "2.jsonl": "",
        "3.jsonl.gz": gzip.compress(json_lines([{"a": 2.5, "b": "x", "v": [1, 2]}]).encode()),
    }
    spec, rows = converted("data", files, workers=workers)
    assert spec == {"a": "float64", "v": "int64[?]", "b": "optional str"}
    assert rows == [{"a": 0, "v": [1], "b": None}] * 2 + [{"a": 2.5, "v": [1, 2], "b": "x"}]


def test_partition_folders_become_columns():
    files = {"year=2020/a.json": '{"a": 1}', "year=2021/a.json": '{"a": 2}'}
    assert converted("data", files)[1] == [{"a": 1, "year": 2020}, {"a": 2, "year": 2021}]
    assert converted("data", files, columns=["a"])[1] == [{"a": 1}, {"a": 2}]
    assert converted("data", files, columns=["year"])[1] == [{"year": 2020}, {"year": 2021}]
    spec = {"year": "int16", "a": "int8"}
    assert converted("data", files, spec=spec)[0] == spec


def test_rows_that_are_no_objects_are_single_leaves():
    assert converted("a.json", '["a", "b"]') == ("str", ["a", "b"])
    assert converted("a.jsonl", "[1, 2]\n[3]\n") == ("int64[?]", [[1, 2], [3]])
    assert converted("a.jsonl", '{"a": 1}\n2\n', spec="json") == ("json", [{"a": 1}, 2])


def test_a_spec_picks_keys_and_gives_their_types():
    spec = {"ids": Column("uint16", (None,)), "meta": "json", "x": Column("str", optional=True)}
    found, rows = converted("a.jsonl", CLEAN, spec=spec)
    assert found == {"ids": "uint16[?]", "meta": "json", "x": "optional str"}
    assert rows == [{"ids": row["ids"], "meta": row["meta"], "x": None} for row in ROWS]
    with pytest.raises(colsnap.SpecError, match=r"line 3, column 'a': expected uint8, .*300"):
        converted("a.jsonl", '{"a": 1}\n\n{"a": 300}\n', spec={"a": "uint8"})
    with pytest.raises(colsnap.SpecError, match=r"line 3, column 'a/b': expected str, found None"):
        converted("a.json", '[\n{"a": {"b": ""}},\n{"a": {}}]', spec={"a": {"b": "str"}})


@settings(max_examples=150)
@given(
    st.lists(scalars | st.lists(scalars, max_size=2), min_size=1, max_size=2),
    st.sampled_from(["str", "bool", "uint8", "int64", "float64"]),
    st.sampled_from([(), (None,), (2,)]),
    st.booleans(),
)
def test_a_spec_gives_the_same_through_either_parser(values, dtype, shape, optional):
    def outcome(text):
        try:
            return exactly(
                converted("a.jsonl", text, spec={"v": Column(dtype, shape, optional=optional)})
            )
        except colsnap.SpecError as error:
            return str(error).partition("line")[2]

    text = json_lines([{"v": value, "other": [{}]} for value in values])
    assert outcome(text) == outcome(" " + text)  # Arrow gets no line that starts with a space


def test_columns_may_be_nested_or_come_late():
    text = CLEAN * 50 + json_lines([ROWS[0] | {"late": 1}])
    with small_blocks():
        spec, rows = converted("a.jsonl", text, columns=["late", "meta/day"])
        assert spec == {"meta": {"day": "str"}, "late": "optional int64"}
        assert [row["late"] for row in rows] == [None] * 100 + [1]
        with pytest.raises(colsnap.UsageError, match=r"nope.*'id', 'text'"):
            converted("a.jsonl", text, columns=["nope"])


GOOD = b'{"a": 1}\n' * 40


@pytest.mark.parametrize("size", [64, 1 << 16])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (GOOD + b'{"a": 1\n' + GOOD, "line 41: this is not JSON"),
        (GOOD + b'\n\r\n{"a": ', "line 43: this is not JSON"),
        (GOOD + b'{"a": 1}{"a": 2}\n', "line 41: this is not JSON"),
        (GOOD + b"null\n", "line 41: some rows are objects.*spec='json'"),
        (b"7\n" + GOOD, "line 2: some rows are objects"),
        (GOOD + b'{"a": "\xe9"}\n', "line 41: this is not UTF-8.*encoding="),
        (GOOD.decode().encode("utf-16"), "line 1: this is not UTF-8.*encoding="),
        (GOOD + b'{"a":%b1%b}' % (b"[" * 201, b"]" * 201), "line 41: .*limit of 200"),
        (GOOD + b'{"a":' + b"[" * 100_000, "line 41: .*limit of 200"),
        (GOOD + b'{"a": "x"}\n' * 20 + b'{"a": %b}' % (b"7" * 5000), "line 61: .*(digits|range)"),
        (b"[" * 100_000, "line 1: .*limit of 200"),
        (b"[\n" + GOOD.replace(b"\n", b",\n") + b"]", "line 42: this is not JSON"),
        (b"[\n" + GOOD + b"]", "line 3: this is not JSON"),
        (b'[\n{"a": 1},\n{"a": 2}\n', "line 3: the array is not closed"),
        (b'[\n{"a": 1}\n]\n{"a": 2}', "line 4: this is not JSON"),
        (b"", "there are no rows"),
        (b"[]", "there are no rows"),
        (b"{}\n{}\n", "no row .* has a key"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_line_is_an_error_with_its_number(data, message, size):
    with small_blocks(size), pytest.raises(colsnap.Error, match=message):
        converted("a.json", data)


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(blocks, "MAX_LINE", 1000)
    with small_blocks():
        assert len(converted("a.jsonl", GOOD + b'{"a": "%b"}' % (b"x" * 980))[1]) == 41
        with pytest.raises(colsnap.FormatError, match=r"line 41: .* longer than the limit"):
            converted("a.jsonl", GOOD + b'{"a": "%b"}' % (b"x" * 1020))


def test_rows_with_keys_of_their_own_come_in_bounded_batches_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(json_rows, "BATCH_CELLS", 100)
    rows = [{f"k{at}": at} for at in range(30)]
    found = converted("a.jsonl", json_lines(rows))[1]
    assert [{k: v for k, v in row.items() if v is not None} for row in found] == rows
    with pytest.raises(colsnap.FormatError, match=r"more than 10,000 top-level keys.*spec='json'"):
        converted("a.jsonl", json_lines({f"k{at}": at} for at in range(10_001)))


def test_a_look_at_the_first_rows_does_not_read_to_the_end(tmp_path):
    from colsnap.engine.storage import locate
    from colsnap.show import overview

    file = tmp_path / "a.jsonl"
    file.write_bytes(b'{"a": 1}\n' * 9 + b'{"a": 2.5}\n' + GOOD * 100 + b"damaged")
    with small_blocks():
        assert overview.of_foreign(locate(file), 20).elements[9] == {"a": 2.5}
