"""For tests of `convert`, which run in a folder of their own."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from samples import listed

import colsnap

SAMPLES = Path(__file__).resolve().parents[3] / "shared" / "samples"


def sample(name):
    """A folder of files that another program wrote."""
    if not (SAMPLES / name).exists():
        pytest.skip(f"{SAMPLES / name} is missing")
    return SAMPLES / name


def put(path, data):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data.encode() if isinstance(data, str) else data)


def parquet(path, columns, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)


def converted(source, **options):
    return listed(colsnap.convert(source, "ds", mode="overwrite", **options))


def refused(source, error, message, **options):
    with pytest.raises(error, match=message):
        colsnap.convert(source, "refused", **options)
    assert not Path("refused").exists()


def uploaded(bucket, folder):
    """The address of a copy of a local folder."""
    from colsnap.engine.storage import locate

    for file in Path(folder).rglob("*"):
        if file.is_file():
            locate(f"{bucket.url}/{file}", bucket.options).write([file.read_bytes()])
    return f"{bucket.url}/{folder}"
