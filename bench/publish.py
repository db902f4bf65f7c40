"""Redraws the chart and the tables in docs/ from a run: `python -m bench.publish RESULTS.json`."""

from __future__ import annotations

import json
import re
import sys
from pathlib import Path
from typing import Any

from bench.report import figure, number

DOCS = Path(__file__).parent.parent / "docs"
CHARTED = "256 random elements"
_TABLE = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_PANEL, _BAR, _LINE = 300, 130, 18


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Work | Data | colsnap | Compared with | Ratio | Target | |", "|---" * 7 + "|"]
    for row in rows:
        figures, unit = row["figures"], row["unit"]
        peers = sorted(figures.keys() - {"colsnap", "floor"}, key=figures.get)
        named = [name for name in peers if any(name in target for target in row["targets"])]
        shown = {
            name: figures[name] for name in [*(named or peers[:1]), "floor"] if name in figures
        }
        others = ", ".join(f"{n} {figure(v, unit)}" for n, v in (shown | row["baselines"]).items())
        ratios = " / ".join(map(number, row["targets"].values()))
        verdict = "**missed**" if row["verdict"] == "missed" else row["verdict"]
        cells = [row["work"], row["workload"], figure(figures["colsnap"], unit), others, ratios]
        lines.append(f"| {' | '.join([*cells, ' or '.join(row['targets']), verdict])} |")
    return "\n".join(lines) + "\n"


def chart(rows: list[dict[str, Any]]) -> str:
    """A panel for each workload, with a bar for each store's batches a second."""
    height = 50 + _LINE * max(len(row["figures"]) for row in rows)
    parts = [f'<text x="10" y="22" font-size="15">{CHARTED}, warm: longer is faster</text>']
    for place, row in enumerate(rows):
        x, y = place % 3 * _PANEL + 85, place // 3 * height + 52
        parts.append(f'<text x="{x}" y="{y}" font-weight="bold">{row["workload"]}</text>')
        times = sorted(row["figures"].items(), key=lambda pair: pair[1])
        for name, taken in times:
            y, width = y + _LINE, max(1, round(_BAR * times[0][1] / taken))
            colour = {"colsnap": "#1a66c2", "floor": "#d5d9de"}.get(name, "#8a939e")
            parts += [
                f'<text x="{x - 6}" y="{y}" text-anchor="end">{name}</text>',
                f'<rect x="{x}" y="{y - 11}" width="{width}" height="13" fill="{colour}"/>',
                f'<text x="{x + width + 5}" y="{y}">{figure(taken, "s")}</text>',
            ]
    font = 'font-family="sans-serif" font-size="12"'
    size = f'width="{3 * _PANEL}" height="{-(-len(rows) // 3) * height + 20}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
            f'<rect {size} fill="white"/>',
            *parts,
            "</svg>\n",
        ]
    )


def main(results: Path) -> None:
    rows = json.loads(results.read_text())["rows"]

    def filled(match: re.Match[str]) -> str:
        own = [row for row in rows if row["suite"] == match[2]]
        return f"{match[1]}{table(own)}{match[3]}" if own else match[0]

    page = DOCS / "benchmarks.md"
    page.write_text(_TABLE.sub(filled, page.read_text(encoding="utf-8")), encoding="utf-8")
    if charted := [row for row in rows if row["work"] == CHARTED]:
        (DOCS / "chart.svg").write_text(chart(charted))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
