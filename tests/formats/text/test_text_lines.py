"""Text files, and what all the text formats share: encodings, line ends and names."""

import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st
from text_files import converted, small_blocks

import colsnap


def lines_of(data, name="a.txt", **options):
    return [row["text"] for row in converted(name, data, **options)[1]]


@given(
    st.lists(st.text("aé \t\x0c\x85\N{LINE SEPARATOR}", max_size=9), max_size=9),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\n", "\r\n \n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "gb18030"]),
    st.integers(4, 40),
)
def test_lines_are_kept_as_they_are_up_to_the_last_with_text(lines, end, tail, encoding, size):
    lines = [*lines, " last "]
    data = (end.join(lines) + tail).encode(encoding)
    with small_blocks(size):
        assert lines_of(data, encoding=None if "utf-8" in encoding else encoding) == lines


def test_text_that_starts_as_a_zlib_stream_does_is_text():
    assert lines_of("x = 1\n") == lines_of(gzip.compress(b"x = 1"), "a.TXT.gz") == ["x = 1"]


def test_a_wrong_encoding_is_an_error_with_the_line_and_the_option():
    data = "a\nb\ncafé\n".encode("cp1252")
    assert lines_of(data, encoding="cp1252") == ["a", "b", "café"]
    with pytest.raises(colsnap.FormatError, match=r"a.txt.*line 3: .*not UTF-8.*encoding="):
        lines_of(data)
    with pytest.raises(colsnap.FormatError, match="line 3: this is not ascii"):
        lines_of(data, encoding="ascii")
    with pytest.raises(colsnap.FormatError, match="line 1: this is not UTF-8"):
        lines_of("a\nb\n".encode("utf-16-le"))
    with pytest.raises(colsnap.UsageError, match="encoding must be"):
        lines_of(data, encoding="base64")


def test_a_spec_may_rename_the_column_or_keep_its_bytes():
    assert converted("a.txt", b"\xff\n", spec={"raw": "bytes"})[1] == [{"raw": b"\xff"}]
    with pytest.raises(colsnap.SpecError, match="one column of str or bytes"):
        converted("a.txt", "1\n", spec="int64")
    with pytest.raises(colsnap.UsageError, match="no column 'line'"):
        converted("a.txt", "1\n", columns=["line"])


@pytest.mark.parametrize("data", [b"a,b\n1,2\n", b"[1] \x00\xff\x01" * 9])
def test_a_file_with_no_telling_name_needs_its_format(data):
    with pytest.raises(colsnap.FormatError, match=r"unknown format.*format="):
        converted("a.dat", data)


def test_the_format_overrules_the_name():
    assert lines_of("a,b\n1,2\n", "a.csv", format="text") == ["a,b", "1,2"]
    assert converted("a.txt", "a,b\n1,2\n", format="csv")[1] == [{"a": 1, "b": 2}]
    assert converted("a.txt", "a,b\n1,x\n", format="tsv")[1] == [{"a,b": "1,x"}]
