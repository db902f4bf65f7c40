"""The `colsnap` command."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import pytest
import samples
from click.testing import CliRunner
from programs import ROOT, examples

import colsnap
from colsnap import Column
from colsnap.cli import main

COMMAND = [sys.executable, "-m", "colsnap"]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_dataset(in_a_folder):
    colsnap.write("ds", [{"x": np.float32([i, i]), "y": i} for i in range(3)])


def run(*args):
    return CliRunner().invoke(main, args, catch_exceptions=False)


@pytest.mark.parametrize("format", ["tf-v2", "tf-v1", "tfrecord"])
def test_export_and_convert(format):
    exported = run("export", "ds", "out", "--format", format, "--compression", "gzip")
    converted = run("convert", "out", "back", "--compression", "zstd")
    assert (exported.output, converted.output) == ("out: 3 elements\n", "back: 3 elements\n")
    assert colsnap.open("back")[:]["y"].tolist() == [0, 1, 2]
    assert run("convert", "out", "back", "--mode", "append").output == "back: 6 elements\n"


def test_convert_takes_several_files_and_a_spec():
    run("export", "ds", "out", "--format", "tfrecord", "--shards", "2")
    files = sorted(f"out/{name}" for name in os.listdir("out"))
    run("convert", *files, "a", "--spec", '{"x": "optional float64[?, 1]", "y": "uint8"}')
    x = Column("float64", (None, 1), optional=True)
    assert colsnap.open("a").spec == {"x": x, "y": Column("uint8")}
    run("convert", "out/part-*", "b", "--spec", "bytes")
    assert (len(colsnap.open("b")), colsnap.open("b").spec) == (3, Column("bytes"))


def test_info_shows_what_widened_each_column_and_escapes_control_characters():
    rows = [{"a\x1b[2J\n": [1, 2], "b": 1}] * 3 + [{"a\x1b[2J\n": [1], "b": None}]
    colsnap.write("wide", rows, metadata={"note": "é\x9b"})
    first, *rest = run("info", "wide").output.splitlines()
    assert re.fullmatch(r"4 elements, \d+ B in 1 shard, version 1", first)
    assert [" ".join(re.sub(r"\S+Z", "TIME", line).split()) for line in rest] == [
        "columns:",
        r"a\x1b[2J\n 96 B int64[?] (variable since element 3)",
        "b 33 B optional int64 (optional since element 3)",
        "versions:",
        "1 TIME create 4 elements",
        "metadata:",
        r'note "é\x9b"',
    ]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["info", "absent\x1b"], r"absent\x1b"),
        (["info"], "Missing argument"),
        (["convert", "absent", "new"], "no file or folder"),
        (["convert", "ds", "new"], "is a colsnap dataset already"),
        (["convert", "x", "new", "--shard-size", "big"], "not a size"),
        (["convert", "x", "new", "--overwrite", "--mode", "append"], "contradicts"),
        (["get", "ds", "0", "3"], "out of range"),
        (["get", "ds", "one"], "not a valid integer"),
        (["head", "ds", "-c", "z"], "no column 'z'"),
        (["info", "ds", "--version", "9"], "no version 9"),
        (["preview", "ds", "-o", "ds", "--overwrite"], "is a folder"),
        (["--frobnicate"], "No such option"),
        (["convert", "ds", "new", "--spec", "int64[x]"], "not a column type"),
        (["convert", "ds", "new", "--spec", "colour"], "not a dtype"),
        (["export", "ds", "out", "--format", "csv"], "format must be one of"),
        (["export", "ds", "out", "--format", "blockformat"], "one column of bytes"),
        (["frobnicate"], "No such command"),
    ],
)
def test_an_error_is_one_line_on_stderr(args, cause):
    result = run(*args)
    assert result.exit_code != 0
    assert (result.stdout, result.stderr.count("\n")) == ("", 1)
    assert cause in result.stderr


def test_progress_shows_only_on_a_terminal():
    piped = subprocess.run([*COMMAND, "export", "ds", "out", "--format=tf-v2"], capture_output=True)
    assert (piped.returncode, piped.stderr) == (0, b"")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run([*COMMAND, "convert", "out", "back"], stderr=theirs, check=True)
    os.write(theirs, b"end")
    assert b"0/3" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)


def test_the_command_loads_little_and_never_tensorflow():
    code = """if True:
        import sys, colsnap.cli
        assert "numpy" not in sys.modules
        colsnap.cli.main(["info", "ds"], standalone_mode=False)
        assert not {"pyarrow", "tqdm", "google.protobuf"} & set(sys.modules)
        colsnap.export("ds", "out", "tf-v2")
        colsnap.convert("out", "back")
        print(sorted({"tensorflow", "pandas"} & set(sys.modules)))
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout.endswith("[]\n"), result.stderr


def run_json(*args):
    lines = run(*args, "--json").stdout.splitlines()
    return [json.loads(line, parse_constant=pytest.fail) for line in lines]


def test_every_command_has_examples_and_there_is_a_version():
    for command in [[], *([name] for name in main.commands)]:
        assert "Examples:\n    colsnap " in run(*command, "--help").output
    assert re.fullmatch(r"colsnap, version \S+\n", run("--version").output)


def test_convert_and_export_take_columns_and_writer_options():
    assert run_json("export", "ds", "out.parquet") == [{"path": "out.parquet", "elements": 3}]
    run("convert", "out.parquet", "ds", "--overwrite", "-c", "y", "--shard-size", "16B")
    (facts,) = run_json("info", "ds")
    assert (list(facts["columns"]), facts["shards"], facts["version"]) == (["y"], 2, 2)
    run("export", "ds", "old.tfrecord", "--version", "1", "--columns", "x,y")
    run("convert", "old.tfrecord", "x", "--columns", "x")
    assert run_json("get", "x", "-1") == [{"x": [2, 2]}]


def test_info_reads_only_the_last_versions_and_survives_a_damaged_one():
    for _ in range(7):
        colsnap.write("ds", [{"x": np.zeros(2, "f4"), "y": 0}], mode="append")
    colsnap.clean("ds", keep=4, grace=0)
    Path("ds/versions/00000007.json").write_text("damaged")
    (facts,) = run_json("info", "ds")
    states = {entry["version"]: entry["state"] for entry in facts["recent_versions"]}
    assert (len(states), states[7], states[8]) == (5, "unreadable", "readable")
    assert (facts["elements"], facts["columns"]["y"]["bytes"]) == (10, 80)
    assert "versions, the last 5 of" in run("info", "ds").output


def test_head_and_get_show_every_kind_briefly_or_whole():
    colsnap.write("all", samples.every_kind(9))
    lines = run("head", "all", "-n", "99").output.splitlines()
    assert len(lines) == 9 * (1 + 2 * len(samples.KINDS))
    assert max(map(len, lines)) < 160
    last, first = run_json("get", "all", "-1", "0")
    assert (last["large"], first["scalar?"]) == ([8] * 17_000, None)
    assert (last["time"], last["decimal"]) == ("1970-01-01T00:00:08.000", "2.00")
    colsnap.write("odd", [(np.float32([np.nan, -np.inf]), b"\xff", 1j, np.datetime64("NaT", "s"))])
    assert run_json("head", "odd") == [
        [["NaN", "-Infinity"], {"base64": "/w=="}, {"real": 0, "imag": 1}, "NaT"]
    ]


@pytest.mark.parametrize("command", [["info"], ["head"], ["head", "--json"], ["info", "--json"]])
def test_stored_text_cannot_drive_a_terminal(command):
    text = "\x1b]0;title\x07\x9b2J\u202e\u2066\r\x7f"
    element = {text: text, "bytes": text.encode(), "list": [text], "records": [{text: text}]}
    colsnap.write("text", [element], metadata={text: text})
    output = run(*command, "text").output
    assert "title" in output
    assert output.replace("\n", "").isprintable()


@pytest.mark.parametrize("format", ["tf-v2", "tfrecord", "parquet"])
def test_info_and_head_look_into_other_formats_and_write_nothing(format):
    run("export", "ds", "out", "--format", format)
    before = sorted(Path().rglob("*"))
    (facts,) = run_json("info", "out")
    assert facts["elements"] == (None if format == "tfrecord" else 3)
    assert (facts["columns"]["x"]["dtype"], facts["columns"]["y"]["type"]) == ("float32", "int64")
    assert ": 3 elements\n" in run("info", "out", "--count").output
    assert run_json("head", "out", "-n", "2") == [{"x": [0, 0], "y": 0}, {"x": [1, 1], "y": 1}]
    assert sorted(Path().rglob("*")) == before


def test_verify_lists_the_damage():
    assert run("verify", "ds").output == "ds: 3 elements, no damage\n"
    (shard,) = Path("ds/shards").iterdir()
    shard.write_bytes(b"\1" + shard.read_bytes()[1:])
    result = run("verify", "ds")
    assert (result.exit_code, result.stderr) == (1, "Error: ds is damaged in 1 place\n")
    assert result.stdout.startswith("column 'x' of elements 0 to 2: ")
    (report,) = run_json("verify", "ds")
    assert (report["ok"], report["damage"][0]["file"]) == (False, str(shard.resolve()))


def test_preview_replaces_only_an_earlier_preview():
    assert [run("preview", "ds", "-o", "page.html").exit_code for _ in range(2)] == [0, 0]
    assert Path("page.html").read_text() == run("preview", "ds", "-o", "-").output
    Path("page.html").write_text("mine")
    assert run("preview", "ds", "-o", "page.html").exit_code == 1
    assert Path("page.html").read_text() == "mine"


@pytest.mark.parametrize(
    ("end", "status", "message"), [("close", 141, b""), ("interrupt", 130, b"Interrupted.\n")]
)
def test_a_closed_pipe_and_ctrl_c_end_cleanly(end, status, message):
    colsnap.write("long", ["x" * 1000] * 1000)
    with subprocess.Popen(
        [*COMMAND, "head", "long", "-n", "1000", "--json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        process.stdout.readline()
        process.stdout.close() if end == "close" else process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == (message, status)


def test_the_shell_examples_of_the_manual_run():
    shutil.copytree(ROOT / "examples", "examples")
    blocks = examples("docs/cli.md", "sh")
    script = f'colsnap() {{ "{sys.executable}" -m colsnap "$@"; }}\n{blocks}'
    done = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, timeout=120)
    assert (bool(blocks), done.returncode) == (True, 0), done.stderr


def test_versions_compact_and_clean():
    colsnap.write("ds", colsnap.open("ds"), mode="append")
    assert run("compact", "ds").output == "ds: version 3 has 1 shard, from 2\n"
    listed = json.loads(run("versions", "ds", "--json").output)["versions"]
    assert [(v["operation"], v["elements"]) for v in listed][1:] == [("append", 6), ("compact", 6)]
    assert "removed 0 versions" in (said := run("clean", "ds").output) and "--grace 0" in said
    assert (
        "would remove 2 versions and 2 files"
        in run("clean", "ds", "--grace", "0", "--dry-run").output
    )
    assert json.loads(run("clean", "ds", "--grace", "0s", "--json").output)["versions"] == [1, 2]
    assert len(run("versions", "ds").output.splitlines()) == 1
    assert run("clean", "ds", "--grace", "soon").exit_code == 2


def test_a_source_is_never_converted_into_itself():
    run("export", "ds", "parts", "--format", "parquet", "--shards", "2")
    assert "is the source" in run("convert", "parts", "parts/", "--overwrite").output
    assert run("convert", "parts", "back").exit_code == 0
