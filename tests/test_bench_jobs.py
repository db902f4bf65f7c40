"""The benchmarks of whole jobs notice a stack that is wrong. Nothing here asserts a time."""

from functools import partial

import numpy as np
import pytest

from bench.harness import Bench
from bench.jobs.race import PHASES, Job, Stack, race, same_marks
from bench.report import Row
from bench.workloads import WrongValue


class Right(Stack):
    name = "colsnap"

    def prepare(self):
        (self.folder / "data").write_bytes((self.raw / "numbers").read_bytes())

    def batches(self):
        return np.fromfile("data", np.uint8).reshape(-1, 2)

    def train(self, watch):
        for batch in self.batches()[watch.save_at * watch.resume :]:
            watch(batch)


class StartsOver(Right):
    name = "starts over"

    def train(self, watch):
        for batch in self.batches():
            watch(batch)


class Repeats(Right):
    name = "repeats"

    def batches(self):
        return super().batches().clip(1)


class Fails(Right):
    def prepare(self):
        raise OSError("no room")


@pytest.fixture
def rows_of(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.jobs.race._ENVIRONMENT", {})
    (raw := tmp_path / "raw").mkdir()
    (raw / "numbers").write_bytes(bytes(range(40)))
    job = Job("numbers", raw, 20, np.array, partial(same_marks, np.arange(40), 0))
    return lambda *stacks: list(race(Bench(tmp_path, quick=True), job, stacks))


def test_the_whole_job_is_its_phases_and_an_inexact_resume_is_noted(rows_of):
    note, *rows = rows_of(Right, StartsOver)
    assert note.startswith("starts over resumes with another batch")
    figures = {row.work: row.figures["colsnap"] for row in rows if isinstance(row, Row)}
    assert figures["whole job"] == sum(figures[phase] for phase in PHASES)
    assert figures["disk"] == 40


def test_a_stack_that_delivers_other_data_is_refused(rows_of):
    with pytest.raises(WrongValue, match=r"repeats.*1 are missing and 1 extra"):
        rows_of(Repeats)


def test_a_stack_that_fails_says_why(rows_of):
    with pytest.raises(RuntimeError, match="no room"):
        rows_of(Fails)
