"""The quickstart, run as a user runs it."""

import subprocess
import sys
from pathlib import Path

import pytest

import colsnap

EXAMPLES = Path(__file__).parents[2] / "examples"


def quickstart(*args):
    command = [sys.executable, EXAMPLES / "quickstart.py", *args]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def assert_one_line_error(done, naming):
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    assert done.stderr.count("\n") == 1
    assert str(naming) in done.stderr


def test_it_reads_and_resumes_the_sample_and_can_run_again():
    for _ in range(2):
        done = quickstart()
        assert (done.returncode, done.stderr) == (0, "")
        lines = done.stdout.splitlines()
        assert lines[0].startswith("Converted 1,000 elements")
        assert lines[lines.index("ds[900]") + 1] == lines[-1]


def test_an_output_is_kept_and_never_overwritten(tmp_path):
    output = tmp_path / "data"
    assert quickstart(EXAMPLES / "fashion-mnist", output).returncode == 0
    again = quickstart(EXAMPLES / "fashion-mnist", output)
    assert (again.returncode, again.stderr) == (0, "")
    assert "already holds a dataset" in again.stdout
    with colsnap.open(output) as ds:
        assert ds.version == 1
        assert ds[:5]["label"].tolist() == [9, 2, 1, 1, 6]


@pytest.mark.parametrize("count", [0, 1, 7])
def test_it_takes_any_snapshot(tmp_path, count):
    tf = pytest.importorskip("tensorflow")

    def element(i):
        ragged = tf.RaggedTensor.from_row_lengths(tf.range(i), [i, 0])
        sparse = tf.sparse.from_dense([0, i])
        return {"text": tf.as_string(i), "parts": (tf.range(i), ragged, sparse)}

    tf.data.Dataset.range(count).map(element).save(str(tmp_path))
    done = quickstart(tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(f"Converted {count} elements")


@pytest.mark.parametrize("name", ["missing", ""])
def test_a_path_without_a_snapshot_is_a_one_line_error(tmp_path, name):
    assert_one_line_error(quickstart(tmp_path / name), naming=tmp_path / name)
