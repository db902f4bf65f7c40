"""One suite for every kind of storage: the local disk, and a real S3 server."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from samples import assert_holds, every_kind

import colsnap
from colsnap.engine.storage import locate, staging


@pytest.fixture(params=["disk", "s3"])
def root(request, tmp_path):
    if request.param == "disk":
        return locate(tmp_path / "root")
    bucket = request.getfixturevalue("bucket")
    return locate(bucket.url, bucket.options)


def put(file, data=b"x"):
    file.parent.make_folder()
    file.write([data])
    return file


def test_a_file_reads_whole_in_part_and_as_a_stream(root):
    file = put(root / "a b/c+d.bin", b"0123456789")
    assert (file.read(), file.read(2, 3), file.read(8, 9), file.read(10, 1)) == (
        b"0123456789", b"234", b"89", b""
    )  # fmt: skip
    buffers = [bytearray(2), bytearray(0), bytearray(3)]
    file.read_into([(at, memoryview(b)) for at, b in zip((8, 3, 0), buffers, strict=True)])
    assert buffers == [b"89", b"", b"012"] and file.size() == 10 and file.modified() > 0
    with file.stream() as stream:
        assert (stream.read(4), stream.seek(-3, 2), stream.read()) == (b"0123", 7, b"789")
    with pytest.raises(colsnap.CorruptError, match="cut short"):
        file.read_into([(8, memoryview(bytearray(5)))])
    assert put(root / "empty", b"").read() == b""


def test_what_is_missing_is_not_found(root):
    put(root / "gone-not")
    gone = root / "gone"
    assert not gone.exists() and not gone.is_folder() and root.is_folder()
    for call in (gone.read, gone.size, gone.names, gone.stream):
        with pytest.raises(colsnap.NotFoundError, match="gone"):
            call()
    gone.delete()


def test_folders_list_and_match(root):
    for name in ("a/1.rec", "a/b/2.rec", "a/3.txt", "ab/4.rec"):
        put(root / name)
    assert (root / "a").names() == ["1.rec", "3.txt", "b"]
    assert (root / "a*/?.rec").glob() == [root / "a/1.rec", root / "ab/4.rec"]
    assert (root / "a/**/*.rec").glob() == [root / "a/1.rec", root / "a/b/2.rec"]
    assert (root / "**/*.txt").glob() == [root / "a/3.txt"]


def test_a_listing_of_several_pages_is_whole(root):
    root.make_folder()
    with ThreadPoolExecutor(8) as pool:
        files = list(pool.map(put, [root / f"{n:04}" for n in range(1100)]))
    assert root.names() == [file.name for file in files] and (root / "*").glob() == files


def test_of_many_who_publish_one_name_exactly_one_wins(root):
    def publish(number):
        try:
            (root / "name").publish(b"%d" % number)
        except colsnap.ExistsError:
            return None
        return b"%d" % number

    root.make_folder()
    with ThreadPoolExecutor(8) as pool:
        assert list(filter(None, pool.map(publish, range(8)))) == [(root / "name").read()]
    (root / "name").replace(b"new")
    assert (root / "name").read() == b"new" and root.names() == ["name"]


def test_a_draft_appears_whole_and_only_the_old_paths_go(root):
    target = root / "out"
    with pytest.raises(RuntimeError), staging.drafted(target) as draft:
        put(draft / "half")
        raise RuntimeError
    assert not root.contents().keys() - {""}
    for name in "old/one", "new/two":
        with staging.drafted(target) as draft:
            put(draft / name)
            staging.install(draft, target, target.contents())
    files = {path: entry.size for path, entry in root.contents().items() if entry.kind == "file"}
    assert files == {"out/new/two": 1}


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_every_leaf_kind_comes_back(root, compression):
    elements = every_kind(20)
    colsnap.write(root, elements, shard_size=200_000, compression=compression).verify()
    assert_holds(colsnap.open(root), elements)


def test_a_dataset_lives_a_whole_life(root):
    def append(who):
        colsnap.write(root, [{"id": who, "tokens": [who] * who}], mode="append")

    colsnap.write(root, [{"id": 0, "tokens": [0] * 4}], compression="zstd")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, range(1, 5)))
    colsnap.add_columns(root, lambda element: {"twice": 2 * element["id"]})
    colsnap.compact(root)
    assert colsnap.clean(root, grace=0).versions == [1, 2, 3, 4, 5, 6]
    ds = colsnap.open(root)
    ds.verify()
    assert sorted(ds[:]["twice"]) == [0, 2, 4, 6, 8] and len((root / "shards").names()) == 2
    assert ds.windows("tokens", 7)[[0, 1]]["tokens"].sum() == 30
