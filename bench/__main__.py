"""Measures colsnap against its peers and its targets, and prints a table."""

from __future__ import annotations

import argparse
import json
import tempfile
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from bench import report
from bench.harness import Bench
from bench.stores import STORES
from bench.system import Unavailable, keep_freed_memory
from bench.workloads import ODD_WORKLOADS, WORKLOADS

# A suite is a module of this package with `run(bench: Bench) -> Iterator[Row]`. It may also yield
# a string, which is printed as a note.
SUITES = [
    "write",
    "seek",
    "read",
    "shapes",
    "compressed",
    "cold",
    "beyond",
    "inside",
    "commits",
    "growth",
    "tf_formats",
    "arrow",
    "text_files",
    "media_files",
    "remote",
    "traffic",
    "lanes",
    "lanes_local",
    "training",
    "images",
    "packing",
    "batching",
    "curating",
    "mapping",
    "edits",
    "cache",
    "parallel",
    "jobs.text",
    "jobs.chat",
    "jobs.photos",
    "jobs.episodes",
]


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; default: all")
    add("--quick", action="store_true", help="tiny data: shows that it runs, not how fast")
    workloads = [*WORKLOADS, *ODD_WORKLOADS]
    add("--only", nargs="+", choices=workloads, default=workloads, help="workloads to run")
    add("--stores", nargs="+", choices=STORES, default=list(STORES), help="stores beside colsnap")
    add("--all", action="store_true", help="show every store's figure")
    add("--json", type=Path, metavar="FILE", help="also save every figure here")
    add("--dir", type=Path, default=Path("out"), help="a folder on the disk to measure")
    args = parser.parse_args(argv)
    if unknown := [name for name in args.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; choose from {', '.join(SUITES)}")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = _parse(argv)
    machine = report.machine()
    print(*(f"{key}: {value}" for key, value in machine.items()), sep="\n")
    stores = []
    for name in dict.fromkeys(["colsnap", *args.stores]):
        if find_spec(STORES[name].module):
            stores.append(name)
        else:
            print(f"{name} is left out: it is not installed")
    if args.quick:
        print("This is a quick run on tiny data; the targets are meant for a full one.")

    rows = []
    keep_freed_memory()
    args.dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="bench-", dir=args.dir) as folder:
        bench = Bench(Path(folder).resolve(), stores, args.only, args.quick)
        for suite in args.suites or SUITES:
            print(f"\n[{suite}]\n{report.HEADER}", flush=True)
            try:
                for row in import_module(f"bench.{suite}").run(bench):
                    if isinstance(row, report.Row):
                        rows.append({"suite": suite, **row.to_json()})
                        row = report.render(row, args.all)
                    print(row, flush=True)
            except Unavailable as reason:
                print(f"The rest of this suite is left out: {reason}")
            if args.json:  # after each suite, so that a later failure loses none
                found = {**machine, "quick": args.quick, "rows": rows}
                args.json.write_text(json.dumps(found, indent=1))

    verdicts = [row["verdict"] for row in rows]
    print(f"\n{verdicts.count('met')} met, {verdicts.count('missed')} missed")


if __name__ == "__main__":
    main()
