"""Lightning, Accelerate, transformers and torchdata, for real: which ids each step trains on."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from itertools import islice

import pytest
import trainer_cases
from isolation import isolation
from trainer_cases import (
    CASES,
    COUNT,
    ENDLESS,
    EPOCHS,
    MIX_STEPS,
    data_of,
    ids_of,
    options_of,
    record,
)


@pytest.fixture(scope="module")
def folder(request, tmp_path_factory):
    for package in ("accelerate", "lightning", "torchdata", "transformers"):
        if not find_spec(package):
            pytest.skip(f"needs {package}")
    folder = tmp_path_factory.mktemp("trainers")
    chosen = [item.callspec.id for item in request.session.items if item.path == request.path]
    (folder / "chosen.json").write_text(json.dumps(chosen))
    command = [*isolation(), sys.executable, trainer_cases.__file__, folder]
    done = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert not done.returncode, done.stderr
    return folder


@pytest.mark.slow(unless="recipe-view-other_ranks-")
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_steps_are_those_of_one_unbroken_stream_or_the_run_is_refused(folder, case):
    steps, validations, refusals = [], [], []
    for leg, (ranks, _) in enumerate(case.legs):
        records = [json.loads(record(folder, case, leg, r).read_text()) for r in range(ranks)]
        trained, scored, refused = zip(*records, strict=True)
        steps += [[i for ids in step for i in ids] for step in zip(*trained, strict=True)]
        validations += [sorted(i for ids in one for i in ids) for one in zip(*scored, strict=True)]
        refusals += filter(None, refused)
        if case.refusal and refusals:
            assert re.search(case.refusal, refusals[0]) and len(refusals) == ranks
            assert not trained[0] or "saves" in case.way  # a state is refused when it is saved
            return
    assert not refusals and not case.refusal

    batches = data_of(folder, case.kind).iterate(shuffle=True, epochs=None, **options_of(case.kind))
    stream = (id for batch in batches for id in ids_of(batch["id"]))
    assert [sorted(step) for step in steps] == [sorted(islice(stream, len(step))) for step in steps]
    if case.kind in ENDLESS:
        assert len(steps) == MIX_STEPS or sum(map(len, steps)) >= EPOCHS * COUNT
    else:
        assert sum(map(len, steps)) == EPOCHS * COUNT
    validates = case.way.startswith("lightning") and not re.search("alone|cycles|beside", case.way)
    if validates and case.kind not in ENDLESS and "other_ranks" not in case.run:
        limited = "validat" in case.way
        assert len(validations) >= EPOCHS - 1
        assert all(ids == (validations[0] if limited else [*range(COUNT)]) for ids in validations)
