"""Disks that lose power or fail, to stand in for `os` in the storage modules."""

import errno
import os
import stat
import threading
from pathlib import Path

from colsnap.engine.storage import claims, location, staging, syscalls

OPERATIONS = ("open", "writev", "fsync", "link", "rename", "mkdir", "unlink", "rmdir", "listdir")


class Disk:
    """Passes calls on to the real disk, one at a time, each through `perform`."""

    def __init__(self):
        self._lock = threading.RLock()

    def install(self, patch):
        for module in (claims, location, staging, syscalls):
            patch.setattr(module, "os", self)

    def __getattr__(self, name):
        real = getattr(os, name)
        if name not in OPERATIONS:
            return real

        def call(*args):
            with self._lock:
                return self.perform(name, real, args)

        return call


class FailingDisk(Disk):
    """Fails one operation: before it takes effect, or after, as when a reply is lost."""

    def __init__(self, number, code, after):
        super().__init__()
        self.left, self.code, self.after = number, code, after
        self.failed = None

    def perform(self, name, real, args):
        self.left -= 1
        if self.left != -1:
            return real(*args)
        self.failed = name
        if self.after and name != "open":
            real(*args)
        raise OSError(self.code, os.strerror(self.code))


class InterruptedDisk(FailingDisk):
    """Ctrl-C just before one operation, or just after it."""

    def __init__(self, number, after):
        super().__init__(number, errno.EINTR, after)

    def perform(self, name, real, args):
        try:
            return super().perform(name, real, args)
        except InterruptedError:
            raise KeyboardInterrupt from None


class ForgetfulDisk(Disk):
    """Knows what has been synced under `root`, and records that after each operation."""

    def __init__(self, root):
        super().__init__()
        self.root, self.moments, self._pins = root, [], {}
        self._synced = self._scan()
        self._top = root.stat().st_ino

    def _scan(self):
        """Each inode's content: bytes, or a folder's names."""
        found = {}
        for path in [self.root, *self.root.rglob("*")]:
            inode = path.stat().st_ino
            if inode not in self._pins:  # so that no later file gets this number
                self._pins[inode] = os.open(path, os.O_RDONLY)
            if path.is_dir():
                found[inode] = {child.name: child.stat().st_ino for child in path.iterdir()}
            else:
                found[inode] = path.read_bytes()
        return found

    def perform(self, name, real, args):
        result = real(*args)
        now = self._scan()
        if name == "fsync" and (inode := os.fstat(args[0]).st_ino) in now:
            self._synced[inode] = now[inode]
        moment = (dict(self._synced), now)
        if moment not in self.moments[-1:]:
            self.moments.append(moment)
        return result

    def restore(self, moment, target, survives, inode=None):
        """Write out what a power cut leaves, where `survives()` picks each unsynced change."""
        synced, now = moment
        inode = inode or self._top
        if stat.S_ISDIR(os.fstat(self._pins[inode]).st_mode):
            target.mkdir()
            old, new = synced.get(inode, {}), now.get(inode, {})
            for name in sorted(old.keys() | new.keys()):
                if child := (new if survives() else old).get(name):
                    self.restore(moment, target / name, survives, child)
        else:
            old, new = synced.get(inode, b""), now.get(inode, b"")
            Path(target).write_bytes(old or (new if survives() else new[: len(new) // 2]))

    def release(self):
        for descriptor in self._pins.values():
            os.close(descriptor)


FAULTS = [(errno.ENOSPC, False), (errno.EIO, False), (errno.EIO, True)]
