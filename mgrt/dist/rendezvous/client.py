"""Meeting the other ranks at a server."""

from __future__ import annotations

import contextlib
import json
import operator
import os
import secrets
import socket
import time
from dataclasses import asdict
from typing import Any

from mgrt._core.errors import Error
from mgrt.dist.rendezvous.messages import (
    DEFAULT_TIMEOUT,
    GRACE_SECONDS,
    MAX_LINE_BYTES,
    Endpoint,
    Request,
    Signer,
)

_RETRY_SECONDS = 0.05
_ERRORS = {"ValueError": ValueError, "TimeoutError": TimeoutError}

# Connections between meetings, by process.
_idle: dict[tuple[int, Endpoint], _Connection] = {}


def group_barrier(
    address: str,
    port: int,
    size: int,
    rank: int,
    timeout: float = DEFAULT_TIMEOUT,
    *,
    secret: str | None = None,
) -> None:
    """Returns once all `size` ranks have called it with this server."""
    request = Request("the barrier", operator.index(size), operator.index(rank), float(timeout))
    meet(Endpoint(address, port, secret), request)


def meet(endpoint: Endpoint, request: Request) -> str:
    """The data of rank 0's request, once all ranks have made theirs."""
    key, deadline = (os.getpid(), endpoint), time.monotonic() + request.timeout
    connection = _idle.pop(key, None)
    try:
        if connection is None or connection.close_if_stale():
            _forget_stopped_servers()
            connection = _Connection(endpoint, deadline)
        answer = connection.ask(request, deadline)
    except TimeoutError:
        where = f"{endpoint.address}:{endpoint.port}"
        raise TimeoutError(f"no answer from {where}; is a rendezvous server there?") from None
    _put_back(key, connection)
    if "error" in answer:
        raise _ERRORS.get(answer["error"], Error)(answer["message"])
    return str(answer["data"])


def _put_back(key: tuple[int, Endpoint], connection: _Connection) -> None:
    if _idle.setdefault(key, connection) is not connection:  # another thread's is there
        connection.close()


def _forget_stopped_servers() -> None:
    for key in list(_idle):
        if key[0] != os.getpid():
            continue  # a parent's, whose answers this must not read
        if (connection := _idle.pop(key, None)) and not connection.close_if_stale():
            _put_back(key, connection)


class _Connection:
    def __init__(self, endpoint: Endpoint, deadline: float) -> None:
        self._endpoint, self._socket = endpoint, _connect(endpoint, deadline)
        self._signer: Signer | None = None

    def ask(self, request: Request, deadline: float) -> Any:
        try:
            self._signer = self._signer or Signer(self._endpoint.secret, self._read_line(deadline))
            left = max(deadline - time.monotonic(), 1e-3)
            # The nonce keeps a false server from replaying an answer.
            message = {**asdict(request), "timeout": left, "nonce": secrets.token_hex(16)}
            with contextlib.suppress(ConnectionError):  # the read then says so
                self._socket.sendall(self._signer.sign(message))
            if (text := self._signer.verify(self._read_line(deadline))) is None:
                raise self._refusal()
        except BaseException:
            self.close()  # a late answer must not end the next meeting
            raise
        return json.loads(text)

    def close(self) -> None:
        self._socket.close()

    def close_if_stale(self) -> bool:
        """Whether the server has hung up since its last answer."""
        self._socket.setblocking(False)
        with contextlib.suppress(ConnectionError):
            try:
                self._socket.recv(1)
            except BlockingIOError:
                return False
        self.close()
        return True

    def _read_line(self, deadline: float) -> bytes:
        line = b""
        while not line.endswith(b"\n"):
            self._socket.settimeout(max(deadline - time.monotonic(), 0) + GRACE_SECONDS)
            part = b""
            with contextlib.suppress(ConnectionError):
                part = self._socket.recv(MAX_LINE_BYTES - len(line))
            if not part:
                raise self._refusal()
            line += part
        return line

    def _refusal(self) -> Error:
        where = f"{self._endpoint.address}:{self._endpoint.port}"
        return Error(f"lost the connection to {where}; is a server there, with the same secret?")


def _connect(endpoint: Endpoint, deadline: float) -> socket.socket:
    """Keeps trying, as the server may start after its clients."""
    while True:
        left = deadline - time.monotonic()
        with contextlib.suppress(ConnectionError):
            address = endpoint.host, endpoint.port
            made = socket.create_connection(address, max(left, 0) + GRACE_SECONDS)
            if made.getsockname() != made.getpeername():  # TCP lets a socket reach itself
                return made
            made.close()
        if left <= 0:
            raise TimeoutError
        time.sleep(_RETRY_SECONDS)
