"""CSV and TSV as people save them, against the standard library's writer."""

import csv
import gzip
import io
from datetime import UTC, date, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text_files import converted, small_blocks

import colsnap
from colsnap import Column

TABLE = [
    ["id", "name", "price", "day"],
    ["1", 'Zoë, "Z"', "1234.5", "2020-03-14"],
    ["2", "NA", "-2.25", "2020-04-03"],
    ["3", " two\nlines ", "10", "2021-12-25"],
]
SPEC = {"id": "int64", "name": "str", "price": "float64", "day": "datetime64[D]"}
ROWS = [
    {"id": 1, "name": 'Zoë, "Z"', "price": 1234.5, "day": date(2020, 3, 14)},
    {"id": 2, "name": "NA", "price": -2.25, "day": date(2020, 4, 3)},
    {"id": 3, "name": " two\nlines ", "price": 10.0, "day": date(2021, 12, 25)},
]


def written(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def with_column(at, cells):
    return [TABLE[0], *([*r[:at], c, *r[at + 1 :]] for r, c in zip(TABLE[1:], cells, strict=True))]


CLEAN = written(TABLE)
SAVED = {
    "clean": CLEAN,
    "lf": written(TABLE, lineterminator="\n"),
    "cr": CLEAN.replace("\r\n", "\r"),
    "unended": CLEAN.rstrip(),
    "mark": "\ufeff" + written(TABLE, quoting=csv.QUOTE_ALL),
    **{name: written(TABLE, delimiter=mark) for name, mark in zip("stp", ";\t|", strict=True)},
    "spaces after commas": "".join(
        ", ".join(written([[cell]]).strip("\r\n") for cell in row) + "\n" for row in TABLE
    ),
    "spaces in the header": CLEAN.replace("id,name", "id ,name "),
    "blank lines": "\n" + CLEAN.replace("\r\n", "\r\n\r\n  \n"),
    "empty rows": CLEAN.replace("\r\n", "\r\n,,,\n") + ",,\n",
    "empty column": CLEAN.replace("\r\n", ",\r\n"),
    "commas after the data": CLEAN.replace("\r\n", ",\r\n").replace("day,", "day"),
    "title": "Sales\n" + CLEAN,
    "title with a comma": "Sales, 2020\n\n" + CLEAN,
    "title from a spreadsheet": "Sales;;;\n;;;\n" + written(TABLE, delimiter=";"),
    "subtitle": "Sales,,,\nExported,2020-01-01,,\n,,,\n" + CLEAN,
    "sep": "sep=;\n" + written(TABLE, delimiter=";"),
    "decimal commas": written(with_column(2, ["1234,5", "-2,25", "10"]), delimiter=";"),
    "thousands": written(with_column(2, ["1,234.5", " \N{MINUS SIGN}2.25 ", "+1E1"])),
    "thousands points": written(with_column(2, ["1.234,5", "-2,25", "10"]), delimiter=";"),
    "thousands spaces": written(with_column(2, ["1\xa0234,5", "-2,25", "10"]), delimiter=";"),
    "day first": written(with_column(3, ["14.03.2020", "03.04.2020", "25.12.2021"])),
    "month first": written(with_column(3, ["3/14/2020", "4/3/2020", "12/25/2021"])),
    "other dates": written(with_column(3, ["14 Mar 2020", "April 3rd, 2020", "2021/12/25"])),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(name):
    assert converted("a.csv", SAVED[name]) == (SPEC, ROWS)


def column(cells, delimiter=",", **options):
    text = written([["v", "k"], *([cell, "x"] for cell in cells)], delimiter=delimiter)
    spec, rows = converted("a.csv", text, **options)
    return spec["v"], [row["v"] for row in rows]


@pytest.mark.parametrize(
    ("usual", "late", "dtype", "values"),
    [
        ("0", "2.5", "float64", [0, 2.5]),
        ("1", "", "optional int64", [1, None]),
        ("N/A", "1", "optional int64", [None, 1]),
        ("1.5", "NaN", "optional float64", [1.5, None]),
        ("1", "-inf", "float64", [1, -float("inf")]),
        ("1", "9007199254740993", "int64", [1, 2**53 + 1]),
        ("1", "18446744073709551615", "uint64", [1, 2**64 - 1]),
        ("1.250", "2.500", "float64", [1.25, 2.5]),
        ("1,250", "2,5", "float64", [1.25, 2.5]),
        ("1,250", "1,000,000", "int64", [1250, 1_000_000]),
        ("1.250", "2,5", "float64", [1250, 2.5]),
        ("True", "FALSE", "bool", [True, False]),
        ("03/04/2020", "03/14/2020", "datetime64[D]", [date(2020, 3, 4), date(2020, 3, 14)]),
        ("03/04/2020", "14/03/2020", "datetime64[D]", [date(2020, 4, 3), date(2020, 3, 14)]),
        ("01/01/2020", "", "optional datetime64[D]", [date(2020, 1, 1), None]),
        (
            "2020-01-02",
            "1/13/2020 12:05 AM",
            "datetime64[us]",
            [datetime(2020, 1, 2), datetime(2020, 1, 13, 0, 5)],
        ),
        (
            "2020-01-02T03:00+01:00",
            "2020-01-02 04:00:00 UTC",
            "arrow timestamp[us, tz=UTC]",
            [datetime(2020, 1, 2, hour, tzinfo=UTC) for hour in (2, 4)],
        ),
        *(
            (usual, late, "str", [usual, late])
            for usual, late in [
                ("7", "007"),
                ("7", "-01.5"),
                ("7", "0x1F"),
                ("7", "1e999"),
                ("7", "+4930123456"),
                ("7", "1-2"),
                ("7", "true"),
                ("7", "1" * 30),
                ("-7", "18446744073709551615"),
                ("0.5", "9007199254740993"),
                ("9007199254740993", "0.5"),
                ("0.5", "9007199254740993.0"),
                ("14 Mar 2020", "14 Mao 2020"),
                ("1.5", "2,5"),
                ("NA", ""),
                ("NA", "EU"),
                ("1,234", "many"),
                ("2020-01-02", "2020-02-30"),
                ("2020-01-02T03:00", "2020-01-02T03:00Z"),
                ("13/01/2020", "01/13/2020"),
            ]
        ),
    ],
)
@pytest.mark.parametrize("size", [64, 1 << 16])
def test_a_column_has_a_type_only_if_every_value_has_one_reading(usual, late, dtype, values, size):
    with small_blocks(size):
        found = column([usual] * 150 + [late] + [usual] * 30)
    assert found == (dtype, [values[0]] * 150 + [values[1]] + [values[0]] * 30)


@pytest.mark.parametrize(
    ("cell", "delimiter", "option", "value"),
    [
        ("1,234", ",", {"decimal": "."}, 1234),
        ("1,234", ";", {"decimal": ","}, 1.234),
        ("1.234", ";", {"decimal": ","}, 1234),
        ("03/04/2020", ",", {"date_format": "%d/%m/%Y"}, date(2020, 4, 3)),
        ("13/04/20 7:05", ",", {"date_format": "%d/%m/%y %H:%M"}, datetime(2020, 4, 13, 7, 5)),
    ],
)
def test_a_doubt_names_the_line_and_the_option_that_settles_it(cell, delimiter, option, value):
    cells = [""] * 50 + [cell]
    message = rf"a.csv.*line 52, column 'v': '{cell}' .* {next(iter(option))}="
    with small_blocks():
        with pytest.raises(colsnap.FormatError, match=message):
            column(cells, delimiter)
        assert column(cells, delimiter, **option)[1][-1] == value
        assert column(cells, delimiter, spec={"v": "str"})[1] == cells


@settings(max_examples=60)
@given(
    st.lists(st.datetimes(datetime(1000, 1, 1)), max_size=9),
    st.sampled_from(["%d.%m.%Y", "%-m/%-d/%Y", "%Y/%m/%-d", "%-d %B %Y", "%b %-d, %Y"]),
    st.sampled_from(["", " %-H:%M", " %-I:%M:%S %p", "T%H:%M:%S.%f"]),
    st.booleans(),
)
def test_dates_are_what_strptime_reads(times, day, time, told):
    cells = [t.strftime(day + time) for t in [datetime(2020, 12, 25), *times]]
    format = (day + time).replace("%-", "%")
    times = [datetime.strptime(cell, format) for cell in cells]
    found = column(cells, date_format=format if told else None)[1]
    assert found == [t if time else t.date() for t in times]


def test_a_date_format_applies_to_no_other_spelling():
    assert column(["03.04.2020"], date_format="%m/%d/%Y") == ("str", ["03.04.2020"])
    assert column(["2020-03-04"], date_format="%Y-%d-%m")[1] == [date(2020, 4, 3)]


texts = st.text('ab ,;"\n\r\t\0é\ufeff', max_size=6)


@settings(max_examples=150)
@given(
    st.lists(st.tuples(texts, st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False), texts)),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.integers(32, 99),
)
def test_what_the_standard_library_writes_reads_back_equal(rows, delimiter, quoting, size):
    rows = [("a", 0, 0.5, "b"), *rows]
    text = written([("s", "i", "f", "t"), *rows], delimiter=delimiter, quoting=quoting)
    with small_blocks(size):
        assert [tuple(row.values()) for row in converted("a.csv", text)[1]] == rows


@pytest.mark.parametrize("size", [32, 1 << 16])
def test_quotes_that_enclose_nothing_are_text(size):
    with small_blocks(size):
        rows = converted("a.csv", "a,b\n" + '5" pipe,"x\n""y"""\n' * 9)[1]
        assert rows == [{"a": '5" pipe', "b": 'x\n"y"'}] * 9
        cells = ["plain"] * 9 + ['"Hi," he said', '"open', 'shut"', '"whole"']
        rows = converted("a.tsv", "a\tb\n" + "".join(f"{cell}\t1\n" for cell in cells))[1]
        assert [row["a"] for row in rows] == cells


def test_quotes_in_doubt_name_the_option_that_settles_them():
    joins, late = 'a\tb\n1\t"hi\n2\tyou"\n', 'a\tb\n1\t"x"\n' + "2\ty\n" * 50 + '3\t"x" y\n'
    with pytest.raises(colsnap.FormatError, match=r"line 2: this quote may be text.*quotes="):
        converted("a.tsv", joins)
    assert converted("a.tsv", joins, quotes=True)[1] == [{"a": 1, "b": "hi\n2\tyou"}]
    assert [row["b"] for row in converted("a.tsv", joins, quotes=False)[1]] == ['"hi', 'you"']
    with small_blocks(), pytest.raises(colsnap.CorruptError, match=r"line 53: .*quotes=False"):
        converted("a.tsv", late)
    assert converted("a.tsv", late, quotes=False)[1][0] == {"a": 1, "b": '"x"'}
    assert converted("a.csv", '"a,b\n"x,y\n', quotes=False)[1] == [{'"a': '"x', "b": "y"}]


def test_a_single_column_keeps_its_quoted_blanks():
    assert converted("a.csv", 'a\nx;y\n""\n\n  \n" "\n')[1] == [{"a": "x;y"}, {"a": ""}, {"a": " "}]
    assert converted("a.csv", "a\n1,5\n", decimal=",")[1] == [{"a": 1.5}]
    assert converted("a.tsv", "a\nx, y\n")[1] == [{"a": "x, y"}]


@pytest.mark.parametrize(
    ("text", "options", "rows"),
    [
        (",a\r\r\n0,x\r\r\n", {}, [{"column_1": 0, "a": "x"}]),
        ("0,1\n5,6\n", {}, [{"0": 5, "1": 6}]),
        ("land,2019,2020\nx,5,6\n", {}, [{"land": "x", "2019": 5, "2020": 6}]),
        ("1.5,x\n", {"header_row": 0}, [{"column_1": 1.5, "column_2": "x"}]),
        ("a,b\n\nc,d\n1,2\n", {"header_row": 3}, [{"c": 1, "d": 2}]),
        ("a b\n1 x\n", {"delimiter": " "}, [{"a": 1, "b": "x"}]),
        ("a\tb\n1\tx\n", {"delimiter": "\\t"}, [{"a": 1, "b": "x"}]),
        ("a,b\n20200314,1\n", {"date_format": "%Y%m%d"}, [{"a": date(2020, 3, 14), "b": 1}]),
        ('a,b\n"1,234",1\n', {"columns": ["b"]}, [{"b": 1}]),
        ("a;b\n1.234;2.5\n", {}, [{"a": 1.234, "b": 2.5}]),
        ("a,b\ntotal,1\n", {"header_row": 1}, [{"a": "total", "b": 1}]),
        ("a,b\na,b\n", {"header_row": 1}, [{"a": "a", "b": "b"}]),
        ("a,b\na,c\nc,b\n", {}, [{"a": "a", "b": "c"}, {"a": "c", "b": "b"}]),
        ('a, b\n"x, ""y"", ", 5" z\n', {}, [{"a": 'x, "y", ', "b": '5" z'}]),
        ("a,b\n", {}, []),
    ],
)
def test_headers_and_options(text, options, rows):
    assert converted("a.csv", text, **options)[1] == rows


GOOD = "a,b\n" + '1,"x\ny"\n\n' * 20


@pytest.mark.parametrize("size", [64, 1 << 16])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GOOD + "1\n", "line 62: expected 2 cells .* found 1"),
        (GOOD + " \n1,2,3\n", "line 63: expected 2 cells .* found 3"),
        (GOOD + '1,"x" y\n', "line 62: text follows a closing quote"),
        (GOOD + '1,"x\n2,y\n3,"z"\n', "line 64: text follows .* starts on line 62"),
        (GOOD + '1,"x\n2,y\n', "line 62: a quote is never closed"),
        (GOOD.encode() + b"1,\xe9\n", "line 62: this is not UTF-8.*encoding="),
        ("a,b\n1,2,3\n4,5,6\n", "line 2: expected 2 cells"),
        ("a,a\n1,2\n", "line 1: several columns are named 'a'"),
        ("5.1,setosa\n4.9,setosa\n", "line 1: '5.1' looks like data.*header_row="),
        ("a,b\nkg,m\n1,2\n3,4\n", "line 2: this may be the header, or more of it.*header_row="),
        ("text\nhi, you\nso, long\n", "line 2: this may be the header.*header_row="),
        ("From,x,,\nBy,y,,\n,,,\n" + CLEAN, "line 4: this may be the header.*header_row="),
        (GOOD + "Total,20\n", "line 62: this looks like a row of totals.*header_row="),
        ("genres\na|b|c\nd|e|f\n", "line 2: this may be the header.*header_row="),
        (GOOD + "\ufeff" + GOOD, "line 62: this repeats the header.*header_row="),
        ("a;b, c\nx;1,5\n", "line 1: both ',' and ';'.*delimiter="),
        ("\n", "there are no rows"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_bad_line_is_an_error_with_its_number(text, message, size):
    with small_blocks(size), pytest.raises(colsnap.Error, match=message):
        converted("a.csv", text)


@pytest.mark.parametrize(
    "option", [{"delimiter": "::"}, {"decimal": ";"}, {"header_row": -1}, {"date_format": "dd/mm"}]
)
def test_a_wrong_option_is_named(option):
    with pytest.raises(colsnap.UsageError, match=f"{next(iter(option))} must be"):
        converted("a.csv", CLEAN, **option)


def test_a_spec_gives_the_types_and_a_misfit_its_line():
    text = 'n,x,ids,label,any,skipped\n007,0.1,"[1, 2]",dog,"{""a"": 1}",\n8,,[],0,2,\n'
    spec = {
        "n": "uint8",
        "x": Column("float32", optional=True),
        "ids": Column("int16", (None,)),
        "label": Column("int64", classes=["cat", "dog"]),
        "any": "json",
    }
    assert converted("a.csv", text, spec=spec)[1] == [
        {"n": 7, "x": pytest.approx(0.1), "ids": [1, 2], "label": 1, "any": {"a": 1}},
        {"n": 8, "x": None, "ids": [], "label": 0, "any": 2},
    ]
    for cell in ("300", "-1", "1.5", "", "many"):
        with pytest.raises(colsnap.SpecError, match=f"line 3, column 'v': .*uint8, found '{cell}'"):
            column(["1", cell, "2"], spec={"v": "uint8"})
    with pytest.raises(colsnap.UsageError, match=r"no column 'w'.*'v', 'k'"):
        column(["1"], spec={"w": "uint8"})


@pytest.mark.parametrize("workers", [None, 2])
def test_files_may_differ_in_their_dialects_and_columns(workers):
    files = {
        "1.csv": "a,day\n1,03/04/2020\n",
        "2.csv": "a,day\n",
        "3.tsv.gz": gzip.compress(b"day\tb\ta\n13/04/2020\tx\t2.5\n"),
        "4.csv": "a,day\n007,\n",
    }
    assert converted("data", files, workers=workers)[1] == [
        {"a": "1", "day": date(2020, 4, 3), "b": None},
        {"a": "2.5", "day": date(2020, 4, 13), "b": "x"},
        {"a": "007", "day": None, "b": None},
    ]


@pytest.mark.parametrize(
    ("above", "table"),
    [
        ("# made by hand, 2020", "name,city\nAl,Rome\nBo,Oslo\n"),
        ("# made by hand, in May", "name,age\nAl,3\nBo,4\n"),
        ("Ages, in years", "name,age\nAl,3\nBo,4\n"),
    ],
)
def test_a_title_that_splits_as_the_header_does_is_asked_about(above, table):
    with pytest.raises(colsnap.FormatError, match=r"line 2: .*header_row="):
        converted("a.csv", f"{above}\n{table}")
    assert converted("a.csv", f"{above}\n{table}", header_row=2) == converted("a.csv", table)
