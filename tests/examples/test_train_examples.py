"""Each training example is killed, resumes, and reaches the weights of an unbroken run."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from isolation import isolation

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.slow(unless="torch")
@pytest.mark.parametrize(
    ("name", "library"), [("torch", "torch"), ("jax", "grain"), ("tf", "tensorflow")]
)
def test_a_killed_run_reaches_the_same_weights(name, library):
    if not find_spec(library):
        pytest.skip(f"needs {library}")
    command = [*isolation(), sys.executable, EXAMPLES / f"train_{name}.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "starts at step 40" in done.stdout and "the same weights" in done.stdout
