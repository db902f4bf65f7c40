"""Takes each stack through a job: preparing, a first batch, an epoch, and a resume at 90%.

Each phase runs in new processes that have already imported their libraries; what a library imports
on demand, or in a worker, counts. The raw files start outside the page cache. No model is trained:
a step only notes which data its batch holds.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import shutil
import statistics
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection, wait
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar

import numpy as np

from bench import system, timing
from bench.harness import Bench
from bench.report import Row, faster
from bench.workloads import WrongValue

PHASES = "prepare", "first batch", "epoch", "resume at 90%"
ROUNDS, BUDGET = 3, 25  # a stack that has used this many seconds sits out the later rounds
CORES = os.cpu_count() or 1
_NO_CAP = 1 << 50
_ENVIRONMENT = {"HF_HUB_OFFLINE": "1", "LITDATA_DISABLE_VERSION_CHECK": "1"}


class Resumed(Exception):
    """Ends a resumed run at its first batch."""


@dataclass
class Watch:
    """Stands in for the training step. A call says whether to save a checkpoint after it."""

    marks_of: Callable[[Any], np.ndarray]
    save_at: int
    resume: bool
    machine: int
    marks: list[np.ndarray] = field(default_factory=list)
    first: float = 0.0

    def __call__(self, batch: Any) -> bool:
        self.marks.append(self.marks_of(batch))
        self.first = self.first or perf_counter()
        if self.resume:
            raise Resumed
        return len(self.marks) == self.save_at


@dataclass
class Stack:
    """One way to do a job. It works in `folder`, which is also its current folder."""

    raw: Path
    folder: Path
    name: ClassVar[str]
    modules: ClassVar[Sequence[str]] = ()

    def warm_up(self) -> None:
        """Is called before each phase, and not timed."""

    def prepare(self) -> None:
        """Makes what training reads."""

    def train(self, watch: Watch) -> None:
        """Shows `watch` an epoch, or with `watch.resume` what follows the checkpoint."""
        raise NotImplementedError

    def settle(self) -> int:
        """Is called after `prepare`, and gives the bytes that it has left, caches included."""
        return system.size(self.folder)

    def loop(self, loader: Any, watch: Watch, steps: int = sys.maxsize) -> None:
        """A plain training loop, over a loader that has a state."""
        import torch

        checkpoint = self.folder / f"checkpoint-{watch.machine}"
        if watch.resume:
            loader.load_state_dict(torch.load(checkpoint, weights_only=False))
        for _, batch in zip(range(steps), loader, strict=False):
            if watch(batch):
                torch.save(loader.state_dict(), checkpoint)


@dataclass
class Job:
    """The raw files of a job, and how to tell that a stack has delivered them.

    Attributes:
        steps: about how many an epoch has, on each machine.
        marks_of: gives a number for each piece of data in a batch.
        check: raises `WrongValue` unless these are the marks of an epoch.
    """

    name: str
    raw: Path
    steps: int
    marks_of: Callable[[Any], np.ndarray]
    check: Callable[[np.ndarray], None]
    machines: int = 1
    memory: int | None = None


def same_marks(expected: np.ndarray, slack: float, found: np.ndarray) -> None:
    """A check that each mark comes as often as expected, but for a share `slack` of them."""
    wanted, given = Counter(expected.tolist()), Counter(found.tolist())
    missing, extra = (wanted - given).total(), (given - wanted).total()
    if missing + extra > slack * len(expected):
        raise WrongValue(f"of {len(expected)} pieces, {missing} are missing and {extra} extra")


def race(bench: Bench, job: Job, kinds: Sequence[type[Stack]]) -> Iterator[Row | str]:
    """The rows of a job. Each figure is the median of the rounds."""
    found = yield from rounds(bench, job, kinds)
    for work in (*PHASES, "whole job", "disk", "peak memory"):
        if figures := {name: own[work] for name, own in found.items() if work in own}:
            unit = "B" if work in ("disk", "peak memory") else "s"
            yield Row(work, job.name, figures, [faster(2)] * (work == "whole job"), unit=unit)


def rounds(bench: Bench, job: Job, kinds: Sequence[type[Stack]], most: int = ROUNDS) -> Any:
    """Yields notes, and returns each stack's figures."""
    os.environ.update(_ENVIRONMENT)
    installed = []
    for kind in kinds:
        if missing := [one for one in kind.modules if not find_spec(one.partition(".")[0])]:
            yield f"{kind.name} is left out: {missing[0]} is not installed"
        else:
            installed.append(kind)
    modules = [name for kind in installed for name in (kind.__module__, *kind.modules)]
    multiprocessing.set_forkserver_preload([one for one in modules if one != "lance"])  # no forks
    system.sync(job.raw)
    samples: dict[str, list[dict[str, float]]] = {kind.name: [] for kind in installed}
    for _ in range(1 if bench.quick else most):
        for kind in installed:
            if sum(one[phase] for one in samples[kind.name] for phase in PHASES) < BUDGET:
                figures, exact = _once(job, kind(job.raw, bench.scratch()))
                if not exact and not samples[kind.name]:
                    yield f"{kind.name} resumes with another batch than it would have had"
                samples[kind.name].append(figures)
    found = {
        name: {work: statistics.median(one[work] for one in own) for work in own[0]}
        for name, own in samples.items()
    }
    return {name: own | {"whole job": sum(map(own.get, PHASES))} for name, own in found.items()}


def _once(job: Job, stack: Stack) -> tuple[dict[str, float], bool]:
    """The figures of one pass through the job, and whether the resume was exact."""
    stack.folder.mkdir()
    system.evict(job.raw)
    system.warm_memory(min(4 * system.size(job.raw), 3 << 30))
    with ExitStack() as held:
        held.callback(shutil.rmtree, stack.folder)
        try:
            processes = _Processes(
                stack, held.enter_context(system.memory_cap(job.memory or _NO_CAP))
            )
        except system.Unavailable:
            if job.memory:
                raise
            processes = _Processes(stack, None)
        (prepared,), size = processes.run([partial(_prepare, stack)]), stack.settle()
        save_at = job.steps * 9 // 10
        watches = [partial(Watch, job.marks_of, save_at, machine=n) for n in range(job.machines)]
        whole, resumed = (
            processes.run([partial(_train, stack, watch(resume=resume)) for watch in watches])
            for resume in (False, True)
        )
    try:
        job.check(np.concatenate([marks for *_, own in whole for marks in own]))
    except WrongValue as error:
        raise WrongValue(f"{stack.name}, {job.name}: {error}") from None
    exact = all(np.array_equal(a[2][save_at], b[2][0]) for a, b in zip(whole, resumed, strict=True))
    if not exact and stack.name == "colsnap":
        raise WrongValue(f"{job.name}: colsnap resumed with another batch")
    first, end = (max(one[place] for one in whole) for place in (0, 1))
    times = prepared, first, end - first, max(one[0] for one in resumed)
    figures = dict(zip(PHASES, times, strict=True)) | {"disk": size}
    return figures | ({"peak memory": processes.peak} if processes.cgroup else {}), exact


def _prepare(stack: Stack) -> float:
    """Every stack is charged for a sync, which colsnap has done by itself."""
    return timing.seconds(stack.prepare) + timing.seconds(system.sync, stack.folder)


def _train(stack: Stack, watch: Watch) -> tuple[float, float, list[np.ndarray]]:
    """The seconds until the first batch and until the end, and the marks of each batch."""
    start = perf_counter()
    with suppress(Resumed):
        stack.train(watch)
    return watch.first - start, perf_counter() - start, watch.marks


@dataclass
class _Processes:
    """Runs the phases of a stack, and keeps the peak of the memory that is not page cache."""

    stack: Stack
    cgroup: Path | None
    peak: int = 0

    def run(self, calls: Sequence[Callable[[], Any]]) -> list[Any]:
        """What each call gives, all started at once, each in a process of its own."""
        context = multiprocessing.get_context("forkserver")
        together, log = context.Barrier(len(calls)), self.stack.folder.with_suffix(".log")
        pipes, children, results = [], [], []
        for call in calls:
            pipe, end = context.Pipe(duplex=False)
            arguments = self, call, dict(os.environ), log, together, end
            children.append(context.Process(target=_child, args=arguments))
            children[-1].start()
            pipes.append(pipe)
            end.close()
        try:
            for pipe in pipes:
                while not wait([pipe], 0.02):
                    if self.cgroup:
                        self.peak = max(self.peak, system.held_memory(self.cgroup))
                results.append(pipe.recv())
        except EOFError:
            raise RuntimeError(f"{self.stack.name} failed:\n{log.read_text()[-4000:]}") from None
        finally:
            for child in children:
                child.kill()
                child.join()
            if self.cgroup:
                system.empty(self.cgroup)
        return results


def _child(
    processes: _Processes,
    call: Callable[[], Any],
    environment: dict[str, str],
    log: Path,
    together: Any,
    pipe: Connection,
) -> None:
    with open(log, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    try:
        os.environ.update(environment)
        multiprocessing.set_start_method("fork", force=True)  # spares the peers' workers imports
        for name in processes.stack.modules:
            import_module(name)
        os.chdir(processes.stack.folder)
        processes.stack.warm_up()
        gc.freeze()
        if processes.cgroup:
            system.join(processes.cgroup)
        together.wait()
        result = call()
        for worker in multiprocessing.active_children():
            worker.kill()
        pipe.send(result)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    os._exit(0)
