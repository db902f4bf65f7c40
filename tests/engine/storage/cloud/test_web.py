"""Web servers: addresses as they are given, signatures, redirects and TLS."""

import datetime
import html
import pickle
import shutil
import traceback
from urllib.parse import unquote

import pytest
from mock_bucket import MockBucket, refusal
from proxy import serving

import colsnap
from colsnap.cli import main
from colsnap.dataset import source_of
from colsnap.engine.storage import locate

LINES, ELEMENTS = b'{"n": 1}\n{"n": 2}\n', [{"n": 1}, {"n": 2}]
SECRET = "dummy%2Fsignature'%3D"
QUERY = f"sp=r&sig={SECRET}"
ONCE = {"max_retries": 0, "backoff": {}, "retry_timeout": datetime.timedelta(seconds=9)}


@pytest.mark.parametrize(
    "host",
    [
        "s3.amazonaws.com",
        "some.s3.amazonaws.com",
        "s3.eu-west-2.amazonaws.com",
        "some.blob.core.windows.net",
        "some.r2.cloudflarestorage.com",
        "storage.googleapis.com",
    ],
)
def test_a_providers_host_is_read_as_a_web_server(mock, rows, any_host, host):
    options = {"client_options": {"proxy_url": mock.endpoint}}
    assert list(colsnap.open(f"https://{host}/data/set", storage_options=options)) == rows
    assert {(one["Host"], one["Authorization"]) for one in mock.headers} == {(host, None)}


@pytest.mark.parametrize(
    "path", ["refs%2Fconvert%2Fparquet/a.jsonl", "a%2Bb%3D/c%20d/e.jsonl", "a+b=/100%25.jsonl"]
)
def test_an_address_is_sent_as_it_is_given(mock, tmp_path, path):
    mock.objects[unquote(path)] = LINES
    assert list(colsnap.convert(f"{mock.endpoint}/{path}", tmp_path / "out")) == ELEMENTS
    assert {line for line in mock.requests if line.startswith("GET")} == {f"GET /{path}"}


def test_a_web_source_goes_to_a_bucket_with_that_buckets_options(mock):
    mock.objects["a.jsonl"] = LINES
    ds = colsnap.convert(f"{mock.endpoint}/a.jsonl", "s3://data/x", storage_options=mock.options)
    assert list(ds) == ELEMENTS


def test_an_address_that_is_signed_for_get_alone_converts(mock, tmp_path):
    mock.objects["a.jsonl"], mock.objects["empty"] = LINES, b""
    signed = [f"GET /{name}?{QUERY.replace(chr(39), '%27')}" for name in mock.objects]
    mock.rule = lambda r: f"{r.command} {r.path}" not in signed and refusal(403, "AccessDenied")
    assert list(colsnap.convert(f"{mock.endpoint}/a.jsonl?{QUERY}", tmp_path / "out")) == ELEMENTS
    assert locate(f"{mock.endpoint}/empty?{QUERY}").size() == 0
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"signature" not in stored
    with pytest.raises(colsnap.StorageError, match="403"):
        colsnap.convert(f"{mock.endpoint}/a.jsonl?sig=expired", tmp_path / "never")


def test_addresses_that_differ_in_their_query_are_different_files(mock, tmp_path):
    mock.objects |= {"1": b'{"n": 1}\n', "2": b'{"n": 2}\n'}
    mock.rule = lambda request: setattr(
        request, "name", request.query["id"] * (request.name == "a.jsonl")
    )
    files = [f"{mock.endpoint}/a.jsonl?id={n}" for n in (1, 2)]
    assert list(colsnap.convert(files, tmp_path / "out")) == ELEMENTS


@pytest.mark.parametrize("status", [400, 403, 404, 500])
def test_a_signature_reaches_no_message_repr_or_cache(mock, rows, tmp_path, status, caplog, capsys):
    caplog.set_level("DEBUG")
    url, given = f"{mock.endpoint}/data/set?{QUERY}", {"storage_options": {"retry_config": ONCE}}
    mock.rule = lambda request: "sig" not in request.query and refusal(403, "AccessDenied")
    ds = colsnap.open(url, **given)
    assert pickle.loads(pickle.dumps(ds))[0] == 0
    for command in ["info"], ["info", "--json"], ["verify"], ["preview", "-o", f"{tmp_path}/page"]:
        with pytest.raises(SystemExit, match="0"):
            main([*command, url])
    assert "signature'" not in html.unescape((tmp_path / "page").read_text())
    shutil.rmtree(tmp_path / "downloads")
    ds = colsnap.open(url, **given)
    assert ds[0] == 0
    shown = [repr(ds), repr(source_of(ds).root), ds.iterate(2).state_dict(), *tmp_path.rglob("*")]
    mock.rule = lambda request: (status, f"no {request.path} {request.query}".encode(), {})
    for attempt in (
        lambda: colsnap.open(url, **given),
        lambda: ds[29],
        lambda: colsnap.convert(url, tmp_path / "never", **given),
        lambda: colsnap.write(url, [1], mode="append", **given),
        lambda: colsnap.open(f"az://data/set?{QUERY}"),
    ):
        with pytest.raises(colsnap.Error) as caught:
            attempt()
        shown += traceback.format_exception(caught.value)
    assert "signature" not in f"{shown}{caplog.text}{capsys.readouterr()}".replace(
        "test_a_signature", ""
    )


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_a_redirect_is_followed_without_the_users_token(mock, rows, status):
    with serving(MockBucket()) as front:
        front.rule = lambda r: (status, b"", {"Location": f"{mock.endpoint}{r.path}?{QUERY}"})
        options = {"client_options": {"default_headers": {"Authorization": "Bearer dummy"}}}
        ds = colsnap.open(f"{front.endpoint}/data/set", storage_options=options)
        assert list(ds) == rows and front.headers[0]["Authorization"] == "Bearer dummy"
    assert not any(headers["Authorization"] for headers in mock.headers)


def test_a_server_without_head_is_read(mock, rows):
    mock.rule = lambda request: request.command == "HEAD" and (405, b"", {})
    assert list(colsnap.open(f"{mock.endpoint}/data/set")) == rows


@pytest.fixture
def secure(mock, rows, authority):
    with serving(MockBucket(authority[1])) as server:
        server.objects = mock.objects
        yield server


@pytest.mark.parametrize("trust", ["option", "SSL_CERT_FILE", "AWS_CA_BUNDLE", "profile"])
def test_a_certificate_is_refused_until_it_is_trusted(
    secure, rows, authority, trust, monkeypatch, tmp_path
):
    file, options = authority[0], {**secure.options, "retry_config": ONCE}
    urls = ["s3://data/set"] + [f"{secure.endpoint}/data/set"] * (
        trust in ("option", "SSL_CERT_FILE")
    )
    for url in urls:
        with pytest.raises(colsnap.StorageError, match="certificate is refused: UnknownIssuer"):
            colsnap.open(url, storage_options=options)
    if trust == "option":
        options["client_options"] = {"root_certificate": file.read_text()}
    elif trust == "profile":
        (tmp_path / "aws-config").write_text(f"[profile lab]\nca_bundle = {file}\n")
        options["profile"] = "lab"
    else:
        monkeypatch.setenv(trust, str(file))
    assert all(list(colsnap.open(url, storage_options=options)) == rows for url in urls)
    assert len(colsnap.write(urls[0], [30], mode="append", storage_options=options)) == 31


def test_a_redirect_from_tls_to_plain_http_is_refused(mock, secure, authority):
    secure.rule = lambda request: (302, b"", {"Location": f"{mock.endpoint}{request.path}?{QUERY}"})
    options = {
        "retry_config": ONCE,
        "client_options": {"root_certificate": authority[0].read_text()},
    }
    with pytest.raises(colsnap.StorageError, match="edirect") as caught:
        colsnap.open(f"{secure.endpoint}/data/set", storage_options=options)
    assert not mock.requests and "dummy" not in str(caught.value)


def test_a_cached_function_shows_and_stores_no_signature(mock, tmp_path, caplog):
    caplog.set_level("DEBUG")
    mock.objects["a.jsonl"], url = LINES, f"{mock.endpoint}/a.jsonl?{QUERY}"
    inner = colsnap.cache(tmp_path / "cache", inputs=[url], key="inner")(lambda: [1])
    outer = colsnap.cache(tmp_path / "cache", inputs=[], key="outer")(lambda: list(inner()))
    assert list(outer()) == [1]
    del mock.objects["a.jsonl"]
    with pytest.raises(colsnap.NotFoundError, match=r"a\.jsonl") as caught:
        inner()
    stored = [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()]
    assert "dummy" not in f"{caught.value}{caplog.text}{stored}"
