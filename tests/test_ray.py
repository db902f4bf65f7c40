"""Ray, on a real cluster of two nodes.

Ray probes outside addresses as it starts, so the cases in `ray_cases.py` run in a network
namespace that has only loopback.
"""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from isolation import isolation


@pytest.mark.slow(unless="^manual")
@pytest.mark.parametrize("chosen", ["manual", "not manual"])
def test_ray_in_a_network_namespace(tmp_path, chosen):
    if not find_spec("ray"):
        pytest.skip("needs ray")
    cases = Path(__file__).with_name("ray_cases.py")
    run = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", cases]
    run += ["-k", chosen, f"--basetemp={tmp_path}/cases"]
    done = subprocess.run([*isolation(), *run], capture_output=True, text=True, timeout=600)
    assert not done.returncode and not re.search(r"\d+ skipped", done.stdout), (
        done.stdout + done.stderr
    )
