"""Settings for all tests: runs are repeatable, slow tests are opt-in, and CI skips nothing."""

import os
import re

import pytest
from hypothesis import settings

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line(
        "markers",
        "slow(unless=None): runs only with --slow, or when its file is named. "
        "Cases whose id has the pattern `unless` always run.",
    )


def pytest_collection_modifyitems(session, config, items):
    def is_wanted(item):
        if not (slow := item.get_closest_marker("slow")) or session.isinitpath(item.path):
            return True
        return "unless" in slow.kwargs and re.search(slow.kwargs["unless"], item.callspec.id)

    if not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)


def _fail_if_skipped(report):
    # CI installs everything, so a skip there means that a test silently stopped running.
    if os.environ.get("CI") == "true" and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.fixture
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def unjoined(monkeypatch):
    """Each batch reaches the writer alone, as large ones do."""
    monkeypatch.setattr("colsnap.codecs.arrow.batches._joined", list)


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    """The port of a real S3 server on loopback."""
    from bench import s3, system

    pytest.importorskip("obstore")
    pytest.importorskip("boto3")
    try:
        with s3.server(tmp_path_factory.mktemp("s3") / "server") as port:
            yield port
    except system.Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture
def no_cloud(tmp_path, monkeypatch):
    """Hides the user's own cloud settings, and turns off every look-up of a machine's identity."""
    pytest.importorskip("obstore")
    for name in list(os.environ):
        is_proxy = name.lower() in ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
        if is_proxy or name.startswith(("AWS_", "AZURE_", "GOOGLE_", "IDENTITY_", "STORAGE_EMU")):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_CONFIG_FILE": tmp_path / "aws-config",
        "AWS_SHARED_CREDENTIALS_FILE": tmp_path / "aws-credentials",
        "AWS_EC2_METADATA_DISABLED": "true",
        "CLOUDSDK_CONFIG": tmp_path / "gcloud",
        "NO_GCE_CHECK": "true",
        "COLSNAP_CACHE_DIR": tmp_path / "downloads",
    }.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def mock(no_cloud, monkeypatch):
    """A mock bucket on loopback. It also stands in for Google's and Azure's metadata servers."""
    from mock_bucket import MockBucket
    from proxy import serving

    with serving(MockBucket()) as server:
        monkeypatch.setenv("AZURE_MSI_ENDPOINT", f"{server.endpoint}/identity")
        for name in "GCE_METADATA_HOST", "GCE_METADATA_IP":
            monkeypatch.setenv(name, server.endpoint.removeprefix("http://"))
        yield server


@pytest.fixture
def bucket(s3_port, no_cloud, tmp_path, monkeypatch):
    """A fresh prefix in the bucket, with storage options that lead there through a proxy."""
    from proxy import Proxy, serving

    from bench import s3

    for name, value in s3.ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    with serving(Proxy(s3_port)) as proxy:
        proxy.url = f"s3://{s3.BUCKET}/{os.urandom(6).hex()} é"
        proxy.options = s3.options(proxy.server_port)
        proxy.downloads = tmp_path / "downloads"
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.options["endpoint"])
        yield proxy
