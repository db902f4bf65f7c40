"""Endpoints, regions, credentials and rights at S3, as AWS documents them."""

import json
import pickle
import re
import sys
import time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from mock_bucket import refusal

import colsnap
from colsnap.engine.storage import locate
from colsnap.engine.storage.cloud.connection import Connection

URL = "s3://data/set"
KEYS = "aws_access_key_id = profile-key\naws_secret_access_key = profile-secret\n"
PROFILES = f"""
[default]
region = eu-north-1
{KEYS}
[profile own]
endpoint_url = http://127.0.0.1:1/profile
{KEYS}
[profile services]
endpoint_url = http://127.0.0.1:1/profile
services = local
{KEYS}
[profile virtual]
endpoint_url = https://objects.invalid
s3 =
  addressing_style = virtual
{KEYS}
[services local]
s3 =
  endpoint_url = http://127.0.0.1:1/service
"""
ALL, S3, OPTION = (f"http://127.0.0.1:1/{name}" for name in ("all", "s3", "option"))


class OwnProvider:
    def __init__(self):
        self.config = {"region": "ca-west-1"}

    def __call__(self):
        return {"access_key_id": "dummy", "secret_access_key": "dummy", "expires_at": None}


def signer(mock):
    """The key and the region of the last request."""
    return re.search(r"=([^/]+)/\d+/([^/]+)", mock.headers[-1]["Authorization"]).groups()


@pytest.mark.parametrize(
    ("options", "environment", "endpoint", "region"),
    [
        ({}, {}, None, "eu-north-1"),
        ({}, {"AWS_DEFAULT_REGION": "us-west-1"}, None, "us-west-1"),
        ({}, {"AWS_DEFAULT_REGION": "us-west-1", "AWS_REGION": "us-west-2"}, None, "us-west-2"),
        ({"config": {"AWS_REGION": "sa-east-1"}}, {"AWS_REGION": "us-west-2"}, None, "sa-east-1"),
        ({"region": "cn-north-1"}, {}, "s3.cn-north-1.amazonaws.com.cn", "cn-north-1"),
        ({"profile": "own"}, {}, "/profile", "us-east-1"),
        (
            {},
            {"AWS_PROFILE": "own", "AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"},
            "/profile",
            "us-east-1",
        ),
        ({"profile": "services"}, {}, "/service", "us-east-1"),
        ({"profile": "virtual"}, {}, "https://data.objects.invalid", "us-east-1"),
        ({"credential_provider": OwnProvider()}, {}, None, "ca-west-1"),
        ({"profile": "services"}, {"AWS_ENDPOINT_URL": ALL}, "/all", "us-east-1"),
        ({}, {"AWS_ENDPOINT_URL": ALL, "AWS_ENDPOINT_URL_S3": S3}, "/s3", "eu-north-1"),
        ({"endpoint_url": OPTION}, {"AWS_ENDPOINT_URL_S3": S3}, "/option", "eu-north-1"),
        (
            {"profile": "own"},
            {"AWS_ENDPOINT_URL": ALL, "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "true"},
            "s3.us-east-1.amazonaws.com",
            "us-east-1",
        ),
    ],
)
def test_an_option_comes_before_a_variable_and_that_before_the_profile(
    no_cloud, tmp_path, monkeypatch, options, environment, endpoint, region
):
    (tmp_path / "aws-config").write_text(PROFILES)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    found = Connection("s3://data", pickle.dumps(options)).store().config  # nothing is sent
    assert found["region"] == region
    assert found["endpoint_url_s3"].endswith(endpoint) if endpoint else "endpoint" not in str(found)


def test_a_profiles_endpoint_region_and_keys_are_used(mock, rows, tmp_path, monkeypatch):
    profile = f"[profile lab]\nendpoint_url = {mock.endpoint}\nregion = eu-west-3\n{KEYS}"
    (tmp_path / "aws-config").write_text(profile)
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert list(colsnap.open(URL)) == rows and signer(mock) == ("profile-key", "eu-west-3")
    with pytest.raises(colsnap.UsageError, match="absent"):
        colsnap.open(URL, storage_options={"profile": "absent"})


def test_a_changed_environment_is_read_again(mock, rows, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", mock.endpoint)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
    for key in "first", "second":
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        assert len(colsnap.open(URL)) == len(rows) and signer(mock)[0] == key


def test_given_keys_go_without_the_environments_token(mock, rows, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "of-other-keys")
    assert list(colsnap.open(URL, storage_options=mock.options)) == rows
    assert signer(mock)[0] == "dummy-key-id" and not mock.headers[-1]["x-amz-security-token"]


def test_credentials_are_renewed_when_botocore_says_so(mock, rows, tmp_path):
    """Each key has 14 minutes left, as one that is taken from the cache of SSO may."""
    (tmp_path / "keys.py").write_text(
        "import datetime as d, json, time\n"
        "end = d.datetime.now(d.UTC) + d.timedelta(minutes=14)\n"
        "print(json.dumps(dict(Version=1, AccessKeyId=str(time.time()), SecretAccessKey='dummy',"
        " SessionToken='dummy', Expiration=end.isoformat())))"
    )
    command = f"{sys.executable} -S {tmp_path}/keys.py"
    (tmp_path / "aws-config").write_text(f"[default]\ncredential_process = {command}\n")
    place = locate(URL, {"endpoint": mock.endpoint})
    assert place.names()
    time.sleep(1.1)
    began = time.time()
    assert place.names() and float(signer(mock)[0]) > began


def test_credentials_that_cannot_be_renewed_say_why(mock, rows, tmp_path):
    sso = "sso_start_url = https://example.invalid\nsso_region = us-east-1\n"
    (tmp_path / "aws-config").write_text(f"[default]\n{sso}sso_account_id = 1\nsso_role_name = a\n")
    with pytest.raises(colsnap.StorageError, match="SSO Token"):  # there is none to send anywhere
        colsnap.open(URL, storage_options={"endpoint": mock.endpoint})
    assert not mock.requests


def test_a_public_bucket_needs_no_credentials(mock, rows):
    options = {"endpoint": mock.endpoint}
    assert list(colsnap.open(URL, storage_options=options)) == rows
    assert not any(headers["Authorization"] for headers in mock.headers)
    mock.rule = lambda request: refusal(403, "AccessDenied")
    with pytest.raises(colsnap.StorageError, match=r"AccessDenied.*no credentials were found"):
        colsnap.open(URL, storage_options=options)


def test_a_role_that_was_not_given_at_first_is_asked_for_again(mock, rows, monkeypatch):
    answers = [404, 200]
    role = {"AccessKeyId": "role", "SecretAccessKey": "dummy", "Token": "dummy"}

    def rule(request):
        if request.name.endswith("security-credentials/"):
            return answers.pop(0), b"name", {}
        if request.name.startswith("latest/"):
            return (
                200,
                json.dumps({**role, "Expiration": "2099-01-01T00:00:00Z"}).encode()
                if request.command == "GET"
                else b"token",
                {},
            )
        return None if request.headers["Authorization"] else refusal(403, "AccessDenied")

    mock.rule = rule
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", mock.endpoint)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    assert list(colsnap.open(URL, storage_options={"endpoint": mock.endpoint})) == rows
    assert signer(mock)[0] == "role" and not answers


@pytest.mark.parametrize(
    ("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")]
)
def test_a_bucket_in_another_region_is_found(mock, rows, any_host, status, code):
    def rule(request):
        if request.headers["Host"] != "s3.eu-west-2.amazonaws.com":
            return refusal(status, code, {"x-amz-bucket-region": "eu-west-2"})
        if not request.headers["Authorization"]:
            return refusal(403, "AccessDenied", {"x-amz-bucket-region": "eu-west-2"})
        return None

    mock.rule = rule
    keys = {name: value for name, value in mock.options.items() if name != "endpoint"}
    keys["client_options"] = {"proxy_url": mock.endpoint}
    assert list(colsnap.open(URL, storage_options=keys)) == rows
    assert signer(mock)[1] == "eu-west-2"


def rights(mock, prefix, *, may_list):
    """A policy for the objects under a prefix. S3 then answers 403 for what is missing too."""

    def rule(request):
        if request.is_listing:
            allowed = may_list and request.query.get("prefix", "").startswith(prefix)
        else:
            is_there = request.name in mock.objects or request.command not in ("GET", "HEAD")
            allowed = request.name.startswith(f"data/{prefix}") and is_there
        return None if allowed else refusal(403, "AccessDenied")

    mock.rule = rule


@pytest.fixture
def parts(mock, tmp_path):
    (folder := tmp_path / "parts").mkdir()
    for n in range(2):
        pq.write_table(pa.table({"n": [n]}), folder / f"part-{n}.parquet")
    mock.take(folder, "data/own")
    return [{"n": 0}, {"n": 1}]


@pytest.mark.parametrize("source", ["own", "own/", "own/*.parquet", "own/part-{0..1}.parquet"])
def test_rights_on_a_prefix_are_enough_to_convert(mock, parts, tmp_path, source):
    rights(mock, "own/", may_list=True)
    ds = colsnap.convert(f"s3://data/{source}", tmp_path / "out", storage_options=mock.options)
    assert list(ds) == parts


def test_rights_on_a_prefix_are_enough_to_write_clean_and_export(mock):
    given = {"storage_options": mock.options}
    rights(mock, "set/", may_list=True)
    with pytest.raises(colsnap.NotFoundError):
        colsnap.open(URL, **given)
    for mode in "append", "append", "overwrite":
        ds = colsnap.write(URL, [{"n": 1}], mode=mode, **given)
    colsnap.clean(URL, grace=0, **given)
    assert list(colsnap.open(URL, **given)) == [{"n": 1}]
    with pytest.raises(colsnap.NotFoundError, match="newest is"):
        colsnap.open(URL, version=9, **given)
    assert list(ds) == [{"n": 1}]
    rights(mock, "out/", may_list=True)
    for overwrite in False, True:
        colsnap.export(ds, "s3://data/out", "parquet", shards=2, overwrite=overwrite, **given)


def test_the_right_to_get_is_enough_to_open(mock, rows):
    rights(mock, "set/", may_list=False)
    assert list(colsnap.open(URL, storage_options=mock.options)) == rows
    assert len(colsnap.open(URL, version=2, storage_options=mock.options)) == 20
    with pytest.raises(colsnap.StorageError, match=r"cannot list.*AccessDenied"):
        colsnap.open("s3://data/other", storage_options=mock.options)


def test_the_right_to_get_is_enough_to_convert_files(mock, parts, tmp_path):
    rights(mock, "own/", may_list=False)
    files, given = (
        [f"s3://data/own/part-{n}.parquet" for n in (0, 1)],
        {"storage_options": mock.options},
    )
    ds = colsnap.convert(files, tmp_path / "out", **given)
    assert list(ds) == parts
    with pytest.raises(colsnap.StorageError, match=r"cannot list.*AccessDenied"):
        colsnap.convert("s3://data/own", tmp_path / "never", **given)
    # It cannot see what it would replace.
    with pytest.raises(colsnap.StorageError, match="AccessDenied"):
        colsnap.export(ds, "s3://data/own", "parquet", shards=2, **given)


@pytest.mark.parametrize("code", ["InvalidAccessKeyId", "SignatureDoesNotMatch"])
def test_bad_credentials_are_not_taken_for_a_missing_file(mock, parts, code):
    mock.rule = lambda request: refusal(403, code)
    with pytest.raises(colsnap.StorageError, match=code):
        locate("s3://data/own/part-0.parquet", mock.options).exists()


def test_a_listed_file_that_cannot_be_read_is_not_missing(mock, parts):
    mock.rule = lambda request: None if request.is_listing else refusal(403, "AccessDenied")
    with pytest.raises(colsnap.StorageError, match="403"):
        locate("s3://data/own/part-1.parquet", mock.options).exists()


@pytest.mark.parametrize("conflicts", [3, 100])
def test_a_conflict_on_a_commit_is_tried_again(mock, rows, conflicts, monkeypatch):
    monkeypatch.setattr("colsnap.engine.storage.cloud.verbs._MAX_TRIES", 4)
    replies = [refusal(409, "ConditionalRequestConflict")] * conflicts
    mock.rule = lambda r: r.command == "PUT" and "4.json" in r.name and replies and replies.pop()
    if conflicts == 3:
        colsnap.write(URL, [30], mode="append", storage_options=mock.options)
    else:
        with pytest.raises(colsnap.StorageError, match="ConditionalRequestConflict"):
            colsnap.write(URL, [30], mode="append", storage_options=mock.options)
    assert list(colsnap.open(URL, storage_options=mock.options)) == rows + [30] * (conflicts == 3)


@pytest.mark.parametrize("page", [1, 2])
def test_short_pages_of_a_listing_are_followed(mock, rows, page):
    mock.page = page
    assert list(colsnap.open(URL, storage_options=mock.options)) == rows
    root = locate(URL, mock.options)
    assert root.names() == ["shards", "versions"] and len(root.files()) == len(mock.objects)
