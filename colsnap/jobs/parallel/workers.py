"""Runs tasks on a pool of processes, on the user's executor, or on Ray. They do the scheduling."""

from __future__ import annotations

import importlib
import io
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import cloudpickle

from colsnap.errors import UsageError
from colsnap.jobs.fingerprint.values import LOCKS, outline
from colsnap.jobs.fingerprint.walk import Fingerprint

_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS")
_registry_lock = threading.Lock()


@dataclass(frozen=True)
class Workers:
    """Where tasks run, as the arguments `workers` and `executor` say."""

    count: int | None
    executor: Any

    def __post_init__(self) -> None:
        if self.count is not None and (type(self.count) is not int or self.count < 0):
            raise UsageError(f"workers must be a number of processes, found {self.count!r}")
        if self.executor is None:
            return
        if self.executor != "ray" and not hasattr(self.executor, "submit"):
            raise UsageError(
                f"executor must be 'ray' or a concurrent.futures executor, found {self.executor!r}"
            )
        if self.count is not None:
            raise UsageError("give workers or executor, not both: an executor has its own workers")

    @contextmanager
    def run(
        self, task: Callable[[Any], Any], items: Sequence[Any], reached: Fingerprint
    ) -> Iterator[Iterator[tuple[int, Callable[[], Any]]]]:
        """Run `task` on each item. Gives, as each ends, its position and a call for its result."""
        if self.count == 0 or not items:
            yield ((at, partial(task, item)) for at, item in enumerate(items))
            return
        if not isinstance(self.executor, ThreadPoolExecutor):
            task, items = _pack(task, items, reached)
        futures: dict[Future[Any], int] = {}
        with self._submitter(task, len(items)) as submit:
            try:
                for at, item in enumerate(items):
                    futures[submit(item)] = at
                yield ((futures[future], future.result) for future in as_completed(futures))
            finally:
                for future in futures if self.executor not in (None, "ray") else ():
                    future.cancel()

    @contextmanager
    def _submitter(self, task: Any, tasks: int) -> Iterator[Callable[[Any], Future[Any]]]:
        if self.executor == "ray":
            with _on_ray(task) as submit:
                yield submit
        elif self.executor is not None:
            yield lambda item: self.executor.submit(task, item)
        else:
            with _pool(self.count, tasks, task) as pool:
                yield lambda item: pool.submit(_run_installed, item)


@contextmanager
def _pool(count: int | None, tasks: int, task: Any) -> Iterator[Executor]:
    """Fresh processes, which neither fork this one's threads nor run its main script again."""
    import loky

    cores = loky.cpu_count()
    count = min(count or cores, tasks)
    limits = {name: os.environ.get(name, str(max(1, cores // count))) for name in _THREAD_LIMITS}
    pool = loky.ProcessPoolExecutor(
        count, initializer=_install, initargs=(task, os.getpid()), env=limits
    )
    try:
        yield pool
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    pool.shutdown()


@contextmanager
def _on_ray(task: Any) -> Iterator[Callable[[Any], Future[Any]]]:
    """Ray's own tasks, which it runs again elsewhere if their worker or node dies."""
    if not find_spec("ray"):
        raise UsageError("executor='ray' needs Ray: pip install 'colsnap[ray]'")
    import ray

    remote, shared, started = ray.remote(_call), ray.put(task), []

    def submit(item: Any) -> Any:
        started.append(remote.remote(shared, item))
        return started[-1].future()

    try:
        yield submit
    except BaseException:
        for reference in started:
            ray.cancel(reference)
        raise


def _call(task: Callable[[Any], Any], item: Any) -> Any:
    return task(item)


_installed: list[Callable[[Any], Any]] = []


def _install(task: Callable[[Any], Any], driver: int) -> None:
    def end_with_driver() -> None:
        while os.getppid() == driver:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=end_with_driver, daemon=True).start()
    _installed.append(task)


def _run_installed(item: Any) -> Any:
    return _installed[0](item)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, LOCKS):
            return _new_lock, (type(value) is LOCKS[1],)
        return super().reducer_override(value)


def _new_lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def _dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


@contextmanager
def _by_value(modules: dict[str, Any]) -> Iterator[None]:
    with _registry_lock:
        names = modules.keys() - cloudpickle.list_registry_pickle_by_value()
        mine = [modules[name] for name in names if sys.modules.get(name) is modules[name]]
        for module in mine:
            cloudpickle.register_pickle_by_value(module)
        try:
            yield
        finally:
            for module in mine:
                cloudpickle.unregister_pickle_by_value(module)


def _pack(task: Any, items: Sequence[Any], reached: Fingerprint) -> tuple[_Parcel, list[bytes]]:
    """The task and its items in a form that any executor can send.

    The user's modules go along as they are in memory: a worker that imported them would miss
    whatever was set since. What it has to import all the same, it compares with what is here.
    """
    written_in_python = {
        name: module
        for name, module in reached.modules.items()
        if str(getattr(module, "__file__", "")).endswith(".py")
    }
    with suppress(Exception), _by_value(written_in_python):
        imported = {name for name in reached.modules if name.partition(".")[0] in reached.late}
        return _Parcel(_dumps((task, _outlines(reached, imported)))), list(map(_dumps, items))
    try:
        expected = _outlines(reached, set(reached.modules))
        return _Parcel(_dumps((task, expected))), list(map(_dumps, items))
    except Exception as error:
        raise UsageError(
            f"the function or a split cannot be sent to another process: {error}; "
            "make that object inside the function, or pass workers=0"
        ) from error


def _outline(value: Any) -> str:
    with suppress(Exception):
        return outline(value)
    return ""


def _outlines(reached: Fingerprint, modules: set[str]) -> dict[tuple[str, str], str]:
    return {name: _outline(value) for name, value in reached.globals.items() if name[0] in modules}


class _Parcel:
    """A pickled task, which each worker opens once."""

    def __init__(self, data: bytes) -> None:
        self._data, self._id = data, os.urandom(16)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Parcel) and self._id == other._id

    def __hash__(self) -> int:
        return hash(self._id)

    def __call__(self, item: bytes) -> Any:
        return _open(self)(pickle.loads(item))


@lru_cache(1)
def _open(parcel: _Parcel) -> Any:
    task, expected = pickle.loads(parcel._data)
    for (module, name), token in expected.items():
        if _outline(getattr(importlib.import_module(module), name, "<missing>")) != token:
            raise UsageError(
                f"a worker that imports {module} finds another {name} than the caller has, so it "
                "was changed or edited after its import; pass the value to the function instead"
            )
    return task
