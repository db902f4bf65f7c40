"""The manual's tables and chart are refilled from saved runs."""

import json
from xml.etree import ElementTree

import pytest

from bench.__main__ import SUITES
from bench.publish import DOCS, publish, table
from bench.report import Row, faster, within

PAGE = """\
<!-- read without slow; b -->
old
<!-- end -->
<!-- jobs -->
kept
<!-- end -->
"""


@pytest.fixture
def page(tmp_path):
    (tmp_path / "benchmarks.md").write_text(PAGE)
    return tmp_path / "benchmarks.md"


def saved(file, suite, *rows, quick=False):
    rows = [{"suite": suite, **row.to_json()} for row in rows]
    file.write_text(json.dumps({"quick": quick, "rows": rows}))
    return file


def test_a_table_shows_losses_and_no_targets_and_other_suites_keep_theirs(tmp_path, page):
    targets = [faster(2, "far"), within(1, "the bound")]
    rows = [
        Row("fast", "a", {"colsnap": 1, "near": 2, "next": 3, "far": 9}, targets, {"the bound": 5}),
        Row("fast", "b", {"colsnap": 3, "near": 2, "floor": 1}),
        Row("slow", "a", {"colsnap": 2e-3}, baselines={"before": 1e-3}),
        Row("slow", "b", {"colsnap": 7}),
    ]
    publish([saved(tmp_path / "run.json", "read", *rows)], tmp_path)
    assert page.read_text() == PAGE.replace(
        "old",
        "| Work | a | b |\n|---|---|---|\n"
        "| fast | 1.00 s (near 2.00 s; far 9.00 s) | **3.00 s** (near 2.00 s; floor 1.00 s) |\n"
        "| slow | 2.00 ms (before 1.00 ms) |  |",
    )


def test_rows_that_share_a_cell_are_listed_and_none_is_lost():
    listed = table([Row("bytes", "a", {"colsnap": size}, unit="B") for size in (100, 200)])
    assert listed.splitlines()[2:] == ["| bytes | a | 100 B |  |", "| bytes | a | 200 B |  |"]


def test_rows_that_differ_only_in_their_peer_are_one_and_keep_the_loss():
    peers = {"a": 3, "b": 1, "c": 9}
    joined = table([Row(f"x, beside {p}", "y", {"colsnap": 2, p: peers[p]}) for p in peers])
    assert joined.splitlines()[2:] == ["| x | **2.00 s** (b 1.00 s; a 3.00 s; c 9.00 s) |"]


def test_the_jobs_of_several_files_share_a_table_and_the_chart(tmp_path, page):
    runs = [("text", 9), ("chat", 2), ("text", 1)]
    rows = [Row("whole job", job, {"colsnap": taken, "a & b": 4}) for job, taken in runs]
    files = [
        saved(tmp_path / f"{at}.json", f"jobs.{row.workload}", row) for at, row in enumerate(rows)
    ]
    publish(files, tmp_path)
    assert "| whole job | 2.00 s (a & b 4.00 s) | 1.00 s (a & b 4.00 s) |" in page.read_text()
    drawn = {node.text for node in ElementTree.parse(tmp_path / "chart.svg").iter()}
    assert {"Fine-tuning on chats", "a & b", "1.00 s"} <= drawn and "9.00 s" not in drawn


@pytest.mark.parametrize(
    ("suite", "quick", "reason"), [("read", True, "quick run"), ("new", False, "no table for new")]
)
def test_a_quick_run_and_a_suite_without_a_table_are_refused(tmp_path, page, suite, quick, reason):
    file = saved(tmp_path / "run.json", suite, Row("work", "a", {"colsnap": 1}), quick=quick)
    with pytest.raises(SystemExit, match=reason):
        publish([file], tmp_path)
    assert page.read_text() == PAGE


@pytest.mark.parametrize("suite", SUITES)
def test_each_suite_has_a_table_in_the_manual(suite):
    text = (DOCS / "benchmarks.md").read_text(encoding="utf-8")
    assert f"<!-- {suite.partition('.')[0]} " in text
