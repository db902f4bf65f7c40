"""A network namespace that has only loopback, for programs that listen or probe as they start."""

import shutil
import subprocess
from functools import cache

import pytest

# The process namespace ends every process that was started inside, even on a timeout.
ISOLATE = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
LOOPBACK_UP = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


@cache
def isolation():
    """What to put before a command."""
    if shutil.which("unshare") and shutil.which("ip"):
        for user in [], ["--map-root-user"]:
            command = ["unshare", *user, *ISOLATE, *LOOPBACK_UP]
            if not subprocess.run([*command, "true"], capture_output=True).returncode:
                return command
    pytest.skip("cannot make a network namespace, and this is not run outside one")
