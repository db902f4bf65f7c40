"""What the training examples share: their data, their checkpoints, and the trial that they pass.

`trial` trains twice: once without a break, and once killed in the middle of an
epoch and started again. It then compares the weights bit for bit.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import colsnap

SAVE_EVERY = 10
KILL_AT = 47


class Run:
    """One process's checkpoint file. `saved` is what an earlier process left there, or None."""

    def __init__(self, file: Path, kill_at: int) -> None:
        self._file, self._kill_at = file, kill_at
        self.saved = pickle.loads(file.read_bytes()) if file.exists() else None
        self.step = self.saved["step"] if self.saved else 0

    def save(self, checkpoint: dict[str, Any]) -> None:
        draft = self._file.with_suffix(".draft")
        draft.write_bytes(pickle.dumps({**checkpoint, "step": self.step}))
        draft.replace(self._file)

    def stepped(self, checkpoint: Callable[[], dict[str, Any]]) -> None:
        """Count a step, save now and then, and die without warning when it is time."""
        self.step += 1
        if self.step % SAVE_EVERY == 0:
            self.save(checkpoint())
        if self.step == self._kill_at:
            os.kill(os.getpid(), signal.SIGKILL)


def trial(train: Callable[[colsnap.Dataset, Run], bytes]) -> None:
    """`train` returns the bytes of its final weights."""
    if "TRIAL_FOLDER" in os.environ:
        folder = Path(os.environ["TRIAL_FOLDER"])
        run = Run(folder / "broken.checkpoint", int(os.environ["TRIAL_KILL_AT"]))
        print(f"A new process starts at step {run.step}.", flush=True)
        (folder / "weights").write_bytes(train(colsnap.open(folder / "data"), run))
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        colsnap.convert(Path(__file__).parent / "fashion-mnist", folder / "data")
        unbroken = train(colsnap.open(folder / "data"), Run(folder / "unbroken.checkpoint", 0))
        for kill_at in (KILL_AT, 0):
            orders = {"TRIAL_FOLDER": temporary, "TRIAL_KILL_AT": str(kill_at)}
            ended = subprocess.call([sys.executable, *sys.argv], env=os.environ | orders)
            if ended != (-signal.SIGKILL if kill_at else 0):
                sys.exit(f"The process ended with code {ended}.")
            print(f"It was killed at step {kill_at}." if kill_at else "It finished.", flush=True)
        if (folder / "weights").read_bytes() != unbroken:
            sys.exit("The weights differ.")
        print("It reached the same weights as an unbroken run.")
