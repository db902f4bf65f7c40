"""Megatron's pairs of .bin and .idx files."""

import struct
from pathlib import Path

import numpy as np
import pytest
from converting import converted, put, refused, uploaded
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import colsnap
from colsnap.formats import megatron

pytestmark = pytest.mark.usefixtures("in_a_folder")

DOCUMENTS = [[[65535, 65535, 3], [4]], [], [[5]]]
TOKENS = [{"tokens": [65535, 65535, 3, 4]}, {"tokens": []}, {"tokens": [5]}]


def save(prefix, documents, dtype="uint16"):
    sequences = [np.array(tokens, dtype) for document in documents for tokens in document]
    offsets = np.cumsum([0, *(tokens.nbytes for tokens in sequences)])[:-1]
    edges = np.cumsum([0, *map(len, documents)])
    code = {"uint16": 8, "int32": 4}[dtype]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(edges))
    lengths = np.array([len(tokens) for tokens in sequences], "<i4")
    put(f"{prefix}.idx", b"".join([header, lengths, offsets, edges]))
    put(f"{prefix}.bin", b"".join(sequences))


@pytest.mark.parametrize("source", ["in", "in/a", "in/a.bin", "in/a.idx", "in/a.*"])
def test_any_name_of_a_pair(source):
    save("in/a", DOCUMENTS)
    assert converted(source) == TOKENS
    assert colsnap.open("ds").spec == {"tokens": colsnap.Column("uint16", (None,))}


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.lists(st.integers(0, 99), max_size=4), max_size=3), max_size=9))
def test_documents_are_their_sequences_joined(monkeypatch, documents):
    for name, value in ("_DOCUMENTS", 3), ("BATCH_BYTES", 16), ("_PART_BYTES", 64):
        monkeypatch.setattr(megatron, name, value)
    save("a", documents := [[[1]], *documents], "int32")
    expected = [{"tokens": [token for some in doc for token in some]} for doc in documents]
    assert converted("a") == converted("a", workers=0) == expected


def test_any_change_to_the_sizes_or_offsets_is_found():
    save("a", DOCUMENTS)
    index = Path("a.idx").read_bytes()
    for at in range(9, len(index) - 24):
        put("a.idx", index[:at] + bytes([index[at] ^ 0x10]) + index[at + 1 :])
        refused("a.idx", colsnap.Error, r"a\.(idx|bin)")
    put("a.idx", index + bytes(3))
    refused("a.idx", colsnap.FormatError, "multimodal")
    put("a.idx", index), put("a.bin", b"12345678")
    refused("a.bin", colsnap.CorruptError, "has 8 bytes, but its index expects 10")
    put("a.bin", b"")
    refused("a.bin", colsnap.CorruptError, "is empty")
    Path("a.bin").unlink()
    refused("a.idx", colsnap.NotFoundError, r"a\.bin")


def test_from_a_bucket(bucket):
    save("in/a", DOCUMENTS), save("in/b", DOCUMENTS)
    assert converted(uploaded(bucket, "in"), storage_options=bucket.options) == 2 * TOKENS
