"""Converts a tf.data snapshot, then reads it by index, as a batch and from a saved position."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import colsnap

SAMPLE = Path(__file__).parent / "fashion-mnist"


def convert(snapshot: Path, output: Path) -> colsnap.Dataset:
    try:
        ds = colsnap.convert(snapshot, output)
        print(f"Converted {len(ds):,} elements from {snapshot}")
    except FileExistsError as taken:
        try:
            ds = colsnap.open(output)
        except colsnap.Error:
            raise taken from None
        print(f"Nothing was converted: {output} already holds a dataset. Reading that one.")
    return ds


def tour(ds: colsnap.Dataset) -> None:
    print(f"spec: {ds.spec}")
    if len(ds) == 0:
        print("There are no elements to read.")
        return

    # Any element can be read without touching those before it.
    position = len(ds) * 9 // 10
    print(f"\nds[{position}]\n  {brief(ds[position])}")

    # An array of indices gives a batch: the same nesting, with one value for each column.
    indices = np.random.default_rng(0).permutation(len(ds))[:4]
    print(f"\nds[{indices.tolist()}]\n  {brief(ds[indices])}")

    # An iterator's state is a small dict, to be saved with a model's checkpoint.
    iterator = ds.iterate()
    iterator.skip(position)
    saved = json.dumps(iterator.state_dict())
    print(f"\nSaved after {position:,} elements\n  {saved}")

    resumed = ds.iterate()
    resumed.load_state_dict(json.loads(saved))
    print(f"\nA new iterator resumes with element {position}\n  {brief(next(resumed))}")


def brief(value: Any) -> str:
    """A value on one line, with large arrays as their dtype and shape."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {brief(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        items = ", ".join(map(brief, value))
        return f"({items})" if isinstance(value, tuple) else f"[{items}]"
    if isinstance(value, np.ndarray | np.generic):
        if value.size > 8:
            return f"<{value.dtype} array of shape {value.shape}>"
        value = value.tolist()
    text = " ".join(repr(value).split())
    return text if len(text) <= 60 else f"{text[:57]}..."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("snapshot", nargs="?", default=SAMPLE, help="default: Fashion-MNIST")
    parser.add_argument("output", nargs="?", help="a new folder; default: a temporary one")
    args = parser.parse_args()
    try:
        with (
            tempfile.TemporaryDirectory() as scratch,
            convert(Path(args.snapshot), Path(args.output or f"{scratch}/data")) as ds,
        ):
            tour(ds)
    except (colsnap.Error, OSError) as error:
        sys.exit(f"error: {error}")
    if args.output:
        print(f"\nThe dataset is kept: colsnap.open({args.output!r})")


if __name__ == "__main__":
    main()
