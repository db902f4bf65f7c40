"""The stores that reach one bucket or web server.

obstore gives every request 30 seconds in all, which fails a slow line. Here a download may take
any time while bytes keep coming. obstore cannot tell whether an upload is moving, so that gets
the time that a very slow line would need.
"""

from __future__ import annotations

import os
import pickle
import threading
import time
from datetime import timedelta
from typing import Any

from colsnap.engine.storage.cloud import aws, azure, google
from colsnap.engine.storage.cloud.settings import Options, is_on, plain, variable

STALL = timedelta(seconds=30)
SLOWEST_UPLOAD = 1 << 17  # bytes a second, which is about 1 Mbit/s

_FOREVER = timedelta(days=365)
_SEARCH_PAUSE = 60.0  # seconds between two searches for credentials, after the first two
_PROVIDERS: dict[str, Any] = {"s3": aws, "gs": google, "az": azure}
# obstore reads these from the environment, as in `AWS_PROXY_URL`, only if it is given none at all.
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "http1_only", "http2_only"),
    *("pool_idle_timeout", "pool_max_idle_per_host", "proxy_ca_certificate", "proxy_excludes"),
    *("proxy_url", "read_timeout", "timeout", "user_agent"),
)


class Connection:
    """Made from a bucket's or a server's URL, and pickled storage options.

    Attributes:
        has_query: whether the URL has one, and so may be signed.
        options: what the stores are built from.
        is_anonymous: whether requests go unsigned since no credentials were found.
    """

    def __init__(self, base: str, pickled: bytes) -> None:
        self._base, self._pickled = base, pickled
        self.scheme, _, self._bucket = base.partition("://")
        self.has_query = "?" in base
        self._lock = threading.Lock()
        self._next_search = 0.0
        self._region: str | None = None  # as the server has told it
        self._configure()

    def _configure(self) -> None:
        provider = _PROVIDERS.get(self.scheme)
        prefixes: tuple[str, ...] = provider.PREFIXES if provider else ()
        options = plain(pickle.loads(self._pickled), *prefixes)
        client = options["client_options"] = dict(options.get("client_options", {}))
        for name in _CLIENT_OPTIONS if provider else ():
            if value := options.pop(name, None) or variable(f"{prefixes[0]}{name}".upper()):
                client.setdefault(name, value)
        if self._region:
            options["region"] = self._region
        has_none = bool(provider and provider.configure(options, self._bucket))
        endpoint = options.get("endpoint") or options.get("base_url") or self._base
        if endpoint != self._base and not str(endpoint).startswith(("http://", "https://")):
            raise ValueError("the endpoint must start with https:// or http://")
        if endpoint.startswith("http://") or is_on(options.get("use_emulator")):
            client.setdefault("allow_http", True)  # naming it is consent
        is_anonymous = has_none and (provider is aws or not self._machine_has_identity(options))
        if is_anonymous:
            options["skip_signature"] = True
        stores = {0: self._build(options, 0)}
        self.options, self.is_anonymous, self._stores = options, is_anonymous, stores

    def _machine_has_identity(self, options: Options) -> bool:
        """Try it once. Outside a cloud, obstore would go on asking for a token for a minute."""
        if self.scheme == "gs" and is_on(os.environ.get("NO_GCE_CHECK")):
            return False
        client = {**options["client_options"], "connect_timeout": "1s", "timeout": "5s"}
        once = {"max_retries": 0, "backoff": {}, "retry_timeout": STALL}
        try:
            self._build({**options, "client_options": client, "retry_config": once}, 0).head("-")
        except Exception as error:
            return "Error performing token request" not in str(error)
        return True

    def _build(self, options: Options, sent: int) -> Any:
        from obstore.store import AzureStore, GCSStore, HTTPStore, S3Store

        client = dict(options["client_options"])
        if "timeout" not in client:
            # Until the reply begins, the limit on a read covers the sending too.
            patience = STALL + timedelta(seconds=sent / SLOWEST_UPLOAD)
            client = {"timeout": _FOREVER, "read_timeout": patience, **client}
        if self.scheme in _PROVIDERS:
            kind = {"s3": S3Store, "gs": GCSStore, "az": AzureStore}[self.scheme]
            return kind(self._bucket, **{**options, "client_options": client})
        # Other options are meant for a bucket, such as the target of a conversion.
        retries = options.get("retry_config")
        return HTTPStore(self._base, client_options=client, retry_config=retries)  # type: ignore[arg-type]

    def store(self, sent: int = 0) -> Any:
        """The store for requests that together send this many bytes at a time."""
        rounded = 1 << (sent - 1).bit_length() if sent > SLOWEST_UPLOAD else 0  # so there are few
        with self._lock:
            if rounded not in self._stores:
                self._stores[rounded] = self._build(self.options, rounded)
            return self._stores[rounded]

    def follow_region(self, tried: Options) -> bool:
        """After a request with these options went to the wrong region: whether to try again."""
        with self._lock:
            if self.options is tried and self.scheme == "s3" and not self._region:
                self._region = aws.region_of(self._bucket, tried)
                if self._region not in (None, tried["region"]):
                    self._configure()
            return self.options is not tried

    def find_credentials(self, tried: Options) -> bool:
        """After a refusal: whether to try again. A busy machine may have failed to give its own."""
        with self._lock:
            if self.is_anonymous and time.monotonic() > self._next_search:
                self._configure()
                self._next_search = time.monotonic() + _SEARCH_PAUSE
            return bool(tried.get("skip_signature") and not self.options.get("skip_signature"))
