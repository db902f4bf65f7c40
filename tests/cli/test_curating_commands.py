"""The commands `stats`, `filter`, `delete` and `tag`, and what upkeep says of their commits."""

import json
import shlex

import numpy as np
import pytest
import samples
from click.testing import CliRunner

import colsnap
from colsnap import Column
from colsnap.cli import main


@pytest.fixture(autouse=True)
def in_a_folder_with_a_dataset(in_a_folder):
    rows = (
        {"id": i, "label": i // 8, "score": None if i == 3 else i / 4, "tokens": np.arange(i)}
        for i in range(10)
    )
    spec = {
        "id": Column("int64"),
        "label": Column("int64", classes=["cat", "dog", "fox"]),
        "score": Column("float64", optional=True),
        "tokens": Column("int64", (None,)),
    }
    colsnap.write("ds", rows, spec=spec, metadata={"by": "me"})


def run(*args):
    return CliRunner().invoke(main, args, catch_exceptions=False)


def run_json(*args):
    return json.loads(run(*args, "--json").stdout, parse_constant=pytest.fail)


def lines(*args):
    return [" ".join(line.split()) for line in run(*args).stdout.splitlines()]


def ids(path="ds"):
    return colsnap.open(path)[:]["id"].tolist()


def test_stats_for_a_person():
    assert lines("stats", "ds", "-c", "label,score,tokens", "--top", "2") == [
        "10 elements, version 1",
        f"label ({colsnap.open('ds').spec['label']}):",
        "nulls 0",
        "range 0 to 1",
        "values 2 different",
        "8 80% 'cat'",
        "2 20% 'dog'",
        "and 1 more",
        "score (optional float64):",
        "nulls 1 (10%)",
        "range 0 to 2.25, mean 1.1667",
        "tokens (int64[?]):",
        "nulls 0",
        "range 0 to 8, mean 2.6667",
        "length min 0, 25% 2, 50% 4, 75% 7, 99% 9, max 9; 45 in all",
    ]


def test_stats_for_a_script_over_some_elements():
    found = run_json("stats", "ds", "-w", "id > 5", "-w", "score < 2.2", "-c", "label,tokens")
    label, tokens = found["columns"].values()
    assert (found["version"], found["elements"]) == (1, 3)
    assert label["counts"] == [["cat", 2], ["dog", 1], ["fox", 0]]
    assert (tokens["min"], tokens["max"], tokens["lengths"]["total"]) == (0, 7, 21)
    assert lines("stats", "ds", "-w", "id > 99")[:3] == [
        "0 of 10 elements, version 1",
        "id (int64):",
        "nulls 0",
    ]


def test_stats_of_many_columns_in_tuples_keep_their_names():
    def element(row):
        return {"a": tuple(range(row, row + 150, 2)), "b": {n: row - n for n in range(70)}}

    ds = colsnap.write("wide", map(element, range(3)))
    found = run_json("stats", "wide", "--where", "a[0] == 2")["columns"]
    expected = {f"a/{n}": value for n, value in enumerate(ds[2]["a"])}
    expected |= {f"b/{n}": value for n, value in ds[2]["b"].items()}
    assert {name: figures["counts"] for name, figures in found.items()} == {
        name: [[value, 1]] for name, value in expected.items()
    }


def test_stats_takes_every_kind_and_no_elements():
    colsnap.write("all", samples.every_kind(14))
    assert (
        len(run_json("stats", "all")["columns"]) == run("stats", "all").stdout.count("nulls") == 44
    )
    colsnap.write("none", [])
    assert lines("stats", "none")[0] == "0 elements, version 1"


def test_stored_text_cannot_drive_a_terminal():
    text = "\x1b]0;title\x07\x9b2J\u202e\r"
    colsnap.write("text", [{text: text, "raw": text.encode(), "n": n} for n in range(2)])
    colsnap.rename_columns("text", {text: text * 2})
    said = [run("tag", "text", text).output, run("stats", "text").output]
    run("delete", "text", "0")
    run("compact", "text")
    said += [run("versions", "text").output, run("clean", "text", "--grace", "0").output]
    said += [run("filter", "text", "out", "-w", "absent == 1").output]
    for output in said:
        assert "title" in output
        assert output.replace("\n", "").isprintable()


def test_filter_copies_with_the_spec_and_metadata():
    said = run("filter", "ds", "out", "--where", "label == 'dog' or score is None").output
    assert (said, ids("out"), ids()) == ("out: 3 of 10 elements\n", [3, 8, 9], list(range(10)))
    assert colsnap.open("out").spec == colsnap.open("ds").spec
    assert colsnap.open("out").metadata == {"by": "me"}
    assert run("filter", "ds", "out", "-w", "id < 2").exit_code == 1
    assert run("filter", "ds", "ds", "-w", "id < 2").exit_code == 1
    found = run_json("filter", "ds", "out", "-w", "len(tokens) < 2", "-c", "id", "--overwrite")
    assert (found["left_out"], list(colsnap.open("out"))) == (8, [{"id": 0}, {"id": 1}])
    assert (
        run_json("filter", "ds", "empty", "-w", "id > 99", "--compression", "zstd")["elements"] == 0
    )


@pytest.mark.parametrize("path", ["ds", "it's; mine", "-ds"])
def test_delete_says_what_went_and_its_way_back_works(path):
    if path != "ds":
        colsnap.write(path, colsnap.open("ds"))
    first, _, way_back = run("delete", "--", path, "1", "-1", "9").output.splitlines()
    assert first == f"{path}: deleted 2 elements; version 2 has 8"
    assert ids(path) == [0, 2, 3, 4, 5, 6, 7, 8]
    assert run(*shlex.split(way_back)[1:]).exit_code == 0
    assert ids(path) == list(range(10))


def test_delete_by_a_condition_commits_only_if_it_must():
    said = run("delete", "ds", "-w", "score < 1", "--dry-run").output
    assert said == "ds: would delete 3 of 10 elements\n"
    assert run("delete", "ds", "-w", "score > 9").output == "ds: deleted 0 of 10 elements\n"
    found = run_json("delete", "ds", "-w", "score < 1")
    assert found == {"deleted": 3, "dry_run": False, "version": 2, "elements": 7}
    assert ids() == list(range(3, 10))


def test_numbers_of_an_earlier_version_never_delete_the_wrong_element():
    colsnap.write("ds", colsnap.open("ds").select([0]), mode="append")
    assert run("delete", "ds", "-1", "--version", "1").exit_code == 0
    assert run("delete", "ds", "4", "--version", "1").exit_code == 1
    assert run("delete", "ds", "4", "--version", "1", "--dry-run").exit_code == 1
    assert ids() == [*range(9), 0]


def test_tags_name_versions_and_hold_deleted_values(caplog):
    assert run("tag", "ds", "run 1").output == "ds: version 1 has the tag 'run 1'\n"
    run("delete", "ds", "0", "1")
    colsnap.update("ds", [0], {"id": [99]})
    colsnap.rename_columns("ds", {"score": "mark"})
    assert run_json("tag", "ds", "b", "--version", "run 1") == {"tag": "b", "version": 1}
    first, second, third, fourth = lines("versions", "ds")
    assert first.endswith("; added 10 [tags 'b', 'run 1']")
    assert second.endswith("; deleted 2")
    assert third.endswith("; updated 1; updated column id")
    assert fourth.endswith("; renamed column score to mark")
    assert run_json("versions", "ds")["versions"][1]["changes"] == {"deleted": 2}
    assert run_json("info", "ds", "--version", "b")["elements"] == 10
    assert run_json("get", "ds", "0", "--version", "b")["id"] == 0
    for args in (["head"], ["verify"], ["stats"], ["preview", "-o", "-"], ["export", "a.arrow"]):
        assert run(args[0], "ds", *args[1:], "--version", "b").exit_code == 0
    assert run("tag", "ds", "b", "--remove").output == "ds: removed the tag 'b'\n"
    assert "still on the disk; compact" in run("clean", "ds").output
    run("compact", "ds")
    assert "the tag 'run 1' may still hold deleted" in run("clean", "ds", "--grace", "0").output
    assert not caplog.records  # which would say it twice
    assert run_json("clean", "ds", "--grace", "0")["held_by"] == ["run 1"]
    run("tag", "ds", "run 1", "--remove")
    assert len(lines("clean", "ds", "--grace", "0")) == 1


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["delete", "ds"], "say which elements"),
        (["delete", "ds", "1", "-w", "id == 2"], "say which elements"),
        (["delete", "ds", "1", "10"], "out of range"),
        (["delete", "ds", "1", "9" * 30], "out of range"),
        (["delete", "ds", "1", "--dryrun"], "--dryrun"),
        (["delete", "ds", "-w", ""], "cannot read the condition"),
        (["delete", "ds", "-w", "label == cat"], "needs quotes"),
        (["delete", "absent", "1"], "no dataset"),
        (["filter", "ds", "out"], "say which elements"),
        (["filter", "ds", "out", "-w", "id = 1"], "as in Python"),
        (["filter", "ds", "out", "-w", "id == 1", "-c", "z"], "no column 'z'"),
        (["stats", "ds", "--version", "nightly"], "nightly"),
        (["stats", "ds", "--version", "0"], "numbered from 1"),
        (["tag", "ds", "12"], "is no tag"),
        (["tag", "ds", "a", "--remove"], "'a'"),
        (["tag", "ds", "a", "--remove", "--version", "1"], "takes no --version"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(in_a_folder, args, cause):
    result = run(*args)
    assert (result.exit_code != 0, result.stdout, result.stderr.count("\n")) == (True, "", 1)
    assert cause in result.stderr
    assert colsnap.open("ds").version == 1
    with pytest.raises(colsnap.NotFoundError):
        colsnap.open("out")
