"""Authenticates a request from its headers, before its body is read."""

import re
from hashlib import sha256
from ipaddress import ip_address
from typing import NewType

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request

from boxrt.serve.settings import Settings

# The digest of an API key. The clients of a server that has no key are all one owner.
Owner = NewType("Owner", str)

_HOST_HEADER = re.compile(r"(?:\[(?P<ipv6>[0-9a-fA-F:.]+)\]|(?P<name>[^:]+))(?::[0-9]+)?")


class Authenticator:
    def __init__(self, settings: Settings) -> None:
        self._owners = {_hash_key(key.get_secret_value()) for key in settings.api_key}

    async def __call__(self, request: Request) -> Owner:
        headers = request.headers
        if request.method not in ("GET", "HEAD") and _is_cross_origin(headers):
            raise HTTPException(403, "a page from another origin cannot use this server")
        if not self._owners:
            # With DNS rebinding, a page's own host name resolves to loopback and is same-origin.
            if not _has_loopback_host(headers):
                raise HTTPException(403, "with no API key, this server answers only to localhost")
            return Owner("")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # The lookup's timing depends on the digest, so it reveals nothing about a key.
        if scheme.lower() != "bearer" or (owner := _hash_key(key.strip())) not in self._owners:
            message = "send an API key of this server in the header `Authorization: Bearer KEY`"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        return owner


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _hash_key(key: str) -> Owner:
    return Owner(sha256(key.encode()).hexdigest())


def _has_loopback_host(headers: Headers) -> bool:
    """`request.url` would replace a malformed header with the server's own address."""
    match = _HOST_HEADER.fullmatch(headers.get("host", ""))
    return match is not None and is_loopback(match["ipv6"] or match["name"])


def _is_cross_origin(headers: Headers) -> bool:
    """Browsers set these headers, and a page cannot. Other clients send neither."""
    if site := headers.get("sec-fetch-site"):
        return site != "same-origin"
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
