"""Files that TensorFlow wrote convert to what TensorFlow read back from them."""

import numpy as np
import pytest
from tf_support import assert_same, case, case_names, from_corpus, leaves

import colsnap
from colsnap import Column
from colsnap.codecs import nest


def stored_spec(node):
    if node is None:
        return Column(None, None, optional=True)
    if node["type"] == "dict":
        return {key: stored_spec(item) for key, item in node["items"].items()}
    if node["type"] in ("tuple", "namedtuple"):
        return tuple(map(stored_spec, node["items"]))
    dtype = "bytes" if node["dtype"] == "string" else node["dtype"]
    if node.get("ragged_rank"):
        options = {"ragged_rank": node["ragged_rank"], "splits_dtype": node["row_splits_dtype"]}
        return Column(dtype, node["shape"], kind="ragged", **options)
    return Column(dtype, node["shape"], kind="sparse" if node["type"] == "sparse_spec" else "dense")


@pytest.mark.parametrize("name", case_names("save", "distributed"))
def test_structure_and_values_survive(name, tmp_path):
    source, expected = case(name)
    ds = colsnap.convert(source, tmp_path / "ds")
    assert ds.spec == stored_spec(expected["element_spec"])
    assert_same(ds, map(from_corpus, expected["elements"]))


@pytest.mark.parametrize("name", case_names("snapshot", "legacy"))
def test_leaves_come_as_a_tuple_unless_a_spec_names_them(name, tmp_path):
    source, expected = case(name)
    elements = [from_corpus(element) for element in expected["elements"]]
    ds = colsnap.convert(source, tmp_path / "ds")
    assert_same(ds, map(leaves, elements))
    assert ds.metadata["run_id"] in {path.name for path in source.glob("*/*")}

    spec = stored_spec(expected["element_spec"])
    named = colsnap.convert(source, tmp_path / "named", spec=spec)
    assert named.spec == spec
    assert_same(map(leaves, named), map(leaves, elements))


def as_lists(value):
    """A row of a feature as the lists that an Example holds."""
    if value is None or isinstance(value, colsnap.Ragged):
        return value and value.tolist()
    return np.atleast_1d(np.asarray(value, object if isinstance(value, bytes) else None)).tolist()


def assert_features(found, expected):
    assert expected.keys() <= found.keys()
    for key, value in found.items():
        assert repr(as_lists(value)) == repr(as_lists(expected.get(key))), key


@pytest.mark.parametrize("name", case_names("example"))
def test_examples(name, tmp_path):
    source, expected = case(name)
    ds = colsnap.convert(source, tmp_path / "ds")
    elements = [from_corpus(element) for element in expected["elements"]]
    for found, element in zip(ds, elements, strict=True):
        assert_features(found, element)
    for key, column in ds.spec.items():
        held = [element[key] for element in elements if element.get(key) is not None]
        assert column.optional == (len(held) < len(elements))
        assert (column.shape == ()) == ({len(value) for value in held} == {1})


def test_sequence_examples(tmp_path):
    source, expected = case("sequence_example")
    ds = colsnap.convert(source, tmp_path / "ds")
    for found, element in zip(ds, map(from_corpus, expected["elements"]), strict=True):
        assert_features(found["context"], element["context"])
        for key, value in found["feature_lists"].items():
            steps = element["feature_lists"].get(key)
            assert (value is None) == (steps is None)
            if steps is not None:
                rows = [row if isinstance(row, list) else [row] for row in value.tolist()]
                assert rows == [as_lists(step) or [] for step in steps]


def test_blockformat(tmp_path):
    source, expected = case("blockformat")
    ds = colsnap.convert(source, tmp_path / "ds")
    assert ds.spec == Column("bytes")
    assert_same(ds, map(from_corpus, expected["elements"]))


def test_only_the_named_run_of_a_folder_saved_to_twice_is_imported(tmp_path):
    source, expected = case("save_twice")
    ds = colsnap.convert(source, tmp_path / "ds")
    assert len(ds) == len(expected["elements"])
    runs = {path.name: path for path in source.iterdir() if path.is_dir()}
    assert_same(colsnap.convert(runs.pop(ds.metadata["run_id"]), tmp_path / "run"), ds)
    with pytest.raises(colsnap.UsageError, match="not the finished run"):
        colsnap.convert(*runs.values(), tmp_path / "stale")


@pytest.mark.parametrize("name", ["snapshot_default", "legacy_files"])
def test_root_hash_and_run_folders_give_the_same(name, tmp_path):
    root, _ = case(name)
    (hashed,) = (path for path in root.iterdir() if path.is_dir())
    (run,) = (path for path in hashed.iterdir() if path.is_dir())
    ds = colsnap.convert(root, tmp_path / "root")
    assert (ds.metadata["graph_hash"], ds.metadata["run_id"]) == (hashed.name, run.name)
    assert ds.metadata["creation_timestamp"] > 10**15
    assert_same(colsnap.convert(hashed, tmp_path / "hash"), ds)
    assert_same(colsnap.convert(run, tmp_path / "run"), ds)


def test_a_spec_decides_whether_the_leading_component_stays(tmp_path):
    source, _ = case("snapshot_default")
    ds = colsnap.convert(source, tmp_path / "ds")
    kept = colsnap.convert(source, tmp_path / "kept", spec=("int64", *ds.spec))
    assert kept[:][0].tolist() == list(range(len(ds)))

    source, _ = case("snapshot_gzip")  # its first component is data
    ds = colsnap.convert(source, tmp_path / "all")
    dropped = colsnap.convert(source, tmp_path / "dropped", spec=ds.spec[1:])
    assert_same(dropped, (element[1:] for element in ds))
    with pytest.raises(colsnap.SpecError, match="the spec has 1 tensors"):
        colsnap.convert(source, tmp_path / "short", spec="int64")


@pytest.mark.parametrize("format", ["tf-v2", "tf-v1"])
@pytest.mark.parametrize("name", case_names("save"))
def test_export_and_convert_are_inverses(name, format, tmp_path):
    ds = colsnap.convert(case(name)[0], tmp_path / "ds")
    colsnap.export(ds, tmp_path / "out", format, compression="gzip", shards=3)
    back = colsnap.convert(tmp_path / "out", tmp_path / "back")
    assert nest.flatten(back.spec) == nest.flatten(ds.spec)
    assert_same(back, ds)
