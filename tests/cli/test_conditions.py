"""Conditions typed on the command line pick what Python would, and run nothing."""

import datetime
import os
from decimal import Decimal

import numpy as np
import pytest

import colsnap
from colsnap import Column
from colsnap.cli.conditions import parse


@pytest.fixture(scope="module")
def ds(tmp_path_factory):
    rows = [
        {
            "id": i,
            "small": np.uint8(i),
            "huge": np.uint64(2**64 - 1 - i),
            "score": np.float32([0.1, 0.5, np.nan, -2][i]),
            "half": np.float16([0.1, 0.5, np.nan, -2][i]),
            "lang": ["en", "de", None, "en"][i],
            "text": ["héé", "spam 12", "", "a.b"][i],
            "raw": b"ab" * i,
            "ok": i % 2 == 0,
            "label": i % 3,
            "tokens": np.arange(i),
            "boxes": np.zeros((i % 2, 4)),
            "meta": {"year": 2020 + i, "a b": i, 7: -i},
            "pair": (i, -i),
            "my name": str(i),
            "day": np.datetime64("2020-01-01") + i,
            "at": datetime.datetime(2020, 1, 1, i, tzinfo=datetime.UTC),
            "price": Decimal(i) / 4,
            "chat": [{"role": "user"}] * (i + 1),
            "extra": [{"a": 1}, None, [1], "null"][i],
        }
        for i in range(4)
    ]
    folder = tmp_path_factory.mktemp("conditions")
    spec = colsnap.write(folder / "a", [row | {"extra": 0} for row in rows]).spec
    spec |= {"label": Column("int64", classes=["cat", "dog", "fox"]), "extra": Column("json")}
    return colsnap.write(folder / "b", rows, spec=spec)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        (" id == 1\n", [1]),
        ("1 <= id < 3", [1, 2]),
        ("id > 0.5 and id != +3", [1, 2]),
        ("small < 1000 and small > -1 and small != 2.0", [0, 1, 3]),
        ("huge == 18446744073709551614", [1]),
        ("id < meta.year and meta/year > 2021", [2, 3]),
        ("score == 0.1", [0]),
        ("score > 0.1", [1]),
        ("score < 1e300", [0, 1, 3]),
        ("half == 0.1 or half == -2", [0, 3]),
        ("score in [0.1, -2]", [0, 3]),
        ("isnan(score)", [2]),
        ("lang != 'en'", [1]),
        ("not lang == 'en'", [1]),
        ("lang not in ['en']", [1]),
        ("lang in ('de', 'fr') or lang is None", [1, 2]),
        ("lang != None", [0, 1, 3]),
        ("id in []", []),
        ("small in {1, 2.5, 3, 999}", [1, 3]),
        ("ok", [0, 2]),
        ("not ok and ok == False", [1, 3]),
        ("label == 'cat'", [0, 3]),
        ("label in ['dog', 2]", [1, 2]),
        ("len(text) == 3", [0, 3]),
        ("len(tokens) >= 2 and len(raw) != len(tokens)", [2, 3]),
        ("len(boxes) == 0", [0, 2]),
        ("len(chat) > 3", [3]),
        ("'.' in text", [3]),
        ("'é' in text or 'm 1' in text", [0, 1]),
        ("'' in text and 'bab' in raw", [2, 3]),
        ("'spam' not in text", [0, 2, 3]),
        ("text.startswith('h') or text.endswith('12')", [0, 1]),
        (r"text.matches('\d\d')", [1]),
        ("raw == 'ab' or b'ababab' in raw", [1, 3]),
        ("meta['a b'] == 1 or meta[7] == -2 or pair[1] == -3", [1, 2, 3]),
        ("column('my name') == '2' or column('meta', 'year') == 2020", [0, 2]),
        ("day >= '2020-01-03'", [2, 3]),
        ("at < '2020-01-01T02:00:00+01:00'", [0]),
        ("price == 0.25 or price in [0.75]", [1, 3]),
        ("extra is None", [1]),
        pytest.param(" or ".join(f"id == {n}" for n in range(3, 600)), [3], id="long"),
    ],
)
def test_a_condition_picks_these(ds, text, ids):
    assert ds.filter(parse(text, ds.spec))[:]["id"].tolist() == ids


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "cannot read"),
        ("id = 1 AND ok", "as in Python"),
        ("lang == en", "Text needs quotes"),
        ("meta.month == 1", r"no column: found \['year'"),
        ("extra.a == 1", "inside JSON"),
        ("id", "is no test"),
        ("True", "where a column should"),
        ("1 == 1", "where a column should"),
        ("id + 1 == 2", "where a column should"),
        ("id > 0 & ok", "where a column should"),
        ("id == '1'", "cannot be compared with int64"),
        ("lang == 1", "cannot be compared"),
        ("tokens == 1", "cannot be compared"),
        ("id == 99999999999999999999999", "cannot be compared"),
        ("day > 'soon'", "cannot be compared"),
        ("label == 'cow'", "none of the classes"),
        ("lang in ('en')", "square brackets"),
        ("lang in [None]", "plain value"),
        ("id is 1", "only for None"),
        ("id > None", "no order"),
        ("3 in tokens", "no text"),
        ("len(id) > 1", "varying length"),
        ("text.matches('(')", "regular expression"),
        ("id == lang", "does not fit"),
        ("isnan(lang)", "does not fit"),
        pytest.param("not " * 60 + "ok", "nested", id="deep"),
        pytest.param("(" * 500 + "ok" + ")" * 500, "cannot read", id="deeper"),
    ],
)
def test_a_mistake_is_named(ds, text, cause):
    with pytest.raises(colsnap.UsageError, match=cause):
        ds.filter(parse(text, ds.spec))


@pytest.mark.parametrize("call", ["open('made', 'w')", "__import__('os').mkdir('made')"])
@pytest.mark.parametrize(
    "form", ["{}", "id == {}", "id in [{}]", "column({})", 'text == f"{{{}}}"']
)
def test_nothing_is_run(ds, in_a_folder, call, form):
    with pytest.raises(colsnap.UsageError):
        parse(form.format(call), ds.spec)
    assert not os.listdir()


def test_elements_that_are_one_value_call_it_value(tmp_path):
    ds = colsnap.write(tmp_path, range(5))
    assert ds.filter(parse("value > 2", ds.spec))[:].tolist() == [3, 4]
