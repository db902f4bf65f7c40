"""The `colsnap` command."""

import os
import pty
import subprocess
import sys
import termios

import numpy as np
import pytest
from click.testing import CliRunner

import colsnap
from colsnap import Column
from colsnap.cli import main


@pytest.fixture(autouse=True)
def in_a_folder_with_a_dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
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
    assert first.startswith("4 elements, ")
    assert [" ".join(line.split()) for line in rest] == [
        "columns:",
        r"a\x1b[2J\n int64[?] (variable since element 3)",
        "b optional int64 (optional since element 3)",
        "metadata:",
        r'note "é\x9b"',
    ]


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["info", "absent\x1b"], r"absent\x1b"),
        (["info"], "Missing argument"),
        (["convert", "absent", "new"], "no file or folder"),
        (["convert", "ds", "new"], "is no snapshot"),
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
    command = [sys.executable, "-m", "colsnap"]
    piped = subprocess.run([*command, "export", "ds", "out", "--format=tf-v2"], capture_output=True)
    assert (piped.returncode, piped.stderr) == (0, b"")
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    subprocess.run([*command, "convert", "out", "back"], stderr=theirs, check=True)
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
