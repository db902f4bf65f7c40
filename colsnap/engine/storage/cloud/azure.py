"""Azure Blob Storage: the variables of Azure's own tools, which obstore does not read."""

from __future__ import annotations

from colsnap.engine.storage.cloud.settings import Options, first, is_on, variable

PREFIXES = ("azure_", "storage_")

_CREDENTIALS = (
    *("account_key", "access_key", "master_key", "sas_key", "sas_token", "token", "bearer_token"),
    *("client_id", "object_id", "msi_resource_id", "credential_type", "credential_provider"),
    *("use_azure_cli", "use_emulator", "fabric_session_token", "skip_signature"),
)
_CREDENTIAL_TYPES = {
    **dict.fromkeys(("account_key", "access_key", "master_key"), "access_key"),
    **dict.fromkeys(("sas_key", "sas_token"), "sas_token"),
    "use_azure_cli": "azure_cli",
}
_CONNECTION_FIELDS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
    "usedevelopmentstorage": "use_emulator",
}


def configure(options: Options, bucket: str) -> bool:
    """Fill in what the options leave open. Returns whether only the machine's identity is left."""
    found = _from_connection_string(first(options, "connection_string")) or _from_environment()
    if options.get("account_name") not in (None, found.get("account_name")):
        found = {}  # another account's
    is_given = any(options.get(name) for name in _CREDENTIALS)
    for name, value in found.items():
        if not (is_given and name in _CREDENTIALS):
            options.setdefault(name, value)
    for name in filter(options.get, _CREDENTIAL_TYPES):  # or a variable could overrule the option
        options.setdefault("credential_type", _CREDENTIAL_TYPES[name])
    if endpoint := options.get("endpoint") or variable("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"):
        options["endpoint"] = endpoint
    variables = [
        f"AZURE_{middle}{name.upper()}" for middle in ("", "STORAGE_") for name in _CREDENTIALS
    ]
    return not (any(options.get(name) for name in _CREDENTIALS) or variable(*variables))


def _from_environment() -> Options:
    account = variable("AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_ACCOUNT")
    found = _from_connection_string(variable("AZURE_STORAGE_CONNECTION_STRING"))
    if found and account in (None, found.get("account_name")):
        return found
    found = {"account_name": account, "account_key": variable("AZURE_STORAGE_KEY")}
    return {name: value for name, value in found.items() if value}


def _from_connection_string(text: str | None) -> Options:
    pairs = (field.partition("=") for field in (text or "").split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    found: Options = {
        ours: fields[name] for name, ours in _CONNECTION_FIELDS.items() if name in fields
    }
    if "use_emulator" in found:
        found["use_emulator"] = is_on(found["use_emulator"])
    if "endpoint" in found:  # one with a signature names its account only in its address
        found.setdefault("account_name", found["endpoint"].partition("//")[2].partition(".")[0])
    elif "account_name" in found:
        scheme = fields.get("defaultendpointsprotocol", "https")
        domain = fields.get("endpointsuffix", "core.windows.net")
        found["endpoint"] = f"{scheme}://{found['account_name']}.blob.{domain}"
    return found
