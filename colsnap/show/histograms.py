"""A small picture of each column for the preview, drawn with styles alone."""

from __future__ import annotations

import html
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from colsnap.codecs.arrow_arrays import to_numbers
from colsnap.codecs.tensors import Array
from colsnap.errors import Error
from colsnap.show import display, stats
from colsnap.show.display import counted, figure, share
from colsnap.show.overview import Overview

_BINS, _LEVELS = 20, 40
_CLASSES = 5
_MAX_NAME = 18

STYLE = """
.colsnap .chart { width: 160px; font: 12px/1.45 system-ui, sans-serif }
.colsnap .bar { background: #4c8ddb }
.colsnap .bars { display: flex; align-items: flex-end; gap: 1px; height: 40px;
  border-bottom: 1px solid #8888 }
.colsnap .bars .bar { flex: 1; height: calc(var(--level) * 1px) }
.colsnap .ends { display: flex; flex-wrap: wrap; justify-content: space-between; gap: 0 .8em }
.colsnap .ends span { unicode-bidi: isolate; overflow-wrap: anywhere }
.colsnap .ends + .bar { height: 4px; width: calc(var(--level) * 2.5%); margin-bottom: 2px }
""" + "".join(f".colsnap .l{level}{{--level:{level}}}" for level in range(_LEVELS + 1))


def of(found: Overview, names: list[str]) -> list[str]:
    """HTML for each of these columns, which is empty if there is nothing to draw."""
    return [_of_column(found, name, len(names)) for name in names]


def _of_column(found: Overview, name: str, among: int) -> str:
    if isinstance(found.sample, dict) and name in found.sample:
        chunk, which = found.sample[name], "the first"
        summary = stats.Summary(chunk.column, stats.SAMPLE_ROWS)
        summary.add(chunk.slice(0, min(chunk.count, stats.SAMPLE_ROWS)))
    elif found.sample is None or isinstance(found.sample, dict):
        return ""
    else:
        try:
            summary, which = stats.sampled(found.sample, name, among), "a sample of"
        except Error as error:  # the first elements may still be sound
            return f'<div class="chart">{_note(str(error))}</div>'
    if not summary.rows:
        return ""
    odd = [f"{share(summary.nulls, summary.rows)} None"] * bool(summary.nulls)
    odd += [f"{count:,} {what}" for what, count in summary.not_finite.items() if count]
    drawn = _drawing(summary) + _note(", ".join(odd))
    if drawn and summary.rows != found.total:
        drawn += _note(f"in {which} {summary.rows:,}")
    return drawn and f'<div class="chart">{drawn}</div>'


def _drawing(summary: stats.Summary) -> str:
    counts, lengths = summary.counts, summary.lengths
    if counts and (summary.column.classes or _are_few(counts)) and summary.classes(1):
        return _classes(summary, counts)
    if len(lengths.times):
        ends, unit = summary.quantiles(), summary.unit
        show: Callable[[int], str] = display.size if unit == "byte" else figure
        title = _note("size" if unit == "byte" else "length")
        return _bars(lengths) + _ends(*dict.fromkeys(map(show, (ends["min"], ends["max"])))) + title
    if not summary.range:
        return ""
    low, high = map(figure, summary.range)
    if counts is None:
        return _note(f"from {low} to {high}")
    return _bars(counts) + _ends(*dict.fromkeys((low, high)))


def _are_few(counts: stats.Counts) -> bool:
    """Whether names say more than a histogram would: of few numbers, or of texts that recur."""
    distinct = len(counts.times)
    if distinct and pa.types.is_integer(counts.values.type):
        return distinct <= _CLASSES
    return distinct <= max(_CLASSES, min(stats.MAX_VALUES, counts.times.sum() // 2))


def _classes(summary: stats.Summary, counts: stats.Counts) -> str:
    shown, total = summary.classes(_CLASSES), int(counts.times.sum())
    levels = _levels(np.array([count for _, count in shown]))
    rows = [
        _ends(display.printable(str(value), _MAX_NAME) or '""', share(count, total))
        + f'<div class="bar l{level}"></div>'
        for (value, count), level in zip(shown, levels, strict=True)
    ]
    more, rest = len(counts.times) - len(shown), total - sum(count for _, count in shown)
    return "".join(rows) + _note(f"{counted(more, 'other')}, {share(rest, total)}" * (more > 0))


def binned(counts: stats.Counts) -> Array:
    """How many values fall in each of some bins of one width, from the least to the greatest."""
    values = counts.values
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int64() if values.type.bit_width == 64 else pa.int32())
    if pa.types.is_integer(values.type):
        numbers = to_numbers(values, str(values.type))
        above = numbers.astype(np.uint64) - numbers.min().astype(np.uint64)
        # Every bin takes as many integers, or some would stand out for that reason alone.
        bins = above // np.uint64(int(above.max()) // _BINS + 1)
    else:
        halves = to_numbers(values.cast(pa.float64(), safe=False), "float64") / 2  # no overflow
        bins = ((halves - halves.min()) / (np.ptp(halves) or 1) * _BINS).clip(0, _BINS - 1)
    return np.bincount(bins.astype(np.int64), counts.times).astype(np.int64)


def _levels(heights: Array) -> list[int]:
    """Rounded up, so that a single outlier shows."""
    return list((-(-heights * _LEVELS // heights.max())).tolist())


def _bars(counts: stats.Counts) -> str:
    bars = "".join(f'<div class="bar l{level}"></div>' for level in _levels(binned(counts)))
    return f'<div class="bars">{bars}</div>'


def _ends(*texts: str) -> str:
    return f'<div class="ends">{"".join(f"<span>{html.escape(t)}</span>" for t in texts)}</div>'


def _note(text: str) -> str:
    return text and f'<div class="note">{html.escape(display.printable(text, 200))}</div>'
