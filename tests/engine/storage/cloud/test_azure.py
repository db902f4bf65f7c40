"""Azure Blob Storage, against Microsoft's emulator, Azurite."""

import base64
import hashlib
import hmac
import os
import pickle
import re
import shutil
import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pytest

import colsnap
from colsnap.engine.storage import locate
from colsnap.engine.storage.cloud.connection import Connection

ACCOUNT, KEY = "dummy", base64.b64encode(b"dummy-account-key").decode()


def signature(permissions, container=None):
    """A shared access signature for a container, or else for the whole account."""
    end, version = "2099-01-01T00:00:00Z", "2020-12-06"
    if container:
        fields = {"sr": "c"}
        lines = [permissions, "", end, f"/blob/{ACCOUNT}/{container}", "", "", "", version, "c"]
    else:
        fields = {"ss": "b", "srt": "sco"}
        lines = [ACCOUNT, permissions, "b", "sco", "", end, "", "", version]
    text = "\n".join(lines + [""] * (7 if container else 2))
    digest = hmac.digest(base64.b64decode(KEY), text.encode(), hashlib.sha256)
    fields |= {"sp": permissions, "se": end, "sv": version, "sig": base64.b64encode(digest)}
    return urlencode(fields)


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    """The account's address. Its containers are private, public, and public but for listing."""
    if not shutil.which("azurite-blob"):
        pytest.skip("Azurite's `azurite-blob` is not on the path")
    command = ["azurite-blob", "--blobHost=127.0.0.1", "--blobPort=0", "--inMemoryPersistence"]
    command += ["--disableTelemetry", "--silent", "--skipApiVersionCheck"]
    environment = {**os.environ, "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with subprocess.Popen(
        command,
        cwd=tmp_path_factory.mktemp("azurite"),
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            listening = next(line for line in process.stdout if "listens on" in line)
            address = f"{re.search(r'http://[0-9.:]+', listening)[0]}/{ACCOUNT}"
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for name in "private", "container", "blob":
                headers = {} if name == "private" else {"x-ms-blob-public-access": name}
                url = f"{address}/{name}?restype=container&{signature('rwc')}"
                opener.open(
                    urllib.request.Request(
                        url, b"", {**headers, "Content-Type": "text/plain"}, method="PUT"
                    )
                ).close()
            yield address
        finally:
            process.kill()


@pytest.fixture
def options(endpoint, mock):
    return {"endpoint": endpoint, "account_name": ACCOUNT, "account_key": KEY}


@pytest.mark.parametrize("secret", ["account_key", "sas_key"])
def test_a_dataset_is_written_read_cleaned_and_exported(options, secret):
    if secret == "sas_key":
        del options["account_key"]
        options["sas_key"] = signature("racwdl", "private")
    url, given = f"az://private/{secret} é", {"storage_options": options}
    colsnap.write(url, [{"data": b"old"}], **given)
    colsnap.write(url, rows := [{"data": os.urandom(6 << 20)}], mode="overwrite", **given)
    with pytest.raises(colsnap.ExistsError):
        colsnap.write(url, rows, **given)
    colsnap.clean(url, grace=0, **given)
    with pytest.raises(colsnap.NotFoundError, match="cleaned"):
        colsnap.open(url, version=1, **given)
    colsnap.export(colsnap.open(url, **given), f"{url}-out", "arrow", **given)
    assert list(colsnap.convert(f"{url}-out", f"{url}-back", **given)) == rows
    locate(f"{url}/missing", options).delete()
    assert locate(f"{url}/versions", options).files(after="00000001.json") == ["00000002.json"]


def test_racing_writers_all_land(options):
    def append(n):
        colsnap.write("az://private/race", [n], mode="append", storage_options=options)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(append, range(8)))
    assert sorted(colsnap.open("az://private/race", storage_options=options)) == list(range(8))


@pytest.mark.parametrize("container", ["container", "blob"])
def test_a_public_container_needs_no_credentials(options, endpoint, container):
    for n in 1, 2:
        colsnap.write(url := f"az://{container}/set", [n], mode="append", storage_options=options)
    del options["account_key"]
    assert list(colsnap.open(url, storage_options=options)) == [1, 2]
    assert list(colsnap.open(f"{endpoint}/{container}/set")) == [1, 2]
    with pytest.raises(colsnap.StorageError, match="no credentials were found"):
        colsnap.open("az://private/set", storage_options=options)


def test_an_option_comes_before_a_variable(options, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"another").decode())
    options = {**options, "account_key": None, "sas_key": signature("racwdl", "private")}
    assert list(colsnap.write("az://private/option", [1], storage_options=options)) == [1]


def test_a_signed_address_opens(options, endpoint):
    colsnap.write("az://private/signed", [1], storage_options=options)
    assert list(colsnap.open(f"{endpoint}/private/signed?{signature('r', 'private')}")) == [1]


def test_a_connection_string_is_used(options, endpoint, monkeypatch):
    text = f"AccountName={ACCOUNT};AccountKey={KEY};BlobEndpoint={endpoint};"
    colsnap.write("az://private/string", [1], storage_options={"connection_string": text})
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
    assert list(colsnap.open("az://private/string")) == [1]


def test_the_variables_of_azures_tools_are_read(mock, monkeypatch):
    def configured(**options):
        return Connection("az://data", pickle.dumps(options)).store().config  # nothing is sent

    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "first")
    monkeypatch.setenv("AZURE_STORAGE_KEY", KEY)
    assert (configured()["account_name"], configured()["account_key"]) == ("first", KEY)
    assert "account_key" not in configured(account_name="second", skip_signature=True)
    text = f"AccountName=third;AccountKey={KEY};EndpointSuffix=core.chinacloudapi.cn"
    assert (
        configured(connection_string=text)["endpoint"] == "https://third.blob.core.chinacloudapi.cn"
    )


def test_a_machines_identity_signs(mock):
    token = b'{"access_token": "machine", "expires_on": "4000000000"}'
    mock.rule = lambda request: request.name == "identity" and (200, token, {})
    place = locate("az://data/x", {"endpoint": mock.endpoint, "account_name": ACCOUNT})
    mock.objects["data/x"] = b"found"
    assert place.read() == b"found" and mock.headers[-1]["Authorization"] == "Bearer machine"
