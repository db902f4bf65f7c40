"""S3: the endpoint, the region and the credentials, from where AWS's own tools take them.

An option comes first, then the environment, then the profile. obstore reads no profile.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any

from colsnap.engine.storage.cloud.settings import Options, first, is_on, variable

PREFIXES = ("aws_",)

# Sources of credentials that are named to obstore, in options or after `AWS_` in the environment.
_NAMED_SOURCES = ("access_key_id", "metadata_endpoint", "imdsv1_fallback")
_SOURCE_OPTIONS = (
    *("credential_provider", "web_identity_token_file"),
    *("container_credentials_relative_uri", "container_credentials_full_uri"),
)


class _Credentials:
    """Hands obstore what botocore has. Only botocore knows when that expires, and renews it."""

    refresh_threshold = timedelta(0)

    def __init__(self, credentials: Any) -> None:
        self._credentials = credentials

    def __call__(self) -> Options:
        key, secret, token, *_ = self._credentials.get_frozen_credentials()
        expiry = datetime.now(UTC) + timedelta(seconds=1)
        keys = {"access_key_id": key, "secret_access_key": secret}
        return {**keys, "token": token, "expires_at": expiry}


def _session(profile: str | None) -> Any:
    import botocore.session

    return botocore.session.Session(profile=profile)


def configure(options: Options, bucket: str) -> bool:
    """Fill in what the options leave open. Returns whether credentials were sought in vain."""
    name = options.pop("profile", None)
    session = cache(partial(_session, name))
    config_file = os.path.expanduser(variable("AWS_CONFIG_FILE") or "~/.aws/config")
    reads_profile = name or variable("AWS_PROFILE") or os.path.exists(config_file)
    profile = session().get_scoped_config() if reads_profile else {}

    options["region"] = (
        first(options, "region")
        or getattr(options.get("credential_provider"), "config", {}).get("region")
        or variable("AWS_REGION")
        or first(options, "default_region")
        or variable("AWS_DEFAULT_REGION")
        or profile.get("region", "us-east-1")
    )
    given = first(options, "endpoint_url_s3", "endpoint", "endpoint_url")
    if endpoint := given or _configured_endpoint(profile, session):
        is_virtual = profile.get("s3", {}).get("addressing_style") == "virtual"
        if is_virtual and not given and "virtual_hosted_style_request" not in options:
            endpoint = endpoint.replace("://", f"://{bucket}.", 1)
            options["virtual_hosted_style_request"] = True
        # Under both names, or a variable would overrule an option.
        options["endpoint"] = options["aws_endpoint_url_s3"] = endpoint
    elif options["region"].startswith("cn-") or _variable_endpoint():
        # obstore knows nothing of China's domain, nor of ignoring the variables.
        domain = "amazonaws.com.cn" if options["region"].startswith("cn-") else "amazonaws.com"
        options["aws_endpoint_url_s3"] = f"https://s3.{options['region']}.{domain}"
    if bundle := variable("AWS_CA_BUNDLE") or profile.get("ca_bundle"):
        certificates = Path(bundle).expanduser().read_bytes()
        options["client_options"].setdefault("root_certificate", certificates)
    options.setdefault("disable_bulk_delete", True)  # not every server has that request
    return _find_credentials(options, session, is_chosen=bool(name))


def _variable_endpoint() -> str | None:
    return variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


def _configured_endpoint(profile: Options, session: Callable[[], Any]) -> str | None:
    ignore = "ignore_configured_endpoint_urls"
    if is_on(variable(f"AWS_{ignore.upper()}") or profile.get(ignore)):
        return None
    services = session().full_config["services"][name] if (name := profile.get("services")) else {}
    own = services.get("s3", {}).get("endpoint_url")
    return _variable_endpoint() or own or profile.get("endpoint_url")


def _find_credentials(options: Options, session: Callable[[], Any], is_chosen: bool) -> bool:
    if is_on(options.get("skip_signature", variable("AWS_SKIP_SIGNATURE"))):
        return False
    if "access_key_id" in options and "secret_access_key" in options:
        if variable("AWS_SESSION_TOKEN", "AWS_TOKEN"):  # obstore would add another key's token
            keys = {name: options[name] for name in ("access_key_id", "secret_access_key")}
            found = {**keys, "token": first(options, "session_token", "token"), "expires_at": None}
            options.setdefault("credential_provider", lambda: found)
        return False
    if any(name in options for name in (*_NAMED_SOURCES, *_SOURCE_OPTIONS)):
        return False
    if not is_chosen and variable(*(f"AWS_{name.upper()}" for name in _NAMED_SOURCES)):
        return False
    if credentials := session().get_credentials():
        options["credential_provider"] = _Credentials(credentials)
    return not credentials


def region_of(bucket: str, options: Options) -> str | None:
    """Where a bucket is. S3 tells anyone who asks, in a header that obstore does not pass on."""
    from botocore import UNSIGNED, config, exceptions

    proxy = options["client_options"].get("proxy_url")
    proxies = {"http": proxy, "https": proxy} if proxy else None
    settings = config.Config(
        signature_version=UNSIGNED, proxies=proxies, s3={"addressing_style": "path"}
    )
    client = _session(None).create_client(
        "s3", options["region"], endpoint_url=options.get("aws_endpoint_url_s3"), config=settings
    )
    try:
        reply = client.head_bucket(Bucket=bucket)
    except exceptions.ClientError as error:
        reply = error.response
    except exceptions.BotoCoreError:
        return None
    region: str | None = reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region")
    return region
