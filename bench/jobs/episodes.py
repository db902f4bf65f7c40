"""Shuffled clips of episodes, with five times as much data as a cgroup allows memory.

The raw files are an .npz for each episode. Preparing runs under the same limit.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

import colsnap
from bench.beyond import TIMES_MEMORY
from bench.harness import QUICK_DIVISOR, Bench
from bench.jobs import models
from bench.jobs.race import CORES, Job, Stack, Watch, race, same_marks
from bench.report import Row

MEMORY = 512 << 20
FRAME, ACTIONS, STEPS = (96, 96, 3), 7, (100, 400)  # the last is an episode's least and most
LENGTH, STRIDE, BATCH = 8, 4, 32
STEP = np.dtype([("frames", np.uint8, FRAME), ("actions", np.float32, ACTIONS)])


def run(bench: Bench) -> Iterator[Row | str]:
    yield from race(bench, make(bench), STACKS)
    yield from models.step(bench, "episodes", models.policy, BATCH, LENGTH, FRAME[0], ACTIONS)


def make(bench: Bench) -> Job:
    (raw := bench.scratch()).mkdir()
    random, done, marks = np.random.default_rng(0), 0, []
    noise = random.integers(0, 256, (STEPS[1], *FRAME), np.uint8)
    while done * STEP.itemsize < TIMES_MEMORY * MEMORY // (QUICK_DIVISOR if bench.quick else 1):
        steps = random.integers(*STEPS)
        episode = {
            "frames": noise[:steps] + random.integers(0, 256, FRAME, np.uint8),
            "actions": random.random((steps, ACTIONS), np.float32),
        }
        np.savez(raw / f"{done:08}", **episode)
        clips = _starts([steps])[:, 1:2] + np.arange(LENGTH)
        marks.append(_marks({name: array[:, -1:][clips] for name, array in episode.items()}))
        done += steps
    expected = np.concatenate(marks)
    check = partial(same_marks, expected, 0)
    return Job("episodes", raw, len(expected) // BATCH, _marks, check, memory=MEMORY)


def _marks(batch: Any) -> np.ndarray:
    """From the end of each frame and each action."""
    frames, actions = np.asarray(batch["frames"]), np.asarray(batch["actions"])
    return (frames[:, :, -1, -1, -1].astype(np.int64) * actions[:, :, -1].view(np.int32)).sum(1)


def _starts(lengths: Any) -> np.ndarray:
    """For each clip: its episode, its first step there, and that step's number among all."""
    firsts = np.cumsum([0, *lengths]).tolist()
    return np.array(
        [
            (episode, step, firsts[episode] + step)
            for episode, steps in enumerate(lengths)
            for step in range(0, steps - LENGTH + 1, STRIDE)
        ]
    )


class Colsnap(Stack):
    name = "colsnap"
    modules = ("examples.imitate_episodes",)

    def prepare(self) -> None:
        from examples.imitate_episodes import prepare

        prepare(self.raw, self.folder / "episodes")

    def train(self, watch: Watch) -> None:
        from colsnap.torch import Loader

        clips = colsnap.open("episodes").windows(["frames", "actions"], LENGTH, STRIDE, cross=False)
        self.loop(Loader(clips, BATCH, shuffle=True), watch)


class Peer(Stack):
    """A store with a table of clips beside it, as a dataset for a `StatefulDataLoader`."""

    modules = ("torchdata.stateful_dataloader",)
    workers = CORES

    def write(self, episodes: Iterator[dict[str, np.ndarray]]) -> None:
        raise NotImplementedError

    def prepare(self) -> None:
        lengths = []

        def episodes() -> Iterator[dict[str, np.ndarray]]:
            for file in sorted(self.raw.iterdir()):
                with np.load(file) as arrays:
                    episode = dict(arrays)
                lengths.append(len(episode["actions"]))
                yield episode

        self.write(episodes())
        np.save("clips", _starts(lengths))

    @cached_property
    def clips(self) -> list[list[int]]:
        return np.load("clips.npy").tolist()

    def __len__(self) -> int:
        return len(self.clips)

    def train(self, watch: Watch) -> None:
        from torchdata.stateful_dataloader import StatefulDataLoader

        batched = {"collate_fn": _tensors} if hasattr(self, "__getitems__") else {}
        self.loop(StatefulDataLoader(self, BATCH, True, num_workers=self.workers, **batched), watch)


def _tensors(batch: dict[str, np.ndarray]) -> Any:
    import torch

    return {name: torch.from_numpy(array) for name, array in batch.items()}


class Hdf5(Peer):
    """A group for each episode, in one file that each worker opens."""

    name = "HDF5"
    modules = "h5py", *Peer.modules

    def write(self, episodes: Iterator[dict[str, np.ndarray]]) -> None:
        import h5py

        with h5py.File("data.h5", "w") as file:
            for number, episode in enumerate(episodes):
                file.create_group(str(number)).update(episode)

    @cached_property
    def episodes(self) -> dict[int, Any]:
        import h5py

        return {int(number): dict(group) for number, group in h5py.File("data.h5").items()}

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        episode, step, _ = self.clips[index]
        return {name: one[step : step + LENGTH] for name, one in self.episodes[episode].items()}


class Lance(Peer):
    """A row for each step, and one `take` for a batch. Lance has threads, and cannot be forked."""

    name, workers = "Lance", 0
    modules = "lance", *Peer.modules

    def write(self, episodes: Iterator[dict[str, np.ndarray]]) -> None:
        import lance
        import pyarrow as pa

        def column(array: np.ndarray) -> Any:
            return pa.FixedSizeListArray.from_arrays(array.ravel(), array[0].size)

        def batch(episode: dict[str, np.ndarray]) -> Any:
            return pa.record_batch({name: column(array) for name, array in episode.items()})

        schema = batch({name: np.zeros(1, STEP)[name] for name in STEP.names}).schema
        lance.write_dataset(map(batch, episodes), "data.lance", schema)

    @cached_property
    def table(self) -> Any:
        import lance

        return lance.dataset("data.lance")

    def __getitems__(self, indices: list[int]) -> dict[str, np.ndarray]:
        rows = np.array([self.clips[index][2] for index in indices])[:, None] + np.arange(LENGTH)
        taken = self.table.take(rows.ravel())
        flat = {name: taken[name].combine_chunks().flatten().to_numpy() for name in STEP.names}
        return {name: flat[name].reshape(-1, LENGTH, *STEP[name].shape) for name in flat}


class Grain(Peer):
    """ArrayRecord with a record for each step, read by Grain's threads."""

    name = "ArrayRecord + Grain"
    modules = "array_record.python.array_record_module", "grain", "torch"

    def write(self, episodes: Iterator[dict[str, np.ndarray]]) -> None:
        from array_record.python.array_record_module import ArrayRecordWriter

        writer = ArrayRecordWriter("data.array_record", "group_size:1,uncompressed")
        for episode in episodes:
            for frame, action in zip(episode["frames"], episode["actions"], strict=True):
                writer.write(frame.tobytes() + action.tobytes())
        writer.close()

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        first = self.clips[index][2]
        steps = np.frombuffer(b"".join(self.reader.read(list(range(first, first + LENGTH)))), STEP)
        return {name: steps[name] for name in STEP.names}

    def train(self, watch: Watch) -> None:
        import grain
        from array_record.python.array_record_module import ArrayRecordReader

        options = "readahead_buffer_size:0,max_parallelism:0"
        self.reader = ArrayRecordReader("data.array_record", options)
        clips = grain.MapDataset.source(self).shuffle(seed=0)
        ahead = grain.ReadOptions(prefetch_buffer_size=4 * BATCH)
        self.loop(_GrainLoader(iter(clips.to_iter_dataset(ahead).batch(BATCH))), watch)


class _GrainLoader:
    def __init__(self, steps: Any) -> None:
        self._steps, self.state_dict, self.load_state_dict = steps, steps.get_state, steps.set_state

    def __iter__(self) -> Iterator[Any]:
        return self._steps


STACKS = Colsnap, Hdf5, Lance, Grain
