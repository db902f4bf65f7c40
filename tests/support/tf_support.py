"""What the tests of TensorFlow's formats share: the corpus, comparisons and small file writers."""

import json
import os
import struct
import tracemalloc
from collections import namedtuple
from contextlib import contextmanager
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow as pa
import pytest

import colsnap
from colsnap.codecs.column import numpy_dtype

CORPUS = Path(__file__).resolve().parents[3] / "shared" / "tf-corpus"
_POOLS = []  # a pool must outlive its buffers


def tensorflow():
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    return pytest.importorskip("tensorflow")


def case(name):
    """A corpus case's data and its `expected.json`."""
    if not CORPUS.is_dir():
        pytest.skip("the TensorFlow corpus is missing")
    expected = json.loads((CORPUS / name / "expected.json").read_text())
    return CORPUS / name / expected["path"], expected


def case_names(*kinds):
    files = sorted(CORPUS.glob("*/expected.json"))
    found = [(file.parent.name, json.loads(file.read_text())) for file in files]
    return [name for name, e in found if e["kind"] in kinds and e["finalized"]]


def from_corpus(node):
    """An element of `expected.json` as colsnap values."""
    if node is None:
        return None
    kind = node["type"]
    if kind == "tensor" and node["dtype"] == "string":
        return np.array([bytes.fromhex(h) for h in node["hex"]], object).reshape(node["shape"])
    if kind == "tensor":
        flat = np.frombuffer(bytes.fromhex(node["hex"]), numpy_dtype(node["dtype"]))
        return flat.reshape(node["shape"])
    if kind == "ragged":
        return colsnap.Ragged(from_corpus(node["values"]), from_corpus(node["row_splits"]))
    if kind == "sparse":
        return colsnap.Sparse(*(from_corpus(node[k]) for k in ("indices", "values", "dense_shape")))
    if kind == "dict":
        return {key: from_corpus(item) for key, item in node["items"].items()}
    items = [from_corpus(item) for item in node["items"]]
    if kind == "namedtuple":
        return namedtuple(node["name"], node["fields"])(*items)
    return items if kind == "list" else tuple(items)


def exact(value):
    """An element from colsnap or TensorFlow in a form that compares nesting, dtypes and bits."""
    if value is None or isinstance(value, colsnap.Variant):
        return value
    if isinstance(value, dict):
        return {key: exact(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return (type(value).__name__, getattr(value, "_fields", ()), *map(exact, value))
    if hasattr(value, "row_splits"):
        return ["ragged", exact(value.row_splits), exact(value.values)]
    if hasattr(value, "dense_shape"):
        return ["sparse", exact(value.indices), exact(value.values), exact(value.dense_shape)]
    value = value.numpy() if hasattr(value, "numpy") else value
    array = np.asarray(value, object if isinstance(value, bytes | str) else None)
    if array.dtype == object:
        return [array.shape, [s.encode() if isinstance(s, str) else s for s in array.flat]]
    dtype = array.dtype[0] if array.dtype.names else array.dtype  # quantized
    return [array.shape, dtype.name, array.tobytes()]


def assert_same(found, expected):
    assert list(map(exact, found)) == list(map(exact, expected))


def leaves(element):
    """An element's tensors in TensorFlow's order."""
    if isinstance(element, dict):
        element = tuple(element[key] for key in sorted(element))
    if isinstance(element, tuple):
        return tuple(leaf for item in element for leaf in leaves(item))
    return () if element is None else (element,)


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def header(size):
    length = struct.pack("<Q", size)
    return length + masked_crc(length)


def tfrecords(payloads):
    return b"".join(header(len(data)) + data + masked_crc(data) for data in payloads)


def payloads(data):
    """The records in a plain TFRecord file's bytes."""
    at, found = 0, []
    while at < len(data):
        (size,) = struct.unpack_from("<Q", data, at)
        found.append(data[at + 12 : at + 12 + size])
        at += size + 16
    return found


def data_files(folder):
    return sorted(Path(folder).rglob("*.snapshot"))


@contextmanager
def peak_memory():
    """Yields a list, which gets the sum of the peaks of Python's, NumPy's and Arrow's memory."""
    peak, default = [], pa.default_memory_pool()
    _POOLS.append(pool := pa.proxy_memory_pool(default))
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        yield peak
        peak.append(tracemalloc.get_traced_memory()[1] + pool.max_memory())
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)
