"""A file or folder on the disk, and through a subclass in a bucket."""

from __future__ import annotations

import errno
import fcntl
import io
import os
import stat
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import IO, Any, ClassVar, Literal, NamedTuple, Self, TypeAlias

from colsnap.codecs.tensors import Array
from colsnap.engine.storage import allowance, claims, mapping, syscalls
from colsnap.errors import (
    CommitUnknownError,
    CorruptError,
    Error,
    ExistsError,
    NotFoundError,
    StorageError,
)

PathLike: TypeAlias = "str | os.PathLike[str] | Location"
StorageOptions: TypeAlias = Mapping[str, Any] | None
Span: TypeAlias = tuple[int, int]  # an offset and a size
Ranges: TypeAlias = Sequence[tuple[int, memoryview]]

# What marks a file as colsnap's own, and so as one that it may delete.
UNIQUE_NAME = "[0-9a-f]{20}"
DRAFT_NAME = rf"\.{UNIQUE_NAME}\.tmp(?:{claims.BID_SUFFIX})?"


class Entry(NamedTuple):
    """One thing in a folder. Links, pipes and devices are of the kind `"other"`."""

    kind: Literal["file", "folder", "other"]
    size: int
    modified: float


def lacks_room(error: BaseException) -> bool:
    """Whether a write failed because the disk or the user's quota is full."""
    return isinstance(error, StorageError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def unsigned(path: str) -> str:
    """A user's path as it may be shown or stored: without the query of a web address."""
    return path.partition("?")[0] if path.startswith(("http://", "https://")) else path


def unique_name() -> str:
    """A name that no other writer will pick."""
    return os.urandom(10).hex()


@dataclass(frozen=True, order=True)
class Location:
    """A file or folder, which need not exist. Safe to share between threads and to pickle."""

    path: str

    is_remote: ClassVar[bool] = False

    def at(self, path: str) -> Self:
        """Another path in the same kind of storage, reached in the same way."""
        return replace(self, path=path) if self.is_remote else type(self)(path)

    def __truediv__(self, name: str) -> Location:
        return self.at(f"{self.path.rstrip('/')}/{name}") if name else self

    @property
    def can_list(self) -> bool:
        """Whether `names` works here."""
        return True

    def __str__(self) -> str:
        return repr(self.path)  # quoted, so that control characters in a name stay text

    @property
    def name(self) -> str:
        """The last part of the path."""
        return os.path.basename(self.path)

    @property
    def parent(self) -> Location:
        """The folder that holds this."""
        return self.at(os.path.dirname(self.path))

    def _failure(self, action: str, error: OSError) -> Error:
        message = f"cannot {action} {self}: {error.strerror or error}"
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return NotFoundError(message)
        failure = (ExistsError if isinstance(error, FileExistsError) else StorageError)(message)
        failure.errno = error.errno
        return failure

    @contextmanager
    def doing(self, action: str) -> Iterator[None]:
        """Turns the system's errors into colsnap's, which name this path and the action."""
        try:
            yield
        except Error:
            raise
        except OSError as error:
            raise self._failure(action, error) from error

    @contextmanager
    def _descriptor(self, action: str, flags: int = os.O_RDONLY) -> Iterator[int]:
        with self.doing(action):
            descriptor = os.open(self.path, flags, 0o666)
            try:
                yield descriptor
            finally:
                os.close(descriptor)

    def _status(self) -> os.stat_result:
        with self.doing("find"):
            return os.stat(self.path)

    def exists(self) -> bool:
        """Whether anything is here."""
        with suppress(NotFoundError):
            return bool(self._status())
        return False

    def is_folder(self) -> bool:
        """Whether a folder is here."""
        return self.exists() and stat.S_ISDIR(self._status().st_mode)

    def size(self) -> int:
        """The file's length in bytes."""
        return self._status().st_size

    def modified(self) -> float:
        """When the file was last written, in seconds since 1970."""
        return self._status().st_mtime

    def names(self) -> list[str]:
        """The names in this folder, sorted."""
        with self.doing("list"):
            return sorted(os.listdir(self.path))

    def entry(self) -> Entry | None:
        """What is here, if anything, without following a link."""
        with suppress(NotFoundError), self.doing("find"):
            found = os.lstat(self.path)
            if stat.S_ISDIR(found.st_mode):
                return Entry("folder", 0, found.st_mtime)
            is_file = stat.S_ISREG(found.st_mode)
            return Entry("file" if is_file else "other", found.st_size, found.st_mtime)
        return None

    def contents(self) -> dict[str, Entry]:
        """Everything here and below, by its path from here, which is `""` for this itself."""
        found, paths = {}, [""]
        while paths:
            if entry := (self / (path := paths.pop())).entry():
                found[path] = entry
                if entry.kind == "folder":
                    paths += (os.path.join(path, name) for name in (self / path).names())
        return found

    def files_below(self, enters: Callable[[str], bool]) -> list[str]:
        """Each file's path from here, through links, in the folders whose names `enters`."""
        found, folders = list[str](), [("", {self.identity()})]
        while folders:
            path, above = folders.pop()
            with (self / path).doing("list"), os.scandir((self / path).path) as entries:
                for entry in entries:
                    if not entry.is_dir():
                        if entry.is_file() or entry.is_symlink():  # a broken link is a lost file
                            found.append(path + entry.name)
                    elif (
                        enters(entry.name) and (own := self.at(entry.path).identity()) not in above
                    ):
                        folders.append((f"{path}{entry.name}/", {*above, own}))
        return found

    def identity(self) -> Hashable:
        """A value that is equal for all the paths of one file, through links of either kind."""
        with suppress(NotFoundError):
            found = self._status()
            return found.st_dev, found.st_ino or self.path  # some mounts number no files
        return self.path

    def glob(self) -> list[Location]:
        """What this path matches as a shell pattern, sorted."""
        import glob

        return [Location(path) for path in sorted(glob.glob(self.path, recursive=True))]

    def read(self, start: int = 0, size: int | None = None) -> bytes:
        """The file from `start`: all the rest, or at most `size` bytes. Keeps no descriptor."""
        with self.doing("read"), self.stream() as file:
            file.seek(start)
            return file.read(-1 if size is None else size)

    def stream(self) -> IO[bytes]:
        """The file opened for reading. The caller closes it."""
        with self.doing("read"):
            return io.open(self.path, "rb")  # noqa: UP020

    def read_into(self, ranges: Ranges) -> None:
        """Fill each buffer from its offset in the file."""
        with self._descriptor("read") as descriptor:
            for offset, buffer in ranges:
                if (done := syscalls.read_into(descriptor, offset, buffer)) < len(buffer):
                    raise CorruptError(f"{self} is cut short: it has no byte {offset + done}")

    @staticmethod
    def read_many(requests: Sequence[tuple[Location, Ranges]], *, cold: bool = False) -> None:
        """`read_into` for several files. With `cold`, the disk hears of every range first."""
        for location, ranges in requests if cold else ():
            location.announce((offset, len(buffer)) for offset, buffer in ranges)
        for location, ranges in requests:
            location.read_into(ranges)

    def announce(self, spans: Iterable[Span]) -> None:
        """Have the page cache start on some short spans, where the system takes such advice."""
        with self._descriptor("read") as descriptor:
            for offset, size in spans if hasattr(os, "posix_fadvise") else ():
                os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)

    def warm(self, offset: int, size: int) -> None:
        """Bring a stretch of the file into Linux's page cache, without a copy."""
        with self._descriptor("read") as source, open(os.devnull, "wb", buffering=0) as sink:
            os.sendfile(sink.fileno(), source, offset, size)

    def cache_room(self) -> int:
        """How many bytes of the files under here can be kept at hand, once they have been read."""
        return allowance.cache_room()

    def is_failing(self) -> bool:
        """Whether the latest download failed, so that reading ahead would only delay the error."""
        return False

    def can_map(self, size: int) -> bool:
        """Whether it is wise to keep this many bytes of the files under here mapped."""
        return True

    def immutable(self, size: int, tag: str) -> Location:
        """This file, known never to change, so that a remote one may be cached under `tag`."""
        return self

    @staticmethod
    def fill_cache(requests: Sequence[tuple[Any, Sequence[Span]]], *, wait: bool = True) -> None:
        """Bring spans of remote files into the cache, all at once."""

    def forget(self) -> bool:
        """Drop any cached copy. Returns whether a new read may give something else."""
        return False

    def map(self, needed: Sequence[Span] = ()) -> Array | None:
        """The file as read-only bytes, of which the caller will use only the `needed` spans.

        None if it cannot be mapped, or if the process should map no more files.
        """
        with self._descriptor("read") as descriptor:
            return mapping.map_file(descriptor, os.fstat(descriptor).st_size)

    def make_folder(self) -> list[Location]:
        """Durably make this folder and any above it. Returns those made, outermost first."""
        if self.is_folder():
            return []
        made = self.parent.make_folder()
        with self.doing("create the folder"):
            try:
                os.mkdir(self.path)
                made.append(self)
            except FileExistsError:
                if not self.is_folder():
                    raise
        self.parent.sync()
        return made

    def sync(self) -> None:
        """Make this file's bytes, or this folder's names, survive a power cut."""
        with self._descriptor("sync") as descriptor:
            syscalls.sync(descriptor)

    def write(self, pieces: Iterable[Any]) -> None:
        """Create and sync this file from buffers. Its name lasts once its folder is synced."""
        with self._descriptor("write", os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
            syscalls.write(descriptor, pieces)
            syscalls.sync(descriptor)

    def publish(self, data: bytes) -> None:
        """Make this file appear whole and durable, unless the name is taken.

        Raises:
            ExistsError: the name is taken.
            StorageError: nothing was published.
            CommitUnknownError: the file may be there.
        """
        draft = self.draft()
        try:
            draft.write([data])
            self._claim(draft, data)
            try:
                self.parent.sync()  # never retried: a second fsync can report a false success
            except Error as error:
                message = f"{self} is there, but may not survive a power cut: {error}"
                raise CommitUnknownError(message) from error
        finally:
            with suppress(Error):
                draft.delete()

    def _claim(self, draft: Location, data: bytes) -> None:
        try:
            with self.doing("create"):
                claims.claim(draft.path, self.path)
        except CommitUnknownError as doubt:
            self._check_published(data, doubt)

    def _check_published(self, data: bytes, doubt: Error) -> None:
        """After a `publish` that got no clear answer, read the name back to learn who has it."""
        try:
            found = self.read()
        except Error:
            raise CommitUnknownError(f"the commit may or may not have landed: {doubt}") from None
        if found != data:
            raise ExistsError(f"{self} exists") from None

    def replace(self, data: bytes) -> None:
        """Swap this file for another in one step, which lasts once its folder is synced."""
        draft = self.draft()
        try:
            draft.write([data])
            with self.doing("replace"):
                os.rename(draft.path, self.path)
        finally:
            with suppress(Error):
                draft.delete()

    def shrink(self, data: bytes) -> None:
        """`replace` for a full disk: with fewer bytes, in place, so a crash may leave a mixture."""
        with self._descriptor("replace", os.O_WRONLY | os.O_NOFOLLOW) as descriptor:
            if os.fstat(descriptor).st_nlink > 1:  # the other name may be a backup's
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            syscalls.write(descriptor, [data])
            os.ftruncate(descriptor, len(data))
            syscalls.sync(descriptor)

    def hold(self) -> IO[bytes] | None:
        """Create this file if need be, and lock it until the result is closed or the process dies.

        None if another holder has it. Where the volume has no locks, nobody is kept out.
        """
        with self.doing("lock"):
            file = io.open(self.path, "ab", buffering=0)  # noqa: SIM115, UP020
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            file.close()
            return None
        except OSError:
            pass
        return file

    def is_held(self) -> bool:
        """Whether a living process has this file from `hold`."""
        with suppress(Error), self._descriptor("lock") as descriptor:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def draft(self) -> Location:
        """A hidden, unused name beside this one."""
        return self.parent / f".{unique_name()}.tmp"

    def delete(self) -> None:
        """Remove this file or empty folder, if it is there. A link to a folder stays."""
        with suppress(NotFoundError), self.doing("delete"):
            (os.rmdir if os.path.isdir(self.path) else os.unlink)(self.path)
