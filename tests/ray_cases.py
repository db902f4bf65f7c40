"""What `test_ray.py` runs in its network namespace."""

import os
import signal
import socket
import sys
import tempfile

import cloudpickle
import ml_dtypes
import numpy as np
import pytest
from programs import examples, lines

import colsnap

cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module")
def ray():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        pytest.skip("Ray is started only where loopback is the only network")
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_TMPDIR=folder)
        import ray
        from ray.cluster_utils import Cluster

        import colsnap.ray  # noqa: F401

        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
        cluster = Cluster()
        node = {"num_cpus": 1, "object_store_memory": 200 << 20, "include_dashboard": False}
        try:
            cluster.add_node(**node)
            cluster.add_node(**node)
            ray.init(address=cluster.address)
            cluster.wait_for_nodes()
            ray.data.DataContext.get_current().execution_options.preserve_order = True
            yield ray
        finally:
            ray.shutdown()
            cluster.shutdown()


def is_first(marker):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def test_a_build_uses_both_nodes_and_survives_a_killed_worker(ray, tmp_path):
    def make(split):
        import time

        node = ray.get_runtime_context().get_node_id()
        print(node, file=open(tmp_path / "nodes", "a"), flush=True)  # noqa: SIM115
        while len(set((tmp_path / "nodes").read_text().split())) < 2:
            time.sleep(0.01)
        for number in range(100 * split, 100 * split + 100):
            if number == 250 and is_first(tmp_path / "killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            yield number

    ds = colsnap.build(tmp_path / "data", make, range(6), executor="ray", shard_size=80)
    assert list(ds) == list(range(600))
    assert len(lines(tmp_path / "nodes")) == 7 and len(set(lines(tmp_path / "nodes"))) == 2


def test_an_error_on_ray_names_its_split(ray, tmp_path):
    with pytest.raises(colsnap.SplitError, match=r"split 1 \(0\) failed with ZeroDivisionError"):
        colsnap.build(tmp_path / "data", lambda n: [1 // n], [1, 0], executor="ray")
    with pytest.raises(colsnap.SpecError, match=r"split 0 \(1\): element 1"):
        colsnap.build(tmp_path / "data", lambda n: [n, "a"], [1], executor="ray")


def test_files_whose_features_vary_are_converted_on_ray(ray, tmp_path, monkeypatch):
    from colsnap.formats.tensorflow import tfrecord

    whole = tfrecord._records  # so that the first batch ends with the first file
    monkeypatch.setattr(tfrecord, "_records", lambda files: whole(files[:1]))
    for name, value in ("a", 1), ("b", [2, 3]):
        ds = colsnap.write(tmp_path / name, [{"n": value}])
        colsnap.export(ds, tmp_path / f"{name}.tfrecord", format="tfrecord")
    ds = colsnap.convert(f"{tmp_path}/*.tfrecord", tmp_path / "data", executor="ray")
    assert [row.tolist() for row in ds[:]["n"]] == [[1], [2, 3]]


def test_a_write_task_that_fails_halfway_or_is_killed_adds_each_row_once(ray, tmp_path):
    class Failing(colsnap.ray.Sink):
        def write(self, blocks, ctx):
            def halves():
                for block in blocks:
                    yield block.slice(0, 50)
                    colsnap.clean(tmp_path / "data", grace=0)
                    if ctx.task_idx == 1 and is_first(tmp_path / "failed"):
                        raise OSError("a fault that passes")
                    yield block.slice(50)

            assert len(colsnap.open(tmp_path / "data")) == 1
            result = super().write(halves(), ctx)
            if ctx.task_idx == 2 and is_first(tmp_path / "killed"):
                os.kill(os.getpid(), signal.SIGKILL)
            return result

    colsnap.write(tmp_path / "data", [{"id": -1}])
    sink = Failing(tmp_path / "data", mode="append", shard_size=80)
    rows = ray.data.range(400, override_num_blocks=4)
    rows.write_datasink(sink, ray_remote_args={"retry_exceptions": True, "max_retries": 3})
    assert (tmp_path / "failed").exists() and (tmp_path / "killed").exists()
    assert colsnap.clean(tmp_path / "data", grace=0).files
    assert colsnap.open(tmp_path / "data")[:]["id"].tolist() == list(range(-1, 400))


def test_a_failed_write_commits_nothing_and_an_empty_one_commits(ray, tmp_path):
    with pytest.raises(colsnap.SpecError, match="int8"):
        ray.data.range(400).write_datasink(colsnap.ray.Sink(tmp_path, spec={"id": "int8"}))
    ray.data.range(4).filter(lambda row: False).write_datasink(colsnap.ray.Sink(tmp_path))
    assert len(colsnap.open(tmp_path)) == 0 and len(colsnap.versions(tmp_path)) == 1
    assert colsnap.ray.read(tmp_path).take_all() == []
    with pytest.raises(colsnap.ExistsError):
        colsnap.ray.Sink(tmp_path)


def element(number):
    return {
        "id": number,
        "image": np.full((2, 3), number, "uint8"),
        "boxes": np.full((number % 3, 4), number, "float32"),
        "extra": None if number % 5 == 3 else np.full(2, number % 2, bool),
        "tokens": np.arange(number % 4 + 1, dtype="int32"),
        "text": None if number == 7 else str(number),
        "meta": {"size": number / 2, "mask": np.ones((2, 2), "int16") * number},
    }


def test_tensors_of_ray_are_written_as_tensors(ray, tmp_path):
    rows = ray.data.range(20, override_num_blocks=3).map(lambda row: element(row["id"]))
    rows.write_datasink(colsnap.ray.Sink(tmp_path / "ray"))
    ds, expected = colsnap.open(tmp_path / "ray"), [element(n) for n in range(20)]
    np.testing.assert_equal(list(ds), expected)
    assert ds.spec["boxes"] == colsnap.Column("float32", (None, 4))
    assert ds.spec["image"] == colsnap.Column("uint8", (2, 3))


def test_reading_splits_by_ranges_and_keeps_to_its_version(ray, tmp_path):
    ds = colsnap.write(tmp_path / "data", map(element, range(20)), shard_size=500)
    rows = colsnap.ray.read(tmp_path / "data", override_num_blocks=3)
    colsnap.write(tmp_path / "data", [element(0)], mode="append")
    np.testing.assert_equal(rows.take_all(), list(ds))
    batch = rows.take_batch(20)
    assert batch["image"].shape == (20, 2, 3) and batch["boxes"][2].shape == (2, 4)
    some = colsnap.ray.read(ds.select([5, 3]), columns=["id"])
    assert some.count() == 2 and some.take_all() == [{"id": 5}, {"id": 3}]
    rows.write_datasink(colsnap.ray.Sink(tmp_path / "copy"))
    copy = colsnap.open(tmp_path / "copy")
    np.testing.assert_equal(list(copy), list(ds))
    assert copy.spec == ds.spec


def test_numbers_that_ray_does_not_know_pass_through_it(ray, tmp_path):
    half = np.arange(4).astype(ml_dtypes.bfloat16)
    ds = colsnap.write(tmp_path / "data", [{"half": half, "z": 1j, "plain": np.ones((2, 2))}])
    colsnap.ray.read(ds).write_datasink(colsnap.ray.Sink(tmp_path / "copy"))
    copy = colsnap.open(tmp_path / "copy")
    assert copy.spec == ds.spec and copy[0]["half"].tobytes() == half.tobytes()


def test_the_examples_of_the_manual_run(ray, in_a_folder):
    exec(examples("docs/parallel.md", "py"), {})
    assert len(colsnap.open("doubled")) == len(colsnap.open("on-ray")) > 0


def test_json_reaches_ray_as_values_and_comes_back_as_json(ray, tmp_path):
    spec = {"value": colsnap.Column("json"), "label": colsnap.Column("int8", classes=["a", "b"])}
    rows = [{"value": value, "label": 1} for value in ({"a": 1}, {"a": 2}, "x", [1, None], None)]
    theirs = colsnap.ray.read(colsnap.write(tmp_path / "a", rows, spec=spec), override_num_blocks=2)
    assert theirs.take_all() == rows
    theirs.write_datasink(colsnap.ray.Sink(tmp_path / "b"))
    assert (list(back := colsnap.open(tmp_path / "b")), back.spec) == (rows, spec)
