"""Tells slow storage what a stream is about to read."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TypeAlias

import numpy as np

from colsnap.engine.read.source import Source
from colsnap.index.cursor import Run, Schedule
from colsnap.index.picks import Picks, as_array
from colsnap.index.shuffle import Order

Plan: TypeAlias = Iterator[tuple[Run, Picks]]

_SAMPLE = 128  # elements, of which each of the blocks being mixed is all but sure to have one
_RANKS_PER_MACHINE = 8
_WORTH_A_REQUEST = 1 << 20  # bytes that it saves from being fetched


def announce(plan: Plan, source: Source, order: Order, schedule: Schedule) -> Plan:
    """The same plan. While the source is cold, it hears of reads before they are made."""
    if type(order) is Order:  # storage reads ahead of a scan by itself
        return plan
    # Among many ranks, a machine needs so little of a block that single elements are cheaper.
    elsewhere = schedule.world_size - _RANKS_PER_MACHINE
    if order.reach and elsewhere <= source.step(_WORTH_A_REQUEST):
        return _blocks_ahead(plan, source, order, schedule)
    return _one_read_ahead(plan, source)


def _one_read_ahead(plan: Plan, source: Source) -> Plan:
    yield from islice(plan, 1)  # this goes out at once, and tells whether the source is cold
    for current in plan:
        while source.is_cold() and (following := next(plan, None)):
            source.announce(as_array(following[1]))
            yield current
            current = following
        yield current


def _blocks_ahead(plan: Plan, source: Source, order: Order, schedule: Schedule) -> Plan:
    remote = any(origin.root.is_remote for origin in source.origins())
    # A block is forgotten once it is out of use, since a cache may drop it before the next epoch.
    recent, earlier, renewal = set[range](), set[range](), 0
    for number, (run, picks) in enumerate(plan):
        # From a bucket even the first read needs whole blocks, or it would be a request a row.
        if source.is_cold() if number else remote:
            blocks = order.blocks(as_array(picks))
            if number and run.position >= renewal:
                recent, earlier, renewal = set(), recent, run.position + order.reach // 2
                blocks += _coming(order, run, schedule)
            for block in blocks:
                if block not in recent and block not in earlier:
                    source.announce(as_array(block))
                recent.add(block)
        yield run, picks


def _coming(order: Order, run: Run, schedule: Schedule) -> list[range]:
    """This rank's share of the blocks that will be needed soon. A machine's ranks pool theirs."""
    later = run.offset + order.reach + np.arange(min(_SAMPLE, order.reach))
    if later[-1] >= order.count:
        return []
    ranks = min(schedule.world_size, _RANKS_PER_MACHINE)
    blocks = order.blocks(order.indices(run.epoch, later))
    return [block for block in blocks if hash(block) % ranks == schedule.rank % ranks]
