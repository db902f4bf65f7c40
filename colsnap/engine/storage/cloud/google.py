"""Google Cloud Storage: the endpoint, and the kinds of credentials that obstore cannot read."""

from __future__ import annotations

import json
from datetime import UTC, timedelta
from pathlib import Path
from typing import Any

from colsnap.engine.storage.cloud.settings import Options, first, is_on, variable

PREFIXES = ("google_",)

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_KEYS = ("service_account", "service_account_path", "service_account_key", "bearer_token")


class _Credentials:
    """Hands obstore a new token from google-auth whenever the last one is nearly over."""

    refresh_threshold = timedelta(minutes=4)  # a request's retries keep its token for 3

    def __init__(self, credentials: Any) -> None:
        self._credentials = credentials

    def __call__(self) -> Options:
        from google.auth.transport.requests import Request

        self._credentials.refresh(Request())
        expiry = self._credentials.expiry
        return {
            "token": self._credentials.token,
            "expires_at": expiry and expiry.replace(tzinfo=UTC),
        }


def configure(options: Options, bucket: str) -> bool:
    """Fill in what the options leave open. Returns whether only the machine's identity is left."""
    emulator = variable("STORAGE_EMULATOR_HOST")
    if endpoint := first(options, "base_url", "endpoint") or variable("GOOGLE_BASE_URL"):
        options["base_url"] = endpoint
    elif emulator:
        options["base_url"] = emulator if "://" in emulator else f"http://{emulator}"
        options.setdefault("skip_signature", True)
    if is_on(options.get("skip_signature", variable("GOOGLE_SKIP_SIGNATURE"))):
        # Without one, obstore reads the default credentials all the same, and may refuse them.
        options["credential_provider"] = lambda: {"token": "", "expires_at": None}
    if any(name in options for name in (*_KEYS, "credential_provider")):
        return False
    named = options.get("application_credentials")
    if not named and variable(*(f"GOOGLE_{name.upper()}" for name in _KEYS)):
        return False
    named = named or variable("GOOGLE_APPLICATION_CREDENTIALS")
    folder = Path(variable("CLOUDSDK_CONFIG") or "~/.config/gcloud")
    file = Path(named or folder / "application_default_credentials.json").expanduser()
    if not (named or file.exists()):
        return True
    options["application_credentials"] = str(file)
    if credentials := _federated(json.loads(file.read_bytes())):
        options["credential_provider"] = _Credentials(credentials)
    return False


def _federated(info: Options) -> Any:
    """None for an account's or a user's own key, which obstore reads.

    `google.auth.default` would pick the class too, but also asks a server for the project's name.
    """
    if info.get("type") in ("service_account", "authorized_user"):
        return None
    from google.auth import aws, identity_pool, impersonated_credentials, pluggable
    from google.auth import external_account_authorized_user as external_user

    source = info.get("credential_source") or {}
    kind: Any = external_user.Credentials
    if info.get("type") == "external_account_authorized_user":
        return kind.from_info(info)
    if info.get("type") == "impersonated_service_account":
        kind = impersonated_credentials.Credentials
        return kind.from_impersonated_service_account_info(info, scopes=_SCOPES)
    if info.get("type") == "external_account":
        kind = aws if "environment_id" in source else identity_pool
        kind = pluggable if "executable" in source else kind
        return kind.Credentials.from_info(info, scopes=_SCOPES)
    raise ValueError(f"Google credentials of the type {info.get('type')!r:.80} are not supported")
