"""Refills the manual's tables and its chart from runs: `python -m bench.publish RESULTS.json...`.

In `docs/benchmarks.md`, a suite's table lies between `<!-- SUITE -->` and `<!-- end -->`. With
`<!-- SUITE without PATTERN -->`, it lacks the rows whose "work; workload" the pattern is found in.
Suites such as `jobs.text` and `jobs.chat` share the table `jobs`, so give their files together. A
suite that is in none of the files keeps its table.
"""

from __future__ import annotations

import argparse
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

from bench.report import Row, figure

DOCS = Path(__file__).parent.parent / "docs"
CHARTED = {  # the title of each panel, by its row's work and workload
    ("whole job", "chat"): "Fine-tuning on chats",
    ("whole job", "episodes"): "Episodes beyond memory",
    ("with the decoder", "photos"): "Photographs, decoded",
    ("whole job", "photos"): "Photographs, not decoded",
    ("whole job", "text"): "Pretraining on text in a bucket",
}

_TABLE = re.compile(r"(<!-- (\w+)(?: without (.*))? -->\n)(?s:.*?)(<!-- end -->)")
# Baselines that state a target, and are no measurement.
_BOUNDS = {"the bound", "limit", "allowed", "1%", "the dataset"}
_ROOMY = 2  # columns of figures that leave room for the floor
_DENSE = 0.6  # the share of a grid's cells that must have a figure
_PANEL, _LABEL, _BAR, _LINE = 480, 225, 180, 22


def _fastest_peer(row: Row) -> dict[str, float]:
    return {row.best_peer: row.figures[row.best_peer]} if row.best_peer else {}


def _compared(row: Row, with_floor: bool) -> str:
    """The fastest peer, and whatever else the row measures colsnap against."""
    shown = _fastest_peer(row)
    shown |= {name: value for name, value in row.baselines.items() if name not in _BOUNDS}
    if "floor" in row.figures and (with_floor or not shown):
        shown["floor"] = row.figures["floor"]
    return "; ".join(f"{name} {figure(value, row.unit)}" for name, value in shown.items())


def _ours(row: Row) -> str:
    """colsnap's figure, in bold where a peer's is better."""
    best = min(value for name, value in row.figures.items() if name != "floor")
    ours = figure(row.figures["colsnap"], row.unit)
    return ours if ours == figure(best, row.unit) else f"**{ours}**"


def _cell(row: Row | None, with_floor: bool) -> str:
    if row is None:
        return ""
    others = _compared(row, with_floor)
    return f"{_ours(row)} ({others})" if others else _ours(row)


def _markdown(header: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    top, *rest = (f"| {' | '.join(cells)} |\n" for cells in [header, *lines])
    return "".join([top, "|---" * len(header) + "|\n", *rest])


def _joined(rows: Iterable[Row]) -> list[Row]:
    """Rows that set one figure of colsnap's beside several others, as one row."""
    found: dict[tuple[str, str, float], Row] = {}
    for row in rows:
        work = row.work.partition(", beside ")[0]
        earlier = found.get(key := (work, row.workload, row.figures["colsnap"]), row)
        figures, baselines = earlier.figures | row.figures, earlier.baselines | row.baselines
        if earlier is not row:  # each one's fastest peer stays in sight
            baselines |= _fastest_peer(earlier) | _fastest_peer(row)
        found[key] = replace(row, work=work, figures=figures, baselines=baselines)
    return list(found.values())


def table(rows: Sequence[Row]) -> str:
    """A grid of works and workloads, with the fewer across. A list, if they make no grid."""
    rows = _joined(rows)
    works = list(dict.fromkeys(row.work for row in rows))
    workloads = list(dict.fromkeys(row.workload for row in rows))
    cells = {(row.work, row.workload): row for row in rows}
    if len(cells) < len(rows) or len(cells) < _DENSE * len(works) * len(workloads):
        lines = ([row.work, row.workload, _ours(row), _compared(row, True)] for row in rows)
        return _markdown(["Work", "Data", "colsnap", "Compared with"], lines)
    corner, down, across = "Work", works, workloads
    if len(workloads) > max(len(works), 5):
        corner, down, across = "Data", workloads, works
        cells = {(workload, work): row for (work, workload), row in cells.items()}
    roomy = len(across) <= _ROOMY
    lines = ([left, *(_cell(cells.get((left, top)), roomy) for top in across)] for left in down)
    return _markdown([corner, *(name or "colsnap" for name in across)], lines)


def chart(rows: Sequence[Row]) -> str:
    """A panel for each job, with a bar for each stack's time."""
    height = 40 + _LINE * max(len(row.figures) for row in rows)
    title = "From raw files through an epoch and a resume: shorter is faster"
    caveat = "The time of the tokenizer and the model is left out on all sides."
    parts = [
        f'<text x="12" y="26" font-size="16">{title}</text>',
        f'<text x="12" y="46" fill="#57606a">{caveat}</text>',
    ]
    for place, row in enumerate(rows):
        x, y = place % 2 * _PANEL + _LABEL, place // 2 * height + 80
        heading = escape(CHARTED[row.work, row.workload])
        parts.append(f'<text x="{x}" y="{y}" font-weight="bold">{heading}</text>')
        for name, taken in sorted(row.figures.items(), key=lambda pair: pair[1]):
            y, width = y + _LINE, max(1, round(_BAR * taken / max(row.figures.values())))
            colour = "#1a66c2" if name == "colsnap" else "#a5adb8"
            parts += [
                f'<text x="{x - 8}" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="{x}" y="{y - 13}" width="{width}" height="16" fill="{colour}"/>',
                f'<text x="{x + width + 6}" y="{y}">{figure(taken, "s")}</text>',
            ]
    size = f'width="{2 * _PANEL}" height="{-(-len(rows) // 2) * height + 56}"'
    font = 'font-family="sans-serif" font-size="13"'
    svg = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([svg, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])


def _row(saved: dict[str, Any]) -> Row:
    """A peer that a target names becomes a baseline too, so it shows though another is faster."""
    figures, named = saved["figures"], {target.partition(" of ")[2] for target in saved["targets"]}
    also = {name: value for name, value in figures.items() if name in named - {"floor"}}
    baselines = also | saved["baselines"]
    return Row(saved["work"], saved["workload"], figures, (), baselines, saved["unit"])


def _load(files: Iterable[Path]) -> dict[str, list[Row]]:
    """The rows for each table. A later file's row for the same work replaces an earlier file's."""
    tables: dict[str, list[Row]] = {}
    for file in files:
        run = json.loads(file.read_text(encoding="utf-8"))
        if run["quick"]:
            raise SystemExit(f"error: {file} is from a quick run, whose figures mean nothing")
        found: dict[str, list[Row]] = {}
        for saved in run["rows"]:
            found.setdefault(saved["suite"].partition(".")[0], []).append(_row(saved))
        for name, rows in found.items():
            again = {(row.work, row.workload) for row in rows}
            kept = [row for row in tables.get(name, []) if (row.work, row.workload) not in again]
            tables[name] = kept + rows
    return tables


def publish(files: Iterable[Path], docs: Path = DOCS) -> None:
    suites, page = _load(files), docs / "benchmarks.md"
    text = page.read_text(encoding="utf-8")
    if homeless := suites.keys() - {match[2] for match in _TABLE.finditer(text)}:
        raise SystemExit(f"error: {page} has no table for {', '.join(sorted(homeless))}")

    def filled(match: re.Match[str]) -> str:
        opening, suite, unwanted, closing = match.groups()
        rows = suites.get(suite, [])
        if unwanted:
            rows = [row for row in rows if not re.search(unwanted, f"{row.work}; {row.workload}")]
        return f"{opening}{table(rows)}{closing}" if rows else match[0]

    page.write_text(_TABLE.sub(filled, text), encoding="utf-8")
    jobs = {(row.work, row.workload): row for row in suites.get("jobs", [])}
    if charted := [jobs[key] for key in CHARTED if key in jobs]:
        (docs / "chart.svg").write_text(chart(charted), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench.publish", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="what `python -m bench --json` saved")
    publish(parser.parse_args().files)
