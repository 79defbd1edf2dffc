"""Decide who may use the server.

With a token, a request must carry it. With none, being on this machine is what admits a client, and a web page in the
user's browser is on it too. So a request is refused if a browser says that a page made it, or if it names another host,
as one does whose own name has been made to resolve to this machine.
"""

import functools
import hashlib
import hmac
import ipaddress
import json
import os
import re
from pathlib import Path

from fuseline.errors import ArgumentError
from fuseline.serving._body import Headers
from fuseline.serving._errors import RequestError

TOKEN_VARIABLE = "FUSELINE_SERVE_TOKEN"
_HOST = re.compile(rb"(?:\[(.*)\]|([^:]*))(?::\d*)?")


def read_token(file: Path | None) -> bytes | None:
    """The variable is taken out of the environment, which workers inherit."""
    text = os.environ.pop(TOKEN_VARIABLE, None)
    if file is not None:
        try:
            data = file.read_bytes()
            text = data.decode(json.detect_encoding(data))  # Windows' tools write a byte order mark, or UTF-16.
        except OSError as error:
            raise ArgumentError(f"cannot read the token: {error}") from None
        except UnicodeDecodeError:
            raise ArgumentError(f"cannot read the token: {file} is not text in UTF-8 or UTF-16") from None
    if text is None:
        return None
    token, where = text.strip(), f"the token in {file or TOKEN_VARIABLE}"
    if not token:
        raise ArgumentError(f"{where} is empty")
    if wrong := re.search(r"[^!-~]", token):
        found = "more than one line" if wrong[0] in "\r\n" else f"{wrong[0]!a} as its character {wrong.end()}"
        raise ArgumentError(f"{where} must be one word of ASCII, but has {found}")
    return token.encode()


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False


@functools.lru_cache(maxsize=16)
def _names_this_machine(host: bytes, address: str) -> bool:
    match = _HOST.fullmatch(host.lower())
    name = (match[1] or match[2] or b"").decode("latin-1") if match else ""
    return name in ("localhost", address.lower()) or is_loopback(name)


class Access:
    def __init__(self, token: bytes | None, address: str, anyone: bool) -> None:
        """`address` is what the server was told to listen on. With `anyone`, a request may name any host."""
        self._digest, self._address, self._anyone = token and hashlib.sha256(token).digest(), address, anyone

    def check(self, headers: Headers) -> None:
        if self._digest:
            scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
            # Digests have one length, so the time does not tell the token's.
            same = hmac.compare_digest(hashlib.sha256(token.strip()).digest(), self._digest)
            if not same or scheme.lower() != b"bearer":
                raise RequestError("the header Authorization must be 'Bearer' and the server's token", 401)
        elif b"origin" in headers or headers.get(b"sec-fetch-site", b"none") != b"none":
            raise RequestError("a server with no token takes no request from a web page", 403)
        elif not self._anyone and not _names_this_machine(headers.get(b"host", b"localhost"), self._address):
            raise RequestError("a server with no token takes only requests whose Host is localhost or its address", 403)
