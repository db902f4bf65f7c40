"""obstore's errors as colsnap's, with no secret in any message.

obstore gives a reply's status and body only as text, so that is where they are read.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self
from urllib.parse import unquote

from colsnap.errors import Error, ExistsError, NotFoundError, StorageError

_SECRET_NAME = re.compile(
    "key|secret|token|password|sas|credential|auth|proxy_url|connection_string", re.IGNORECASE
)
_QUERY_OR_USER = re.compile(r"(?<=\S)\?[^\s\"]+|(?<=//)[^/\s]+@")
_CAUSE = re.compile(
    r"InvalidCertificate\(\s*(\w+)|(TimedOut|ConnectionRefused|dns error|Redirect)\b"
)
_SHORTEST_SIGNATURE = 8  # shorter values in a query, as in `sp=r`, would blot out the message

# The caller is known, or need not be, and lacks this one right. Other codes blame the credentials.
_DENIALS = (
    *("AccessDenied", "Forbidden", "NoAuthenticationInformation", "AuthorizationFailure"),
    *("AuthorizationPermissionMismatch", "AuthorizationResourceTypeMismatch"),
)
# S3 asks for another try after these, which obstore does not make.
_PASSING = ("ConditionalRequestConflict", "OperationAborted", "RequestTimeout")


class RefusedError(StorageError):
    """A server answered that it will not do this, so it has certainly not been done."""


class DeniedError(RefusedError):
    """The credentials are sound, but lack this right. They may have others."""


class Failure(NamedTuple):
    """What obstore raised: its text, and the HTTP status and provider's code if there are any."""

    text: str
    status: int
    code: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        text = str(error)
        status = re.search(r"non-2xx status code: ([0-9]{3})", text)
        code = re.search(r"<Code>(\w+)</Code>", text)
        # A reply to a request for credentials says nothing about the object.
        is_own = status and "Error performing token request" not in text
        return cls(text, int(status[1]) if status and is_own else 0, code[1] if code else "")

    @property
    def is_passing(self) -> bool:
        """Whether the request was not carried out, and may well be the next time."""
        return self.code in _PASSING

    @property
    def is_refusal(self) -> bool:
        """Whether the server has turned the caller away."""
        return self.status in (401, 403) or self.code == "PublicAccessNotPermitted"

    @property
    def may_be_elsewhere(self) -> bool:
        """Whether this is how S3 answers for a bucket in another region."""
        codes = ("", "AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
        return "redirect without LOCATION" in self.text or (
            self.status == 400 and self.code in codes
        )

    def kind(self, verb: str) -> type[Error]:
        """Which of colsnap's errors this is."""
        is_listing = verb in ("names", "tree")
        if self.is_refusal or self.is_passing:
            return DeniedError if self.code in _DENIALS else RefusedError
        if is_listing:  # Azure hides a container whose blobs alone are public
            return DeniedError if self.code == "ResourceNotFound" else StorageError
        if self.status == 404 or re.match("Object at location .* not found", self.text):
            return NotFoundError
        is_taken = verb == "create" and "already exists" in self.text
        return ExistsError if is_taken or self.status == 412 else StorageError

    def message(self, options: Mapping[str, Any], query: str) -> str:
        """What went wrong, less the server's reply, which may quote the request's signature."""
        text = re.sub(r"(status code: [0-9]{3}[^:]*):.*", r"\1", self.text.partition("\n")[0])
        text = re.sub(r" in [0-9.]+\w?s(?=[ ,])", "", text)  # its unit may not be ASCII
        text = _QUERY_OR_USER.sub("", re.split(r"<\?xml|<Error|\{", text)[0]).rstrip(": ")
        values = [field.partition("=")[2] for field in query.split("&")]
        signed = [v for v in (*values, *map(unquote, values)) if len(v) >= _SHORTEST_SIGNATURE]
        for secret in sorted([*_secrets(options), *_secrets(os.environ), *signed], key=len)[::-1]:
            text = text.replace(secret, "***")
        cause = self.code
        if not self.status and (found := _CAUSE.search(self.text.partition("\n")[2])):
            cause = found[2] or f"the server's certificate is refused: {found[1]}"
        return ascii(f"{text[:400]}{f' ({cause})' if cause else ''}")[1:-1]


def _secrets(options: Mapping[str, Any]) -> Iterable[str]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from map(str, value.values()) if "headers" in name else _secrets(value)
        elif _SECRET_NAME.search(str(name)) and len(str(value)) > 3:
            yield str(value)
