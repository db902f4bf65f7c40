"""Text files through workers, buckets and the command."""

import pytest
from click.testing import CliRunner
from text_files import json_lines, plain

import colsnap
from colsnap.cli import main
from colsnap.engine.storage import locate

pytestmark = pytest.mark.usefixtures("in_a_folder")


@pytest.mark.parametrize(
    ("suffix", "texts"),
    [
        ("jsonl", ['{"a": 1}', '{"a": -2}\n{"a": null}', '{"a": 3}']),
        ("csv", ["a\n1", "a\n-2\nNA", "a\n3"]),
    ],
)
def test_workers_go_on_from_the_files_that_are_done(suffix, texts, tmp_path):
    files = [tmp_path / f"{at}.{suffix}" for at in range(3)]
    for file, text in zip(files, [*texts[:2], texts[2] + '\n"'], strict=True):
        file.write_text(text)
    with pytest.raises(colsnap.Error, match=rf"2\.{suffix}', line \d"):
        colsnap.convert(files, "ds", workers=1)
    done = set((tmp_path / "ds").rglob("*.shard"))
    files[2].write_text(texts[2])
    assert [row["a"] for row in colsnap.convert(files, "ds", workers=1)] == [1, -2, None, 3]
    assert len(done) == 2 and done < set((tmp_path / "ds").rglob("*.shard"))


def test_files_go_to_a_bucket_and_come_back(bucket):
    rows = [{"a": at, "b": [{"c": at}, {}]} for at in range(5)]
    locate(f"{bucket.url}/in.jsonl", bucket.options).write([json_lines(rows).encode()])
    ds = colsnap.convert(
        f"{bucket.url}/in.jsonl", f"{bucket.url}/ds", storage_options=bucket.options
    )
    colsnap.export(ds, f"{bucket.url}/out.jsonl.zst", storage_options=bucket.options)
    back = colsnap.convert(
        f"{bucket.url}/*.zst", f"{bucket.url}/back", storage_options=bucket.options
    )
    assert list(map(plain, back)) == rows


def test_the_command_shows_a_file_and_takes_its_options(tmp_path):
    (tmp_path / "a.csv").write_bytes("name;price\ncafé;1,234\n".encode("cp1252"))
    options = ["--encoding", "cp1252", "--decimal", ","]
    assert "1.234" in CliRunner().invoke(main, ["head", "a.csv", *options]).output
    assert "float64" in CliRunner().invoke(main, ["info", "a.csv", *options]).output
    assert "--decimal" in CliRunner().invoke(main, ["head", "a.csv", *options[:2]]).output
