import ssl

import pytest

import colsnap

# Hosts for which the mock answers as a proxy. No request leaves loopback.
HOSTS = (
    *("127.0.0.1", "*.amazonaws.com", "*.s3.amazonaws.com", "*.eu-west-2.amazonaws.com"),
    *("*.us-east-1.amazonaws.com", "*.blob.core.windows.net", "*.r2.cloudflarestorage.com"),
    *("*.googleapis.com", "accounts.google.com"),
)


@pytest.fixture
def rows(mock, tmp_path):
    """The elements of a dataset of three versions, which the mock has as `data/set`."""
    for start in 0, 10, 20:
        colsnap.write(tmp_path / "set", range(start, start + 10), mode="append")
    mock.take(tmp_path / "set", "data/set")
    return list(range(30))


@pytest.fixture
def authority(tmp_path):
    """A certificate authority's file, and a server's context with a certificate from it."""
    own = pytest.importorskip("trustme").CA()
    own.cert_pem.write_to_path(file := tmp_path / "authority.pem")
    own.issue_cert(*HOSTS).configure_cert(context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    return file, context


@pytest.fixture
def any_host(mock, authority, monkeypatch):
    """Makes the mock the proxy for HTTPS, so that it answers in every provider's place."""
    file, mock.tls = authority
    monkeypatch.setenv("HTTPS_PROXY", mock.endpoint)
    for name in "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "AWS_CA_BUNDLE":
        monkeypatch.setenv(name, str(file))
