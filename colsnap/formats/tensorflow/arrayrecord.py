"""ArrayRecord files, as one column of bytes. Google's library reads them."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch, Spec
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, UsageError
from colsnap.formats.base import media
from colsnap.formats.base.foreign import Foreign, Request, each_file, opaque_spec
from colsnap.formats.base.streams import BATCH_BYTES


def read(request: Request) -> Foreign:
    """ArrayRecord files end to end."""
    files, spec = request.files, opaque_spec(request.spec)
    _library()
    count = None if any(file.is_remote for file in files) else sum(map(_count, files))
    batches, parts = partial(_batches, files, spec), each_file(_batches, files, spec)
    return Foreign("ArrayRecord", batches, spec, count=count, parts=parts)


def _library() -> Any:
    try:
        return import_module("array_record.python.array_record_module")
    except ImportError:
        raise UsageError(
            "reading ArrayRecord needs its library: pip install 'colsnap[arrayrecord]'"
        ) from None


@contextmanager
def _opened(file: Location) -> Iterator[Any]:
    with ExitStack() as stack, file.doing("read"):
        path = file.path
        if file.is_remote:  # the library opens a file by its name
            copy = stack.enter_context(tempfile.NamedTemporaryFile())
            with file.stream() as stream:
                shutil.copyfileobj(stream, copy)
            copy.flush()
            path = copy.name
        try:
            reader = _library().ArrayRecordReader(path)
            try:
                if not reader.ok():
                    reader.close()  # raises the reason
                yield reader
            finally:
                with suppress(RuntimeError):
                    reader.close()
        except RuntimeError as error:
            raise CorruptError(f"{file} is damaged, cut short or no ArrayRecord: {error}") from None


def _count(file: Location) -> int:
    with _opened(file) as reader:
        return int(reader.num_records())


def records(file: Location) -> Iterator[list[bytes]]:
    """A file's records, a few megabytes at a time, as far as the sizes so far tell."""
    with _opened(file) as reader:
        done, step, count = 0, 1, reader.num_records()
        while done < count:
            yield (some := reader.read(done, min(done + step, count)))
            done += step
            step = min(8 * step, BATCH_BYTES * step // (sum(map(len, some)) + 64 * step) + 1)


def _batches(files: Sequence[Location], spec: Spec) -> Iterator[Batch]:
    for file in files:
        for some in records(file):
            yield nest.unflatten(spec, [media.chunk_of("bytes", some)])
