"""What the server and its clients say to one another.

The server greets a connection with a random line. Then requests and answers take turns, each a
line of JSON after an HMAC. That also covers the line before, so no line can be replayed.
"""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
import json
import operator
import socket
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

DEFAULT_TIMEOUT = 600.0
MAX_TIMEOUT = 7 * 24 * 3600
MAX_LINE_BYTES = 1024
MAX_SIZE = 1 << 14
GRACE_SECONDS = 1.0  # for the server's own time-out to arrive, which says who is missing


@dataclass(frozen=True)
class Endpoint:
    """Where a server is, and what it takes to get in."""

    address: str
    port: int
    secret: str | None = field(repr=False)

    def __post_init__(self) -> None:
        if not 0 <= operator.index(self.port) <= 65535:
            raise ValueError(f"a port is from 0 to 65535, got {self.port}")

    @property
    def host(self) -> str:
        try:
            return socket.gethostbyname(self.address)
        except socket.gaierror as error:
            problem = f"cannot find an IPv4 address for {self.address!r}: {error.strerror}"
            raise OSError(error.errno, problem) from None

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback


@dataclass(frozen=True)
class Request:
    """One rank's arrival at a meeting."""

    name: str
    size: int
    rank: int
    timeout: float
    data: str = ""

    def __post_init__(self) -> None:
        if not 1 <= self.size <= MAX_SIZE:
            raise ValueError(f"the size must be from 1 to {MAX_SIZE}, got {self.size}")
        if not 0 <= self.rank < self.size:
            raise ValueError(f"there is no rank {self.rank} in a group of {self.size}")
        if not 0 < self.timeout <= MAX_TIMEOUT:
            raise ValueError(f"a time-out is positive and at most a week, got {self.timeout}")


class Signer:
    """One end of a connection."""

    def __init__(self, secret: str | None, greeting: bytes) -> None:
        self._key, self._last = _key(secret or ""), greeting

    def sign(self, message: dict[str, Any]) -> bytes:
        """The line for a message."""
        text = json.dumps(message).encode()
        return self._next(text) + b" " + text + b"\n"

    def verify(self, line: bytes) -> bytes | None:
        """The JSON in a line, or None unless the other end has the secret."""
        signature, _, text = line.removesuffix(b"\n").partition(b" ")
        return text if hmac.compare_digest(signature, self._next(text)) else None

    def _next(self, text: bytes) -> bytes:
        self._last = hmac.digest(self._key, self._last + text, "sha256").hex().encode()
        return self._last


@lru_cache(maxsize=8)
def _key(secret: str) -> bytes:
    return hashlib.pbkdf2_hmac("sha256", secret.encode(), b"mgrt rendezvous", 50_000)
