"""Tags, and the cleans that spare them."""

import itertools
import pickle
import shutil
from functools import partial

import pytest
from mock_bucket import refusal

import colsnap
from colsnap.engine.catalog import cleaning, tags, versions
from colsnap.engine.storage import Location


@pytest.fixture(params=["disk", "bucket"])
def path(request, tmp_path):
    path = tmp_path / "data" if request.param == "disk" else request.getfixturevalue("bucket").url
    for value in range(3):
        colsnap.write(path, [value], mode="overwrite")
    return path


def test_a_tag_opens_its_version_and_a_clean_spares_it(path):
    assert (colsnap.tag(path, "run", 1), colsnap.tag(path, "too", "run")) == (1, 1)
    assert colsnap.tag(path, "now") == colsnap.tag(path, "now") == colsnap.open(path).version == 3
    assert colsnap.clean(path, grace=0).versions == [2]
    assert [(v.version, v.tags) for v in colsnap.versions(path)] == [
        (1, ["run", "too"]),
        (3, ["now"]),
    ]
    assert list(ds := colsnap.open(path, version="run")) == [0]
    colsnap.untag(path, "run")
    assert colsnap.clean(path, grace=0).versions == [] and list(pickle.loads(pickle.dumps(ds))) == [
        0
    ]
    colsnap.untag(path, "too")
    assert colsnap.clean(path, grace=0).versions == [1]
    for call in (colsnap.untag, lambda path, name: colsnap.open(path, version=name)):
        with pytest.raises(colsnap.NotFoundError, match=r"no tag 'run'; the tags are \['now'\]"):
            call(path, "run")
    with pytest.raises(colsnap.NotFoundError, match="cleaned away"):
        colsnap.tag(path, "late", 1)
    colsnap.write(path, [3], mode="append")
    with pytest.raises(colsnap.ExistsError, match=r"version 3 .* untag"):
        colsnap.tag(path, "now")


def test_an_open_dataset_stands_for_its_own_version(tmp_path):
    ds = colsnap.write(path := tmp_path / "data", [0, 1])
    colsnap.delete(path, [0])
    assert colsnap.tag(ds, "run") == colsnap.open(path, version="run").version == 1
    for arguments in (ds.select([0]), "view"), (ds, "other", 2):
        with pytest.raises(colsnap.UsageError, match="version"):
            colsnap.tag(*arguments)
    shutil.rmtree(path)
    colsnap.write(path, [0, 1])
    with pytest.raises(colsnap.ConflictError, match="replaced"):
        colsnap.tag(ds, "run")


def test_a_name_is_any_text_and_never_a_path(tmp_path):
    names = ["a", "A", "../../b", "/c", ".", "é\0\n\x1b", "\udc80", "x" * 255, "00000001.json"]
    for name in names:
        colsnap.tag(
            tmp_path / "data", name, colsnap.write(tmp_path / "data", [1], mode="append").version
        )
    assert [v.tags for v in colsnap.versions(tmp_path / "data")] == [[name] for name in names]
    assert len(list(tmp_path.iterdir())) == 1
    for name in ("", "7", "x" * 256, 7, None):
        with pytest.raises(colsnap.UsageError, match="tag"):
            colsnap.tag(tmp_path / "data", name)


def test_a_clean_removes_nothing_while_a_tag_is_damaged(tmp_path):
    for value in range(2):
        colsnap.write(tmp_path, [value], mode="overwrite")
    colsnap.tag(tmp_path, "run", 1)
    next(tmp_path.glob("versions/tag-*")).write_bytes(b"{")
    with pytest.raises(colsnap.CorruptError, match="tag-"):
        colsnap.clean(tmp_path, grace=0)
    assert list(colsnap.open(tmp_path, version=1)) == [0]
    colsnap.untag(tmp_path, "run")


@pytest.mark.parametrize("interrupted", ["tag", "clean"])
def test_whenever_a_tag_meets_a_clean_its_version_stays_or_it_raises(tmp_path, interrupted):
    def tag():
        try:
            outcomes.append(colsnap.tag(path, "run", 1))
        except (colsnap.ConflictError, colsnap.NotFoundError):
            outcomes.append(None)

    def clean():
        colsnap.clean(path, grace=0)

    def stepping(real):
        def step(*args):
            if next(steps) == moment:
                inner()
            return real(*args)

        return step

    outcomes, (outer, inner) = [], (tag, clean) if interrupted == "tag" else (clean, tag)
    for moment in itertools.count():
        path, steps = tmp_path / str(moment), itertools.count()
        for value in range(3):
            colsnap.write(path, [value], mode="overwrite")
        with pytest.MonkeyPatch.context() as patch:
            for name in ("read", "names", "publish", "replace", "delete"):
                patch.setattr(Location, name, stepping(getattr(Location, name)))
            outer()
        if next(steps) <= moment:
            break
        if outcomes[-1]:
            assert list(colsnap.open(path, version="run")) == [0]
        assert tags.read_all(Location(str(path))) == ({"run": 1} if outcomes[-1] else {})
    assert set(outcomes) == {1, None}


def test_a_caller_that_gives_way_does_not_take_the_tag_that_another_was_promised(
    tmp_path, monkeypatch
):
    def is_doomed(*args):
        monkeypatch.undo()
        with tags.dooming(args[0], [1]) as is_clear:
            seen = tags.is_doomed(*args)
        assert seen and not is_clear and colsnap.tag(tmp_path, "run", 1) == 1
        return seen

    for value in range(2):
        colsnap.write(tmp_path, [value], mode="overwrite")
    monkeypatch.setattr(tags, "is_doomed", is_doomed)
    assert colsnap.tag(tmp_path, "run", 1) == colsnap.open(tmp_path, version="run").version == 1


def test_the_notice_of_a_clean_that_died_holds_until_its_versions_are_gone(tmp_path):
    for value in range(2):
        colsnap.write(tmp_path, [value], mode="overwrite")
    with tags.dooming(root := Location(str(tmp_path)), [1]):
        with pytest.raises(colsnap.ConflictError, match="a clean is removing version 1"):
            colsnap.tag(tmp_path, "run", 1)
        assert not colsnap.clean(tmp_path).versions and tags.notices(root)
        assert colsnap.clean(tmp_path, grace=0).versions == [1] and not tags.notices(root)


def test_a_clean_that_is_overtaken_keeps_what_versions_unknown_to_it_need(tmp_path, monkeypatch):
    def sort_versions(*args):
        monkeypatch.undo()
        colsnap.write(tmp_path, [2], mode="append")
        colsnap.tag(tmp_path, "run", 1)
        colsnap.clean(tmp_path, grace=0)
        colsnap.untag(tmp_path, "run")
        assert versions.read(args[0], 2) is None
        return cleaning._sort_versions(*args)

    for value in range(2):
        colsnap.write(tmp_path, [value], mode="append")
    monkeypatch.setattr(cleaning, "_sort_versions", sort_versions)
    colsnap.clean(tmp_path, grace=0)
    assert list(colsnap.open(tmp_path)) == [0, 1, 2]


def test_without_the_right_to_list_tags_open_and_none_is_put_at_risk(tmp_path, mock):
    def rule(request):  # S3 denies those who may not list whatever is missing, too
        is_missing = request.command in ("GET", "HEAD") and request.name not in mock.objects
        is_hidden = request.is_listing and "shards" not in request.query["prefix"]
        is_denied = is_hidden or (is_missing and not request.is_listing)
        return refusal(403, "AccessDenied") if is_denied else None

    for value in range(2):
        colsnap.write(tmp_path / "set", [value], mode="overwrite")
    colsnap.tag(tmp_path / "set", "run", 1)
    mock.take(tmp_path / "set", "data/set")
    mock.rule, stored = rule, dict(mock.objects)
    url, given = "s3://data/set", {"storage_options": mock.options}
    assert list(colsnap.open(url, version="run", **given)) == [0]
    assert [entry.version for entry in colsnap.versions(url, **given)] == [1, 2]
    for version, message in ("other", "has no tag 'other'$"), (3, "the newest is 2"):
        with pytest.raises(colsnap.NotFoundError, match=message):
            colsnap.open(url, version=version, **given)
    # Neither could see what the other is doing.
    for call in partial(colsnap.clean, url, grace=0), partial(colsnap.tag, url, "new"):
        with pytest.raises(colsnap.StorageError, match=r"cannot list.*AccessDenied"):
            call(**given)
    assert mock.objects == stored
