"""Makes small datasets read as if they outgrew memory."""

from colsnap.engine.read.residence import Residence, Way
from colsnap.engine.read.table import Table
from colsnap.engine.storage import aio


class _NoRoom(Residence):
    def way(self, part, shards, offsets):
        return Way.FETCHED if self._refused_until else Way.DIRECT


def read_directly(monkeypatch, outside=lambda name, is_values: is_values):
    """Gathers read the chosen parts past the page cache. Returns a list of each call's requests."""
    submitted, submit = [], aio.Queue.submit

    def residence_for(table, *reads):
        if table._residence is None:
            table._residence = _NoRoom(table.shards, table.columns)
            parts = [(name, kind) for name in table.columns for kind in (True, False)]
            table._residence.tight = {part: 1 for part in parts if outside(*part)}
        return table._residence

    def counted(queue, requests):
        submitted.append(len(requests))
        return submit(queue, requests)

    monkeypatch.setattr(Table, "crowded", True)
    monkeypatch.setattr(Table, "_residence_for", residence_for)
    monkeypatch.setattr(aio.Queue, "submit", counted)
    return submitted
