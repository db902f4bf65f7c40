"""Nothing is deleted or replaced but the very file that was named, or an untouched export."""

import itertools
import os
import shutil
import stat
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from disks import ForgetfulDisk, InterruptedDisk
from tf_support import assert_same

import colsnap
from colsnap.cli import main
from colsnap.engine.storage import locate, syscalls
from colsnap.formats import table

PART = "part-00000-of-00002.parquet"


@pytest.fixture(autouse=True)
def ds(in_a_folder):
    return colsnap.write("ds", [{"x": i} for i in range(5)])


def contents(folder="."):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def refused(*args, cause):
    before = contents()
    result = CliRunner().invoke(main, [*args, "--overwrite"], catch_exceptions=False)
    assert (result.exit_code, contents()) == (1, before) and cause in result.stderr, result.stderr


def export_parts(ds, target="out", **options):
    colsnap.export(ds, target, "parquet", shards=2, overwrite=True, **options)


def numbers(source, **options):
    return colsnap.convert(source, "back", mode="overwrite", **options)[:]["x"].tolist()


@pytest.mark.parametrize(("format", "shards"), [("tf-v2", 2), ("tfrecord", 1), ("tfrecord", 2)])
def test_an_export_is_replaced_only_when_asked_and_only_by_a_whole_one(
    format, shards, ds, tmp_path
):
    out = tmp_path / "out"
    colsnap.export(ds, out, format, shards=shards)
    good = colsnap.write(tmp_path / "good", [{"y": 1}])
    bad = colsnap.write(tmp_path / "bad", [{"y": None}, {"y": 0.1}])
    before = contents(tmp_path)
    with pytest.raises(colsnap.ExistsError, match="overwrite"):
        colsnap.export(good, out, format)
    with pytest.raises(colsnap.SpecError):
        colsnap.export(bad, out, format, overwrite=True)
    assert contents(tmp_path) == before
    colsnap.export(tmp_path / "good", out, format, overwrite=True)
    assert_same(colsnap.convert(out, tmp_path / "back"), good)


@pytest.mark.parametrize(
    "target", ["ds", ".", "ds/shards", "ds/new", "link", "other", "other/versions/00000001.json"]
)
def test_overwrite_never_touches_a_dataset(target, ds, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "ds")
    colsnap.write(tmp_path / "other", [1])
    before = contents(tmp_path)
    with pytest.raises((colsnap.UsageError, colsnap.ExistsError)):
        colsnap.export(ds, tmp_path / target, "tfrecord", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["notes.txt", "2024", "0/photo.jpg", ".git/HEAD", "part-0-of-2.csv"]
)
def test_overwrite_never_deletes_other_files(name, ds, tmp_path):
    colsnap.export(ds, tmp_path / "out", "tf-v2")
    (tmp_path / "out" / name).parent.mkdir(exist_ok=True)
    (tmp_path / "out" / name).write_text("mine")
    with pytest.raises(colsnap.ExistsError, match="which no export wrote"):
        colsnap.export(ds, tmp_path / "out", "tf-v2", overwrite=True)
    assert (tmp_path / "out" / name).read_text() == "mine"


@pytest.mark.parametrize("shards", ["1", "2"])
@pytest.mark.parametrize("mine", ["parts", "empty folders", "a pipe", "a link to parts", "a save"])
def test_what_only_looks_like_an_export_is_refused(mine, shards, ds):
    if mine == "a pipe":
        os.mkfifo("out")
    elif mine == "empty folders":
        os.makedirs("out/2024/0.shard")
    elif mine == "a save":
        colsnap.export(ds, "out", "tf-v2")
        next(Path("out").glob(".colsnap-*")).unlink()
    else:
        os.mkdir("parts")
        pq.write_table(pa.table({"mine": [1]}), f"parts/{PART}")
        (os.rename if mine == "parts" else os.symlink)("parts", "out")
    cause = "a pipe" if mine == "a pipe" else "no export wrote"
    refused("export", "ds", "out", "--format=arrow", "--shards", shards, cause=cause)
    assert mine != "a pipe" or stat.S_ISFIFO(os.stat("out").st_mode)


def test_an_empty_folder_takes_a_folder_but_is_not_replaced_by_a_file(ds):
    os.mkdir("out")
    refused("export", "ds", "out", "--format=arrow", cause="is a folder")
    colsnap.export(ds, "out", "arrow", shards=2)
    assert numbers("out") == [0, 1, 2, 3, 4]


def flip_a_byte(file):
    data, times = bytearray(file.read_bytes()), file.stat()
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))


CHANGES = {
    "edited": flip_a_byte,
    "added": lambda part: shutil.copy(part, "out/part-00002-of-00002.parquet"),
    "linked": lambda part: os.symlink(part.rename("elsewhere").resolve(), part),
    "empty folder": lambda _: os.mkdir("out/0"),
    "inside the proof": lambda part: shutil.copy(part, next(Path("out").glob(".colsnap-*"))),
    "pipe": lambda _: os.mkfifo("out/pipe"),
    "folder named as clutter": lambda _: shutil.copytree("ds", "out/_SUCCESS"),
    "false record": lambda _: Path("out/.colsnap-upload.json").write_text("[1]"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_an_export_that_has_changed_is_refused(change, ds):
    export_parts(ds)
    CHANGES[change](Path("out", PART))
    refused("export", "ds", "out", "--format=parquet", "--shards=2", cause="no export wrote")


@pytest.mark.parametrize("exists", [False, True])
def test_a_file_that_arrives_during_the_export_stays(exists, ds, monkeypatch):
    def write(self, pieces, real=colsnap.engine.storage.Location.write):
        os.makedirs("out", exist_ok=True)
        Path("out/notes.txt").write_text("mine")
        real(self, pieces)

    if exists:
        export_parts(ds)
    monkeypatch.setattr(colsnap.engine.storage.Location, "write", write)
    with pytest.raises(colsnap.ExistsError, match=r"notes\.txt"):
        export_parts(ds)
    assert Path("out/notes.txt").read_text() == "mine" and sorted(os.listdir()) == ["ds", "out"]


def test_a_copied_export_is_replaced_and_keeps_what_systems_left(ds):
    export_parts(ds, "first")
    shutil.copytree("first", "out", copy_function=shutil.copyfile)
    Path("out/.DS_Store").write_text("view")
    refused("export", "ds", "out", "--format=arrow", cause=".DS_Store")
    colsnap.export(ds.select([4, 3]), "out", "tfrecord", shards=3, overwrite=True)
    assert numbers("out") == [4, 3] and Path("out/.DS_Store").read_text() == "view"


@pytest.mark.parametrize("format", table.writers())
def test_the_proof_reads_as_a_file_without_elements(format):
    ds = colsnap.write("records", list("abc") if format == "jsonl" else [b"a", b"b", b"c"])
    for compression in None, table.writers()[format].compressions[0]:
        colsnap.export(ds, "out", format, shards=2, compression=compression, overwrite=True)
        every = [f"out/{name}" for name in sorted(os.listdir("out"))]
        for source in ["out"] if format.startswith("tf-") else ["out", "out/*", every]:
            assert list(colsnap.convert(source, "back", mode="overwrite")) == list(ds)


@pytest.mark.parametrize("pattern", ["", "/*", "/*.parquet"])
def test_other_programs_read_the_folder_undisturbed(pattern, ds):
    duckdb, polars = pytest.importorskip("duckdb"), pytest.importorskip("polars")
    export_parts(ds)
    assert duckdb.read_parquet(f"out{pattern}").fetchall() == [(i,) for i in range(5)]
    assert polars.read_parquet(f"out{pattern}")["x"].to_list() == [0, 1, 2, 3, 4]
    assert pyarrow.dataset.dataset("out").to_table()["x"].to_pylist() == [0, 1, 2, 3, 4]
    assert len(list(Path("out").glob("*.parquet"))) == 2


@pytest.mark.parametrize("compression", [None, "gzip", "zlib"])
def test_tensorflow_reads_every_file_of_the_folder(compression, ds):
    tf = pytest.importorskip("tensorflow")
    colsnap.export(ds, "out", "tfrecord", shards=2, compression=compression)
    records = tf.data.TFRecordDataset(tf.io.gfile.glob("out/*"), (compression or "").upper())
    assert len(list(records)) == 5


@pytest.mark.parametrize("link", [None, os.link, os.symlink])
@pytest.mark.parametrize("source", ["a.parquet", "*.parquet", "out", "out/part-*"])
def test_preview_never_replaces_its_source(source, link, ds):
    colsnap.export(ds, "a.parquet")
    export_parts(ds)
    target = f"out/{PART}" if source.startswith("out") else "a.parquet"
    if link:
        link(target, target := "page.html")
    refused("preview", source, "-o", target, cause="part of the source")


def test_preview_spares_what_describes_its_source_and_what_is_no_file(ds):
    colsnap.export(ds, "out", "tf-v2")
    for source in "out", "out/0":
        refused("preview", source, "-o", "out/dataset_spec.pb", cause="part of the source")
    os.mkfifo("pipe")
    refused("preview", "ds", "-o", "pipe", cause="a pipe")


@pytest.mark.parametrize("command", [["preview", "ds", "-o"], ["export", "--format=arrow", "ds"]])
def test_a_shard_that_is_linked_from_elsewhere_is_part_of_the_source(command):
    (shard,) = Path("ds/shards").iterdir()
    os.symlink(shard.rename("blob").resolve(), shard)
    refused(*command, "blob", cause="part of the source")


@pytest.mark.parametrize("kind", ["file", "link"])
def test_a_build_spares_the_users_own_builds(kind):
    os.mkdir("elsewhere")
    if kind == "file":
        Path("ds/builds").write_text("mine")
        with pytest.raises(colsnap.Error, match="builds"):
            colsnap.build("ds", lambda n: [{"x": n}], [1], mode="append", workers=0)
    else:
        os.symlink("../elsewhere", "ds/builds")
        colsnap.build("ds", lambda n: [{"x": n}], [1], mode="append", workers=0)
    assert os.path.lexists("ds/builds")


@pytest.mark.parametrize("can_exchange", [True, False])
@pytest.mark.parametrize("shards", [(2, 3), (1, 2), (2, 1), (1, 1)])
def test_ctrl_c_at_any_step_leaves_the_old_export_or_the_new(shards, can_exchange, ds, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(syscalls, "exchange", lambda *_: False)
    outcomes = set()
    for after in False, True:
        for number in itertools.count():
            colsnap.export(ds, "to/out", "arrow", shards=shards[0], overwrite=True)
            disk = InterruptedDisk(number, after)
            with monkeypatch.context() as patch, suppress(KeyboardInterrupt):
                disk.install(patch)
                colsnap.export(ds.select([4]), "to/out", "arrow", shards=shards[1], overwrite=True)
            outcomes.add(pyarrow.dataset.dataset("to/out", format="arrow").count_rows())
            assert os.listdir("to") == ["out"], (number, after, disk.failed)
            if not disk.failed:
                break
    assert outcomes == {5, 1}


def test_a_power_cut_leaves_the_old_export_or_the_new(ds, tmp_path, monkeypatch):
    export_parts(ds, "live/out")
    disk = ForgetfulDisk(tmp_path / "live")
    with monkeypatch.context() as patch:
        disk.install(patch)
        export_parts(ds.select([4]), "live/out")
    for moment, survives in itertools.product(disk.moments, (False, True)):
        disk.restore(moment, tmp_path / "after", survives.__bool__)
        found = pq.read_table("after/out")["x"].to_pylist()
        assert found in ([0, 1, 2, 3, 4], [4])
        shutil.rmtree("after")
    disk.release()
    assert found == [4]


def test_in_a_bucket_only_an_export_is_replaced(bucket, ds):
    options = {"storage_options": bucket.options}
    place = locate(bucket.url, bucket.options)
    for name in "mine", "changed":
        if name == "changed":
            export_parts(ds, place / name)
        (place / name / PART).replace(b"mine")
        with pytest.raises(colsnap.ExistsError, match="no export wrote"):
            export_parts(ds, place / name)
        assert (place / name / PART).read() == b"mine"
    export_parts(ds, place / "out")
    colsnap.export(ds.select([4, 3]), place / "out", "arrow", shards=3, overwrite=True)
    assert (
        numbers(f"{bucket.url}/out", **options) == [4, 3] and len((place / "out").contents()) == 4
    )
    colsnap.export(ds, source := f"{bucket.url}/a.parquet", **options)
    refused("preview", f"{bucket.url}/*.parquet", "-o", source, cause="part of the source")


@pytest.mark.parametrize("uploads", range(3))
def test_an_upload_that_stopped_is_not_converted_and_can_be_repeated(
    uploads, bucket, ds, monkeypatch
):
    place, left = locate(bucket.url, bucket.options), iter(range(uploads))

    real = type(place).upload

    def upload(self, file):
        if next(left, None) is None:
            raise KeyboardInterrupt
        real(self, file)

    export_parts(ds, place)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(place), "upload", upload)
        export_parts(ds.select([4, 3]), place)
    with pytest.raises(colsnap.CorruptError, match="upload has not finished"):
        numbers(place)
    export_parts(ds.select([2, 1]), place)
    assert numbers(place) == [2, 1] and len(place.contents()) == 3


@pytest.mark.parametrize(("shards", "mode"), [(1, 0o600), (2, 0o700)])
def test_a_replaced_export_keeps_its_permissions(ds, shards, mode):
    colsnap.export(ds, "private", "parquet", shards=shards)
    os.chmod("private", mode)
    colsnap.export(ds, "private", "parquet", shards=shards, overwrite=True)
    assert os.stat("private").st_mode & 0o777 == mode
