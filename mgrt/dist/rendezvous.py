"""A small server at which processes meet, with or without MPI. It carries no tensors.

A request and its answer are each one short JSON object. With a secret, the connection uses
ZeroMQ's CURVE with a key made from it, and a request also holds a token that the server checks.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import ipaddress
import json
import math
import operator
import os
import socket
import threading
import time
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from mgrt._core.errors import Error
from mgrt.dist.group import DEFAULT_TIMEOUT, require

MAX_MESSAGE_BYTES = 1024
MAX_SIZE = 1 << 20
MAX_TIMEOUT = 7 * 24 * 3600
_NAMED_RANKS = 32
_POLL_MILLISECONDS = 20
_GRACE_SECONDS = 1.0  # for the server's own time-out to arrive, which says who is missing
_ERRORS = {"ValueError": ValueError, "TimeoutError": TimeoutError, "Error": Error}

# Connections between barriers, by process, endpoint and secret.
_idle: dict[tuple[int, str, str | None], Any] = {}


class _Keys(NamedTuple):
    public: bytes
    private: bytes
    token: str


class Server:
    """Serves one group, on a thread of its own, until `stop()` or the end of a `with` block."""

    def __init__(self, address: str, port: int, secret: str | None) -> None:
        zmq, host = require("zmq"), _resolved(address, port)
        if not (secret or ipaddress.ip_address(host).is_loopback):
            raise ValueError(f"listening on {address}, which is not loopback, needs a secret")
        self._token = _keys(secret).token if secret else ""
        self._socket = _new_socket(zmq.ROUTER)
        if secret:
            self._socket.curve_server, self._socket.curve_secretkey = True, _keys(secret).private
        try:
            self._socket.bind(f"tcp://{host}:{port}")
        except zmq.ZMQError as error:
            self._socket.context.destroy()
            raise OSError(error.errno, f"cannot listen on {address}:{port}: {error}") from None
        self.address, self.port = address, int(self._socket.last_endpoint.rpartition(b":")[2])
        self._waiting: dict[int, bytes] = {}  # each rank's connection
        self._size, self._deadline = 0, math.inf
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="mgrt rendezvous", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Frees the port. Ranks that are waiting get an error."""
        self._stopping.set()
        self._thread.join()

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    def _serve(self) -> None:
        while not self._stopping.is_set():
            if self._socket.poll(_POLL_MILLISECONDS):
                sender, *frames = self._socket.recv_multipart()
                try:
                    self._admit(sender, *self._parse(frames))
                except ValueError as error:
                    self._answer(sender, error)
            if time.monotonic() > self._deadline:
                self._release(TimeoutError(f"the barrier timed out without {self._missing()}"))
        self._release(Error("the rendezvous server was stopped"))
        self._socket.context.destroy(linger=int(1000 * _GRACE_SECONDS))

    def _parse(self, frames: list[bytes]) -> tuple[int, int, float]:
        with contextlib.suppress(ValueError, RecursionError):
            match json.loads(frames[0]):
                case {
                    "size": int(size),
                    "rank": int(rank),
                    "timeout": float(wait),
                    "token": str(t),
                }:
                    if hmac.compare_digest(t.encode(), self._token.encode()):
                        return size, rank, wait
        raise ValueError("that is not a request for this server")

    def _admit(self, sender: bytes, size: int, rank: int, timeout: float) -> None:
        _check_request(size, rank, timeout)
        if self._waiting and size != self._size:
            raise ValueError(f"the size is {size}, but the ranks that wait gave {self._size}")
        if rank in self._waiting:
            raise ValueError(f"another process is already waiting as rank {rank}")
        self._waiting[rank], self._size = sender, size
        self._deadline = min(self._deadline, time.monotonic() + timeout)
        if len(self._waiting) == size:
            self._release(None)

    def _missing(self) -> str:
        absent = (rank for rank in range(self._size) if rank not in self._waiting)
        named = list(islice(absent, _NAMED_RANKS))
        others = self._size - len(self._waiting) - len(named)
        return f"ranks {named}" + (f" and {others} more" if others else "")

    def _release(self, error: Exception | None) -> None:
        for sender in self._waiting.values():
            self._answer(sender, error)
        self._waiting, self._deadline = {}, math.inf

    def _answer(self, receiver: bytes, error: Exception | None) -> None:
        answer = {} if error is None else {"error": type(error).__name__, "message": str(error)}
        self._socket.send_multipart([receiver, json.dumps(answer).encode()])


def create_server(
    address: str = "127.0.0.1", port: int = 0, *, secret: str | None = None
) -> Server:
    """Starts a server. Port 0 picks a free one, which is the result's `port`."""
    return Server(address, port, secret)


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
    size, rank, timeout = operator.index(size), operator.index(rank), float(timeout)
    _check_request(size, rank, timeout)
    key = os.getpid(), f"tcp://{_resolved(address, port)}:{port}", secret
    connection = _idle.pop(key, None) or _connect(*key[1:])
    try:
        token = _keys(secret).token if secret else ""
        connection.send_json({"size": size, "rank": rank, "timeout": timeout, "token": token})
        if not connection.poll(int(1000 * (timeout + _GRACE_SECONDS))):
            raise TimeoutError(
                f"no answer from {address}:{port}; is a server there, with the same secret?"
            )
        answer = connection.recv_json()
    except BaseException:
        connection.context.destroy()  # a late answer must not end the next barrier
        raise
    if _idle.setdefault(key, connection) is not connection:
        connection.context.destroy()
    if answer:
        raise _ERRORS.get(answer["error"], Error)(answer["message"])


def _check_request(size: int, rank: int, timeout: float) -> None:
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"the size must be from 1 to {MAX_SIZE}, got {size}")
    if not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} in a group of {size}")
    if not 0 < timeout <= MAX_TIMEOUT:
        raise ValueError(f"the time-out must be positive and at most a week, got {timeout}")


def _resolved(address: str, port: int) -> str:
    if not 0 <= operator.index(port) <= 65535:
        raise ValueError(f"a port is from 0 to 65535, got {port}")
    return socket.gethostbyname(address)


def _new_socket(kind: int) -> Any:
    """In a context of its own, as only destroying that waits until a port is free."""
    made = require("zmq").Context().socket(kind)
    made.linger, made.maxmsgsize = 0, MAX_MESSAGE_BYTES
    return made


def _connect(endpoint: str, secret: str | None) -> Any:
    zmq = require("zmq")
    connection = _new_socket(zmq.DEALER)
    if secret:
        connection.curve_publickey, connection.curve_secretkey = zmq.curve_keypair()
        connection.curve_serverkey = _keys(secret).public
    connection.connect(endpoint)
    return connection


@lru_cache(maxsize=8)
def _keys(secret: str) -> _Keys:
    stretched = hashlib.pbkdf2_hmac("sha512", secret.encode(), b"mgrt rendezvous", 50_000)
    private = require("zmq.utils.z85").encode(stretched[:32])
    return _Keys(require("zmq").curve_public(private), private, stretched[32:].hex())
