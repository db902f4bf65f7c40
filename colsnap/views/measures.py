"""Orders that rest on a number for each element: its length under a budget, or its weight."""

from __future__ import annotations

import math
from functools import partial
from numbers import Integral, Real
from typing import Any

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import Source
from colsnap.errors import UsageError
from colsnap.index.budget import Budgeted
from colsnap.index.draws import Draws
from colsnap.index.keys import whole
from colsnap.index.shuffle import Order, Shuffled


def budgeted(source: Source, order: Order, budget: Any, by: Any, multiple: int) -> Budgeted:
    """The order for `iterate(budget=, by=)`, in place of the one that `shuffle` asks for."""
    _refuse_other_orders("budget", order)
    if isinstance(budget, bool) or not isinstance(budget, Real) or not 0 < float(budget) < math.inf:
        raise UsageError(f"budget must be a number above 0, found {budget!r:.80}")
    budget = int(budget) if isinstance(budget, Integral) else float(budget)
    if by is None and len(source.columns) != 1:
        raise UsageError(f"budget= needs by=, one of the columns {list(source.columns)[:50]}")
    name = source.one_column(by)
    column = source.columns[name]
    if column.stored_as != "numbers" or None not in column.dims:
        multiple = 1  # nothing that is counted gets padded
    elif column.dims[0] is not None:
        raise UsageError(
            f"by= counts the first dimension, but in column {name!r} of {column} another one "
            "varies: store the lengths in a column of their own, and name that"
        )
    measure = partial(_lengths, source, name, multiple, budget)
    return Budgeted(order, budget, measure, pad_multiple=multiple)


def drawn(source: Source, order: Order, weights: Any, seed: int) -> Draws:
    """The order for `iterate(weights=)`, in place of the one that `shuffle` asks for."""
    _refuse_other_orders("weights", order)
    if isinstance(weights, str | int) and not isinstance(weights, bool):
        weights = source.one_column(weights)
    else:
        weights = _as_array(weights, source.count)
    return Draws(source.count, whole("seed", seed), partial(_weights, source, weights))


def _refuse_other_orders(option: str, order: Order) -> None:
    if type(order) not in (Order, Shuffled):
        raise UsageError(
            f"{option}= picks from all of one dataset, so it takes no mix, and no shuffle but "
            "True or False"
        )


def _lengths(source: Source, name: str, multiple: int, budget: float) -> Array:
    column = source.columns[name]
    if column.stored_as == "numbers" and not column.dims:
        lengths = counted = _checked(f"column {name!r}", _numbers(source, name))
    else:
        lengths = source.lengths(name, range(source.count))
        counted = np.maximum(lengths, 1)  # or a batch of empty rows would have no bound
        if multiple > 1:
            counted = -(-counted // multiple) * multiple
    if counted.max(initial=0).item() > budget:
        first = (over := np.flatnonzero(counted > np.float64(budget)))[0]
        padded = f", or {counted[first]} when padded" * int(counted[first] != lengths[first])
        raise UsageError(
            f"element {first} has a length of {lengths[first]} in column {name!r}{padded}, which "
            f"is over the budget of {budget}. {len(over)} in all are, and the longest needs "
            f"{counted.max()}: raise the budget, or select the other elements"
        )
    return counted


def _weights(source: Source, given: str | Array) -> Array:
    what = f"column {given!r}" if isinstance(given, str) else "weights"
    weights = _checked(what, _numbers(source, given) if isinstance(given, str) else given)
    if len(weights) and not weights.any():
        raise UsageError("every weight is 0, so there is nothing to draw")
    return weights.astype(np.float64, copy=False)


def _as_array(weights: Any, count: int) -> Array:
    """A copy, so that the caller cannot change the order later."""
    try:
        array = np.asarray(weights)
        if np.can_cast(array.dtype, np.float64, "same_kind") or array.dtype == object:
            if array.shape == (count,):
                return array.astype(np.float64)
            found = f"shape {array.shape}"
        else:
            found = str(array.dtype)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        found = f"{weights!r:.80} ({error})"
    raise UsageError(
        f"weights must name a column, or be a number for each of {count} elements; found {found}"
    )


def _numbers(source: Source, name: str) -> Array:
    """All of a column that has one real number for each element."""
    column = source.columns[name]
    plain = column.stored_as == "numbers" and not column.dims
    if not plain or not np.can_cast(column.item_dtype, np.float64, "same_kind"):
        raise UsageError(f"column {name!r} is {column}, not one real number for each element")
    (values,) = source.only([name]).read(range(source.count), False)
    if column.optional and (absent := [at for at, value in enumerate(values) if value is None]):
        raise UsageError(f"column {name!r} needs a number for element {absent[0]}, and has None")
    return np.asarray(values, np.int64 if np.can_cast(column.item_dtype, np.int64) else np.float64)


def _checked(what: str, numbers: Array) -> Array:
    if not 0 <= numbers.min(initial=0) <= numbers.max(initial=0) < math.inf:
        first = np.flatnonzero(~(np.isfinite(numbers) & (numbers >= 0)))[0]
        raise UsageError(
            f"{what} must be finite and not negative, but element {first} has {numbers[first]}"
        )
    return numbers
